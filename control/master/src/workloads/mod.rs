//! Workloads: the master places instances and replaces them. Their hosts restart them and check their health.
//!
//! Only the indices to which something has happened are looked at, so steady instances cost nothing.
//!
//! | Module | Decides |
//! |---|---|
//! | `instances` | Nothing: it has every instance, each host's promises, and the endpoints |
//! | `pools`, `placer` | Which hosts a version may use, and which of them the scheduler chooses |
//! | `silence` | When a silent host is given up |
//! | `slot` | Which of one index's instances stays, and when the others stop |
//! | `update` | When a wave begins, and when an update has succeeded or failed |
//! | `workload` | Which version should run |
//! | `reconcile` | All of those together, for one workload |
//! | `assignments` | What is sent to hosts |
//! | `describe` | What users are told |

mod assignments;
mod describe;
mod instances;
mod placer;
mod pools;
mod reconcile;
mod silence;
mod slot;
#[cfg(test)]
mod tests;
mod update;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_api_types::{Deployed, WorkloadState};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::{Goal, Report};
use covey_workload::{Cause, InstanceStatus, Kind, differences, without_output};

use self::assignments::Assignments;
pub(crate) use self::describe::Described;
use self::instances::{Instance, Instances, Key};
use self::pools::Pools;
use self::reconcile::Reconciler;
use self::silence::Silence;
use self::workload::InUse;
pub(crate) use self::workload::{Version, Workload};
use crate::access::Access;
use crate::alerts::{AlertKind, Alerts};
use crate::api::Caller;
use crate::artifacts::Artifacts;
use crate::context::{Context, Timer, Urgency};
use crate::error::ApiError;
use crate::hosts::{Changed, Hosts};
use crate::store::{
    INSTANCES, NewVersion, ReadTables, StoreError, VERSIONS, VersionOutcome, VersionRecord,
    WORKLOADS, WorkloadId, WorkloadRecord,
};

/// What a host reports waits this long for other writes to share its commit.
const STORE_STATUS_WITHIN: Urgency = Urgency { within_ms: 50 };
/// Workloads that wait for room look again this long after some has come free, and a millisecond later for each thousand hosts.
const RETRY_MS: u64 = 20;
/// A reconciliation visits each index that is not settled. With a rest of 1 ms for this many, that takes a small share of the time.
const INDICES_PER_MS_OF_REST: usize = 200;

pub(crate) struct Workloads {
    all: BTreeMap<WorkloadId, Workload>,
    by_name: BTreeMap<String, WorkloadId>,
    system: BTreeSet<WorkloadId>,
    /// The workloads that wait for room, or for other workloads.
    blocked: BTreeSet<WorkloadId>,
    fleet: Fleet,
    assignments: Assignments,
}

/// What all workloads share.
#[derive(Default)]
struct Fleet {
    instances: Instances,
    pools: Pools,
    silence: Silence,
    /// The end of the last rest that a large workload has been given.
    rests_until: MonoTime,
}

/// What decisions about workloads depend on.
#[derive(Clone, Copy)]
pub(crate) struct WorkloadView<'a> {
    pub(crate) hosts: &'a Hosts,
    pub(crate) access: &'a Access,
    pub(crate) artifacts: &'a Artifacts,
}

impl Fleet {
    /// Returns until when a workload rests after a visit of this many indices. Large ones take turns, and small ones never wait.
    fn book_rest(&mut self, now: MonoTime, indices: usize) -> MonoTime {
        match indices / INDICES_PER_MS_OF_REST {
            0 => now,
            ms => {
                self.rests_until = self.rests_until.max(now).plus_ms(ms as u64);
                self.rests_until
            }
        }
    }

    fn unsettle_all(&mut self, view: WorkloadView, workload: &mut Workload) {
        workload.unsettled.extend(self.instances.of(workload.record.id).map(|it| it.record.index));
        match workload.spec().kind {
            Kind::Service => workload.unsettled.extend(0..workload.count()),
            Kind::System => {
                let pool =
                    self.pools.get(view.hosts.registry.inventory(), &workload.spec().constraints);
                workload.unsettled.extend(pool.unwrap_or_default().iter().map(|host| host.0));
            }
        }
    }

