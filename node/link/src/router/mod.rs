//! A daemon's listeners and borders. The router accepts the links that are for this daemon, and
//! forwards the others.
//!
//! The router forwards only up the tree to a master, or along a route that a master has signed, and
//! only to something that answers a preamble. It is therefore no proxy to anything but the fleet's
//! own TLS.

mod borders;
mod certificates;
mod forward;
mod handover;
mod parallel;
mod rates;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use anyhow::Context;
use covey_base::{FilePressure, frame};
use covey_pki::{Identity, MASTER, Node};
use futures_util::future::{BoxFuture, FutureExt};

use self::borders::Borders;
pub use self::borders::{BorderDial, QuicUse};
use self::certificates::Certificates;
pub use self::forward::UpstreamRoute;
use self::forward::{Forwarder, splice};
pub use self::handover::{ELECTION_TIMEOUT, LeaderRoute};
use self::handover::{Handover, Handovers};
use crate::border::BorderEnd;
use crate::preamble::{Answer, MAX_PREAMBLE_BYTES, Preamble, WRONG_PORT};
use crate::socket::{Socket, with_dial_timeout};
use crate::{Border, DialError, Link, Listener, PreAuthLimiter, PreAuthSlot, Protocol};

const MAX_HANDSHAKES: usize = 1024;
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
    /// How short of descriptors this daemon was when it took the connection.
    pub pressure: FilePressure,
}

