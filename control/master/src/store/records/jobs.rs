//! Records about jobs and their results.

use covey_hosts::ROOT_ZONE;
use covey_report::{FlowOutcome, HostResult, StepStatus, Summary};
use covey_rollout::{StopReason, Timeouts};
use covey_spec::{JobKind, Pace};
use covey_types::{HostId, JobId, Timestamp};
use covey_wire::InputEnd;
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

/// A job or a flow.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub kind: JobKind,
    pub description: String,
    pub user: String,
    #[serde(rename = "created_ms")]
    pub created_at: Timestamp,
    pub hosts: u32,
    /// The same for each of a user's transfers between two paths as one OS user. A dry run has its own.
    #[serde(rename = "command")]
    pub supersession_hash: ByteArray<32>,
    #[serde(rename = "patience")]
    pub timeouts: Timeouts,
    #[serde(rename = "halt")]
    pub stop: Option<StopReason>,
    /// How much stdin had come when this record was written.
    pub input_bytes: u64,
    pub input_end: Option<InputEnd>,
    /// Present once the job has ended.
    pub summary: Option<Summary>,
    #[serde(rename = "ended_ms")]
    pub ended_at: Option<Timestamp>,
    /// Absent if the job needs no approval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<Approval>,
    /// About what all the job's rows come to, once it has ended.
    pub size_bytes: u64,
    /// The job's key in the table of submissions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submission: Option<ByteArray<32>>,
    /// The host that is a transfer's source or sink.
    #[serde(default, rename = "end", skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<HostId>,
    /// The hash of the list of files that a push's source gave, or that it must give again for a retry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<ByteArray<32>>,
    /// The earlier job, which this one retries, from which hosts have had the files of `listing`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing_of: Option<JobId>,
    /// The earlier job whose stdin this one has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_of: Option<JobId>,
    /// The job was unfinished in a copy of the store that was restored or promoted, so hosts may have
    /// done more than the store says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inherited: bool,
    /// The job is inherited, and waits for `covey job continue`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_suspended: bool,
    /// A user has ended one of the job's pauses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_continued: bool,
    /// The job that this one runs again, or the run of a flow that this one resumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_of: Option<JobId>,
    /// The jobs that have run this one again, oldest first. A flow has `resumed_by` instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retried_by: Vec<JobId>,
    /// The master is the transfer's source or sink.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_on_master: bool,
    /// The flow of which the job is a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_of: Option<JobId>,
    /// The first run of the flow that this run resumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<JobId>,
    /// The run that has resumed this one. A second would repeat steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_by: Option<JobId>,
    #[serde(default, rename = "verdict", skip_serializing_if = "Option::is_none")]
    pub flow_outcome: Option<FlowOutcome>,
    /// A transfer's limit, if it has been changed since the submission.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_change: Option<RateChange>,
    /// The hosts on which a job that goes on elsewhere has been cancelled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stopped_hosts: Vec<StoppedHosts>,
    /// The job is a push whose `endpoint` runs a command, and sends its stdout.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_producer: bool,
    /// How much that command has written to stderr, once it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer_stderr_bytes: Option<u64>,
    /// The artifact that a push installs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync: Option<super::SyncJob>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RateChange {
    /// `None` lifts the limit.
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoppedHosts {
    pub hosts: Vec<HostId>,
    pub reason: StopReason,
}