    fn considered_pool(&mut self, view: WorkloadView, version: &Version) -> Arc<Vec<HostId>> {
        let pool = self
            .pools
            .get(view.hosts.registry.inventory(), &version.record.spec.constraints)
            .unwrap_or_default();
        pool.iter().for_each(|&host| self.instances.consider(view.hosts, host));
        pool
    }
}

impl Workloads {
    pub(crate) fn load(cx: &mut Context, view: WorkloadView) -> Result<Self, StoreError> {
        let (store, mut all, mut fleet) = (cx.store.clone(), BTreeMap::new(), Fleet::default());
        for record in store.all(WORKLOADS) {
            let record = record?;
            let versions = store.rows_of(VERSIONS, record.id, 0).collect::<Result<_, _>>()?;
            all.insert(record.id, Workload::new(record, versions));
        }
        for record in store.all(INSTANCES) {
            let record = record?;
            let version = all.get(&record.workload).and_then(|it| it.version_of(record.revision));
            let shape = version
                .ok_or_else(|| {
                    StoreError::Missing(format!("the version of the instance {}", record.id))
                })?
                .shape
                .clone();
            fleet.instances.index(cx, view.hosts, record, shape);
        }
        let leases =
            all.values().flat_map(Workload::versions).filter_map(|it| it.shape.spec.lease_ms);
        let mut workloads = Self {
            assignments: Assignments::load(cx, leases.max().unwrap_or(0))?,
            by_name: all.values().map(|it| (it.record.name.clone(), it.record.id)).collect(),
            system: all
                .values()
                .filter(|it| it.spec().kind == Kind::System)
                .map(|it| it.record.id)
                .collect(),
            blocked: BTreeSet::new(),
            all,
            fleet,
        };
        for id in Vec::from_iter(workloads.all.keys().copied()) {
            workloads.reconcile_all_of(cx, view, id);
        }
        Ok(workloads)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Workload> {
        self.all.values()
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Workload> {
        self.all.get(self.by_name.get(name)?)
    }

    /// Finds a workload that the caller may change, and whose logs and history they may read.
    pub(crate) fn find_own(&self, caller: &Caller, name: &str) -> Result<&Workload, ApiError> {
        match self.find_visible(caller, name)? {
            workload if caller.owns(&workload.record.owner) => Ok(workload),
            workload => Err(ApiError::forbidden(format!(
                "the workload {name} belongs to {}",
                workload.record.owner
            ))),
        }
    }

    pub(crate) fn find_visible(&self, caller: &Caller, name: &str) -> Result<&Workload, ApiError> {
        let missing = ApiError::not_found(format!("there is no workload named {name}"));
        match self.named(name) {
            Some(workload) if is_visible(workload, caller) => Ok(workload),
            Some(_) => Err(missing.masking("it is another user's")),
            None => Err(missing),
        }
    }

    pub(crate) fn visible_to(&self, caller: &Caller) -> impl Iterator<Item = &Workload> {
        self.iter().filter(|it| is_visible(it, caller))
    }

    pub(crate) fn described<'a>(
        &'a mut self,
        view: WorkloadView<'a>,
        id: WorkloadId,
    ) -> Described<'a> {
        Described { workload: &self.all[&id], fleet: &mut self.fleet, view }
    }

    /// Returns a workload that runs this version of an artifact, or may yet.
    pub(crate) fn user_of(&self, reference: &str) -> Option<&Workload> {
        self.iter().find(|workload| {
            let wanted = [workload.current()]
                .into_iter()
                .chain(workload.stable())
                .filter(|_| !workload.record.is_stopped)
                .map(|it| &it.shape);
            let live = self
                .fleet
                .instances
                .of(workload.record.id)
                .filter(|it| it.is_active())
                .map(|it| &it.shape);
            wanted.chain(live).any(|shape| shape.spec.artifacts().any(|it| it == reference))
        })
    }

