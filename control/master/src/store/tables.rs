//! Every table, with the byte that starts its keys. Raft keeps its own position under `#`, and the
//! files' two tables are `f` and `F`.

use blake3::Hash;
use covey_api_types::{AuditHead, AuditRecord};
use covey_flow::LogEntry;
use covey_spec::StoredRequest;
use covey_stats::Period;
use covey_types::{HostId, JobId};

use super::records::*;
use super::table::Table;

pub const CLUSTER_META: Table<(), ClusterMeta> = Table::new(b'c');
pub const MASTERS: Table<u32, MasterRecord> = Table::new(b'm');
pub const HISTORY: Table<(), History> = Table::new(b'H');
pub const TOPOLOGY: Table<(), TopologyRecord> = Table::new(b'z');

pub const HOSTS: Table<HostId, HostRecord> = Table::new(b'h');
/// The number and name of each revoked host. A number is never used again.
pub const REVOKED: Table<HostId, (HostId, String)> = Table::new(b'x');
/// The IPs that each revoked host had, which stored sets may still name.
pub const REVOKED_IPS: Table<HostId, Vec<String>> = Table::new(b'X');
/// Keyed by the hash of the name.
pub const GROUPS: Table<Hash, GroupRecord> = Table::new(b'g');
/// Keyed by the hash of the secret, which itself is kept nowhere.
pub const JOIN_TOKENS: Table<Hash, JoinTokenRecord> = Table::new(b't');

pub const JOBS: Table<JobId, JobRecord> = Table::new(b'j');
/// Keyed by the hash of the user and the idempotency key.
pub const SUBMISSIONS: Table<Hash, Submission> = Table::new(b'k');
pub const UNFINISHED_JOBS: Table<JobId, UnfinishedJob> = Table::new(b'u');
/// What each job was submitted as, without the choice of hosts.
pub const REQUESTS: Table<JobId, StoredRequest> = Table::new(b'q');
/// The hosts that `skip_offline` left out of a job.
pub const LEFT_OUT: Table<JobId, LeftOut> = Table::new(b'O');
/// The hosts that a job waited for and that came back, and those on which it queued behind such a job.
pub const BACKLOG: Table<(JobId, HostId), HostId> = Table::new(b'b');
/// The hosts that were granted a job together, keyed by the first of them.
pub const WAVES: Table<(JobId, HostId), Wave> = Table::new(b'w');
/// A job's results, numbered in the order in which they came.
pub const RESULTS: Table<(JobId, u32), ResultRecord> = Table::new(b'r');
/// A row for each lost host, which is filled in if its result comes after all.
pub const LOST: Table<(JobId, HostId), LostHost> = Table::new(b'l');
/// A job's sealed secrets, keyed by the first host of each batch. They go when the job ends.
pub const SEALS: Table<(JobId, HostId), SealRecord> = Table::new(b's');
/// Each host's part in each job but pings, to compare with the host's journal.
pub const HOST_JOBS: Table<(HostId, JobId), HostJob> = Table::new(b'W');
/// The mismatches between journals and the store that the audit log already has.
pub const MISMATCHES: Table<(JobId, HostId), ()> = Table::new(b'M');
/// Each upload's artifact, and which master has it as a file, keyed by the user and the hash of the path. Without this
/// table, a master that leads again would push an upload that has since been replaced.
pub const UPLOADS: Table<(u32, Hash), UploadRecord> = Table::new(b'D');

pub const UNFINISHED_FLOWS: Table<JobId, UnfinishedFlow> = Table::new(b'L');
pub const FLOW_LOG: Table<(JobId, u32), LogEntry> = Table::new(b'e');
/// Keyed by the hash of the name.
pub const SCHEDULES: Table<Hash, ScheduleRecord> = Table::new(b'S');

/// Keyed by the hash of the name.
pub const ARTIFACT_NAMES: Table<Hash, ArtifactName> = Table::new(b'Y');
pub const ARTIFACTS: Table<JobId, ArtifactRecord> = Table::new(b'V');
/// The hosts that keep artifacts. With none, the masters do.
pub const KEEPERS: Table<(), Vec<HostId>> = Table::new(b'K');
pub const SYNCS: Table<JobId, SyncRecord> = Table::new(b'y');
pub const SYNC_HOSTS: Table<(JobId, HostId), SyncHostRecord> = Table::new(b'Z');
/// The hosts that have left a sync, or whose sync was removed, before its command had succeeded. Keyed by [`SyncRecord::key`].
pub const OWED_COMMANDS: Table<(JobId, HostId), HostId> = Table::new(b'd');

pub const WORKLOADS: Table<WorkloadId, WorkloadRecord> = Table::new(b'G');
pub const VERSIONS: Table<(WorkloadId, u32), VersionRecord> = Table::new(b'E');
pub const INSTANCES: Table<JobId, InstanceRecord> = Table::new(b'I');
pub const ASSIGNMENT_LEAD: Table<(), AssignmentLead> = Table::new(b'J');

pub const USERS: Table<u32, UserRecord> = Table::new(b'U');
/// Keyed by the hash of the token, which itself is kept nowhere.
pub const BEARERS: Table<Hash, BearerRecord> = Table::new(b'B');
pub const RULES: Table<(), RulesRecord> = Table::new(b'R');
/// Keyed by [`SecretRecord::key_of`].
pub const SECRETS: Table<Hash, SecretRecord> = Table::new(b'C');
/// The key that encrypts the values of [`SECRETS`]. It is drawn when the first is stored.
pub const SECRETS_KEY: Table<(), covey_types::CipherKey> = Table::new(b'Q');
/// The changes that wait for a second person.
pub const PROPOSALS: Table<JobId, ProposalRecord> = Table::new(b'P');
/// The audit log alone is stored as the API's types, since clients check its hashes over those very fields.
pub const AUDIT: Table<u64, AuditRecord> = Table::new(b'a');
/// The hosts that a record is about, for those that submit a job or change hosts.
pub const AUDIT_HOSTS: Table<u64, AuditedHosts> = Table::new(b'T');
/// Keyed by a term's hash and a job's id or a record's number, which is also the value.
pub const INDEX: Table<(u64, u64), u64> = Table::new(b'i');
/// The audit log's last number and hash, which show records that are missing from its end.
pub const AUDIT_HEAD: Table<(), AuditHead> = Table::new(b'A');

/// Keyed by the hash of the kind and the subject.
pub const ALERTS: Table<Hash, AlertRecord> = Table::new(b'!');
/// The changes of alerts that the webhook has yet to take, oldest first.
pub const WEBHOOK_QUEUE: Table<JobId, WebhookMessage> = Table::new(b'N');
/// The jobs that have ended, and are not yet counted in any period.
pub const PENDING_ROLLUP: Table<JobId, JobId> = Table::new(b'n');
pub const PERIODS: Table<PeriodKey, Period> = Table::new(b'p');

/// A period's length and start, in seconds, and the hash of its user's name, which is empty for the fleet.
pub type PeriodKey = ((u64, u64), Hash);
