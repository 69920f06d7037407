//! One pass over a batch's unsettled indices: stops what should not run, queues what should, and ends the batch.
//! It places nothing, since that is the queue's to do.

use covey_types::{HostId, MonoTime};
use covey_wire::Goal;
use covey_workload::{Cause, InstanceReason, InstanceState, RevisionId};

use super::batch::{Phase, Setbacks};
use super::catalog::Awaited;
use super::instances::{Instance, Key};
use super::silence::{Judgement, LEASE_MARGIN_MS, LOOK_AGAIN_MS, describe_mass_silence};
use super::wakeup::Wakeup;
use super::workload::{Standing, Workload};
use super::{Fleet, WorkloadView};
use crate::context::{Context, RECONNECT_MS};
use crate::defect::Defect;
use crate::store::{InstanceRecord, VersionOutcome};

/// A first retry starts no sooner than this after the try before it did. Each further one waits twice as long.
const FIRST_RETRY_MS: u64 = 250;
const MAX_RETRY_MS: u64 = 60_000;

pub(super) struct BatchReconciler<'a> {
    cx: &'a mut Context,
    view: WorkloadView<'a>,
    fleet: &'a mut Fleet,
    workload: &'a mut Workload,
    revision: RevisionId,
    standing: Standing,
    wakeup: Wakeup,
    /// Whether the index that is being looked at must be looked at again.
    is_unsettled: bool,
}

impl<'a> BatchReconciler<'a> {
    pub(super) fn new(
        cx: &'a mut Context,
        view: WorkloadView<'a>,
        fleet: &'a mut Fleet,
        workload: &'a mut Workload,
    ) -> Self {
        Self {
            revision: workload.current().record.revision,
            standing: Standing::default(),
            wakeup: Wakeup::new(cx.now.steady),
            is_unsettled: false,
            cx,
            view,
            fleet,
            workload,
        }
    }

    /// `awaited` is one of the workloads of `after`, unless all are ready.
    pub(super) fn run(mut self, awaited: Option<Awaited>) {
        let mut unsettled = std::mem::take(&mut self.workload.unsettled);
        self.workload.rests_until = self.fleet.book_rest(self.cx.now.steady, unsettled.len());
        unsettled.retain(|&index| {
            self.reconcile_index(index);
            std::mem::take(&mut self.is_unsettled)
        });
        self.workload.unsettled = unsettled;
        self.conclude(awaited.as_ref());
        self.workload.standing = self.standing;
        self.wakeup.schedule(self.cx, self.workload);
    }

    fn reconcile_index(&mut self, index: u32) {
        let (id, spec) = (self.workload.record.id, self.workload.spec());
        let (is_counted, retries) = (index < spec.count, spec.retries);
        let has_finished = self.tries(index).any(|it| it.has_ended_as(InstanceState::Finished));
        let is_wanted = is_counted && !has_finished && !self.workload.record.is_stopped;
        let live = self.fleet.instances.at(id, index).filter(|it| !it.has_ended());
        let mut is_occupied = false;
        for key in Vec::from_iter(live.map(Instance::key)) {
            is_occupied |= self.observe(key, is_wanted);
        }

        let setbacks =
            self.tries(index).filter(|_| is_counted).fold(Setbacks::default(), |most, it| {
                Setbacks {
                    failures: most
                        .failures
                        .max(it.record.moves + u32::from(it.has_ended_as(InstanceState::Failed))),
                    preemptions: most.preemptions.max(
                        it.record.earlier_preemptions
                            + u32::from(it.is_stopped_for(InstanceReason::Preempted)),
                    ),
                }
            });
        let running_on = self.tries(index).find(|it| it.is_active()).map(|it| it.record.host);
        let last = self.tries(index).rfind(|it| it.has_ended());
        let refused_by = last
            .filter(|it| it.is_stopped_for(InstanceReason::PolicyDenied))
            .map(|it| it.record.host);
        let failure = last
            .filter(|it| it.has_ended_as(InstanceState::Failed))
            .map(|it| (it.record.id, it.record.host, it.cause()));
        let phase = match (running_on, failure) {
            _ if !is_counted => Phase::Idle,
            _ if has_finished => Phase::Finished,
            (Some(host), _) => Phase::Running(host),
            (None, Some((_, _, cause))) if setbacks.failures > retries => Phase::Failed(
                cause.unwrap_or(Cause::new(InstanceReason::Unknown, "its host has given no cause")),
            ),
            _ if is_occupied || !is_wanted => Phase::Idle,
            _ if setbacks.preemptions > 0 && self.cx.defect.is(Defect::ForgetsPreempted) => {
                Phase::Idle
            }
            (None, Some((last_try, host, _))) => {
                let delay_ms = (FIRST_RETRY_MS << setbacks.failures.saturating_sub(1).min(16))
                    .min(MAX_RETRY_MS);
                let began = self.cx.now.to_steady(last_try.created()).min(self.cx.now.steady);
                if self.has_come(began.plus_ms(delay_ms)) {
                    Phase::Queued { failed_on: Some(host) }
                } else {
                    Phase::Idle
                }
            }
            (None, None) => Phase::Queued { failed_on: None },
        };
        self.workload.refusals.extend(refused_by.map(|host| (self.revision, host)));
        if let Some(batch) = &mut self.workload.batch {
            batch.set_phase(index, phase);
            batch.set_setbacks(index, setbacks);
        }
    }

