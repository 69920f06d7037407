//! A daemon's listeners and borders. The router accepts the links that are for this daemon, and
//! forwards the others.
//!
//! The router forwards only up the tree to a master, or along a route that a master has signed, and
//! only to something that answers a preamble. It is therefore no proxy to anything but the fleet's
//! own TLS.

mod admit;
mod borders;
mod certificates;
mod forward;
mod handover;
mod parallel;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::Context;
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::{oneshot, watch};
use tokio_rustls::TlsAcceptor;

pub(crate) use self::admit::read_preamble;
pub use self::borders::{BorderDial, QuicUse};
pub use self::handover::{ELECTION_TIMEOUT, LeaderRoute};
use covey_base::{FilePressure, TokenBucket};
use covey_pki::{Identity, MASTER, Node};

use crate::socket::Socket;
use crate::{Border, Link, Listener, PreAuthLimiter};

const MAX_HANDSHAKES: usize = 1024;
const MAX_TUNNELS: usize = 1024;
/// Anyone may ask to be forwarded up to a master, so such connections have a limit of their own.
const MAX_UPSTREAM: usize = 512;

/// Where a link has come from.
#[derive(Clone, Copy)]
pub struct Origin {
    /// The last hop.
    pub address: SocketAddr,
    pub is_for_api: bool,
    /// The agent that a client says it has come in by.
    pub via: Option<Node>,
    /// How short of descriptors this daemon was when it took the connection.
    pub pressure: FilePressure,
}

/// The way to the next relay up, or to the master.
#[derive(Clone)]
pub enum UpstreamRoute {
    Address { node: Node, address: String, proxy: Option<String> },
    Border(Border),
}

pub struct Router {
    identity: Arc<Identity>,
    node: Node,
    listening: SocketAddr,
    /// The runtime that serves the links which are for this daemon.
    control: tokio::runtime::Handle,
    handle: Box<dyn Fn(Link, Origin) -> BoxFuture<'static, ()> + Send + Sync>,
    handshakes: PreAuthLimiter,
    tunnels: PreAuthLimiter,
    upstream: PreAuthLimiter,
    /// Bound for the first border, so that an ordinary host has no UDP port.
    quic: OnceLock<Option<quinn::Endpoint>>,
    state: Mutex<State>,
    parent_dialled: watch::Sender<()>,
    /// Which master leads. On an agent this is always `Own`.
    leader: watch::Sender<LeaderRoute>,
}

#[derive(Default)]
struct State {
    is_relay: bool,
    upstream: Option<UpstreamRoute>,
    api: Option<TlsAcceptor>,
    /// Who waits for the parent's next call, to renew over it.
    renewer: Option<oneshot::Sender<Socket>>,
    /// The newest last.
    borders: Vec<Border>,
    /// The rate limit for each daemon across a border. Streams share these, and so follow a change
    /// of rate.
    buckets: BTreeMap<Node, Arc<TokenBucket>>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
enum Port {
    Members,
    Api,
}

impl Router {
    /// Serves `listener`.
    pub fn open<F: Future<Output = ()> + Send + 'static>(
        listener: Listener,
        identity: Arc<Identity>,
        handle: impl Fn(Link, Origin) -> F + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let node = identity.principal().node().context("a user's certificate cannot serve")?;
        let router = Arc::new(Self {
            identity,
            node,
            listening: listener.address(),
            control: tokio::runtime::Handle::current(),
            handle: Box::new(move |link, origin| handle(link, origin).boxed()),
            handshakes: PreAuthLimiter::new(MAX_HANDSHAKES),
            tunnels: PreAuthLimiter::new(MAX_TUNNELS),
            upstream: PreAuthLimiter::new(MAX_UPSTREAM),
            quic: OnceLock::new(),
            state: Mutex::new(State { is_relay: node == MASTER, ..State::default() }),
            parent_dialled: watch::Sender::new(()),
            leader: watch::Sender::new(if node == MASTER {
                LeaderRoute::Unknown
            } else {
                LeaderRoute::Own
            }),
        });
        tokio::spawn(router.clone().listen(listener, Port::Members));
        Ok(router)
    }

    /// Also serves HTTPS, once [`Self::certify_api`] has been called.
    pub fn open_api(self: &Arc<Self>, listener: Listener) {
        tokio::spawn(self.clone().listen(listener, Port::Api));
    }

    pub fn set_relay(&self, is_relay: bool) {
        self.state().is_relay = is_relay;
    }

    pub fn is_relay(&self) -> bool {
        self.state().is_relay
    }

    /// The payload that has gone to each daemon across a border, since the last call.
    pub fn take_sent_bytes(&self) -> Vec<(Node, u64)> {
        self.state()
            .buckets
            .iter()
            .map(|(&node, bucket)| (node, bucket.sent_bytes.swap(0, Relaxed)))
            .collect()
    }

    /// Caps the payload that is sent to each of these daemons, and lifts every other cap.
    pub fn set_rates(&self, rates: impl IntoIterator<Item = (Node, u64)>) {
        let rates = BTreeMap::from_iter(rates);
        for &node in rates.keys() {
            self.bucket(node);
        }
        for (node, bucket) in &self.state().buckets {
            bucket.set_rate(rates.get(node).copied().unwrap_or(TokenBucket::FREE));
        }
    }

    pub fn upstream(&self) -> Option<UpstreamRoute> {
        self.state().upstream.clone()
    }

    pub fn set_upstream(&self, upstream: Option<UpstreamRoute>) {
        self.state().upstream = upstream;
    }

    fn bucket(&self, node: Node) -> Arc<TokenBucket> {
        self.state()
            .buckets
            .entry(node)
            .or_insert_with(|| TokenBucket::new(TokenBucket::FREE))
            .clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
