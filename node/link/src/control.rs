//! Runs a control link: frames both ways, and heartbeats that show when the other end has gone.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::{Link, frame};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// Three heartbeats, and a second for the last to arrive.
const SILENT_AFTER: Duration = Duration::from_secs(16);
const MAX_WRITE_BYTES: usize = 64 << 10;

/// Sends `outgoing` and hands what arrives to `incoming`, until the link or either channel ends.
pub async fn pump<Out: Serialize, In: DeserializeOwned, Event>(
    link: Link,
    mut outgoing: mpsc::Receiver<Out>,
    heartbeat: Out,
    max_incoming_bytes: usize,
    incoming: &mpsc::Sender<Event>,
    wrap: impl Fn(In) -> Event,
) -> io::Error {
    let (mut reader, mut writer) = tokio::io::split(link.stream);
    let closed = || io::Error::new(ErrorKind::ConnectionAborted, "closed by this end");
    let read = async {
        loop {
            let message = timeout(SILENT_AFTER, frame::read(&mut reader, max_incoming_bytes)).await;
            let message =
                message.map_err(|_| io::Error::new(ErrorKind::TimedOut, "no heartbeat"))?;
            incoming.send(wrap(message?)).await.map_err(|_| closed())?;
        }
    };
    let write = async {
        loop {
            let mut buffer = Vec::new();
            match timeout(HEARTBEAT_EVERY, outgoing.recv()).await {
                Ok(message) => frame::append(&mut buffer, &message.ok_or_else(closed)?),
                Err(_) => frame::append(&mut buffer, &heartbeat),
            }
            while buffer.len() < MAX_WRITE_BYTES
                && let Ok(message) = outgoing.try_recv()
            {
                frame::append(&mut buffer, &message);
            }
            frame::write_bytes(&mut writer, &buffer).await?;
        }
    };
    let Err(error): io::Result<Infallible> =
        tokio::select! { end = read => end, end = write => end };
    error
}
