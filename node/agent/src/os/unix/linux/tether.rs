//! Has the kernel kill a process group when this process ends, even by KILL.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use rustix::process::Pid;

/// The `libc` crate lacks it for some targets.
const F_SETSIG: libc::c_int = 10;

/// When one end of a pipe closes, the kernel signals the owner of the other. Here both ends' owner is the group, and
/// their signal is KILL.
pub(crate) struct Tether {
    _ends: (PipeReader, PipeWriter),
}

impl Tether {
    #[expect(unsafe_code, reason = "no safe wrapper sets a descriptor's owner or signal")]
    pub(crate) fn new(group: Pid) -> io::Result<Self> {
        let ends = io::pipe()?;
        let settings = [
            (libc::F_SETOWN, -group.as_raw_pid()),
            (F_SETSIG, libc::SIGKILL),
            (libc::F_SETFL, libc::O_ASYNC),
        ];
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            for (command, value) in settings {
                // SAFETY: the descriptor is open, and each of these commands takes a number.
                Errno::result(unsafe { libc::fcntl(end, command, value) })?;
            }
        }
        Ok(Self { _ends: ends })
    }
}
