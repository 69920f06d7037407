//! What each host and relay must be told, so that the live tree comes to match the declared topology.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use covey_hosts::{PEER_PORT, with_port};
use covey_tree::topology::{Relay, TreePosition};
use covey_types::{HostId, HostMap, cbor};
use covey_wire::tree::{
    Child, Dial, MASTER, RelayAuthorization, RelayConfig, TreeVersion, UplinkConfig, Upstream,
};
use covey_wire::{Contact, Down};

use super::Hosts;
use super::registry::ips_of;
use crate::api::Effect;
use crate::cluster::Cluster;
use crate::config::Statement;
use crate::context::{Context, Timer};

/// After a change of the topology, hosts have this long to leave a relay that is no longer theirs.
const SETTLE_MS: u64 = 30_000;
/// The most IPs of one relay that hosts are told to try.
const MAX_ADDRESSES: usize = 8;

/// Remembers what has been sent, so that only changes are.
#[derive(Default)]
pub(crate) struct TreeConfig {
    /// A cache, since all hosts in one position get the same.
    uplinks: BTreeMap<TreePosition, UplinkConfig>,
    /// The digest of the uplink configuration that each online host has. Most fleets have none to send.
    uplink_digests: HostMap<u32>,
    /// What each online relay has been told.
    relay_configs: BTreeMap<HostId, RelayConfig>,
    is_settling: bool,
}

/// All that the configurations are worked out from.
#[derive(Clone, Copy)]
pub(crate) struct TreeView<'a> {
    pub(crate) hosts: &'a Hosts,
    pub(crate) cluster: &'a Cluster,
}

impl TreeConfig {
    /// Whether hosts may still be linked to relays that the last change of the topology took from them.
    pub(crate) fn is_settling(&self) -> bool {
        self.is_settling
    }

    pub(crate) fn begin_settling(&mut self, cx: &mut Context) {
        self.uplinks.clear();
        self.is_settling = true;
        cx.timers.set(Timer::SettleTree, cx.now.steady.plus_ms(SETTLE_MS));
    }

    pub(crate) fn end_settling(&mut self) {
        self.is_settling = false;
    }

    /// `uplink_digest` is that of the configuration which the host says it has.
    pub(crate) fn handle_online(&mut self, host: HostId, uplink_digest: u32) {
        if uplink_digest != 0 {
            self.uplink_digests.insert(host, uplink_digest);
        }
    }

    pub(crate) fn handle_offline(&mut self, host: HostId) {
        self.uplink_digests.remove(host);
        self.relay_configs.remove(&host);
    }

    /// Tells a host that has just come, or whose addresses have changed, what it does not know yet.
    pub(crate) fn update_host(&mut self, cx: &mut Context, view: TreeView, host: HostId) {
        self.send_relay_config(cx, view, host);
        self.send_uplink(cx, view, host);
    }

    /// Tells everyone of a change of the topology, of the masters, or of a relay's addresses.
    pub(crate) fn update_all(&mut self, cx: &mut Context, view: TreeView) {
        self.uplinks.clear();
        cx.effect(Effect::ConfigureBorders {
            children: view.children_to_dial(None),
            rates: view.border_rates(0),
        });
        // Relays come first, so that each is ready for the hosts that will turn to it.
        for host in view.hosts.network.online() {
            self.send_relay_config(cx, view, host);
        }
        for host in view.hosts.network.online() {
            self.send_uplink(cx, view, host);
        }
    }

    /// A relay's authorization lasts only as long as the certificate that signed it.
    pub(crate) fn reauthorize_relays(&mut self, cx: &mut Context, view: TreeView) {
        for relay in Vec::from_iter(self.relay_configs.keys().copied()) {
            self.send_relay_config(cx, view, relay);
        }
    }

    /// Returns `None` in a fleet that has never had a topology or a second master, whose hosts keep to their `--join`.
    pub(crate) fn uplink_for(
        &mut self,
        view: TreeView,
        position: TreePosition,
    ) -> Option<&UplinkConfig> {
        if view.hosts.zones.version() == 0 && !view.cluster.has_had_several_masters() {
            return None;
        }
        Some(self.uplinks.entry(position).or_insert_with(|| view.uplink(position)))
    }

    fn send_uplink(&mut self, cx: &mut Context, view: TreeView, host: HostId) {
        let known = self.uplink_digests.get(host).copied();
        let uplink = self.uplink_for(view, view.hosts.position(host));
        if let Some(uplink) =
            uplink.filter(|it| view.hosts.is_online(host) && known != Some(it.digest)).cloned()
        {
            self.uplink_digests.insert(host, uplink.digest);
            cx.send(host, Down::UplinkConfig(uplink));
        }
    }

    fn send_relay_config(&mut self, cx: &mut Context, view: TreeView, host: HostId) {
        let position = view.hosts.position(host);
        if !position.is_relay || !view.hosts.is_online(host) {
            self.relay_configs.remove(&host);
            return;
        }
        let authorization = RelayAuthorization { relay: host, version: view.version() };
        let config = RelayConfig {
            authorization: cx.signer.sign(Statement::RelayAuthorization(&authorization)),
            has_siblings: position.zone == 0
                || view.hosts.topology().zones()[position.zone].relays.len() > 1,
            children: view.children_to_dial(Some(position)),
            rates: view.border_rates(position.zone),
        };
        if self.relay_configs.get(&host) != Some(&config) {
            self.relay_configs.insert(host, config.clone());
            cx.send(host, Down::RelayConfig(config));
        }
    }
}

