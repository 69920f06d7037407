//! Whether this master leads, follows another, or knows of no leader.

use std::sync::Arc;

use covey_link::{LeaderRoute, Router};
use covey_relay::Acceptor;
use covey_transfer::PayloadAcceptor;
use tokio::sync::watch;

use crate::leader::Leader;

#[derive(Clone)]
pub(super) enum Role {
    NoLeader,
    /// The fields are the leader's.
    Follower {
        number: u32,
        address: String,
    },
    Leader(Arc<LeaderState>),
}

/// What serves each kind of link during one lead.
pub(super) struct LeaderState {
    pub(super) leader: Leader,
    pub(super) control_acceptor: Acceptor,
    pub(super) payload_acceptor: PayloadAcceptor,
    pub(super) api: axum::Router,
}

/// Holds the current role, and keeps the router's way to the leader in step with it.
pub(super) struct Roles {
    current: watch::Sender<Role>,
    router: Arc<Router>,
}

impl Role {
    fn route(&self) -> LeaderRoute {
        match self {
            Self::NoLeader => LeaderRoute::Unknown,
            Self::Follower { address, .. } => LeaderRoute::Other(address.clone()),
            Self::Leader(_) => LeaderRoute::Own,
        }
    }
}

impl Roles {
    pub(super) fn new(router: Arc<Router>) -> Self {
        Self { current: watch::Sender::new(Role::NoLeader), router }
    }

    pub(super) fn current(&self) -> Role {
        self.current.borrow().clone()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Role> {
        self.current.subscribe()
    }

    /// Returns `None` unless this master leads.
    pub(super) fn leader(&self) -> Option<Leader> {
        match &*self.current.borrow() {
            Role::Leader(state) => Some(state.leader.clone()),
            Role::NoLeader | Role::Follower { .. } => None,
        }
    }

    pub(super) fn knows_leader(&self) -> bool {
        !matches!(*self.current.borrow(), Role::NoLeader)
    }

    pub(super) fn set(&self, role: Role) {
        let route = role.route();
        if self.current.borrow().route() != route {
            // The order makes sure that whatever the router lets in finds the new role.
            self.router.set_leader_route(LeaderRoute::Unknown);
            self.current.send_replace(role);
            self.router.set_leader_route(route);
        }
    }
}
