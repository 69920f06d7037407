//! Measures how much of this host workloads may have: all of it, less what runs here that has not been promised its room.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use covey_agent_core::TaskId;
use covey_workload::{Offer, Resources};

use crate::{OfferedResources, os};

/// An offer is rounded down to these steps, so that it seldom changes.
const CPU_STEP_MILLIS: u64 = 100;
const MEMORY_STEP_BYTES: u64 = 64_000_000;
/// A shorter sample says little.
const MIN_SAMPLE: Duration = Duration::from_secs(5);
/// How much the newest sample counts in the average of the load.
const NEWEST_WEIGHT: f64 = 0.3;

/// Where to read what a running task uses, and how much of that it has been promised.
#[derive(Clone)]
pub(super) struct Usage {
    pub(super) cgroups: Vec<PathBuf>,
    pub(super) requested: Resources,
}

pub(super) struct Meter {
    given: OfferedResources,
    can_limit_memory: bool,
    last: Sample,
    /// How many CPUs are kept busy by what has not been promised them.
    outside_cpus: f64,
}

struct Sample {
    at: Instant,
    busy_seconds: f64,
    task_seconds: BTreeMap<TaskId, f64>,
}

impl Meter {
    pub(super) fn new(given: OfferedResources) -> Self {
        let load = read_to_string("/proc/loadavg")
            .ok()
            .and_then(|text| text.split(' ').next()?.parse().ok());
        Self {
            given,
            can_limit_memory: os::can_limit_memory(),
            last: Sample::take(&BTreeMap::new()),
            outside_cpus: load.unwrap_or(0.0_f64).min(cpus()),
        }
    }

    pub(super) fn offer(&mut self, tasks: &BTreeMap<TaskId, Usage>) -> Offer {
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
        }
    }

    fn free_millicpus(&mut self, tasks: &BTreeMap<TaskId, Usage>) -> u64 {
        if self.last.at.elapsed() >= MIN_SAMPLE {
            let last = std::mem::replace(&mut self.last, Sample::take(tasks));
            let seconds = (self.last.at - last.at).as_secs_f64();
            let promised = |(id, total): (&TaskId, &f64)| {
                let used = last
                    .task_seconds
                    .get(id)
                    .filter(|&before| before <= total)
                    .map_or(*total, |before| total - before);
                used.min(tasks[id].requested.cpus() * seconds)
            };
            let inside: f64 = self.last.task_seconds.iter().map(promised).sum();
            let outside = (self.last.busy_seconds - last.busy_seconds - inside).max(0.0) / seconds;
            self.outside_cpus += NEWEST_WEIGHT * (outside - self.outside_cpus);
        }
        ((cpus() - self.outside_cpus).max(0.0) * 1000.0) as u64
    }
}

impl Sample {
    fn take(tasks: &BTreeMap<TaskId, Usage>) -> Self {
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
            task_seconds: tasks
                .iter()
                .map(|(&id, usage)| (id, os::cpu_time_in(&usage.cgroups).as_secs_f64()))
                .collect(),
        }
    }
}

fn cpus() -> f64 {
    std::thread::available_parallelism().map_or(1, usize::from) as f64
}

/// What the kernel could give to new programs, and what tasks have already taken of their promises.
fn free_memory_bytes(tasks: &BTreeMap<TaskId, Usage>) -> u64 {
    let promised: u64 = tasks
        .values()
        .map(|it| os::memory_bytes_in(&it.cgroups).min(it.requested.memory_bytes))
        .sum();
    os::available_memory_bytes() + promised
}
