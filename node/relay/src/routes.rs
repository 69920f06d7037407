//! How one host reaches another: directly inside a zone, and otherwise along the live tree.

use covey_base::wall_time;
use covey_link::{Hop, ROUTE_TICKET_PURPOSE, RouteTicket};
use covey_types::HostId;
use covey_wire::Peer;
use covey_wire::tree::MASTER;

use crate::LiveTree;

/// It limits only the opening of a tunnel, and allows for a host's clock being wrong.
const PERMIT_MS: u64 = 86_400_000;

/// Twice the deepest topology, and some to spare. A tree that is being turned over may have a loop.
const MAX_HOPS: usize = 140;

/// What routes need to know of a zone.
#[derive(Default)]
pub struct Region {
    pub parent: Option<usize>,
    /// Those that have enrolled, with their weights.
    pub relays: Vec<(HostId, u32)>,
    /// Its border has a rate.
    pub is_capped: bool,
}

impl LiveTree {
    /// Call it once each member has its new zone.
    pub fn set_regions(&mut self, regions: Vec<Region>) {
        self.regions = regions;
        Vec::from_iter(self.swarms.keys().copied())
            .into_iter()
            .for_each(|job| self.regroup_swarm(job));
    }

    /// What `from`, which is the master for a client beside it, needs to dial `to`. `None` if either
    /// is offline.
    pub fn peer(&self, from: HostId, to: HostId) -> Option<Peer> {
        // A relay may have two networks. Only hosts that hang from it show which one is theirs.
        let is_at_its_address = to != MASTER
            && (!self.is_relay(to) || self.routing_table.children(to).next().is_some());
        match self.zone_of(from)? == self.zone_of(to)? && is_at_its_address {
            true => Some(self.direct(to)),
            false => self.peer_along_links(from, to),
        }
    }

    /// Likewise, by way of the addresses that are in use, also inside a zone.
    pub(crate) fn peer_along_links(&self, from: HostId, to: HostId) -> Option<Peer> {
        let peer = self.direct(to);
        if from == to && to != MASTER {
            return Some(peer);
        }
        let hops = self.way(from, to)?.into_iter().map(|host| self.hop(host)).collect();
        let permit = RouteTicket { hops, expires_at: wall_time().plus_ms(PERMIT_MS) };
        Some(Peer { route: Some(self.identity.sign(ROUTE_TICKET_PURPOSE, &permit).into()), ..peer })
    }

    /// Up from `from` to the first zone that is also above `to`, across that zone, and down.
    pub(crate) fn way(&self, from: HostId, to: HostId) -> Option<Vec<HostId>> {
        let (mut way, down) = (Vec::new(), Vec::from_iter(self.payload_chain(to)));
        for host in self.payload_chain(from) {
            // The master has no address of its own here, and is reached only along links.
            let is_beside = |&other: &HostId| {
                let is_own_relay = host == from && !self.is_relay(host) && self.is_relay(other);
                other == host
                    || (host != MASTER
                        && !is_own_relay
                        && other != MASTER
                        && self.zone_of(other) == self.zone_of(host))
            };
            way.push(host);
            if let Some(at) = down.iter().position(is_beside) {
                way.extend(down[..=at].iter().rev().filter(|&&other| other != host));
                return Some(way);
            }
        }
        None
    }

    /// The hops up to the master. A capped border is crossed at one relay, which can thus keep its rate.
    pub(crate) fn payload_chain(&self, host: HostId) -> impl Iterator<Item = HostId> {
        let next = |&host: &HostId| {
            let (parent, zone) = (self.routing_table.parent(host)?, self.zone_of(host)?);
            let lead = self.lead(zone).filter(|_| self.zone_of(parent) != Some(zone));
            Some(lead.filter(|&lead| lead != host).unwrap_or(parent))
        };
        std::iter::successors(Some(host), next).take(MAX_HOPS)
    }

    /// In a capped zone, the relay that has been online for longest.
    pub(crate) fn lead(&self, zone: usize) -> Option<HostId> {
        self.regions.get(zone).filter(|region| region.is_capped)?;
        let crosses = |&it: &HostId| {
            self.routing_table.parent(it).and_then(|up| self.zone_of(up)) != Some(zone)
        };
        let relays = self.live_relays(zone).into_iter().map(|(relay, _)| relay);
        relays.filter(crosses).min_by_key(|relay| (self.members[relay].since_ms, *relay))
    }

    /// With their weights. Drained ones count only if there are no others.
    pub(crate) fn live_relays(&self, zone: usize) -> Vec<(HostId, u32)> {
        let relays = self.regions.get(zone).into_iter().flat_map(|region| &region.relays);
        let mut live = Vec::from_iter(relays.copied().filter(|it| self.is_online(it.0)));
        let are_drained = live.iter().all(|&(_, weight)| weight == 0);
        live.retain(|&(_, weight)| weight > 0 || are_drained);
        live
    }

    /// Both ends included.
    pub(crate) fn zones_between(&self, from: usize, to: usize) -> Vec<usize> {
        let upwards =
            |zone: usize| std::iter::successors(Some(zone), |&it| self.regions.get(it)?.parent);
        let (mut up, mut down) = (Vec::from_iter(upwards(from)), Vec::from_iter(upwards(to)));
        let shared = up.iter().rev().zip(down.iter().rev()).take_while(|(a, b)| a == b).count();
        up.truncate(up.len() + 1 - shared);
        down.truncate(down.len() - shared);
        up.into_iter().chain(down.into_iter().rev()).collect()
    }

    pub(crate) fn is_relay(&self, host: HostId) -> bool {
        let region = self.zone_of(host).and_then(|zone| self.regions.get(zone));
        region.is_some_and(|region| region.relays.iter().any(|it| it.0 == host))
    }

    fn direct(&self, id: HostId) -> Peer {
        let Hop { name, address, .. } = self.hop(id);
        Peer { id, name, address, route: None }
    }

    pub(crate) fn name_of(&self, host: HostId) -> &str {
        self.members.get(&host).map_or("the master", |member| &member.name)
    }

    pub(crate) fn zone_of(&self, host: HostId) -> Option<usize> {
        if host == MASTER { Some(0) } else { self.members.get(&host).map(|member| member.zone) }
    }

    fn hop(&self, host: HostId) -> Hop {
        let address = self.members.get(&host).map_or("", |member| &member.address);
        Hop { node: host.0, name: self.name_of(host).into(), address: address.into() }
    }
}
