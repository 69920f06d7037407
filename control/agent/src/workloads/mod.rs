//! Keeps this host's instances equal to its assignment, with or without a master.
//!
//! What is stored names an instance's goal, ports and units before the instance acts on them. So a later agent finds
//! every task that may be running, and starts none that was told to stop.

mod backoff;
mod instance;
mod memory_guard;
mod meter;
mod protocol;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_types::MonoTime;
use covey_wire::{
    Assigned, Assignment, FromWorkloads, Generation, Goal, PreemptionRole, Report, Revision,
    ToWorkloads,
};
use covey_workload::{InstanceId, InstanceState, InstanceStatus, Load, RevisionId, Usage};

use self::instance::{Instance, Surroundings, emit};
use self::meter::Meter;
pub use self::protocol::*;
use crate::context::Context;
use crate::timers::Timer;

/// Changes that come within this time share a report.
const GATHER_MS: u64 = 2;
/// A preemptible instance that has started is measured within this time, since it may be the first that the host has to guard.
const FIRST_MEASUREMENT_MS: u64 = 100;
/// A host asks for a lease this many times in the shortest lease that it has.
const RENEWALS_PER_LEASE: u64 = 6;
/// An answer to any older request for a lease is ignored.
const MAX_LEASE_REQUESTS: usize = 8;

#[derive(Default)]
pub(crate) struct Workloads {
    instances: BTreeMap<InstanceId, Instance>,
    generation: Generation,
    ip: String,
    own_user: String,
    /// The revisions of the last assignment, and any that have come for the next.
    revisions: BTreeMap<RevisionId, Arc<Revision>>,
    writes: Writes,
    /// The instances whose status may differ from what the master was last told.
    unreported: BTreeSet<InstanceId>,
    /// The master is owed a report, even if nothing differs.
    is_report_due: bool,
    reports: u64,
    /// When each of the latest requests for a lease was sent, by its number.
    lease_requests: BTreeMap<u64, MonoTime>,
    leased_at: Option<MonoTime>,
    measuring: Measuring,
}

#[derive(Default, PartialEq, Eq)]
enum Measuring {
    /// No task is running.
    #[default]
    Off,
    DueAt(MonoTime),
    UnderWay,
}

/// Counts the writes of the stored state. One is in flight at a time.
#[derive(Default)]
struct Writes {
    wanted: u64,
    begun: u64,
    ended: u64,
}

impl Writes {
    /// Returns the number of the write that will have the state as it is now.
    fn want(&mut self) -> u64 {
        self.wanted = self.begun + 1;
        self.wanted
    }
}

impl Workloads {
    pub(crate) fn handle_welcome(&mut self, cx: &mut Context) {
        self.instances.values_mut().flat_map(|it| &mut it.meter).for_each(Meter::forget_report);
        if !self.instances.is_empty() {
            self.report_all(cx);
        }
        if cx.config.watches_names {
            cx.send(FromWorkloads::WatchNames.into());
        }
    }

    pub(crate) fn handle_message(&mut self, cx: &mut Context, message: ToWorkloads) {
        match message {
            ToWorkloads::Revision(revision) => {
                _ = self.revisions.insert(revision.id, revision.into())
            }
            ToWorkloads::Assign(assignment) => self.handle_assignment(cx, assignment),
            ToWorkloads::Lease { request, generation } if generation <= self.generation => {
                self.leased_at = self.leased_at.max(self.lease_requests.get(&request).copied());
                let host = Surroundings {
                    ip: &self.ip,
                    own_user: &self.own_user,
                    leased_at: self.leased_at,
                };
                let exclusive = Vec::from_iter(
                    self.instances.iter().filter(|(_, it)| it.revision.spec.lease_ms.is_some()),
                );
                exclusive.iter().for_each(|(_, instance)| instance.renew(cx, &host));
                Vec::from_iter(exclusive.into_iter().map(|(&id, _)| id))
                    .into_iter()
                    .for_each(|id| self.advance(cx, id));
            }
            ToWorkloads::ReadLog { id, request } => {
                emit(cx, WorkloadEffect::ReadLog { id, request })
            }
            ToWorkloads::Names(changes) => emit(cx, WorkloadEffect::Names(changes)),
            ToWorkloads::Lease { .. } | ToWorkloads::Unknown => {}
        }
        self.store_if_due(cx);
    }

