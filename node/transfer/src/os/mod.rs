//! The calls that differ between operating systems. These are Linux's.

mod cache;
mod file;
mod folder;
mod user;

pub(crate) use self::cache::{WriteBehind, read_quietly};
pub(crate) use self::file::{
    Stat, Type, clone, data_in, open_source, read_at, reserve, set_mode, set_owner, write_at,
};
pub(crate) use self::folder::Folder;
pub(crate) use self::user::{Owner, become_user, own_uid};

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

pub(crate) fn name_of(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}
