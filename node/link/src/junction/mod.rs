//! A daemon's doors and borders: it takes the links that are for it, and passes on the others.
//!
//! It passes on only up the tree to a master, or along a route that a master has signed, and only to
//! something that answers a knock. It is thus no proxy to anything but the fleet's own TLS.

mod borders;
mod certificates;
mod forward;
mod handover;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::Context;
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::{oneshot, watch};
use tokio_rustls::TlsAcceptor;

pub use self::borders::Crossing;
use self::handover::Handed;
pub use self::handover::{ELECTION_PATIENCE, Lead};
use crate::knock::{Answer, Knock, MAX_KNOCK_BYTES, WRONG_PORT};
use crate::socket::{Socket, promptly};
use crate::{Border, Bucket, Identity, Link, Listener, Lobby, MASTER, Node, Protocol, Seat, frame};

const MAX_HANDSHAKES: usize = 1024;
const MAX_TUNNELS: usize = 1024;
/// Anyone may ask to be taken up to a master, so those have places of their own.
const MAX_UPWARD: usize = 512;
/// The first byte of a TLS handshake, and never that of a frame.
const TLS_HANDSHAKE: u8 = 0x16;

/// Where a link has come from.
#[derive(Clone, Copy)]
pub struct Origin {
    /// The last hop.
    pub address: SocketAddr,
    pub is_for_api: bool,
    /// The agent that a client says it has come in by.
    pub via: Option<Node>,
}

/// The way to the next relay up, or to the master.
#[derive(Clone)]
pub enum Upward {
    Address { node: Node, address: String, proxy: Option<String> },
    Border(Border),
}

pub struct Junction {
    identity: Arc<Identity>,
    node: Node,
    listening: SocketAddr,
    handle: Box<dyn Fn(Link, Origin) -> BoxFuture<'static, ()> + Send + Sync>,
    handshakes: Lobby,
    tunnels: Lobby,
    upward: Lobby,
    /// Bound for the first border, so that an ordinary host has no UDP port.
    quic: OnceLock<Option<quinn::Endpoint>>,
    state: Mutex<State>,
    border_came: watch::Sender<()>,
    /// A relay always has its own.
    lead: watch::Sender<Lead>,
}

#[derive(Default)]
struct State {
    is_relay: bool,
    upward: Option<Upward>,
    api: Option<TlsAcceptor>,
    /// Who waits for the parent's next call, to renew over it.
    renewer: Option<oneshot::Sender<Socket>>,
    /// The newest last.
    borders: Vec<Border>,
    /// For each daemon across a border. Streams keep theirs, and so follow a change of its rate.
    buckets: BTreeMap<Node, Arc<Bucket>>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
enum Door {
    Members,
    Api,
}

impl Junction {
    /// Serves `listener`.
    pub fn open<F: Future<Output = ()> + Send + 'static>(
        listener: Listener,
        identity: Arc<Identity>,
        handle: impl Fn(Link, Origin) -> F + Send + Sync + 'static,
    ) -> anyhow::Result<Arc<Self>> {
        let node = identity.principal().node().context("a user's certificate cannot serve")?;
        let junction = Arc::new(Self {
            identity,
            node,
            listening: listener.address(),
            handle: Box::new(move |link, origin| handle(link, origin).boxed()),
            handshakes: Lobby::new(MAX_HANDSHAKES),
            tunnels: Lobby::new(MAX_TUNNELS),
            upward: Lobby::new(MAX_UPWARD),
            quic: OnceLock::new(),
            state: Mutex::new(State { is_relay: node == MASTER, ..State::default() }),
            border_came: watch::Sender::new(()),
            lead: watch::Sender::new(if node == MASTER { Lead::Unknown } else { Lead::Own }),
        });
        tokio::spawn(junction.clone().listen(listener, Door::Members));
        Ok(junction)
    }

    /// Also serves HTTPS, once [`Self::certify_api`] has been called.
    pub fn open_api(self: &Arc<Self>, listener: Listener) {
        tokio::spawn(self.clone().listen(listener, Door::Api));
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
        rates.keys().for_each(|&node| _ = self.bucket(node));
        for (node, bucket) in &self.state().buckets {
            bucket.set_rate(rates.get(node).copied().unwrap_or(Bucket::FREE));
        }
    }

    pub fn upward(&self) -> Option<Upward> {
        self.state().upward.clone()
    }

    pub fn set_upward(&self, upward: Option<Upward>) {
        self.state().upward = upward;
    }

    async fn listen(self: Arc<Self>, listener: Listener, door: Door) {
        loop {
            let (socket, from) = listener.accept().await;
            if let Some(seat) = self.handshakes.enter(from.ip()) {
                tokio::spawn(self.clone().receive(socket, from, door, seat));
            }
        }
    }

    /// Takes a stream that a border's other end has opened.
    fn accept(self: &Arc<Self>, mut socket: Socket, from: SocketAddr, node: Node) {
        socket.bucket = Some(self.bucket(node));
        // One that waited would hold whatever its sender had put in its window.
        if let Some(seat) = self.handshakes.enter(from.ip()) {
            tokio::spawn(self.clone().receive(socket, from, Door::Members, seat));
        }
    }