    pub(crate) fn handle_event(&mut self, cx: &mut Context, event: WorkloadEvent) {
        match event {
            WorkloadEvent::Restored { stored, own_user } => {
                let StoredWorkloads { generation, ip, revisions, instances } = *stored;
                (self.generation, self.ip, self.own_user) = (generation, ip, own_user);
                self.revisions = revisions.into_iter().map(|it| (it.id, it.into())).collect();
                for stored in instances {
                    if let Some(revision) = self.revisions.get(&stored.assigned.revision) {
                        self.instances.insert(
                            stored.assigned.id,
                            Instance::restore(cx, stored, revision.clone()),
                        );
                    }
                }
                self.advance_where(cx, |_| true);
            }
            WorkloadEvent::Stored => {
                self.writes.ended = self.writes.begun;
                let ended = self.writes.ended;
                self.advance_where(cx, |it| it.awaited_write == ended);
            }
            WorkloadEvent::Prepared { instance: id, result } => {
                if let Some(instance) = self.instances.get_mut(&id) {
                    instance.handle_prepared(cx, result);
                    self.writes.want();
                    self.advance(cx, id);
                }
            }
            WorkloadEvent::Task { task, event } => {
                if let Some(instance) = self.instances.get_mut(&task.instance) {
                    if matches!(event, TaskEvent::Ended(_) | TaskEvent::Finished) {
                        self.writes.want();
                    }
                    instance.handle_task(cx, task.number, event);
                    self.advance(cx, task.instance);
                }
            }
            WorkloadEvent::Measured(measurement) => self.handle_measured(cx, &measurement),
            WorkloadEvent::Log { id, chunk } => cx.send(FromWorkloads::Log { id, chunk }.into()),
        }
        self.store_if_due(cx);
    }

    pub(crate) fn handle_instance_due(&mut self, cx: &mut Context, id: InstanceId) {
        self.advance(cx, id);
        self.store_if_due(cx);
    }

    pub(crate) fn report(&mut self, cx: &mut Context) {
        let mut changed = Vec::new();
        for id in std::mem::take(&mut self.unreported) {
            let Some(instance) =
                self.instances.get_mut(&id).filter(|it| !it.is_dropped && !it.awaits_supervisor())
            else {
                continue;
            };
            let mut status = instance.status();
            // The master may give its room to another once it has stopped, so no later agent may start it again.
            if status.has_ended && instance.awaited_write > self.writes.ended {
                (status.state, status.has_ended) = (InstanceState::Stopping, false);
            }
            if instance.reported.replace(status.clone()).as_ref() != Some(&status) {
                changed.push((id, status));
            }
        }
        if std::mem::take(&mut self.is_report_due) && changed.is_empty() {
            self.send_report(cx, Vec::new(), Vec::new());
        }
        changed
            .chunks(Report::INSTANCES_PER_PAGE)
            .for_each(|page| self.send_report(cx, page.into(), Vec::new()));
    }

    pub(crate) fn measure(&mut self, cx: &mut Context) {
        self.measuring = Measuring::UnderWay;
        emit(cx, WorkloadEffect::Measure);
    }

    fn measure_within(&mut self, cx: &mut Context, ms: u64) {
        let time = cx.now.steady.plus_ms(ms);
        if matches!(self.measuring, Measuring::Off)
            || matches!(self.measuring, Measuring::DueAt(due) if time < due)
        {
            self.measuring = Measuring::DueAt(time);
            cx.timers.set(Timer::Measure, time);
        }
    }

    fn handle_measured(&mut self, cx: &mut Context, measurement: &Measurement) {
        let (now, mut usage) = (cx.now.steady, Vec::new());
        for (&id, instance) in &mut self.instances {
            if !instance.task_ids().any(|task| measurement.tasks.contains_key(&task))
                && instance.meter.is_none()
            {
                continue;
            }
            let samples = Vec::from_iter(
                instance
                    .task_ids()
                    .map(|task| measurement.tasks.get(&task).copied().unwrap_or_default()),
            );
            let spec = &instance.revision.spec;
            let meter = instance.meter.get_or_insert_with(|| {
                Meter::new(
                    cx.config.reclaiming,
                    Load::of(&spec.resources()),
                    !spec.priority.is_preemptible(),
                    now,
                    &samples,
                )
            });
            meter.note(now, &samples);
            usage.extend(meter.take_report(now).map(|it| (id, it)));
        }
        let (evicted, pause_ms) = memory_guard::guard(cx, &mut self.instances, measurement);
        for id in evicted {
            self.advance(cx, id);
        }
        usage
            .chunks(Report::INSTANCES_PER_PAGE)
            .for_each(|page| self.send_report(cx, Vec::new(), page.into()));
        self.measuring = Measuring::Off;
        if self.instances.values().any(Instance::has_live_tasks) {
            self.measure_within(cx, pause_ms);
        }
    }