/// Finds out what each new connection is for, and takes it there.
pub struct Router {
    pub borders: Arc<Borders>,
    pub forwarder: Forwarder,
    pub certificates: Certificates,
    handovers: Handovers,
    identity: Arc<Identity>,
    node: Node,
    /// The runtime that serves the links which are for this daemon.
    control: tokio::runtime::Handle,
    handle: Box<dyn Fn(Link, Origin) -> BoxFuture<'static, ()> + Send + Sync>,
    handshakes: Arc<PreAuthLimiter>,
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
        let handshakes = Arc::new(PreAuthLimiter::new(MAX_HANDSHAKES));
        let leader = if node == MASTER { LeaderRoute::Unknown } else { LeaderRoute::Own };
        let router = Arc::new_cyclic(|router: &Weak<Self>| {
            let router = router.clone();
            let accept_stream = Box::new(move |socket, from| {
                if let Some(router) = router.upgrade() {
                    router.accept_stream(socket, from);
                }
            });
            let borders = Arc::new(Borders::new(
                identity.clone(),
                listener.address(),
                handshakes.clone(),
                accept_stream,
            ));
            borders.set_relay(node == MASTER);
            Self {
                forwarder: Forwarder::new(identity.clone(), node, borders.clone()),
                borders,
                certificates: Certificates::new(identity.clone()),
                handovers: Handovers::new(identity.clone(), leader),
                identity,
                node,
                control: tokio::runtime::Handle::current(),
                handle: Box::new(move |link, origin| handle(link, origin).boxed()),
                handshakes,
            }
        });
        tokio::spawn(router.clone().listen(listener, Port::Members));
        Ok(router)
    }

    /// Also serves HTTPS, once the API has a certificate.
    pub fn open_api(self: &Arc<Self>, listener: Listener) {
        tokio::spawn(self.clone().listen(listener, Port::Api));
    }

    /// Only the leader keeps borders.
    pub fn set_leader_route(&self, leader: LeaderRoute) {
        if leader != LeaderRoute::Own {
            self.borders.all().iter().for_each(Border::close);
        }
        self.handovers.set_leader(leader);
    }

    /// Dials a border. A child that needs a certificate is first taken to a master.
    pub async fn dial_border(
        self: &Arc<Self>,
        address: &str,
        how: BorderDial<'_>,
    ) -> Result<Border, DialError> {
        let failed = |error| DialError::Failed(address.into(), error);
        let mut socket = Socket::connect(address, how.proxy).await.map_err(failed)?;
        let from = socket.tcp().map_or(Ok(socket.local), |tcp| tcp.peer_addr()).map_err(failed)?;
        let answer = socket.preamble(&Preamble::Border { is_parent: how.as_parent }).await;
        if let Answer::Enrolling = answer.map_err(failed)? {
            let enrolled = if how.as_parent { self.enrol_over(socket).await } else { Ok(()) };
            let cause = enrolled.map_or_else(|error| format!(": {error:#}"), |()| String::new());
            return Err(failed(io::Error::other(format!("it needed a certificate first{cause}"))));
        }
        self.borders.add_dialled(socket, from, address, how).await
    }

    /// Takes a host that needs a certificate, and that this end has dialled, to a master.
    async fn enrol_over(self: &Arc<Self>, socket: Socket) -> anyhow::Result<()> {
        if self.node != MASTER {
            splice(socket, self.forwarder.open_next(&Preamble::Enrol).await?).await;
        } else {
            let from = socket.tcp().context("it was not dialled")?.peer_addr()?;
            let slot =
                self.handshakes.enter(from.ip()).context("too many connections are opening")?;
            self.clone().receive(socket, from, Port::Members, slot).await;
        }
        Ok(())
    }

    async fn listen(self: Arc<Self>, listener: Listener, port: Port) {
        loop {
            let (socket, from) = listener.accept().await;
            if let Some(slot) = self.handshakes.enter(from.ip()) {
                tokio::spawn(self.clone().receive(socket, from, port, slot));
            }
        }
    }

    /// Takes a stream that a border's other end has opened.
    fn accept_stream(self: &Arc<Self>, socket: Socket, from: SocketAddr) {
        // A stream with no slot is dropped. If it waited, it would hold whatever its sender had put
        // in its window.
        if let Some(slot) = self.handshakes.enter(from.ip()) {
            self.control.spawn(self.clone().receive(socket, from, Port::Members, slot));
        }
    }

    /// Opens and then serves one connection. The two parts are boxed separately, so that an idle
    /// link keeps none of the memory of its opening.
    fn receive(
        self: Arc<Self>,
        socket: Socket,
        from: SocketAddr,
        port: Port,
        slot: PreAuthSlot,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let serving = match Box::pin(self.open_link(socket, from, port, slot)).await {
                Ok(Some((link, origin))) => (self.handle)(link, origin),
                Ok(None) => return,
                Err(error) => {
                    return tracing::debug!(%from, "a connection came to nothing: {error}");
                }
            };
            serving.await;
        })
    }

    /// Reads the preamble, and returns the link if it is for this daemon.
    async fn open_link(
        self: &Arc<Self>,
        mut socket: Socket,
        from: SocketAddr,
        port: Port,
        slot: PreAuthSlot,
    ) -> io::Result<Option<(Link, Origin)>> {
        let preamble = slot.hold(with_dial_timeout(read_preamble(&mut socket))).await?;
        slot.note_spoken();
        let is_for_leader = port == Port::Api
            || matches!(
                preamble,
                Some(Preamble::Api { .. } | Preamble::Enrol | Preamble::Tunnel { .. })
            );
        let caller = Handover { from, port, preamble };
        let mut pressure = socket.file_pressure();
        if is_for_leader && !self.handovers.serves_itself() {
            // A connection that is handed over takes a second descriptor, for as long as it lasts.
            pressure = pressure.max(FilePressure::now());
            if pressure == FilePressure::Low
                && let Some((link, leader)) =
                    slot.hold(self.handovers.find_leader(&caller).map(Ok)).await?
            {
                drop(slot);
                self.handovers.hand_over(socket, link, leader).await;
                return Ok(None);
            }
        }
        match self.admit(socket, caller, slot, pressure).await? {
            Some((link, _)) if link.protocol() == Some(Protocol::Handover) => {
                let (socket, caller) = self.handovers.accept(link).await?;
                let Some(slot) = self.handshakes.enter(caller.from.ip()) else { return Ok(None) };
                Box::pin(self.admit(socket, caller, slot, pressure)).await
            }
            admitted => Ok(admitted),
        }
    }

    async fn admit(
        self: &Arc<Self>,
        mut socket: Socket,
        Handover { from: address, port, preamble }: Handover,
        slot: PreAuthSlot,
        pressure: FilePressure,
    ) -> io::Result<Option<(Link, Origin)>> {
        if matches!(preamble, Some(Preamble::Probe)) && port == Port::Members {
            let has_udp = self.borders.is_relay() && self.borders.endpoint().is_some();
            let answer = Answer::Probed { time: covey_base::wall_time(), has_udp };
            return with_dial_timeout(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        if matches!(preamble, Some(Preamble::Border { .. })) && !self.handovers.serves_itself() {
            let refusal = Answer::Refused { reason: "that master does not lead".into() };
            return with_dial_timeout(frame::write(&mut socket, &refusal)).await.map(|()| None);
        }
        if let (Some(Preamble::CallBack), Some(node)) = (&preamble, socket.opened_across) {
            let answer =
                match parallel::call_back(&self.identity, &self.borders, node, address).await {
                    Ok(()) => Answer::Open,
                    Err(error) => Answer::Refused { reason: error.to_string() },
                };
            return with_dial_timeout(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        let mut origin = Origin { address, is_for_api: port == Port::Api, via: None, pressure };
        let is_master = self.node == MASTER;
        let is_parent = matches!(preamble, Some(Preamble::Border { is_parent: true }));
        if is_parent && let Some(renewer) = self.certificates.take_renewer() {
            with_dial_timeout(frame::write(&mut socket, &Answer::Enrolling)).await?;
            _ = renewer.send(socket);
            return Ok(None);
        }
        let acceptor = match (&preamble, port) {
            (None, Port::Api) => self.certificates.api_acceptor(),
            (Some(Preamble::Api { via }), _) if is_master => {
                origin.is_for_api = true;
                origin.via = *via;
                self.certificates.api_acceptor()
            }
            (
                None | Some(Preamble::Here | Preamble::Border { .. } | Preamble::Parallel { .. }),
                Port::Members,
            ) => self.certificates.member_acceptor(),
            (Some(Preamble::Enrol), Port::Members) if is_master => {
                self.certificates.member_acceptor()
            }
            (Some(Preamble::Tunnel { ticket, .. }), Port::Api)
                if self.forwarder.is_whole_route(ticket) =>
            {
                origin.is_for_api = false;
                self.certificates.member_acceptor()
            }
            (Some(preamble), _)
                if port == Port::Members || matches!(preamble, Preamble::Tunnel { .. }) =>
            {
                drop(slot);
                return self.forwarder.forward(socket, address, preamble).await.map(|()| None);
            }
            _ => None,
        };
        let Some(acceptor) = acceptor else {
            let refusal = Answer::Refused { reason: WRONG_PORT.into() };
            return with_dial_timeout(frame::write(&mut socket, &refusal)).await.map(|()| None);
        };
        if preamble.is_some() {
            socket.is_tunnel |= !matches!(preamble, Some(Preamble::Border { .. }));
            with_dial_timeout(frame::write(&mut socket, &Answer::Open)).await?;
        }
        let link = slot.hold(with_dial_timeout(Link::accept(&acceptor, socket))).await;
        if is_parent && let Err(error) = &link {
            self.identity.note_failure(error);
        }
        let link = link?;
        if link.protocol() != Some(Protocol::Border) {
            return Ok(Some((link, origin)));
        }
        if let Some(Preamble::Parallel { is_call_back }) = preamble {
            return parallel::accept(&self.borders, link, address, is_call_back).map(|()| None);
        }
        self.borders.add(link, address, BorderEnd::Dialled { is_parent }).map(|_| None)
    }
}

/// `None` if TLS begins at once, which on a border's stream it never does.
pub(crate) async fn read_preamble(socket: &mut Socket) -> io::Result<Option<Preamble>> {
    let mut first = [0];
    if let Some(tcp) = socket.tcp() {
        tcp.peek(&mut first).await?;
    }
    match first {
        [TLS_HANDSHAKE] => Ok(None),
        _ => frame::read(socket, MAX_PREAMBLE_BYTES).await.map(Some),
    }
}
