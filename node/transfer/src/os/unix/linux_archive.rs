//! The calls that only an archive needs: for private folders, devices, FIFOs and sockets, and for the names of users and groups.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use covey_chunking::{Account, Special};
use nix::sys::stat::{self, FchmodatFlags};
use nix::unistd::{Group, User};
use rustix::fs::{self, FileType, Mode};

use super::Folder;

/// Makes what is missing of a path, for this user alone.
pub(crate) fn create_private_folders(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes an entry that no one may use yet.
pub(crate) fn create_special(folder: &Folder, name: &[u8], special: Special) -> io::Result<()> {
    let (kind, device) = match special {
        Special::Fifo => (FileType::Fifo, 0),
        Special::Socket => (FileType::Socket, 0),
        Special::Character { major, minor } => {
            (FileType::CharacterDevice, fs::makedev(major.into(), minor))
        }
        Special::Block { major, minor } => {
            (FileType::BlockDevice, fs::makedev(major.into(), minor))
        }
    };
    Ok(fs::mknodat(folder.file(), name, kind, Mode::empty(), device)?)
}

/// Sets the mode of an entry without opening it, which for a device may have an effect. It fails on a symlink.
pub(crate) fn set_mode_at(folder: &Folder, name: &[u8], mode: u16) -> io::Result<()> {
    let mode = stat::Mode::from_bits_truncate(mode.into());
    Ok(stat::fchmodat(folder.file(), name, mode, FchmodatFlags::NoFollowSymlink)?)
}

pub(crate) fn name_of_account(account: Account) -> io::Result<Option<String>> {
    Ok(match account {
        Account::User(uid) => User::from_uid(uid.into())?.map(|user| user.name),
        Account::Group(gid) => Group::from_gid(gid.into())?.map(|group| group.name),
    })
}

/// The number that a name has here. `like` says whether it is a user's or a group's.
pub(crate) fn number_named(like: Account, name: &str) -> io::Result<Option<u32>> {
    Ok(match like {
        Account::User(_) => User::from_name(name)?.map(|user| user.uid.as_raw()),
        Account::Group(_) => Group::from_name(name)?.map(|group| group.gid.as_raw()),
    })
}
