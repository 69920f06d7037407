//! A workload, as its file says that it should be.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use covey_hosts::Selection;
use covey_spec::{Amount, Pause, Program};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Resources, Volume};

/// An update visits each instance in every turn of its planning.
pub const MAX_COUNT: u32 = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadSpec {
    pub name: String,
    pub kind: Kind,
    /// It means nothing for a system workload.
    pub count: u32,
    pub constraints: Constraints,
    /// An update begins only once these workloads are healthy, or have finished.
    pub after: Vec<String>,
    pub lost_after_ms: u64,
    /// How many times a batch's index is run again after it has failed.
    pub retries: u32,
    /// A batch is removed this long after it has ended.
    pub keep_for_ms: Option<u64>,
    pub instance: InstanceSpec,
    pub update: UpdatePolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "WorkloadKind")]
pub enum Kind {
    #[default]
    Service,
    /// One instance on each host that fits.
    System,
    /// Each index runs to completion.
    Batch,
    /// Each instance runs nothing, and holds room on a host of its own.
    Reservation,
}

/// The bands, from the highest. Where several workloads wait for room, the highest gets it first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "WorkloadPriority")]
pub enum Priority {
    Monitoring,
    #[default]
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
    pub priority: Priority,
    /// The reservation whose room it takes.
    pub inside: Option<String>,
    /// It is a batch's, so its host never starts a task of it twice.
    pub runs_once: bool,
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
    /// The names of stored secrets, each of which is a variable.
    pub secrets: BTreeSet<String>,
    /// A task without one is healthy while it runs.
    pub health: Option<HealthCheck>,
    pub stop_within_ms: u64,
    /// Without one, the task can do all that its user can.
    pub sandbox: Option<Sandbox>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// The artifact or image that takes the place of the host's system folders. Once it is deployed, this names a version.
    pub root: Option<String>,
    pub volumes: Vec<Volume>,
    /// Threads count too.
    pub max_processes: u32,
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

impl Priority {
    /// Whether its instances give way to those of higher bands.
    pub fn is_preemptible(self) -> bool {
        self >= Self::Batch
    }
}

impl TaskSpec {
    pub fn root(&self) -> Option<&String> {
        self.sandbox.as_ref()?.root.as_ref()
    }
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

    /// Those that are unpacked into its folder, and those that are roots.
    pub fn artifacts(&self) -> impl Iterator<Item = &String> {
        self.tasks.values().flat_map(|task| task.artifact.iter().chain(task.root()))
    }

    pub fn secrets(&self) -> BTreeSet<&String> {
        self.tasks.values().flat_map(|task| &task.secrets).collect()
    }

    pub fn needs_sandbox(&self) -> bool {
        self.tasks.values().any(|task| task.sandbox.is_some())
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

impl std::str::FromStr for Priority {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(text))
    }
}
