//! The handle by which the API's handlers and the workers talk to the leader's loop.

use std::collections::BTreeSet;
use std::sync::Arc;

use covey_master_core::request::AttachEndpoint;
use covey_master_core::{ApiError, Ask, Caller, ClientId, Directory, Input, Reply, Request};
use covey_output::Fetch;
use covey_types::{HostId, JobId};
use covey_wire::ToEndpoint;
use tokio::sync::{mpsc, oneshot, watch};

use super::message::{Message, Subscription};
use super::readers::{Attachment, Readers};
use super::subscribers::{FetchAnswers, JobSubscription, TimedAnswer};

/// An endpoint's client that is this far behind is cut off, and hears it all again when it attaches.
const MAX_QUEUED_FOR_ENDPOINT: usize = 2048;

/// Every call fails with the code `interrupted` once the lead has ended.
#[derive(Clone)]
pub(crate) struct Leader {
    pub(super) inbox: mpsc::Sender<Message>,
    /// For inputs from code that cannot wait, such as a `Drop`.
    pub(super) urgent: mpsc::UnboundedSender<Box<Input>>,
    pub(super) readers: Readers,
    /// The users and their tokens, by which a request is authenticated without the loop.
    pub(crate) directory: watch::Receiver<Arc<Directory>>,
    /// The API's address at each master, with commas between. `None` in a fleet that has only ever had one.
    pub(crate) api_addresses: watch::Receiver<Option<String>>,
}

/// A client's part as a transfer's source or sink. The client counts as in touch until this is dropped.
pub(crate) struct EndpointClient {
    job: JobId,
    client: ClientId,
    messages: mpsc::Receiver<ToEndpoint>,
    urgent: mpsc::UnboundedSender<Box<Input>>,
}

impl Leader {
    /// The answer to a command comes only once all that has been decided so far is durable.
    pub(crate) async fn ask<R: Ask>(&self, request: R) -> Result<R::Answer, ApiError> {
        self.exchange(request.into(), None).await.map(answer_to::<R>)
    }

    /// Makes a request, and does not wait for its answer. An ended lead ignores it.
    pub(crate) async fn tell(&self, request: impl Into<Request>) {
        self.notify(Input::Request { id: None, request: Box::new(request.into()) }).await;
    }

    /// An ended lead ignores the input.
    pub(crate) async fn notify(&self, input: Input) {
        _ = self.inbox.send(Message::Input(input.into())).await;
    }

    /// Like [`Self::notify`], for code that cannot wait. Such inputs keep their order among themselves.
    pub(crate) fn notify_at_once(&self, input: Input) {
        _ = self.urgent.send(input.into());
    }

    /// Asks `FollowJob` or `TouchInput`, and subscribes to the job's updates from that moment. There is no
    /// subscription if the job, or its input, has ended. `hosts` is how many the job has.
    pub(crate) async fn ask_and_subscribe<R: Ask>(
        &self,
        request: R,
        job: JobId,
        hosts: u32,
    ) -> Result<(R::Answer, Option<JobSubscription>), ApiError> {
        let (sender, subscription) = oneshot::channel();
        let reply =
            self.exchange(request.into(), Some(Subscription::Job { job, hosts, sender })).await?;
        Ok((answer_to::<R>(reply), subscription.await.ok()))
    }

    /// Makes a request that hosts will answer under `id`.
    pub(crate) async fn ask_hosts<R: Ask>(
        &self,
        request: R,
        id: u64,
    ) -> Result<(R::Answer, mpsc::UnboundedReceiver<TimedAnswer>), ApiError> {
        let (sender, answers) = mpsc::unbounded_channel();
        let reply =
            self.exchange(request.into(), Some(Subscription::HostAnswers { id, sender })).await?;
        Ok((answer_to::<R>(reply), answers))
    }

    pub(crate) async fn attach_endpoint(
        &self,
        caller: Caller,
        job: JobId,
    ) -> Result<EndpointClient, ApiError> {
        let client = ClientId(covey_base::random_u64());
        let (sender, messages) = mpsc::channel(MAX_QUEUED_FOR_ENDPOINT);
        // This is made first, so that a caller that is cancelled while it waits is detached too.
        let endpoint = EndpointClient { job, client, messages, urgent: self.urgent.clone() };
        let request = AttachEndpoint { caller, job, client };
        self.exchange(request.into(), Some(Subscription::Endpoint { client, sender })).await?;
        Ok(endpoint)
    }

    /// Makes the tasks of a job or a flow wait for a client that reads the output of `hosts`, or of all.
    pub(crate) fn attach_reader(
        &self,
        followed: JobId,
        hosts: Option<BTreeSet<HostId>>,
    ) -> Attachment {
        self.readers.attach(followed, hosts)
    }

    /// Asks hosts for a job's output. Each fetch gets one answer.
    pub(crate) async fn fetch_output(
        &self,
        job: JobId,
        reader: Option<&Attachment>,
        fetches: Vec<Fetch>,
        answers: FetchAnswers,
    ) -> Result<(), ApiError> {
        let reader = reader.map(Attachment::number);
        self.send(Message::FetchOutput { job, reader, fetches, answers }).await
    }

    async fn exchange(
        &self,
        request: Request,
        subscription: Option<Subscription>,
    ) -> Result<Box<Reply>, ApiError> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Request { request: request.into(), reply, subscription }).await?;
        answer.await.map_err(|_| ApiError::interrupted())?
    }

    async fn send(&self, message: Message) -> Result<(), ApiError> {
        self.inbox.send(message).await.map_err(|_| ApiError::interrupted())
    }
}

fn answer_to<R: Ask>(reply: Box<Reply>) -> R::Answer {
    R::answer(*reply).expect("the core answers each request in kind")
}

impl EndpointClient {
    /// Returns `None` after the job's last message, or once the client has been cut off.
    pub(crate) async fn next(&mut self) -> Option<ToEndpoint> {
        self.messages.recv().await
    }
}

impl Drop for EndpointClient {
    fn drop(&mut self) {
        // The input below may overtake the request to attach, which the loop then drops for this.
        self.messages.close();
        _ = self.urgent.send(Input::EndpointDetached { job: self.job, client: self.client }.into());
    }
}
