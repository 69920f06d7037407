//! An open folder. What is done through it stays in it, whatever is renamed meanwhile, and no name
//! that it is given is followed if it is a symlink.

use std::fs::File;
use std::io;
use std::path::Path;

use covey_chunking::Meta;
use rustix::fs::{self, Access, AtFlags, Dir, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::file::timestamps;
use super::{kernel, own_uid};
use crate::os::{Owner, Stat};

const NAMED: OFlags =
    OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

pub(crate) struct Folder(File);

impl Folder {
    /// Opens a path that a user has given, following its symlinks.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Self::open_with(|access| fs::open(path, access | OFlags::CLOEXEC, Mode::empty()))
    }

    pub(crate) fn enter(&self, name: &[u8]) -> io::Result<Self> {
        Self::open_with(|access| fs::openat(&self.0, name, access | NAMED, Mode::empty()))
    }

    fn open_with(
        open: impl Fn(OFlags) -> rustix::io::Result<std::os::fd::OwnedFd>,
    ) -> io::Result<Self> {
        let folder = match open(OFlags::DIRECTORY | OFlags::RDONLY) {
            // A drop folder can be written to but not read.
            Err(Errno::ACCESS) => open(OFlags::DIRECTORY | kernel::ENTER_ONLY),
            other => other,
        };
        Ok(Self(folder?.into()))
    }

    pub(crate) fn file(&self) -> &File {
        &self.0
    }

    /// The folder's names in order, or `None` if there are more than `most`.
    pub(crate) fn names_up_to(&self, most: usize) -> io::Result<Option<Vec<Vec<u8>>>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.read(b".")?)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                _ if names.len() == most => return Ok(None),
                name => names.push(name.to_vec()),
            }
        }
        names.sort_unstable();
        Ok(Some(names))
    }

    pub(crate) fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        self.names_up_to(usize::MAX).map(Option::unwrap_or_default)
    }

    /// `None` if there is nothing of that name.
    pub(crate) fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW) {
            // On NFS, a folder that another client has removed is stale.
            Err(Errno::NOENT | Errno::STALE) => Ok(None),
            stat => Ok(Some(stat?.into())),
        }
    }

    /// Where the kernel does not say, a folder bound from the same file system does not show.
    pub(crate) fn is_mount(&self, name: &[u8]) -> io::Result<bool> {
        if let Some(is_mount) = kernel::is_mount(&self.0, name) {
            return Ok(is_mount);
        }
        let own_device = Stat::of(&self.0)?.id.0;
        Ok(self.stat(name)?.is_some_and(|it| it.id.0 != own_device))
    }

    /// Only the kernel can tell, since on an overlay every file has another device than its folder.
    pub(crate) fn is_mounted_file(&self, name: &[u8]) -> bool {
        kernel::is_mount(&self.0, name).unwrap_or(false)
    }

    /// Whether the folder's file system is known to be local, so that every user of it sees its
    /// locks.
    pub(crate) fn is_local(&self) -> bool {
        kernel::is_local(&self.0)
    }

    /// Whether the folder's mode or ACL keeps this thread's user from changing its entries.
    pub(crate) fn is_closed(&self) -> bool {
        let access = Access::WRITE_OK | Access::EXEC_OK;
        fs::accessat(&self.0, ".", access, AtFlags::EACCESS) == Err(Errno::ACCESS)
    }

    /// Whether the kernel makes up this folder's files as they are read, so that their sizes mean
    /// nothing.
    pub(crate) fn is_made_up(&self) -> bool {
        kernel::is_made_up(&self.0)
    }

    pub(crate) fn check_readable(&self, name: &[u8]) -> io::Result<()> {
        match fs::accessat(&self.0, name, Access::READ_OK, AtFlags::EACCESS) {
            // Before 5.8, Linux can answer only for the real user.
            Err(Errno::NOSYS) => self.read(name).map(drop),
            checked => Ok(checked?),
        }
    }

    pub(crate) fn read(&self, name: &[u8]) -> io::Result<File> {
        Ok(fs::openat(&self.0, name, NAMED | OFlags::RDONLY, Mode::empty())?.into())
    }

    /// Reads a file of this user's whose mode may shut its owner out. It is for a private folder only,
    /// since a change of mode by name follows a symlink.
    pub(crate) fn read_own(&self, name: &[u8]) -> io::Result<File> {
        match self.read(name) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let mode = self.stat(name)?.ok_or(error)?.meta.mode;
                fs::chmodat(&self.0, name, Mode::RUSR, AtFlags::empty())?;
                let file = self.read(name)?;
                super::set_mode(&file, mode)?;
                Ok(file)
            }
            read => read,
        }
    }

    /// Opens a file that is there, to read and write.
    pub(crate) fn write(&self, name: &[u8]) -> io::Result<File> {
        Ok(fs::openat(&self.0, name, NAMED | OFlags::RDWR, Mode::empty())?.into())
    }

    /// Makes a private file, which must be new.
    pub(crate) fn create(&self, name: &[u8]) -> io::Result<File> {
        self.create_with_mode(name, 0o600)
    }

    /// Makes a file, which must be new. The umask, or the folder's default ACL, may narrow the mode.
    pub(crate) fn create_with_mode(&self, name: &[u8], mode: u16) -> io::Result<File> {
        let flags = NAMED | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        Ok(fs::openat(&self.0, name, flags, Mode::from_raw_mode(mode as _))?.into())
    }

    pub(crate) fn create_folder(&self, name: &[u8], mode: u16) -> io::Result<()> {
        Ok(fs::mkdirat(&self.0, name, Mode::from_raw_mode(mode as _))?)
    }

    pub(crate) fn read_link(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.0, name, Vec::new())?.into_bytes())
    }

    pub(crate) fn symlink(&self, name: &[u8], target: &[u8]) -> io::Result<()> {
        Ok(fs::symlinkat(target, &self.0, name)?)
    }

    pub(crate) fn link(&self, name: &[u8], (to, new): (&Self, &[u8])) -> io::Result<()> {
        Ok(fs::linkat(&self.0, name, &to.0, new, AtFlags::empty())?)
    }

    pub(crate) fn rename(&self, name: &[u8], (to, new): (&Self, &[u8])) -> io::Result<()> {
        Ok(fs::renameat(&self.0, name, &to.0, new)?)
    }

    /// Gives each of two entries the other's name, in one step.
    pub(crate) fn exchange(&self, name: &[u8], other: &[u8]) -> io::Result<()> {
        kernel::exchange(&self.0, name, other)
    }

    pub(crate) fn remove(&self, name: &[u8]) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    pub(crate) fn remove_folder(&self, name: &[u8]) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::REMOVEDIR)?)
    }

    pub(crate) fn set_modified(&self, name: &[u8], meta: Meta) -> io::Result<()> {
        Ok(fs::utimensat(&self.0, name, &timestamps(meta), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub(crate) fn set_owner(&self, name: &[u8], Owner { uid, gid }: Owner) -> io::Result<()> {
        let user = uid.map(Uid::from_raw);
        let group = gid.map(Gid::from_raw);
        if uid.or(gid).is_some() {
            fs::chownat(&self.0, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    pub(crate) fn set_own_mode(&self, mode: u16) -> io::Result<()> {
        let mode = Mode::from_raw_mode(mode as _);
        match fs::fchmod(&self.0, mode) {
            Err(Errno::BADF) => Ok(fs::chmodat(&self.0, ".", mode, AtFlags::empty())?),
            other => Ok(other?),
        }
    }

    /// Lets the folder's owner change its entries. Returns the mode to put back, if it had to be
    /// changed.
    pub(crate) fn unlock(&self) -> Option<u16> {
        let mode = Stat::of(&self.0).ok()?.meta.mode;
        (mode & 0o700 != 0o700 && self.set_own_mode(mode | 0o700).is_ok()).then_some(mode)
    }

    /// Changes the folder's entries, lifting its mode meanwhile if that shuts its owner out.
    pub(crate) fn unlocked<T>(&self, mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        change().or_else(|error| {
            let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
            let mode = is_denied.then(|| self.unlock()).flatten().ok_or(error)?;
            let changed = change();
            self.set_own_mode(mode).and(changed)
        })
    }

    /// Makes the folder's entries durable. Returns false if it cannot be synced by itself, because
    /// it may not be read or its file system syncs no folders.
    pub(crate) fn sync(&self) -> io::Result<bool> {
        match fs::fsync(&self.0) {
            Ok(()) => Ok(true),
            Err(Errno::BADF | Errno::INVAL) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// A file system that makes inodes as it needs them counts none.
    pub(crate) fn is_out_of_inodes(&self) -> bool {
        fs::fstatvfs(&self.0).is_ok_and(|stats| stats.f_files > 0 && stats.f_favail == 0)
    }

    /// The bytes that this thread's user may still write here, if the file system says.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        let stats = fs::fstatvfs(&self.0).ok().filter(|stats| stats.f_blocks > 0)?;
        let blocks = if own_uid() == 0 { stats.f_bfree } else { stats.f_bavail };
        Some(blocks.saturating_mul(stats.f_frsize))
    }
}
