//! What a Unix other than Linux does in place of Linux's own calls.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::ensure;
use covey_spec::Limits;
use nix::unistd::{ForkResult, Pid};

pub(crate) use crate::password::no_pam as pam;

pub(super) const OPEN_FILES: &str = "/dev/fd";

pub(crate) fn own_program() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| std::env::current_exe().unwrap_or_default());
    &PATH
}

pub(crate) fn reserve_ahead(_: &File, _bytes: u64) -> io::Result<()> {
    Ok(())
}

pub(crate) fn share_one_heap() {}

pub(crate) fn trim_heap() {}

/// A program on trial still stops when its stdin ends.
pub(crate) fn tie_to_parent(_: &mut std::process::Command) {}

/// This system does not show a blocked reader, so a task whose input was cut waits for a cancel.
pub(crate) fn has_blocked_reader(_: &io::PipeReader) -> bool {
    false
}

/// This system does not show a busy filter, so a filter gets only the time that any straggler does.
pub(crate) fn has_busy_filter(_task_stdin: Option<&io::PipeReader>) -> bool {
    false
}

pub(super) fn short_path(_folder: &File, path: &Path) -> PathBuf {
    path.into()
}

pub(super) fn widen(_pipe: impl std::os::fd::AsFd, _bytes: usize) {}

/// # Safety
///
/// This process must have one thread, which holds no lock.
#[expect(unsafe_code, reason = "no safe wrapper lets a child change between fork and exec")]
pub(super) unsafe fn fork(mut child: impl FnMut() -> isize, _shares: bool) -> nix::Result<Pid> {
    // SAFETY: with one thread, the child may do anything. It never returns from here.
    unsafe {
        match nix::unistd::fork()? {
            ForkResult::Parent { child } => Ok(child),
            ForkResult::Child => libc::_exit(child() as i32),
        }
    }
}

pub(super) fn yield_to_others() {
    _ = rustix::process::setpriority_process(None, 19);
}

pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

/// A task's processes are known only by their group.
pub(super) fn descendants() -> Vec<rustix::process::Pid> {
    Vec::new()
}

pub(super) fn open_cgroups(_folders: &[PathBuf]) -> anyhow::Result<Vec<File>> {
    Ok(Vec::new())
}

#[derive(Default)]
pub(super) struct Cgroups(());

impl Cgroups {
    pub(super) fn create(limits: Limits) -> anyhow::Result<Self> {
        let is_limited = limits.millicpus.or(limits.memory_bytes).is_some();
        ensure!(!is_limited, "this system has no cgroups");
        Ok(Self(()))
    }

    pub(super) fn folders(&self) -> &[PathBuf] {
        &[]
    }

    pub(super) fn saw_oom_kill(&self) -> bool {
        false
    }
}

/// A login's settings are read only on Linux.
#[derive(Default)]
pub(super) struct Logins(());

impl Logins {
    pub(super) fn login_of(&mut self, _: &super::Account) -> Login {
        Login { variables: BTreeMap::new() }
    }
}

pub(super) struct Login {
    pub(super) variables: BTreeMap<String, OsString>,
}

impl Login {
    pub(super) fn enter(&self) -> nix::Result<()> {
        Ok(())
    }
}
