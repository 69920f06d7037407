//! Signs the core's statements with this master's key.

use std::sync::Arc;

use covey_link::{Hop, ROUTE_TICKET_PURPOSE, RouteTicket};
use covey_master_core::{RouteHop, Signer, Statement};
use covey_pki::Identity;
use covey_wire::tree::AUTHORIZATION_PURPOSE;
use covey_wire::{BRIDGE_TICKET_PURPOSE, GRANT_PURPOSE, TICKET_PURPOSE};
use serde_bytes::ByteBuf;

pub(super) struct IdentitySigner(pub(super) Arc<Identity>);

impl Signer for IdentitySigner {
    fn sign(&self, statement: Statement<'_>) -> ByteBuf {
        let Self(identity) = self;
        ByteBuf::from(match statement {
            Statement::Grant(grant) => identity.sign(GRANT_PURPOSE, grant),
            Statement::Ticket(ticket) => identity.sign(TICKET_PURPOSE, ticket),
            Statement::BridgeTicket(ticket) => identity.sign(BRIDGE_TICKET_PURPOSE, ticket),
            Statement::RelayAuthorization(authorization) => {
                identity.sign(AUTHORIZATION_PURPOSE, authorization)
            }
            Statement::Route { hops, expires_at } => {
                let to_hop = |RouteHop { host, name, address }| Hop { node: host.0, name, address };
                let ticket =
                    RouteTicket { hops: hops.into_iter().map(to_hop).collect(), expires_at };
                identity.sign(ROUTE_TICKET_PURPOSE, &ticket)
            }
        })
    }
}
