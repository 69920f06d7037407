//! How each index of a batch stands. It all follows from the stored instances, so a new leader works it out again.

use covey_workload::WorkloadSpec;
use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{BatchProgress, FailureGroup};
use covey_spec::shorten;
use covey_types::{HostId, MonoTime};
use covey_workload::{Cause, without_output};

use crate::api::LogSource;
use crate::store::Reruns;

/// The rarer causes of failure are left out of a summary.
const MAX_FAILURE_GROUPS: usize = 20;

#[derive(Default)]
pub(super) struct Batch {
    /// The indices that wait for room, and for those that have failed, the host on which they did.
    pub(super) queued: BTreeSet<u32>,
    pub(super) retrying: BTreeMap<u32, HostId>,
    pub(super) running: BTreeMap<u32, HostId>,
    finished: BTreeSet<u32>,
    failed: BTreeMap<u32, Cause>,
    /// Only of the indices that have any.
    setbacks: BTreeMap<u32, Setbacks>,
    /// Kept once the batch is over.
    failure_groups: Vec<FailureGroup>,
    /// Each log once it has output, and again when its instance has ended.
    pub(super) logs: Vec<LogSource>,
    /// The hosts that no other batch of its band may use, and when the last was added.
    pub(super) held: BTreeSet<HostId>,
    pub(super) held_at: MonoTime,
    /// When it last got room.
    pub(super) served_at: MonoTime,
    /// Since when its turns in the queue have found no room.
    pub(super) short_since: Option<MonoTime>,
}

pub(super) enum Phase {
    /// The index waits for something other than room, or is not wanted.
    Idle,
    Queued {
        failed_on: Option<HostId>,
    },
    Running(HostId),
    Finished,
    Failed(Cause),
}

/// What has happened to an index's earlier instances.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Setbacks {
    pub(super) failures: u32,
    pub(super) preemptions: u32,
}

impl Batch {
    pub(super) fn set_phase(&mut self, index: u32, phase: Phase) {
        self.queued.remove(&index);
        self.retrying.remove(&index);
        self.running.remove(&index);
        self.finished.remove(&index);
        self.failed.remove(&index);
        match phase {
            Phase::Idle => {}
            Phase::Queued { failed_on: None } => _ = self.queued.insert(index),
            Phase::Queued { failed_on: Some(host) } => _ = self.retrying.insert(index, host),
            Phase::Running(host) => _ = self.running.insert(index, host),
            Phase::Finished => _ = self.finished.insert(index),
            Phase::Failed(cause) => _ = self.failed.insert(index, cause),
        }
    }

    pub(super) fn setbacks_of(&self, index: u32) -> Setbacks {
        self.setbacks.get(&index).copied().unwrap_or_default()
    }

    pub(super) fn set_setbacks(&mut self, index: u32, setbacks: Setbacks) {
        if setbacks == Setbacks::default() {
            self.setbacks.remove(&index);
        } else {
            self.setbacks.insert(index, setbacks);
        }
    }

    /// How many indices wait for room.
    pub(super) fn waiting(&self) -> u32 {
        (self.queued.len() + self.retrying.len()) as u32
    }

    /// How many indices have finished or failed.
    pub(super) fn concluded(&self) -> u32 {
        (self.finished.len() + self.failed.len()) as u32
    }

    pub(super) fn is_concluded(&self, index: u32) -> bool {
        self.finished.contains(&index) || self.failed.contains_key(&index)
    }

    pub(super) fn failed(&self) -> impl ExactSizeIterator<Item = u32> {
        self.failed.keys().copied()
    }

    /// How many indices would be left to run by a version of the same revision.
    pub(super) fn open_after(&self, spec: &WorkloadSpec, reruns: Option<Reruns>) -> u32 {
        let stays_finished = |&&index: &&u32| reruns != Some(Reruns::Index(index));
        let stays_failed = |index: &&u32| {
            stays_finished(index)
                && reruns != Some(Reruns::Failed)
                && self.setbacks_of(**index).failures > spec.retries
        };
        let finished = self.finished.range(..spec.count).filter(stays_finished);
        let failed = self.failed.range(..spec.count).map(|(index, _)| index).filter(stays_failed);
        spec.count - (finished.count() + failed.count()) as u32
    }

    pub(super) fn note_whether_over(&mut self, is_over: bool) {
        let mut groups = BTreeMap::<_, (&Cause, Vec<u32>)>::new();
        for (&index, cause) in self.failed.iter().take_while(|_| is_over) {
            groups
                .entry((cause.reason, without_output(&cause.error)))
                .or_insert((cause, Vec::new()))
                .1
                .push(index);
        }
        let group = |(first, indices): (&Cause, Vec<u32>)| FailureGroup {
            reason: first.reason,
            error: first.error.clone(),
            count: indices.len() as u32,
            indices: shorten(&fold(&indices)),
        };
        self.failure_groups = groups.into_values().map(group).collect();
        self.failure_groups.sort_by_key(|it| std::cmp::Reverse(it.count));
        self.failure_groups.truncate(MAX_FAILURE_GROUPS);
    }

    pub(super) fn progress(&self, count: u32) -> BatchProgress {
        let [finished, failed, running] =
            [self.finished.len(), self.failed.len(), self.running.len()].map(|it| it as u32);
        let failures: u32 = self.setbacks.values().map(|it| it.failures).sum();
        BatchProgress {
            finished,
            failed,
            running,
            pending: count.saturating_sub(finished + failed + running),
            retries: failures.saturating_sub(failed),
            preemptions: self.setbacks.values().map(|it| it.preemptions).sum(),
            failures: self.failure_groups.clone(),
        }
    }
}

/// Writes sorted numbers like `0-3,7`.
fn fold(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|&one, &next| one + 1 == next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}
