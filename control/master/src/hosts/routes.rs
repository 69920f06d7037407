//! How one host reaches another for a payload: directly inside a zone, and otherwise along the live tree.

use std::iter::successors;

use covey_types::HostId;
use covey_wire::Peer;
use covey_wire::tree::MASTER;

use super::Hosts;
use crate::config::{RouteHop, Statement};
use crate::context::Context;

/// A route's ticket limits only the opening of a tunnel, and must allow for a host's clock being wrong.
const ROUTE_VALID_MS: u64 = 86_400_000;
/// Twice the deepest topology, and some to spare. A tree that is being rearranged may have a loop.
const MAX_HOPS: usize = 140;

#[derive(Clone, Copy)]
pub(crate) struct Routes<'a>(pub(crate) &'a Hosts);

impl Routes<'_> {
    /// Returns what `from`, which is the master for a client beside it, needs to dial `to`. `None` if either is offline.
    pub(crate) fn peer(self, cx: &Context, from: HostId, to: HostId) -> Option<Peer> {
        // A relay may have two networks. Only the hosts that link to it show which of them is theirs.
        let has_known_address =
            to != MASTER && (!self.is_relay(to) || self.0.network.links_of(to).next().is_some());
        if self.zone_of(from)? == self.zone_of(to)? && has_known_address {
            return Some(self.direct(to));
        }
        self.peer_along_links(cx, from, to)
    }

    /// Like [`Self::peer`], but by the addresses that control links use, also inside a zone.
    pub(crate) fn peer_along_links(self, cx: &Context, from: HostId, to: HostId) -> Option<Peer> {
        let peer = self.direct(to);
        if from == to && to != MASTER {
            return Some(peer);
        }
        let hops = self.hops(from, to)?.into_iter().map(|host| self.hop(host)).collect();
        let route = Statement::Route { hops, expires_at: cx.now.wall.plus_ms(ROUTE_VALID_MS) };
        Some(Peer { route: Some(cx.signer.sign(route)), ..peer })
    }

    /// Returns the hops up from `from` to the first zone that is also above `to`, across that zone, and down.
    pub(crate) fn hops(self, from: HostId, to: HostId) -> Option<Vec<HostId>> {
        let above_target = Vec::from_iter(self.hops_to_master(to));
        let mut hops = Vec::new();
        for host in self.hops_to_master(from) {
            // The master has no address of its own here, and is reached only along links.
            let can_dial = |&other: &HostId| {
                let is_own_relay = host == from && !self.is_relay(host) && self.is_relay(other);
                let is_beside =
                    host != MASTER && other != MASTER && self.zone_of(other) == self.zone_of(host);
                other == host || (is_beside && !is_own_relay)
            };
            hops.push(host);
            if let Some(top) = above_target.iter().position(can_dial) {
                hops.extend(above_target[..=top].iter().rev().filter(|&&other| other != host));
                return Some(hops);
            }
        }
        None
    }

    /// Returns a payload's hops from a host up to the master. A border with a rate limit is crossed at one
    /// relay, which can thus keep to the rate.
    pub(crate) fn hops_to_master(self, host: HostId) -> impl Iterator<Item = HostId> {
        let next = move |&host: &HostId| {
            let parent = self.0.network.parent(host)?;
            let zone = self.zone_of(host)?;
            let gateway = self.gateway(zone).filter(|_| self.zone_of(parent) != Some(zone));
            Some(gateway.filter(|&gateway| gateway != host).unwrap_or(parent))
        };
        successors(Some(host), next).take(MAX_HOPS)
    }

    /// In a zone whose border has a rate limit, the relay that carries all payloads: the one online for longest.
    pub(crate) fn gateway(self, zone: usize) -> Option<HostId> {
        self.0.topology().zones().get(zone)?.bytes_per_second?;
        let network = &self.0.network;
        let crosses =
            |&relay: &HostId| network.parent(relay).and_then(|up| self.zone_of(up)) != Some(zone);
        let relays = self.usable_relays(zone).into_iter().map(|(relay, _)| relay).filter(crosses);
        relays.min_by_key(|&relay| (network.session(relay).map(|it| it.since), relay))
    }

    /// Returns a zone's online relays with their weights. Drained ones count only if there are no others.
    pub(crate) fn usable_relays(self, zone: usize) -> Vec<(HostId, u32)> {
        let mut relays = Vec::from_iter(
            self.0.enrolled_relays(zone).filter(|&(relay, _)| self.0.is_online(relay)),
        );
        if relays.iter().any(|&(_, weight)| weight > 0) {
            relays.retain(|&(_, weight)| weight > 0);
        }
        relays
    }

    /// Returns the zones on the way from one to another, with both ends.
    pub(crate) fn zones_between(self, from: usize, to: usize) -> Vec<usize> {
        let zones = self.0.topology().zones();
        let upwards =
            |zone: usize| Vec::from_iter(successors(Some(zone), |&it| zones.get(it)?.parent));
        let (mut up, mut down) = (upwards(from), upwards(to));
        let shared = up.iter().rev().zip(down.iter().rev()).take_while(|(a, b)| a == b).count();
        up.truncate(up.len() + 1 - shared);
        down.truncate(down.len() - shared);
        up.into_iter().chain(down.into_iter().rev()).collect()
    }

    /// Whether this is a relay that is online.
    pub(crate) fn is_relay(self, host: HostId) -> bool {
        self.0.is_online(host) && self.0.position(host).is_relay
    }

    /// The zone of the master or of an online host.
    pub(crate) fn zone_of(self, host: HostId) -> Option<usize> {
        (host == MASTER || self.0.is_online(host)).then(|| self.0.position(host).zone)
    }

    pub(crate) fn name(&self, host: HostId) -> &str {
        if host == MASTER { "the master" } else { self.0.name(host) }
    }

    fn direct(self, id: HostId) -> Peer {
        let RouteHop { name, address, .. } = self.hop(id);
        Peer { id, name, address, route: None }
    }

    fn hop(self, host: HostId) -> RouteHop {
        let address = self.0.network.session(host).map(|it| it.address.clone()).unwrap_or_default();
        RouteHop { host, name: self.name(host).into(), address }
    }
}
