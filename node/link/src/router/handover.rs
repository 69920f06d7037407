//! A master that does not lead hands each client's connection, unread, to the one that does.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use covey_base::frame;
use covey_pki::Principal;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::forward::splice;
use super::{Door, Router};
use crate::preamble::{MAX_PREAMBLE_BYTES, Preamble};
use crate::socket::{Socket, promptly};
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
pub(crate) struct Handed {
    pub(super) from: SocketAddr,
    pub(super) door: Door,
    #[serde(rename = "knock")]
    pub(super) preamble: Option<Preamble>,
}

impl Router {
    /// Only the leader keeps borders.
    pub fn set_leader_route(&self, lead: LeaderRoute) {
        if lead != LeaderRoute::Own {
            self.borders().iter().for_each(|border| border.close());
        }
        self.lead.send_if_modified(|old| std::mem::replace(old, lead.clone()) != lead);
    }

    /// A link on which the leader awaits the connection. `None` if this one leads, or none does.
    pub(super) async fn find_leader(&self, handed: &Handed) -> Option<(Link, LeaderRoute)> {
        let (mut leads, until) = (self.lead.subscribe(), Instant::now() + ELECTION_TIMEOUT);
        loop {
            let lead = leads.borrow_and_update().clone();
            let offer = async {
                let LeaderRoute::Other(address) = &lead else { return None };
                let mut link =
                    Link::dial_master(&self.identity, address, Protocol::Handover).await.ok()?;
                frame::write(&mut link.stream, handed).await.ok()?;
                frame::read::<bool>(&mut link.stream, 1).await.ok()?.then_some(link)
            };
            (lead != LeaderRoute::Own).then_some(())?;
            tokio::select! {
                Some(link) = offer => return Some((link, lead)),
                changed = timeout_at(until, leads.changed()) => changed.ok()?.ok()?,
            }
        }
    }

    /// It ends with that leader's lead, since a leader that has hung would never end it.
    pub(super) async fn hand_over(&self, socket: Socket, (link, lead): (Link, LeaderRoute)) {
        let (mut leads, local) = (self.lead.subscribe(), link.local_address());
        tokio::select! {
            () = splice(socket, Socket::pipe(link.stream, local)) => {}
            _ = leads.wait_for(|now| *now != lead) => {}
        }
    }

    /// The leader's end. One that has only just been elected may need a moment.
    pub(super) async fn take_over(&self, mut link: Link) -> io::Result<(Socket, Handed)> {
        if !matches!(link.peer().map(|it| it.principal), Some(Principal::Master(_))) {
            return Err(io::Error::other("only a master may hand a connection over"));
        }
        let handed = promptly(frame::read(&mut link.stream, 2 * MAX_PREAMBLE_BYTES)).await?;
        let mut leads = self.lead.subscribe();
        let settled = tokio::time::timeout(
            ELECTION_TIMEOUT,
            leads.wait_for(|it| *it != LeaderRoute::Unknown),
        );
        let leads = settled.await.is_ok_and(|lead| lead.is_ok_and(|it| *it == LeaderRoute::Own));
        promptly(frame::write(&mut link.stream, &leads)).await?;
        let local = link.local_address();
        leads
            .then(|| (Socket::pipe(link.stream, local), handed))
            .ok_or(io::Error::other("this master does not lead"))
    }
}
