//! A workload, as its file says that it should be.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use covey_hosts::Selection;
use covey_spec::{Amount, Pause, Program};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Resources;

/// An update visits each instance in every turn of its planning.
pub const MAX_COUNT: u32 = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadSpec {
    pub name: String,
    pub kind: Kind,
    /// It means nothing for a system workload.
    pub count: u32,
    pub constraints: Constraints,
    pub priority: Priority,
    /// An update begins only once these workloads are healthy.
    pub after: Vec<String>,
    pub lost_after_ms: u64,
    pub instance: InstanceSpec,
    pub update: UpdatePolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "WorkloadKind")]
pub enum Kind {
    Service,
    /// One instance on each host that fits.
    System,
}

/// The bands, from the highest. Where several workloads wait for room, the highest gets it first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "WorkloadPriority")]
pub enum Priority {
    Monitoring,
    Production,
    Batch,
    BestEffort,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Constraints {
    pub hosts: String,
    pub filters: Vec<String>,
    pub prefer: Vec<String>,
    /// Keys of labels, or `zone`.
    pub spread: Vec<String>,
}

/// All that a host knows of a workload. An instance is replaced if any of it changes, and only then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceSpec {
    /// `None` stands for the agent's own user.
    pub user: Option<String>,
    /// Present for an exclusive workload: an instance ends within this time of its host's last word from a leader.
    pub lease_ms: Option<u64>,
    pub tasks: BTreeMap<String, TaskSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSpec {
    /// Once it is deployed, this names a version, and never a tag.
    pub artifact: Option<String>,
    pub program: Program,
    /// With no memory, the task has no limit on it.
    pub resources: Resources,
    /// A port without a number is given a free one.
    pub ports: BTreeMap<String, Option<u16>>,
    pub env: BTreeMap<String, String>,
    /// A task without one is healthy while it runs.
    pub health: Option<HealthCheck>,
    pub stop_within_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub probe: Probe,
    pub every_ms: u64,
    pub timeout_ms: u64,
    /// How long a task has to pass for the first time.
    pub grace_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    Http { port: String, path: String },
    Tcp { port: String },
    Command(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpdatePolicy {
    /// The sizes of the waves. There is at least one, and the last repeats.
    pub batch: Vec<Amount>,
    pub pause: Option<Pause>,
    pub healthy_for_ms: u64,
    pub within_ms: u64,
}

impl Constraints {
    pub fn selection(&self) -> Selection {
        Selection { filters: self.filters.clone(), ..Selection::of(&self.hosts) }
    }
}

impl InstanceSpec {
    pub fn resources(&self) -> Resources {
        let mut sum = Resources::default();
        self.tasks.values().for_each(|task| sum.add(&task.resources));
        sum
    }

    /// No two of them have the same name.
    pub fn ports(&self) -> impl Iterator<Item = (&String, Option<u16>)> {
        self.tasks.values().flat_map(|task| &task.ports).map(|(name, &number)| (name, number))
    }

    pub fn fixed_ports(&self) -> BTreeSet<u16> {
        self.ports().filter_map(|(_, number)| number).collect()
    }

    pub fn artifacts(&self) -> impl Iterator<Item = &String> {
        self.tasks.values().filter_map(|task| task.artifact.as_ref())
    }

    /// The tasks' commands, and those of their health checks.
    pub fn programs(&self) -> impl Iterator<Item = Program> {
        self.tasks.values().flat_map(|task| {
            let check = match task.health.as_ref().map(|it| &it.probe) {
                Some(Probe::Command(text)) => Some(Program::Shell(text.clone())),
                _ => None,
            };
            [task.program.clone()].into_iter().chain(check)
        })
    }
}

impl UpdatePolicy {
    /// `wave` counts from 0.
    pub fn wave_size(&self, wave: u32, instances: u32) -> u32 {
        let size = self.batch.get(wave as usize).or(self.batch.last());
        size.map_or(1, |size| size.of(instances).ceil() as u32).max(1)
    }
}

/// The name of the variable that has a port's number or a resource's units.
pub fn variable_of(prefix: &str, name: &str) -> String {
    format!("{prefix}{}", name.to_ascii_uppercase().replace('-', "_"))
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