    pub(crate) fn ask_for_lease(&mut self, cx: &mut Context) {
        let running = self.instances.values().filter(|it| it.goal() == Goal::Run);
        let Some(shortest_ms) = running.filter_map(|it| it.revision.spec.lease_ms).min() else {
            return;
        };
        // The numbers differ from one agent to the next, so that no answer to an earlier one can be replayed.
        let request = self
            .lease_requests
            .last_key_value()
            .map_or(cx.config.incarnation >> 1, |(last, _)| last + 1);
        self.lease_requests.insert(request, cx.now.steady);
        if self.lease_requests.len() > MAX_LEASE_REQUESTS {
            self.lease_requests.pop_first();
        }
        cx.send(FromWorkloads::WantLease { request }.into());
        cx.timers.set(Timer::Lease, cx.now.steady.plus_ms(shortest_ms / RENEWALS_PER_LEASE));
    }

    /// An assignment whose revisions have not all come is not confirmed, and so comes again.
    fn handle_assignment(
        &mut self,
        cx: &mut Context,
        Assignment { generation, ip, instances }: Assignment,
    ) {
        if generation <= self.generation
            || instances.iter().any(|it| !self.revisions.contains_key(&it.revision))
        {
            return;
        }
        (self.generation, self.ip) = (generation, ip);
        let write = self.writes.want();
        let mut dropped = BTreeSet::from_iter(self.instances.keys().copied());
        for assigned in &instances {
            dropped.remove(&assigned.id);
            let instance = self.instances.entry(assigned.id).or_insert_with(|| {
                Instance::new(*assigned, self.revisions[&assigned.revision].clone())
            });
            // A restored master may ask for an instance that has stopped here. It then starts again, in its folder.
            if instance.has_stopped()
                && instance.stored.end.is_none()
                && assigned.goal != Goal::Stop
            {
                let stored =
                    StoredInstance { assigned: *assigned, units: None, ..instance.stored.clone() };
                *instance = Instance::restore(cx, stored, instance.revision.clone());
            }
            if assigned.goal > instance.goal() {
                (instance.stored.assigned.goal, instance.awaited_write) = (assigned.goal, write);
            }
            instance.stored.assigned = Assigned { goal: instance.goal(), ..*assigned };
            // A revision is sent again when a secret of its has a new value.
            instance.revision = self.revisions[&assigned.revision].clone();
            instance.is_dropped = false;
        }
        for instance in
            self.instances.values_mut().filter(|it| dropped.contains(&it.stored.assigned.id))
        {
            if instance.goal() != Goal::Stop {
                (instance.stored.assigned.goal, instance.awaited_write) = (Goal::Stop, write);
            }
            instance.is_dropped = true;
        }
        let named = BTreeSet::from_iter(instances.iter().map(|it| it.revision));
        self.revisions.retain(|id, _| named.contains(id));
        self.advance_where(cx, |_| true);
        self.report_all(cx);
        self.ask_for_lease(cx);
    }

    fn advance_where(&mut self, cx: &mut Context, is_chosen: impl Fn(&Instance) -> bool) {
        for id in
            Vec::from_iter(self.instances.iter().filter(|(_, it)| is_chosen(it)).map(|(&id, _)| id))
        {
            self.advance(cx, id);
        }
    }

