//! The enrolled hosts with their labels, facts and groups, and the hosts that have been revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use covey_api_types::Group;
use covey_hosts::{Host, Inventory};
use covey_tree::topology::{Topology, TreePosition};
use covey_types::{HostId, HostMap, Timestamp};
use covey_wire::Contact;
use covey_wire::tree::MASTER;

use super::claims::{Facts, decode_lasting, encode_lasting};
use crate::context::{Context, Timer};
use crate::error::ApiError;
use crate::store::{
    DrainRecord, GROUPS, GroupRecord, HOSTS, HostRecord, REVOKED, REVOKED_IPS, ReadTables, Store,
    StoreError,
};

#[derive(Default)]
pub(crate) struct Registry {
    /// What sets are resolved against. It has the same hosts as `enrolled`.
    inventory: Inventory,
    enrolled: HostMap<Box<Enrolled>>,
    /// The name that each revoked host had.
    revoked: BTreeMap<HostId, String>,
    changed: Option<Changed>,
}

/// The hosts that may have come into a stored selection, or left one.
pub(crate) enum Changed {
    Hosts(BTreeSet<HostId>),
    All,
}

struct Enrolled {
    record: HostRecord,
    position: TreePosition,
}

impl Registry {
    pub(super) fn load(store: &dyn Store, topology: &Topology) -> Result<Self, StoreError> {
        let mut registry =
            Self { revoked: store.all(REVOKED).collect::<Result<_, _>>()?, ..Self::default() };
        for name in registry.revoked.values() {
            registry.inventory.note_revoked(name);
        }
        for ips in store.all(REVOKED_IPS) {
            ips?.iter().for_each(|ip| registry.inventory.note_revoked(ip));
        }
        for group in store.all(GROUPS) {
            let GroupRecord { name, hosts } = group?;
            registry.inventory.groups.insert(name, hosts);
        }
        registry.place_in(topology);
        Ok(registry)
    }

    pub(crate) fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    pub(crate) fn len(&self) -> usize {
        self.enrolled.len()
    }

    pub(crate) fn get(&self, host: HostId) -> Option<&HostRecord> {
        self.enrolled.get(host).map(|it| &it.record)
    }

    pub(crate) fn is_enrolled(&self, host: HostId) -> bool {
        self.enrolled.contains(host)
    }

