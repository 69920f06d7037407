//! What the store holds. Liveness, facts and progress are not here: hosts report them afresh.

use std::collections::{BTreeMap, BTreeSet};

use blake3::Hash;
use covey_access::Right;
use covey_api::{
    Alert, AuditHead, AuditRecord, GrantRequest, Group, JobKind, LabelRequest, Rules, ScheduledRun,
    TopologyRequest, UserLimits,
};
use covey_link::MasterContact;
use covey_pki::Authority;
use covey_report::{FlowOutcome, HostResult, Summary};
use covey_rollout::{StopReason, Timeouts};
use covey_spec::{Pace, StoredRequest};
use covey_types::{HostId, JobId, Key, UnixMs};
use covey_wire::{Contact, InputEnd};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::Table;

pub(crate) const CLUSTER_META: Table<(), ClusterMeta> = Table::new(b'c');
pub(crate) const MASTERS: Table<u32, MasterRecord> = Table::new(b'm');
pub(crate) const HISTORY: Table<(), History> = Table::new(b'H');
pub(crate) const TOPOLOGY: Table<(), TopologyRecord> = Table::new(b'z');
pub(crate) const HOSTS: Table<HostId, HostRecord> = Table::new(b'h');
/// Their numbers and names. A number is never used again.
pub(crate) const REVOKED: Table<HostId, (HostId, String)> = Table::new(b'x');
/// The IPs that each had, which stored sets may still name.
pub(crate) const REVOKED_IPS: Table<HostId, Vec<String>> = Table::new(b'X');
/// By the hash of the name.
pub(crate) const GROUPS: Table<Hash, Group> = Table::new(b'g');
/// By the hash of the secret, which itself is kept nowhere.
pub(crate) const TOKENS: Table<Hash, TokenRecord> = Table::new(b't');
pub(crate) const JOBS: Table<JobId, JobRecord> = Table::new(b'j');
/// By the hash of the user and the idempotency key.
pub(crate) const SUBMISSIONS: Table<Hash, Submission> = Table::new(b'k');
/// The plan of each job that has not ended.
pub(crate) const UNFINISHED: Table<JobId, Plan> = Table::new(b'u');
/// What each job was submitted as, without the choice of hosts.
pub(crate) const REQUESTS: Table<JobId, StoredRequest> = Table::new(b'q');
/// The hosts that `skip_offline` left out of a job.
pub(crate) const LEFT_OUT: Table<JobId, LeftOut> = Table::new(b'O');
/// The hosts that a job has waited for and that have come back, and those on which it was queued behind such a job.
pub(crate) const RETURNED: Table<(JobId, HostId), HostId> = Table::new(b'b');
/// The hosts that were granted a job together, by the first of them.
pub(crate) const WAVES: Table<(JobId, HostId), Wave> = Table::new(b'w');
/// A job's results, numbered in the order they came.
pub(crate) const RESULTS: Table<(JobId, u32), ResultRecord> = Table::new(b'r');
/// A row for each lost host, filled in if its result comes after all.
pub(crate) const LOST: Table<(JobId, HostId), Lost> = Table::new(b'l');
/// A job's sealed secrets, by the first host of each batch. They go when it ends.
pub(crate) const SEALS: Table<(JobId, HostId), SealRecord> = Table::new(b's');
/// Each host's part in each job but pings, to compare with its journal.
pub(crate) const WORK: Table<(HostId, JobId), Work> = Table::new(b'W');
/// The mismatches that the audit log has.
pub(crate) const MISMATCHES: Table<(JobId, HostId), ()> = Table::new(b'M');
pub(crate) const USERS: Table<u32, UserRecord> = Table::new(b'U');
/// By the hash of the token, which itself is kept nowhere.
pub(crate) const BEARERS: Table<Hash, BearerRecord> = Table::new(b'B');
pub(crate) const RULES: Table<(), Rules> = Table::new(b'R');
/// The changes that wait for a second person.
pub(crate) const PROPOSALS: Table<JobId, ProposalRecord> = Table::new(b'P');
pub(crate) const AUDIT: Table<u64, AuditRecord> = Table::new(b'a');
/// It shows records that are missing from the log's end.
pub(crate) const AUDIT_HEAD: Table<(), AuditHead> = Table::new(b'A');
/// The plan of each flow that has not ended.
pub(crate) const FLOWS: Table<JobId, FlowPlan> = Table::new(b'L');
/// Each flow's log.
pub(crate) const ENTRIES: Table<(JobId, u32), covey_flow::LogEntry> = Table::new(b'e');
/// By the hash of the name.
pub(crate) const SCHEDULES: Table<Hash, ScheduleRecord> = Table::new(b'S');
/// By the hash of the kind and the subject.
pub(crate) const ALERTS: Table<Hash, Alert> = Table::new(b'!');
/// The changes of alerts that the webhook has yet to take, oldest first.
pub(crate) const NOTICES: Table<JobId, Notice> = Table::new(b'N');
/// The jobs that have ended, and are in no period yet.
pub(crate) const UNROLLED: Table<JobId, JobId> = Table::new(b'n');
/// By their length and start, in seconds, and by the hash of their user's name, or of none for the whole fleet.
pub(crate) const PERIODS: Table<((u64, u64), Hash), covey_stats::Period> = Table::new(b'p');
// Raft keeps its own position under `#`.

