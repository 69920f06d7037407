//! Shows a job. The view has a thread of its own, so a stdout that blocks holds up nothing but the events.

mod buffer;
mod capacity;
mod changes;
mod failures;
mod flow_steps;
mod gather;
mod host_lines;
mod job_state;
mod outdir;
mod progress;
mod screen;
mod sink;
mod terminal;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use covey_args::OutputFlags;
use covey_report::Tagged;
use covey_spec::JobKind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub(crate) use self::capacity::{describe_amounts, print_capacity};
pub(crate) use self::changes::Comparison;
pub(crate) use self::failures::{FailureSummary, describe, format_seconds};
use self::screen::Screen;
use crate::common::output::{self, StdoutClosed};

const MAX_QUEUED: usize = 64;
/// How long a burst of events may keep what they print from being written.
const FLUSH_EVERY: Duration = Duration::from_millis(10);
/// How often a quiet job looks whether its stdout has been closed.
const CHECK_STDOUT_EVERY: Duration = Duration::from_millis(200);

/// How a job is shown.
#[derive(Clone, Default)]
pub(crate) struct Style {
    pub(crate) json: bool,
    pub(crate) quiet: bool,
    /// Each host's result is a line of stdout.
    pub(crate) lists_results: bool,
    /// Present if the job only compares, so that its changes go to stdout.
    pub(crate) comparison: Option<Comparison>,
    /// A transfer's size on each host, where it is known before any progress.
    pub(crate) size_bytes: Option<u64>,
    pub(crate) output: OutputFlags,
    /// How each step of a flow asks to be shown, by the step's name.
    pub(crate) steps: BTreeMap<String, StepStyle>,
    /// A flow's steps go to stdout at the end, each once, and not to stderr as they happen.
    pub(crate) lists_steps: bool,
}

#[derive(Clone, Default)]
pub(crate) struct StepStyle {
    pub(crate) output: OutputFlags,
    pub(crate) quiet: bool,
}

impl Style {
    /// Whether stdout is free for results. In a command or a flow it has the hosts' own stdout.
    pub(crate) fn lists_results_of(kind: JobKind) -> bool {
        !matches!(kind, JobKind::Exec | JobKind::Flow)
    }
}

enum Message {
    Event(Box<Tagged>, Bytes, Slot),
    Note(String),
    Finish,
}

/// A place in the view's queue.
pub(crate) struct Slot {
    _permit: OwnedSemaphorePermit,
}

pub(crate) struct View {
    messages: mpsc::Sender<Message>,
    slots: Arc<Semaphore>,
    ended: oneshot::Receiver<anyhow::Result<()>>,
}

impl View {
    pub(crate) fn open(style: Style) -> anyhow::Result<Self> {
        // Each long line that is held back takes a file descriptor.
        _ = covey_base::raise_file_limit();
        let mut screen = Screen::new(style)?;
        let (messages, queue) = mpsc::channel();
        let (end, ended) = oneshot::channel();
        let run = move || end.send(run(&mut screen, &queue));
        std::thread::Builder::new()
            .name("view".into())
            .spawn(run)
            .context("cannot start a thread")?;
        Ok(Self { messages, slots: Semaphore::new(MAX_QUEUED).into(), ended })
    }

    /// Waits until the view can take an event. Cancel-safe.
    pub(crate) fn reserve_slot(&self) -> impl Future<Output = Slot> + use<> {
        let slots = self.slots.clone();
        async {
            Slot { _permit: slots.acquire_owned().await.expect("the semaphore is never closed") }
        }
    }

    pub(crate) fn show(&self, slot: Slot, event: Tagged, bytes: Bytes) {
        _ = self.messages.send(Message::Event(event.into(), bytes, slot));
    }

    pub(crate) fn note(&self, text: impl Display) {
        if self.ended.is_terminated()
            || self.messages.send(Message::Note(text.to_string())).is_err()
        {
            output::note(text);
        }
    }

    /// Completes once the view has finished, or has failed. Cancel-safe.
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
        let mut next = match queue
            .recv_timeout(wait.map_or(CHECK_STDOUT_EVERY, |wait| wait.min(CHECK_STDOUT_EVERY)))
        {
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
                Message::Event(event, bytes, _slot) => screen.show(*event, &bytes)?,
                Message::Note(text) => screen.note(&text),
                Message::Finish => return screen.finish(),
            }
            if began.elapsed() < FLUSH_EVERY {
                next = queue.try_recv().ok();
            }
        }
        // While events are waiting, the end of a held line may be among them.
        if began.elapsed() < FLUSH_EVERY {
            screen.handle_timeout(began)?;
        }
        screen.flush()?;
    }
}
