//! The user's own terminal, during `covey shell`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::task::{Context, Poll, ready};

use covey_spec::WindowSize;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Restores the terminal on its stderr if its stdin ends with no line, as it does when this process is killed.
const GUARD: &str =
    r#"trap '' HUP INT QUIT TERM TTOU; modes=$(stty -g <&2); echo; read -r _ || stty "$modes" <&2"#;

/// `None` if no stream is a terminal that has a size.
pub(crate) fn window_size() -> Option<WindowSize> {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())).ok()?;
    (size.ws_row > 0 && size.ws_col > 0)
        .then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Until this is dropped, or the process dies, stdin gives each key as it is typed.
pub(crate) struct RawMode {
    original: Termios,
    guard: Option<Child>,
}

impl RawMode {
    /// `None` if stdin is no terminal.
    pub(crate) fn enter() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let mode = Self { original: tcgetattr(io::stdin())?, guard: start_guard().ok() };
        let mut raw = mode.original.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Some(mode))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
        if let Some(mut guard) = self.guard.take() {
            _ = guard.stdin.take().map(|mut stdin| stdin.write_all(b"\n"));
            _ = guard.wait();
        }
    }
}

fn start_guard() -> io::Result<Child> {
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", GUARD])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(super::direct(io::stdin())?);
    let mut guard = command.spawn()?;
    // It writes a line once it has saved the modes.
    _ = guard.stdout.take().map(|mut stdout| stdout.read_exact(&mut [0]));
    Ok(guard)
}

/// Stdin or stdout, with no thread between it and the runtime. It is not made non-blocking, since that would
/// also hold for the other processes that have it.
pub(crate) enum StandardStream {
    Watched(AsyncFd<File>),
    /// A file, which cannot be watched and is always ready.
    Ready(File),
}

impl StandardStream {
    #[expect(unsafe_code, reason = "only AsyncFd watches a terminal")]
    pub(crate) fn new(stream: impl AsFd, interest: Interest) -> io::Result<Self> {
        // SAFETY: a `File` owns one open descriptor for its whole life, and nothing here replaces the file.
        match unsafe { AsyncFd::register_with_interest(super::direct(&stream)?, interest) } {
            Ok(watched) => Ok(Self::Watched(watched)),
            Err(_) => super::direct(stream).map(Self::Ready),
        }
    }

    pub(crate) fn poll_read(
        &self,
        task: &mut Context,
        bytes: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(ready!(self.poll_ready(task, PollFlags::IN))?.read(bytes))
    }

    pub(crate) fn poll_write(&self, task: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(ready!(self.poll_ready(task, PollFlags::OUT))?.write(bytes))
    }

    fn poll_ready(&self, task: &mut Context, wanted: PollFlags) -> Poll<io::Result<&File>> {
        let watched = match self {
            Self::Watched(watched) => watched,
            Self::Ready(file) => return Poll::Ready(Ok(file)),
        };
        loop {
            let polled = if wanted == PollFlags::IN {
                watched.poll_read_ready(task)
            } else {
                watched.poll_write_ready(task)
            };
            let mut readiness = ready!(polled)?;
            if rustix::event::poll(&mut [PollFd::new(watched, wanted)], Some(&Timespec::default()))
                == Ok(1)
            {
                return Poll::Ready(Ok(watched.get_ref()));
            }
            readiness.clear_ready();
        }
    }
}

pub(crate) enum TerminalSignal {
    Resized,
    Stop,
}

pub(crate) struct TerminalSignals {
    resized: Signal,
    stops: [Signal; 4],
}

impl TerminalSignals {
    pub(crate) fn catch() -> io::Result<Self> {
        let stops = [
            signal(SignalKind::hangup())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::quit())?,
            signal(SignalKind::terminate())?,
        ];
        Ok(Self { resized: signal(SignalKind::window_change())?, stops })
    }

    pub(crate) fn poll(&mut self, task: &mut Context) -> Poll<TerminalSignal> {
        if self.stops.iter_mut().any(|stop| stop.poll_recv(task).is_ready()) {
            return Poll::Ready(TerminalSignal::Stop);
        }
        self.resized.poll_recv(task).map(|_| TerminalSignal::Resized)
    }
}
