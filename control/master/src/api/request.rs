//! What the API's handlers and the leader's workers can ask of the core.
//!
//! A command is answered only once all that has been decided so far is durable, also when it fails.
//! A query is answered without waiting for a commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use covey_api_types::{
    Affected, Alert, ArtifactInfo, ArtifactTicket, BearerRequest, DrainRequest, Group, HostInfo,
    HostInstance, HostSearch, InputState, KeeperInfo, MasterInfo, Mismatch, Page, Pending,
    Recipients, RevokeRequest, Revoked, Rules, ScheduleInfo, ScheduleRequest, SealBatch, Sharing,
    Submitted, SyncHost, SyncInfo, SyncRequest, TerminalRoute, TokenRequest, TopologyInfo,
    UserInfo,
};
use covey_api_types::{
    Capacity, DeployRequest, Deployed, Endpoints, InstanceInfo, QuotaInfo, SecretInfo, SecretSet,
    VersionInfo, Why, WorkloadInfo,
};
use covey_hosts::MasterContact;
use covey_spec::{ArtifactContent, ArtifactId, JobRequest, SecretString};
use covey_stats::Period;
use covey_tree::topology::Topology;
use covey_types::{HostId, JobId, Key};
use covey_wire::{FromEndpoint, InputEnd};
use serde_json::Value;

use super::caller::Caller;
use super::effect::JobUpdate;
use super::input::ClientId;
use super::parsed_topology::ParsedTopology;
use super::values::*;

use crate::store::{AuthorityRecord, FileId, PeriodKey, SealedArtifact, UserRecord};

/// Ties a request to the type of its answer, so that a driver can offer one typed call for all of them.
pub trait Ask: Into<Request> {
    type Answer;

    /// Returns `None` if `reply` answers another kind of request.
    fn answer(reply: Reply) -> Option<Self::Answer>;
}

