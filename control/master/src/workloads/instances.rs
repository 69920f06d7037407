//! Every instance, by its workload and by its host, and what follows from them: each host's promises, and the endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use covey_scheduler::{Claim, Demand, Ledger, Preemption, Room};
use covey_types::{HostId, HostMap, JobId, MonoTime};
use covey_wire::{Goal, NameChange, PreemptionRole};
use covey_workload::{
    Cause, InstanceId, InstanceReason, InstanceSpec, InstanceState, Load, Offer, Resources,
    RevisionId, Usage,
};

use crate::api::LogSource;
use crate::context::Context;
use crate::defect::Defect;
use crate::hosts::Hosts;
use crate::store::{INSTANCES, InstanceRecord, WorkloadId};

/// After an eviction, a host gets no preemptible instance for this long.
const SHORT_FOR_MS: u64 = 5000;

/// What all the instances of one revision share.
pub(super) struct Shape {
    pub(super) revision: RevisionId,
    pub(super) workload: String,
    pub(super) spec: InstanceSpec,
    pub(super) claim: Claim,
    /// The user whose secrets its tasks get.
    pub(super) deployer: String,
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
    /// As its host has last measured it.
    pub(super) used: Load,
}

/// A host that has been considered for an instance.
#[derive(Default)]
struct Site {
    ledger: Ledger,
    has_offer: bool,
    /// Until when it counts as short of memory.
    short_until: MonoTime,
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
    /// The instances that something done for another workload has affected, as a preemption does.
    pub(super) affected: Vec<Key>,
    /// The sum of all the sites' offers.
    offered: Resources,
}

impl Shape {
    /// What an instance of this shape can use of the room of one that it replaces.
    pub(super) fn inherits_from(&self, old: &Self) -> Demand {
        let is_same_room =
            (self.claim.priority, &self.claim.room) == (old.claim.priority, &old.claim.room);
        if is_same_room { old.claim.demand.clone() } else { Demand::default() }
    }
}

impl Instance {
    pub(super) fn key(&self) -> Key {
        let InstanceRecord { workload, index, id, .. } = self.record;
        Key { workload, index, id }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.record.goal == Goal::Stop && self.record.status.has_ended
    }

    pub(super) fn has_ended_as(&self, state: InstanceState) -> bool {
        self.has_ended() && self.record.status.state == state
    }

    /// Its host has been given up, and may never report its end.
    pub(super) fn is_lost(&self) -> bool {
        !self.is_active()
            && self
                .record
                .status
                .cause
                .as_ref()
                .is_some_and(|it| it.reason == InstanceReason::HostLost)
    }

    /// Why it is not healthy, or why it or one of its tasks has ended.
    pub(super) fn cause(&self) -> Option<Cause> {
        let InstanceRecord { preemption, status, .. } = &self.record;
        let has_result = self.has_ended() && status.state != InstanceState::Stopped;
        match preemption {
            Some(PreemptionRole::Victim) if !has_result => {
                Some(Cause::new(InstanceReason::Preempted, "a higher band has needed its room"))
            }
            _ => status.cause.as_deref().cloned(),
        }
    }

    pub(super) fn is_stopped_for(&self, reason: InstanceReason) -> bool {
        !self.is_active() && self.cause().is_some_and(|it| it.reason == reason)
    }

    /// Whether its host's policy keeps refusing to run it.
    pub(super) fn is_denied(&self) -> bool {
        let status = &self.record.status;
        status.keeps_failing
            && status.cause.as_ref().is_some_and(|it| it.reason == InstanceReason::PolicyDenied)
    }

    pub(super) fn is_active(&self) -> bool {
        self.record.goal != Goal::Stop
    }

