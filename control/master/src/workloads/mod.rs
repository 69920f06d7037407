//! Workloads: the master places instances and replaces them. Their hosts restart them and check their health.
//!
//! Only the indices to which something has happened are looked at, so steady instances cost nothing.
//!
//! | Module | Decides |
//! |---|---|
//! | `catalog` | Who may see which workload |
//! | `admission` | Whether a new version is within its quota, and what it would change |
//! | `fleet` | Nothing: it has what all workloads share |
//! | `reports` | What a host's report changes in the records |
//! | `retention` | When a batch that has ended is removed |
//! | `running_task` | Which task a shell enters |
//! | `instances` | Nothing: it has every instance, each host's promises, and the endpoints |
//! | `pools`, `placer` | Which hosts a version may use, and which of them the scheduler chooses |
//! | `silence` | When a silent host is given up |
//! | `slot` | Which of one index's instances stays, and when the others stop |
//! | `update` | When a wave begins, and when an update has succeeded or failed |
//! | `workload` | Which version should run |
//! | `vacancies` | Where the new instances of one workload go |
//! | `wakeup` | When a workload is looked at again |
//! | `reconcile` | All of those together, for one workload |
//! | `batch`, `reconcile_batch` | Which of a batch's indices wait for room, and when it has ended |
//! | `queue` | Which batch gets room next |
//! | `quota` | Whether a user may ask for more |
//! | `assignments` | What is sent to hosts |
//! | `describe`, `usage`, `alerts` | What users are told |

mod admission;
mod alerts;
mod assignments;
mod batch;
mod catalog;
mod describe;
mod fleet;
mod instances;
mod placer;
mod pools;
mod queue;
mod quota;
mod reconcile;
mod reconcile_batch;
mod reports;
mod retention;
mod running_task;
mod silence;
mod slot;
#[cfg(test)]
mod tests;
mod update;
mod usage;
mod vacancies;
mod wakeup;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{Capacity, QuotaInfo, WorkloadState};
use covey_scheduler::Ledger;
use covey_types::{HostId, JobId};
use covey_wire::Report;
use covey_workload::{Kind, Priority};

use self::admission::{Admission, new_record, version_record};
use self::assignments::Assignments;
use self::catalog::Catalog;
pub(crate) use self::describe::Described;
use self::fleet::Fleet;
use self::instances::Instance;
use self::queue::Queue;
use self::quota::Account;
use self::reconcile::Reconciler;
use self::reconcile_batch::BatchReconciler;
use self::reports::ReportRecorder;
pub(crate) use self::running_task::RunningTask;
use self::workload::InUse;
pub(crate) use self::workload::{Version, Workload};
use crate::access::Access;
use crate::alerts::Alerts;
use crate::api::Caller;
use crate::artifacts::Artifacts;
use crate::context::{Context, Timer};
use crate::error::ApiError;
use crate::hosts::{Changed, Hosts};
use crate::store::{
    INSTANCES, NewVersion, ReadTables, Reruns, StoreError, UserRecord, VERSIONS, WORKLOADS,
    WorkloadId,
};

/// Workloads that wait for room look again this long after some has come free, and a millisecond later for each thousand hosts.
const RETRY_MS: u64 = 1;
/// Preemptible ones also look again this many times less often, since a host stops being short of memory with no event.
const SLOW_RETRY_FACTOR: u64 = 20;
const SLOW_RETRY_MS: u64 = 1000;
pub(crate) struct Workloads {
    pub(crate) catalog: Catalog,
    system: BTreeSet<WorkloadId>,
    /// The batches that have not ended, by their bands.
    batches: BTreeSet<(Priority, WorkloadId)>,
    /// The workloads that wait for room, or for other workloads.
    blocked: BTreeSet<WorkloadId>,
    /// Whether the blocked workloads will look again as soon as they may.
    is_retry_due: bool,
    fleet: Fleet,
    assignments: Assignments,
}

/// What decisions about workloads depend on.
#[derive(Clone, Copy)]
pub(crate) struct WorkloadView<'a> {
    pub(crate) hosts: &'a Hosts,
    pub(crate) access: &'a Access,
    pub(crate) artifacts: &'a Artifacts,
}

