//! The calls that differ between operating systems. This is Linux's.

use std::ffi::CString;
use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::unistd::{self, User};
use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Makes this thread, and the threads that it goes on to start, act as `name`. Gives that user's
/// home. With no name, it stays the agent's own user.
///
/// Only the effective ids change. The real ones stay the agent's, so the user cannot signal it.
pub(crate) fn become_user(name: Option<&str>) -> anyhow::Result<Option<PathBuf>> {
    let own = unistd::geteuid();
    let Some(name) = name else {
        let home = User::from_uid(own).ok().flatten().map(|user| user.dir);
        return Ok(home.or_else(std::env::home_dir));
    };
    let user = User::from_name(name).with_context(|| format!("cannot look up the user {name}"))?;
    let user = user.with_context(|| format!("there is no user named {name}"))?;
    if user.uid != own {
        ensure!(
            own.is_root(),
            "cannot run as {name}: the agent is not root, so it runs only as itself"
        );
        let groups = unistd::getgrouplist(&CString::new(name)?, user.gid)?;
        let groups: Vec<_> = groups.iter().map(|gid| Gid::from_raw(gid.as_raw())).collect();
        set_thread_groups(&groups)
            .and_then(|()| set_thread_res_gid(None, Gid::from_raw(user.gid.as_raw()), None))
            .and_then(|()| set_thread_res_uid(None, Uid::from_raw(user.uid.as_raw()), None))
            .with_context(|| format!("cannot run as {name}"))?;
    }
    Ok(Some(user.dir))
}

/// An open folder. What is done through it stays in it, whatever is renamed meanwhile.
pub(crate) struct Folder(File);

impl Folder {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let open =
            |access| fs::open(path, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        // A drop folder can be written to but not read.
        Ok(Self(open(OFlags::RDONLY).or_else(|_| open(OFlags::PATH))?.into()))
    }

    /// Creates a private file, and opens it twice: to write and to read.
    pub(crate) fn create(&self, name: &str) -> io::Result<(File, File)> {
        let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let create = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let writer = fs::openat(&self.0, name, create, Mode::RUSR | Mode::WUSR)?;
        let reader = fs::openat(&self.0, name, flags | OFlags::RDONLY, Mode::empty())?;
        Ok((writer.into(), reader.into()))
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    /// Renames, and makes that durable where the folder can be synced.
    pub(crate) fn rename(&self, from: &str, to: &Path) -> io::Result<()> {
        fs::renameat(&self.0, from, &self.0, to)?;
        match fs::fsync(&self.0) {
            Ok(()) | Err(Errno::BADF | Errno::INVAL) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The bytes that this thread's user may still write here, if the file system says.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        let stats = fs::fstatvfs(&self.0).ok().filter(|stats| stats.f_blocks > 0)?;
        let blocks = if unistd::geteuid().is_root() { stats.f_bfree } else { stats.f_bavail };
        Some(blocks.saturating_mul(stats.f_frsize))
    }
}

/// Sets a new file's size, and claims its space at once, since pieces arrive out of order.
pub(crate) fn reserve(file: &File, size_bytes: u64) -> io::Result<()> {
    // On tmpfs that would only fault in every page before the first piece.
    let in_memory = fs::fstatfs(file)?.f_type == nix::libc::TMPFS_MAGIC;
    if size_bytes > 0 && !in_memory {
        match fs::fallocate(file, FallocateFlags::empty(), 0, size_bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
            Err(error) => return Err(error.into()),
        }
    }
    file.set_len(size_bytes)
}

/// Opens a file to read. Unlike a plain open, it does not wait on a FIFO.
pub(crate) fn open_source(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

pub(crate) fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))
}

/// What changes whenever a file is written to, even if its modification time is then put back.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) size_bytes: u64,
    pub(crate) mode: u32,
    pub(crate) modified: (i64, u32),
    changed: (i64, i64),
    links: u64,
}

impl Stamp {
    /// Gaining or losing a name is no change to the bytes. It happens when the source is also one
    /// of the push's destinations.
    pub(crate) fn shows_same_bytes(self, other: Self) -> bool {
        (self.size_bytes, self.modified) == (other.size_bytes, other.modified)
            && (self.changed == other.changed || self.links != other.links)
    }
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self {
            size_bytes: metadata.len(),
            mode: metadata.mode() & 0o777,
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            links: metadata.nlink(),
        }
    }
}
