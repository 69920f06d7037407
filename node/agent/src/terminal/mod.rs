//! A shell's terminal: moves bytes between a pseudo-terminal and the client's link, and records the output.
//!
//! The command runs under a supervisor, as any other. Its outcome passes through here, and is held back until the
//! client has had the last byte, since the master gives routes only to a job that is running.

mod recorder;

use std::io;
use std::path::Path;
use std::task::{Context, Poll};
use std::time::Duration;

use covey_agent_core::{CommandEvent, Input};
use covey_link::Link;
use covey_output::SecretMask;
use covey_report::{Outcome, OutputChunk, Reason, Status, Stream};
use covey_spec::{Terminal, WindowSize};
use covey_terminal::TerminalLink;
use covey_types::{JobId, Key};
use covey_wire::{TerminalChannel, TerminalMessage};
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use self::recorder::Recorder;
use crate::driver::EventSender;
use crate::os::{Pty, PtyName};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// How long a terminal waits for its client to come, or to come back, before it hangs up.
const WAIT_FOR_CLIENT: Duration = Duration::from_secs(60);
/// More than a pseudo-terminal holds. Past this, what is read after the command's end is a daemon's.
const MAX_LAST_BYTES: usize = 256 << 10;

/// Dropping it hangs the terminal up.
pub(crate) struct TerminalHandle {
    client: Key,
    inputs: mpsc::UnboundedSender<SessionInput>,
}

enum SessionInput {
    Link(Box<Link>),
    Cancel,
    Ended(Ended),
}

struct Ended {
    outcome: Box<Outcome>,
    is_reusable: bool,
}

struct Session {
    job: JobId,
    events: EventSender,
    inputs: mpsc::UnboundedReceiver<SessionInput>,
    /// `None` once the terminal has been hung up.
    pty: Option<Pty>,
    size: WindowSize,
    buffer: Box<[u8]>,
    channel: TerminalChannel,
    link: Option<TerminalLink>,
    last_linked: Instant,
    heartbeats: Interval,
    recorder: Recorder,
    reported_bytes: u64,
    is_client_gone: bool,
    /// Why the terminal was hung up while the command was running. This replaces the failure that SIGHUP causes.
    cut_short: Option<Outcome>,
    ended: Option<Ended>,
}

impl TerminalHandle {
    pub(crate) fn open(
        job: JobId,
        Terminal { client, size }: Terminal,
        term: Option<&str>,
        mask: Option<SecretMask>,
        spool: &Path,
        events: EventSender,
    ) -> io::Result<(Self, PtyName)> {
        let (pty, name) = Pty::open(size)?;
        let (sender, inputs) = mpsc::unbounded_channel();
        let mut heartbeats = tokio::time::interval(HEARTBEAT_EVERY);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut session = Session {
            job,
            events,
            inputs,
            pty: Some(pty),
            size,
            buffer: vec![0; TerminalMessage::MAX_DATA_BYTES].into(),
            channel: TerminalChannel::default(),
            link: None,
            last_linked: Instant::now(),
            heartbeats,
            recorder: Recorder::new(spool, size, term, mask),
            reported_bytes: 0,
            is_client_gone: false,
            cut_short: None,
            ended: None,
        };
        tokio::spawn(std::future::poll_fn(move |task| session.poll(task)));
        Ok((Self { client, inputs: sender }, name))
    }

    /// Takes a link in place of any other, if it is from the job's client.
    pub(crate) fn attach(&self, link: Box<Link>) {
        if link.peer().is_some_and(|peer| peer.key.0 == *self.client) {
            _ = self.inputs.send(SessionInput::Link(link));
        }
    }

    /// Cuts the client off at once. The supervisor stops the processes.
    pub(crate) fn cancel(&self) {
        _ = self.inputs.send(SessionInput::Cancel);
    }

    /// The session passes this on to the core, once its client has had all output or has gone.
    pub(crate) fn handle_ended(&self, outcome: Box<Outcome>, is_reusable: bool) {
        _ = self.inputs.send(SessionInput::Ended(Ended { outcome, is_reusable }));
    }
}

impl Session {
    fn poll(&mut self, task: &mut Context) -> Poll<()> {
        while let Poll::Ready(input) = self.inputs.poll_recv(task) {
            let Some(input) = input else {
                self.recorder.flush();
                return Poll::Ready(());
            };
            self.handle(input);
        }
        while self.heartbeats.poll_tick(task).is_ready() {
            self.handle_heartbeat();
        }
        while self.receive(task) | self.write_input(task) | self.read_output(task) {
            self.send(task);
        }
        self.send(task);
        let Some(ended) = self.ended.take_if(|_| self.is_client_gone) else { return Poll::Pending };
        self.finish(ended);
        Poll::Ready(())
    }

