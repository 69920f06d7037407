//! One instance on its host: prepares it, starts and restarts its tasks, and stops them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_types::MonoTime;
use covey_wire::{Assigned, Goal, PreemptionRole, Revision};
use covey_workload::{
    Cause, InstanceReason, InstanceState, InstanceStatus, Ports, TaskSpec, variable_of,
};

use super::backoff::{Backoff, FORGIVEN_AFTER_MS};
use super::meter::Meter;
use super::protocol::{InstanceEnd, StoredInstance, TaskEvent, TaskId, TaskStart, WorkloadEffect};
use crate::context::Context;
use crate::defect::Defect;
use crate::effect::Effect;

/// An instance has left its endpoints this long before it gets TERM. A change reaches their readers within a second.
const LEAVE_MS: u64 = 1500;

pub(super) struct Instance {
    pub(super) stored: StoredInstance,
    pub(super) revision: Arc<Revision>,
    /// The assignment no longer has it, so it is removed once it has stopped.
    pub(super) is_dropped: bool,
    /// The instance neither starts nor stops before this write of the stored state has ended.
    pub(super) awaited_write: u64,
    /// What the master was last told.
    pub(super) reported: Option<InstanceStatus>,
    /// Present from its first measurement until it stops.
    pub(super) meter: Option<Meter>,
    /// Its tasks have been killed, so their memory is about to come free.
    pub(super) is_killed: bool,
    /// A write of its end has been asked for.
    pub(super) is_end_written: bool,
    has_output: bool,
    is_preparing: bool,
    /// Its tasks are an earlier agent's, and this one's policy has yet to be asked.
    is_adopted: bool,
    preparation: Backoff,
    tasks: Vec<Task>,
    stop_at: Option<MonoTime>,
    last_cause: Option<Cause>,
}

#[derive(Default)]
struct Task {
    phase: Phase,
    backoff: Backoff,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// Its supervisor has yet to say how it is.
    Starting,
    NotHealthy(Option<String>),
    Healthy {
        since: MonoTime,
    },
    Stopping,
}

/// What an instance needs to know of its host.
pub(super) struct Surroundings<'a> {
    pub(super) ip: &'a str,
    pub(super) own_user: &'a str,
    /// When the request was sent that has brought the host's latest lease.
    pub(super) leased_at: Option<MonoTime>,
}

impl Instance {
    pub(super) fn new(assigned: Assigned, revision: Arc<Revision>) -> Self {
        Self {
            stored: StoredInstance {
                assigned,
                ports: None,
                units: None,
                restarts: 0,
                finished_tasks: BTreeSet::new(),
                end: None,
            },
            tasks: revision.spec.tasks.values().map(|_| Task::default()).collect(),
            revision,
            is_dropped: false,
            awaited_write: 0,
            reported: None,
            meter: None,
            is_killed: false,
            is_end_written: false,
            has_output: false,
            is_preparing: false,
            is_adopted: false,
            preparation: Backoff::default(),
            stop_at: None,
            last_cause: None,
        }
    }

    pub(super) fn restore(
        cx: &mut Context,
        stored: StoredInstance,
        revision: Arc<Revision>,
    ) -> Self {
        let mut instance = Self {
            stored: stored.clone(),
            is_adopted: true,
            has_output: revision.spec.runs_once && stored.units.is_some(),
            ..Self::new(stored.assigned, revision)
        };
        for number in (0..instance.tasks.len())
            .filter(|number| stored.units.is_some() && !stored.finished_tasks.contains(number))
        {
            instance.tasks[number].phase = Phase::Starting;
            emit(cx, WorkloadEffect::Adopt(instance.task_id(number)));
        }
        instance
    }

    pub(super) fn goal(&self) -> Goal {
        self.stored.assigned.goal
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.goal() == Goal::Stop && !self.has_live_tasks()
    }

    /// Until then, it is not known whether an adopted instance is still healthy.
    pub(super) fn awaits_supervisor(&self) -> bool {
        self.reported.is_none()
            && self.tasks.iter().any(|task| matches!(task.phase, Phase::Starting))
    }

