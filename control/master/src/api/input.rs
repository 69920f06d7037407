//! Everything that can happen to the core.

use covey_api_types::MasterInfo;
use covey_flow::StepResults;
use covey_output::Fetch;
use covey_types::{HostId, JobId, Key, Timestamp};
use covey_wire::{FromEndpoint, FromStore, RelayLoad, Up};

use super::request::Request;

/// Chosen by the driver, to match a reply with its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Chosen by the driver, to tell one client's connection from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

#[derive(Debug)]
pub enum Input {
    /// A message on one of the master's own control links. `key` is that of the link's certificate.
    Message {
        link: HostId,
        key: Key,
        message: Up,
    },
    /// A control link has ended, or has been ended because [`super::Effect::Send`] found it too far behind.
    LinkClosed(HostId),
    /// With an `id`, the request gets one [`super::Effect::Reply`].
    Request {
        id: Option<RequestId>,
        request: Box<Request>,
    },
    /// The last [`super::Effect::Commit`] is durable, and the store shows it.
    Committed,

    /// Answers [`super::Effect::GatherStep`]. `cause` says what went wrong, if any host is not ok.
    StepGathered {
        flow: JobId,
        job: JobId,
        results: StepResults,
        cause: Option<String>,
    },
    /// Asks hosts for a job's output. Each fetch gets one [`super::Effect::Fetched`].
    FetchOutput {
        subscriber: ClientId,
        job: JobId,
        /// The number by which hosts know a reader that their tasks wait for.
        reader: Option<u64>,
        fetches: Vec<Fetch>,
    },
    /// A client that tasks should wait for has begun to follow this job or flow.
    SubscriberAttached(JobId),
    SubscriberDetached(JobId),
    /// Answers [`super::Effect::TaskStalled`], with how much of each stream the task's slowest client has
    /// been sent. `None` if the task need wait for no one.
    Delivered {
        job: JobId,
        host: HostId,
        offsets: Option<[u64; 2]>,
    },
    /// The client of [`super::request::AttachEndpoint`] has gone, or has fallen too far behind.
    EndpointDetached {
        job: JobId,
        client: ClientId,
    },
    /// The master cannot serve a transfer of which it is the source or sink.
    OwnEndpointFailed {
        job: JobId,
        error: String,
    },
    /// A message from the bridge that runs in the master's own process.
    OwnBridge {
        job: JobId,
        message: FromEndpoint,
    },

    /// Answers [`super::Effect::ToSelf`].
    FromSelf(Up),
    /// A master's store of artifacts has come into touch, or gone out of it. This master's own counts too.
    StoreLink {
        master: u32,
        is_open: bool,
    },
    FromStore {
        master: u32,
        message: FromStore,
    },
    /// This master has a new certificate, so what it signed with the old one must be signed again.
    CertificateRenewed,
    /// Answers [`super::Effect::ReportHealth`].
    Health(LeaderHealth),
    /// The master's load as the root zone's relay. A driver reports it about every 15 s.
    OwnLoad(RelayLoad),
}

/// What only the driver can see of the leader's health.
#[derive(Clone, Debug, Default)]
pub struct LeaderHealth {
    /// Every master, as Raft sees it. `None` if that is not known at the moment.
    pub masters: Option<Vec<MasterInfo>>,
    /// The room on the store's disk. Both are zero if it is not known.
    pub disk_free_bytes: u64,
    pub disk_size_bytes: u64,
    /// When the operator's own certificate for the API expires.
    pub api_certificate_expiry: Option<Timestamp>,
}