    fn handle(&mut self, input: SessionInput) {
        match input {
            SessionInput::Link(_) if self.is_client_gone => {}
            SessionInput::Link(link) => {
                self.link = TerminalLink::new(*link, &mut self.channel).ok()
            }
            SessionInput::Cancel => self.cut_short(Outcome::cancelled()),
            SessionInput::Ended(ended) => {
                self.close_pty();
                self.channel.send_exit(ended.outcome.clone());
                // A command that never began has no output to wait with.
                if matches!(ended.outcome.code, Some(Reason::CannotStart | Reason::PolicyDenied)) {
                    self.hang_up();
                }
                self.ended = Some(ended);
            }
        }
    }

    fn handle_heartbeat(&mut self) {
        if self.link.is_some() {
            self.last_linked = Instant::now();
            self.channel.report_consumed();
        } else if self.last_linked.elapsed() > WAIT_FOR_CLIENT && !self.is_client_gone {
            self.handle_client_left();
        }
        let size_bytes = self.recorder.flush();
        if std::mem::replace(&mut self.reported_bytes, size_bytes) != size_bytes {
            let chunk = OutputChunk {
                stream: Stream::Stdout,
                offset: size_bytes,
                bytes: Default::default(),
            };
            self.report(CommandEvent::Output(chunk));
        }
    }

    /// Returns whether anything has come.
    fn receive(&mut self, task: &mut Context) -> bool {
        let Some(Poll::Ready(received)) =
            self.link.as_mut().map(|it| it.poll_receive(task, &mut self.channel))
        else {
            return false;
        };
        let Ok(messages) = received else {
            self.link = None;
            return false;
        };
        for message in messages {
            match (message, &self.pty) {
                (TerminalMessage::Resize(size), Some(pty)) if size != self.size => {
                    self.size = size;
                    _ = pty.resize(size);
                    self.recorder.handle_resize(size);
                }
                (TerminalMessage::HangUp, _) => self.handle_client_left(),
                _ => {}
            }
        }
        true
    }

    fn send(&mut self, task: &mut Context) {
        self.link
            .take_if(|link| matches!(link.poll_send(task, &mut self.channel), Poll::Ready(Err(_))));
    }

    /// Returns whether the terminal has taken any keys.
    fn write_input(&mut self, task: &mut Context) -> bool {
        let keys = self.channel.received();
        let Some(pty) = self.pty.as_ref().filter(|_| !keys.is_empty()) else { return false };
        let Poll::Ready(written) = pty.poll_write(task, keys) else { return false };
        self.channel.consume(written.unwrap_or(keys.len()));
        true
    }

    /// Returns whether the terminal has given any output.
    fn read_output(&mut self, task: &mut Context) -> bool {
        let Some(pty) = self.pty.as_ref().filter(|_| self.channel.has_room()) else { return false };
        let Poll::Ready(Ok(mut length @ 1..)) = pty.poll_read(task, &mut self.buffer) else {
            return false;
        };
        // A read gives 4 KiB at most, so bulk output is gathered into fewer messages. An echo goes at once.
        while (1024..self.buffer.len()).contains(&length)
            && let Ok(more @ 1..) = pty.try_read(&mut self.buffer[length..])
        {
            length += more;
        }
        self.take_output(length);
        true
    }

    fn take_output(&mut self, length: usize) {
        self.channel.send(&self.buffer[..length]);
        self.recorder.handle_output(&self.buffer[..length]);
    }

    /// Takes the last output. The kernel then sends the command SIGHUP, if it is still running.
    fn close_pty(&mut self) {
        let Some(pty) = self.pty.take() else { return };
        let mut total_bytes = 0;
        while total_bytes < MAX_LAST_BYTES
            && let Ok(length @ 1..) = pty.try_read(&mut self.buffer)
        {
            self.take_output(length);
            total_bytes += length;
        }
    }

    fn handle_client_left(&mut self) {
        let outcome = Outcome::not_ok(Status::Cancelled, "its client has left");
        self.cut_short(outcome.with_code(Reason::Cancelled));
    }

    fn cut_short(&mut self, outcome: Outcome) {
        if self.ended.is_none() {
            self.cut_short.get_or_insert(outcome);
        }
        self.hang_up();
    }

    fn hang_up(&mut self) {
        self.close_pty();
        self.link = None;
        self.is_client_gone = true;
    }

    fn finish(&mut self, Ended { mut outcome, is_reusable }: Ended) {
        if let Some(cause) = self.cut_short.take().filter(|_| outcome.status == Status::Failed) {
            *outcome = cause;
        }
        *outcome = outcome.with_output_bytes([self.recorder.finish(), 0]);
        outcome.notices.extend(self.recorder.notice());
        self.report(CommandEvent::Ended { outcome, is_reusable });
    }

    fn report(&self, event: CommandEvent) {
        self.events.input(Input::Command { job: self.job, event });
    }
}