    pub(crate) fn is_revoked(&self, host: HostId) -> bool {
        self.revoked.contains_key(&host)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = HostId> {
        self.enrolled.iter().map(|(id, _)| id)
    }

    pub(crate) fn ids_after(&self, after: HostId) -> impl Iterator<Item = HostId> {
        self.enrolled.iter_from(after).map(|(id, _)| id).filter(move |&id| id != after)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &HostRecord> {
        self.enrolled.iter().map(|(_, it)| &it.record)
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = (HostId, TreePosition)> {
        self.enrolled.iter().map(|(id, it)| (id, it.position))
    }

    pub(crate) fn named(&self, name: &str) -> Option<HostId> {
        self.inventory.named(name)
    }

    /// A revoked host still has its name.
    pub(crate) fn name(&self, host: HostId) -> &str {
        let name = self.get(host).map(|record| &record.name).or_else(|| self.revoked.get(&host));
        name.map_or(if host == MASTER { "master" } else { "an unknown host" }, String::as_str)
    }

    /// The master, and a host that is not enrolled, count as plain hosts of the root zone.
    pub(crate) fn position(&self, host: HostId) -> TreePosition {
        self.enrolled.get(host).map(|it| it.position).unwrap_or_default()
    }

    /// Returns a number that no host has ever had, and that is at least `first_free`.
    pub(crate) fn next_id(&self, first_free: HostId) -> HostId {
        let last = self
            .enrolled
            .iter()
            .next_back()
            .map(|(id, _)| id)
            .max(self.revoked.keys().next_back().copied());
        last.map_or(first_free, |last| HostId(last.0 + 1).max(first_free))
    }

    pub(crate) fn take_changed(&mut self) -> Option<Changed> {
        self.changed.take()
    }

    /// Call it after a change of groups, zones or rights.
    pub(crate) fn note_all_changed(&mut self) {
        self.changed = Some(Changed::All);
    }

    fn note_changed(&mut self, host: HostId) {
        if let Changed::Hosts(hosts) = self.changed.get_or_insert(Changed::Hosts(BTreeSet::new())) {
            hosts.insert(host);
        }
    }

    pub(crate) fn save(&mut self, cx: &mut Context, record: HostRecord, topology: &Topology) {
        self.note_changed(record.id);
        cx.stage(HOSTS.put(record.id, &record));
        if self.index(record, topology).is_relay {
            cx.timers.set(Timer::RefreshTree, cx.now.steady);
        }
    }

    /// Returns whether the host's addresses or version have changed.
    pub(crate) fn set_contact(
        &mut self,
        cx: &mut Context,
        host: HostId,
        contact: Contact,
        topology: &Topology,
    ) -> bool {
        let Some(record) =
            self.get(host).filter(|record| record.contact.as_ref() != Some(&contact))
        else {
            return false;
        };
        self.save(cx, HostRecord { contact: Some(contact), ..record.clone() }, topology);
        true
    }

    pub(crate) fn drain_of(&self, host: HostId, now: Timestamp) -> Option<&DrainRecord> {
        self.get(host)?.drain.as_deref().filter(|drain| drain.until.is_none_or(|until| now < until))
    }

    pub(crate) fn set_drain(&mut self, cx: &mut Context, host: HostId, drain: Option<DrainRecord>) {
        if let Some(enrolled) = self.enrolled.get_mut(host) {
            enrolled.record.drain = drain.map(Box::new);
            cx.stage(HOSTS.put(host, &enrolled.record));
            self.note_changed(host);
        }
    }

    pub(crate) fn revoked(&self) -> impl Iterator<Item = (HostId, &str)> {
        self.revoked.iter().map(|(&id, name)| (id, name.as_str()))
    }

    /// A label with an empty value is removed.
    pub(crate) fn set_labels(
        &mut self,
        cx: &mut Context,
        host: HostId,
        labels: &BTreeMap<String, String>,
        topology: &Topology,
    ) {
        if let Some(mut record) = self.get(host).cloned() {
            record.labels.extend(labels.clone());
            record.labels.retain(|_, value| !value.is_empty());
            self.save(cx, record, topology);
        }
    }

    pub(crate) fn set_facts(&mut self, host: HostId, facts: Facts) {
        self.inventory.set_facts(host, facts);
    }

    /// Call it only when a host connects, since a size may waver with every report.
    pub(crate) fn store_lasting_facts(&mut self, cx: &mut Context, host: HostId) {
        if let Some(known) = self.inventory.get(host)
            && let Some(record) = self.enrolled.get_mut(host).map(|it| &mut it.record)
            && let lasting = encode_lasting(&known.facts)
            && lasting != record.facts
        {
            record.facts = lasting;
            cx.stage(HOSTS.put(host, record));
            self.note_changed(host);
        }
    }

    /// Notes a host's new certificate, and returns when its last one expires or expired.
    pub(crate) fn set_certified_until(
        &mut self,
        cx: &mut Context,
        host: HostId,
        until: Timestamp,
    ) -> Option<Timestamp> {
        let record = &mut self.enrolled.get_mut(host)?.record;
        let last = std::mem::replace(&mut record.certified_until, until);
        cx.stage(HOSTS.put(host, record));
        (last != Timestamp::default()).then_some(last)
    }

    /// The host's name becomes free, and its number never does.
    pub(crate) fn revoke(&mut self, cx: &mut Context, host: HostId) {
        let Some(Enrolled { record, position }) = self.enrolled.remove(host).map(|it| *it) else {
            return;
        };
        if position.is_relay {
            cx.timers.set(Timer::RefreshTree, cx.now.steady);
        }
        let ips = Vec::from_iter(record.contact.iter().flat_map(ips_of).map(|ip| ip.to_string()));
        self.inventory.remove(host);
        for name in ips.iter().chain([&record.name]) {
            self.inventory.note_revoked(name);
        }
        cx.stage_all([
            HOSTS.delete(host),
            REVOKED.put(host, &(host, record.name.clone())),
            REVOKED_IPS.put(host, &ips),
        ]);
        self.revoked.insert(host, record.name);
        self.note_changed(host);
    }

    pub(crate) fn find_group(&self, name: &str) -> Result<Group, ApiError> {
        match self.inventory.groups.get(name) {
            Some(hosts) => Ok(Group { name: name.into(), hosts: hosts.clone() }),
            None => Err(ApiError::not_found(format!("there is no group named {name}"))),
        }
    }

    pub(crate) fn save_group(&mut self, cx: &mut Context, Group { name, hosts }: Group) {
        let group = GroupRecord { name, hosts };
        cx.stage(GROUPS.put(blake3::hash(group.name.as_bytes()), &group));
        self.inventory.groups.insert(group.name, group.hosts);
    }

    pub(crate) fn remove_group(&mut self, cx: &mut Context, name: &str) {
        cx.stage(GROUPS.delete(blake3::hash(name.as_bytes())));
        self.inventory.groups.remove(name);
    }

    /// Sets or removes a group in memory alone, and returns the set that it had. It is for trying a group out.
    pub(super) fn swap_group(&mut self, name: &str, hosts: Option<String>) -> Option<String> {
        match hosts {
            Some(hosts) => self.inventory.groups.insert(name.into(), hosts),
            None => self.inventory.groups.remove(name),
        }
    }

    /// Gives every host its position in a new topology.
    pub(crate) fn place_in(&mut self, topology: &Topology) {
        let zones = topology.zones();
        self.inventory.zones = zones.iter().map(|zone| zone.name.clone()).collect();
        for id in Vec::from_iter(self.ids()) {
            if let Some((enrolled, host)) = self.enrolled.get_mut(id).zip(self.inventory.get(id)) {
                enrolled.position = topology.position_of(&host.name, &host.ips);
                self.inventory.set_zone(id, &zones[enrolled.position.zone].name);
            }
        }
    }

    pub(super) fn index(&mut self, record: HostRecord, topology: &Topology) -> TreePosition {
        let ips = record.contact.as_ref().map(ips_of).unwrap_or_default();
        let facts = match self.inventory.get(record.id) {
            Some(known) => known.facts.clone(),
            None => decode_lasting(&record.facts),
        };
        let position = topology.position_of(&record.name, &ips);
        let zone = topology.zones()[position.zone].name.clone();
        let host =
            Host { name: record.name.clone(), ips, zone, labels: record.labels.clone(), facts };
        self.inventory.insert(record.id, host);
        self.enrolled.insert(record.id, Enrolled { record, position }.into());
        position
    }
}

pub(super) fn ips_of(contact: &Contact) -> Vec<IpAddr> {
    contact.ips.iter().filter_map(|ip| ip.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{context, host_record};

    #[test]
    fn a_revoked_host_frees_its_name_and_never_its_number() {
        let (mut cx, topology) = (context(), Topology::default());
        let mut registry = Registry::load(&*cx.store, &topology).unwrap();
        registry.save(&mut cx, host_record(HostId(7)), &topology);
        assert_eq!(registry.named("WEB7"), Some(HostId(7)));
        registry.revoke(&mut cx, HostId(7));
        assert_eq!(registry.named("web7"), None);
        assert_eq!(registry.name(HostId(7)), "web7");
        assert_eq!(registry.next_id(HostId(1)), HostId(8));
        assert_eq!(registry.next_id(HostId(100)), HostId(100));
    }
}
