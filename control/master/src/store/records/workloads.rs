//! Records about workloads.

use std::collections::{BTreeMap, BTreeSet};

use covey_types::{HostId, JobId, Timestamp};
use covey_wire::{Goal, PreemptionRole};
use covey_workload::{InstanceId, InstanceStatus, Load, RevisionId, WorkloadSpec};
use serde::{Deserialize, Serialize};

/// Drawn as a job's id is.
pub type WorkloadId = JobId;

#[derive(Clone, Serialize, Deserialize)]
pub struct WorkloadRecord {
    pub id: WorkloadId,
    pub name: String,
    pub owner: String,
    /// The version that should run.
    pub current: u32,
    /// The last version that became healthy, to which a failed update goes back.
    pub stable: Option<u32>,
    /// The count that was last asked for without a change of tasks, if `stable` lacks it. A rollback keeps it.
    pub scaled_to: Option<u32>,
    pub is_stopped: bool,
    /// The workloads of `after` have yet to be seen healthy.
    pub awaits_others: bool,
    /// Present until `current` has become healthy, or has failed to.
    pub update: Option<UpdateRecord>,
    /// Present while it is a batch that has ended or is stopped.
    #[serde(rename = "ended_ms")]
    pub ended_at: Option<Timestamp>,
    /// The last days on which its tasks were measured, oldest first.
    pub usage: Vec<UsageDay>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UsageDay {
    #[serde(rename = "began_ms")]
    pub began_at: Timestamp,
    /// The most that any instance has used, by task.
    pub peaks: BTreeMap<String, Load>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UpdateRecord {
    /// Without waves, every index has its turn at once.
    pub has_waves: bool,
    pub is_rollback: bool,

    /// How many waves have begun, and the indices in the last.
    pub waves: u32,
    pub wave: BTreeSet<u32>,
    /// Present during the pause after a wave.
    #[serde(rename = "wave_ended_ms")]
    pub wave_ended_at: Option<Timestamp>,
    pub is_promoted: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VersionRecord {
    pub number: u32,
    pub revision: RevisionId,
    pub spec: WorkloadSpec,
    pub by: String,
    /// Its instances are placed with this user's rights of the moment.
    pub deployer: String,
    #[serde(rename = "created_ms")]
    pub created_at: Timestamp,
    /// What made it, like `scale to 5`.
    pub cause: String,
    pub allow_dangerous: bool,
    pub outcome: VersionOutcome,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VersionOutcome {
    /// For a batch, these two mean running and finished.
    Updating,
    Healthy,
    Failed(String),
    RolledBack(String),
    /// Another version came, or the workload was stopped, before this one had become healthy.
    Superseded,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceRecord {
    pub id: InstanceId,
    pub workload: WorkloadId,
    pub index: u32,
    pub host: HostId,
    pub revision: RevisionId,
    pub goal: Goal,
    /// How many instances of this index and revision have kept failing before this one, in a row. In a batch, how many have failed.
    pub moves: u32,
    /// The restarts of the instances whose place it has taken.
    pub earlier_restarts: u32,
    /// How many instances of a batch's index have been preempted before this one.
    pub earlier_preemptions: u32,
    pub preemption: Option<PreemptionRole>,
    /// Someone has asked for its restart.
    pub is_condemned: bool,
    /// What its host has last said, so that a new leader has the endpoints before the hosts have found it.
    pub status: InstanceStatus,
}

/// What orders the assignments of one lead after those of all earlier ones.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AssignmentLead {
    pub epoch: u64,
    pub number: u64,
    /// After a restore or a promotion, hosts may hold leases for instances that the store does not know of.
    #[serde(rename = "no_leases_until_ms")]
    pub no_leases_until: Timestamp,
}

/// A change of a workload, as it waits for a second person.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkloadChange {
    Version(Box<NewVersion>),
    RestartInstance { name: String, index: u32 },
    Stop { name: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewVersion {
    pub spec: WorkloadSpec,
    /// What has made it, for the history.
    pub cause: String,
    pub allow_dangerous: bool,
    /// Its instances are replaced, even if nothing of them has changed.
    pub restarts: bool,
    /// The indices of a batch that are run again, with all their retries.
    pub reruns: Option<Reruns>,
    /// That of the version which it repeats, if it comes from no file.
    pub deployer: Option<String>,
    /// The version that was current when this one was asked for, if there was any.
    pub follows: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reruns {
    Failed,
    Index(u32),
}

impl WorkloadChange {
    pub fn name(&self) -> &str {
        match self {
            Self::Version(new) => &new.spec.name,
            Self::RestartInstance { name, .. } | Self::Stop { name } => name,
        }
    }
}
