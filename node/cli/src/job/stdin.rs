//! Sends piped stdin to the master, which gives it to every host.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use covey_api::{Client, InputState};
use covey_job::JobId;
use tokio::sync::mpsc;

use super::follow::RETRY_EVERY;
use crate::output::note;

const READ_BYTES: usize = 64 << 10;
const READS_A_REQUEST: usize = 16;
/// The master ends the input of a client that is silent for at least three times as long.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);

/// If it cannot send everything it sends no end, so that no host takes a part for the whole.
pub(super) async fn send(client: Arc<Client>, id: JobId) {
    if let Err(error) = try_send(&client, id).await {
        note(format_args!("covey: cannot send stdin: {error:#}"));
    }
}

async fn try_send(client: &Client, id: JobId) -> anyhow::Result<()> {
    let (sender, mut reads) = mpsc::channel(READS_A_REQUEST);
    std::thread::Builder::new().name("stdin".into()).spawn(move || read(&sender))?;
    let (mut offset, mut unsent, mut end) = (0, Bytes::new(), false);
    loop {
        if unsent.is_empty() && !end {
            let (mut parts, mut joined) = (Vec::new(), BytesMut::new());
            _ = tokio::time::timeout(HEARTBEAT_EVERY, reads.recv_many(&mut parts, READS_A_REQUEST))
                .await;
            for part in parts {
                let part = part?;
                end = part.is_empty();
                joined.extend_from_slice(&part);
            }
            unsent = joined.freeze();
        }
        let path = format!("/v1/jobs/{id}/input?offset={offset}&end={end}");
        match client.upload(&path, unsent.clone()).await {
            Ok(InputState { open: false, .. }) => return Ok(()),
            Ok(InputState { bytes, .. }) => {
                let taken = bytes.saturating_sub(offset).min(unsent.len() as u64);
                unsent.advance(taken as usize);
                offset += taken;
            }
            Err(error) if error.is_passing() => tokio::time::sleep(RETRY_EVERY).await,
            Err(error) => return Err(error.into()),
        }
    }
}

/// The last that it sends is an error, or else empty.
fn read(reads: &mpsc::Sender<io::Result<Vec<u8>>>) {
    loop {
        let mut bytes = vec![0; READ_BYTES];
        let read = match io::stdin().read(&mut bytes) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            }
            read => read.map(|length| bytes[..length].to_vec()),
        };
        let more = read.as_ref().is_ok_and(|bytes| !bytes.is_empty());
        if reads.blocking_send(read).is_err() || !more {
            return;
        }
    }
}