impl Workloads {
    pub(crate) fn load(cx: &mut Context, view: WorkloadView) -> Result<Self, StoreError> {
        let (store, mut catalog, mut fleet) =
            (cx.store.clone(), Catalog::default(), Fleet::default());
        for record in store.all(WORKLOADS) {
            let record = record?;
            let versions = store.rows_of(VERSIONS, record.id, 0).collect::<Result<_, _>>()?;
            catalog.insert(Workload::new(record, versions));
        }
        for record in store.all(INSTANCES) {
            let record = record?;
            let version =
                catalog.get(record.workload).and_then(|it| it.version_of(record.revision));
            let missing =
                || StoreError::Missing(format!("the version of the instance {}", record.id));
            let shape = version.ok_or_else(missing)?.shape.clone();
            fleet.instances.index(cx, view.hosts, record, shape);
        }
        for instance in fleet.instances.iter().filter(|it| it.record.status.has_output) {
            reports::list_logs(&mut catalog, view.hosts, instance, instance.has_ended());
        }
        let leases =
            catalog.iter().flat_map(Workload::versions).filter_map(|it| it.shape.spec.lease_ms);
        let mut workloads = Self {
            assignments: Assignments::load(cx, leases.max().unwrap_or(0))?,
            system: catalog
                .iter()
                .filter(|it| it.spec().kind == Kind::System)
                .map(|it| it.record.id)
                .collect(),
            batches: BTreeSet::new(),
            blocked: BTreeSet::new(),
            is_retry_due: false,
            catalog,
            fleet,
        };
        for id in Vec::from_iter(workloads.catalog.iter().map(|it| it.record.id)) {
            workloads.reconcile_all_of(cx, view, id);
        }
        Ok(workloads)
    }

