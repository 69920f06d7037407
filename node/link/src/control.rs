//! Runs a control link: frames both ways, and heartbeats that show when the other end has gone.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use covey_base::frame;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::{Link, os};

pub const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// Three heartbeats, and a second for the last to arrive.
const SILENT_AFTER: Duration = Duration::from_secs(16);
const MAX_WRITE_BYTES: usize = 64 << 10;
/// What the kernel may hold unsent, and so the most bulk that an urgent message waits behind.
const MAX_UNSENT_BYTES: u32 = 128 << 10;

/// The encoded messages to send on a link. Each queue waits for those above it to be empty.
pub struct Outgoing {
    /// Closing this queue ends the link.
    pub urgent: mpsc::Receiver<Bytes>,
    pub relayed: Option<mpsc::Receiver<Bytes>>,
    pub bulk: Option<mpsc::Receiver<Bytes>>,
}

/// What is sent on a link that has been quiet.
pub trait Heartbeat {
    fn every(&self) -> Duration;
    fn message(&self) -> Bytes;
}

/// Sends `outgoing`, and hands `incoming` what `wrap` makes of each message that arrives, until the
/// link or either channel ends.
pub async fn run_control_link<Event>(
    mut link: Link,
    Outgoing { mut urgent, mut relayed, mut bulk }: Outgoing,
    heartbeat: impl Heartbeat,
    max_incoming_bytes: usize,
    incoming: &mpsc::Sender<Event>,
    wrap: impl Fn(Bytes) -> io::Result<Option<Event>>,
) -> io::Error {
    link.stream.get_mut().0.get_mut().rely_on_heartbeats();
    if bulk.is_some()
        && let Some(tcp) = link.socket().tcp()
    {
        os::limit_unsent(tcp, MAX_UNSENT_BYTES);
    }
    let (mut reader, mut writer) = tokio::io::split(link.stream);
    let closed = || io::Error::new(ErrorKind::ConnectionAborted, "closed by this end");
    let read = async {
        loop {
            let message =
                timeout(SILENT_AFTER, frame::read_encoded(&mut reader, max_incoming_bytes));
            let silent = |_| io::Error::new(ErrorKind::TimedOut, "no heartbeat");
            let Some(event) = wrap(message.await.map_err(silent)??.into())? else { continue };
            incoming.send(event).await.map_err(|_| closed())?;
        }
    };
    let write = async {
        loop {
            let mut next = Some(tokio::select! {
                biased;
                message = urgent.recv() => message.ok_or_else(closed)?,
                Some(message) = async { relayed.as_mut()?.recv().await } => message,
                Some(message) = async { bulk.as_mut()?.recv().await } => message,
                () = tokio::time::sleep(heartbeat.every()) => heartbeat.message(),
            });
            let mut buffer = Vec::new();
            while let Some(message) = next.take() {
                buffer.extend((message.len() as u32).to_be_bytes());
                buffer.extend_from_slice(&message);
                if buffer.len() < MAX_WRITE_BYTES {
                    next = urgent.try_recv().ok().or_else(|| relayed.as_mut()?.try_recv().ok());
                }
            }
            frame::write_bytes(&mut writer, &buffer).await?;
        }
    };
    let Err(error): io::Result<Infallible> =
        tokio::select! { end = read => end, end = write => end };
    error
}
