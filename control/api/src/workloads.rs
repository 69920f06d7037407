//! Workloads, their instances and their endpoints.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use covey_types::JobId;
use covey_workload::{Difference, InstanceReason, InstanceState, Kind, Ports, Priority};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Amounts, BatchProgress};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeployRequest {
    /// The text of the workload's file.
    pub file: String,
    /// What errors call the file.
    pub file_name: Option<String>,
    #[serde(default)]
    pub params: BTreeMap<String, String>,
    #[serde(default)]
    pub dry_run: bool,
    /// Its commands run even if a rule for dangerous commands blocks them.
    #[serde(default)]
    pub allow_dangerous: bool,
    /// Its instances are replaced, or a batch is run afresh, even if the file has not changed.
    #[serde(default)]
    pub restart: bool,
}

/// What a change of a workload has begun or, in a dry run, would.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Deployed {
    pub name: String,
    pub kind: Kind,
    pub version: u32,
    /// False if the workload already was as asked.
    pub changed: bool,
    /// Whether running instances are replaced.
    pub restarts: bool,
    pub differences: Vec<Difference>,
    /// No instance of a batch that this change starts has a lower id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_instance: Option<JobId>,
    /// Only a dry run has these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub placements: Vec<PlannedInstance>,
    /// The instances of lower bands that those placements would preempt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preemptions: Vec<PlannedPreemption>,
    /// Present if a dry run finds no host for some instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<Why>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlannedInstance {
    pub index: u32,
    /// Absent if it would wait for room.
    pub host: Option<String>,
    pub action: PlannedAction,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlannedPreemption {
    pub workload: String,
    pub index: u32,
    pub host: String,
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PlannedAction {
    Keep,
    /// A batch's index that has finished or failed, and is not run again.
    Skip,
    Start,
    /// The new instance is healthy before the old one stops.
    Replace,
    /// The old instance stops first.
    ReplaceAfterStop,
    Stop,
    Wait,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScaleRequest {
    pub count: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RollbackRequest {
    /// The default is the last one that was healthy, and had other tasks than the current one.
    pub version: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RestartRequest {
    /// Without one, all instances are replaced, in waves.
    pub index: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadInfo {
    pub name: String,
    pub kind: Kind,
    pub user: String,
    pub priority: Priority,
    /// The version that should run. After a failed update, it is not the newest.
    pub version: u32,
    pub state: WorkloadState,
    /// What it waits for, or what is wrong.
    pub note: Option<String>,
    /// How many instances there should be, and how many of those are healthy, of any version.
    pub count: u32,
    pub healthy: u32,
    /// How many instances an update has yet to start or replace, and see healthy.
    pub remaining: u32,
    /// While an update waits between two waves: the name of that pause, for `promote`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<String>,
    /// Once a stop waits for nothing else: how many instances may still run, on hosts that are offline.
    pub unconfirmed: u32,
    /// The last version that a user has made.
    pub newest: VersionInfo,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<BatchProgress>,
    /// One for each task whose use has been measured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suggestions: Vec<Suggestion>,
}

/// What a task might ask for, to judge by what it has used.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Suggestion {
    pub task: String,
    pub requested: Amounts,
    /// The most that any instance has used since `since`. CPUs are a mean over a minute.
    pub peak: Amounts,
    pub since: String,
    pub suggested: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkloadState {
    Healthy,
    Updating,
    /// An update waits between two waves.
    Paused,
    RollingBack,
    /// Its version has been healthy, and some instance is not now.
    Degraded,
    /// Its version did not become healthy, and there was none to go back to. It goes on trying. A batch has ended, and some index has failed.
    Failed,
    /// A batch that has not ended.
    Running,
    /// A batch whose every index has finished.
    Finished,
    Stopping,
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VersionInfo {
    pub version: u32,
    pub user: String,
    pub created: String,
    pub cause: String,
    pub outcome: VersionState,
    pub error: Option<String>,
    /// From the version that ran before it. Only a workload's history has these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differences: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VersionState {
    Updating,
    Healthy,
    Failed,
    RolledBack,
    Superseded,
    /// A batch's version with indices still to run.
    Running,
    /// A batch's version whose indices have all finished.
    Finished,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct InstanceInfo {
    pub index: u32,
    /// Absent while it is pending.
    pub host: Option<String>,
    pub version: u32,
    pub state: InstanceState,
    pub healthy: bool,
    pub restarts: u32,
    pub ports: Ports,
    pub reason: Option<InstanceReason>,
    /// The reason, in words.
    pub error: Option<String>,
    pub id: Option<JobId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostInstance {
    pub workload: String,
    #[serde(flatten)]
    pub instance: InstanceInfo,
}

/// Why a workload's instances are not all placed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Why {
    /// How many instances have no host.
    pub pending: u32,
    /// What they wait for, if that is not room.
    pub waits_for: Option<String>,
    /// What one instance asks for.
    pub needs: String,
    /// How many hosts could take one more now.
    pub fitting_hosts: u32,
    /// Each host is counted once, under the first reason that holds.
    pub ruled_out: Vec<RuledOut>,
    /// As much of the request as the host that comes nearest has free.
    pub would_fit: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RuledOut {
    pub reason: String,
    pub detail: String,
    pub count: u32,
    /// A set, which is cut short if it is long.
    pub hosts: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct EndpointInfo {
    pub index: u32,
    pub host: String,
    pub ip: IpAddr,
    pub ports: Ports,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Endpoints {
    /// The tag changes whenever the endpoints do. Give it as `after` to wait for a change.
    pub tag: String,
    pub items: Vec<EndpointInfo>,
}

/// A target, as Prometheus's HTTP service discovery takes it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiscoveredTarget {
    pub targets: Vec<String>,
    pub labels: BTreeMap<String, String>,
}

/// A line of a task's output, or else what kept some from being read.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub index: u32,
    pub host: String,
    pub task: String,
    /// The instance's id. With `task` and `end_offset`, it tells a line that has been read before.
    pub instance: JobId,
    /// Where the line ends in the task's log.
    pub end_offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl WorkloadInfo {
    /// How the change that made `version` current has ended, if it has. The error is for the user.
    pub fn verdict(&self, version: u32) -> Option<Result<(), String>> {
        let Self { name, newest, .. } = self;
        match self.state {
            _ if self.version != version && newest.version != version => Some(Err(format!(
                "version {} of {name} has taken the place of version {version}",
                newest.version
            ))),
            WorkloadState::Updating
            | WorkloadState::Paused
            | WorkloadState::RollingBack
            | WorkloadState::Running => None,
            _ if self.version != version => {
                let error = newest.error.as_deref().unwrap_or_default();
                Some(Err(format!(
                    "version {version} has failed, and was rolled back: {error}\n{}",
                    self.summary()
                )))
            }
            WorkloadState::Healthy | WorkloadState::Finished => Some(Ok(())),
            WorkloadState::Degraded
            | WorkloadState::Failed
            | WorkloadState::Stopping
            | WorkloadState::Stopped => Some(Err(self.summary())),
        }
    }

    /// How the workload stands, in words. A batch has a further line for each cause of failure.
    pub fn summary(&self) -> String {
        let Self { name, version, healthy, count, .. } = self;
        let note = self.note.as_ref().map(|note| format!("; {note}")).unwrap_or_default();
        if let Some(batch) = &self.batch {
            let verb = if matches!(self.state, WorkloadState::Finished | WorkloadState::Failed) {
                "has"
            } else {
                "is"
            };
            let failures = String::from_iter(batch.failures.iter().map(|it| format!("\n  {it}")));
            return format!("{name} {verb} {}: {batch}{note}{failures}", self.state);
        }
        let state = match self.state {
            WorkloadState::Stopping | WorkloadState::Stopped => {
                return format!("{name} is {}{note}", self.state);
            }
            WorkloadState::Updating => "is updating to".into(),
            WorkloadState::RollingBack => "is rolling back to".into(),
            WorkloadState::Failed => "has failed at".into(),
            state => format!("is {state} at"),
        };
        let remaining = match self.state {
            WorkloadState::Updating | WorkloadState::Paused if self.remaining > 0 => {
                format!(", and the update waits for {} more", self.remaining)
            }
            _ => String::new(),
        };
        format!(
            "{name} {state} version {version}, with {healthy} of {count} instances healthy{remaining}{note}"
        )
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts =
            |count: u32| if count == 1 { "1 host".into() } else { format!("{count} hosts") };
        match self.pending {
            0 => write!(f, "No instance is pending.")?,
            1 => write!(f, "1 instance is pending.")?,
            count => write!(f, "{count} instances are pending.")?,
        }
        self.waits_for.iter().try_for_each(|what| write!(f, " The workload waits for {what}."))?;
        write!(f, "\nEach needs {}. {} can take one more.", self.needs, hosts(self.fitting_hosts))?;
        for RuledOut { detail, count, hosts: set, .. } in &self.ruled_out {
            write!(f, "\n  {}: {detail} ({set})", hosts(*count))?;
        }
        self.would_fit.iter().try_for_each(|what| write!(f, "\nWhat would fit: {what}."))
    }
}

macro_rules! display_by_name {
    ($($kind:ty),*) => {$(
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_by_name!(WorkloadState, VersionState, PlannedAction);