    pub(crate) fn described<'a>(
        &'a mut self,
        view: WorkloadView<'a>,
        id: WorkloadId,
    ) -> Described<'a> {
        let workload = self.catalog.get(id).expect("the caller has just found it");
        let rivals =
            workload.batch.as_ref().map(|_| self.batches_in(workload.spec().instance.priority));
        let held = queue::held_by_others(&self.catalog, &rivals.unwrap_or_default(), id);
        Described { workload, fleet: &mut self.fleet, view, held }
    }

    pub(crate) fn find_task(&self, caller: &Caller, target: &str) -> Result<RunningTask, ApiError> {
        running_task::find(&self.catalog, &self.fleet.instances, caller, target)
    }

    /// Checks and describes the versions that `by` asks for.
    pub(crate) fn admission<'a>(
        &'a mut self,
        view: WorkloadView<'a>,
        by: &'a str,
    ) -> Admission<'a> {
        Admission { catalog: &self.catalog, fleet: &mut self.fleet, view, by }
    }

    /// Has a workload once for each of its instances there.
    pub(crate) fn with_instances_on(&self, host: HostId) -> impl Iterator<Item = &Workload> {
        self.fleet.instances.on(host).filter_map(|it| self.catalog.get(it.record.workload))
    }

    pub(crate) fn describe_quota(&self, user: &UserRecord, band: Priority) -> QuotaInfo {
        self.account(user, band).describe()
    }

    pub(crate) fn capacity_of(&self, hosts: &Hosts, host: HostId) -> Option<Capacity> {
        let (instances, mut unused) = (&self.fleet.instances, Ledger::default());
        let ledger = instances.ledger(host).or_else(|| {
            unused.set_offer(instances::offer_of(hosts, host)?);
            Some(&unused)
        });
        usage::capacity(instances, ledger.map(|it| (host, it)).into_iter())
    }

    /// Only of the hosts that some workload has considered.
    pub(crate) fn sum_capacity(&self, is_counted: impl Fn(HostId) -> bool) -> Option<Capacity> {
        let instances = &self.fleet.instances;
        usage::capacity(instances, instances.ledgers().filter(|&(host, _)| is_counted(host)))
    }

    /// Returns a workload that runs this version of an artifact, or may yet.
    pub(crate) fn user_of(&self, reference: &str) -> Option<&Workload> {
        self.catalog.iter().find(|workload| {
            let wanted = workload.wanted_versions().map(|it| &it.shape);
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

    pub(crate) fn deploy(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        by: &str,
        new: &NewVersion,
    ) {
        let id = self.catalog.named(&new.spec.name).map(|it| it.record.id).unwrap_or_else(|| {
            let id = cx.next_job_id();
            self.catalog.insert(Workload::new(new_record(id, by, new), Vec::new()));
            id
        });
        let Some(workload) = self.catalog.get_mut(id) else { return };
        let reruns = match new.reruns {
            Some(Reruns::Index(index)) => vec![index],
            Some(Reruns::Failed) => workload.batch.iter().flat_map(|it| it.failed()).collect(),
            None => Vec::new(),
        };
        reruns
            .into_iter()
            .for_each(|index| self.fleet.instances.condemn(cx, view.hosts, id, index));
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
            .catalog
            .get_mut(id)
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
        self.fleet.instances.condemn(cx, view.hosts, id, index);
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

    /// It must be stopped, or be a batch that has ended. A silent host stops what it has of it when it returns.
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
        self.catalog.remove(id);
        Vec::from_iter(self.fleet.instances.of(id).map(Instance::key))
            .into_iter()
            .for_each(|key| self.fleet.instances.remove(cx, key));

        self.system.remove(&id);
        self.blocked.remove(&id);
        cx.stage_all([WORKLOADS.delete(id), VERSIONS.clear(id, JobId(id.0 + 1))]);
        self.pass_on_news(cx, view);
        Ok(())
    }

    pub(crate) fn reconcile(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        let Some(workload) = self.catalog.get(id) else { return };
        let (awaited, state_before) = (self.catalog.awaited_by(workload), workload.state());
        let (version, band) = (workload.current(), workload.spec().instance.priority);
        let deployer = self
            .system
            .contains(&id)
            .then(|| view.access.users.named(&version.record.deployer).ok())
            .flatten();
        let room_in_quota =
            deployer.map_or(u32::MAX, |user| self.account(user, band).room_for(version));
        let Some(workload) = self.catalog.get_mut(id) else { return };
        cx.timers.cancel(Timer::Workload(id));
        let has_queued = if workload.batch.is_some() {
            BatchReconciler::new(cx, view, &mut self.fleet, workload).run(awaited);
            self.batches.retain(|it| it.1 != id);
            self.batches.extend(workload.record.ended_at.is_none().then_some((band, id)));
            workload.standing.pending > 0
        } else {
            Reconciler::new(cx, view, &mut self.fleet, workload, room_in_quota).run(awaited);
            false
        };
        if workload.standing.pending > 0 || workload.standing.waits_for.is_some() {
            self.blocked.insert(id)
        } else {
            self.blocked.remove(&id)
        };
        // Others may wait for it to be healthy, or to end.
        if has_queued || workload.state() != state_before {
            self.retry_soon(cx, view);
        }
        self.pass_on_news(cx, view);
    }

    /// The highest band gets the room first. Within a band, the oldest service does, and then the batches by their shares.
    pub(crate) fn retry_blocked(&mut self, cx: &mut Context, view: WorkloadView) {
        self.is_retry_due = false;
        let mut by_band = BTreeMap::<_, Vec<_>>::new();
        for workload in self.blocked.iter().filter_map(|&id| self.catalog.get(id)) {
            by_band.entry(workload.spec().instance.priority).or_default().push(workload.record.id);
        }
        for (band, blocked) in by_band {
            for id in blocked {
                if self.system.contains(&id) {
                    self.reconcile_all_of(cx, view, id)
                } else if self
                    .catalog
                    .get(id)
                    .is_some_and(|it| it.batch.is_none() || it.record.awaits_others)
                {
                    self.reconcile(cx, view, id)
                }
            }
            let batches = self.batches_in(band);
            let has_more = Queue { cx, view, fleet: &mut self.fleet, catalog: &mut self.catalog }
                .serve(&batches);
            let is_served = |id: &&WorkloadId| {
                self.catalog
                    .get(**id)
                    .is_some_and(|it| it.standing.pending == 0 && !it.record.awaits_others)
            };
            batches.iter().filter(is_served).for_each(|id| _ = self.blocked.remove(id));
            if has_more {
                self.retry_soon(cx, view);
            } else if band.is_preemptible() || !batches.is_empty() {
                cx.wake_within(
                    Timer::RetryPlacements,
                    SLOW_RETRY_MS + SLOW_RETRY_FACTOR * self.scans_ms(view),
                );
            }
        }
        self.pass_on_news(cx, view);
    }

    /// Tasks that start from now on get the new value, also in instances that run already.
    pub(crate) fn handle_secret_changed(&mut self, cx: &mut Context, owner: &str, name: &String) {
        let mut revisions = BTreeSet::new();
        for workload in self.catalog.using_secret(owner, name) {
            revisions.extend(workload.wanted_versions().map(|it| it.record.revision));
            let active = self.fleet.instances.of(workload.record.id).filter(|it| it.is_active());
            let (own, hosts): (BTreeSet<_>, BTreeSet<_>) =
                active.map(|it| (it.record.revision, it.record.host)).unzip();
            revisions.extend(own);
            self.fleet.instances.news.hosts.extend(hosts);
        }
        revisions.into_iter().for_each(|revision| self.assignments.resend(revision));
        cx.wake_within(Timer::Assignments, 0);
    }

    pub(crate) fn handle_drain_ended(&mut self, cx: &mut Context, view: WorkloadView) {
        self.handle_hosts_changed(cx, view, &Changed::All);
    }

    pub(crate) fn flush(&mut self, cx: &mut Context, view: WorkloadView) {
        self.assignments.flush(cx, view, &mut self.fleet.instances, |id| {
            self.catalog.get(id).map_or(0, Workload::count)
        });
    }

    pub(crate) fn handle_online(&mut self, cx: &mut Context, view: WorkloadView, host: HostId) {
        self.fleet.silence.handle_online(host);
        if self.fleet.instances.on(host).next().is_some() {
            self.fleet.instances.news.hosts.insert(host);
        }
        for &id in self.blocked.union(&self.system) {
            self.catalog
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
                for workload in self.catalog.iter_mut().filter(|it| it.batch.is_none()) {
                    self.fleet.unsettle_all(view, workload);
                    workload.wake_soon(cx);
                }
                self.retry_soon(cx, view);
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
        let mut recorder = ReportRecorder {
            catalog: &mut self.catalog,
            instances: &mut self.fleet.instances,
            hosts: view.hosts,
        };
        let outcome = recorder.record(cx, host, report);
        if outcome.has_unknown_instances && !self.assignments.has_assigned(host) {
            self.fleet.instances.news.hosts.insert(host);
        }
        outcome.changed.into_iter().for_each(|key| self.unsettle(cx, key.workload, key.index));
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

    /// Raises and resolves alerts, and removes the batches that have been kept for long enough.
    pub(crate) fn evaluate(&mut self, cx: &mut Context, view: WorkloadView, alerts: &mut Alerts) {
        alerts::evaluate(cx, &mut self.catalog, alerts);
        for id in retention::expired_batches(&self.catalog, cx.now.wall) {
            // One that may still hold a lease is removed at a later evaluation.
            _ = self.remove(cx, view, id);
        }
    }

    fn account<'a>(&'a self, user: &'a UserRecord, band: Priority) -> Account<'a> {
        Account { user, band, catalog: &self.catalog, instances: &self.fleet.instances }
    }

    /// Oldest first.
    fn batches_in(&self, band: Priority) -> Vec<WorkloadId> {
        self.batches.range((band, JobId(0))..=(band, JobId(u64::MAX))).map(|it| it.1).collect()
    }

    fn change(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        id: WorkloadId,
        change: impl FnOnce(&mut Workload, &mut Context),
    ) {
        if let Some(workload) = self.catalog.get_mut(id) {
            change(workload, cx);
        }
        self.reconcile_all_of(cx, view, id);
    }

    fn reconcile_all_of(&mut self, cx: &mut Context, view: WorkloadView, id: WorkloadId) {
        self.catalog
            .get_mut(id)
            .into_iter()
            .for_each(|workload| self.fleet.unsettle_all(view, workload));
        self.reconcile(cx, view, id);
    }

    fn unsettle(&mut self, cx: &mut Context, id: WorkloadId, index: u32) {
        if let Some(workload) = self.catalog.get_mut(id) {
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

    fn retry_soon(&mut self, cx: &mut Context, view: WorkloadView) {
        if !self.blocked.is_empty() && !std::mem::replace(&mut self.is_retry_due, true) {
            let rests =
                self.blocked.iter().filter_map(|&id| self.catalog.get(id)).map(|it| it.rest_ms(cx));
            cx.wake_within(
                Timer::RetryPlacements,
                RETRY_MS + rests.max().unwrap_or(0) + self.scans_ms(view),
            );
        }
    }

    fn scans_ms(&self, view: WorkloadView) -> u64 {
        (self.blocked.len() * view.hosts.registry.len() / 1000) as u64
    }

    /// Has changed assignments sent, and freed room offered to the workloads that could use it.
    fn pass_on_news(&mut self, cx: &mut Context, view: WorkloadView) {
        let news = &self.fleet.instances.news;
        if !news.hosts.is_empty() || !news.names.is_empty() {
            cx.wake_within(Timer::Assignments, 0);
        }
        let freed = std::mem::take(&mut self.fleet.instances.freed);
        if !freed.is_empty() {
            self.retry_soon(cx, view);
        }
        for key in std::mem::take(&mut self.fleet.instances.affected) {
            self.unsettle(cx, key.workload, key.index);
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
