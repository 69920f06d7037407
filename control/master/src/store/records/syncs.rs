//! Records about syncs.

use std::collections::BTreeSet;

use covey_spec::{ArtifactId, StoredRequest};
use covey_types::{HostId, JobId, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct SyncRecord {
    /// Drawn as a job's id is.
    pub id: JobId,
    pub name: String,
    pub user: String,
    /// A push of an artifact, with its choice of hosts and its pace.
    pub job: StoredRequest,
    pub then: Option<String>,
    pub allow_dangerous: bool,
    pub every_ms: Option<u64>,
    /// The fleet's epoch when the sync last ran. In a later one, hosts may have done more than their records say.
    pub epoch: u64,
    /// Why the sync is paused, if it is.
    pub pause: Option<String>,
    /// What the tag names.
    pub target: Release,
    /// The newest release that has passed its waves.
    pub passed: Option<Release>,
    /// Present until `target` has passed.
    pub rollout: Option<SyncRollout>,
}

/// A version that a sync's tag has been moved to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// Counts the moves of the tag, from 1.
    pub number: u64,
    pub artifact: ArtifactId,
    pub version: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SyncRollout {
    pub prefetch: Prefetch,
    /// How many waves have opened, and how many hosts they hold together.
    pub waves: u32,
    pub allowed: u32,
    /// How many hosts have had their turn.
    pub started: u32,
    /// The hosts that have counted as errors, and have since been drained or have left the selection. They go on counting.
    pub departed_errors: BTreeSet<HostId>,
    /// Present during the pause after a wave.
    #[serde(rename = "wave_ended_ms")]
    pub wave_ended_at: Option<Timestamp>,
}

/// The job that brings a release to every host before any switches to it. An approval is asked for that job.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefetch {
    #[default]
    Due,
    Running(JobId),
    /// It could not start, or was not approved.
    Refused(String),
    Done,
}

/// How one host stands in one sync.
#[derive(Clone, Serialize, Deserialize)]
pub struct SyncHostRecord {
    pub host: HostId,
    /// The number and the artifact of the release that the host was last given. The number is 0 before the first.
    pub release: u64,
    pub artifact: Option<ArtifactId>,
    /// The destination is known to hold `artifact`.
    pub is_installed: bool,
    /// The version that the host has last installed whole.
    pub version: Option<String>,
    /// The destination has changed since the sync's command last succeeded.
    pub owes_command: bool,
    /// The job that is installing or, once that is done, running the command.
    pub job: Option<JobId>,
    pub failure: Option<Box<SyncFailure>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SyncFailure {
    pub error: String,
    pub job: Option<JobId>,
    /// How many tries in a row have failed.
    pub tries: u32,
    /// `None` if the host waits for `covey sync resume`, or for another release.
    #[serde(rename = "retry_ms")]
    pub retry_at: Option<Timestamp>,
}

/// What a job does for the sync that has started it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncTask {
    Prefetch,
    Install,
    /// The command of `--then`.
    Command,
    /// A dry run of the push, which finds drift.
    Check,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SyncJob {
    pub sync: JobId,
    pub task: SyncTask,
}

impl SyncRecord {
    /// What a sync leaves unfinished is remembered under this, so one that is removed and added again finishes it.
    pub fn key(&self) -> JobId {
        let hash = blake3::hash(format!("{} {}", self.user, self.name).as_bytes());
        JobId(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}

impl SyncHostRecord {
    pub fn new(host: HostId) -> Self {
        Self {
            host,
            release: 0,
            artifact: None,
            is_installed: false,
            version: None,
            owes_command: false,
            job: None,
            failure: None,
        }
    }

    /// Whether the host has this artifact, and has nothing left to do for it.
    pub fn is_at(&self, artifact: ArtifactId) -> bool {
        self.artifact == Some(artifact) && self.is_installed && !self.owes_command
    }
}
