//! How the tree stands: each zone's relays, the way to a host, and where that way is broken.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use covey_api::{Hop, RelayInfo, RelayState, TopologyInfo, ZoneInfo};
use covey_hosts::Selection;
use covey_tree::topology::{Relay, Zone};
use covey_types::HostId;
use covey_wire::Down;
use covey_wire::tree::MASTER;
use tokio::sync::oneshot;

use super::{Failure, Fleet, random_u64};

/// The time that an echo took, and whether that host's border has QUIC.
pub(crate) type Echoed = (Duration, bool);
pub(super) type Echoes = HashMap<(HostId, u64), (Instant, oneshot::Sender<Echoed>)>;

/// The live hops from the master down, each with its echo, and why they stop short if they do.
pub(crate) type Traced = (Vec<(Hop, oneshot::Receiver<Echoed>)>, Option<String>);

impl Fleet {
    pub(crate) fn describe_topology(&self) -> TopologyInfo {
        let all = self.zones.topology.zones();
        let describe = |zone: &Zone| ZoneInfo {
            zone: zone.name.clone(),
            parent: zone.parent.map(|parent| all[parent].name.clone()),
            border: zone.border.clone(),
            bytes_per_second: zone.bytes_per_second,
            hosts: 0,
            online: 0,
            relays: zone.relays.iter().map(|relay| self.describe_relay(relay)).collect(),
        };
        let mut zones = Vec::from_iter(all.iter().map(describe));
        for &host in self.hosts.keys() {
            let zone = &mut zones[self.seat_of(host).zone];
            zone.hosts += 1;
            zone.online += usize::from(self.tree.is_online(host));
        }
        TopologyInfo {
            version: self.zones.record.version,
            text: self.zones.record.text.clone(),
            zones,
        }
    }

    pub(crate) fn trace(&mut self, name: String) -> Result<Traced, Failure> {
        let [host] = self.select(&Selection::of(name))?[..] else {
            return Err(Failure::Invalid("a route is to one host".into()));
        };
        let zones = self.zones.topology.way_to(self.seat_of(host));
        let relays = zones.iter().rev().flat_map(|&zone| self.live_relays(zone));
        let lowest = [host].into_iter().filter(|&it| self.tree.is_online(it)).chain(relays).next();
        let mut chain =
            Vec::from_iter(lowest.into_iter().flat_map(|it| self.tree.routing_table().chain(it)));
        chain.retain(|&it| it != MASTER);
        self.echoes.retain(|_, (_, reply)| !reply.is_closed());
        let (id, mut hops) = (random_u64(), Vec::new());
        for hop in chain.into_iter().rev() {
            let (seat, (reply, echo)) = (self.seat_of(hop), oneshot::channel());
            self.echoes.insert((hop, id), (Instant::now(), reply));
            self.tree.send(hop, Down::Echo { id });
            let (host, zone) =
                (self.host_name(hop).into(), self.zones.topology.zones()[seat.zone].name.clone());
            hops.push((Hop { host, zone, transport: "tcp".into(), round_trip_ms: None }, echo));
        }
        let offline = || format!("{} is offline", self.host_name(host));
        Ok((hops, (lowest != Some(host)).then(|| self.broken_hop(host).unwrap_or_else(offline))))
    }

    pub(super) fn handle_echo(&mut self, host: HostId, id: u64, has_quic: bool) {
        if let Some((sent, reply)) = self.echoes.remove(&(host, id)) {
            _ = reply.send((sent.elapsed(), has_quic));
        }
    }

    /// The topmost zone on the way to a host that has no live relay.
    pub(super) fn broken_hop(&self, host: HostId) -> Option<String> {
        let (topology, is_dead) =
            (&self.zones.topology, |&zone: &usize| self.live_relays(zone).next().is_none());
        let zone =
            &topology.zones()[topology.way_to(self.seat_of(host)).into_iter().find(is_dead)?];
        let relays = covey_hosts::fold(zone.relays.iter().map(|relay| relay.name.as_str()));
        let parent = &topology.zones()[zone.parent?].name;
        Some(format!(
            "the hop from {parent} to {} is broken: none of its relays ({relays}) is online",
            zone.name
        ))
    }

    pub(super) fn live_relays(&self, zone: usize) -> impl Iterator<Item = HostId> {
        let relays = self.zones.topology.zones()[zone].relays.iter();
        relays
            .filter_map(|relay| self.inventory.named(&relay.name))
            .filter(|&it| self.tree.is_online(it))
    }

    fn describe_relay(&self, relay: &Relay) -> RelayInfo {
        let (host, routing_table) = (self.inventory.named(&relay.name), self.tree.routing_table());
        let state = match host.map(|host| self.tree.is_online(host)) {
            Some(true) => RelayState::Online,
            Some(false) => RelayState::Offline,
            None => RelayState::NotEnrolled,
        };
        let links = host.map_or(0, |host| routing_table.children(host).count());
        RelayInfo { host: relay.name.clone(), state, weight: relay.weight, links }
    }
}
