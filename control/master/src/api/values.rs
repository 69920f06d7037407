//! The parts of requests and replies that are not bodies of the HTTP API.

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{
    AuditHead, GrantRequest, Group, Hop, InputState, LabelRequest, Pending, Rules, TopologyRequest,
};
use covey_hosts::MasterContact;
use covey_report::{Paused, TransferProgress, Waiting};
use covey_spec::{ArtifactId, JobKind};
use covey_stats::Tally;
use covey_types::{CipherKey, HostId, JobId, Key, Timestamp};
use covey_wire::HostSecret;
use serde::Serialize;

use super::effect::JobUpdate;
use crate::store::{AuthorityRecord, FileId, FileRecord};

/// A change that can alter who may do what, or how jobs travel. Approvers and the audit log get its JSON.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Proposal {
    Grant {
        user: String,
        request: GrantRequest,
    },
    Labels(LabelRequest),
    Group(Group),
    RemoveGroup(String),
    Topology(TopologyRequest),
    Rules(Rules),
    Quota(covey_api_types::QuotaRequest),
    RemoveQuota {
        user: String,
        priority: covey_workload::Priority,
    },
    /// A change of a workload that needs a second person. Only the master makes such a proposal.
    Workload(crate::store::WorkloadChange),
}

/// The kinds of audit record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AuditAction {
    Submit,
    /// A job was cancelled, held back or continued, or a schedule was run or missed.
    Control,
    Propose,
    Approve,
    Reject,
    Change,
    User,
    Login,
    Enrol,
    Refusal,
    Security,
    Mismatch,
}

impl AuditAction {
    /// The action as the audit log shows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Submit => "submit",
            Self::Control => "steer",
            Self::Propose => "propose",
            Self::Approve => "approve",
            Self::Reject => "reject",
            Self::Change => "change",
            Self::User => "user",
            Self::Login => "login",
            Self::Enrol => "enrol",
            Self::Refusal => "refusal",
            Self::Security => "security",
            Self::Mismatch => "mismatch",
        }
    }
}

