//! Open files, and what is known of any entry of a folder.

use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use covey_chunking::{Meta, Special};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, FileType, Timespec, Timestamps};

use super::{Folder, kernel, own_uid};
use crate::os::{Assurance, Owner, Stat, Type};

impl Stat {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        Ok(fs::fstat(file)?.into())
    }
}

impl From<fs::Stat> for Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between processors")]
    fn from(stat: fs::Stat) -> Self {
        let device = stat.st_rdev as fs::Dev;
        let (major, minor) = (fs::major(device) as u16, fs::minor(device));
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Type::File,
            FileType::Directory => Type::Folder,
            FileType::Symlink => Type::Symlink,
            FileType::CharacterDevice => Type::Special(Special::Character { major, minor }),
            FileType::BlockDevice => Type::Special(Special::Block { major, minor }),
            FileType::Fifo => Type::Special(Special::Fifo),
            FileType::Socket | FileType::Unknown => Type::Special(Special::Socket),
        };
        let modified_seconds = stat.st_mtime as i64;
        let modified_nanos = stat.st_mtime_nsec as u32;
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

/// Stdin or stdout, without the buffer that the standard library puts before it.
pub(crate) fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Waits until a non-blocking file has something to read, or a signal comes.
pub(crate) fn wait_readable(file: &File) -> io::Result<()> {
    match poll(&mut [PollFd::new(file, PollFlags::IN)], None) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Gives a file its time and its mode, and returns its status. Only Windows needs the file's location.
pub(crate) fn finish(file: &File, _location: (&Folder, &[u8]), meta: Meta) -> io::Result<Stat> {
    fs::futimens(file, &timestamps(meta))?;
    let stat = Stat::of(file)?;
    if stat.meta.mode == meta.mode {
        return Ok(stat);
    }
    set_mode(file, meta.mode)?;
    Stat::of(file)
}

/// Sets the time of modification, and leaves the time of access alone.
pub(super) fn timestamps(meta: Meta) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: meta.modified_seconds,
            tv_nsec: meta.modified_nanos as _,
        },
    }
}

pub(crate) fn set_mode(file: &File, mode: u16) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode.into()))
}

/// Closes a file that was written to. NFS and FUSE report a failed write here, and then never again.
pub(crate) fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// A file system, through a descriptor that was open before the writes that it must answer for. While
/// that is open, no other file can get its inode's number.
pub(crate) struct FileSystem(File);

impl FileSystem {
    pub(crate) fn of(file: File) -> Self {
        Self(file)
    }

    /// One barrier for any number of files.
    pub(crate) fn sync(&self) -> io::Result<Assurance> {
        kernel::sync_file_system(&self.0)?;
        let assurance = kernel::assurance(&self.0);
        if assurance != Assurance::None {
            // Before Linux 5.17, `syncfs` drops the error of a journal that could not be written.
            self.0.sync_all()?;
        }
        Ok(assurance)
    }
}

/// Makes a finished file, or a folder, durable.
pub(crate) fn sync(file: &File) -> io::Result<()> {
    file.sync_all()
}

/// Any file may have holes.
pub(crate) fn allow_holes(_: &File) {}

/// What the file system keeps of an entry's mode and time.
pub(crate) fn as_kept(meta: Meta, _is_folder: bool) -> Meta {
    meta
}

pub(crate) fn is_own(file: &File) -> bool {
    Stat::of(file).is_ok_and(|stat| stat.uid == own_uid())
}

/// Holds a file or a folder against other transfers.
pub(crate) struct Lock(File);

impl Lock {
    /// Fails with `WouldBlock` if another transfer holds the lock. `None` if the file system gives
    /// no lock, as on NFS for a file that is open only to read.
    pub(crate) fn take(file: &File) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file.try_clone()?))),
            Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            Err(TryLockError::Error(_)) => Ok(None),
        }
    }
}

impl Drop for Lock {
    /// Unlocks explicitly. Closing the file would not, since other descriptors share the lock.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

pub(crate) fn set_owner(file: &File, Owner { uid, gid }: Owner) -> io::Result<()> {
    if uid.or(gid).is_some() { std::os::unix::fs::fchown(file, uid, gid) } else { Ok(()) }
}