    /// The index's instances of the current revision, oldest first.
    fn tries(&self, index: u32) -> impl DoubleEndedIterator<Item = &Instance> {
        self.fleet
            .instances
            .at(self.workload.record.id, index)
            .filter(|it| it.record.revision == self.revision)
    }

    /// Stops an instance that is not wanted, or whose host is lost. Returns whether its index must still wait for it.
    fn observe(&mut self, key: Key, is_wanted: bool) -> bool {
        let hosts = self.view.hosts;
        let Some(instance) = self.fleet.instances.get(key) else { return false };
        let InstanceRecord { host, revision, is_condemned, .. } = instance.record;
        let (was_active, lease_ms) = (instance.is_active(), instance.shape.spec.lease_ms);
        let silent_since = self.fleet.silence.since(self.cx, hosts, host);
        let lapse_ms = lease_ms.unwrap_or(self.workload.spec().lost_after_ms) + LEASE_MARGIN_MS;
        let lapsed_since = silent_since.filter(|since| self.has_come(since.plus_ms(lapse_ms)));
        let is_obsolete = !is_wanted || is_condemned || revision != self.revision;
        let is_lost = was_active && lapsed_since.is_some_and(|since| self.is_given_up(host, since));
        if is_obsolete || is_lost {
            self.fleet.instances.update(self.cx, hosts, key, |it| {
                it.goal = Goal::Stop;
                if is_lost {
                    it.status.cause =
                        Some(Cause::new(InstanceReason::HostLost, "its host has been lost").into());
                }
            });
        } else if was_active {
            return true;
        }
        if lapsed_since.is_some() && !hosts.registry.is_enrolled(host) {
            self.fleet.instances.remove(self.cx, key);
        } else if self.workload.record.is_stopped && !(lease_ms.is_some() && lapsed_since.is_some())
        {
            self.is_unsettled = true;
            if silent_since.is_some_and(|since| self.has_come(since.plus_ms(RECONNECT_MS))) {
                self.standing.note_unconfirmed(
                    hosts.name(host),
                    &self.workload.record.name,
                    key.index,
                );
            } else {
                self.standing.stopping += 1;
            }
        }
        lapsed_since.is_none()
    }

    fn is_given_up(&mut self, host: HostId, since: MonoTime) -> bool {
        let hosts = self.view.hosts;
        if !hosts.registry.is_enrolled(host)
            || hosts.registry.drain_of(host, self.cx.now.wall).is_some()
        {
            return true;
        }
        match self.fleet.silence.judge(self.cx, hosts, &self.fleet.instances, host, since) {
            Judgement::Lost => return true,
            Judgement::MassSilence => {
                self.standing.trouble = Some(describe_mass_silence(hosts.name(host)))
            }
            Judgement::Later => {}
        }
        self.has_come(self.cx.now.steady.plus_ms(LOOK_AGAIN_MS))
    }

    /// If the time is yet to come, the index is looked at again then.
    fn has_come(&mut self, time: MonoTime) -> bool {
        let has_come = self.wakeup.has_come(time);
        self.is_unsettled |= !has_come;
        has_come
    }

    fn conclude(&mut self, awaited: Option<&Awaited>) {
        let workload = &mut *self.workload;
        let has_given_up = workload.record.awaits_others && workload.record.ended_at.is_some();
        if !has_given_up {
            self.standing.waits_for = workload.await_others(self.cx, awaited);
        }
        let Some(batch) = &workload.batch else { return };
        let (count, failed) = (workload.spec().count, batch.failed().len());
        let outcome = match awaited.filter(|_| workload.record.awaits_others) {
            _ if workload.record.is_stopped || has_given_up => {
                workload.current().record.outcome.clone()
            }
            Some(Awaited::EndedBatch(name)) => {
                VersionOutcome::Failed(format!("it comes after {name}, which has not finished"))
            }
            Some(_) => VersionOutcome::Updating,
            None if batch.concluded() < count => VersionOutcome::Updating,
            None if failed == 0 => VersionOutcome::Healthy,
            None => VersionOutcome::Failed(format!("{failed} of {count} indices have failed")),
        };
        if outcome != VersionOutcome::Updating {
            self.standing.waits_for = None;
        } else if self.standing.waits_for.is_none() {
            self.standing.pending = batch.waiting();
        }
        workload.conclude_batch(self.cx, outcome);
    }
}
