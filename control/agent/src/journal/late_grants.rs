//! The jobs whose turn on this host came well after their submission, as in a rollout that was paused.
//!
//! Such a job's id may lie behind the journal's horizon, though the host has never seen it. Its grant
//! therefore says when it was first sent, and these grants have a horizon of their own.

use std::collections::BTreeMap;

use covey_types::{JobId, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LateGrants {
    /// When each job was first granted, by the master's clock.
    #[serde(rename = "granted_ms")]
    granted_at: BTreeMap<JobId, Timestamp>,
    /// A late grant up to this time may have been run and forgotten.
    #[serde(rename = "horizon_ms")]
    horizon: Timestamp,
}

impl LateGrants {
    pub(super) fn contains(&self, job: JobId) -> bool {
        self.granted_at.contains_key(&job)
    }

    /// When the job was first granted. For a job that was not granted late, that is its submission.
    pub(super) fn granted_at(&self, job: JobId) -> Timestamp {
        self.granted_at.get(&job).copied().unwrap_or(job.created())
    }

    /// Returns what to store, unless the grant is known already or may have been forgotten.
    pub(super) fn add(&mut self, job: JobId, granted_at: Timestamp) -> Option<Self> {
        if granted_at <= self.horizon || self.contains(job) {
            return None;
        }
        self.granted_at.insert(job, granted_at);
        Some(Self { granted_at: [(job, granted_at)].into(), horizon: self.horizon })
    }

    pub(super) fn merge(&mut self, stored: Self) {
        self.granted_at.extend(stored.granted_at);
        self.forget_until(stored.horizon);
    }

    pub(super) fn forget(&mut self, job: JobId) {
        if let Some(granted_at) = self.granted_at.remove(&job) {
            self.forget_until(granted_at);
        }
    }

    /// Notes that any grant up to `time` may have been run.
    pub(super) fn forget_until(&mut self, time: Timestamp) {
        self.horizon = self.horizon.max(time);
    }

    /// Drops the grants behind the horizon whose jobs the journal does not have.
    pub(super) fn prune(&mut self, is_in_journal: impl Fn(JobId) -> bool) {
        self.granted_at.retain(|&job, granted_at| *granted_at > self.horizon || is_in_journal(job));
    }
}
