//! Every instance, by its workload and by its host, and what follows from them: each host's promises, and the endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use covey_scheduler::{Demand, Machine};
use covey_types::{HostId, HostMap, JobId, MonoTime};
use covey_wire::{Goal, NameChange};
use covey_workload::{InstanceId, InstanceSpec, InstanceState, Offer, RevisionId};

use crate::context::Context;
use crate::defect::Defect;
use crate::hosts::Hosts;
use crate::store::{INSTANCES, InstanceRecord, WorkloadId};

/// What all the instances of one revision share.
pub(super) struct Shape {
    pub(super) revision: RevisionId,
    pub(super) workload: String,
    pub(super) spec: InstanceSpec,
    pub(super) demand: Demand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) workload: WorkloadId,
    pub(super) index: u32,
    pub(super) id: InstanceId,
}

pub(super) struct Instance {
    pub(super) record: InstanceRecord,
    pub(super) shape: Arc<Shape>,
    /// Since when its host has said, on its present link, that it is healthy.
    pub(super) healthy_since: Option<MonoTime>,
    /// Present while it is among its workload's endpoints.
    pub(super) listed_at: Option<IpAddr>,
}

/// A host that has been considered for an instance.
#[derive(Default)]
struct Site {
    machine: Machine,
    has_offer: bool,
    /// Those that have not ended.
    instances: BTreeMap<InstanceId, Key>,
}

/// What has changed since it was last taken.
#[derive(Default)]
pub(super) struct News {
    /// The hosts whose assignments have changed.
    pub(super) hosts: BTreeSet<HostId>,
    pub(super) names: Vec<NameChange>,
}

#[derive(Default)]
pub(super) struct Instances {
    /// With the live ones is the last that has ended of each index, for its logs.
    all: BTreeMap<Key, Instance>,
    sites: HostMap<Box<Site>>,
    /// For each workload, a sum over its endpoints, which is the same under any leader.
    endpoint_tags: BTreeMap<WorkloadId, u64>,
    pub(super) news: News,
    /// The hosts that have gained room.
    pub(super) freed: BTreeSet<HostId>,
}

impl Instance {
    pub(super) fn key(&self) -> Key {
        let InstanceRecord { workload, index, id, .. } = self.record;
        Key { workload, index, id }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.record.goal == Goal::Stop && self.record.status.state == InstanceState::Stopped
    }

    pub(super) fn is_active(&self) -> bool {
        self.record.goal != Goal::Stop
    }

    pub(super) fn name_change(&self) -> NameChange {
        let InstanceRecord { id, index, ref status, .. } = self.record;
        NameChange {
            workload: self.shape.workload.clone(),
            index,
            instance: id,
            endpoint: self.listed_at.map(|ip| (ip.to_string(), status.ports.clone())),
        }
    }
}