impl JobRecord {
    pub fn new(id: JobId, kind: JobKind, user: &str, now: Timestamp) -> Self {
        Self {
            id,
            kind,
            description: String::new(),
            user: user.into(),
            // Ids never go back, and so stay ahead of a clock that has been put back.
            created_at: id.created().min(now),
            hosts: 0,
            supersession_hash: [0; 32].into(),
            timeouts: Timeouts { limit_ms: None, wait_ms: 0, lost_after_ms: 0, read_only: false },
            stop: None,
            input_bytes: 0,
            input_end: None,
            summary: None,
            ended_at: None,
            approval: None,
            size_bytes: 0,
            submission: None,
            endpoint: None,
            listing: None,
            listing_of: None,
            input_of: None,
            is_inherited: false,
            is_suspended: false,
            was_continued: false,
            retry_of: None,
            retried_by: Vec::new(),
            is_on_master: false,
            step_of: None,
            resumes: None,
            resumed_by: None,
            flow_outcome: None,
            rate_change: None,
            stopped_hosts: Vec::new(),
            has_producer: false,
            producer_stderr_bytes: None,
            artifact: None,
            sync: None,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.summary.is_some()
    }

    /// Whether the job has ended, and all went well.
    pub fn is_ok(&self) -> bool {
        match &self.flow_outcome {
            Some(outcome) => outcome.flow == StepStatus::Ok,
            None => self.summary.is_some_and(|counts| counts.ok == counts.total()),
        }
    }

    pub fn awaits_approval(&self) -> bool {
        self.approval == Some(Approval::Awaited) && !self.has_ended()
    }

    /// The id of the job's flow or, if it is no step, its own.
    pub fn outermost_id(&self) -> JobId {
        self.step_of.unwrap_or(self.id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approval {
    Awaited,
    By(String),
}

/// The first use of an idempotency key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submission {
    pub request_hash: ByteArray<32>,
    pub answer: SubmissionAnswer,
}

/// What a submitter was told. Each group of hosts is written as one set.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SubmissionAnswer {
    pub id: Option<JobId>,
    pub hosts: u32,
    pub offline: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drained: Option<String>,
    pub absent: Option<String>,
    pub queued: Option<String>,
    pub awaits_approval: bool,
    pub warnings: Vec<String>,
}

/// What a new leader needs to carry a job on. It goes when the job ends.
#[derive(Serialize, Deserialize)]
pub struct UnfinishedJob {
    pub job: JobId,
    /// The very bytes that grants name by their hash.
    pub spec: ByteBuf,
    pub pace: Pace,
    /// The job's hosts, in the order in which they start.
    pub hosts: Vec<HostId>,
    /// The hosts that were offline at the submission.
    pub absent: Vec<HostId>,
}

#[derive(Serialize, Deserialize)]
pub struct LeftOut {
    pub hosts: Vec<HostId>,
    /// The hosts' names at the submission, as one set.
    pub set: String,
}

#[derive(Serialize, Deserialize)]
pub struct Wave {
    #[serde(rename = "started_ms")]
    pub started_at: Timestamp,
    pub hosts: Vec<HostId>,
}

#[derive(Serialize, Deserialize)]
pub struct ResultRecord {
    pub id: HostId,
    #[serde(deserialize_with = "with_code")]
    pub result: HostResult,
    /// Absent for the root zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
}

impl ResultRecord {
    pub fn zone(&self) -> &str {
        self.zone.as_deref().unwrap_or(ROOT_ZONE)
    }
}

#[derive(Serialize, Deserialize)]
pub struct LostHost {
    pub host: HostId,
    #[serde(rename = "started_ms")]
    pub started_at: Timestamp,
    /// The result that came after the host had been given up.
    #[serde(deserialize_with = "optional_with_code")]
    pub late: Option<HostResult>,
}

#[derive(Serialize, Deserialize)]
pub struct SealRecord {
    /// The encrypted secrets.
    pub body: ByteBuf,
    /// The key of `body`, sealed to each host.
    pub seals: Vec<(HostId, ByteBuf)>,
}

#[derive(Serialize, Deserialize)]
pub struct HostJob {
    pub job: JobId,
    /// The number of the host's result among the job's. A transfer's source or sink has none.
    pub result: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pull: bool,
}

/// The results that covey 0.1 stored have no code, and get the one that their status implies.
fn add_code(result: HostResult) -> HostResult {
    HostResult { outcome: result.outcome.with_implied_code(), ..result }
}

fn with_code<'de, D: Deserializer<'de>>(stored: D) -> Result<HostResult, D::Error> {
    HostResult::deserialize(stored).map(add_code)
}

fn optional_with_code<'de, D: Deserializer<'de>>(
    stored: D,
) -> Result<Option<HostResult>, D::Error> {
    Ok(Option::deserialize(stored)?.map(add_code))
}