    /// Does whatever the instance can do now.
    fn advance(&mut self, cx: &mut Context, id: InstanceId) {
        let Some(mut instance) = self.instances.remove(&id) else { return };
        let host =
            Surroundings { ip: &self.ip, own_user: &self.own_user, leased_at: self.leased_at };
        let taken = || {
            self.instances
                .values()
                .flat_map(|it| it.stored.ports.iter().flatten().map(|(_, &port)| port))
                .collect()
        };
        let mut wake_at = instance.prepare(cx, &host, taken);
        if instance.goal() == Goal::Run
            && instance.stored.ports.is_some()
            && instance.stored.units.is_none()
            && !self.waits_for_victims(&instance)
        {
            instance.stored.units = self.free_units(cx, &instance);
            instance.awaited_write = instance
                .stored
                .units
                .as_ref()
                .map_or(instance.awaited_write, |_| self.writes.want());
        }
        // The master places an evicted instance elsewhere once it hears of the end, so no later agent may start it again.
        if instance.stored.end.is_some()
            && !instance.revision.spec.runs_once
            && !std::mem::replace(&mut instance.is_end_written, true)
        {
            instance.awaited_write = self.writes.want();
        }
        let may_act = instance.awaited_write <= self.writes.ended;
        if may_act {
            wake_at = wake_at.or(instance.drive_tasks(cx, &host));
        }
        match wake_at {
            Some(time) => cx.timers.set(Timer::Instance(id), time),
            None => cx.timers.cancel(Timer::Instance(id)),
        }
        let has_stopped = may_act && instance.has_stopped();
        let has_freed_room = has_stopped && instance.stored.units.take().is_some();
        if instance.has_live_tasks() && instance.meter.is_none() {
            let is_guarded = instance.revision.spec.priority.is_preemptible();
            self.measure_within(
                cx,
                if is_guarded { FIRST_MEASUREMENT_MS } else { memory_guard::MAX_PAUSE_MS },
            );
        }
        if has_stopped && instance.is_dropped {
            self.writes.want();
            emit(cx, WorkloadEffect::Remove(id));
        } else {
            self.instances.insert(id, instance);
            self.report_soon(cx, [id]);
        }
        if has_freed_room {
            self.advance_where(cx, |it| {
                it.goal() == Goal::Run && it.stored.ports.is_some() && it.stored.units.is_none()
            });
        }
    }

    fn waits_for_victims(&self, instance: &Instance) -> bool {
        let is_in_the_way = |other: &Instance| {
            matches!(
                other.stored.assigned.preemption,
                Some(PreemptionRole::Victim | PreemptionRole::Awaited)
            ) && other.has_live_tasks()
                && other.revision.spec.priority > instance.revision.spec.priority
        };
        let Assigned { id, preemption, .. } = instance.stored.assigned;
        preemption == Some(PreemptionRole::Waits)
            && self.instances.range(..id).any(|(_, other)| is_in_the_way(other))
    }

    /// The lowest units that no other instance has. `None` while too few are free.
    fn free_units(&self, cx: &Context, instance: &Instance) -> Option<BTreeMap<String, Vec<u32>>> {
        let choose = |(name, count): (String, u32)| {
            let taken = BTreeSet::from_iter(
                self.instances
                    .values()
                    .filter_map(|it| it.stored.units.as_ref()?.get(&name))
                    .flatten(),
            );
            let all = 0..cx.config.named_resources.get(&name).copied().unwrap_or(0);
            let free =
                Vec::from_iter(all.filter(|unit| !taken.contains(unit)).take(count as usize));
            (free.len() == count as usize).then_some((name, free))
        };
        instance.revision.spec.resources().named.into_iter().map(choose).collect()
    }

    fn store_if_due(&mut self, cx: &mut Context) {
        let Writes { wanted, begun, ended } = &mut self.writes;
        if begun == ended && wanted > begun {
            *begun = *wanted;
            let revisions = BTreeMap::from_iter(
                self.instances.values().map(|it| (it.revision.id, &it.revision)),
            );
            let stored = StoredWorkloads {
                generation: self.generation,
                ip: self.ip.clone(),
                revisions: revisions.into_values().map(|it| Revision::clone(it)).collect(),
                instances: self.instances.values().map(|it| it.stored.clone()).collect(),
            };
            emit(cx, WorkloadEffect::Store(stored.into()));
        }
    }

    fn report_all(&mut self, cx: &mut Context) {
        self.instances.values_mut().for_each(|it| it.reported = None);
        self.is_report_due = true;
        self.report_soon(cx, Vec::from_iter(self.instances.keys().copied()));
    }

    fn report_soon(&mut self, cx: &mut Context, ids: impl IntoIterator<Item = InstanceId>) {
        if self.unreported.is_empty() {
            cx.timers.set(Timer::Report, cx.now.steady.plus_ms(GATHER_MS));
        }
        self.unreported.extend(ids);
    }

    fn send_report(
        &mut self,
        cx: &mut Context,
        instances: Vec<(InstanceId, InstanceStatus)>,
        usage: Vec<(InstanceId, Usage)>,
    ) {
        self.reports += 1;
        let report = Report {
            incarnation: cx.session.incarnation(),
            number: self.reports,
            generation: self.generation,
            instances,
            usage,
        };
        cx.send(FromWorkloads::Report(report).into());
    }
}
