//! The declared topology, and what each host must be told so that the live tree comes to match it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use covey_api::{Applied, TopologyRequest};
use covey_base::steady_ms;
use covey_hosts::with_port;
use covey_link::{PEER_PORT, Router};
use covey_relay::{Region, ReverseDialer};
use covey_transfer::Bridges;
use covey_tree::topology::{Relay, Topology, TreePosition, Zone};
use covey_types::cbor::encode;
use covey_types::{HostId, UnixMs};
use covey_wire::Down;
use covey_wire::tree::{
    AUTHORIZATION_PURPOSE, Child, Dial, MASTER, RelayAuthorization, RelayConfig, UplinkConfig,
    Upstream,
};

use super::hosts::ips_of;
use super::{Failure, Fleet};
use crate::store::{State, TOPOLOGY, TopologyRecord};

/// After a change, hosts have this long to leave a relay that is no longer theirs.
const SETTLE_MS: u64 = 30_000;
const MAX_ADDRESSES: usize = 8;
const MAX_FILE_BYTES: usize = 16 << 20;

pub(crate) struct Zones {
    pub(super) topology: Arc<Topology>,
    /// Present during the call that may apply it.
    prepared: Option<PreparedTopology>,
    pub(super) record: TopologyRecord,
    pub(super) router: Arc<Router>,
    calls: ReverseDialer,
    pub(super) bridges: Bridges,
    places: BTreeMap<TreePosition, UplinkConfig>,
    /// What each online relay has been told.
    pub(super) duties: BTreeMap<HostId, RelayConfig>,
    /// A relay's addresses, or the topology, have changed since hosts were told.
    pub(super) is_stale: bool,
    pub(super) settle_at: Option<UnixMs>,
}

impl Zones {
    pub(crate) fn load(
        state: &State,
        router: Arc<Router>,
        bridges: Bridges,
    ) -> anyhow::Result<Self> {
        let record = state.get(TOPOLOGY, ())?.unwrap_or_default();
        let topology = Arc::new(record.text.parse().context("the stored topology cannot be read")?);
        let (places, duties) = Default::default();
        let calls = ReverseDialer::new(router.clone());
        Ok(Self {
            topology,
            prepared: None,
            record,
            router,
            calls,
            bridges,
            places,
            duties,
            is_stale: true,
            settle_at: None,
        })
    }
}

/// A topology file that has been read and compared. For a large one that takes seconds, so it is done
/// before the fleet's loop is asked to apply it.
#[derive(Clone)]
pub(crate) struct PreparedTopology {
    text_hash: blake3::Hash,
    topology: Arc<Topology>,
    /// The one that `changes` are from.
    base: Arc<Topology>,
    changes: Vec<String>,
}

impl PreparedTopology {
    pub(crate) fn new(text: &str, base: Arc<Topology>) -> Result<Self, Failure> {
        if text.len() > MAX_FILE_BYTES {
            return Err(Failure::Invalid("a topology can have at most 16 MiB".into()));
        }
        if text.trim().is_empty() && *base != Topology::default() {
            let hint = "to remove every zone, apply one that has only [zone.root]";
            return Err(Failure::Invalid(format!("the file is empty; {hint}")));
        }
        let topology = text.parse::<Topology>().map_err(|it| Failure::Invalid(it.to_string()))?;
        let (text_hash, changes) = (blake3::hash(text.as_bytes()), topology.changes_from(&base));
        Ok(Self { text_hash, topology: topology.into(), base, changes })
    }
}

impl Fleet {
    pub(crate) fn topology(&self) -> Arc<Topology> {
        self.zones.topology.clone()
    }

    /// Makes a call that may apply this topology.
    pub(crate) fn with_topology<T>(
        &mut self,
        prepared: Option<PreparedTopology>,
        call: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.zones.prepared = prepared;
        let answer = call(self);
        if let Some(prepared) = self.zones.prepared.take() {
            // `prepared` has the last hold on the old topology or the new, and freeing millions of names is slow too.
            tokio::task::spawn_blocking(move || drop(prepared));
        }
        answer
    }

