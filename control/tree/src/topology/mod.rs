//! The declared tree: its zones, their relays, and which zone each host is in.

mod diff;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;

use covey_hosts::ROOT_ZONE;
use covey_wire::tree::BorderRules;
use ipnet::IpNet;

pub use self::parse::BadTopology;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The root first, and each zone just before those below it.
    zones: Vec<Zone>,
    /// The hosts that the file lists, by name in lower case or by IP.
    named: BTreeMap<String, TreePosition>,
    /// Each network with its zone, by its first address. No two overlap.
    networks: BTreeMap<IpAddr, (IpNet, usize)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Zone {
    pub name: String,
    pub parent: Option<usize>,
    pub relays: Vec<Relay>,
    pub border: BorderRules,
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relay {
    pub name: String,
    pub weight: u32,
    /// The relay's address as it was written, which may be without a port.
    pub address: Option<String>,
}

/// A host's zone, as an index into [`Topology::zones`], and its role there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TreePosition {
    pub zone: usize,
    pub is_relay: bool,
}

impl Default for Topology {
    fn default() -> Self {
        let root = Zone { name: ROOT_ZONE.into(), ..Zone::default() };
        Self { zones: vec![root], named: BTreeMap::new(), networks: BTreeMap::new() }
    }
}

impl Topology {
    pub fn zones(&self) -> &[Zone] {
        &self.zones
    }

    /// Finds a host's position. A listed name beats a listed IP, and that beats a network.
    pub fn position_of(&self, name: &str, ips: &[IpAddr]) -> TreePosition {
        if self.named.is_empty() && self.networks.is_empty() {
            return TreePosition::default();
        }
        let by_network = |ip: &IpAddr| {
            let (_, (network, zone)) = self.networks.range(..=ip).next_back()?;
            network.contains(ip).then_some(TreePosition { zone: *zone, is_relay: false })
        };
        self.named
            .get(&name.to_ascii_lowercase())
            .or_else(|| ips.iter().find_map(|ip| self.named.get(&ip.to_string())))
            .copied()
            .or_else(|| ips.iter().find_map(by_network))
            .unwrap_or_default()
    }

    /// The zone whose relays a host in this position links to. The root's relays have only the master.
    pub fn above(&self, position: TreePosition) -> Option<usize> {
        if position.is_relay { self.zones[position.zone].parent } else { Some(position.zone) }
    }

    /// Whether a host in `position` may link to the relay in `upstream`, or with `None` to the master.
    pub fn allows(&self, position: TreePosition, upstream: Option<TreePosition>) -> bool {
        match upstream {
            Some(upstream) => upstream.is_relay && self.above(position) == Some(upstream.zone),
            None => self.above(position).is_none_or(|zone| zone == 0),
        }
    }

    /// The zones whose relays lie between the master and this position, from the top.
    pub fn way_to(&self, position: TreePosition) -> Vec<usize> {
        let upwards = std::iter::successors(self.above(position), |&zone| self.zones[zone].parent);
        let mut way = Vec::from_iter(upwards.filter(|&zone| zone != 0));
        way.reverse();
        way
    }
}
