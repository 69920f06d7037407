//! Finds out what each new connection is for, and takes it there.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use covey_base::{FilePressure, frame};
use covey_pki::{MASTER, Node};
use futures_util::future::{BoxFuture, FutureExt};

use super::handover::Handover;
use super::{LeaderRoute, Origin, Port, Router};
use crate::border::BorderEnd;
use crate::preamble::{Answer, MAX_PREAMBLE_BYTES, Preamble, WRONG_PORT};
use crate::socket::{Socket, with_dial_timeout};
use crate::{Link, Listener, PreAuthSlot, Protocol};

/// The first byte of a TLS handshake, and never that of a frame.
const TLS_HANDSHAKE: u8 = 0x16;

impl Router {
    pub(super) async fn listen(self: Arc<Self>, listener: Listener, port: Port) {
        loop {
            let (socket, from) = listener.accept().await;
            if let Some(slot) = self.handshakes.enter(from.ip()) {
                tokio::spawn(self.clone().receive(socket, from, port, slot));
            }
        }
    }

    /// Takes a stream that a border's other end has opened.
    pub(super) fn accept(self: &Arc<Self>, mut socket: Socket, from: SocketAddr, node: Node) {
        socket.bucket = Some(self.bucket(node));
        socket.opened_across = Some(node);
        // A stream with no slot is dropped. If it waited, it would hold whatever its sender had put
        // in its window.
        if let Some(slot) = self.handshakes.enter(from.ip()) {
            self.control.spawn(self.clone().receive(socket, from, Port::Members, slot));
        }
    }

    /// Opens and then serves one connection. The two parts are boxed separately, so that an idle
    /// link keeps none of the memory of its opening.
    pub(super) fn receive(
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
        if is_for_leader && *self.leader.borrow() != LeaderRoute::Own {
            // A connection that is handed over takes a second descriptor, for as long as it lasts.
            pressure = pressure.max(FilePressure::now());
            if pressure == FilePressure::Low
                && let Some((link, leader)) = slot.hold(self.find_leader(&caller).map(Ok)).await?
            {
                drop(slot);
                self.hand_over(socket, link, leader).await;
                return Ok(None);
            }
        }
        match self.admit(socket, caller, slot, pressure).await? {
            Some((link, _)) if link.protocol() == Some(Protocol::Handover) => {
                let (socket, caller) = self.accept_handover(link).await?;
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
            let has_udp = self.is_relay() && self.endpoint().is_some();
            let answer = Answer::Probed { time: covey_base::wall_time(), has_udp };
            return with_dial_timeout(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        if matches!(preamble, Some(Preamble::Border { .. }))
            && *self.leader.borrow() != LeaderRoute::Own
        {
            let refusal = Answer::Refused { reason: "that master does not lead".into() };
            return with_dial_timeout(frame::write(&mut socket, &refusal)).await.map(|()| None);
        }
        if let (Some(Preamble::CallBack), Some(node)) = (&preamble, socket.opened_across) {
            let answer = match self.call_back(node, address).await {
                Ok(()) => Answer::Open,
                Err(error) => Answer::Refused { reason: error.to_string() },
            };
            return with_dial_timeout(frame::write(&mut socket, &answer)).await.map(|()| None);
        }
        let mut origin = Origin { address, is_for_api: port == Port::Api, via: None, pressure };
        let is_master = self.node == MASTER;
        let is_parent = matches!(preamble, Some(Preamble::Border { is_parent: true }));
        let renewer = if is_parent { self.state().renewer.take() } else { None };
        if let Some(renewer) = renewer.filter(|it| !it.is_closed()) {
            with_dial_timeout(frame::write(&mut socket, &Answer::Enrolling)).await?;
            _ = renewer.send(socket);
            return Ok(None);
        }
        let acceptor = match (&preamble, port) {
            (None, Port::Api) => self.state().api.clone(),
            (Some(Preamble::Api { via }), _) if is_master => {
                origin.is_for_api = true;
                origin.via = *via;
                self.state().api.clone()
            }
            (
                None | Some(Preamble::Here | Preamble::Border { .. } | Preamble::Parallel { .. }),
                Port::Members,
            ) => self.member_acceptor(),
            (Some(Preamble::Enrol), Port::Members) if is_master => self.member_acceptor(),
            (Some(Preamble::Tunnel { ticket, .. }), Port::Api) if self.is_whole_route(ticket) => {
                origin.is_for_api = false;
                self.member_acceptor()
            }
            (Some(preamble), _)
                if port == Port::Members || matches!(preamble, Preamble::Tunnel { .. }) =>
            {
                drop(slot);
                return self.forward(socket, address, preamble).await.map(|()| None);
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
            return self.accept_parallel(link, address, is_call_back).map(|()| None);
        }
        self.add_border(link, address, BorderEnd::Dialled { is_parent }).map(|_| None)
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
