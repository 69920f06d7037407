//! The calls that differ between operating systems.

pub(crate) mod acl;
#[cfg(not(target_os = "linux"))]
mod plain;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;
#[cfg(any(windows, test))]
pub(crate) mod windows_names;

use covey_chunking::{Meta, Special};

#[cfg(not(target_os = "linux"))]
pub(crate) use self::plain::*;
#[cfg(unix)]
pub(crate) use self::unix::*;
#[cfg(windows)]
pub(crate) use self::windows::*;

/// The extended attribute that holds a file's capabilities.
pub(crate) const CAPABILITIES: &[u8] = b"security.capability";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    File,
    Folder,
    Symlink,
    Special(Special),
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

/// Each part is `None` where it is to be left as it comes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
}

/// What a sync of a whole file system shows when it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has every kind"))]
pub(crate) enum Assurance {
    /// Everything is durable.
    Durable,
    /// Everything has been written and flushed, but only each file can say whether its write failed.
    Attempted,
    /// The sync shows nothing, so each file and folder needs a sync of its own.
    None,
}
