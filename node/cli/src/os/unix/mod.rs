//! Signals, the terminal and the usual folders, on Unix.

pub(crate) mod service;
pub(crate) mod terminal;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Stat, fstat, stat};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::StopSignal;

/// The signals that ask a command to stop.
pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// From here on, these signals wait for [`Self::next`] and no longer end the process.
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub(crate) async fn next(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.interrupt.recv() => StopSignal::CtrlC,
            _ = self.terminate.recv() => StopSignal::Terminate,
        }
    }
}

pub(crate) fn agent_data() -> PathBuf {
    "/var/lib/covey".into()
}

pub(crate) fn config_folder() -> Option<PathBuf> {
    xdg_folder("XDG_CONFIG_HOME", ".config")
}

/// `None` if the folder is another user's, as it may be under `sudo`.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    let folder = xdg_folder("XDG_CACHE_HOME", ".cache")?;
    let nearest = folder.ancestors().find_map(|it| rustix::fs::stat(it).ok())?;
    (nearest.st_uid == rustix::process::geteuid().as_raw()).then_some(folder)
}

fn xdg_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let given = std::env::var_os(variable).map(PathBuf::from);
    given.filter(|path| path.is_absolute()).or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

/// Whether the reader of a pipe has gone, though nothing has been written since.
pub(crate) fn is_stdout_closed() -> bool {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
    let answered = rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok();
    answered && polled[0].revents().contains(PollFlags::ERR)
}

pub(crate) fn is_stdin_piped() -> bool {
    let kind = fstat(io::stdin()).map(|it| FileType::from_raw_mode(it.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::Socket | FileType::RegularFile))
}

/// Whether piped stdin has ended with no bytes left. A parent that closes it at once is given a moment to do so.
pub(crate) fn is_stdin_empty() -> bool {
    let stdin = io::stdin();
    let moment = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    let is_ready =
        rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&moment)) == Ok(1);
    is_ready && rustix::io::ioctl_fionread(&stdin) == Ok(0)
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    stat(path).map(file_identity) == fstat(io::stdin()).map(file_identity)
}

pub(crate) fn is_stderr_stdout() -> bool {
    fstat(io::stdout()).map(file_identity) == fstat(io::stderr()).map(file_identity)
}

fn file_identity(stat: Stat) -> impl PartialEq {
    (stat.st_dev, stat.st_ino)
}

/// One of this process's streams, with no buffer and no lock.
pub(crate) fn direct(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// The terminal, to read and to write, whatever the streams are.
pub(crate) fn open_terminal() -> io::Result<(File, File)> {
    let terminal = File::options().read(true).write(true).open("/dev/tty")?;
    Ok((terminal.try_clone()?, terminal))
}

/// Until this is dropped, the terminal does not show what is typed.
pub(crate) struct NoEcho(File, Termios);

impl NoEcho {
    pub(crate) fn on(keys: &File) -> io::Result<Self> {
        let original = tcgetattr(keys)?;
        let keys = keys.try_clone()?;
        let mut quiet = original.clone();
        quiet.local_modes.remove(LocalModes::ECHO);
        tcsetattr(&keys, OptionalActions::Now, &quiet)?;
        Ok(Self(keys, original))
    }
}

impl Drop for NoEcho {
    fn drop(&mut self) {
        _ = tcsetattr(&self.0, OptionalActions::Now, &self.1);
    }
}

/// Runs the program's work.
pub(crate) fn enter<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    work()
}