    /// Returns the time for which it waits, if any. `taken` gives the ports of the host's other instances.
    pub(super) fn prepare(
        &mut self,
        cx: &mut Context,
        host: &Surroundings,
        taken: impl FnOnce() -> BTreeSet<u16>,
    ) -> Option<MonoTime> {
        if self.goal() == Goal::Stop
            || self.stored.ports.is_some()
            || self.is_preparing
            || !self.is_allowed(cx, host)
        {
            return None;
        }
        if cx.now.steady < self.preparation.next_try() {
            return Some(self.preparation.next_try());
        }
        self.is_preparing = true;
        emit(
            cx,
            WorkloadEffect::Prepare {
                instance: self.stored.assigned.id,
                revision: self.revision.clone(),
                taken: taken(),
            },
        );
        None
    }

    pub(super) fn handle_prepared(&mut self, cx: &Context, result: Result<Ports, String>) {
        self.is_preparing = false;
        match result {
            Ok(ports) => (self.stored.ports, self.preparation) = (Some(ports), Backoff::default()),
            Err(error) => {
                self.preparation.note_failure(cx.now.steady);
                self.note_failure(Cause::new(InstanceReason::CannotStart, error));
            }
        }
    }

    /// Starts or stops its tasks, as its goal says. Returns the time for which it waits, if any.
    pub(super) fn drive_tasks(
        &mut self,
        cx: &mut Context,
        host: &Surroundings,
    ) -> Option<MonoTime> {
        let now = cx.now.steady;
        if self.goal() == Goal::Stop {
            return self.stop(cx);
        }
        if std::mem::take(&mut self.is_adopted) && !self.is_allowed(cx, host) {
            self.stop_tasks(cx);
        }
        let lease_until =
            self.lease_until(host).filter(|_| !cx.defect.is(Defect::LeasesAreIgnored));
        // A task that started with too little of its lease left would be stopped again at once.
        let has_lease = lease_until
            .zip(self.revision.spec.lease_ms)
            .is_none_or(|(until, ms)| now.plus_ms(ms / 2) < until);
        let mut wake_at = None;
        for number in 0..self.tasks.len() {
            let task = &mut self.tasks[number];
            let due = match task.phase {
                Phase::Healthy { since } if task.backoff.has_failed() => {
                    since.plus_ms(FORGIVEN_AFTER_MS)
                }
                Phase::Idle if self.stored.finished_tasks.contains(&number) => continue,
                Phase::Idle if self.stored.units.is_some() && has_lease => task.backoff.next_try(),
                _ => continue,
            };
            if now < due {
                wake_at = Some(wake_at.map_or(due, |other: MonoTime| other.min(due)));
            } else if let Phase::Healthy { .. } = task.phase {
                task.backoff = Backoff::default();
            } else if self.goal() == Goal::Run && self.is_allowed(cx, host) {
                self.tasks[number].phase = Phase::Starting;
                let start = self.start_of(cx, host, number, lease_until);
                emit(cx, WorkloadEffect::Start { task: self.task_id(number), start });
            }
        }
        wake_at
    }

    pub(super) fn renew(&self, cx: &mut Context, host: &Surroundings) {
        let Some(until) = self.lease_until(host).filter(|_| self.goal() == Goal::Run) else {
            return;
        };
        for (number, _) in
            self.tasks.iter().enumerate().filter(|(_, task)| !matches!(task.phase, Phase::Idle))
        {
            emit(cx, WorkloadEffect::Renew { task: self.task_id(number), until });
        }
    }

    pub(super) fn handle_task(&mut self, cx: &Context, number: usize, event: TaskEvent) {
        let (is_running, runs_once) = (self.goal() == Goal::Run, self.revision.spec.runs_once);
        let Some(task) =
            self.tasks.get_mut(number).filter(|task| !matches!(task.phase, Phase::Idle))
        else {
            return;
        };
        match (event, &task.phase) {
            (TaskEvent::HasOutput, _) => self.has_output = true,
            (TaskEvent::Finished, _) => {
                task.phase = Phase::Idle;
                self.stored.finished_tasks.insert(number);
                // One that has finished just as it was to be stopped need not run again.
                if self.stored.finished_tasks.len() == self.tasks.len() {
                    (self.stored.end, self.stored.assigned.goal) =
                        (Some(InstanceEnd::Finished), Goal::Stop);
                }
            }
            (TaskEvent::Ended(cause), _)
                if runs_once
                    || cause.as_ref().is_some_and(|it| it.reason == InstanceReason::Preempted) =>
            {
                task.phase = Phase::Idle;
                self.end(cause.unwrap_or(Cause::new(
                    InstanceReason::HostLost,
                    "its host has restarted, or has lost track of it",
                )));
            }
            (TaskEvent::Ended(cause), _) => {
                task.phase = Phase::Idle;
                self.stored.restarts = self.stored.restarts.saturating_add(is_running.into());
                if let Some(cause) = cause.filter(|_| is_running) {
                    if cause.reason != InstanceReason::LeaseExpired {
                        task.backoff.note_failure(cx.now.steady);
                    }
                    self.last_cause = Some(cause);
                }
            }
            (_, Phase::Stopping) | (TaskEvent::Healthy, Phase::Healthy { .. }) => {}
            (TaskEvent::Healthy, _) => task.phase = Phase::Healthy { since: cx.now.steady },
            (TaskEvent::NotHealthy(failure), _) => task.phase = Phase::NotHealthy(failure),
        }
    }

