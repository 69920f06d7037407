//! The processes of workloads as they truly are, whatever any core believes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_agent_core::{
    StoredWorkloads, TaskEvent, TaskId, TaskStart, WorkloadEffect, WorkloadEvent,
};
use covey_master_core::store::MemoryStore;
use covey_swarm::Time;
use covey_types::HostId;
use covey_workload::{Cause, InstanceReason};

use super::batches::Batches;
use super::plan::{CRASHES, RELEASE, Service, ServicePlan, settled_releases};
use crate::fleet::host::HostEvent;
use crate::fleet::schedule::{Clock, Event, Schedule};
use crate::fleet::{Invariant, Violation};

const PREPARES_IN: Duration = Duration::from_millis(300);
const STARTS_IN: Duration = Duration::from_millis(200);
const STOPS_IN: Duration = Duration::from_millis(400);
/// Well within any update's `healthy_for`.
const CRASHES_AFTER: Duration = Duration::from_millis(300);
const SYNC: Duration = Duration::from_millis(10);
/// One in this many runs of batches' tasks is killed, as if its host had run short of memory.
const RUNS_PER_EVICTION: u64 = 23;

/// What comes to pass on a host. Each names the run of a task, or the agent's run, that it is for.
#[derive(Debug)]
pub(in crate::fleet) enum TaskHappening {
    BecomesHealthy(TaskId, u64),
    Ends(TaskId, u64, Option<Cause>),
    /// A batch's task has done its work.
    Exits(TaskId, u64),
    /// The task's lease ends now, unless it has been renewed.
    LeaseIsDue(TaskId, u64),
    Stored(u32, Box<StoredWorkloads>),
    Prepared(u32, Box<WorkloadEvent>),
}

#[derive(Default)]
pub(in crate::fleet) struct Tasks {
    hosts: BTreeMap<HostId, Machine>,
    /// How many live processes each index of each workload has, and how many of those are healthy and sound.
    indices: BTreeMap<String, BTreeMap<u32, (u32, u32)>>,
    /// The services that have been whole, and so must stay nearly so. A fault that kills tasks ends that promise.
    guarded: BTreeSet<String>,
    has_killed: bool,
    batches: Batches,
    pub(in crate::fleet) starts: u64,
    pub(in crate::fleet) violation: Option<Violation>,
}

#[derive(Default)]
struct Machine {
    stored: StoredWorkloads,
    processes: BTreeMap<TaskId, Process>,
    /// The ends that no agent has taken yet.
    ended: BTreeMap<TaskId, TaskEvent>,
}

struct Process {
    run: u64,
    workload: String,
    index: u32,
    release: u32,
    millicpus: u64,
    is_sound: bool,
    is_healthy: bool,
    is_stopping: bool,
    lease_until: Option<Time>,
}

/// The host on which something is done.
pub(in crate::fleet) struct Place<'a> {
    pub(in crate::fleet) plan: &'a ServicePlan,
    pub(in crate::fleet) schedule: &'a mut Schedule,
    pub(in crate::fleet) host: HostId,
    pub(in crate::fleet) clock: Clock,
    pub(in crate::fleet) agent_run: u32,
}

impl Place<'_> {
    fn after(&mut self, mean: Duration, happening: TaskHappening) {
        let delay = self.schedule.around(mean);
        self.schedule.after(delay, Event::Host(self.host, HostEvent::Task(happening)));
    }
}

impl Tasks {
    pub(in crate::fleet) fn restore(&self, host: HostId) -> WorkloadEvent {
        WorkloadEvent::Restored {
            stored: self.hosts.get(&host).map(|it| it.stored.clone()).unwrap_or_default().into(),
            own_user: String::new(),
        }
    }

    /// Returns the answer, for an effect that has one at once.
    pub(in crate::fleet) fn carry_out(
        &mut self,
        place: &mut Place,
        effect: WorkloadEffect,
    ) -> Option<WorkloadEvent> {
        let machine = self.hosts.entry(place.host).or_default();
        match effect {
            WorkloadEffect::Store(stored) => {
                place.after(SYNC, TaskHappening::Stored(place.agent_run, stored))
            }
            WorkloadEffect::Prepare { instance, revision, .. } => {
                let result =
                    Ok(revision.spec.ports().map(|(name, _)| (name.clone(), 20_000)).collect());
                place.after(
                    PREPARES_IN,
                    TaskHappening::Prepared(
                        place.agent_run,
                        WorkloadEvent::Prepared { instance, result }.into(),
                    ),
                );
            }
            WorkloadEffect::Start { task, start } => self.start(place, task, &start),
            WorkloadEffect::Adopt(task) => {
                let event = match machine.processes.get(&task) {
                    Some(Process { is_healthy: true, .. }) => TaskEvent::Healthy,
                    Some(_) => TaskEvent::NotHealthy(None),
                    None => machine.ended.remove(&task).unwrap_or(TaskEvent::Ended(None)),
                };
                return Some(WorkloadEvent::Task { task, event });
            }
            WorkloadEffect::Stop(task) | WorkloadEffect::Kill(task) => {
                let process = machine.processes.get_mut(&task)?;
                process.is_stopping = true;
                place.after(STOPS_IN, TaskHappening::Ends(task, process.run, None));
                self.set_health(place, task, false);
            }
            WorkloadEffect::Renew { task, until } => {
                let process = machine.processes.get_mut(&task)?;
                process.lease_until = process.lease_until.map(|it| it.max(place.clock.when(until)));
            }
            WorkloadEffect::Remove(_)
            | WorkloadEffect::Measure
            | WorkloadEffect::ReadLog { .. }
            | WorkloadEffect::Names(_) => {}
        }
        None
    }