/// Defines each request's struct, the enums [`Command`], [`Query`] and [`Reply`], and [`Ask`].
macro_rules! requests {
    ($($group:ident {$(
        $(#[$doc:meta])*
        $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty),* $(,)? } -> $answer:ty;
    )*})*) => {
        #[derive(Debug)]
        #[expect(clippy::large_enum_variant, reason = "an input has it in a box")]
        pub enum Request { $($group($group)),* }

        #[derive(Debug)]
        pub enum Reply { $($($name($answer),)*)* }

        $(
            #[derive(Debug)]
            #[allow(clippy::large_enum_variant, reason = "an input has it in a box")]
            pub enum $group { $($name($name)),* }

            $(
                $(#[$doc])*
                #[derive(Clone, Debug)]
                pub struct $name { $($(#[$field_doc])* pub $field: $kind),* }

                impl From<$name> for Request {
                    fn from(request: $name) -> Self {
                        Self::$group($group::$name(request))
                    }
                }

                impl Ask for $name {
                    type Answer = $answer;

                    fn answer(reply: Reply) -> Option<$answer> {
                        if let Reply::$name(answer) = reply { Some(answer) } else { None }
                    }
                }
            )*
        )*
    };
}

requests! {
    Command {
        /// Submits a job or a flow.
        Submit {
            caller: Caller,
            request: JobRequest,
            idempotency_key: Option<Vec<u8>>,
            /// Why this master cannot send the upload that a push with `on_master` names.
            upload_error: Option<String>,
        } -> Submitted;
        /// Cancels, holds or continues a job or a flow. The driver has checked that the caller owns it.
        ControlJob { caller: Caller, job: JobId, control: JobControl } -> Affected;
        /// Cancels a job, or a flow's running steps, on the hosts of a set. The driver has checked that the caller owns it.
        CancelHosts { caller: Caller, job: JobId, set: String } -> Affected;
        /// Changes the limit of a transfer, or of a flow's running ones. The driver has checked that the caller owns it.
        SetRate { caller: Caller, job: JobId, bytes_per_second: Option<u64> } -> Affected;
        /// Takes a batch of sealed secrets, if there is one, and names the hosts for the next. The driver
        /// has checked the length of each seal.
        ExchangeSeals { caller: Caller, job: JobId, batch: Option<SealBatch> } -> Recipients;
        /// A message from the client that is a transfer's source or sink.
        EndpointMessage { caller: Caller, job: JobId, message: FromEndpoint } -> ();
        /// Adds bytes at the end of a job's stdin. The answer is `None` if the input has grown past
        /// `offset`, so that these bytes must first be compared with it.
        AppendInput { job: JobId, offset: u64, bytes: Bytes, end: Option<InputEnd> } -> Option<InputState>;
        /// No more of a job's stdin will come, and its tasks must never see it end.
        CutInput {
            job: JobId,
            reason: String,
            /// Forget what has been stored as soon as the job has ended.
            discard: bool,
        } -> InputState;
        /// Stores one part of a script. Parts come in order, and the last makes it usable by this user.
        StoreScript { user: u32, file: FileId, size_bytes: u64, offset: u64, bytes: Vec<u8> } -> ();

        /// Makes a change, or keeps it for approval and fails with the code `awaiting_approval`. The answer
        /// is the body for the kind of change.
        Propose { caller: Caller, proposal: Proposal, topology: Option<ParsedTopology> } -> Value;
        /// `topology` is for a proposal that applies one.
        Approve { caller: Caller, id: JobId, topology: Option<ParsedTopology> } -> PendingApproval;
        Reject { caller: Caller, id: JobId } -> Pending;

        AddSchedule { caller: Caller, request: ScheduleRequest } -> ScheduleInfo;
        RemoveSchedule { caller: Caller, name: String } -> ScheduleInfo;
        PauseSchedule { caller: Caller, name: String, is_paused: bool } -> ScheduleInfo;
        RunSchedule { caller: Caller, name: String } -> Submitted;

        /// Checks that the caller may put this, and draws what a new artifact needs.
        BeginPut { caller: Caller, target: PutTarget } -> PutKeys;
        /// The artifact is whole in this master's store. The answer is the one to ask [`CountCopies`] about, and then to finish or abandon.
        OfferPut { caller: Caller, target: PutTarget, sealed: SealedArtifact } -> ArtifactId;
        FinishPut { caller: Caller, id: ArtifactId } -> ArtifactInfo;
        /// Changes nothing if the put has been finished.
        AbandonPut { id: ArtifactId } -> ();
        TagArtifact { caller: Caller, reference: String, tag: String, from: Option<String> } -> ArtifactInfo;
        ShareArtifact { caller: Caller, name: String, sharing: Sharing } -> Sharing;
        /// Removes a tag, a version, or a name with all its versions. The answer has the versions that have gone.
        RemoveArtifact { caller: Caller, reference: String } -> Vec<ArtifactInfo>;
        /// Without a set, the masters are the keepers.
        SetKeepers { caller: Caller, set: Option<String> } -> Vec<KeeperInfo>;
        AddSync { caller: Caller, request: SyncRequest } -> SyncInfo;
        RemoveSync { caller: Caller, name: String } -> SyncInfo;
        PauseSync { caller: Caller, name: String, is_paused: bool } -> SyncInfo;

        /// This and the next fail with the code `awaiting_approval` if the change is kept for a second person.
        Deploy { caller: Caller, request: DeployRequest } -> Deployed;
        ControlWorkload { caller: Caller, name: String, control: WorkloadControl } -> Deployed;
        PromoteWorkload { caller: Caller, name: String, pause: Option<String> } -> WorkloadInfo;
        RemoveWorkload { caller: Caller, name: String } -> WorkloadInfo;
        SetSecret { caller: Caller, name: String, value: SecretString } -> SecretSet;
        RemoveSecret { caller: Caller, name: String } -> SecretInfo;

        /// With a `key`, which the driver has found valid, it also orders the user's certificate.
        AddUser { caller: Caller, name: String, key: Option<Key> } -> (UserInfo, Option<CertificateOrder>);
        RevokeUser { caller: Caller, name: String } -> UserInfo;
        /// Shuts out every copy of `admin.toml`, in favour of this new key pair.
        ResetAdmin { key_pem: String, public_key: Key } -> ();
        /// `token` is the hash of a new token, in this request and in the next two.
        CreateBearer { caller: Caller, user: String, request: BearerRequest, token: blake3::Hash } -> IssuedToken;
        /// Makes the token of a link to the console.
        CreateLogin { caller: Caller, token: blake3::Hash } -> IssuedToken;
        /// Exchanges the token of a link for that of a session.
        OpenSession { caller: Caller, login: blake3::Hash, token: blake3::Hash } -> IssuedToken;
        CloseSession { session: blake3::Hash } -> ();

        /// `token` is the hash of a new token's secret.
        CreateJoinToken { caller: Caller, request: TokenRequest, token: blake3::Hash } -> IssuedToken;
        /// The driver has seen proof that the asker holds `key`.
        Enrol { claim: EnrolClaim, key: Key } -> CertificateOrder;
        RevokeHosts { caller: Caller, request: RevokeRequest } -> Revoked;
        DrainHosts { caller: Caller, request: DrainRequest } -> Affected;
        /// The answer counts only the hosts that were drained.
        UndrainHosts { caller: Caller, set: String } -> Affected;

        /// Begins a rotation. `next` is the current authority after the driver has rotated it.
        RotateCa { caller: Caller, next: AuthorityRecord, fingerprint: String, secret: [u8; 32] } -> CaStatus;
        /// Ends a rotation. `fingerprint` is the current CA's, for the audit log.
        RetireCa {
            caller: Caller,
            force: bool,
            fingerprint: String,
            /// A master that may not have applied all that has been committed.
            lagging_master: Option<String>,
        } -> CaStatus;
        /// `masters` have just been asked whether they are there.
        RemoveMaster { caller: Caller, name: String, masters: Vec<MasterInfo> } -> MasterInfo;
        /// This master has left Raft's membership.
        ForgetMaster { number: u32 } -> ();
        /// This master has other addresses now, or may have.
        MoveMaster { number: u32, contact: MasterContact } -> ();
        /// Checks that the caller may take a backup, and audits it.
        AuthorizeBackup { caller: Caller } -> ();

        /// Finishes the put of an upload. Without an artifact, this master alone has it. `detail` is for the audit log.
        RecordUpload { caller: Caller, path: String, artifact: Option<ArtifactId>, detail: String } -> ();
        /// This master has made an upload's files again, from its artifact.
        AdoptUpload { user: u32, path: String } -> ();
        /// Forgets these uploads, and their artifacts. Each is a user's number and a path.
        ForgetUploads { uploads: Vec<(u32, String)> } -> ();

        /// A connection's first request as this user.
        AuditLogin { user: Arc<UserRecord>, detail: String } -> ();
        /// A request was refused for who made it.
        AuditRefusal {
            actor: String,
            /// The user or the address to count the refusal against. `None` if it is no sign of an attack.
            source: Option<String>,
            detail: String,
        } -> ();
        /// Asks a host for the page of its journal that follows `after`. `None` if the host is offline.
        /// The page comes as an effect under `id`, perhaps before this answer.
        AskForJournal { host: HostId, id: u64, after: JobId } -> Option<JournalAsked>;
        /// What a host's journal and the store disagree on, which may be nothing.
        RecordMismatches { host: HostId, mismatches: Vec<Mismatch> } -> ();
        /// A host that was online did not give a journal that could be checked.
        RecordUnchecked { host: HostId, error: String } -> ();

        ForgetHistory { step: RetentionStep } -> ();
        /// Takes ended jobs out of the rollup's queue, in the commit that counts them in these periods.
        SaveRollup {
            jobs: Vec<JobId>,
            periods: Vec<(PeriodKey, Period)>,
            /// For each length of period, in seconds, the start of the oldest one to keep.
            oldest_kept: Vec<(u64, u64)>,
        } -> ();
        /// The webhook has taken this message, or will never get it.
        DequeueWebhook { id: JobId } -> ();
        /// Changes nothing. Its answer shows that all that was asked before it is durable.
        Barrier {} -> ();
        /// Like [`Barrier`], and makes sure that a commit has gone through in this second or the last.
        TestStore {} -> ();
    }

    Query {
        /// Asks only whether the loop is running.
        Ping {} -> ();
        /// Whether these filters test a fact that hosts may not yet have told this leader. A driver holds
        /// a submission back while they do.
        AwaitsFacts { filters: Vec<String> } -> bool;
        ShowJob { job: JobId } -> LiveJob;
        /// Returns those of the jobs and flows that are paused.
        PausedJobs { jobs: Vec<JobId> } -> BTreeSet<JobId>;
        /// A driver subscribes to the job's updates in the turn in which it passes this.
        FollowJob {
            job: JobId,
            /// A set whose output is wanted, and who asks for it.
            hosts: Option<(Caller, String)>,
            /// Names to look up.
            names: Vec<String>,
            with_output: bool,
        } -> FollowStart;
        /// All that is known of the running hosts' output, for a subscriber that has missed some.
        LiveOutput { job: JobId } -> Vec<JobUpdate>;
        /// Makes the caller the job's source or sink, until it is detached. The messages for it come as
        /// effects, perhaps before this answer.
        AttachEndpoint { caller: Caller, job: JobId, client: ClientId } -> ();
        /// Fails with a conflict unless the shell is running on a host that is online.
        RouteToTerminal { caller: Caller, job: JobId } -> TerminalRoute;
        /// Notes that the client which gives a job its stdin is still there. `None` if the input is closed.
        TouchInput { caller: Caller, job: JobId } -> Option<OpenInput>;
        ShowInput { job: JobId } -> InputState;

        /// What the caller has asked for, or could approve.
        ListPending { caller: Caller } -> Vec<PendingApproval>;
        ShowPending { caller: Caller, id: JobId } -> PendingApproval;
        ListSchedules { caller: Caller } -> Vec<ScheduleInfo>;
        ShowSchedule { caller: Caller, name: String } -> ScheduleInfo;

        /// Each version comes with the key to page by.
        ListArtifacts { caller: Caller, name: Option<String> } -> Vec<(String, ArtifactInfo)>;
        ShowArtifact { caller: Caller, reference: String } -> (ArtifactInfo, ArtifactContent);
        ShowSharing { caller: Caller, name: String } -> Sharing;
        /// The driver must hold the artifact for as long as the ticket's holder downloads it.
        IssueArtifactTicket { caller: Caller, reference: String } -> ArtifactTicket;
        CountCopies { id: ArtifactId } -> Copies;
        ListKeepers {} -> Vec<KeeperInfo>;
        ListSyncs { caller: Caller } -> Vec<SyncInfo>;
        ShowSync { caller: Caller, name: String } -> SyncInfo;
        ListSyncHosts { caller: Caller, name: String } -> Vec<SyncHost>;

        ListWorkloads { caller: Caller } -> Vec<WorkloadInfo>;
        ShowWorkload { caller: Caller, name: String } -> WorkloadInfo;
        /// The list ends with the index that brings it to `most` instances.
        ListInstances { caller: Caller, name: String, from_index: u32, most: usize } -> Vec<InstanceInfo>;
        /// The instances on one host, of the workloads that the caller owns.
        ListHostInstances { caller: Caller, host: String } -> Vec<HostInstance>;
        ListVersions { caller: Caller, name: String } -> Vec<VersionInfo>;
        ExplainWorkload { caller: Caller, name: String } -> Why;
        /// `None` if the endpoints still have the tag `unless`.
        ListEndpoints { caller: Caller, name: String, unless: Option<String> } -> Option<Endpoints>;
        ListLogs { caller: Caller, name: String, index: Option<u32> } -> Vec<LogSource>;
        /// `from` is how many sources the asker has had of `revision`. `None` if the workload is no batch.
        ListBatchLogs { caller: Caller, name: String, revision: JobId, from: usize } -> Option<BatchLogs>;
        ListSecrets { caller: Caller } -> Vec<SecretInfo>;
        /// All users' for an auditor, and else the caller's own.
        ListQuotas { caller: Caller } -> Vec<QuotaInfo>;
        SumCapacity { caller: Caller } -> Option<Capacity>;
        /// False if the host is offline. The chunk comes as an effect under `id`. The driver has the host from [`ListLogs`].
        AskForLog { host: HostId, id: u64, request: covey_wire::LogRequest } -> bool;

        SearchHosts { caller: Caller, search: HostSearch } -> Page<HostInfo>;
        /// The hosts of a set, or all hosts, whatever anyone's rights.
        NameHosts { set: Option<String> } -> Vec<(HostId, String)>;
        /// The hosts of a set whose history is searched, and any revoked ones that had the names in it. With no caller, all hosts can be seen.
        NameHostsInHistory { caller: Option<Caller>, set: String } -> BTreeMap<HostId, String>;
        ListGroups { caller: Caller } -> Vec<Group>;
        ShowTopology {} -> TopologyInfo;
        CurrentTopology {} -> Arc<Topology>;
        /// The echoes come as effects under `id`.
        TraceRoute { host: String, id: u64 } -> Route;

        /// Fails for a user who has been revoked.
        FindUser { name: String } -> Arc<UserRecord>;
        ShowRules {} -> Rules;
        ShowCa {} -> CaStatus;
        ListAlerts { caller: Caller } -> Vec<Alert>;
        CountFleet { caller: Caller } -> FleetCounts;
        ReadMetrics {} -> FleetMetrics;
        /// The load of relays and borders since this was last asked.
        TakeUtilization {} -> Period;
    }
}
