//! Finds out what each new connection is for, and takes it there.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use covey_base::{FilePressure, frame};
use covey_pki::{MASTER, Node};
use futures_util::future::{BoxFuture, FutureExt};

use super::handover::Handed;
use super::{Door, LeaderRoute, Origin, Router};
use crate::preamble::{Answer, MAX_PREAMBLE_BYTES, Preamble, WRONG_PORT};
use crate::socket::{Socket, promptly};
use crate::{Link, Listener, PreAuthSlot, Protocol};

/// The first byte of a TLS handshake, and never that of a frame.
const TLS_HANDSHAKE: u8 = 0x16;

impl Router {
    pub(super) async fn listen(self: Arc<Self>, listener: Listener, door: Door) {
        loop {
            let (socket, from) = listener.accept().await;
            if let Some(seat) = self.handshakes.enter(from.ip()) {
                tokio::spawn(self.clone().receive(socket, from, door, seat));
            }
        }
    }

    /// Takes a stream that a border's other end has opened.
    pub(super) fn accept(self: &Arc<Self>, mut socket: Socket, from: SocketAddr, node: Node) {
        socket.bucket = Some(self.bucket(node));
        // One that waited would hold whatever its sender had put in its window.
        if let Some(seat) = self.handshakes.enter(from.ip()) {
            tokio::spawn(self.clone().receive(socket, from, Door::Members, seat));
        }
    }

    /// Boxed in two parts, so that an idle link keeps none of the memory of its opening.
    pub(super) fn receive(
        self: Arc<Self>,
        socket: Socket,
        from: SocketAddr,
        door: Door,
        seat: PreAuthSlot,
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
        seat: PreAuthSlot,
    ) -> io::Result<Option<(Link, Origin)>> {
        let preamble = seat.hold(promptly(read_preamble(&mut socket))).await?;
        seat.note_spoken();
        let is_for_leader = door == Door::Api
            || matches!(
                preamble,
                Some(Preamble::Api { .. } | Preamble::Enrol | Preamble::Tunnel { .. })
            );
        let caller = Handed { from, door, preamble };
        let mut pressure = socket.file_pressure();
        if is_for_leader && *self.lead.borrow() != LeaderRoute::Own {
            // A connection that is handed over takes a second descriptor, for as long as it lasts.
            pressure = pressure.max(FilePressure::now());
            if pressure == FilePressure::Low
                && let Some(leader) = seat.hold(self.find_leader(&caller).map(Ok)).await?
            {
                drop(seat);
                self.hand_over(socket, leader).await;
                return Ok(None);
            }
        }
        match self.admit(socket, caller, seat, pressure).await? {
            Some((link, _)) if link.protocol() == Some(Protocol::Handover) => {
                let (socket, caller) = self.take_over(link).await?;
                let Some(seat) = self.handshakes.enter(caller.from.ip()) else { return Ok(None) };
                Box::pin(self.admit(socket, caller, seat, pressure)).await
            }
            admitted => Ok(admitted),
        }
    }

    async fn admit(
        self: &Arc<Self>,
        mut socket: Socket,
        Handed { from: address, door, preamble }: Handed,
        seat: PreAuthSlot,
        pressure: FilePressure,
    ) -> io::Result<Option<(Link, Origin)>> {
        if matches!(preamble, Some(Preamble::Probe)) && door == Door::Members {
            let has_udp = self.is_relay() && self.endpoint().is_some();
            let answer = Answer::Probed { time: covey_base::wall_time(), has_udp };
            return promptly(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        if matches!(preamble, Some(Preamble::Border { .. }))
            && *self.lead.borrow() != LeaderRoute::Own
        {
            let refusal = Answer::Refused { reason: "that master does not lead".into() };
            return promptly(frame::write(&mut socket, &refusal)).await.map(|()| None);
        }
        let (mut origin, is_master) = (
            Origin { address, is_for_api: door == Door::Api, via: None, pressure },
            self.node == MASTER,
        );
        let is_parent = matches!(preamble, Some(Preamble::Border { is_parent: true }));
        let renewer = is_parent.then(|| self.state().renewer.take()).flatten();
        if let Some(renewer) = renewer.filter(|it| !it.is_closed()) {
            promptly(frame::write(&mut socket, &Answer::Enrolling)).await?;
            return Ok(renewer.send(socket).ok().and(None));
        }
        let acceptor = match (&preamble, door) {
            (None, Door::Api) => self.state().api.clone(),
            (Some(Preamble::Api { via }), _) if is_master => {
                (origin.is_for_api, origin.via) = (true, *via);
                self.state().api.clone()
            }
            (None | Some(Preamble::Here | Preamble::Border { .. }), Door::Members) => {
                self.members()
            }
            (Some(Preamble::Enrol), Door::Members) if is_master => self.members(),
            (Some(Preamble::Tunnel { permit, .. }), Door::Api) if self.is_whole_route(permit) => {
                origin.is_for_api = false;
                self.members()
            }
            (Some(preamble), _)
                if door == Door::Members || matches!(preamble, Preamble::Tunnel { .. }) =>
            {
                drop(seat);
                return self.forward(socket, address, preamble).await.map(|()| None);
            }
            _ => None,
        };
        let Some(acceptor) = acceptor else {
            let refusal = Answer::Refused { reason: WRONG_PORT.into() };
            return promptly(frame::write(&mut socket, &refusal)).await.map(|()| None);
        };
        if preamble.is_some() {
            socket.is_tunnel |= !matches!(preamble, Some(Preamble::Border { .. }));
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