    /// Returns what the host's agent hears of it, if that is running.
    pub(in crate::fleet) fn handle(
        &mut self,
        place: &mut Place,
        happening: TaskHappening,
    ) -> Option<WorkloadEvent> {
        let machine = self.hosts.entry(place.host).or_default();
        let process = |task, run| machine.processes.get(&task).filter(|it| it.run == run);
        match happening {
            // A write that its agent has not lived to finish is lost.
            TaskHappening::Stored(run, stored) => (run == place.agent_run).then(|| {
                machine.stored = *stored;
                WorkloadEvent::Stored
            }),
            TaskHappening::Prepared(run, event) => (run == place.agent_run).then_some(*event),
            TaskHappening::BecomesHealthy(task, run) => {
                if !process(task, run).filter(|it| !it.is_stopping)?.is_sound {
                    place.after(
                        CRASHES_AFTER,
                        TaskHappening::Ends(
                            task,
                            run,
                            Some(Cause::new(InstanceReason::Exited, "it has crashed")),
                        ),
                    );
                }
                self.set_health(place, task, true);
                Some(WorkloadEvent::Task { task, event: TaskEvent::Healthy })
            }
            TaskHappening::LeaseIsDue(task, run) => match process(task, run)?.lease_until? {
                until if until > place.schedule.now => {
                    place.schedule.at(
                        until,
                        Event::Host(
                            place.host,
                            HostEvent::Task(TaskHappening::LeaseIsDue(task, run)),
                        ),
                    );
                    None
                }
                _ => self.end(
                    place,
                    task,
                    TaskEvent::Ended(Some(Cause::new(
                        InstanceReason::LeaseExpired,
                        "its lease has run out",
                    ))),
                ),
            },
            TaskHappening::Ends(task, run, cause) => process(task, run)
                .is_some()
                .then(|| self.end(place, task, TaskEvent::Ended(cause)))?,
            TaskHappening::Exits(task, run) => {
                let Process { workload, index, .. } =
                    process(task, run).filter(|it| !it.is_stopping)?;
                let fails = place.plan.batch_named(workload)?.failing_index == Some(*index);
                let cut = |reason| TaskEvent::Ended(Some(Cause::new(reason, "it was cut short")));
                if run.is_multiple_of(RUNS_PER_EVICTION) {
                    return self.end(place, task, cut(InstanceReason::Preempted));
                }
                self.batches.note_done(workload, *index);
                self.end(
                    place,
                    task,
                    if fails { cut(InstanceReason::Exited) } else { TaskEvent::Finished },
                )
            }
        }
    }

    pub(in crate::fleet) fn kill_all(&mut self, place: &mut Place) -> Vec<WorkloadEvent> {
        self.has_killed = true;
        let tasks = Vec::from_iter(
            self.hosts.get(&place.host).into_iter().flat_map(|it| it.processes.keys().copied()),
        );
        tasks.into_iter().filter_map(|task| self.end(place, task, TaskEvent::Ended(None))).collect()
    }

    /// Says what has yet to happen, if anything.
    pub(in crate::fleet) fn unfinished(
        &self,
        plan: &ServicePlan,
        committed: &MemoryStore,
        hosts: u32,
    ) -> Option<String> {
        let settled = settled_releases(committed);
        let wanted = BTreeMap::from_iter(plan.last_versions().map(|it| (&it.name, it)));
        let stray = self
            .hosts
            .iter()
            .flat_map(|(host, it)| it.processes.values().map(move |it| (host, it)))
            .find(|(_, it)| {
                wanted.get(&it.workload).is_none_or(|wanted| wanted.release != it.release)
            });
        let stray = stray.map(|(host, it)| {
            format!("m{host} runs {}/{} at release {}", it.workload, it.index, it.release)
        });
        let is_short = |service: &&Service| {
            let indices = self
                .indices
                .get(&service.name)
                .into_iter()
                .flat_map(BTreeMap::values)
                .filter(|it| it.0 > 0);
            settled.get(&service.name) != Some(&(service.release, true))
                || !indices
                    .eq(std::iter::repeat_n(&(1, 1), service.count.unwrap_or(hosts) as usize))
        };
        stray.or_else(|| self.batches.unfinished(plan, committed)).or_else(|| {
            wanted
                .into_values()
                .find(is_short)
                .map(|it| format!("{} is not whole at release {}", it.name, it.release))
        })
    }

