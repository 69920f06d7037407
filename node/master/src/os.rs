//! The calls that differ between operating systems. A master runs only on Linux.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, openat};

/// Gives an upload its mode, without any set-id or sticky bit. The master must be able to read it.
pub(crate) fn set_upload_mode(path: &Path, mode: u32) -> io::Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(mode & 0o777 | 0o400))
}

/// Makes a folder and those above it. Each new one has the mode 755, whatever the umask.
pub(crate) fn make_folders(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.exists()));
    std::fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|folder| set_upload_mode(folder, 0o755))
}

/// Sets a file's times, or a symlink's own.
pub(crate) fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Opens one name after another, and follows no symlink and no `..`.
pub(crate) fn open_below(root: &Path, path: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    path.split('/').try_fold(File::open(root)?, |folder, name| match name {
        ".." => Err(io::ErrorKind::NotFound.into()),
        _ => Ok(openat(&folder, name, flags, Mode::empty())?.into()),
    })
}

/// The store's buffers are made on one thread and freed on another. Left to itself, glibc spreads them
/// over eight arenas a core and keeps what is freed, until it holds three times what is in use.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "no safe wrapper tunes the allocator"))]
pub(crate) fn keep_heap_small() {
    // SAFETY: the call has no precondition, and takes the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// What a file takes of its disk.
pub(crate) fn disk_bytes(metadata: &std::fs::Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::blocks(metadata) * 512
}

/// The time since the machine started, suspensions included.
pub(crate) fn uptime_ms() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    std::time::Duration::try_from(time).unwrap_or_default().as_millis() as u64
}
