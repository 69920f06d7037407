//! Files and this process, on Unix.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::{Space, Usage};

pub(crate) use std::fs::read_link;
pub(crate) use std::os::unix::fs::symlink;

/// Takes all the descriptors that the system allows: the usual 1,024 would cap a zone's size.
pub fn raise_file_limit() -> io::Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// How many files this process may have open.
pub fn file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub(crate) fn descriptor_of(socket: &impl AsRawFd) -> u64 {
    socket.as_raw_fd() as u64
}

/// The number that the next file would get, which is past any limit if none is free.
pub(crate) fn next_descriptor() -> u64 {
    rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0).map_or(u64::MAX, |copy| descriptor_of(&copy))
}

pub fn usage() -> Usage {
    let time = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Usage {
        resident_bytes: resident.and_then(|it| it.trim().parse().ok()).unwrap_or(0) << 10,
        open_files: std::fs::read_dir("/proc/self/fd").map_or(0, |it| it.count() as u64),
        most_files: getrlimit(Resource::Nofile).current.unwrap_or(0),
        process_time: time(ClockId::ProcessCPUTime),
        thread_time: time(ClockId::ThreadCPUTime),
    }
}

/// The space of the file system that `path` is on.
pub fn disk_space(path: &Path) -> io::Result<Space> {
    let disk = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    Ok(Space { free_bytes: bytes(disk.f_bavail), size_bytes: bytes(disk.f_blocks) })
}

/// Creates a file with exactly this mode, whatever the umask is.
pub(crate) fn create_new(path: &Path, mode: u32) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
}

/// Creates a folder that others may enter. Each private file in it has a private mode of its own.
pub(crate) fn create_data_folder(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)
}

pub(crate) fn make_private(folder: &Path) -> io::Result<()> {
    std::fs::set_permissions(folder, Permissions::from_mode(0o700))
}

/// Renames durably and atomically. Both paths are in `folder`.
pub(crate) fn rename(from: &Path, to: &Path, folder: &Path) -> io::Result<()> {
    std::fs::rename(from, to)?;
    File::open(folder)?.sync_all()
}

/// A regular file's permissions, if this user owns it.
pub(crate) fn mode_if_own(file: &Metadata) -> Option<u32> {
    let is_own = file.is_file() && file.uid() == rustix::process::geteuid().as_raw();
    is_own.then_some(file.mode() & 0o777)
}
