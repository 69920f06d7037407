//! Files and folders.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use covey_spec::Script;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::Account;

pub(crate) const REPLACES_OPEN_FILES: bool = true;

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(bytes, offset)
}

pub(crate) fn has_name(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

pub(crate) fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Undoes `as_encoded_bytes`.
pub(crate) fn path_of(bytes: &[u8]) -> Cow<'_, Path> {
    Path::new(OsStr::from_bytes(bytes)).into()
}

/// The folders in which to try to put a script. Every user can reach the first ones, which need not be
/// true of the last, the data folder.
pub(crate) fn script_parents() -> Vec<PathBuf> {
    #[cfg(target_os = "linux")]
    let no_programs = StatVfsMountFlags::NOEXEC;
    #[cfg(not(target_os = "linux"))]
    let no_programs = StatVfsMountFlags::empty();
    let allows_programs =
        |it: &PathBuf| statvfs(it).is_ok_and(|it| !it.f_flag.intersects(no_programs));
    let places = ["/tmp", "/var/tmp", "/dev/shm", "/run", "."].map(PathBuf::from);
    places.into_iter().filter(allows_programs).collect()
}

/// A script's private folder, which is removed when this value is dropped.
pub(crate) type ScriptFolder = tempfile::TempDir;

pub(crate) fn script_folder(parent: &Path, _: &Account) -> io::Result<ScriptFolder> {
    let mut folder = tempfile::Builder::new();
    folder.prefix("covey-script-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent)
}

pub(crate) fn check_script_name(_: &str) -> io::Result<()> {
    Ok(())
}

/// Lets the user, and no other, run a script that has arrived in `folder`.
pub(crate) fn give_script_to_user(
    _: &Script,
    file: File,
    folder: &Path,
    to: &Account,
) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o500))?;
    to.give(&file)?;
    std::fs::set_permissions(folder, Permissions::from_mode(0o711))
}
