//! The messages between the leader and the part of an agent that runs workloads. All are encrypted under the host's secret.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_spec::{ArtifactContent, SecretString};
use covey_workload::{InstanceId, InstanceSpec, InstanceStatus, Ports, RevisionId, Usage};
use serde::{Deserialize, Serialize};

use crate::Incarnation;

/// Orders all that leaders say of workloads, so that a host takes nothing that is replayed or comes from a deposed one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub epoch: u64,
    /// Counts the leads in which anything was assigned.
    pub lead: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum ToWorkloads {
    /// Comes before the first assignment on a link that names it.
    Revision(Revision),
    /// A host answers each with a report of all its instances.
    Assign(Assignment),
    /// Answers [`FromWorkloads::WantLease`]. It holds only for a host that has this generation's assignment.
    Lease {
        request: u64,
        generation: Generation,
    },
    ReadLog {
        id: u64,
        request: LogRequest,
    },
    Names(NameChanges),
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum FromWorkloads {
    Report(Report),
    WantLease {
        request: u64,
    },
    Log {
        id: u64,
        chunk: LogChunk,
    },
    /// Send all endpoints, and then each change of them.
    WatchNames,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub id: RevisionId,
    pub workload: String,
    pub spec: InstanceSpec,
    /// By the references in the spec.
    pub artifacts: BTreeMap<String, ArtifactContent>,
    /// The value of each secret that the spec names.
    pub secrets: BTreeMap<String, SecretString>,
}

/// All that a host is to have. It stops and removes whatever this lacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub generation: Generation,
    /// The address that the host's endpoints have, and at which its tasks are checked.
    pub ip: String,
    pub instances: Vec<Assigned>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assigned {
    pub id: InstanceId,
    pub revision: RevisionId,
    pub index: u32,
    pub count: u32,
    pub goal: Goal,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preemption: Option<PreemptionRole>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PreemptionRole {
    /// It starts only once the earlier instances of lower bands that have the other roles have stopped.
    Waits,
    /// It gets TERM at once.
    Victim,
    /// It was stopping anyway, and a higher band needs its room.
    Awaited,
}

/// An instance's goal only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Fetch and unpack its artifacts, while the instance that it replaces still runs.
    Prepare,
    Run,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// That of the host's last hello. With `number`, which grows, it shows a replay.
    pub incarnation: Incarnation,
    pub number: u64,
    /// That of the assignment which the host has.
    pub generation: Generation,
    pub instances: Vec<(InstanceId, InstanceStatus)>,
    pub usage: Vec<(InstanceId, Usage)>,
}

impl Report {
    /// This many of the largest statuses, or of the largest usages, fit one message.
    pub const INSTANCES_PER_PAGE: usize = 24;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogRequest {
    pub instance: InstanceId,
    pub task: String,
    pub start: LogStart,
    pub max_bytes: u32,
    /// If the log has nothing there yet, the host waits this long for more.
    pub wait_ms: u64,
}

impl LogRequest {
    pub const MAX_BYTES: u32 = 48 << 10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogStart {
    Offset(u64),
    LastLines(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogChunk {
    /// It is past the offset that was asked for if the log has been rotated since.
    pub offset: u64,
    pub bytes: Bytes,
    /// The offset of the log's end.
    pub end: u64,
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameChanges {
    pub generation: Generation,
    /// These changes start from nothing.
    pub starts_afresh: bool,
    /// No change counts until a message without this has come.
    pub has_more: bool,
    pub changes: Vec<NameChange>,
}

impl NameChanges {
    /// This many of the largest changes fit one message.
    pub const PER_PAGE: usize = 150;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameChange {
    pub workload: String,
    pub index: u32,
    pub instance: InstanceId,
    /// Absent once the instance has left the endpoints. The IP is text, since serde cannot read a binary one inside a tagged enum.
    pub endpoint: Option<(String, Ports)>,
}
