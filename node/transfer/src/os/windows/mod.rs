//! Windows. A file has no mode or owner here, and takes the access rules of the folder that it lands in.

mod file;
mod folder;
mod native;
mod user;

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path};

pub(crate) use self::file::*;
pub(crate) use self::folder::Folder;
pub(crate) use self::user::{become_user, own_uid, pass_on_user, stand_in_for};
pub(crate) use super::windows_names::{check_name, find_unfit};

pub(crate) const HAS_MODES: bool = false;

pub(crate) fn own_gid() -> u32 {
    0
}

pub(crate) fn name_of(bytes: &[u8]) -> Cow<'_, OsStr> {
    OsString::from(String::from_utf8_lossy(bytes).into_owned()).into()
}

/// Checks a path that a user has given.
pub(crate) fn check_path(path: &Path) -> io::Result<()> {
    path.components().try_for_each(|part| match part {
        Component::Normal(name) => check_name(name.as_encoded_bytes()),
        Component::Prefix(_) if !path.has_root() => {
            Err(io::Error::other("a drive needs a slash after it"))
        }
        _ => Ok(()),
    })
}
