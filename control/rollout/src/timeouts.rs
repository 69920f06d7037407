//! How long a job waits for its hosts, which is stored with the job.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    /// The wait for an offline host: from the submission or, if the host has been online since, from when its wave comes.
    pub wait_ms: u64,
    /// The wait for word from a host that has started.
    pub lost_after_ms: u64,
    /// The limit on the whole task. The host enforces it, and is lost if it does not.
    pub limit_ms: Option<u64>,
    /// The job changes nothing, so a silent host is `unreachable`, and never `lost`.
    #[serde(rename = "harmless")]
    pub read_only: bool,
}
