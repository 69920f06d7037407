//! Pseudo-terminals. The agent has the master side, and a supervisor opens the slave side for its task.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll, ready};

use covey_spec::WindowSize;
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::os::PtyName;

pub(crate) struct Pty {
    master: AsyncFd<File>,
    /// With no slave open, a read of the master would fail.
    _slave: File,
}

impl Pty {
    pub(crate) fn open(size: WindowSize) -> io::Result<(Self, PtyName)> {
        let master = File::from(rustix::pty::openpt(
            OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
        )?);
        rustix::pty::grantpt(&master)?;
        rustix::pty::unlockpt(&master)?;
        let path = PathBuf::from(OsString::from_vec(
            rustix::pty::ptsname(&master, Vec::new())?.into_bytes(),
        ));
        let slave = open_slave(&path)?;
        slave.set_permissions(Permissions::from_mode(0o600))?;
        let mut modes = termios::tcgetattr(&slave)?;
        // A backspace then erases a whole character. FreeBSD has no such mode.
        modes.input_modes |= InputModes::from_name("IUTF8").unwrap_or(InputModes::empty());
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        let name = PtyName { path, changed: changed(&slave)? };
        let pty = Self {
            master: super::watch(master, Interest::READABLE | Interest::WRITABLE)?,
            _slave: slave,
        };
        pty.resize(size)?;
        Ok((pty, name))
    }

    pub(crate) fn resize(&self, size: WindowSize) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(&self.master, size)?)
    }

    /// Reads what is there now.
    pub(crate) fn try_read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        self.master.get_ref().read(bytes)
    }

    pub(crate) fn poll_read(
        &self,
        task: &mut Context,
        bytes: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Ok(read) =
                ready!(self.master.poll_read_ready(task))?.try_io(|_| self.try_read(bytes))
            {
                return Poll::Ready(read);
            }
        }
    }

    pub(crate) fn poll_write(&self, task: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            if let Ok(written) =
                ready!(self.master.poll_write_ready(task))?.try_io(|it| it.get_ref().write(bytes))
            {
                return Poll::Ready(written);
            }
        }
    }
}

/// Fails if the terminal has been closed, and its path given to someone else's.
pub(super) fn open_named(name: &PtyName) -> io::Result<File> {
    let slave = open_slave(&name.path)?;
    if changed(&slave)? == name.changed {
        Ok(slave)
    } else {
        Err(io::Error::other("its terminal has been closed"))
    }
}

fn open_slave(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?
        .into())
}

fn changed(slave: &File) -> io::Result<(i64, i64)> {
    slave.metadata().map(|it| (it.ctime(), it.ctime_nsec()))
}