    /// Kills its tasks, and gives it back to the master.
    pub(super) fn evict(&mut self, cx: &mut Context, cause: Cause) {
        self.end(cause);
        self.stop_at = Some(cx.now.steady);
        for number in 0..self.tasks.len() {
            if !matches!(self.tasks[number].phase, Phase::Idle) {
                self.tasks[number].phase = Phase::Stopping;
                emit(cx, WorkloadEffect::Kill(self.task_id(number)));
            }
        }
        self.is_killed = true;
    }

    pub(super) fn has_live_tasks(&self) -> bool {
        self.tasks.iter().any(|task| !matches!(task.phase, Phase::Idle))
    }

    pub(super) fn task_ids(&self) -> impl Iterator<Item = TaskId> {
        (0..self.tasks.len()).map(|number| self.task_id(number))
    }

    /// Only the first cause counts, and none once the master has stopped it.
    fn end(&mut self, cause: Cause) {
        if self.goal() != Goal::Stop {
            (self.stored.end, self.stored.assigned.goal) =
                (Some(InstanceEnd::Cut(cause)), Goal::Stop);
        }
    }

    /// An instance that runs once is not tried again here.
    fn note_failure(&mut self, cause: Cause) {
        if self.revision.spec.runs_once {
            self.end(cause);
        } else {
            self.last_cause = Some(cause);
        }
    }

    pub(super) fn status(&self) -> InstanceStatus {
        let is_healthy = self.goal() == Goal::Run
            && self.tasks.iter().all(|task| matches!(task.phase, Phase::Healthy { .. }));
        let is_denied =
            self.last_cause.as_ref().is_some_and(|it| it.reason == InstanceReason::PolicyDenied);
        let keeps_failing = is_denied
            || self.preparation.keeps_failing()
            || self.tasks.iter().any(|task| task.backoff.keeps_failing());
        let state = match self.goal() {
            Goal::Stop if self.has_stopped() => match &self.stored.end {
                Some(InstanceEnd::Finished) => InstanceState::Finished,
                Some(InstanceEnd::Cut(cause)) if is_its_own_fault(cause.reason) => {
                    InstanceState::Failed
                }
                Some(InstanceEnd::Cut(_)) | None => InstanceState::Stopped,
            },
            Goal::Stop => InstanceState::Stopping,
            _ if keeps_failing && !is_healthy => InstanceState::Failed,
            _ if self.tasks.iter().enumerate().any(|(number, task)| {
                matches!(task.phase, Phase::Idle | Phase::Starting)
                    && !self.stored.finished_tasks.contains(&number)
            }) =>
            {
                InstanceState::Starting
            }
            _ => InstanceState::Running,
        };
        let failed_check = self.tasks.iter().find_map(|task| match &task.phase {
            // After a crash, report the crash, and not the next run's first failed checks.
            Phase::NotHealthy(Some(failure)) if !task.backoff.has_failed() => {
                Some(Cause::new(InstanceReason::Unhealthy, failure))
            }
            _ => None,
        });
        let cause = match &self.stored.end {
            Some(InstanceEnd::Finished) => None,
            Some(InstanceEnd::Cut(cause)) => Some(cause.clone()),
            None => failed_check.or_else(|| self.last_cause.clone()),
        };
        InstanceStatus {
            state,
            has_ended: self.has_stopped(),
            has_output: self.has_output,
            is_prepared: self.stored.ports.is_some(),
            is_healthy,
            keeps_failing,
            restarts: self.stored.restarts,
            ports: self.stored.ports.clone().unwrap_or_default(),
            cause: cause.map(Box::new),
        }
    }

