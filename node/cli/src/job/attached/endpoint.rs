//! This command as a push's source or a pull's sink. It stays in touch with the master through any restart of that.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use covey_api::{Client, ClientError, JobRequest, ProblemCode};
use covey_spec::{JobAction, PathTemplate, Pull, PushRequest};
use covey_transfer::{
    CollectJob, Collector, CommitHistory, HashIndex, HostSource, PayloadKey, RateCap, RunAs,
    SendJob, Sender, Source, remove_abandoned,
};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;

use super::RETRY_EVERY;
use super::stdin::was_interrupted;
use crate::common::output::note;
use crate::os::Signals;

/// How long an interrupted pull's staging waits to be resumed.
const KEEP_STAGING: Duration = Duration::from_secs(86_400);
/// How long a sink's transfers have to put their staging in order when the command ends.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the end of a stream is reported, since a new leader must hear of it too.
const REPEAT_END_EVERY: Duration = Duration::from_secs(1);

pub(in crate::job) struct ClientEndpoint {
    client: Arc<Client>,
    id: JobId,
    role: Role,
    /// Messages for the master. Each answers something that the master has said, which bounds this queue.
    outbox: mpsc::UnboundedReceiver<FromEndpoint>,
    /// For a stream from stdin: the signals that may have ended its producer too.
    signals: Option<Signals>,
}

enum Role {
    Source(Sender),
    Sink(Collector),
}

impl ClientEndpoint {
    /// A source whose files have been listed already.
    pub(in crate::job) fn source(
        client: Arc<Client>,
        id: JobId,
        request: &PushRequest,
        source: Source,
    ) -> Self {
        let (send, outbox) = new_outbox();
        let job = send_job(id, request);
        let role = Role::Source(Sender::spawn(client.identity(), job, source, send));
        Self { client, id, role, outbox, signals: None }
    }

    /// A source that sends stdin. `signals` must have been caught before the job began.
    pub(in crate::job) fn stream(
        client: Arc<Client>,
        id: JobId,
        request: &PushRequest,
        signals: Signals,
    ) -> Self {
        let (send, outbox) = new_outbox();
        let role = Role::Source(Sender::spawn_stream(
            client.identity(),
            send_job(id, request),
            None,
            send,
        ));
        Self { client, id, role, outbox, signals: Some(signals) }
    }

    /// A source that first lists the files at `paths`, and tells the master what it has found.
    pub(super) fn unlisted_source(
        client: Arc<Client>,
        id: JobId,
        request: &PushRequest,
        paths: Vec<String>,
    ) -> anyhow::Result<Self> {
        let origin = HostSource {
            run_as: RunAs::default(),
            paths,
            filter: request.filter.clone(),
            read_options: request.read_options(),
        };
        let write_options = request.write_options()?;
        let (send, outbox) = new_outbox();
        let job = send_job(id, request);
        let sender = Sender::spawn_on_host(client.identity(), job, origin, write_options, send);
        Ok(Self { client, id, role: Role::Source(sender), outbox, signals: None })
    }

    /// `outermost_id` is the job whose id and time fill the macros in `dest`: for a step, its flow.
    pub(in crate::job) fn sink(
        client: Arc<Client>,
        id: JobId,
        outermost_id: JobId,
        request: &JobRequest,
        dest: &str,
    ) -> anyhow::Result<Self> {
        let job = CollectJob {
            id,
            whole: outermost_id,
            run_as: RunAs::default(),
            dest: Pull::dest_per_host(dest)?.parse()?,
            utc_offset_seconds: request.options.utc_offset_seconds,
            lost_after: Duration::from_millis(request.timeouts()?.lost_after_ms),
            cap: RateCap::default(),
            history: CommitHistory::default(),
            hash_index: own_hash_index(
                matches!(&request.action, JobAction::Pull(pull) if pull.rehash),
            ),
            archive: request.as_pull().is_some_and(|pull| pull.archive),
            to_stdout: request.as_pull().is_some_and(|pull| pull.is_to_stdout()),
            room: None,
        };
        let (send, outbox) = new_outbox();
        let role = Role::Sink(Collector::new(client.identity(), job, send, remove_old_staging));
        Ok(Self { client, id, role, outbox, signals: None })
    }

