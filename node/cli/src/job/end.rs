//! Keeps this command, as a push's source or a pull's sink, in touch with the master, through any
//! restart of that.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use covey_api::{Client, ClientError, JobRequest};
use covey_spec::{Pull, PushRequest};
use covey_transfer::{
    CollectJob, Collector, CommitHistory, HostSource, RateCap, RunAs, SendJob, Sender, Source,
    remove_abandoned,
};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;

use super::follow::RETRY_EVERY;
use crate::output::note;

const KEEP_STAGING: Duration = Duration::from_secs(86_400);

pub(super) struct End {
    client: Arc<Client>,
    id: JobId,
    role: Role,
    /// Each answers something that the master has said, which bounds this queue.
    news: mpsc::UnboundedReceiver<FromEndpoint>,
}

enum Role {
    Source(Sender),
    Sink(Collector),
}

impl End {
    pub(super) fn source(
        client: Arc<Client>,
        id: JobId,
        bytes_per_second: Option<u64>,
        source: Source,
    ) -> Self {
        let ((sender, news), job) =
            (mpsc::unbounded_channel(), SendJob { id, bytes_per_second, cap: RateCap::default() });
        let role = Role::Source(Sender::spawn(client.identity(), job, source, move |word| {
            _ = sender.send(word)
        }));
        Self { client, id, role, news }
    }

    /// It first lists the files at `path`, and tells the master what it has found.
    pub(super) fn unlisted_source(
        client: Arc<Client>,
        id: JobId,
        request: &PushRequest,
        path: String,
    ) -> anyhow::Result<Self> {
        let origin = HostSource { run_as: RunAs::default(), path, filter: request.filter.clone() };
        let write_options = request.write_options()?;
        let (sender, news) = mpsc::unbounded_channel();
        let job =
            SendJob { id, bytes_per_second: request.bytes_per_second, cap: RateCap::default() };
        let source =
            Sender::spawn_on_host(client.identity(), job, (origin, write_options), move |word| {
                _ = sender.send(word)
            });
        Ok(Self { client, id, role: Role::Source(source), news })
    }

    /// `whole` is the job that paths name.
    pub(super) fn sink(
        client: Arc<Client>,
        (id, whole): (JobId, JobId),
        request: &JobRequest,
        dest: &str,
    ) -> anyhow::Result<Self> {
        let job = CollectJob {
            id,
            whole,
            run_as: RunAs::default(),
            dest: Pull::dest_per_host(dest)?.parse()?,
            utc_offset_seconds: request.options.utc_offset_seconds,
            lost_after: Duration::from_millis(request.timeouts()?.lost_after_ms),
            cap: RateCap::default(),
            history: CommitHistory::default(),
            room: None,
        };
        let (sender, news) = mpsc::unbounded_channel();
        let role = Role::Sink(Collector::new(
            client.identity(),
            job,
            move |word| _ = sender.send(word),
            sweep_beside,
        ));
        Ok(Self { client, id, role, news })
    }

    /// Plays its part for as long as the job has one for it.
    pub(super) async fn serve(&mut self) {
        let Self { client, id, role, news } = self;
        let path = format!("/v1/jobs/{id}/end");
        let listen = async {
            loop {
                match obey(client, &path, role).await {
                    Err(ClientError::Refused(problem)) if problem.status == 404 => return,
                    Err(error) if !error.is_retryable() => {
                        return note(format_args!("covey: cannot serve the job: {error}"));
                    }
                    _ => tokio::time::sleep(RETRY_EVERY).await,
                }
            }
        };
        let tell = async {
            while let Some(word) = news.recv().await {
                while client.post::<()>(&path, &word).await.is_err_and(|error| error.is_retryable())
                {
                    tokio::time::sleep(RETRY_EVERY).await;
                }
            }
        };
        tokio::select! {
            () = listen => {}
            () = tell => {}
        }
    }

    /// Gives a sink's transfers a moment to put their staging in order.
    pub(super) async fn stop(self) {
        let Self { role: Role::Sink(collector), mut news, .. } = self else { return };
        drop(collector);
        // The queue closes when the last of them has ended.
        _ = tokio::time::timeout(Duration::from_secs(5), async {
            while news.recv().await.is_some() {}
        })
        .await;
    }
}

async fn obey(client: &Client, path: &str, role: &mut Role) -> Result<(), ClientError> {
    let mut orders = client.lines(path).await?;
    while let Some(order) = orders.next::<ToEndpoint>().await? {
        match (&mut *role, order.routed_from(&client.address())) {
            (Role::Source(sender), order) => sender.handle(order),
            (Role::Sink(collector), order) => collector.handle(order),
        }
    }
    Ok(())
}

/// No daemon here cleans up after a pull that died, so the next pull into that folder does.
fn sweep_beside(staging: PathBuf, exists: bool) {
    let folder = staging.parent().filter(|_| exists).map(Path::read_dir);
    for entry in folder.into_iter().flatten().flatten().flatten() {
        if entry.path() != staging {
            remove_abandoned(None, &entry.path(), KEEP_STAGING);
        }
    }
}
