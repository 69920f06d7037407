//! How an instance stands.

use std::collections::BTreeMap;
use std::fmt;

use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One placement of one of a workload's indices. It is drawn as a job's id is, so a later one is greater.
pub type InstanceId = JobId;
/// Names an [`crate::InstanceSpec`]. Versions that differ in nothing that needs a restart have the same.
pub type RevisionId = JobId;
pub type Ports = BTreeMap<String, u16>;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum InstanceState {
    /// It has no host yet.
    Pending,
    #[default]
    Starting,
    Running,
    Stopping,
    /// A batch's instance whose tasks have all exited with 0.
    Finished,
    /// It keeps failing, or its host is lost. In a batch, it has used up its retries.
    Failed,
    Stopped,
}

/// Why an instance is pending, or has last ended.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum InstanceReason {
    NoFit,
    /// It waits for the workloads of `after`, for its wave, or for hosts to reconnect.
    Waiting,
    Exited,
    Unhealthy,
    OutOfMemory,
    CannotStart,
    PolicyDenied,
    LeaseExpired,
    HostLost,
    /// A higher band has needed its room, or its host has run short of memory.
    Preempted,
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub reason: InstanceReason,
    pub error: String,
}

/// What a host says of an instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstanceStatus {
    pub state: InstanceState,
    /// Its folder has its artifacts, and it has its ports.
    pub is_prepared: bool,
    pub is_healthy: bool,
    pub keeps_failing: bool,
    /// Its tasks are gone, and its host will not start them again.
    pub has_ended: bool,
    /// Only a batch's instance says so.
    pub has_output: bool,
    pub restarts: u32,
    pub ports: Ports,
    /// Why a task is not healthy, or else why one has last ended.
    pub cause: Option<Box<Cause>>,
}

/// Whatever an error quotes of a task's output comes last, and after this.
const OUTPUT_MARK: &str = ", and printed: ";

/// Adds the last line of `output` to an error.
pub fn with_output(error: String, output: &[u8]) -> String {
    match String::from_utf8_lossy(output).lines().map(str::trim).rfind(|line| !line.is_empty()) {
        Some(line) => format!("{error}{OUTPUT_MARK}{line}"),
        None => error,
    }
}

/// A text that ends with such an error, for those who may not read the task's log.
pub fn without_output(text: &str) -> &str {
    text.split_once(OUTPUT_MARK).map_or(text, |(before, _)| before)
}

impl Cause {
    const MAX_CHARS: usize = 300;

    /// A long error is cut.
    pub fn new(reason: InstanceReason, error: impl fmt::Display) -> Self {
        let error = error.to_string();
        let plain =
            error.chars().take(Self::MAX_CHARS).map(|c| if c.is_control() { ' ' } else { c });
        Self { reason, error: plain.collect() }
    }
}

impl fmt::Display for InstanceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for InstanceReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