    /// Boxed in two parts, so that an idle link keeps none of the memory of its opening.
    fn receive(
        self: Arc<Self>,
        socket: Socket,
        from: SocketAddr,
        door: Door,
        seat: Seat,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            match Box::pin(self.greet(socket, from, door, seat))
                .await
                .map(|it| it.map(|(link, origin)| (self.handle)(link, origin)))
            {
                Ok(Some(serving)) => serving.await,
                Ok(None) => {}
                Err(error) => tracing::debug!(%from, "a connection came to nothing: {error}"),
            }
        })
    }

    /// Gives the link, if it is one for this daemon's owner.
    async fn greet(
        self: &Arc<Self>,
        mut socket: Socket,
        from: SocketAddr,
        door: Door,
        seat: Seat,
    ) -> io::Result<Option<(Link, Origin)>> {
        let knock = seat.hold(promptly(read_knock(&mut socket))).await?;
        seat.note_spoken();
        let is_for_leader = door == Door::Api
            || matches!(knock, Some(Knock::Api { .. } | Knock::Enrol | Knock::Tunnel { .. }));
        let caller = Handed { from, door, knock };
        if is_for_leader && let Some(leader) = seat.hold(self.find_leader(&caller).map(Ok)).await? {
            drop(seat);
            self.hand_over(socket, leader).await;
            return Ok(None);
        }
        match self.admit(socket, caller, seat).await? {
            Some((link, _)) if link.protocol() == Some(Protocol::Handover) => {
                let (socket, caller) = self.take_over(link).await?;
                let Some(seat) = self.handshakes.enter(caller.from.ip()) else { return Ok(None) };
                Box::pin(self.admit(socket, caller, seat)).await
            }
            admitted => Ok(admitted),
        }
    }

    async fn admit(
        self: &Arc<Self>,
        mut socket: Socket,
        Handed { from: address, door, knock }: Handed,
        seat: Seat,
    ) -> io::Result<Option<(Link, Origin)>> {
        if matches!(knock, Some(Knock::Probe)) && door == Door::Members {
            let has_udp = self.is_relay() && self.endpoint().is_some();
            let answer = Answer::Probed { unix_ms: crate::unix_ms(), has_udp };
            return promptly(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        if matches!(knock, Some(Knock::Border { .. })) && *self.lead.borrow() != Lead::Own {
            let refusal = Answer::Refused { reason: "that master does not lead".into() };
            return promptly(frame::write(&mut socket, &refusal)).await.map(|()| None);
        }
        let (mut origin, is_master) =
            (Origin { address, is_for_api: door == Door::Api, via: None }, self.node == MASTER);
        let is_parent = matches!(knock, Some(Knock::Border { is_parent: true }));
        let renewer = is_parent.then(|| self.state().renewer.take()).flatten();
        if let Some(renewer) = renewer.filter(|it| !it.is_closed()) {
            promptly(frame::write(&mut socket, &Answer::Enrolling)).await?;
            return Ok(renewer.send(socket).ok().and(None));
        }
        let acceptor = match (&knock, door) {
            (None, Door::Api) => self.state().api.clone(),
            (Some(Knock::Api { via }), _) if is_master => {
                (origin.is_for_api, origin.via) = (true, *via);
                self.state().api.clone()
            }
            (None | Some(Knock::Here | Knock::Border { .. }), Door::Members) => self.members(),
            (Some(Knock::Enrol), Door::Members) if is_master => self.members(),
            (Some(Knock::Tunnel { permit, .. }), Door::Api) if self.is_whole_route(permit) => {
                origin.is_for_api = false;
                self.members()
            }
            (Some(knock), _) if door == Door::Members || matches!(knock, Knock::Tunnel { .. }) => {
                drop(seat);
                return self.forward(socket, address, knock).await.map(|()| None);
            }
            _ => None,
        };
        let Some(acceptor) = acceptor else {
            let refusal = Answer::Refused { reason: WRONG_PORT.into() };
            return promptly(frame::write(&mut socket, &refusal)).await.map(|()| None);
        };
        if knock.is_some() {
            socket.is_tunnel |= !matches!(knock, Some(Knock::Border { .. }));
            promptly(frame::write(&mut socket, &Answer::Open)).await?;
        }
        let link = seat.hold(promptly(Link::accept(&acceptor, socket))).await;
        let link =
            link.inspect_err(|error| _ = is_parent.then(|| self.identity.note_failure(error)))?;
        if link.protocol() != Some(Protocol::Border) {
            return Ok(Some((link, origin)));
        }
        self.add_border(link, address, is_parent, yamux::Mode::Server).map(|_| None)
    }

    fn bucket(&self, node: Node) -> Arc<Bucket> {
        self.state().buckets.entry(node).or_insert_with(|| Bucket::new(Bucket::FREE)).clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

/// `None` if TLS begins at once, which on a border's stream it never does.
pub(crate) async fn read_knock(socket: &mut Socket) -> io::Result<Option<Knock>> {
    let mut first = [0];
    if let Some(tcp) = socket.tcp() {
        tcp.peek(&mut first).await?;
    }
    match first {
        [TLS_HANDSHAKE] => Ok(None),
        _ => frame::read(socket, MAX_KNOCK_BYTES).await.map(Some),
    }
}
