//! The supervisor's and the agent's ends of a task's pipes.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::path::Path;
use std::task::{Context, Poll, ready};

use rustix::fs::{Mode, OFlags};
use tokio::io::Interest;
use tokio::net::unix::pipe;

/// A pipe's usual size. A pipe that is found full is widened, as is the buffer.
const NARROW_BYTES: usize = 64 << 10;
const WIDE_BYTES: usize = 1 << 20;
const WIDE_BUFFER_BYTES: usize = 256 << 10;

pub(crate) type Input = pipe::Sender;

pub(crate) fn input_of(pipe: PipeWriter) -> io::Result<Input> {
    Input::from_owned_fd(pipe.into())
}

/// Completes once no process has the pipe open for reading.
pub(crate) async fn readers_gone(input: &Input) {
    _ = input.ready(Interest::ERROR).await;
}

/// Makes a named pipe, and returns its end for reading and an end for writing.
pub(crate) fn make_named_pipe(path: &Path) -> io::Result<(File, File)> {
    _ = std::fs::remove_file(path);
    nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU)?;
    Ok((open_at_once(path, OFlags::RDONLY)?.into(), open_at_once(path, OFlags::WRONLY)?.into()))
}

/// Opens a named pipe for writing, and takes its name away. It fails if no one reads the pipe.
pub(super) fn open_named_pipe(path: &Path) -> io::Result<PipeWriter> {
    let writer = open_at_once(path, OFlags::WRONLY)?;
    std::fs::remove_file(path)?;
    Ok(writer.into())
}

/// Opens a named pipe without waiting for its other end. Reads and writes then wait as usual.
fn open_at_once(path: &Path, access: OFlags) -> io::Result<std::os::fd::OwnedFd> {
    let end = rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&end, OFlags::empty())?;
    Ok(end)
}

pub(crate) fn unread_bytes(pipe: impl AsFd) -> usize {
    rustix::io::ioctl_fionread(pipe).unwrap_or(0) as usize
}

pub(crate) struct Output(pipe::Receiver);

impl Output {
    pub(super) fn new(pipe: PipeReader) -> io::Result<Self> {
        pipe::Receiver::from_owned_fd(pipe.into()).map(Self)
    }

    /// Fills an empty buffer with some output. Returns whether the pipe is still open.
    pub(crate) fn poll_read(&mut self, cx: &mut Context, buffer: &mut Vec<u8>) -> Poll<bool> {
        buffer.reserve_exact(NARROW_BYTES);
        loop {
            _ = ready!(self.0.poll_read_ready(cx));
            match self.0.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(NARROW_BYTES) => {
                    super::kernel::widen(&self.0, WIDE_BYTES);
                    buffer.reserve_exact(WIDE_BUFFER_BYTES - NARROW_BYTES);
                }
                _ => {}
            }
            return Poll::Ready(!buffer.is_empty());
        }
    }

    /// Like [`Self::poll_read`], but takes what the pipe holds now, and no more: a daemon may go on writing for ever.
    pub(crate) async fn read_rest(&mut self, buffer: &mut Vec<u8>) -> bool {
        buffer.resize(unread_bytes(&self.0) + 1, 0);
        let mut filled = 0;
        let is_open = loop {
            match rustix::io::read(&self.0, &mut buffer[filled..]) {
                Ok(0) => break filled == buffer.len(),
                Ok(count) => filled += count,
                Err(_) => break true,
            }
        };
        buffer.truncate(filled);
        is_open
    }
}
