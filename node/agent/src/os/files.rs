//! Files and folders.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FallocateFlags, StatVfsMountFlags};

/// Claims space past a file's end, so that appends go on working when the disk fills up.
pub(crate) fn reserve_ahead(file: &File, bytes: u64) -> io::Result<()> {
    Ok(fs::fallocate(file, FallocateFlags::KEEP_SIZE, file.metadata()?.len(), bytes)?)
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(bytes, offset)
}

pub(crate) fn has_name(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

pub(crate) fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// False for a folder that is missing, or mounted `noexec`.
pub(crate) fn allows_programs(folder: &Path) -> bool {
    fs::statvfs(folder).is_ok_and(|stats| !stats.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// A path to an entry of an open folder that fits a socket's address, however deep the folder is.
pub(crate) fn short_path(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}