    pub(super) fn apply_topology(
        &mut self,
        actor: &str,
        request: TopologyRequest,
    ) -> Result<Applied, Failure> {
        let TopologyRequest { text, dry_run } = request;
        // Another change may have come between.
        let prepared = self.zones.prepared.clone().filter(|it| {
            it.text_hash == blake3::hash(text.as_bytes())
                && Arc::ptr_eq(&it.base, &self.zones.topology)
        });
        let PreparedTopology { topology, changes, .. } = match prepared {
            Some(prepared) => prepared,
            None => PreparedTopology::new(&text, self.topology())?,
        };
        let relays =
            topology.zones().iter().flat_map(|zone| &zone.relays).map(|it| it.name.as_str());
        let not_enrolled =
            covey_hosts::fold(relays.filter(|name| self.inventory.named(name).is_none()));
        let is_moved = |&host: &HostId| {
            self.inventory.get(host).is_some_and(|it| {
                topology.zones()[topology.seat(&it.name, &it.ips).zone].name != it.zone
            })
        };
        let moved =
            self.fold(self.tree.routing_table().online().map(|(host, _)| host).filter(is_moved));
        if !dry_run && text != self.zones.record.text {
            let version = self.zones.record.version + u64::from(!changes.is_empty());
            (self.zones.topology, self.zones.record) = (topology, TopologyRecord { version, text });
            self.staged.push(TOPOLOGY.put((), &self.zones.record));
            self.audit(
                actor,
                "change",
                None,
                &format!("topology {version}: {}", changes.join("; ")),
            );
            self.index_zones();
            self.zones.settle_at = Some(steady_ms() + SETTLE_MS);
            self.after_commit(|fleet| fleet.zones.is_stale = true);
        }
        let not_enrolled = Some(not_enrolled).filter(|set| !set.is_empty());
        Ok(Applied { version: self.zones.record.version, changes, moved, not_enrolled })
    }

    pub(super) fn index_zones(&mut self) {
        let zones = self.zones.topology.zones();
        self.inventory.zones = zones.iter().map(|zone| zone.name.clone()).collect();
        self.zones.places.clear();
        for &host in self.hosts.keys() {
            let zone = self.seat_of(host).zone;
            self.inventory.set_zone(host, &zones[zone].name);
            if let Some(member) = self.tree.member(host) {
                member.zone = zone;
            }
        }
        self.index_regions();
    }

    pub(super) fn seat_of(&self, host: HostId) -> TreePosition {
        self.inventory
            .get(host)
            .map(|it| self.zones.topology.seat(&it.name, &it.ips))
            .unwrap_or_default()
    }

    pub(super) fn may_hang_from(&self, seat: TreePosition, parent: HostId) -> bool {
        self.zones.topology.allows(seat, (parent != MASTER).then(|| self.seat_of(parent)))
    }

    /// Tells a host that has just come, or whose addresses have changed, what it does not yet know.
    pub(super) fn brief_host(&mut self, host: HostId) {
        self.send_relay_config(host);
        self.send_place(host);
    }

    pub(super) fn tend_zones(&mut self) {
        if std::mem::take(&mut self.zones.is_stale) {
            self.zones.places.clear();
            let children = self.children_to_dial(None);
            self.zones.calls.set(children);
            self.zones.router.set_rates(self.rates_at(None).iter().map(|&(to, it)| (to.0, it)));
            self.index_regions();
            let online = Vec::from_iter(self.tree.routing_table().online().map(|(host, _)| host));
            // Relays first, so that each is ready for the hosts that will come to it.
            online.iter().for_each(|&host| self.send_relay_config(host));
            online.iter().for_each(|&host| self.send_place(host));
        }
        if self.zones.settle_at.take_if(|at| *at <= steady_ms()).is_some() {
            let is_astray = |&(host, parent): &_| {
                parent != MASTER && !self.may_hang_from(self.seat_of(host), parent)
            };
            for (host, parent) in
                Vec::from_iter(self.tree.routing_table().online().filter(is_astray))
            {
                self.tree.refuse(host, parent, &[]);
            }
        }
    }

    /// `None` in a fleet that has never had a topology or a second master, whose hosts keep to their `--join`.
    pub(super) fn place_for(&mut self, seat: TreePosition) -> Option<&UplinkConfig> {
        if (self.zones.record.version > 0 || self.cluster_meta.last_master > 1)
            && !self.zones.places.contains_key(&seat)
        {
            self.zones.places.insert(seat, self.work_out_place(seat));
        }
        self.zones.places.get(&seat)
    }

    /// Where a relay may be dialled, as far as is known.
    pub(super) fn addresses_of(&self, relay: &Relay) -> Vec<String> {
        let contact =
            self.inventory.named(&relay.name).and_then(|id| self.hosts[&id].contact.as_ref());
        let port =
            contact.and_then(|it| it.address.rsplit(':').next()?.parse().ok()).unwrap_or(PEER_PORT);
        let ips = contact.into_iter().flat_map(ips_of);
        // In an order that does not depend on which of them it last dialled from.
        let mut own =
            Vec::from_iter(ips.map(|ip| SocketAddr::new(ip, port).to_string()).take(MAX_ADDRESSES));
        own.sort();
        let advertised = contact.map(|it| it.address.clone()).filter(|it| !own.contains(it));
        // The topology was checked by the same parser.
        let declared = relay.address.as_ref().and_then(|it| with_port(it, port).ok());
        own.retain(|it| Some(it) != declared.as_ref());
        declared.into_iter().chain(advertised).chain(own).collect()
    }