    fn stop(&mut self, cx: &mut Context) -> Option<MonoTime> {
        // A higher band waits for a victim's room.
        let was_listed = self.stored.assigned.preemption != Some(PreemptionRole::Victim)
            && self.revision.spec.ports().next().is_some()
            && self
                .tasks
                .iter()
                .all(|task| matches!(task.phase, Phase::Healthy { .. } | Phase::Starting));
        let stop_at = *self.stop_at.get_or_insert(cx.now.steady.plus_ms(if was_listed {
            LEAVE_MS
        } else {
            0
        }));
        if cx.now.steady < stop_at {
            return Some(stop_at);
        }
        self.stop_tasks(cx);
        None
    }

    fn stop_tasks(&mut self, cx: &mut Context) {
        for number in 0..self.tasks.len() {
            if !matches!(self.tasks[number].phase, Phase::Idle | Phase::Stopping) {
                self.tasks[number].phase = Phase::Stopping;
                emit(cx, WorkloadEffect::Stop(self.task_id(number)));
            }
        }
    }

    /// Asks the host's policy, and notes a denial.
    fn is_allowed(&mut self, cx: &Context, host: &Surroundings) -> bool {
        let (policy, spec) = (&cx.config.policy, &self.revision.spec);
        let checked = policy
            .check_workloads()
            .and_then(|()| policy.check_user(spec.user.as_deref().unwrap_or(host.own_user)));
        let checked = checked
            .and_then(|()| spec.programs().try_for_each(|program| policy.check_program(&program)));
        checked
            .inspect_err(|denial| {
                self.note_failure(Cause::new(InstanceReason::PolicyDenied, denial))
            })
            .is_ok()
    }

    /// `None` unless the instance is exclusive. The host's clock may run faster or slower than the master's, by far less than a fiftieth.
    fn lease_until(&self, host: &Surroundings) -> Option<MonoTime> {
        let lease_ms = self.revision.spec.lease_ms?;
        Some(host.leased_at.map_or(MonoTime::ZERO, |at| at.plus_ms(lease_ms - lease_ms / 50)))
    }

    fn start_of(
        &self,
        cx: &Context,
        host: &Surroundings,
        number: usize,
        lease_until: Option<MonoTime>,
    ) -> Box<TaskStart> {
        let Revision { workload, spec, artifacts, secrets, .. } = &*self.revision;
        let (name, task) = spec.tasks.iter().nth(number).expect("each task has its spec");
        let (Assigned { index, count, .. }, ports) =
            (self.stored.assigned, self.stored.ports.clone().unwrap_or_default());
        let own = [
            ("WORKLOAD", workload.clone()),
            ("TASK", name.clone()),
            ("INDEX", index.to_string()),
            ("COUNT", count.to_string()),
            ("HOST", cx.config.name.clone()),
            ("IP", host.ip.into()),
        ];
        let mut env = BTreeMap::from(own.map(|(key, value)| (format!("COVEY_{key}"), value)));
        env.extend(
            ports.iter().map(|(name, port)| (variable_of("COVEY_PORT_", name), port.to_string())),
        );
        for (resource, units) in self.stored.units.iter().flatten() {
            let earlier: u32 =
                spec.tasks.values().take(number).map(|it| it.resources.units(resource)).sum();
            let own =
                units.iter().skip(earlier as usize).take(task.resources.units(resource) as usize);
            let list = Vec::from_iter(own.map(ToString::to_string)).join(",");
            env.extend((resource == "gpu").then(|| ("CUDA_VISIBLE_DEVICES".into(), list.clone())));
            env.insert(variable_of("COVEY_RESOURCE_", resource), list);
        }
        env.extend(task.env.clone());
        TaskStart {
            name: name.clone(),
            spec: TaskSpec { env, ..task.clone() },
            secrets: secrets
                .iter()
                .filter(|(name, _)| task.secrets.contains(*name))
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
            root: task.root().and_then(|it| artifacts.get(it)).map(|it| it.id),
            priority: spec.priority,
            runs_once: spec.runs_once,
            user: spec.user.clone(),
            ip: host.ip.into(),
            ports,
            lease_until,
        }
        .into()
    }

    fn task_id(&self, number: usize) -> TaskId {
        TaskId { instance: self.stored.assigned.id, number }
    }
}

/// Whether an end for this reason uses up one of a batch's retries.
fn is_its_own_fault(reason: InstanceReason) -> bool {
    use InstanceReason::{CannotStart, Exited, OutOfMemory, Unhealthy};
    matches!(reason, Exited | Unhealthy | OutOfMemory | CannotStart)
}

pub(super) fn emit(cx: &mut Context, effect: WorkloadEffect) {
    cx.emit(Effect::Workloads(effect));
}
