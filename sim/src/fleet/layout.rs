//! The fleet's zones, and each host's name, address and keys.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use covey_tree::topology::{Topology, TreePosition};
use covey_types::{HostId, Key};
use covey_wire::tree::MASTER;
use covey_wire::{Contact, HostSecret};

use super::Scenario;

/// Each host's secret is derived from this one.
pub(super) const FLEET_SECRET: [u8; 32] = [7; 32];
/// One way, between two machines of one zone.
const ZONE_DELAY: Duration = Duration::from_micros(250);

pub(super) struct Layout {
    /// The topology's file, which is empty for a fleet with no zones.
    pub(super) text: String,
    topology: Topology,
    zones: u32,
    relays_each: u32,
    border_delay: Duration,
}

impl Layout {
    pub(super) fn of(scenario: &Scenario) -> Self {
        let mut text = String::new();
        for (zone, &parent) in (1..).zip(&scenario.parents) {
            let parent = if parent == 0 { "root".into() } else { format!("z{parent}") };
            let last = zone * scenario.relays_each;
            let first = last + 1 - scenario.relays_each;
            _ = writeln!(text, "[zone.z{zone}]\nparent = '{parent}'");
            _ = writeln!(text, "relays = 'm[{first}-{last}]'\ncidrs = ['{}/16']", network(zone));
        }
        Self {
            topology: text.parse().expect("the scenario's zones are a tree"),
            text,
            zones: scenario.parents.len() as u32,
            relays_each: scenario.relays_each,
            border_delay: scenario.delays.border,
        }
    }

    pub(super) fn contact(&self, host: HostId) -> Contact {
        let ip = self.ip(host);
        let version = env!("CARGO_PKG_VERSION").into();
        Contact { version, address: format!("{ip}:7442"), ips: vec![ip.to_string()] }
    }

    /// The relays that the host may link to, and [`MASTER`] if it may link to that.
    pub(super) fn upstreams(&self, host: HostId) -> Vec<HostId> {
        let position = self.position(host);
        let above = self.topology.above(position);
        let relays = above.map_or(&[][..], |zone| &self.topology.zones()[zone].relays);
        let number = |name: &str| name[1..].parse().expect("a host is named for its number");
        let mut upstreams = Vec::from_iter(relays.iter().map(|relay| HostId(number(&relay.name))));
        if self.topology.allows(position, None) {
            upstreams.push(MASTER);
        }
        upstreams
    }

    /// One way, on the host's uplink.
    pub(super) fn delay(&self, host: HostId) -> Duration {
        if self.is_relay(host) {
            self.border_delay * (self.position(host).zone as u32 % 10 + 1) / 10
        } else {
            ZONE_DELAY
        }
    }

    pub(super) fn is_relay(&self, host: HostId) -> bool {
        host.0 <= self.zones * self.relays_each
    }

    fn position(&self, host: HostId) -> TreePosition {
        self.topology.position_of(&name_of(host), &[self.ip(host)])
    }

    fn ip(&self, host: HostId) -> IpAddr {
        let (zone, index) = if self.zones == 0 {
            (0, host.0)
        } else if self.is_relay(host) {
            (host.0.div_ceil(self.relays_each), host.0)
        } else {
            (host.0 % self.zones + 1, self.zones * self.relays_each + 1 + host.0 / self.zones)
        };
        Ipv4Addr::from_bits(network(zone).to_bits() + index % (1 << 16)).into()
    }
}

pub(super) fn name_of(host: HostId) -> String {
    format!("m{host}")
}

pub(super) fn key_of(host: HostId) -> Key {
    let mut key = [0; 32];
    key[..4].copy_from_slice(&host.0.to_be_bytes());
    key.into()
}

pub(super) fn secret_of(host: HostId) -> HostSecret {
    HostSecret::derive(&FLEET_SECRET, host)
}

fn network(zone: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((11 << 24) + (zone << 16))
}