    fn work_out_place(&self, seat: TreePosition) -> UplinkConfig {
        let (topology, generation) =
            (&self.zones.topology, (self.cluster_meta.epoch, self.zones.record.version));
        let (zone, above) = (&topology.zones()[seat.zone], topology.above(seat));
        let relays = above.map_or(&[][..], |above| &topology.zones()[above].relays);
        let upstream = |relay: &Relay| {
            let (host, addresses) = (self.inventory.named(&relay.name)?, self.addresses_of(relay));
            Some(Upstream { host, name: relay.name.clone(), addresses, weight: relay.weight })
        };
        let master = topology.allows(seat, None).then(|| Upstream {
            host: MASTER,
            name: "the master".into(),
            addresses: self.master_addresses(),
            weight: relays.is_empty().into(),
        });
        let place = UplinkConfig {
            zone: zone.name.clone(),
            upstreams: relays.iter().filter_map(upstream).chain(master).collect(),
            border: seat.is_relay.then(|| zone.border.clone()),
            ..UplinkConfig::default()
        };
        let [a, b, c, d, ..] = *blake3::hash(&encode(&(&place, generation.0))).as_bytes();
        UplinkConfig {
            digest: u32::from_le_bytes([a, b, c, d]).max(1),
            version: generation.into(),
            ..place
        }
    }

    fn send_place(&mut self, host: HostId) {
        let known = self.tree.member(host).map(|member| member.place);
        let place = self
            .place_for(self.seat_of(host))
            .filter(|it| known.is_some_and(|known| known != it.digest));
        if let Some(place) = place.cloned() {
            if let Some(member) = self.tree.member(host) {
                member.place = place.digest;
            }
            self.tree.send(host, Down::UplinkConfig(place));
        }
    }

    fn send_relay_config(&mut self, host: HostId) {
        let seat = self.seat_of(host);
        if !seat.is_relay || !self.tree.is_online(host) {
            self.zones.duties.remove(&host);
            return;
        }
        let authorization = RelayAuthorization {
            relay: host,
            version: (self.cluster_meta.epoch, self.zones.record.version).into(),
        };
        let relay_config = RelayConfig {
            authorization: self.identity.sign(AUTHORIZATION_PURPOSE, &authorization).into(),
            has_siblings: seat.zone == 0 || self.zones.topology.zones()[seat.zone].relays.len() > 1,
            children: self.children_to_dial(Some(seat)),
            rates: self.rates_at(Some(seat)),
        };
        if self.zones.duties.insert(host, relay_config.clone()).as_ref() != Some(&relay_config) {
            self.tree.send(host, Down::RelayConfig(relay_config));
        }
    }

    fn index_regions(&mut self) {
        let region = |zone: &Zone| Region {
            parent: zone.parent,
            relays: self.enrolled_relays(zone).collect(),
            is_capped: zone.bytes_per_second.is_some(),
        };
        self.tree.set_regions(self.zones.topology.zones().iter().map(region).collect());
    }

    /// With their weights.
    fn enrolled_relays(&self, zone: &Zone) -> impl Iterator<Item = (HostId, u32)> {
        zone.relays.iter().filter_map(|it| Some((self.inventory.named(&it.name)?, it.weight)))
    }

    /// The caps on the borders of the relay in this seat, or with `None` of the master.
    fn rates_at(&self, seat: Option<TreePosition>) -> Vec<(HostId, u64)> {
        let (zones, own, mut rates) =
            (self.zones.topology.zones(), seat.map_or(0, |it| it.zone), Vec::new());
        for (at, zone) in zones.iter().enumerate() {
            let Some((parent, rate)) = zone.parent.zip(zone.bytes_per_second) else { continue };
            let Some(across) = (own == at).then_some(parent).or((own == parent).then_some(at))
            else {
                continue;
            };
            let relays = self.enrolled_relays(&zones[across]).map(|(relay, _)| relay);
            rates.extend(relays.chain((across == 0).then_some(MASTER)).map(|relay| (relay, rate)));
        }
        rates
    }

    /// For the relay in this seat, or with `None` for the master.
    fn children_to_dial(&self, caller: Option<TreePosition>) -> Vec<Child> {
        let (topology, mut children) = (&self.zones.topology, Vec::new());
        for (at, zone) in topology.zones().iter().enumerate() {
            let is_called = zone.border.dial == Dial::Down
                && topology.allows(TreePosition { zone: at, is_relay: true }, caller);
            for relay in zone.relays.iter().filter(|_| is_called) {
                let mut addresses = self.addresses_of(relay);
                match relay.address {
                    Some(_) => addresses.truncate(1),
                    None => addresses.extend(with_port(&relay.name, PEER_PORT)),
                }
                let host = self.inventory.named(&relay.name);
                children.push(Child {
                    name: relay.name.clone(),
                    host,
                    addresses,
                    border: zone.border.clone(),
                });
            }
        }
        children
    }
}
