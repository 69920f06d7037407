//! What Linux has beyond other Unixes.

mod cgroup;
mod delegation;
mod fork_server;
mod login;
mod memory;
pub(crate) mod pam;
mod process;
mod readers;
mod sandbox;
mod tether;
mod usage;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

pub(super) use self::cgroup::open_cgroups;
pub(crate) use self::cgroup::{Cgroups, TaskControls, can_control};
pub(crate) use self::fork_server::{ForkServer, Forked, serve_forks};
pub(super) use self::login::{Login, Logins};
pub(crate) use self::memory::{share_one_heap, trim_heap};
pub(crate) use self::process::tie_to_parent;
pub(super) use self::process::{
    adopt_orphans, descendants, fork, yield_memory_and_disk, yield_to_others,
};
pub(crate) use self::readers::{has_blocked_reader, has_busy_filter};
pub(super) use self::sandbox::SandboxEntry;
pub(crate) use self::sandbox::{Sandbox, SandboxSpec, descriptor_path, open_in_root};
pub(super) use self::tether::Tether;
pub(crate) use self::usage::{
    boot_time_ms, cpu_time_in, host_memory, kill_tagged, memory_bytes_in,
};

pub(super) const OPEN_FILES: &str = "/proc/self/fd";

/// A path to this program that opens even after its file has been replaced.
pub(crate) fn own_program() -> &'static Path {
    Path::new("/proc/self/exe")
}

/// Claims space past a file's end, so that appends go on working when the disk fills up.
pub(crate) fn reserve_ahead(file: &File, bytes: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, file.metadata()?.len(), bytes)?)
}

/// A path to an open folder that fits a socket's address, however deep the folder is.
pub(super) fn short_path(folder: &File, _path: &Path) -> PathBuf {
    format!("{OPEN_FILES}/{}", folder.as_raw_fd()).into()
}

/// Lets a pipe hold this much, where the system allows it.
pub(super) fn widen(pipe: impl std::os::fd::AsFd, bytes: usize) {
    _ = rustix::pipe::fcntl_setpipe_size(pipe, bytes);
}
