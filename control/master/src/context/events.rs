//! What subsystems tell each other, and themselves once a commit is durable or a time has come.

use covey_report::{FlowOutcome, Outcome};
use covey_spec::ArtifactId;
use covey_types::{HostId, JobId};

use crate::api::Effect;
use crate::store::{StoreId, SyncJob};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The earliest of a live job's deadlines.
    Job(JobId),
    Flow(JobId),
    Schedules,
    /// The oldest read of output that a host has not answered.
    OutputReads,
    /// Hosts must be told of a change of the topology, or of a relay's addresses.
    RefreshTree,
    /// Hosts have had their time to follow a change of the topology.
    SettleTree,
    EvaluateAlerts,
    /// The swarm of this artifact.
    Fetch(ArtifactId),
    Sync(JobId),
    Workload(JobId),
    /// Room has come free that waiting workloads may use.
    RetryPlacements,
    /// The drain of a host that some workload could use has run out.
    DrainEnded,
    /// Hosts are to be told of their instances, leases or names.
    Assignments,
}

pub(crate) enum Event {
    /// An effect that waited for a commit, and keeps its place among the events that did.
    Effect(Box<Effect>),
    /// A job goes on with something that waited for a commit.
    Job(JobId, JobEvent),
    /// A job's summary is durable. `flow` is the flow of which it was a step, and `sync` the sync that started it.
    JobEnded { job: JobId, flow: Option<JobId>, sync: Option<JobId> },
    /// It is handled in the commit that has the result.
    SyncResult(Box<SyncResult>),
    /// A tag or a version of this name has come to stand for another artifact.
    ArtifactMoved(String),
    /// The store shows that this daemon is not counted on to keep this artifact.
    KeeperReleased(ArtifactId, StoreId),
    /// The store no longer has this artifact, of which these daemons have copies.
    ArtifactRemoved(ArtifactId, Vec<StoreId>),
    /// What these messages say is durable, so they may go to these hosts.
    ToWorkloads(Vec<(Vec<HostId>, covey_wire::ToWorkloads)>),
    /// A flow has ended, and its summary is staged.
    FlowEnded { flow: JobId, schedule: Option<String>, outcome: FlowOutcome },
    /// A flow's summary is durable.
    FlowStored(JobId),
    /// The store has this idempotency key.
    SubmissionStored(blake3::Hash),
    /// A change of the masters is durable.
    MastersStored,
    /// A change of the CA is durable.
    AuthorityStored,
    /// A change of the topology is durable.
    TopologyStored,
    /// Hosts may be in other zones now, and zones may have other numbers or relays.
    ZonesChanged,
}

/// A host's result in a job that a sync has started.
pub(crate) struct SyncResult {
    pub(crate) job: JobId,
    pub(crate) part: SyncJob,
    pub(crate) artifact: Option<ArtifactId>,
    pub(crate) host: HostId,
    pub(crate) outcome: Outcome,
}

pub(crate) enum JobEvent {
    /// The store says that these hosts may have started, so their grants may go.
    Grant(Vec<HostId>),
    /// The store says that the job is stopped, so this host may be told.
    Cancel { host: HostId, discard: bool },
    /// The job may be granted to the host that is its source or sink.
    StartEndpoint,
    /// This master still leads after a stream has come to its end, so the stream may land.
    FinishStream,
    /// The store has more results, or the job's pause has changed.
    Recorded,
    /// The store has this host's result, so the host may forget it.
    Acknowledge(HostId),
    /// The store has this host's result in a pull, so the sink may forget the host.
    ReleasePulled(HostId),
    /// The store shows whether this host was given up as lost.
    LateResult(HostId, Box<Outcome>),
    /// The store has this much of the job's stdin.
    InputStored { size_bytes: u64 },
    /// The store shows that the job has left this host's backlog, so the next may start there.
    LeftBacklog(HostId),
    /// The store has the job's summary.
    Ended,
}
