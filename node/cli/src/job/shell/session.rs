//! Moves keys and output between this terminal and a shell's, over one link after another.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use covey_link::Link;
use covey_report::Outcome;
use covey_terminal::TerminalLink;
use covey_wire::{TerminalChannel, TerminalMessage};
use tokio::io::Interest;
use tokio::time::{Instant, Interval, MissedTickBehavior, Sleep};

use super::keys::Keys;
use crate::os::terminal::{RawMode, StandardStream, TerminalSignal, TerminalSignals, window_size};

/// The host sends a heartbeat each second.
const SILENT_AFTER: Duration = Duration::from_secs(4);
const REPEAT_END_OF_FILE_EVERY: Duration = Duration::from_millis(200);
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// Turns off the alternate screen, mouse reports, bracketed paste, the application keypad and colours, and shows the cursor.
const RESET_SCREEN: &[u8] = b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\x1b[m\x1b[?25h";

pub(super) enum SessionEvent {
    /// The host has answered on a new link.
    Attached,
    LinkLost,
    /// The command has ended, and all its output has been written.
    Exited(Box<Outcome>),
    /// The user has left, by `~.` or a signal.
    Left,
    OutputFailed(io::Error),
}

pub(super) struct Session {
    channel: TerminalChannel,
    link: Option<TerminalLink>,
    last_heard: Instant,
    silence: Pin<Box<Sleep>>,
    signals: TerminalSignals,
    stdin: Stdin,
    stdout: StandardStream,
    raw_mode: Option<RawMode>,
    keys: Keys,
    buffer: Box<[u8]>,
    is_login_shell: bool,
    exit: Option<Box<Outcome>>,
}

enum Stdin {
    /// Until the shell has begun, Ctrl-C is a signal, and keys wait in the terminal.
    Untouched,
    Open(StandardStream),
    Ended(Interval),
}

impl Session {
    pub(super) fn new(is_login_shell: bool) -> io::Result<Self> {
        Ok(Self {
            channel: TerminalChannel::default(),
            link: None,
            last_heard: Instant::now(),
            silence: Box::pin(tokio::time::sleep(SILENT_AFTER)),
            signals: TerminalSignals::catch()?,
            stdin: Stdin::Untouched,
            stdout: StandardStream::new(io::stdout(), Interest::WRITABLE)?,
            raw_mode: None,
            keys: Keys::default(),
            buffer: vec![0; TerminalMessage::MAX_DATA_BYTES].into(),
            is_login_shell,
            exit: None,
        })
    }

    pub(super) fn attach(&mut self, link: Link) -> io::Result<()> {
        self.link = Some(TerminalLink::new(link, &mut self.channel)?);
        self.last_heard = Instant::now();
        self.send_size();
        Ok(())
    }

    /// Call it once the host has first answered.
    pub(super) fn take_keyboard(&mut self) -> io::Result<()> {
        self.raw_mode = RawMode::enter()?;
        self.stdin = Stdin::Open(StandardStream::new(io::stdin(), Interest::READABLE)?);
        Ok(())
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> SessionEvent {
        std::future::poll_fn(|task| self.poll(task)).await
    }

    /// Undoes the modes that a program has set, if it could not do so itself.
    pub(super) fn reset_screen(&self) {
        let mut stdout = io::stdout();
        if self.raw_mode.is_some() && stdout.is_terminal() {
            _ = stdout.write_all(RESET_SCREEN).and_then(|()| stdout.flush());
        }
    }

    /// Restores the terminal, and tells the host that no client will come. Returns whether the host has heard.
    pub(super) async fn hang_up(mut self) -> bool {
        self.raw_mode = None;
        let Some(mut link) = self.link.take() else { return false };
        self.channel.send_now(TerminalMessage::HangUp);
        // The host answers by closing the link. To close it first could discard the message.
        let closed = std::future::poll_fn(|task| {
            _ = link.poll_send(task, &mut self.channel);
            while std::task::ready!(link.poll_receive(task, &mut self.channel)).is_ok() {}
            Poll::Ready(())
        });
        tokio::time::timeout(HANG_UP_TIMEOUT, closed).await.is_ok()
    }

    fn poll(&mut self, task: &mut Context) -> Poll<SessionEvent> {
        while let Poll::Ready(signal) = self.signals.poll(task) {
            match signal {
                TerminalSignal::Resized => self.send_size(),
                TerminalSignal::Stop => return Poll::Ready(SessionEvent::Left),
            }
        }
        loop {
            match self.move_bytes(task) {
                Ok(true) => {}
                Ok(false) => break,
                Err(event) => return Poll::Ready(event),
            }
        }
        if let Some(outcome) = self.exit.take_if(|_| self.channel.received().is_empty()) {
            return Poll::Ready(SessionEvent::Exited(outcome));
        }
        while self.link.is_some() && self.silence.as_mut().poll(task).is_ready() {
            if self.last_heard.elapsed() >= SILENT_AFTER {
                return Poll::Ready(self.lose_link());
            }
            self.silence.as_mut().reset(self.last_heard + SILENT_AFTER);
        }
        Poll::Pending
    }

    /// Returns whether any have moved.
    fn move_bytes(&mut self, task: &mut Context) -> Result<bool, SessionEvent> {
        let has_read = self.read_keys(task)?;
        if let Some(link) = &mut self.link
            && let Poll::Ready(Err(_)) = link.poll_send(task, &mut self.channel)
        {
            return Err(self.lose_link());
        }
        Ok(has_read | self.receive(task)? | self.write_output(task)?)
    }

    fn read_keys(&mut self, task: &mut Context) -> Result<bool, SessionEvent> {
        // Typed keys are always read, so that `~.` works while the host takes none.
        if !self.channel.has_room() && self.raw_mode.is_none() {
            return Ok(false);
        }
        let read = match &mut self.stdin {
            Stdin::Untouched => return Ok(false),
            Stdin::Open(stdin) => stdin.poll_read(task, &mut self.buffer),
            Stdin::Ended(repeats) => {
                let is_due = repeats.poll_tick(task).is_ready();
                if is_due {
                    self.channel.send(self.keys.end_of_file(self.is_login_shell));
                }
                return Ok(is_due);
            }
        };
        match (read, &self.raw_mode) {
            (Poll::Pending, _) => return Ok(false),
            (Poll::Ready(Ok(length @ 1..)), Some(_)) => self
                .channel
                .send(&self.keys.typed(&self.buffer[..length]).ok_or(SessionEvent::Left)?),
            (Poll::Ready(Ok(length @ 1..)), None) => {
                self.keys.piped(&self.buffer[..length]);
                self.channel.send(&self.buffer[..length]);
            }
            (Poll::Ready(Err(error)), _) if is_transient(&error) => {}
            (Poll::Ready(Ok(0)), None) => {
                let mut repeats = tokio::time::interval(REPEAT_END_OF_FILE_EVERY);
                repeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
                self.stdin = Stdin::Ended(repeats);
            }
            // The terminal has been closed, or stdin has failed.
            (Poll::Ready(_), _) => return Err(SessionEvent::Left),
        }
        Ok(true)
    }

    fn receive(&mut self, task: &mut Context) -> Result<bool, SessionEvent> {
        let was_attached = self.channel.is_resumed();
        let Some(Poll::Ready(received)) =
            self.link.as_mut().map(|it| it.poll_receive(task, &mut self.channel))
        else {
            return Ok(false);
        };
        self.last_heard = Instant::now();
        for message in received.map_err(|_| self.lose_link())? {
            if let TerminalMessage::Exit(outcome) = message {
                self.exit = Some(outcome);
            }
        }
        if self.channel.is_resumed() && !was_attached {
            Err(SessionEvent::Attached)
        } else {
            Ok(true)
        }
    }

    fn write_output(&mut self, task: &mut Context) -> Result<bool, SessionEvent> {
        let output = self.channel.received();
        if output.is_empty() {
            return Ok(false);
        }
        // A write blocks until all of it is taken, and keys are not read meanwhile.
        match self
            .stdout
            .poll_write(task, &output[..output.len().min(TerminalMessage::MAX_DATA_BYTES)])
        {
            Poll::Pending => return Ok(false),
            Poll::Ready(Ok(length)) => self.channel.consume(length),
            Poll::Ready(Err(error)) if is_transient(&error) => {}
            Poll::Ready(Err(error)) => return Err(SessionEvent::OutputFailed(error)),
        }
        // Time that was spent here is no silence of the host's.
        self.last_heard = Instant::now();
        Ok(true)
    }

    fn send_size(&mut self) {
        if let Some(size) = window_size() {
            self.channel.send_now(TerminalMessage::Resize(size));
        }
    }

    fn lose_link(&mut self) -> SessionEvent {
        self.link = None;
        SessionEvent::LinkLost
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
}
