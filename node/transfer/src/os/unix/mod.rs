//! Unix.

mod file;
mod folder;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod kernel;
#[cfg(target_os = "linux")]
mod linux_archive;
#[cfg(target_os = "linux")]
mod linux_attributes;
#[cfg(target_os = "linux")]
mod linux_cache;
#[cfg(target_os = "linux")]
mod linux_ctime;
mod user;

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use covey_chunking::{EntryId, Manifest};

pub(crate) use self::file::*;
pub(crate) use self::folder::Folder;
pub(crate) use self::kernel::reserve;
pub(crate) use self::user::{become_user, own_gid, own_uid, pass_on_user, stand_in_for};
#[cfg(target_os = "linux")]
pub(crate) use self::{
    kernel::{clone, data_in, keeps_ctime, threads_wait_for_cores},
    linux_archive::{
        create_private_folders, create_special, name_of_account, number_named, set_mode_at,
    },
    linux_attributes::{
        attribute, attribute_names, attribute_names_of, attribute_of, set_attribute,
        set_attribute_at,
    },
    linux_cache::{WriteBehind, check_written, dirty_bytes, read_quietly, widen_pipe},
    linux_ctime::{Lease, boot_id, file_clock_ns, flush, has_no_writer},
};

pub(crate) const HAS_MODES: bool = true;

pub(crate) fn name_of(bytes: &[u8]) -> Cow<'_, OsStr> {
    OsStr::from_bytes(bytes).into()
}

/// Checks a path that a user has given. In a mixed fleet, it may have been meant for other hosts.
pub(crate) fn check_path(path: &Path) -> io::Result<()> {
    if path.to_str().is_some_and(covey_spec::has_drive) {
        return Err(io::Error::other("it is a Windows path, and this host is not Windows"));
    }
    Ok(())
}

/// A manifest has only names that Unix can hold.
pub(crate) fn check_name(_: &[u8]) -> io::Result<()> {
    Ok(())
}

pub(crate) fn find_unfit(_: &Manifest) -> Option<(EntryId, io::Error)> {
    None
}