impl TreeView<'_> {
    /// The position that a host of this name would have with these addresses.
    pub(crate) fn position_with(self, name: &str, contact: &Contact) -> TreePosition {
        self.hosts.topology().position_of(name, &ips_of(contact))
    }

    /// Whether a host in this position may have its link to `parent`.
    pub(crate) fn may_link(self, position: TreePosition, parent: HostId) -> bool {
        self.hosts
            .topology()
            .allows(position, (parent != MASTER).then(|| self.hosts.position(parent)))
    }

    /// Whether hosts may have been told to dial a relay at this address.
    pub(crate) fn is_address_of(self, relay: HostId, address: &str) -> bool {
        let relays = &self.hosts.topology().zones()[self.hosts.position(relay).zone].relays;
        let declared =
            relays.iter().find(|it| it.name.eq_ignore_ascii_case(self.hosts.name(relay)));
        declared.is_some_and(|it| self.addresses_of(it).iter().any(|known| known == address))
    }

    fn version(self) -> TreeVersion {
        TreeVersion { epoch: self.cluster.epoch(), topology: self.hosts.zones.version() }
    }

    /// Returns where a relay may be dialled, best first.
    fn addresses_of(self, relay: &Relay) -> Vec<String> {
        let registry = &self.hosts.registry;
        let contact = registry.named(&relay.name).and_then(|id| registry.get(id)?.contact.as_ref());
        let port =
            contact.and_then(|it| it.address.rsplit(':').next()?.parse().ok()).unwrap_or(PEER_PORT);
        let ips = contact.into_iter().flat_map(ips_of).take(MAX_ADDRESSES);
        let mut own = Vec::from_iter(ips.map(|ip| SocketAddr::new(ip, port).to_string()));
        // The relay lists first the IP that it last dialled from, and that must not change the digest.
        own.sort();
        let advertised = contact.map(|it| it.address.clone()).filter(|it| !own.contains(it));
        let declared = relay.address.as_ref().and_then(|it| with_port(it, port).ok());
        own.retain(|it| Some(it) != declared.as_ref());
        declared.into_iter().chain(advertised).chain(own).collect()
    }

    fn uplink(self, position: TreePosition) -> UplinkConfig {
        let topology = self.hosts.topology();
        let zone = &topology.zones()[position.zone];
        let relays =
            topology.above(position).map_or(&[][..], |above| &topology.zones()[above].relays);
        let upstream = |relay: &Relay| {
            let host = self.hosts.registry.named(&relay.name)?;
            Some(Upstream {
                host,
                name: relay.name.clone(),
                addresses: self.addresses_of(relay),
                weight: relay.weight,
            })
        };
        let master = topology.allows(position, None).then(|| Upstream {
            host: MASTER,
            name: "the master".into(),
            addresses: self.cluster.join_addresses(),
            weight: relays.is_empty().into(),
        });
        let uplink = UplinkConfig {
            zone: zone.name.clone(),
            upstreams: relays.iter().filter_map(upstream).chain(master).collect(),
            border: position.is_relay.then(|| zone.border.clone()),
            ..UplinkConfig::default()
        };
        let hash = blake3::hash(&cbor::encode(&(&uplink, self.cluster.epoch())));
        let digest =
            u32::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"));
        // A digest of zero means that a host has no configuration.
        UplinkConfig { digest: digest.max(1), version: self.version(), ..uplink }
    }

    /// Returns the rate limit towards each relay that is across a limited border from this zone.
    fn border_rates(self, own_zone: usize) -> Vec<(HostId, u64)> {
        let mut rates = Vec::new();
        for (number, zone) in self.hosts.topology().zones().iter().enumerate() {
            let Some((parent, rate)) = zone.parent.zip(zone.bytes_per_second) else { continue };
            let across = match own_zone {
                own if own == number => parent,
                own if own == parent => number,
                _ => continue,
            };
            let relays = self.hosts.enrolled_relays(across).map(|(relay, _)| relay);
            rates.extend(relays.chain((across == 0).then_some(MASTER)).map(|relay| (relay, rate)));
        }
        rates
    }

    /// Returns the relays that the relay in this position, or with `None` the master, must dial.
    fn children_to_dial(self, dialler: Option<TreePosition>) -> Vec<Child> {
        let topology = self.hosts.topology();
        let mut children = Vec::new();
        for (number, zone) in topology.zones().iter().enumerate() {
            let position = TreePosition { zone: number, is_relay: true };
            if zone.border.dial != Dial::Down || !topology.allows(position, dialler) {
                continue;
            }
            for relay in &zone.relays {
                let mut addresses = self.addresses_of(relay);
                match relay.address {
                    Some(_) => addresses.truncate(1),
                    None => addresses.extend(with_port(&relay.name, PEER_PORT)),
                }
                let host = self.hosts.registry.named(&relay.name);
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