impl Instances {
    pub(super) fn get(&self, key: Key) -> Option<&Instance> {
        self.all.get(&key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Instance> {
        self.all.values()
    }

    pub(super) fn of(&self, workload: WorkloadId) -> impl Iterator<Item = &Instance> {
        self.within(workload, 0..=u32::MAX)
    }

    /// Oldest first.
    pub(super) fn at(
        &self,
        workload: WorkloadId,
        index: u32,
    ) -> impl DoubleEndedIterator<Item = &Instance> {
        self.within(workload, index..=index)
    }

    pub(super) fn within(
        &self,
        workload: WorkloadId,
        indices: RangeInclusive<u32>,
    ) -> impl DoubleEndedIterator<Item = &Instance> {
        let key = |index: &u32, id| Key { workload, index: *index, id: JobId(id) };
        self.all
            .range(key(indices.start(), 0)..=key(indices.end(), u64::MAX))
            .map(|(_, instance)| instance)
    }

    /// Those that have not ended.
    pub(super) fn on(&self, host: HostId) -> impl Iterator<Item = &Instance> {
        self.sites
            .get(host)
            .into_iter()
            .flat_map(|site| site.instances.values())
            .map(|key| &self.all[key])
    }

    pub(super) fn find_on(&self, host: HostId, id: InstanceId) -> Option<Key> {
        self.sites.get(host)?.instances.get(&id).copied()
    }

    pub(super) fn endpoint_tag(&self, workload: WorkloadId) -> u64 {
        self.endpoint_tags.get(&workload).copied().unwrap_or(0)
    }

    /// `None` if the host offers nothing, or has not been through [`Self::consider`].
    pub(super) fn machine(&self, host: HostId) -> Option<&Machine> {
        self.sites.get(host).filter(|site| site.has_offer).map(|site| &site.machine)
    }

    /// From now on the host's offer is followed. A fleet that runs no workloads thus spends nothing on them.
    pub(super) fn consider(&mut self, hosts: &Hosts, host: HostId) {
        if !self.sites.contains(host) {
            self.sites.insert(host, Box::default());
            self.read_offer(hosts, host);
        }
    }

    /// Returns whether the host offers more of anything than it did.
    pub(super) fn read_offer(&mut self, hosts: &Hosts, host: HostId) -> bool {
        let Some(site) = self.sites.get_mut(host) else { return false };
        let fact = hosts.registry.inventory().get(host).and_then(|it| it.facts.get(Offer::FACT));
        let offer = fact.and_then(|text| text.parse::<Offer>().ok());
        let has_grown = offer.as_ref().is_some_and(|new| {
            !site.has_offer || !new.resources.is_within(&site.machine.offer.resources)
        });
        (site.has_offer, site.machine.offer) = (offer.is_some(), offer.unwrap_or_default());
        has_grown
    }

    pub(super) fn add(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        record: InstanceRecord,
        shape: Arc<Shape>,
    ) {
        cx.stage(INSTANCES.put(record.id, &record));
        self.news.hosts.insert(record.host);
        self.index(cx, hosts, record, shape);
    }

    /// Takes an instance that is in the store. Call it for them in the order of their ids.
    pub(super) fn index(
        &mut self,
        cx: &Context,
        hosts: &Hosts,
        record: InstanceRecord,
        shape: Arc<Shape>,
    ) {
        let (host, instance) =
            (record.host, Instance { record, shape, healthy_since: None, listed_at: None });
        let key = instance.key();
        if !instance.has_ended() {
            self.consider(hosts, host);
            let demand = self.demand_of(&instance);
            if let Some(site) = self.sites.get_mut(host) {
                site.instances.insert(key.id, key);
                if !cx.defect.is(Defect::ForgetsPromises) {
                    site.machine.promise(&demand);
                }
            }
        }
        self.all.insert(key, instance);
        self.relist(hosts, key);
    }

    /// Returns whether `change` has changed anything.
    pub(super) fn update(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        key: Key,
        change: impl FnOnce(&mut InstanceRecord),
    ) -> bool {
        let Some(instance) = self.all.get_mut(&key).filter(|it| !it.has_ended()) else {
            return false;
        };
        let before = instance.record.clone();
        change(&mut instance.record);
        let (has_changed, has_ended) = (instance.record != before, instance.has_ended());
        if has_changed {
            cx.stage(INSTANCES.put(key.id, &instance.record));
        }
        if has_ended || instance.record.goal != before.goal {
            self.news.hosts.insert(before.host);
        }
        self.relist(hosts, key);
        if has_ended {
            self.release(before.host, key.id);
            let earlier = self
                .at(key.workload, key.index)
                .filter(|it| it.has_ended() && it.record.id != key.id);
            Vec::from_iter(earlier.map(Instance::key))
                .into_iter()
                .for_each(|key| self.remove(cx, key));
        }
        has_changed
    }

    pub(super) fn set_healthy_since(&mut self, key: Key, since: Option<MonoTime>) {
        self.all.get_mut(&key).into_iter().for_each(|instance| instance.healthy_since = since);
    }

    /// It must not be among the endpoints.
    pub(super) fn remove(&mut self, cx: &mut Context, key: Key) {
        if let Some(instance) = self.all.remove(&key) {
            cx.stage(INSTANCES.delete(key.id));
            if !instance.has_ended() {
                self.news.hosts.insert(instance.record.host);
                self.release(instance.record.host, key.id);
            }
        }
    }

    /// An instance that waits for an older one on its host to stop needs only what that one does not give back.
    fn demand_of(&self, instance: &Instance) -> Demand {
        let InstanceRecord { workload, index, host, id, goal, .. } = instance.record;
        let is_replaced = |old: &&Instance| {
            goal == Goal::Prepare
                && old.record.id < id
                && old.record.host == host
                && !old.has_ended()
        };
        match self.at(workload, index).find(is_replaced) {
            Some(old) => instance.shape.demand.beyond(&old.shape.demand),
            None => instance.shape.demand.clone(),
        }
    }

    fn release(&mut self, host: HostId, id: InstanceId) {
        self.sites.get_mut(host).map(|site| site.instances.remove(&id));
        let mut machine = Machine::default();
        self.on(host).for_each(|instance| machine.promise(&self.demand_of(instance)));
        if let Some(site) = self.sites.get_mut(host) {
            (site.machine.promised, site.machine.instances) = (machine.promised, machine.instances);
        }
        self.freed.insert(host);
    }

    fn relist(&mut self, hosts: &Hosts, key: Key) {
        let Some(instance) = self.all.get_mut(&key) else { return };
        let InstanceRecord { host, goal, ref status, .. } = instance.record;
        let ip = ip_of(hosts, host).filter(|_| goal == Goal::Run && status.is_healthy);
        if ip != instance.listed_at {
            let hash = |ip: IpAddr| {
                u64::from_le_bytes(
                    *blake3::hash(format!("{} {ip}", key.id).as_bytes())
                        .as_bytes()
                        .first_chunk()
                        .expect("a hash has 32 bytes"),
                )
            };
            *self.endpoint_tags.entry(key.workload).or_default() ^=
                instance.listed_at.map_or(0, hash) ^ ip.map_or(0, hash);
            instance.listed_at = ip;
            self.news.names.push(instance.name_change());
        }
    }
}

pub(super) fn ip_of(hosts: &Hosts, host: HostId) -> Option<IpAddr> {
    hosts.registry.inventory().get(host)?.ips.first().copied()
}
