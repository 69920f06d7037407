//! Why a job was stopped, which is stored with the job.

use covey_report::{Outcome, Reason, Status};
use serde::{Deserialize, Serialize};

/// Why a job was stopped. It becomes the result of each host that it stops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StopReason {
    pub status: Status,
    /// Absent in what covey 0.1 stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Reason>,
    pub error: String,
    /// What a transfer has staged is of no use to a later one.
    #[serde(default)]
    pub discard: bool,
}

impl StopReason {
    pub fn failed(code: Reason, error: impl Into<String>) -> Self {
        Self::new(Status::Failed, code, error)
    }

    pub fn cancelled(code: Reason, error: impl Into<String>) -> Self {
        Self::new(Status::Cancelled, code, error)
    }

    pub(crate) fn new(status: Status, code: Reason, error: impl Into<String>) -> Self {
        Self { status, code: Some(code), error: error.into(), discard: false }
    }

    /// The reason as it applies to a host that has not started, which a cancel only skips.
    pub(crate) fn before_start(&self) -> Self {
        let status = if self.status == Status::Cancelled { Status::Skipped } else { self.status };
        Self { status, ..self.clone() }
    }

    pub(crate) fn to_outcome(&self) -> Outcome {
        Outcome { code: self.code, ..Outcome::not_ok(self.status, &self.error) }
    }
}