    /// Exchanges messages with the master for as long as the job needs this endpoint.
    pub(in crate::job) async fn serve(&mut self) {
        let Self { client, id, role, outbox, signals } = self;
        let receive = async {
            loop {
                match receive_messages(client, *id, role).await {
                    // The job has ended.
                    Err(error) if error.code() == Some(ProblemCode::NotFound) => return,
                    Err(error) if !error.is_retryable() => {
                        return note(format_args!("covey: cannot serve the job: {error}"));
                    }
                    _ => tokio::time::sleep(RETRY_EVERY).await,
                }
            }
        };
        let send = async {
            let mut is_produced = false;
            loop {
                let mut message = tokio::select! {
                    message = outbox.recv() => match message {
                        Some(message) => message,
                        None => return,
                    },
                    () = tokio::time::sleep(REPEAT_END_EVERY), if is_produced => FromEndpoint::Produced,
                };
                if let Some(mut signals) = signals.take_if(|_| message == FromEndpoint::Produced) {
                    is_produced = !was_interrupted(&mut signals).await;
                    if !is_produced {
                        let error = "the stream was interrupted".into();
                        message = FromEndpoint::Failed { error, is_denial: false };
                    }
                }
                while let Err(error) = client.send_from_endpoint(*id, &message).await
                    && error.is_retryable()
                {
                    tokio::time::sleep(RETRY_EVERY).await;
                }
            }
        };
        tokio::select! {
            () = receive => {}
            () = send => {}
        }
    }

    /// Gives a sink's transfers a moment to put their staging in order.
    pub(in crate::job) async fn stop(self) {
        let Self { role: Role::Sink(collector), mut outbox, .. } = self else { return };
        drop(collector);
        // The queue closes when the last transfer has ended.
        let all_ended = async { while outbox.recv().await.is_some() {} };
        _ = tokio::time::timeout(STOP_TIMEOUT, all_ended).await;
    }
}

fn send_job(id: JobId, request: &PushRequest) -> SendJob {
    SendJob {
        id,
        bytes_per_second: request.bytes_per_second,
        cap: RateCap::default(),
        hash_index: own_hash_index(request.rehashes()),
        payload_key: PayloadKey::Awaited,
    }
}

/// The hash index in this user's cache.
fn own_hash_index(rehash: bool) -> HashIndex {
    let folder = crate::os::cache_folder().map(|cache| cache.join("covey/hash-index"));
    folder.map(HashIndex::open).unwrap_or_default().for_job(rehash)
}

fn new_outbox() -> (impl Fn(FromEndpoint), mpsc::UnboundedReceiver<FromEndpoint>) {
    let (sender, outbox) = mpsc::unbounded_channel();
    (move |message| _ = sender.send(message), outbox)
}

async fn receive_messages(client: &Client, id: JobId, role: &mut Role) -> Result<(), ClientError> {
    let mut messages = client.endpoint_messages(id).await?;
    while let Some(message) = messages.next::<ToEndpoint>().await? {
        let message = message.routed_from(&client.address());
        match role {
            Role::Source(sender) => sender.handle(message),
            Role::Sink(collector) => collector.handle(message),
        }
    }
    Ok(())
}

/// Removes abandoned staging beside this pull's own. No daemon here cleans up after a pull that died,
/// so the next pull into that folder does.
fn remove_old_staging(staging: PathBuf, exists: bool) {
    let Some(folder) = staging.parent().filter(|_| exists) else { return };
    let Ok(entries) = folder.read_dir() else { return };
    for entry in entries.flatten() {
        if entry.path() != staging {
            remove_abandoned(None, &entry.path(), KEEP_STAGING);
        }
    }
}

/// Makes a [`PathTemplate`] absolute, from the current folder.
pub(in crate::job) fn absolute_template(path: &str) -> anyhow::Result<String> {
    if Path::new(path).has_root() || path.is_empty() {
        return Ok(path.into());
    }
    Ok(format!("{}/{path}", PathTemplate::quote_os(std::env::current_dir()?.as_os_str())))
}
