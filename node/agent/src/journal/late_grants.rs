//! The jobs whose turn on this host came well after their submission, as in a rollout that was paused.
//!
//! Such a job's id may lie behind the journal's horizon, though the host has never seen it. Its grant
//! therefore says when it was first sent, and these grants have a horizon of their own.

use std::collections::BTreeMap;

use covey_types::{JobId, UnixMs};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct LateGrants {
    /// When each was first granted, by the master's clock.
    granted_ms: BTreeMap<JobId, UnixMs>,
    /// A late grant up to this time may have been run and forgotten.
    horizon_ms: UnixMs,
}

impl LateGrants {
    pub(super) fn has(&self, job: JobId) -> bool {
        self.granted_ms.contains_key(&job)
    }

    /// For a job that was not granted late, the time of its submission.
    pub(super) fn granted_ms(&self, job: JobId) -> UnixMs {
        self.granted_ms.get(&job).copied().unwrap_or(job.created_ms())
    }

    /// Gives what to store, unless the grant is known already or may have been forgotten.
    pub(super) fn add(&mut self, job: JobId, granted_ms: UnixMs) -> Option<Self> {
        if granted_ms <= self.horizon_ms || self.has(job) {
            return None;
        }
        self.granted_ms.insert(job, granted_ms);
        Some(Self { granted_ms: [(job, granted_ms)].into(), horizon_ms: self.horizon_ms })
    }

    pub(super) fn merge(&mut self, stored: Self) {
        self.granted_ms.extend(stored.granted_ms);
        self.horizon_ms = self.horizon_ms.max(stored.horizon_ms);
    }

    pub(super) fn forget(&mut self, job: JobId) {
        if let Some(granted_ms) = self.granted_ms.remove(&job) {
            self.forget_until(granted_ms);
        }
    }

    /// Any grant up to this time may have been run.
    pub(super) fn forget_until(&mut self, ms: UnixMs) {
        self.horizon_ms = self.horizon_ms.max(ms);
    }

    /// Drops the grants behind the horizon whose jobs the journal does not have.
    pub(super) fn prune(&mut self, is_in_journal: impl Fn(JobId) -> bool) {
        self.granted_ms.retain(|&job, ms| *ms > self.horizon_ms || is_in_journal(job));
    }
}
