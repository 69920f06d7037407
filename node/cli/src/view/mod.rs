//! Shows a job. It has a thread of its own, so a stdout that blocks holds up nothing but the events.

mod bars;
mod gather;
mod held;
mod lines;
mod outdir;
mod part;
mod screen;
mod sink;
mod tally;
mod terminal;
mod tree;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use covey_args::OutputFlags;
use covey_report::Tagged;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use self::screen::Screen;
pub(crate) use self::tally::{Tally, describe, format_seconds};
use crate::output::{self, StdoutClosed};

const MAX_QUEUED: usize = 64;
/// How long a burst of events may keep what they print from being written.
const FLUSH_EVERY: Duration = Duration::from_millis(10);
/// How often a quiet job looks whether its stdout has been closed.
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub(crate) struct Style {
    pub(crate) json: bool,
    pub(crate) quiet: bool,
    /// Each host's result is a line of stdout. A command's stdout is its own.
    pub(crate) results: bool,
    /// What hosts would do is the job's data.
    pub(crate) rehearsal: bool,
    /// A transfer's size on each host, where it is known before any progress.
    pub(crate) size_bytes: Option<u64>,
    pub(crate) output: OutputFlags,
    /// How each step of a flow asks to be shown, and whether quietly.
    pub(crate) steps: BTreeMap<String, (OutputFlags, bool)>,
    /// A flow's steps are the data, and go to stdout.
    pub(crate) report: bool,
}

enum Message {
    Event(Box<Tagged>, Bytes, Room),
    Note(String),
    Finish,
}

/// A place in the view's queue.
pub(crate) struct Room {
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct View {
    messages: mpsc::Sender<Message>,
    room: Arc<Semaphore>,
    ended: oneshot::Receiver<anyhow::Result<()>>,
}

impl View {
    pub(crate) fn open(style: Style) -> anyhow::Result<Self> {
        // Each long line that is held back takes a descriptor.
        _ = covey_base::raise_file_limit();
        let (mut screen, (messages, queue), (end, ended)) =
            (Screen::new(style)?, mpsc::channel(), oneshot::channel());
        let run = move || end.send(run(&mut screen, &queue));
        std::thread::Builder::new()
            .name("view".into())
            .spawn(run)
            .context("cannot start a thread")?;
        Ok(Self { messages, room: Semaphore::new(MAX_QUEUED).into(), ended })
    }

    /// Waits until the view can take an event. Cancel-safe.
    pub(crate) fn room(&self) -> impl Future<Output = Room> + use<> {
        let room = self.room.clone();
        async { Room { _permit: room.acquire_owned().await.expect("it is never closed") } }
    }

    pub(crate) fn show(&self, room: Room, event: Tagged, bytes: Bytes) {
        _ = self.messages.send(Message::Event(event.into(), bytes, room));
    }

    pub(crate) fn note(&self, text: impl Display) {
        if self.ended.is_terminated()
            || self.messages.send(Message::Note(text.to_string())).is_err()
        {
            output::note(text);
        }
    }

    /// Completes once it has finished, or has failed. Cancel-safe.
    pub(crate) async fn ended(&mut self) -> anyhow::Result<()> {
        if self.ended.is_terminated() {
            return Ok(());
        }
        (&mut self.ended).await.context("the view has crashed")?
    }

    /// Waits until everything has been printed. Cancel-safe.
    pub(crate) async fn finish(&mut self) -> anyhow::Result<()> {
        _ = self.messages.send(Message::Finish);
        self.ended().await
    }
}

fn run(screen: &mut Screen, queue: &mpsc::Receiver<Message>) -> anyhow::Result<()> {
    loop {
        let wait = screen.deadline().map(|due| due.saturating_duration_since(Instant::now()));
        let mut next =
            match queue.recv_timeout(wait.map_or(LOOK_EVERY, |wait| wait.min(LOOK_EVERY))) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Disconnected) => Some(Message::Finish),
                Err(RecvTimeoutError::Timeout) => {
                    ensure!(!crate::os::is_stdout_closed(), StdoutClosed);
                    None
                }
            };
        let began = Instant::now();
        while let Some(message) = next.take() {
            match message {
                Message::Event(event, bytes, _room) => screen.show(&event, &bytes)?,
                Message::Note(text) => screen.note(&text),
                Message::Finish => return screen.finish(),
            }
            next = (began.elapsed() < FLUSH_EVERY).then(|| queue.try_recv().ok()).flatten();
        }
        // While events are waiting, the end of a held line may be among them.
        if began.elapsed() < FLUSH_EVERY {
            screen.handle_timeout(began)?;
        }
        screen.flush()?;
    }
}
