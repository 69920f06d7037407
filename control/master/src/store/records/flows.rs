//! Records about flows and their schedules. A flow also has a [`super::JobRecord`].

use std::collections::BTreeSet;

use covey_report::RunStatus;
use covey_spec::StoredRequest;
use covey_types::{HostId, JobId, Key, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct UnfinishedFlow {
    pub job: JobId,
    /// The key of the client that serves the flow's steps, if one stays.
    pub key: Option<Key>,
    /// The hosts by which the need for approval has been judged.
    pub hosts: BTreeSet<HostId>,
    /// The name of the schedule that started the flow.
    pub schedule: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ScheduleRecord {
    pub name: String,
    pub user: String,
    pub cron: String,
    pub tz: String,
    /// How late a run may still start.
    pub grace_ms: u64,
    pub job: StoredRequest,
    pub is_paused: bool,
    /// The first time for which no run has been started or noted as missed.
    #[serde(rename = "next_ms")]
    pub next: Option<Timestamp>,
    pub running: Option<JobId>,
    /// The latest runs, newest first.
    pub runs: Vec<RunRecord>,
}

/// One run of a schedule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    /// When the run was due or was asked for, in RFC 3339.
    pub time: String,
    pub status: RunStatus,
    pub job: Option<JobId>,
    pub error: Option<String>,
}

impl ScheduleRecord {
    pub fn key(&self) -> blake3::Hash {
        blake3::hash(self.name.as_bytes())
    }
}