    pub(crate) fn is_assigned(&self, host: HostId, reference: &str) -> bool {
        self.fleet
            .instances
            .on(host)
            .any(|it| it.is_active() && it.shape.spec.artifacts().any(|it| it == reference))
    }

    /// Says what a version would change and, if `is_shown` is given, where its instances would go.
    pub(crate) fn preview(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        by: &str,
        new: &NewVersion,
        is_shown: Option<&dyn Fn(HostId) -> bool>,
    ) -> Deployed {
        let unborn = Workload::new(new_record(JobId(0), by, new), Vec::new());
        let known = self.by_name.get(&new.spec.name).and_then(|id| self.all.get(id));
        let workload = known.unwrap_or(&unborn);
        let record = version_record(cx, workload, by, new);
        // Another user's rights may place what those of the last could not.
        let takes_over = |it: &Workload| {
            let deployer = &it.current().record.deployer;
            *deployer != record.deployer
                && (it.standing.pending > 0 || view.access.users.active(deployer).is_err())
        };
        let changed = new.restarts
            || known
                .is_none_or(|it| it.record.is_stopped || *it.spec() != new.spec || takes_over(it));
        let mut answer = Deployed {
            name: new.spec.name.clone(),
            version: if changed { record.number } else { workload.record.current },
            changed,
            restarts: known.is_some_and(|it| {
                !it.record.is_stopped && it.current().record.revision != record.revision
            }),
            differences: differences(known.map(Workload::spec), &new.spec),
            ..Deployed::default()
        };
        if let Some(is_shown) = is_shown {
            (answer.placements, answer.why) = Described { workload, fleet: &mut self.fleet, view }
                .plan(cx, &Version::new(record), is_shown);
        }
        answer
    }

    pub(crate) fn deploy(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        by: &str,
        new: &NewVersion,
    ) {
        let id = *self.by_name.entry(new.spec.name.clone()).or_insert_with(|| cx.next_job_id());
        let workload = self
            .all
            .entry(id)
            .or_insert_with(|| Workload::new(new_record(id, by, new), Vec::new()));
        let (mut in_use, mut hosts) = (InUse::default(), BTreeSet::new());
        for instance in self.fleet.instances.of(id) {
            let revision = instance.record.revision;
            in_use.any.insert(revision);
            in_use.active.extend(instance.is_active().then_some(revision));
            in_use.serving.extend(instance.listed_at.map(|_| revision));
            hosts.insert(instance.record.host);
        }
        // A task that restarts sees the new count.
        if workload
            .version(workload.record.current)
            .is_some_and(|it| it.record.spec.count != new.spec.count)
        {
            self.fleet.instances.news.hosts.append(&mut hosts);
        }
        let record = version_record(cx, workload, by, new);
        workload.add_version(cx, record, new.deployer.is_none(), &in_use);
        self.system.extend((new.spec.kind == Kind::System).then_some(id));
        self.reconcile_all_of(cx, view, id);
    }

    /// Gives a workload that is not healthy the time of an update to become so.
    pub(crate) fn expect_health(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        if let Some(workload) = self
            .all
            .get_mut(&id)
            .filter(|it| matches!(it.state(), WorkloadState::Degraded | WorkloadState::Failed))
        {
            workload.expect_health(cx);
            self.reconcile(cx, view, id);
        }
    }

    pub(crate) fn restart_instance(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        id: WorkloadId,
        index: u32,
    ) {
        for key in Vec::from_iter(
            self.fleet.instances.at(id, index).filter(|it| it.is_active()).map(Instance::key),
        ) {
            self.fleet.instances.update(cx, view.hosts, key, |it| it.is_condemned = true);
        }
        self.change(cx, view, id, Workload::expect_health);
    }

    pub(crate) fn stop(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        self.change(cx, view, id, Workload::stop);
    }

    pub(crate) fn promote(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        self.change(cx, view, id, |workload, cx| {
            workload.record.update.iter_mut().for_each(|update| update.is_promoted = true);
            workload.save(cx);
        });
    }

