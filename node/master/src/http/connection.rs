//! Serves one client's connection, and ends one that stays without showing a user's credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use covey_base::FilePressure;
use covey_link::{Link, Origin, PreAuthLimiter};
use covey_pki::Peer;
use covey_types::HostId;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The most clients that have not shown a user's certificate or token.
pub(crate) const MAX_ANONYMOUS: u64 = 1024;
const MAX_ANONYMOUS_TIME: Duration = Duration::from_secs(30);
/// How long a connection may keep one of the last descriptors, which are for short requests.
const MAX_CROWDED_TIME: Duration = Duration::from_secs(30);

/// What all the requests on one connection share.
pub(super) struct Connection {
    /// Whose certificate the client has shown.
    pub(super) peer: Option<Peer>,
    pub(super) from: SocketAddr,
    /// The agent through which the client says it came.
    pub(super) via: Option<HostId>,
    /// The connection came while the master was short of descriptors.
    pub(super) is_crowded: bool,
    /// The id of the last user to have been let in.
    pub(super) user: watch::Sender<Option<u32>>,
}

pub(crate) async fn serve(link: Link, origin: Origin, router: Router, pre_auth: PreAuthLimiter) {
    let Some(slot) = pre_auth.enter(origin.address.ip()) else { return };
    let connection = Arc::new(Connection {
        peer: link.peer(),
        from: origin.address,
        via: origin.via.map(HostId),
        is_crowded: origin.pressure > FilePressure::Low,
        user: watch::Sender::new(None),
    });
    let service = TowerToHyperService::new(router.layer(Extension(connection.clone())));
    let overstayed = async move {
        let mut user = connection.user.subscribe();
        let user_shown = async { Ok(user.wait_for(Option::is_some).await.is_ok()) };
        if !matches!(timeout(MAX_ANONYMOUS_TIME, slot.hold(user_shown)).await, Ok(Ok(_))) {
            return;
        }
        drop(slot);
        if connection.is_crowded {
            sleep(MAX_CROWDED_TIME).await;
        } else {
            std::future::pending().await
        }
    };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    // There are no HTTP/2 pings, since a client that is suspended, or blocked on its output, cannot
    // answer them. The socket finds out a client that is gone.
    builder.http2().timer(TokioTimer::new());
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(link.stream), service) => {}
        () = overstayed => {}
    }
}