    /// From when a service has first become healthy, its updates are held to their waves.
    pub(in crate::fleet) fn note_commits(&mut self, plan: &ServicePlan, committed: &MemoryStore) {
        if !plan.batches.is_empty() {
            self.violation =
                self.violation.take().or_else(|| self.batches.check_commit(plan, committed));
        }
        self.guarded.extend(
            settled_releases(committed)
                .into_iter()
                .filter(|(_, (_, is_healthy))| *is_healthy)
                .map(|(name, _)| name),
        );
    }

    fn start(&mut self, place: &mut Place, task: TaskId, start: &TaskStart) {
        self.starts += 1;
        let env = &start.spec.env;
        let process = Process {
            run: self.starts,
            workload: env["COVEY_WORKLOAD"].clone(),
            index: env["COVEY_INDEX"].parse().expect("an index is a number"),
            release: env[RELEASE].parse().expect("a release is a number"),
            millicpus: start.spec.resources.millicpus,
            is_sound: !env.contains_key(CRASHES),
            is_healthy: false,
            is_stopping: false,
            lease_until: start.lease_until.map(|until| place.clock.when(until)),
        };
        place.after(STARTS_IN, TaskHappening::BecomesHealthy(task, process.run));
        place.after(Duration::ZERO, TaskHappening::LeaseIsDue(task, process.run));
        let (host, name) = (place.host, format!("{}/{}", process.workload, process.index));
        let live = &mut self
            .indices
            .entry(process.workload.clone())
            .or_default()
            .entry(process.index)
            .or_default()
            .0;
        *live += 1;
        let batch = place.plan.batch_named(&process.workload);
        let is_second_copy = *live > 1
            && batch.map_or_else(
                || service_named(place.plan, &process.workload).is_exclusive,
                |it| it.is_exclusive,
            );
        if let Some(batch) = batch {
            place.after(batch.runs_for, TaskHappening::Exits(task, process.run));
            self.violation =
                self.violation.take().or(self.batches.note_start(place.plan, &batch.name));
        }
        let machine = self.hosts.entry(host).or_default();
        machine.ended.remove(&task);
        if machine.processes.insert(task, process).is_some() || is_second_copy {
            self.violation = Some(Violation {
                invariant: Invariant::OneLiveCopy,
                evidence: format!("m{host} has started {name}, which was running"),
            });
        }
        let millicpus: u64 = machine.processes.values().map(|it| it.millicpus).sum();
        if millicpus > place.plan.host_millicpus {
            self.violation = Some(Violation {
                invariant: Invariant::NoOvercommit,
                evidence: format!("with {name}, m{host} runs {millicpus} millicpus"),
            });
        }
    }

    fn end(&mut self, place: &mut Place, task: TaskId, end: TaskEvent) -> Option<WorkloadEvent> {
        self.set_health(place, task, false);
        let machine = self.hosts.get_mut(&place.host)?;
        let process = machine.processes.remove(&task)?;
        machine.ended.insert(task, end.clone());
        self.indices.get_mut(&process.workload)?.get_mut(&process.index)?.0 -= 1;
        Some(WorkloadEvent::Task { task, event: end })
    }

    fn set_health(&mut self, place: &Place, task: TaskId, is_healthy: bool) -> Option<()> {
        let process = self.hosts.get_mut(&place.host)?.processes.get_mut(&task)?;
        if std::mem::replace(&mut process.is_healthy, is_healthy) == is_healthy || !process.is_sound
        {
            return None;
        }
        let indices = self.indices.get_mut(&process.workload)?;
        let healthy = &mut indices.get_mut(&process.index)?.1;
        *healthy = if is_healthy { *healthy + 1 } else { *healthy - 1 };
        if is_healthy || self.has_killed || !self.guarded.contains(&process.workload) {
            return None;
        }
        // An exclusive instance also ends with its lease, and a system workload passes over the hosts that are offline.
        let Service { name, count: Some(count), batch, is_exclusive: false, .. } =
            service_named(place.plan, &process.workload)
        else {
            return None;
        };
        let serving = indices.values().filter(|it| it.1 > 0).count() as u32;
        if serving + batch < *count {
            self.violation = Some(Violation {
                invariant: Invariant::EnoughAreHealthy,
                evidence: format!("{name} has {serving} of {count}, with waves of {batch}"),
            });
        }
        None
    }
}

fn service_named<'a>(plan: &'a ServicePlan, name: &str) -> &'a Service {
    plan.deploys
        .iter()
        .map(|(_, service)| service)
        .find(|it| it.name == name)
        .expect("only the plan's workloads run")
}
