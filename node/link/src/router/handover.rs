//! A master that does not lead hands each client's connection, unread, to the one that does.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use covey_base::frame;
use covey_pki::{Identity, Principal};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Port;
use super::forward::splice;
use crate::preamble::{MAX_PREAMBLE_BYTES, Preamble};
use crate::socket::{Socket, with_dial_timeout};
use crate::{Link, Protocol};

/// Long enough for most elections, and under the time that a dialler gives a handshake.
pub const ELECTION_TIMEOUT: Duration = Duration::from_millis(3500);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaderRoute {
    Own,
    /// The leader's address.
    Other(String),
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    pub(super) from: SocketAddr,
    #[serde(rename = "door")]
    pub(super) port: Port,
    #[serde(rename = "knock")]
    pub(super) preamble: Option<Preamble>,
}

pub(super) struct Handovers {
    identity: Arc<Identity>,
    /// Which master leads. On an agent this is always `Own`.
    leader: watch::Sender<LeaderRoute>,
}

impl Handovers {
    pub(super) fn new(identity: Arc<Identity>, leader: LeaderRoute) -> Self {
        Self { identity, leader: watch::Sender::new(leader) }
    }

    /// Whether this daemon serves its clients itself, as an agent and the leader do.
    pub(super) fn serves_itself(&self) -> bool {
        *self.leader.borrow() == LeaderRoute::Own
    }

    pub(super) fn set_leader(&self, leader: LeaderRoute) {
        self.leader.send_if_modified(|old| std::mem::replace(old, leader.clone()) != leader);
    }

    /// Opens a link on which the leader awaits the connection. `None` if this master leads, or none
    /// does.
    pub(super) async fn find_leader(&self, handover: &Handover) -> Option<(Link, LeaderRoute)> {
        let mut leaders = self.leader.subscribe();
        let until = Instant::now() + ELECTION_TIMEOUT;
        loop {
            let leader = leaders.borrow_and_update().clone();
            let offer = async {
                let LeaderRoute::Other(address) = &leader else { return None };
                let mut link =
                    Link::dial_master(&self.identity, address, Protocol::Handover).await.ok()?;
                frame::write(&mut link.stream, handover).await.ok()?;
                frame::read::<bool>(&mut link.stream, 1).await.ok()?.then_some(link)
            };
            if leader == LeaderRoute::Own {
                return None;
            }
            tokio::select! {
                Some(link) = offer => return Some((link, leader)),
                changed = timeout_at(until, leaders.changed()) => changed.ok()?.ok()?,
            }
        }
    }

    /// Forwards a connection to the leader until the leader changes, since a leader that has hung
    /// would never close it.
    pub(super) async fn hand_over(&self, socket: Socket, link: Link, leader: LeaderRoute) {
        let mut leaders = self.leader.subscribe();
        let local = link.local_address();
        tokio::select! {
            () = splice(socket, Socket::pipe(link.stream, local)) => {}
            _ = leaders.wait_for(|now| *now != leader) => {}
        }
    }

    /// The leader's end of a handover. A master that has only just been elected may need a moment
    /// to learn that it leads.
    pub(super) async fn accept(&self, mut link: Link) -> io::Result<(Socket, Handover)> {
        if !matches!(link.peer().map(|it| it.principal), Some(Principal::Master(_))) {
            return Err(io::Error::other("only a master may hand a connection over"));
        }
        let handover =
            with_dial_timeout(frame::read(&mut link.stream, 2 * MAX_PREAMBLE_BYTES)).await?;
        let mut leaders = self.leader.subscribe();
        let settled = tokio::time::timeout(
            ELECTION_TIMEOUT,
            leaders.wait_for(|it| *it != LeaderRoute::Unknown),
        );
        let is_leader =
            settled.await.is_ok_and(|leader| leader.is_ok_and(|it| *it == LeaderRoute::Own));
        with_dial_timeout(frame::write(&mut link.stream, &is_leader)).await?;
        let local = link.local_address();
        if !is_leader {
            return Err(io::Error::other("this master does not lead"));
        }
        Ok((Socket::pipe(link.stream, local), handover))
    }
}
