//! The fleet's hosts: which are enrolled, which are online, and where each belongs in the tree.
//!
//! Other subsystems take `&Hosts` as their read-only view of all three.

mod claims;
mod network;
mod registry;
mod routes;
mod selection;
mod tree_config;
mod zones;

use covey_tree::topology::{Topology, TreePosition};
use covey_types::HostId;
use covey_wire::tree::MASTER;

pub(crate) use self::claims::{check_claims, check_labels, is_changing_fact};
pub(crate) use self::network::{Heard, Network, Session};
pub(crate) use self::registry::{Changed, Registry};
pub(crate) use self::routes::Routes;
pub use self::selection::find_job;
pub(crate) use self::selection::{Selector, StepSets, Viewer};
pub(crate) use self::tree_config::{TreeConfig, TreeView};
pub(crate) use self::zones::Zones;
use crate::context::{Context, RECONNECT_MS};
use crate::store::{HostRecord, Store, StoreError};

pub(crate) struct Hosts {
    pub(crate) registry: Registry,
    pub(crate) zones: Zones,
    pub(crate) network: Network,
}

impl Hosts {
    /// Loads all but the hosts themselves, which come by [`Self::add_stored`].
    pub(crate) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let zones = Zones::load(store)?;
        let registry = Registry::load(store, zones.topology())?;
        Ok(Self { registry, zones, network: Network::default() })
    }

    pub(crate) fn add_stored(&mut self, record: HostRecord) {
        self.registry.index(record, self.zones.topology());
    }

    pub(crate) fn topology(&self) -> &Topology {
        self.zones.topology()
    }

    pub(crate) fn name(&self, host: HostId) -> &str {
        self.registry.name(host)
    }

    /// Returns the hosts as one set, if there are any.
    pub(crate) fn fold(&self, hosts: impl IntoIterator<Item = HostId>) -> Option<String> {
        let set = covey_hosts::fold(hosts.into_iter().map(|host| self.name(host)));
        (!set.is_empty()).then_some(set)
    }

    pub(crate) fn position(&self, host: HostId) -> TreePosition {
        self.registry.position(host)
    }

    /// Whether a host is online, with an agent that is too old for this.
    pub(crate) fn lacks(&self, host: HostId, capability: covey_spec::Capability) -> bool {
        self.network.session(host).is_some_and(|session| !session.capabilities.contains(capability))
    }

    /// Whether a host's agent is, or was when it was last online, too old to decrypt a job.
    pub(crate) fn cannot_decrypt(&self, host: HostId) -> bool {
        match self.network.session(host) {
            Some(session) => !session.capabilities.contains(covey_spec::Capability::Encryption),
            None => {
                let contact = self.registry.get(host).and_then(|record| record.contact.as_ref());
                contact.is_some_and(|it| it.may_be_first_release())
            }
        }
    }

    /// The master, which is the one target of a put, is always online.
    pub(crate) fn is_online(&self, host: HostId) -> bool {
        host == MASTER || self.network.is_online(host)
    }

    pub(crate) fn are_all_online(&self) -> bool {
        self.network.online_count() >= self.registry.len()
    }

    /// Whether hosts that are up may have yet to find this leader, which knows their facts only once they have.
    pub(crate) fn may_be_reconnecting(&self, cx: &Context) -> bool {
        cx.now.steady < cx.lead_began.plus_ms(RECONNECT_MS) && !self.are_all_online()
    }

    /// Returns a zone's relays that have enrolled, with their weights.
    pub(crate) fn enrolled_relays(&self, zone: usize) -> impl Iterator<Item = (HostId, u32)> {
        let relays = self.topology().zones().get(zone).into_iter().flat_map(|zone| &zone.relays);
        relays.filter_map(|relay| Some((self.registry.named(&relay.name)?, relay.weight)))
    }

    pub(crate) fn online_relays(&self, zone: usize) -> impl Iterator<Item = HostId> {
        self.enrolled_relays(zone).map(|(relay, _)| relay).filter(|&relay| self.is_online(relay))
    }

    /// Describes the topmost zone on the way to a host that has no relay online, if there is one.
    pub(crate) fn broken_hop(&self, host: HostId) -> Option<String> {
        let zones = self.topology().zones();
        let way = self.topology().way_to(self.position(host));
        let zone =
            &zones[way.into_iter().find(|&zone| self.online_relays(zone).next().is_none())?];
        let relays = covey_hosts::fold(zone.relays.iter().map(|relay| relay.name.as_str()));
        let parent = &zones[zone.parent?].name;
        Some(format!(
            "the hop from {parent} to {} is broken: none of its relays ({relays}) is online",
            zone.name
        ))
    }
}