    /// It must be stopped. A silent host stops what it has of it when it returns.
    pub(crate) fn remove(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        id: WorkloadId,
    ) -> Result<(), ApiError> {
        let is_leased = |it: &&Instance| {
            let since = self.fleet.silence.since(cx, view.hosts, it.record.host);
            !it.has_ended()
                && it.shape.spec.lease_ms.is_some_and(|ms| {
                    since.is_none_or(|since| cx.now.steady.ms_since(since) <= 2 * ms)
                })
        };
        if let Some(instance) = self.fleet.instances.of(id).find(is_leased) {
            return Err(ApiError::conflict(format!(
                "{} may still run an exclusive instance of it; wait for its lease to run out",
                view.hosts.name(instance.record.host)
            )));
        }
        let Some(workload) = self.all.remove(&id) else { return Ok(()) };
        Vec::from_iter(self.fleet.instances.of(id).map(Instance::key))
            .into_iter()
            .for_each(|key| self.fleet.instances.remove(cx, key));
        self.by_name.remove(&workload.record.name);
        self.system.remove(&id);
        self.blocked.remove(&id);
        cx.stage_all([WORKLOADS.delete(id), VERSIONS.clear(id, JobId(id.0 + 1))]);
        self.pass_on_news(cx, view);
        Ok(())
    }

    pub(crate) fn reconcile(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        let Some(workload) = self.all.get(&id) else { return };
        let is_unhealthy =
            |name: &&String| self.named(name).is_none_or(|it| it.state() != WorkloadState::Healthy);
        let unhealthy_dependency = workload.spec().after.iter().find(is_unhealthy).cloned();
        let Some(workload) = self.all.get_mut(&id) else { return };
        let was_healthy = workload.state() == WorkloadState::Healthy;
        cx.timers.cancel(Timer::Workload(id));
        Reconciler::new(cx, view, &mut self.fleet, workload).run(unhealthy_dependency);
        if workload.standing.pending > 0 || workload.standing.waits_for.is_some() {
            self.blocked.insert(id)
        } else {
            self.blocked.remove(&id)
        };
        if !was_healthy && workload.state() == WorkloadState::Healthy {
            self.retry_soon(cx, view);
        }
        self.pass_on_news(cx, view);
    }

    /// The highest priority gets the room first, and then the oldest workload.
    pub(crate) fn retry_blocked(&mut self, cx: &mut Context, view: WorkloadView) {
        for (_, id) in BTreeSet::from_iter(
            self.blocked.iter().filter_map(|id| Some((self.all.get(id)?.spec().priority, *id))),
        ) {
            if self.system.contains(&id) {
                self.reconcile_all_of(cx, view, id)
            } else {
                self.reconcile(cx, view, id)
            }
        }
    }

    pub(crate) fn handle_drain_ended(&mut self, cx: &mut Context, view: WorkloadView) {
        self.handle_hosts_changed(cx, view, &Changed::All);
    }

    pub(crate) fn flush(&mut self, cx: &mut Context, view: WorkloadView) {
        self.assignments.flush(cx, view, &mut self.fleet.instances, |id| {
            self.all.get(&id).map_or(0, Workload::count)
        });
    }

    pub(crate) fn handle_online(&mut self, cx: &mut Context, view: WorkloadView, host: HostId) {
        self.fleet.silence.handle_online(host);
        if self.fleet.instances.on(host).next().is_some() {
            self.fleet.instances.news.hosts.insert(host);
        }
        for id in self.blocked.union(&self.system) {
            self.all
                .get_mut(id)
                .into_iter()
                .for_each(|workload| workload.refusals.retain(|it| it.1 != host));
        }
        self.unsettle_host(cx, host);
        self.retry_soon(cx, view);
        self.pass_on_news(cx, view);
    }

    pub(crate) fn handle_offline(&mut self, cx: &mut Context, host: HostId) {
        self.assignments.handle_offline(host);
        Vec::from_iter(self.fleet.instances.on(host).map(Instance::key))
            .into_iter()
            .for_each(|key| self.fleet.instances.set_healthy_since(key, None));
        self.unsettle_host(cx, host);
    }

