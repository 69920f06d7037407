//! `covey artifact get`: downloads a version from the master, in verified pieces.

use std::path::Path;

use anyhow::Context;
use covey_api::{ArtifactTicket, Client};
use covey_report::{Outcome, Status};
use covey_transfer::{ReceiveJob, Receiver, ReceiverEvent, ReceiverInput};
use covey_types::format_size;
use tokio::sync::mpsc;

use crate::common::output::{Format, note};
use crate::exit::Exit;
use crate::os::Signals;

pub(super) async fn get(
    client: &Client,
    reference: &str,
    dest: &Path,
    format: Format,
) -> anyhow::Result<Exit> {
    let info = client.artifact(reference).await?;
    // The tag may move meanwhile.
    let version = format!("{}:{}", info.name, info.version);
    let ticket = client.artifact_ticket(&version).await?;
    let absolute = std::env::current_dir()?.join(dest);
    let job = ReceiveJob {
        dest: absolute.to_str().context("the destination's path must be UTF-8")?.into(),
        ..ReceiveJob::of_artifact(&ticket.content)
    };
    _ = covey_base::raise_file_limit();
    let (sender, mut events) = mpsc::unbounded_channel();
    let receiver = Receiver::spawn(client.identity(), job, move |event| _ = sender.send(event))?;
    let offer = |ArtifactTicket { ticket, peer, .. }| {
        receiver.offer(ReceiverInput::Uploaders {
            ticket,
            uploaders: vec![peer.routed_from(&client.address())],
        })
    };
    offer(ticket);
    let mut signals = Signals::catch()?;
    let outcome = loop {
        tokio::select! {
            event = events.recv() => match event.context("the download has crashed")? {
                // The master may have restarted, or another may lead.
                ReceiverEvent::Starved => _ = client.artifact_ticket(&version).await.map(offer),
                ReceiverEvent::Finished { outcome, .. } => break outcome,
                _ => {}
            },
            _ = signals.next() => receiver.cancel(true),
        }
    };
    match *outcome {
        Outcome { status: Status::Ok, .. } => {
            format.print(
                &info,
                format_args!(
                    "wrote {version}, {}, to {}",
                    format_size(info.size_bytes),
                    dest.display()
                ),
            )?;
            Ok(Exit::Ok)
        }
        Outcome { status: Status::Cancelled, .. } => Ok(Exit::Interrupted),
        Outcome { error, .. } => {
            note(format_args!("covey: cannot get {version}: {}", error.unwrap_or_default()));
            Ok(Exit::SomeNotOk)
        }
    }
}
