//! The master: keeps the fleet's hosts and jobs, signs grants, and serves the API.

mod blob_store;
mod certifier;
mod cluster;
mod enrol;
mod failure;
#[cfg(feature = "fill")]
mod fill;
mod fleet;
mod follow;
mod founding;
mod history;
mod http;
mod metrics;
mod os;
mod raft;
mod reconcile;
mod stats;
mod store;
mod webhook;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::anyhow;
use covey_base::disk;
use covey_link::{API_PORT, Listener, MASTER_PORT, PreAuthLimiter, Router, own_address};
use futures_util::future::LocalBoxFuture;
use tokio::sync::watch;

use crate::blob_store::BlobStore;
use crate::certifier::Certifier;
use crate::cluster::Master;
use crate::cluster::peers::Peers;
use crate::cluster::recovery::{STORE, store_failed};
use crate::failure::Failure;
#[cfg(feature = "fill")]
pub use crate::fill::{fill, fill_history};
pub use crate::history::Retention;
pub use crate::http::{openapi, routes};
use crate::raft::Replica;
use crate::store::{CLUSTER_META, Tails};
pub use crate::webhook::Webhook;

const LAST_TURN_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Config {
    pub data: PathBuf,
    pub name: Option<String>,
    /// Where agents connect.
    pub listen: Option<SocketAddr>,
    pub api: Option<SocketAddr>,
    /// The host name or IP that others should dial.
    pub advertise: Option<String>,
    /// The disk that pushes may use on their way between zones.
    pub relay_cache_bytes: Option<u64>,
    pub certificate_lifetime: Option<Duration>,
    /// Zero is never.
    pub reconcile_every: Option<Duration>,
    pub retention: Retention,
    /// The files of the operator's own certificate for the API, and of its key.
    pub api_certificate: Option<(PathBuf, PathBuf)>,
    /// The disk that uploaded and pulled files may use.
    pub files_bytes: Option<u64>,
    /// Where to serve this master's metrics, to anyone.
    pub metrics: Option<SocketAddr>,
    /// How long trouble must last to raise an alert.
    pub alert_after: Option<Duration>,
    pub webhook: Option<Webhook>,
    /// These three count at the first start only.
    pub join: Option<String>,
    pub token: Option<String>,
    pub standby: bool,
    pub promote: bool,
    pub restore: Option<PathBuf>,
}

/// Runs a master until `stop` completes, or its store fails. It needs a multi-threaded runtime.
pub fn run(
    config: Config,
    stop: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    // An `async fn` is compiled in the crate that awaits it. Boxing keeps the daemon's code in this crate.
    Box::pin(run_until(config, stop))
}

async fn run_until(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    config.retention.check()?;
    anyhow::ensure!(
        config.alert_after.is_none_or(|it| it.as_secs() >= 1),
        "--alert-after must be at least 1s"
    );
    os::keep_heap_small();
    covey_base::filter_clock_jumps(os::uptime_ms);
    let _lock = disk::lock_folder(&config.data)?;
    let agents = Listener::bind(config.listen, MASTER_PORT)?;
    let api = Listener::bind(config.api, API_PORT)?;
    let scrapes = config.metrics.map(|it| Listener::bind(Some(it), 0)).transpose()?;
    let contact = founding::advertise(config.advertise.as_deref(), agents.address(), api.address());
    let contact = contact.map_err(|error| anyhow!("--advertise: {error}"))?;
    let mut stop = std::pin::pin!(stop);
    let (member, number, storage) = tokio::select! {
        opened = founding::open(&config, &contact) => opened?,
        () = &mut stop => return Ok(()),
    };

    let (state, failed) = (storage.state(), |error| store_failed(&config.data, error));
    let certifier = Certifier::new(
        &config,
        &member,
        state.get(CLUSTER_META, ()).map_err(failed)?.as_ref(),
        &contact,
    )?;
    let peers = Arc::new(Peers::new(
        number,
        member.name.clone(),
        certifier.identity.clone(),
        state.clone(),
    ));
    let replica = Replica::start(storage, peers.clone()).await.map_err(failed)?;
    let (door, host) = (own_address(agents.address()), Arc::new(OnceLock::<Weak<Master>>::new()));
    let served_by = host.clone();
    let router = Router::open(agents, certifier.identity.clone(), move |link, origin| {
        let serving =
            served_by.get().and_then(Weak::upgrade).map(|master| master.serve(link, origin));
        async { futures_util::future::OptionFuture::from(serving).await.unwrap_or_default() }
    })?;
    certifier.certify(&state, &router)?;
    let api_door = own_address(api.address());
    router.open_api(api);
    let master = Arc::new(Master {
        tails: Tails::open(&config.data.join(STORE).join("tails"), config.retention.jobs)?,
        blob_store: BlobStore::open(&config.data, config.files_bytes)?.into(),
        disk_budget: Default::default(),
        api_door,
        name: member.name.clone(),
        member: member.into(),
        pre_auth: PreAuthLimiter::new(
            http::MAX_ANONYMOUS.min(covey_base::file_limit() / 2) as usize
        ),
        loop_thread: watch::Sender::default(),
        office: watch::Sender::default(),
        heard: watch::Sender::default(),
        trouble: watch::Sender::new("it has just started".into()),
        config,
        contact,
        door,
        certifier,
        router,
        replica,
        peers,
    });
    _ = host.set(Arc::downgrade(&master));
    scrapes.map(|listener| tokio::spawn(master.serve_metrics(listener)));
    let ended = tokio::select! { failure = master.run() => Err(failure), () = stop => Ok(()) };
    // The loop may be in the middle of a turn, and needs the runtime and the store until that ends.
    _ = tokio::time::timeout(LAST_TURN_WITHIN, master.loop_thread.closed()).await;
    _ = master.replica.raft.shutdown().await;
    ended
}
