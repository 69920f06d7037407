//! What a Unix other than Linux does in place of Linux's own calls.

use std::fs::File;
use std::io;

use rustix::fs::OFlags;

use crate::os::Assurance;

pub(super) const ENTER_ONLY: OFlags = OFlags::RDONLY;

pub(super) fn is_mount(_folder: &File, _name: &[u8]) -> Option<bool> {
    None
}

pub(super) fn is_made_up(_folder: &File) -> bool {
    false
}

pub(super) fn exchange(_folder: &File, _name: &[u8], _other: &[u8]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn sync_file_system(_folder: &File) -> rustix::io::Result<()> {
    rustix::fs::sync();
    Ok(())
}

/// `sync` may return before it is done, and reports no error.
pub(super) fn assurance(_: &File) -> Assurance {
    Assurance::None
}

pub(super) fn is_local(_: &File) -> bool {
    false
}

pub(super) fn switch_thread(_: &nix::unistd::User) -> io::Result<()> {
    Err(io::Error::other("on this system, a transfer runs only as the agent's own user"))
}

pub(crate) fn reserve(_: &File, _size_bytes: u64) -> io::Result<()> {
    Ok(())
}
