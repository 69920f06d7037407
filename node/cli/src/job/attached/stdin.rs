//! Sends piped stdin to the master, which gives it to every host.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use covey_api::{Client, ClientError, InputState, ProblemCode};
use covey_report::plain_text;
use covey_types::JobId;
use tokio::sync::mpsc;

use super::RETRY_EVERY;
use crate::common::output::note;
use crate::common::prompt::Interrupted;
use crate::os::Signals;

const READ_BYTES: usize = 64 << 10;
const READS_PER_REQUEST: usize = 16;
/// How often an idle client posts. The master ends the input of a client that is silent for at least three times as long.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);
/// The wait at the end of stdin: long enough for the runtime to see a signal that was sent to this process together with the producer.
const SIGNAL_DELAY: Duration = Duration::from_millis(1);

/// Sends all of stdin, and fails only if the job already has other input. If not everything can be sent, no end is,
/// so that no host takes a part for the whole. `signals` must have been caught before the job began.
pub(in crate::job) async fn send(
    client: &Client,
    id: JobId,
    signals: Signals,
) -> Result<(), ClientError> {
    let Err(error) = try_send(client, id, signals).await else { return Ok(()) };
    match error.downcast::<ClientError>() {
        Ok(error) if error.code() == Some(ProblemCode::Conflict) => return Err(error),
        Ok(error) => note(format_args!("covey: cannot send stdin: {error}")),
        Err(error) if error.is::<Interrupted>() => {}
        Err(error) => note(format_args!("covey: cannot send stdin: {error:#}")),
    }
    abort(client, id).await;
    Ok(())
}

/// Says that no more input will come. If this does not arrive, the master finds out by the client's silence.
pub(in crate::job) async fn abort(client: &Client, id: JobId) {
    _ = client.abort_input(id).await;
}

/// Call it at the end of stdin. Ctrl-C also kills the producer, whose pipe then ends just as if it had finished.
pub(super) async fn was_interrupted(signals: &mut Signals) -> bool {
    tokio::time::timeout(SIGNAL_DELAY, signals.next()).await.is_ok()
}

async fn try_send(client: &Client, id: JobId, mut signals: Signals) -> anyhow::Result<()> {
    let (sender, mut reads) = mpsc::channel(READS_PER_REQUEST);
    std::thread::Builder::new().name("stdin".into()).spawn(move || read_stdin(&sender))?;
    let mut offset = 0;
    let mut unsent = Bytes::new();
    let mut end = false;
    loop {
        if unsent.is_empty() && !end {
            let mut parts = Vec::new();
            // With nothing read in time, an empty request shows the master that the client is alive.
            _ = tokio::time::timeout(
                HEARTBEAT_EVERY,
                reads.recv_many(&mut parts, READS_PER_REQUEST),
            )
            .await;
            let mut joined = BytesMut::new();
            for part in parts {
                let part = part?;
                end = part.is_empty();
                joined.extend_from_slice(&part);
            }
            unsent = joined.freeze();
            if end && was_interrupted(&mut signals).await {
                return Err(Interrupted.into());
            }
        }
        match client.send_input(id, offset, unsent.clone(), end).await {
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

/// Sends each read of stdin to the channel. The last is an error, or else is empty.
fn read_stdin(reads: &mpsc::Sender<io::Result<Vec<u8>>>) {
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