    pub(crate) fn handle_facts(&mut self, cx: &mut Context, view: WorkloadView, host: HostId) {
        if self.fleet.instances.read_offer(view.hosts, host) {
            self.fleet.instances.freed.insert(host);
            self.pass_on_news(cx, view);
        }
    }

    pub(crate) fn handle_hosts_changed(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        changed: &Changed,
    ) {
        match changed {
            Changed::Hosts(hosts) => {
                self.fleet.pools.refresh(view.hosts.registry.inventory(), hosts);
                for &host in hosts {
                    if view.hosts.registry.is_revoked(host)
                        && self.fleet.instances.on(host).next().is_some()
                    {
                        self.fleet.silence.handle_revoked(cx, host);
                    }
                    self.unsettle_host(cx, host);
                }
                self.retry_soon(cx, view);
            }
            Changed::All => {
                self.fleet.pools.clear();
                for workload in self.all.values_mut() {
                    self.fleet.unsettle_all(view, workload);
                    workload.wake_soon(cx);
                }
            }
        }
    }

    pub(crate) fn handle_report(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        host: HostId,
        report: Report,
    ) {
        if !self.assignments.admit_report(view, host, &report) {
            return;
        }
        for (id, status) in report.instances {
            match self.fleet.instances.find_on(host, id) {
                Some(key) => self.handle_status(cx, view, key, status),
                None if self.assignments.has_assigned(host) => {}
                None => _ = self.fleet.instances.news.hosts.insert(host),
            }
        }
        self.pass_on_news(cx, view);
    }

    pub(crate) fn request_lease(&mut self, cx: &mut Context, host: HostId, request: u64) {
        if self.fleet.instances.on(host).any(|it| it.shape.spec.lease_ms.is_some()) {
            self.assignments.request_lease(cx, host, request);
        }
    }

    pub(crate) fn watch_names(&mut self, cx: &mut Context, host: HostId) {
        self.assignments.watch_names(cx, host);
    }

    /// Raises an alert for each workload that has stayed short of instances, or has one that keeps failing.
    pub(crate) fn evaluate(&mut self, cx: &mut Context, alerts: &mut Alerts) {
        let now = cx.now.steady;
        for workload in self.all.values_mut() {
            let is_short = workload.standing.unavailable > 0
                || matches!(workload.state(), WorkloadState::Degraded | WorkloadState::Failed);
            workload.short_since = is_short.then(|| workload.short_since.unwrap_or(now));
            let WorkloadRecord { name, owner, .. } = &workload.record;
            if workload.short_since.is_some_and(|since| now.since(since) >= cx.config.alert_after) {
                alerts.fire(
                    cx,
                    AlertKind::Workload,
                    name,
                    Some(owner),
                    without_output(&workload.describe().summary()),
                );
            }
            if let Some(detail) = &workload.standing.crash_loop {
                alerts.fire(cx, AlertKind::CrashLoop, name, Some(owner), without_output(detail));
            }
        }
        alerts.resolve_where(cx, AlertKind::Workload, |_, last_cause| last_cause < now);
        // An instance that has just moved has yet to show whether it fails there too.
        let has_recovered = |name: &str| {
            self.named(name)
                .is_none_or(|it| it.standing.crash_loop.is_none() && it.standing.unavailable == 0)
        };
        alerts.resolve_where(cx, AlertKind::CrashLoop, |name, last_cause| {
            last_cause < now && has_recovered(name)
        });
    }

    fn handle_status(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        key: Key,
        mut status: InstanceStatus,
    ) {
        let Some(instance) = self.fleet.instances.get(key) else { return };
        status.ports.retain(|name, _| instance.shape.spec.ports().any(|(known, _)| known == name));
        status.cause = status.cause.map(|it| Cause::new(it.reason, it.error).into());
        status.is_healthy &= instance.record.goal == Goal::Run;
        let unbroken =
            instance.healthy_since.filter(|_| status.restarts == instance.record.status.restarts);
        let healthy_since = status.is_healthy.then(|| unbroken.unwrap_or(cx.now.steady));
        let mut has_changed = healthy_since != instance.healthy_since;
        self.fleet.instances.set_healthy_since(key, healthy_since);
        cx.with_urgency(STORE_STATUS_WITHIN, |cx| {
            has_changed |= self.fleet.instances.update(cx, view.hosts, key, |it| it.status = status)
        });
        if has_changed {
            self.unsettle(cx, key.workload, key.index);
        }
    }

