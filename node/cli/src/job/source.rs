//! Keeps a local push's source in touch with the tracker, through any restart of the master.

use std::sync::Arc;

use covey_api::{Client, ClientError, SourceNews};
use covey_chunking::Layout;
use covey_job::JobId;
use covey_transfer::{Sender, Source, SourceReport};
use tokio::sync::mpsc;

use super::follow::RETRY_EVERY;
use crate::output::note;

/// Serves the file until the job has ended.
pub(super) async fn serve(client: Arc<Client>, id: JobId, source: Source, layout: Layout) {
    let path = format!("/v1/jobs/{id}/source");
    // The tracker names a new taker only for one that was reported lost, which bounds this queue.
    let (reports, mut queue) = mpsc::unbounded_channel();
    let report = move |report| _ = reports.send(report);
    let sender = Sender::spawn(client.identity(), id, source, layout, report);

    let listen = async {
        loop {
            match hear_takers(&client, &path, &sender).await {
                Err(ClientError::Refused(problem)) if problem.status == 404 => return,
                Err(error) if !error.is_passing() => {
                    return note(format_args!("covey: cannot serve the file: {error}"));
                }
                _ => tokio::time::sleep(RETRY_EVERY).await,
            }
        }
    };
    let tell = async {
        while let Some(report) = queue.recv().await {
            let news = match report {
                SourceReport::TakerLost { host, error } => SourceNews::TakerLost { host, error },
                SourceReport::Failed(error) => SourceNews::Failed { error },
            };
            while client.post::<()>(&path, &news).await.is_err_and(|error| error.is_passing()) {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
    };
    tokio::select! {
        () = listen => {}
        () = tell => {}
    }
}

async fn hear_takers(client: &Client, path: &str, sender: &Sender) -> Result<(), ClientError> {
    let mut takers = client.lines(path).await?;
    while let Some(taker) = takers.next().await? {
        sender.feed(taker).await;
    }
    Ok(())
}