    pub(super) fn log_sources(&self, hosts: &Hosts) -> impl Iterator<Item = LogSource> {
        let InstanceRecord { id, index, host, .. } = self.record;
        self.shape.spec.tasks.keys().map(move |task| LogSource {
            instance: id,
            task: task.clone(),
            index,
            host,
            host_name: hosts.name(host).into(),
            has_ended: self.has_ended(),
        })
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
    pub(super) fn ledger(&self, host: HostId) -> Option<&Ledger> {
        self.sites.get(host).filter(|site| site.has_offer).map(|site| &site.ledger)
    }

    pub(super) fn ledgers(&self) -> impl Iterator<Item = (HostId, &Ledger)> {
        self.sites
            .iter()
            .filter(|(_, site)| site.has_offer)
            .map(|(host, site)| (host, &site.ledger))
    }

    pub(super) fn offered(&self) -> &Resources {
        &self.offered
    }

    pub(super) fn is_short_of_memory(&self, host: HostId, now: MonoTime) -> bool {
        self.sites.get(host).is_some_and(|site| now < site.short_until)
    }

    pub(super) fn note_eviction(&mut self, host: HostId, now: MonoTime) {
        self.sites
            .get_mut(host)
            .into_iter()
            .for_each(|site| site.short_until = now.plus_ms(SHORT_FOR_MS));
    }

    pub(super) fn note_usage(&mut self, host: HostId, measured: &[(Key, Usage)]) {
        for (key, usage) in measured {
            self.all
                .get_mut(key)
                .into_iter()
                .for_each(|it| it.used = usage.tasks.iter().copied().sum());
        }
        // With this bound, nothing that a host says can overflow a sum.
        let Some(site) = self.sites.get_mut(host) else { return };
        let most = Load::of(&site.ledger.offer().resources);
        if site.ledger.set_reserved(
            measured.iter().map(|(key, usage)| (key.id, usage.reserved.zip(most, u64::min))),
        ) {
            self.freed.insert(host);
        }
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
        let (offer, old) = (offer_of(hosts, host), &site.ledger.offer().resources);
        let has_grown =
            offer.as_ref().is_some_and(|new| !site.has_offer || !new.resources.is_within(old));
        self.offered = self.offered.beyond(old);
        site.has_offer = offer.is_some();
        site.ledger.set_offer(offer.unwrap_or_default());
        self.offered.add(&site.ledger.offer().resources);
        has_grown
    }

    /// The instance must fit what its band sees of its host. It preempts as much as it must.
    pub(super) fn add(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        mut record: InstanceRecord,
        shape: Arc<Shape>,
    ) {
        let (host, claim) = (record.host, self.claim_of(&record, &shape));
        let Preemption { mut victims, awaited } =
            self.ledger(host).map(|it| it.preemption_for(&claim)).unwrap_or_default();
        let must_wait = !victims.is_empty() || !awaited.is_empty();
        for key in Vec::from_iter(awaited.into_iter().filter_map(|id| self.find_on(host, id))) {
            self.update(cx, hosts, key, |it| {
                let victim = it.preemption.filter(|&role| role == PreemptionRole::Victim);
                it.preemption = victim.or(Some(PreemptionRole::Awaited));
            });
        }
        if must_wait && cx.defect.is(Defect::PreemptsAnyBand) {
            victims.extend(self.on(host).next().map(|it| it.record.id));
        }
        for key in Vec::from_iter(victims.into_iter().filter_map(|id| self.find_on(host, id))) {
            self.update(cx, hosts, key, |it| {
                (it.goal, it.preemption) = (Goal::Stop, Some(PreemptionRole::Victim))
            });
            self.affected.push(key);
        }
        record.preemption = must_wait.then_some(PreemptionRole::Waits);
        cx.stage(INSTANCES.put(record.id, &record));
        self.news.hosts.insert(host);
        self.freed.extend(matches!(claim.room, Room::Holds(_)).then_some(host));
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
        let instance =
            Instance { record, shape, healthy_since: None, listed_at: None, used: Load::default() };
        let (host, key) = (instance.record.host, instance.key());
        if !instance.has_ended() {
            self.consider(hosts, host);
            let claim = self.claim_of(&instance.record, &instance.shape);
            if let Some(site) = self.sites.get_mut(host) {
                site.instances.insert(key.id, key);
                if !cx.defect.is(Defect::ForgetsPromises) {
                    site.ledger.insert(key.id, claim);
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
        let has_new_goal = instance.record.goal != before.goal;
        self.relist(hosts, key);
        if has_ended {
            self.release(before.host, key);
            self.keep_one_ended(cx, key);
        } else if has_new_goal {
            self.news.hosts.insert(before.host);
            self.renew_claims(before.host, key);
        }
        has_changed
    }

    /// Of a service's index, the last to end is kept. Of a batch's, the first to finish, and else the last try.
    fn keep_one_ended(&mut self, cx: &mut Context, last: Key) {
        let ended = || self.at(last.workload, last.index).filter(|it| it.has_ended());
        let rank = |it: &&Instance| {
            let has_finished = it.has_ended_as(InstanceState::Finished);
            (it.record.revision, has_finished, has_finished && it.key() != last, it.record.id)
        };
        let of_batch = ended().filter(|it| it.shape.spec.runs_once).max_by_key(rank);
        let kept = of_batch.map_or(last, Instance::key);
        for key in Vec::from_iter(ended().map(Instance::key).filter(|&key| key != kept)) {
            self.remove(cx, key);
        }
    }

    /// Has an index's instances replaced. A batch's index also loses its result, and so runs again.
    pub(super) fn condemn(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        workload: WorkloadId,
        index: u32,
    ) {
        let all = self
            .at(workload, index)
            .map(|it| (it.key(), it.has_ended() && it.shape.spec.runs_once));
        for (key, is_result) in Vec::from_iter(all) {
            if is_result {
                self.remove(cx, key);
            } else {
                self.update(cx, hosts, key, |it| it.is_condemned = true);
            }
        }
    }

    pub(super) fn set_healthy_since(&mut self, key: Key, since: Option<MonoTime>) {
        self.all.get_mut(&key).into_iter().for_each(|instance| instance.healthy_since = since);
    }

    /// It must not be among the endpoints.
    pub(super) fn remove(&mut self, cx: &mut Context, key: Key) {
        if let Some(instance) = self.all.remove(&key) {
            cx.stage(INSTANCES.delete(key.id));
            if !instance.has_ended() {
                self.release(instance.record.host, key);
            }
        }
    }

    /// An instance that waits for an older one on its host to stop needs only what that one does not give back.
    fn claim_of(&self, record: &InstanceRecord, shape: &Shape) -> Claim {
        let &InstanceRecord { workload, index, host, id, goal, .. } = record;
        let is_replaced = |old: &&Instance| {
            goal == Goal::Prepare
                && old.record.id < id
                && old.record.host == host
                && !old.has_ended()
        };
        let inherited =
            self.at(workload, index).find(is_replaced).map(|old| shape.inherits_from(&old.shape));
        Claim {
            demand: shape.claim.demand.beyond(&inherited.unwrap_or_default()),
            reserved: self.ledger(host).and_then(|it| it.claim(id)?.reserved),
            is_stopping: goal == Goal::Stop,
            ..shape.claim.clone()
        }
    }

    /// Works out again what the instances of one index take of a host.
    fn renew_claims(&mut self, host: HostId, of: Key) {
        let live =
            self.at(of.workload, of.index).filter(|it| it.record.host == host && !it.has_ended());
        let claims =
            Vec::from_iter(live.map(|it| (it.record.id, self.claim_of(&it.record, &it.shape))));
        let Some(site) = self.sites.get_mut(host) else { return };
        for (id, claim) in claims {
            if site.ledger.claim(id).is_some() {
                site.ledger.insert(id, claim);
            }
        }
    }

    fn release(&mut self, host: HostId, key: Key) {
        let Some(site) = self.sites.get_mut(host) else { return };
        site.instances.remove(&key.id);
        if site.ledger.claim(key.id).is_some_and(|it| matches!(it.room, Room::Holds(_))) {
            self.affected.extend(site.instances.values());
        }
        site.ledger.remove(key.id);
        self.renew_claims(host, key);
        self.news.hosts.insert(host);
        self.freed.insert(host);
    }

    fn relist(&mut self, hosts: &Hosts, key: Key) {
        let Some(instance) = self.all.get_mut(&key) else { return };
        let InstanceRecord { host, goal, ref status, .. } = instance.record;
        let can_be_reached = !instance.shape.spec.runs_once || !status.ports.is_empty();
        let ip =
            ip_of(hosts, host).filter(|_| goal == Goal::Run && status.is_healthy && can_be_reached);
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

pub(super) fn offer_of(hosts: &Hosts, host: HostId) -> Option<Offer> {
    hosts.registry.inventory().get(host)?.facts.get(Offer::FACT)?.parse().ok()
}
