//! What tasks send to the leader's loop.

use covey_master_core::{ApiError, ClientId, Input, Reply, Request};
use covey_output::Fetch;
use covey_types::JobId;
use covey_wire::ToEndpoint;
use tokio::sync::{mpsc, oneshot};

use super::subscribers::{FetchAnswers, JobSubscription, TimedAnswer};

pub(super) type ReplySender = oneshot::Sender<Result<Box<Reply>, ApiError>>;

pub(super) enum Message {
    /// An input to which nothing comes back.
    Input(Box<Input>),
    Request {
        request: Box<Request>,
        reply: ReplySender,
        subscription: Option<Subscription>,
    },
    FetchOutput {
        job: JobId,
        reader: Option<u64>,
        fetches: Vec<Fetch>,
        answers: FetchAnswers,
    },
}

/// Where to send the effects that a request gives rise to, besides its reply.
pub(super) enum Subscription {
    /// The job's updates that follow the reply, if the reply shows that the job is live.
    Job { job: JobId, hosts: u32, sender: oneshot::Sender<JobSubscription> },
    /// Each host's first answer under this id.
    HostAnswers { id: u64, sender: mpsc::UnboundedSender<TimedAnswer> },
    /// The messages for a client that is a transfer's source or sink.
    Endpoint { client: ClientId, sender: mpsc::Sender<ToEndpoint> },
}