    fn change(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        id: WorkloadId,
        change: impl FnOnce(&mut Workload, &mut Context),
    ) {
        if let Some(workload) = self.all.get_mut(&id) {
            change(workload, cx);
        }
        self.reconcile_all_of(cx, view, id);
    }

    fn reconcile_all_of(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        self.all
            .get_mut(&id)
            .into_iter()
            .for_each(|workload| self.fleet.unsettle_all(view, workload));
        self.reconcile(cx, view, id);
    }

    fn unsettle(&mut self, cx: &mut Context, id: WorkloadId, index: u32) {
        if let Some(workload) = self.all.get_mut(&id) {
            workload.unsettled.insert(index);
            workload.wake_soon(cx);
        }
    }

    fn unsettle_host(&mut self, cx: &mut Context, host: HostId) {
        let own = self.fleet.instances.on(host).map(|it| (it.record.workload, it.record.index));
        for (id, index) in Vec::from_iter(own.chain(self.system.iter().map(|&id| (id, host.0)))) {
            self.unsettle(cx, id, index);
        }
    }

    fn retry_soon(&self, cx: &mut Context, view: WorkloadView) {
        if !self.blocked.is_empty() {
            let rests =
                self.blocked.iter().filter_map(|id| self.all.get(id)).map(|it| it.rest_ms(cx));
            let rest_ms = rests.max().unwrap_or(0);
            let scans_ms = (self.blocked.len() * view.hosts.registry.len() / 1000) as u64;
            cx.wake_within(Timer::RetryPlacements, RETRY_MS + rest_ms + scans_ms);
        }
    }

    /// Has changed assignments sent, and freed room offered to the workloads that could use it.
    fn pass_on_news(&mut self, cx: &mut Context, view: WorkloadView) {
        let news = &self.fleet.instances.news;
        if !news.hosts.is_empty() || !news.names.is_empty() {
            cx.wake_within(Timer::Assignments, 0);
        }
        let freed = std::mem::take(&mut self.fleet.instances.freed);
        if !freed.is_empty() && cx.timers.get(Timer::RetryPlacements).is_none() {
            self.retry_soon(cx, view);
        }
        for host in freed {
            let lacks_instance =
                |&id: &WorkloadId| self.fleet.instances.at(id, host.0).all(Instance::has_ended);
            Vec::from_iter(self.system.iter().copied().filter(lacks_instance))
                .into_iter()
                .for_each(|id| self.unsettle(cx, id, host.0));
        }
    }
}

fn is_visible(workload: &Workload, caller: &Caller) -> bool {
    caller.owns(&workload.record.owner) || caller.user.can(covey_access::Ability::Audit)
}

fn new_record(id: WorkloadId, by: &str, new: &NewVersion) -> WorkloadRecord {
    WorkloadRecord {
        id,
        name: new.spec.name.clone(),
        owner: by.into(),
        current: 0,
        stable: None,
        scaled_to: None,
        awaits_others: false,
        is_stopped: false,
        update: None,
    }
}

fn version_record(
    cx: &mut Context,
    workload: &Workload,
    by: &str,
    new: &NewVersion,
) -> VersionRecord {
    VersionRecord {
        number: workload.next_number(),
        revision: workload
            .revision_for(&new.spec)
            .filter(|_| !new.restarts)
            .unwrap_or_else(|| cx.next_job_id()),
        spec: new.spec.clone(),
        by: by.into(),
        // An admin who scales another's workload does not lend it an admin's rights.
        deployer: new
            .deployer
            .clone()
            .filter(|_| by != workload.record.owner)
            .unwrap_or_else(|| by.into()),
        created_at: cx.now.wall,
        cause: new.cause.clone(),
        allow_dangerous: new.allow_dangerous,
        outcome: VersionOutcome::Updating,
    }
}
