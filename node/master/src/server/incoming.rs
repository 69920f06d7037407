//! Passes each link that comes in to whatever serves its protocol, or turns it away.

use std::time::Duration;

use covey_base::{FilePressure, frame};
use covey_link::{ELECTION_TIMEOUT, Link, Origin, Protocol};
use covey_master_core::ApiError;
use covey_report::ProblemCode;
use covey_wire::Down;
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::role::Role;
use super::{Server, enrol, peer_requests};
use crate::http;

const POLL_EVERY: Duration = Duration::from_millis(50);

/// A link that the leader serves ends with the lead.
pub(super) async fn serve(server: &Server, mut link: Link, origin: Origin) {
    let protocol = link.protocol();
    if protocol == Some(Protocol::Peer) {
        if let Err(error) = Box::pin(peer_requests::serve(server, link)).await {
            tracing::debug!("a link from another master has ended: {error:#}");
        }
        return;
    }
    if protocol == Some(Protocol::Control) {
        if origin.pressure >= FilePressure::NoHosts {
            let reason = http::out_of_files(&server.node).to_string();
            _ = frame::write(&mut link.stream, &Down::Refused { reason }).await;
            return;
        }
        _ = timeout(ELECTION_TIMEOUT, wait_for_leader(server)).await;
    }
    let mut roles = server.roles.subscribe();
    let role = roles.borrow_and_update().clone();
    let pre_auth = server.pre_auth.clone();
    let serving = match (role, protocol) {
        (Role::Leader(state), Some(Protocol::Control)) => {
            state.control_acceptor.clone().serve(link).boxed()
        }
        (Role::Leader(state), Some(Protocol::Payload)) => {
            state.payload_acceptor.clone().serve(link, origin.address).boxed()
        }
        (Role::Leader(state), Some(Protocol::Enrol)) => {
            enrol::serve(server, state.leader.clone(), link, origin.address).boxed()
        }
        (Role::Leader(state), _) if origin.is_for_api => {
            http::serve(link, origin, state.api.clone(), pre_auth).boxed()
        }
        (_, Some(Protocol::Payload)) => {
            server.payload_acceptor.clone().serve(link, origin.address).boxed()
        }
        (role, Some(Protocol::Control)) => {
            let message = match role {
                Role::Follower { address, .. } => Down::Redirect { address },
                _ => Down::Refused { reason: server.election.explain_no_leader() },
            };
            async move { _ = frame::write(&mut link.stream, &message).await }.boxed()
        }
        (_, Some(Protocol::Http1 | Protocol::Http2) | None) if origin.is_for_api => {
            let error = if origin.pressure > FilePressure::Low {
                http::out_of_files(&server.node)
            } else {
                ApiError::new(ProblemCode::NotLeader, server.election.explain_no_leader())
            };
            return http::serve(link, origin, http::refusing(error), pre_auth).boxed().await;
        }
        _ => return,
    };
    tokio::select! {
        () = serving => {}
        _ = roles.changed() => {}
    }
}

/// A leader that has fallen silent does not count: a host that was sent there would wait in vain.
async fn wait_for_leader(server: &Server) {
    let is_role_current = || match server.roles.current() {
        Role::NoLeader => false,
        Role::Follower { number, .. } => {
            server.node.replica.metrics().current_leader == Some(number.into())
        }
        Role::Leader(_) => true,
    };
    while !server.election.has_live_leader() || !is_role_current() {
        sleep(POLL_EVERY).await;
    }
}
