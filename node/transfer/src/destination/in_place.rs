//! `--inplace`: copies a staged file into the one that is there, which keeps its inode.

use std::fs::File;
use std::io::{self, ErrorKind};

use covey_chunking::EntryId;

use super::metadata::finish_file;
use super::notices::Notices;
use super::old_file::read_at;
use super::permissions::has_capabilities;
use super::plan::Plan;
use super::state::DIFFERS;
use crate::cursor::Cursor;
use crate::os::{self, Folder, Owner, Stat, Type};

/// Only the blocks that differ are written, so a hole or a snapshot's shared block that has not changed stays.
const BLOCK_BYTES: u64 = 64 << 10;
const OWNER_MAY_WRITE: u16 = 0o200;

pub(super) fn write_in_place(
    plan: &Plan,
    id: EntryId,
    staged: &File,
    dest: &mut Cursor,
    notices: &mut Notices,
) -> io::Result<()> {
    if plan.is(id, DIFFERS) && plan.archive.is_none() && has_capabilities(id, dest) {
        notices.add("dropped the capabilities of", &plan.notice_path(id), "");
    }
    let (folder, name) = dest.locate(id)?;
    let file = open_to_write(folder, name)?;
    let old = Stat::of(&file)?;
    if old.kind != Type::File {
        return Err(io::Error::other("it is no longer a regular file"));
    }
    let size_bytes = plan.manifest().size(id);
    // A disk that is too small must show that before the first byte changes.
    if size_bytes > old.size_bytes && plan.manifest().extents(id).is_none() {
        os::reserve(&file, size_bytes).inspect_err(|_| _ = file.set_len(old.size_bytes))?;
    }
    // The new bytes must not be under a right that only the old ones had, nor a mix of both be set-id.
    let narrowed = old.meta.mode & plan.meta_for(id, &file)?.mode & 0o777;
    let is_own = [0, old.uid].contains(&plan.user.uid);
    if narrowed != old.meta.mode && is_own {
        os::set_mode(&file, narrowed)?;
    }
    let present = folder.read(name).ok();
    let copied =
        file.set_len(size_bytes).and_then(|()| copy_differing(staged, present, &file, size_bytes));
    copied.and_then(|()| os::sync(&file)).map_err(|error| {
        io::Error::other(format!("{error}; it may now be part old and part new, so push it again"))
    })?;
    if is_own || plan.wanted().owner_of(id) != Owner::default() {
        finish_file(plan, id, &file, (folder, name))?;
    } else {
        notices.add("could not set the mode and time of", &plan.notice_path(id), "");
    }
    os::sync(&file)?;
    os::close(file)
}

/// A user's own file may be read-only, as an earlier push has left it.
fn open_to_write(folder: &Folder, name: &[u8]) -> io::Result<File> {
    match folder.write(name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let Ok(file) = folder.read(name) else { return Err(error) };
            let mode = Stat::of(&file)?.meta.mode;
            os::set_mode(&file, mode | OWNER_MAY_WRITE).map_err(|_| error)?;
            let opened = folder.write(name);
            os::set_mode(&file, mode).and(opened)
        }
        opened => opened,
    }
}

/// `present` reads the same file that `to` writes, if this user may.
fn copy_differing(
    from: &File,
    present: Option<File>,
    to: &File,
    size_bytes: u64,
) -> io::Result<()> {
    let is_huge = size_bytes > crate::HUGE_BYTES;
    let (mut new, mut old) = (Vec::new(), Vec::new());
    for offset in (0..size_bytes).step_by(BLOCK_BYTES as usize) {
        new.resize(BLOCK_BYTES.min(size_bytes - offset) as usize, 0);
        old.resize(new.len(), 0);
        read_at(from, is_huge, &mut new, offset)?;
        let is_read =
            present.as_ref().is_some_and(|it| read_at(it, is_huge, &mut old, offset).is_ok());
        if !is_read || old != new {
            os::write_at(to, &new, offset)?;
        }
    }
    Ok(())
}
