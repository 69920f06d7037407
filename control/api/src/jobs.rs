//! The bodies of requests and responses about jobs. A request with an unknown field is refused.

use covey_report::{FlowOutcome, HostResult, Summary, TransferProgress, Waiting};
use covey_spec::JobKind;
use covey_types::JobId;
use covey_wire::InputEnd;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoredScript {
    pub id: String,
    pub size_bytes: u64,
}

impl StoredScript {
    pub const MAX_BYTES: u64 = 256 << 20;
    pub const TOO_LARGE: &str = "a script can have at most 256 MiB; push a larger program instead";
}

/// How much of a job's input the master has, and whether it takes more.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct InputState {
    pub bytes: u64,
    pub open: bool,
    /// The input came to its end, and was not cut short.
    pub whole: bool,
    /// Why the rest will never come, if it was cut short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<String>,
}

impl InputState {
    pub fn open(bytes: u64) -> Self {
        Self { bytes, open: true, whole: false, cut: None }
    }

    /// `end` is absent if the job ended before its input did.
    pub fn closed(bytes: u64, end: Option<&InputEnd>) -> Self {
        let cut = match end {
            Some(InputEnd::Cut(reason)) => Some(reason.clone()),
            Some(InputEnd::Complete) | None => None,
        };
        Self { bytes, open: false, whole: end == Some(&InputEnd::Complete), cut }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    /// The job's id, which a dry run does not have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<JobId>,
    pub hosts: u32,
    /// After a dry run: the hosts, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<String>,
    /// The hosts that `skip_offline` left out, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offline: Option<String>,
    /// The drained hosts that were left out, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drained: Option<String>,
    /// The hosts that are offline and will be waited for, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub absent: Option<String>,
    /// The online hosts that must first run this user's jobs that waited for them, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued: Option<String>,
    /// The idempotency key had been used, and this is that job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
    /// Nothing starts until a second person has approved the job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_approval: bool,
    /// The rules for dangerous commands that the job matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The steps of a flow, after its dry run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<DryRunStep>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PlannedStep")]
pub struct DryRunStep {
    pub step: String,
    pub line: u32,
    /// How many blocks the step is inside.
    pub depth: u32,
    pub text: String,
    /// The step's hosts as one set, unless it has none of its own or an earlier step decides them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hosts_come_later: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobInfo {
    pub id: JobId,
    pub kind: JobKind,
    /// The job in a few words, for people.
    pub description: String,
    pub user: String,
    pub created: String,
    pub hosts: u32,
    /// The counts of the results, once the job has ended.
    pub summary: Option<Summary>,
    /// In a list by `hosts`, the counts of an ended job's results on those hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_hosts: Option<Summary>,
    /// Once the job has ended: whether every host was `ok`, or a flow reached its end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ok: Option<bool>,
    /// How a flow has ended.
    #[serde(flatten)]
    pub flow_outcome: Option<FlowOutcome>,
    /// The first run of the flow that this job resumes, which its paths and `COVEY_JOB` name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<JobId>,
    /// The flow of which this job is a step. Lists leave such jobs out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_of: Option<JobId>,
    /// The job is between two waves, or at a `confirm`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The name of that pause, which a request to continue gives. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<String>,
    /// The job that this one runs again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_of: Option<JobId>,
    /// The jobs that have run this one again, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retried_by: Vec<JobId>,
    /// If the job was turned down while it waited for approval, by whom: like `rejected by ann`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejection: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_approval: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approved_by: Option<String>,
    /// The hosts that are running, and those that have yet to start, each as one set. Lists leave
    /// them out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// The hosts that have started the job and are now offline, as one set. They become `lost` unless they return in time. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out_of_contact: Option<String>,
    /// Why hosts have yet to start, or are not getting on. Lists leave it out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<Waiting>,
    /// The hosts that `skip_offline` left out, as one set. They are in none of the counts, and a retry is for them too.
    /// Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_out: Option<String>,
    /// How far a running transfer has got, or a flow's running transfers together. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<TransferProgress>,
    /// How much of a command's input has come, and whether that is all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<InputState>,
    /// What was asked for, without the choice of hosts. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Value>,
    /// Results that came after their host was recorded as `lost`. Lists leave them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub late_results: Vec<HostResult>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetryRequest {
    /// Also retry the hosts that were lost, where the job may already have run.
    pub include_lost: bool,
    /// Retry only the hosts in this set.
    pub hosts: Option<String>,
    /// Say which hosts a retry would reach, or why there can be none, and start nothing.
    pub dry_run: bool,
}

/// What can be changed while a job runs.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSettings {
    /// A transfer's limit for each host and direction. `null` lifts it.
    #[serde(deserialize_with = "Option::deserialize")]
    pub bytes_per_second: Option<u64>,
}

/// How a shell's client reaches its terminal.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TerminalRoute {
    /// The ways to the host, best first.
    pub peers: Vec<covey_wire::Peer>,
    /// The signed ticket to show there.
    pub ticket: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Ok,
    NotOk,
}
