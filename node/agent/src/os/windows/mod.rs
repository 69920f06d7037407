//! The calls for Windows.
#![expect(unsafe_code, reason = "no safe wrapper makes these calls")]

mod account;
mod command_line;
mod facts;
mod files;
mod pipes;
mod process;
mod pty;
mod supervisor;
mod tree;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub(crate) use self::account::Account;
pub(crate) use self::facts::{boot_id, facts};
pub(crate) use self::files::*;
pub(crate) use self::pipes::{
    Input, Output, has_blocked_reader, has_busy_filter, input_of, readers_gone, unread_bytes,
};
pub(crate) use self::process::is_unknown_format;
pub(crate) use self::pty::Pty;
pub(crate) use self::supervisor::*;
pub(crate) use self::tree::{ProcessTree, Shutdown, signal_name};
pub(crate) use crate::password::no_pam as pam;

/// An upgrade puts another program in the agent's process, which Windows cannot do.
pub(crate) const CAN_UPGRADE: bool = false;

pub(crate) fn own_program() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| std::env::current_exe().unwrap_or_default());
    &PATH
}

pub(crate) fn is_own_program(path: &Path) -> bool {
    path == own_program()
}

pub(crate) fn become_program(_: &Path, _: impl IntoIterator<Item = OsString>) -> io::Error {
    io::ErrorKind::Unsupported.into()
}

pub(crate) fn make_named_pipe(_: &Path) -> io::Result<(std::fs::File, std::fs::File)> {
    Err(io::Error::other(
        "a Windows host cannot be the source of --from-exec; pipe the command into `covey push -` there",
    ))
}

pub(crate) fn tie_to_parent(_: &mut std::process::Command) {}

pub(crate) fn reap_inherited() {}

pub(crate) fn share_one_heap() {}

/// Windows trims an idle process itself.
pub(crate) fn trim_heap() {}
