//! Everything that the core can ask of its driver.

use std::sync::Arc;

use bytes::Bytes;
use covey_flow::OutputWatcher;
use covey_output::{Fetch, FetchReply};
use covey_report::{Event, OutputChunk, Paused};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::tree::Child;
use covey_wire::{Down, ToEndpoint, ToStore};
use serde_bytes::ByteBuf;

use super::caller::Directory;
use super::input::{ClientId, RequestId};
use super::request::Reply;
use crate::error::ApiError;
use crate::store::Change;

/// A driver carries effects out in order. It may ignore those that its setting has no use for.
#[derive(Debug)]
pub enum Effect {
    /// Make these changes durable as one, and then pass [`super::Input::Committed`].
    Commit(Vec<Change>),
    Reply {
        id: RequestId,
        result: Result<Box<Reply>, ApiError>,
    },
    /// Send an encoded `Down` on one of the master's own links. If the link is gone or too far behind,
    /// pass [`super::Input::LinkClosed`]. A link with `has_hosts` below it may queue more.
    Send {
        link: HostId,
        frame: Bytes,
        has_hosts: bool,
    },
    /// End a link once what is queued on it has been sent. The core has already taken it for closed.
    CloseLink(HostId),

    /// Tell the subscribers of a job or a flow.
    JobUpdate(JobId, JobUpdate),
    /// Keep the last bytes of an ended task's output, outside the replicated store. It comes before the
    /// task's result is durable.
    SaveTails {
        job: JobId,
        host: HostId,
        chunks: Vec<OutputChunk>,
    },
    /// Answers one fetch of [`super::Input::FetchOutput`].
    Fetched {
        subscriber: ClientId,
        fetch: Fetch,
        reply: FetchReply,
    },
    /// A task's spool is full. Pass [`super::Input::Delivered`]. Before `client_expected_until`, a first
    /// client of the job, or of the flow of which it is a step, may still be on its way.
    TaskStalled {
        job: JobId,
        flow: Option<JobId>,
        host: HostId,
        client_expected_until: MonoTime,
    },
    /// Read the results of a step's job, which are durable, and pass [`super::Input::StepGathered`].
    GatherStep {
        flow: JobId,
        job: JobId,
        watcher: OutputWatcher,
    },
    /// Send to the client of [`super::request::AttachEndpoint`]. If it cannot take the message, end its
    /// stream and pass [`super::Input::EndpointDetached`].
    ToEndpointClient {
        job: JobId,
        client: ClientId,
        message: ToEndpoint,
    },
    /// Act as this transfer's source or sink, as a client would, under the master's own key.
    ServeTransfer(JobId),
    /// A message for the master as the one target of a job that puts an artifact. It answers as a host would, by [`super::Input::FromSelf`].
    ToSelf(Down),
    /// Pass to a master's store of artifacts, which may be this master's own. Drop it if that is out of touch.
    ToStore {
        master: u32,
        message: Box<ToStore>,
    },
    /// Pass to the bridge that runs in the master's own process.
    ToOwnBridge {
        job: JobId,
        ticket: ByteBuf,
        message: ToEndpoint,
    },
    HostAnswered {
        host: HostId,
        id: u64,
        answer: HostAnswer,
    },

    /// The users or their tokens have changed. It also comes first after loading.
    DirectoryChanged(Arc<Directory>),
    /// The masters have changed. It also comes after loading.
    MastersChanged {
        /// The API's address at each master. `None` in a fleet that has only ever had one.
        api_addresses: Option<Vec<String>>,
        /// Whether hosts have another master to turn to when this one falls silent.
        has_siblings: bool,
    },
    /// The relays that the master must dial, and the rate limits on its links to relays.
    ConfigureBorders {
        children: Vec<Child>,
        rates: Vec<(HostId, u64)>,
    },
    /// Bring this master's certificates in line with what has just been committed, and then pass
    /// [`super::Input::CertificateRenewed`].
    RenewOwnCertificate,
    /// Pass [`super::Input::Health`]. No alert is evaluated until then.
    ReportHealth,
}

#[derive(Clone, Debug)]
pub enum JobUpdate {
    /// A transfer's progress on a host. A subscriber may miss it.
    Progress { host: HostId, event: Box<Event> },
    /// Output that a host sent unasked. A subscriber that misses some asks for [`super::request::LiveOutput`].
    Output { host: HostId, name: Arc<str>, chunk: OutputChunk },
    /// The store has more of a job's results or of a flow's log, or the job's pause has changed.
    Recorded { paused: Option<Paused> },
    /// A host has asked for the job's stdin at this offset, which is the furthest yet.
    InputRequested { offset: u64 },
    /// The summary is durable. No update follows.
    Ended,
}

#[derive(Clone, Debug)]
pub enum HostAnswer {
    /// Answers [`super::request::TraceRoute`].
    Echo { has_quic: bool },
    /// Answers [`super::request::AskForJournal`], with an encoded `JournalPage` and the host's signature.
    Journal { page: ByteBuf, signature: ByteBuf },
    /// Answers [`super::request::AskForLog`].
    Log(covey_wire::LogChunk),
}
