//! Files where there is no control of the page cache, no clone, no map of holes and no attributes.

use std::fs::File;
use std::io;
use std::ops::Range;

use covey_chunking::{Account, Special};

pub(crate) fn read_quietly(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
    super::read_at(file, bytes, offset).map(|()| false)
}

#[derive(Default)]
pub(crate) struct WriteBehind(());

impl WriteBehind {
    pub(crate) fn wrote(&self, _: File, _offset: u64, _length: u64) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn finish(&self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn clone(_from: &File, _to: &File) -> bool {
    false
}

pub(crate) fn data_in(_: &File, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::once(within).filter(|it| !it.is_empty())
}

pub(crate) fn attribute_names(_: &super::Folder, _name: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    Ok(Vec::new())
}

pub(crate) fn attribute(_: &super::Folder, _: &[u8], _key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    Ok(None)
}

pub(crate) fn attribute_of(_: &File, _key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    Ok(None)
}

pub(crate) fn set_attribute(_: &File, _key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
    if value.is_some() { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
}

pub(crate) fn attribute_names_of(_: &File) -> io::Result<Vec<Vec<u8>>> {
    Ok(Vec::new())
}

pub(crate) fn set_attribute_at(
    _: &super::Folder,
    _: &[u8],
    _key: &[u8],
    _: Option<&[u8]>,
) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn create_private_folders(_: &std::path::Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn create_special(_: &super::Folder, _name: &[u8], _: Special) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn set_mode_at(_: &super::Folder, _name: &[u8], _mode: u16) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn name_of_account(_: Account) -> io::Result<Option<String>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn number_named(_like: Account, _name: &str) -> io::Result<Option<u32>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn check_written(file: &File) -> io::Result<()> {
    super::sync(file)
}

/// No file system here is known to keep ctime, so nothing is ever indexed.
pub(crate) fn keeps_ctime(_: &File) -> bool {
    false
}

pub(crate) fn file_clock_ns() -> i64 {
    0
}

pub(crate) fn boot_id() -> Option<[u8; 16]> {
    None
}

pub(crate) fn has_no_writer(_: &File) -> bool {
    false
}

pub(crate) fn flush(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) enum Lease {}

impl Lease {
    pub(crate) fn take(_: File) -> Option<Self> {
        None
    }

    pub(crate) fn file(&self) -> &File {
        match *self {}
    }

    pub(crate) fn is_held(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn dirty_bytes() -> Option<u64> {
    None
}

pub(crate) fn threads_wait_for_cores() -> Option<bool> {
    None
}

pub(crate) fn widen_pipe(_: &File) {}
