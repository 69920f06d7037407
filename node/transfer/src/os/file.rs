//! Open files, and what is known of any entry of a folder.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use covey_chunking::Meta;
use rustix::fs::{self, FallocateFlags, FileType, SeekFrom};
use rustix::io::Errno;

use super::Owner;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    File,
    Folder,
    Symlink,
    Special,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    pub(crate) kind: Type,
    pub(crate) meta: Meta,
    pub(crate) size_bytes: u64,
    pub(crate) allocated_bytes: u64,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) links: u64,
    /// The device and the inode.
    pub(crate) id: (u64, u64),
    /// Moves whenever the file is written to, even if its modification time is then put back.
    pub(crate) changed_ns: i64,
}

impl Stat {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        Ok(fs::fstat(file)?.into())
    }
}

impl From<fs::Stat> for Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between processors")]
    fn from(stat: fs::Stat) -> Self {
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Type::File,
            FileType::Directory => Type::Folder,
            FileType::Symlink => Type::Symlink,
            _ => Type::Special,
        };
        let (modified_seconds, modified_nanos) = (stat.st_mtime as i64, stat.st_mtime_nsec as u32);
        Self {
            kind,
            meta: Meta { mode: (stat.st_mode & 0o7777) as u16, modified_seconds, modified_nanos },
            size_bytes: stat.st_size as u64,
            allocated_bytes: stat.st_blocks as u64 * 512,
            uid: stat.st_uid,
            gid: stat.st_gid,
            links: stat.st_nlink as u64,
            id: (stat.st_dev as u64, stat.st_ino as u64),
            changed_ns: (stat.st_ctime as i64)
                .wrapping_mul(1_000_000_000)
                .wrapping_add(stat.st_ctime_nsec as i64),
        }
    }
}

/// Opens a file to read. Unlike a plain open, it does not wait on a FIFO.
pub(crate) fn open_source(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

pub(crate) fn set_mode(file: &File, mode: u16) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode.into()))
}

pub(crate) fn set_owner(file: &File, Owner { uid, gid }: Owner) -> io::Result<()> {
    if uid.or(gid).is_some() { std::os::unix::fs::fchown(file, uid, gid) } else { Ok(()) }
}

/// Claims a file's space at once, since pieces arrive out of order.
pub(crate) fn reserve(file: &File, size_bytes: u64) -> io::Result<()> {
    // On tmpfs that would only fault in every page before the first piece.
    if is_in_memory(file) {
        return Ok(());
    }
    match fs::fallocate(file, FallocateFlags::empty(), 0, size_bytes) {
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub(super) fn is_in_memory(file: &File) -> bool {
    fs::fstatfs(file).is_ok_and(|stats| stats.f_type == libc::TMPFS_MAGIC)
}

/// Makes `to` share all of `from`'s blocks, and says whether the file system could.
pub(crate) fn clone(from: &File, to: &File) -> bool {
    fs::ioctl_ficlone(to, from).is_ok()
}

/// The parts of a range that are not holes. A file system that cannot tell gives all of it.
pub(crate) fn data_in(file: &File, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut at = within.start;
    std::iter::from_fn(move || {
        let start = match fs::seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return None,
            start => start.unwrap_or(at),
        };
        let end = fs::seek(file, SeekFrom::Hole(start)).ok().filter(|&end| end > start);
        at = end.map_or(within.end, |end| end.min(within.end));
        (start < at).then_some(start..at)
    })
}
