//! How far a batch has got.

use std::fmt;

use covey_workload::InstanceReason;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each index is counted in one of the first four.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct BatchProgress {
    pub finished: u32,
    /// The indices that have used up their retries.
    pub failed: u32,
    pub running: u32,
    pub pending: u32,
    /// How many times an index has been queued again after a failure, and after a preemption.
    pub retries: u32,
    pub preemptions: u32,
    /// The commonest causes first. Only a batch that has ended or is stopped has these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<FailureGroup>,
}

/// The indices whose last tries have failed for one cause.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailureGroup {
    pub reason: InstanceReason,
    /// The error of the group's first index, with the last line that its task has printed.
    pub error: String,
    pub count: u32,
    /// Like `0-3,7`. It is cut short if it is long.
    pub indices: String,
}

impl fmt::Display for BatchProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.finished + self.failed + self.running + self.pending;
        write!(f, "{} of {count} finished", self.finished)?;
        let counts = [
            (self.failed, "failed", "failed"),
            (self.running, "running", "running"),
            (self.pending, "pending", "pending"),
            (self.retries, "retry", "retries"),
            (self.preemptions, "preemption", "preemptions"),
        ];
        counts.into_iter().try_for_each(|(count, one, many)| match count {
            0 => Ok(()),
            1 => write!(f, ", 1 {one}"),
            _ => write!(f, ", {count} {many}"),
        })
    }
}

impl fmt::Display for FailureGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            1 => write!(f, "index {}: {}", self.indices, self.error),
            count => write!(f, "{count} indices ({}): {}", self.indices, self.error),
        }
    }
}
