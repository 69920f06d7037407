//! Sends piped stdin to the master, which gives it to every host.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use covey_api::{Client, ClientError, InputState};
use covey_report::plain_text;
use covey_types::JobId;
use tokio::sync::mpsc;

use super::follow::RETRY_EVERY;
use crate::os::Signals;
use crate::output::note;
use crate::prompt::Interrupted;

const READ_BYTES: usize = 64 << 10;
const READS_A_REQUEST: usize = 16;
/// The master ends the input of a client that is silent for at least three times as long.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);
/// Long enough for the runtime to see a signal that was sent to this process together with the producer.
const SIGNAL_DELAY: Duration = Duration::from_millis(1);
const CONFLICT: u16 = 409;

/// Fails only if the job already has other input. If it cannot send everything it sends no end,
/// so that no host takes a part for the whole. `signals` must have been caught before the job began.
pub(super) async fn send(client: &Client, id: JobId, signals: Signals) -> Result<(), ClientError> {
    let Err(error) = try_send(client, id, signals).await else { return Ok(()) };
    match error.downcast::<ClientError>() {
        Ok(ClientError::Refused(problem)) if problem.status == CONFLICT => {
            return Err(ClientError::Refused(problem));
        }
        Ok(error) => note(format_args!("covey: cannot send stdin: {error}")),
        Err(error) if error.is::<Interrupted>() => {}
        Err(error) => note(format_args!("covey: cannot send stdin: {error:#}")),
    }
    abort(client, id).await;
    Ok(())
}

/// Says that no more input will come. If this does not arrive, the master finds out by the client's silence.
pub(super) async fn abort(client: &Client, id: JobId) {
    _ = client.upload::<InputState>(&format!("/v1/jobs/{id}/input?abort=true"), Bytes::new()).await;
}

async fn try_send(client: &Client, id: JobId, mut signals: Signals) -> anyhow::Result<()> {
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
            // Ctrl-C also kills the producer, whose pipe then ends just as if it had finished.
            if end && tokio::time::timeout(SIGNAL_DELAY, signals.next()).await.is_ok() {
                return Err(Interrupted.into());
            }
        }
        let path = format!("/v1/jobs/{id}/input?offset={offset}&end={end}");
        match client.upload(&path, unsent.clone()).await {
            Ok(InputState { open: false, cut, .. }) => {
                if let Some(reason) = cut {
                    note(format_args!(
                        "covey: the input of job {id} was cut short, so no task gets more of it, or its end: {}",
                        plain_text(&reason)
                    ));
                }
                return Ok(());
            }
            Ok(InputState { bytes, .. }) => {
                let taken = bytes.saturating_sub(offset).min(unsent.len() as u64);
                unsent.advance(taken as usize);
                offset += taken;
            }
            Err(error) if error.is_retryable() => tokio::time::sleep(RETRY_EVERY).await,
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
