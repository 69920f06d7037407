//! A small process that forks a supervisor for each listener that it is sent. A fork takes a tenth of the time of
//! starting this program again, and shares its memory.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::unistd::ForkResult;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// A server that has taken nothing for this long counts as dead.
const SEND_WITHIN: Duration = Duration::from_secs(2);

/// The agent's end. The server exits when this is dropped.
pub(crate) struct ForkServer(UnixStream);

#[derive(PartialEq, Eq)]
pub(crate) enum Forked {
    /// This is a new process, whose stdin is its listener.
    Yes,
    /// This is the server, and its agent has gone.
    No,
}

impl ForkServer {
    pub(crate) fn start(subcommand: &str, folder: &Path) -> io::Result<Self> {
        let (own, other) = UnixStream::pair()?;
        own.set_write_timeout(Some(SEND_WITHIN))?;
        let mut child = crate::os::own_command(subcommand)
            .current_dir(folder)
            .stdin(OwnedFd::from(other))
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(Self(own))
    }

    pub(crate) fn fork(&self, listener: &UnixListener) -> io::Result<()> {
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [listener.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
            .map(drop)?)
    }
}

/// Returns in each new process, and in the server once its agent has gone. The caller must have no other thread.
#[expect(unsafe_code, reason = "no safe wrapper forks, or ignores a signal")]
pub(crate) fn serve_forks() -> io::Result<Forked> {
    // SAFETY: to ignore a signal runs no code. The kernel then reaps this process's children.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    // What the lookup of a user loads is then shared too.
    _ = crate::os::Account::find(None);
    super::trim_heap();
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                io::stdin(),
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        if received.bytes == 0 {
            return Ok(Forked::No);
        }
        let listener = control.drain().find_map(|message| {
            if let RecvAncillaryMessage::ScmRights(mut all) = message { all.next() } else { None }
        });
        let Some(listener) = listener else { continue };
        // SAFETY: this process has one thread, so the child may do anything. If the fork fails, the agent sees the listener close.
        if let Ok(ForkResult::Child) = unsafe { nix::unistd::fork() } {
            rustix::stdio::dup2_stdin(listener)?;
            return Ok(Forked::Yes);
        }
    }
}
