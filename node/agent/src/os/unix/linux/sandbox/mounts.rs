//! Mounts that are made detached, and attached by descriptor. No path within a root is resolved outside it, whatever its symlinks say.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

/// A lookup within a root is tried again if anything on the host has been renamed or mounted meanwhile.
const MAX_LOOKUPS: usize = 1000;

/// A mount, with all that is mounted below it.
pub(super) struct Mount(pub(super) OwnedFd);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    ReadOnly,
    Writable,
}

impl Mount {
    /// `source` is a file or a folder that has been opened with `O_PATH`.
    pub(super) fn bind(source: impl AsFd, access: Access) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        let mount = Self(rustix::mount::open_tree(source, "", flags)?);
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, access == Access::ReadOnly);
        mount.set(attributes, libc::AT_RECURSIVE).map(|()| mount)
    }

    pub(super) fn new(kind: &str, options: &[(&str, &str)], access: Access) -> io::Result<Self> {
        let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        options.iter().try_for_each(|&(key, value)| {
            rustix::mount::fsconfig_set_string(&context, key, value)
        })?;
        rustix::mount::fsconfig_create(&context)?;
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
        attributes.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != "devpts");
        attributes.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, kind == "proc");
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, access == Access::ReadOnly);
        Ok(Self(rustix::mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?))
    }

    pub(super) fn attach(&self, point: impl AsFd) -> io::Result<()> {
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(rustix::mount::move_mount(&self.0, "", point, "", flags)?)
    }

    /// Leaves what is mounted below it as it is.
    pub(super) fn make_read_only(&self) -> io::Result<()> {
        self.set(MountAttrFlags::MOUNT_ATTR_RDONLY, 0)
    }

    #[expect(unsafe_code, reason = "no safe wrapper has mount_setattr")]
    fn set(&self, attributes: MountAttrFlags, flags: libc::c_int) -> io::Result<()> {
        // `struct mount_attr`: what to set and what to clear, the propagation, and a user namespace.
        let request: [u64; 4] = [attributes.bits().into(), 0, 0, 0];
        let (mount, flags) = (self.0.as_raw_fd(), flags | libc::AT_EMPTY_PATH);
        // SAFETY: the kernel only reads the path and the request, whose size it is told.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                mount,
                c"".as_ptr(),
                flags,
                request.as_ptr(),
                size_of_val(&request),
            )
        };
        Ok(Errno::result(result).map(drop)?)
    }
}

/// Opens a place in the file system, and not its content.
pub(super) fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Like [`open_path`], as if `root` were `/`.
pub(crate) fn open_in_root(root: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let (path, resolve) =
        (Path::new("/").join(path), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    let mut lookups = std::iter::repeat_with(|| {
        rustix::fs::openat2(&root, &path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    })
    .take(MAX_LOOKUPS);
    let again = rustix::io::Errno::AGAIN;
    Ok(lookups.find(|result| result.as_ref().err() != Some(&again)).unwrap_or(Err(again))?)
}

/// A path that leads to what a descriptor has open, wherever that is by now.
pub(crate) fn descriptor_path(open: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_fd().as_raw_fd()).into()
}