/// On what grounds a member asks for a certificate. A join token is named by the hash of its secret.
#[derive(Clone, Debug)]
pub enum EnrolClaim {
    NewHost { token: blake3::Hash, name: String, sealing_key: Key },
    NewMaster { token: blake3::Hash, name: String, is_standby: bool, contact: MasterContact },
    Host(HostId),
    User(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Host(HostId),
    Master(u32),
    User(u32),
}

/// The driver is to issue this certificate for the request's key. A daemon's must last for
/// [`crate::Config::certificate_lifetime`] from `issued_at`.
#[derive(Clone, Debug)]
pub struct CertificateOrder {
    pub subject: Subject,
    pub name: String,
    pub authority: AuthorityRecord,
    pub issued_at: Timestamp,
    /// The secret that a host shares with the masters.
    pub secret: Option<HostSecret>,
}

#[derive(Clone, Debug)]
pub struct CaStatus {
    pub authority: AuthorityRecord,
    /// The online hosts whose certificates are of an earlier generation, as a set.
    pub behind: Option<String>,
}

/// A join token or a bearer token that has been stored. Only the driver knows its secret.
#[derive(Clone, Debug)]
pub struct IssuedToken {
    /// The name of a bearer token's user. Empty for a join token.
    pub user: String,
    pub uses: u32,
    pub expires_at: Timestamp,
}

/// What waits for approval. The texts of `pending.files` are empty: the driver reads them from the store.
#[derive(Clone, Debug)]
pub struct PendingApproval {
    pub pending: Pending,
    /// Where the store has each of `pending.files`.
    pub stored: Vec<FileId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobControl {
    /// With `force`, a flow's `finally` is stopped too.
    Cancel { force: bool },
    /// Start no more hosts.
    Hold,
    /// End the pause of this name, or with no name the job's first.
    Continue { pause: Option<String> },
}

/// What the store does not show of a job or a flow.
#[derive(Clone, Debug)]
pub struct LiveJob {
    /// The running hosts and the waiting ones, as sets.
    pub running: Option<String>,
    pub waiting: Option<String>,
    pub waiting_for: Vec<Waiting>,
    pub progress: Option<TransferProgress>,
    pub input: InputState,
    /// The hosts that have started the job and are now offline, as a set.
    pub out_of_contact: Option<String>,
    /// The name of the pause that it is in.
    pub pause: Option<String>,
}

/// How a job or a flow stood when a client began to follow it.
#[derive(Clone, Debug)]
pub struct FollowStart {
    /// Whether [`JobUpdate`]s will follow. If not, the job has ended, or never was.
    pub is_live: bool,
    pub paused: Option<Paused>,
    /// The hosts that the request's set selects, if it has one.
    pub hosts: Option<BTreeSet<HostId>>,
    /// The host that has each of the request's names, in their order.
    pub named: Vec<Option<HostId>>,
    /// All that is known of the running hosts' output, if the request asked for it.
    pub output: Vec<JobUpdate>,
}

/// A job's stdin while it takes more bytes.
#[derive(Clone, Debug)]
pub struct OpenInput {
    pub file: FileId,
    /// How much of it is durable.
    pub stored_bytes: u64,
    /// The furthest offset that a host has asked for. `None` while the job waits for approval, which
    /// needs all of the input.
    pub requested: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// The live hops from the master down. Each has been sent an echo.
    pub hops: Vec<(HostId, Hop)>,
    /// Why the hops stop short of the host, if they do.
    pub error: Option<String>,
}

/// How things stood when a host was asked for its journal.
#[derive(Clone, Debug)]
pub struct JournalAsked {
    /// The key that must have signed the answer.
    pub key: Key,
    /// The jobs in which the host had no result yet. The store has its result in any other.
    pub open: BTreeSet<JobId>,
    pub last_job: Option<JobId>,
}

#[derive(Clone, Debug)]
pub enum PutTarget {
    /// `reference` is `NAME:VERSION`.
    Version { reference: String, copies: Option<u32> },
    /// One of the caller's uploads by the API.
    Upload { path: String },
}

/// What the leader has drawn for an artifact that is about to be put.
#[derive(Clone, Copy, Debug)]
pub struct PutKeys {
    pub id: ArtifactId,
    pub family: u64,
    pub payload_key: CipherKey,
}

/// How an artifact stands with its keepers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Copies {
    Enough,
    /// A keeper is making a copy.
    Coming,
    /// With `is_final`, there would be too few even if every keeper were in touch.
    Short {
        copies: u32,
        cause: String,
        is_final: bool,
    },
}

/// One step of forgetting old history. A worker chooses the steps by reading the store.
#[derive(Clone, Debug)]
pub enum RetentionStep {
    /// Note the time by which ages were judged.
    AgedUntil(Timestamp),
    /// Sweep past a job that is old but has not ended, or has ended only lately.
    PassOver(JobId),
    /// Note that jobs up to this one may be forgotten in part. It comes before any of their rows go.
    RaiseHorizon(JobId),
    ForgetHostJobs(Vec<(HostId, JobId)>),
    /// Forget these jobs and all between them, which have all ended.
    ForgetJobs {
        first: JobId,
        last: JobId,
        submissions: Vec<blake3::Hash>,
        index_keys: Vec<(u64, u64)>,
        size_bytes: u64,
    },
    /// Forget the audit records up to the one that `base` names.
    ForgetAudit {
        base: AuditHead,
        index_keys: Vec<(u64, u64)>,
        size_bytes: u64,
    },
    /// Forget these files, but for those that a job needs or that have been used again meanwhile.
    ForgetFiles(Vec<FileRecord>),
}

/// The fleet's figures, for the leader's metrics. Counters start when the lead does.
#[derive(Clone, Debug)]
pub struct FleetMetrics {
    pub zones: Vec<ZoneMetrics>,
    /// Jobs, flows and the steps of flows.
    pub running_jobs: usize,
    pub totals: BTreeMap<JobKind, Tally>,
    pub refusals: u64,
    pub security_events: u64,
    /// Every kind of alert, with how many fire.
    pub alerts: Vec<(&'static str, usize)>,
    pub workloads: Vec<covey_api_types::WorkloadInfo>,
}

#[derive(Clone, Debug)]
pub struct ZoneMetrics {
    pub name: String,
    pub hosts: OnlineCount,
    pub relays: OnlineCount,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct OnlineCount {
    pub online: usize,
    pub offline: usize,
}

/// The fleet as one user sees it, for `covey status`.
#[derive(Clone, Copy, Debug)]
pub struct FleetCounts {
    pub hosts: OnlineCount,
    /// Zero but for an admin.
    pub relays: OnlineCount,
    pub running_jobs: usize,
    pub firing_alerts: usize,
    pub pending: usize,
}

/// How long tasks wait for a client whose connection has broken. A client tries to reconnect for as long by default.
pub const REATTACH_MS: u64 = 30_000;

/// What a user asks to have done to a workload that exists.
#[derive(Clone, Copy, Debug)]
pub enum WorkloadControl {
    Scale(u32),
    Rollback(Option<u32>),
    Restart(Option<u32>),
    /// Runs a batch's failed indices again.
    Retry,
    Stop,
}

/// The log of one task of one instance.
#[derive(Clone, Debug)]
pub struct LogSource {
    pub instance: JobId,
    pub task: String,
    pub index: u32,
    pub host: HostId,
    pub host_name: String,
    pub has_ended: bool,
}

/// What a follower of a batch's output has yet to hear.
#[derive(Clone, Debug)]
pub struct BatchLogs {
    /// The batch's revision. It changes when the batch is run afresh, and the list of logs then starts again.
    pub revision: JobId,
    /// A log is listed once it has output, and again when its instance has ended.
    pub sources: Vec<LogSource>,
    /// The batch has ended, or has stopped.
    pub is_over: bool,
}
