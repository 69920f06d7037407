//! Measures how much of this host workloads may have: all of it, less what runs here that has not been promised its room.
//! Preemptible tasks take nothing from that, however much they use, since they give way.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use covey_agent_core::{Measurement, TaskId, TaskSample};
use covey_workload::{Offer, Resources};

use super::protocol::RunningTask;
use super::tasks::RunningTasks;
use crate::{OfferedResources, os};

/// An offer is rounded down to these steps, so that it seldom changes.
const CPU_STEP_MILLIS: u64 = 100;
const MEMORY_STEP_BYTES: u64 = 64_000_000;
/// A shorter sample says little.
const MIN_SAMPLE: Duration = Duration::from_secs(5);
/// How much the newest sample counts in the average of the load.
const NEWEST_WEIGHT: f64 = 0.3;

/// The kernel needs some memory to spare, or it thrashes before it kills: this fraction of all, up to a limit.
const MEMORY_PER_SPARE: u64 = 20;
const MAX_SPARE_BYTES: u64 = 512_000_000;

pub(super) struct Meter {
    given: OfferedResources,
    can_limit_memory: bool,
    last: Sample,
    /// The parents of the cgroups of preemptible tasks, which count the time of those that have ended too.
    idle_cgroups: Vec<PathBuf>,
    /// How many CPUs are kept busy by what has not been promised them.
    outside_cpus: f64,
}

struct Sample {
    at: Instant,
    busy_seconds: f64,
    /// Absent before the first preemptible task.
    preemptible_seconds: Option<f64>,
    /// Of the other tasks.
    task_seconds: BTreeMap<TaskId, f64>,
}

impl Meter {
    pub(super) fn new(given: OfferedResources) -> Self {
        let load = read_to_string("/proc/loadavg")
            .ok()
            .and_then(|text| text.split(' ').next()?.parse().ok());
        Self {
            given,
            can_limit_memory: os::can_control("memory"),
            last: Sample::take(&BTreeMap::new(), &[]),
            idle_cgroups: Vec::new(),
            outside_cpus: load.unwrap_or(0.0_f64).min(cpus()),
        }
    }

    pub(super) fn offer(&mut self, tasks: &RunningTasks) -> Offer {
        let millicpus = self
            .given
            .millicpus
            .unwrap_or_else(|| self.free_millicpus(tasks) / CPU_STEP_MILLIS * CPU_STEP_MILLIS);
        let memory_bytes = self
            .given
            .memory_bytes
            .unwrap_or_else(|| free_memory_bytes(tasks) / MEMORY_STEP_BYTES * MEMORY_STEP_BYTES);
        Offer {
            resources: Resources { millicpus, memory_bytes, named: self.given.named.clone() },
            cannot_limit_memory: !self.can_limit_memory,
            cannot_sandbox: false,
        }
    }

    /// Returns the work of a measurement, which may block.
    pub(super) fn measure(&mut self, tasks: RunningTasks) -> impl FnOnce() -> Measurement + use<> {
        let preemptible =
            tasks.values().map(|it| &it.setting.confinement).find(|it| it.is_preemptible);
        if let Some(confinement) = preemptible.filter(|_| self.idle_cgroups.is_empty()) {
            self.idle_cgroups = confinement
                .cgroups
                .iter()
                .filter_map(|it| it.parent())
                .map(Path::to_owned)
                .collect();
            self.last.preemptible_seconds = Some(os::cpu_time_in(&self.idle_cgroups).as_secs_f64());
        }
        let given_bytes = self.given.memory_bytes;
        move || {
            let sample = |it: &RunningTask| TaskSample {
                cpu_us: os::cpu_time_in(cgroups_of(it)).as_micros() as u64,
                memory_bytes: os::memory_bytes_in(cgroups_of(it)),
            };
            let measurable = tasks.iter().filter(|(_, it)| !cgroups_of(it).is_empty());
            let tasks = BTreeMap::from_iter(measurable.map(|(&id, it)| (id, sample(it))));
            let (used_bytes, on_host) =
                (tasks.values().map(|it| it.memory_bytes).sum::<u64>(), spare_memory_bytes());
            let within_offer =
                given_bytes.map_or(i64::MAX, |bytes| bytes as i64 - used_bytes as i64);
            let offered_bytes = given_bytes.unwrap_or(used_bytes.saturating_add_signed(on_host));
            Measurement { tasks, offered_bytes, spare_bytes: on_host.min(within_offer) }
        }
    }

