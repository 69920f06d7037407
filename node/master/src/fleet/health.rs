//! How the tree stands: each zone's relays, the way to a host, and where that way is broken.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use covey_api::{FleetStatus, Hop, RelayInfo, RelayState, TopologyInfo, ZoneInfo};
use covey_dispatch::topology::{Relay, Zone};
use covey_hosts::Selection;
use covey_job::tree::MASTER;
use covey_job::wire::Down;
use covey_job::{Ability, HostId, JobKind};
use covey_stats::Tally;
use tokio::sync::oneshot;

use super::alerts::Trouble;
use super::{Caller, Failure, Fleet, random_u64};

/// The time that an echo took, and whether that host's border has QUIC.
pub(crate) type Echoed = (Duration, bool);
pub(super) type Echoes = HashMap<(HostId, u64), (Instant, oneshot::Sender<Echoed>)>;

/// The live hops from the master down, each with its echo, and why they stop short if they do.
pub(crate) type Traced = (Vec<(Hop, oneshot::Receiver<Echoed>)>, Option<String>);

/// All that the leader's metrics show.
pub(crate) struct Census {
    /// For each zone: its name, and how many hosts, and how many relays, are online and offline.
    pub(crate) zones: Vec<(String, [[usize; 2]; 2])>,
    pub(crate) running_jobs: usize,
    pub(crate) totals: BTreeMap<JobKind, Tally>,
    pub(crate) refusals: u64,
    pub(crate) security_events: u64,
    pub(crate) alerts: Vec<(String, usize)>,
}

impl Fleet {
    pub(crate) fn census(&self) -> Census {
        let (zones, mut enrolled) = (self.zones.topology.zones(), HashMap::<&str, usize>::new());
        for host in self.hosts.keys().filter_map(|&host| self.inventory.get(host)) {
            *enrolled.entry(&host.zone).or_default() += 1;
        }
        let mut online = vec![0; zones.len()];
        self.tree.members().for_each(|(_, member)| online[member.zone] += 1);
        let count = |(at, zone): (usize, &Zone)| {
            let (hosts, relays) =
                (enrolled.get(&*zone.name).copied().unwrap_or(0), self.live_relays(at).count());
            (
                zone.name.clone(),
                [
                    [online[at], hosts.saturating_sub(online[at])],
                    [relays, zone.relays.len() - relays],
                ],
            )
        };
        Census {
            zones: zones.iter().enumerate().map(count).collect(),
            running_jobs: self.jobs.len() + self.flows.len(),
            totals: self.vigil.totals.clone(),
            refusals: self.vigil.refusals,
            security_events: self.vigil.security_events,
            alerts: Trouble::ALL
                .map(|kind| (kind.to_string(), self.alerts.firing(kind).count()))
                .into(),
        }
    }

    pub(crate) fn status(&mut self, caller: &Caller) -> Result<FleetStatus, Failure> {
        let ((hosts, online, running_jobs), masters) =
            (self.counts(caller), self.master.describe_masters()?);
        let zones = self
            .zones
            .topology
            .zones()
            .iter()
            .enumerate()
            .filter(|_| caller.user.can(Ability::Admin));
        let relays = zones.map(|(at, zone)| (zone.relays.len(), self.live_relays(at).count()));
        let (relays, relays_online) = relays.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        Ok(FleetStatus {
            leader: self.master.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            join: self.master.contact.join.clone(),
            hosts,
            online,
            running_jobs,
            masters: masters.len(),
            masters_online: masters.iter().filter(|it| it.online).count(),
            alerts: self.alerts(caller).filter(|it| it.resolved.is_none()).count(),
            pending: self.pending(caller)?.len(),
            relays,
            relays_online,
            user: caller.name().into(),
            can: caller.user.rights.iter().flat_map(|it| &it.can).copied().collect(),
        })
    }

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
        let [host] = self.select(&Selection { hosts: vec![name], ..Selection::default() })?[..]
        else {
            return Err(Failure::Invalid("a route is to one host".into()));
        };
        let zones = self.zones.topology.way_to(self.seat_of(host));
        let relays = zones.iter().rev().flat_map(|&zone| self.live_relays(zone));
        let lowest = [host].into_iter().filter(|&it| self.tree.is_online(it)).chain(relays).next();
        let mut chain =
            Vec::from_iter(lowest.into_iter().flat_map(|it| self.tree.roster().chain(it)));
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
        let (host, roster) = (self.inventory.named(&relay.name), self.tree.roster());
        let state = match host.map(|host| self.tree.is_online(host)) {
            Some(true) => RelayState::Online,
            Some(false) => RelayState::Offline,
            None => RelayState::NotEnrolled,
        };
        let links = host.map_or(0, |host| roster.children(host).count());
        RelayInfo { host: relay.name.clone(), state, weight: relay.weight, links }
    }
}