#[derive(Serialize, Deserialize)]
pub(crate) struct ClusterMeta {
    pub(crate) authority: Authority,
    pub(crate) epoch: u64,
    /// Each host's own is derived from it.
    pub(crate) secret: ByteArray<32>,
    /// The one that went with the old CA, until that is retired.
    pub(crate) earlier_secret: Option<ByteArray<32>>,
    /// When the CA was last replaced.
    pub(crate) rotated_ms: UnixMs,
    /// In PEM. Every master writes it to its `admin.toml`.
    pub(crate) admin_key: String,
    pub(crate) last_master: u32,
    pub(crate) removed: Vec<u32>,
    /// The masters that the last promotion replaced, with their addresses.
    pub(crate) deposed: Vec<(u32, String)>,
    /// No new host gets a lower number.
    pub(crate) first_free_host: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MasterRecord {
    pub(crate) number: u32,
    pub(crate) name: String,
    pub(crate) key: Key,
    pub(crate) contact: MasterContact,
    pub(crate) is_standby: bool,
    pub(crate) is_leaving: bool,
}

/// How much history there is, and how much has been forgotten.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) job_bytes: u64,
    pub(crate) audit_bytes: u64,
    /// A job with an id up to this may have been forgotten, in whole or in part.
    pub(crate) horizon: u64,
    /// Every job up to this one has been, but for the stragglers, which ended later.
    pub(crate) swept: u64,
    pub(crate) stragglers: Vec<JobId>,
    /// The last audit record that has been forgotten.
    pub(crate) audit_base: AuditHead,
    /// The time by which ages were last judged, or zero. It does not follow a clock that leaps ahead.
    #[serde(default)]
    pub(crate) aged_until_ms: UnixMs,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TopologyRecord {
    /// Zero until a topology is first applied.
    pub(crate) version: u64,
    pub(crate) text: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct HostRecord {
    pub(crate) id: HostId,
    pub(crate) name: String,
    pub(crate) key: Key,
    pub(crate) sealing_key: ByteArray<32>,
    /// When its newest certificate expires.
    pub(crate) certified_ms: UnixMs,
    pub(crate) labels: BTreeMap<String, String>,
    /// Absent until it first connects.
    pub(crate) contact: Option<Contact>,
    /// The facts that last, as of the host's latest connection. Each is a line of `KEY=VALUE`.
    #[serde(default)]
    pub(crate) facts: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TokenRecord {
    pub(crate) hash: ByteArray<32>,
    pub(crate) is_for_master: bool,
    pub(crate) uses_left: u32,
    pub(crate) expires_ms: UnixMs,
    pub(crate) names: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobRecord {
    pub(crate) id: JobId,
    pub(crate) kind: JobKind,
    pub(crate) description: String,
    pub(crate) user: String,
    pub(crate) created_ms: UnixMs,
    pub(crate) hosts: u32,
    /// The same for each of a user's transfers between two paths as one OS user. A dry run has its own.
    pub(crate) command: ByteArray<32>,
    pub(crate) patience: Timeouts,
    pub(crate) halt: Option<StopReason>,
    /// How much input had come when this was written.
    pub(crate) input_bytes: u64,
    pub(crate) input_end: Option<InputEnd>,
    pub(crate) summary: Option<Summary>,
    pub(crate) ended_ms: Option<UnixMs>,
    /// Absent if it needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) approval: Option<Approval>,
    /// About what all its rows come to, once it has ended.
    pub(crate) size_bytes: u64,
    /// Its key among the submissions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) submission: Option<ByteArray<32>>,
    /// The host that is its source or sink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) end: Option<HostId>,
    /// The hash of the list of files that a push's source gave, or that it must give again for a retry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) listing: Option<ByteArray<32>>,
    /// Hosts have had that list from an earlier job, which this one retries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) listing_of: Option<JobId>,
    /// The earlier job whose input it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) input_of: Option<JobId>,
    /// It was unfinished in a copy that was restored or promoted, so hosts may have done more than this says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_inherited: bool,
    /// And it has not been continued since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_suspended: bool,
    /// The master is its source or sink.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_on_master: bool,
    /// The flow of which it is a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) step_of: Option<JobId>,
    /// The first run of the flow that it resumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resumes: Option<JobId>,
    /// The run that has taken it up, after which a second would repeat steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resumed_by: Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) verdict: Option<FlowOutcome>,
}

impl JobRecord {
    /// It has ended, and all went well.
    pub(crate) fn is_ok(&self) -> bool {
        match &self.verdict {
            Some(verdict) => verdict.flow == covey_report::StepStatus::Ok,
            None => self.summary.is_some_and(|it| it.ok == it.total()),
        }
    }

    pub(crate) fn new(
        id: JobId,
        kind: JobKind,
        description: String,
        user: &str,
        hosts: u32,
    ) -> Self {
        Self {
            id,
            kind,
            description,
            user: user.into(),
            // Ids never go back, and so stay ahead of a clock that has been put back.
            created_ms: id.created_ms().min(covey_base::unix_ms()),
            hosts,
            command: [0; 32].into(),
            patience: Timeouts { limit_ms: None, wait_ms: 0, lost_after_ms: 0, read_only: false },
            halt: None,
            input_bytes: 0,
            input_end: None,
            summary: None,
            ended_ms: None,
            approval: None,
            size_bytes: 0,
            submission: None,
            end: None,
            listing: None,
            listing_of: None,
            input_of: None,
            is_inherited: false,
            is_suspended: false,
            is_on_master: false,
            step_of: None,
            resumes: None,
            resumed_by: None,
            verdict: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FlowPlan {
    pub(crate) job: JobId,
    /// That of the client which serves its steps, if one stays.
    pub(crate) key: Option<Key>,
    /// Those that the need for approval has been judged by.
    pub(crate) hosts: BTreeSet<HostId>,
    pub(crate) schedule: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ScheduleRecord {
    pub(crate) name: String,
    pub(crate) user: String,
    pub(crate) cron: String,
    pub(crate) tz: String,
    pub(crate) grace_ms: u64,
    pub(crate) job: StoredRequest,
    /// False for a schedule that covey 0.1 stored, whose `--exclude` patterns were written for another syntax.
    #[serde(default)]
    pub(crate) has_rsync_patterns: bool,
    pub(crate) is_paused: bool,
    /// The first time that has not been seen to.
    pub(crate) next_ms: Option<UnixMs>,
    pub(crate) running: Option<JobId>,
    /// Newest first.
    pub(crate) runs: Vec<ScheduledRun>,
}

impl ScheduleRecord {
    pub(crate) fn key(&self) -> Hash {
        blake3::hash(self.name.as_bytes())
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Approval {
    Awaited,
    By(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct UserRecord {
    pub(crate) id: u32,
    pub(crate) name: String,
    /// That of the one profile that counts.
    pub(crate) key: Option<Key>,
    pub(crate) rights: Vec<Right>,
    pub(crate) limits: UserLimits,
    pub(crate) revoked: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BearerRecord {
    pub(crate) hash: ByteArray<32>,
    pub(crate) user: u32,
    pub(crate) expires_ms: UnixMs,
    #[serde(default)]
    pub(crate) purpose: Purpose,
}

/// What a bearer token is good for.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    #[default]
    Api,
    /// Only to be exchanged, once, for a session's.
    Login,
    Session,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ProposalRecord {
    pub(crate) id: JobId,
    pub(crate) user: String,
    pub(crate) proposal: Proposal,
}

/// A change that can alter who may do what, or how jobs travel.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Proposal {
    Grant { user: String, request: GrantRequest },
    Labels(LabelRequest),
    Group(Group),
    RemoveGroup(String),
    Topology(TopologyRequest),
    Rules(Rules),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Submission {
    pub(crate) request_hash: ByteArray<32>,
    pub(crate) answer: covey_api::Submitted,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) job: JobId,
    /// The very bytes that grants name by hash.
    pub(crate) spec: ByteBuf,
    pub(crate) pace: Pace,
    /// In the order in which they start.
    pub(crate) hosts: Vec<HostId>,
    /// Those of them that were offline at the submission.
    pub(crate) absent: Vec<HostId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LeftOut {
    pub(crate) hosts: Vec<HostId>,
    /// Their names at the submission, as one set.
    pub(crate) set: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Wave {
    pub(crate) started_ms: UnixMs,
    pub(crate) hosts: Vec<HostId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ResultRecord {
    pub(crate) id: HostId,
    pub(crate) result: HostResult,
    /// Absent for the root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) zone: Option<String>,
}

impl ResultRecord {
    pub(crate) fn zone(&self) -> &str {
        self.zone.as_deref().unwrap_or(covey_hosts::ROOT_ZONE)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) id: JobId,
    pub(crate) alert: Alert,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Lost {
    pub(crate) host: HostId,
    pub(crate) started_ms: UnixMs,
    pub(crate) late: Option<HostResult>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SealRecord {
    pub(crate) body: ByteBuf,
    pub(crate) seals: Vec<(HostId, ByteBuf)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Work {
    pub(crate) job: JobId,
    /// Its number among the job's results. A transfer's end has none.
    pub(crate) result: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_pull: bool,
}