    fn free_millicpus(&mut self, tasks: &RunningTasks) -> u64 {
        if self.last.at.elapsed() >= MIN_SAMPLE {
            let last = std::mem::replace(&mut self.last, Sample::take(tasks, &self.idle_cgroups));
            let seconds = (self.last.at - last.at).as_secs_f64();
            let promised = |(id, total): (&TaskId, &f64)| {
                let used = last
                    .task_seconds
                    .get(id)
                    .filter(|&before| before <= total)
                    .map_or(*total, |before| total - before);
                used.min(tasks[id].requested.cpus() * seconds)
            };
            let preemptible = self
                .last
                .preemptible_seconds
                .zip(last.preemptible_seconds)
                .map_or(0.0, |(now, before)| (now - before).max(0.0));
            let inside = preemptible + self.last.task_seconds.iter().map(promised).sum::<f64>();
            let outside = (self.last.busy_seconds - last.busy_seconds - inside).max(0.0) / seconds;
            self.outside_cpus += NEWEST_WEIGHT * (outside - self.outside_cpus);
        }
        ((cpus() - self.outside_cpus).max(0.0) * 1000.0) as u64
    }
}

impl Sample {
    fn take(tasks: &RunningTasks, idle_cgroups: &[PathBuf]) -> Self {
        // The first line has the ticks spent in user code, nice user code and the kernel, idle and waiting, and in interrupts.
        let stat = read_to_string("/proc/stat").unwrap_or_default();
        let ticks = stat
            .split_whitespace()
            .skip(1)
            .take(7)
            .enumerate()
            .filter(|(column, _)| !matches!(column, 3 | 4));
        let busy_ticks: f64 = ticks.filter_map(|(_, count)| count.parse::<f64>().ok()).sum();
        Self {
            at: Instant::now(),
            busy_seconds: busy_ticks / rustix::param::clock_ticks_per_second() as f64,
            preemptible_seconds: (!idle_cgroups.is_empty())
                .then(|| os::cpu_time_in(idle_cgroups).as_secs_f64()),
            task_seconds: tasks
                .iter()
                .filter(|(_, task)| !task.setting.confinement.is_preemptible)
                .map(|(&id, task)| (id, os::cpu_time_in(cgroups_of(task)).as_secs_f64()))
                .collect(),
        }
    }
}

fn cpus() -> f64 {
    std::thread::available_parallelism().map_or(1, usize::from) as f64
}

fn cgroups_of(task: &RunningTask) -> &[PathBuf] {
    &task.setting.confinement.cgroups
}

/// What the kernel could give to new programs, beyond what it needs to spare.
fn spare_memory_bytes() -> i64 {
    let memory = os::host_memory();
    memory.available_bytes as i64
        - (memory.total_bytes / MEMORY_PER_SPARE).min(MAX_SPARE_BYTES) as i64
}

/// What is spare, what tasks have already taken of their promises, and what would give way.
fn free_memory_bytes(tasks: &RunningTasks) -> u64 {
    let ours = tasks.values().map(|it| {
        let used_bytes = os::memory_bytes_in(cgroups_of(it));
        if it.setting.confinement.is_preemptible {
            used_bytes
        } else {
            used_bytes.min(it.requested.memory_bytes)
        }
    });
    ours.sum::<u64>().saturating_add_signed(spare_memory_bytes())
}
