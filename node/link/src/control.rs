//! Runs a control link: frames both ways, and heartbeats that show when the other end has gone.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::{Link, frame, os};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// Three heartbeats, and a second for the last to arrive.
const SILENT_AFTER: Duration = Duration::from_secs(16);
const MAX_WRITE_BYTES: usize = 64 << 10;
/// What the kernel may hold unsent, and so the most bulk that an urgent message waits behind.
const MAX_UNSENT_BYTES: u32 = 128 << 10;

/// The messages to send on a link. Bulk goes only while nothing urgent waits.
pub struct Outgoing<Out> {
    pub urgent: mpsc::Receiver<Out>,
    pub bulk: Option<mpsc::Receiver<Out>>,
}

/// Sends `outgoing` and hands what arrives to `incoming`, until the link or either channel ends.
pub async fn pump<Out: Serialize, In: DeserializeOwned, Event>(
    link: Link,
    Outgoing { mut urgent, mut bulk }: Outgoing<Out>,
    heartbeat: impl Fn() -> Out,
    max_incoming_bytes: usize,
    incoming: &mpsc::Sender<Event>,
    wrap: impl Fn(In) -> Event,
) -> io::Error {
    if bulk.is_some() {
        os::limit_unsent(link.socket(), MAX_UNSENT_BYTES);
    }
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
            tokio::select! {
                biased;
                message = urgent.recv() => frame::append(&mut buffer, &message.ok_or_else(closed)?),
                Some(message) = async { bulk.as_mut()?.recv().await } => frame::append(&mut buffer, &message),
                () = tokio::time::sleep(HEARTBEAT_EVERY) => frame::append(&mut buffer, &heartbeat()),
            }
            while buffer.len() < MAX_WRITE_BYTES
                && let Ok(message) = urgent.try_recv()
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
