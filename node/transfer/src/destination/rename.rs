//! Moves a finished staging into the destination: by one switch, or by a merge of entry after entry.

use std::io::{self, ErrorKind};

use anyhow::Context;
use covey_chunking::{EntryId, Kind};

use super::Destination;
use super::errors::{MOUNTED_FILE, cannot_write};
use super::extras::{remove_extras, remove_stale_files};
use super::history::Committing;
use super::in_place::write_in_place;
use super::inherit::StagedTree;
use super::metadata::{apply_metadata, finish_replacement, make_special, make_symlink};
use super::notices::Notices;
use super::permissions::old_rights;
use super::remove::{Removal, Report, is_not_empty, remove_all};
use super::staging::{CommitLock, random_name};
use super::state::{BLOCKED, LEFT_OUT, LINKS, OTHER_DEVICE, STAGED, WRONG_RIGHTS};
use super::sync::{few_staged, sync_destination, sync_folder};
use crate::cursor::Cursor;
use crate::hash_index::Renames;
use crate::os::{self, Folder, Type};

/// Puts the whole staged folder in the old one's place, in one step.
pub(super) fn switch(
    tree: StagedTree,
    lock: Option<CommitLock>,
    notices: &mut Notices,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let staging = tree.staging.made().context("nothing was staged")?;
    let dest = &plan.location.root_entry;
    let exchange = || {
        dest.folder.exchange(&staging.name, &dest.name).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                io::Error::other("its file system cannot swap two folders")
            }
            ErrorKind::ResourceBusy | ErrorKind::CrossesDevices => {
                io::Error::other("it is a mount point, or cannot be moved")
            }
            _ => error,
        })?;
        tree.staging.note_swapped();
        Ok(())
    };
    let switch = || {
        if dest.folder.stat(&dest.name)?.is_some() {
            return exchange();
        }
        match staging.folder.rename(&staging.name, (&dest.folder, &dest.name)) {
            Ok(()) => tree.staging.release(),
            Err(error) if is_not_empty(&error) => exchange()?,
            Err(error) => return Err(error),
        }
        Ok(())
    };
    switch().map_err(|error| cannot_write(tree, 0, error))?;
    // From here on pieces are served from the destination: the staging's name is the old folder's.
    for id in plan.manifest().ids() {
        plan.clear(id, STAGED | LINKS);
    }
    drop(lock);
    sync_folder(tree, &dest.folder).map_err(|error| cannot_write(tree, 0, error))?;
    remove_staging(tree, notices);
    Ok(())
}

/// The new files are in place by now, so a failure is only a notice.
fn remove_staging(tree: StagedTree, notices: &mut Notices) {
    if let Err(error) = tree.staging.remove() {
        notices.warn(format!("{error:#}"));
    }
}

/// Moves each staged file, and each folder that is wholly new, into the destination.
pub(super) fn merge(
    destination: &Destination,
    committing: &Committing,
    lock: Option<CommitLock>,
    notices: &mut Notices,
) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let manifest = plan.manifest();
    if let Some(mut staged) = tree.in_staging() {
        let mut dest = plan.at_dest();
        let mut renames = Renames::new(&destination.hash_index);
        let mut id = 0;
        while manifest.ids().contains(&id) {
            let moved = plan.is_to_move(id)
                && move_in(destination, id, &mut staged, &mut dest, &mut renames, notices)
                    .map_err(|error| cannot_write(tree, id, error))?;
            // Once the root has been renamed, the staging's name is free for another transfer.
            if moved && id == 0 {
                tree.staging.release();
            }
            id = if moved { manifest.after(id) } else { id + 1 };
        }
        drop(renames);
        // Before Windows 10, a folder stays for as long as it is open.
        drop(staged);
        remove_staging(tree, notices);
    }
    let mut deleted = remove_stale_files(plan, notices)?;
    if plan.write_options.delete {
        // A first deletion is recorded before it is made, like any other change.
        let is_recorded = destination.history.has_changed();
        if is_recorded || remove_extras(plan, &plan.filter, Removal::ListOnly, Report::Nothing)? {
            if !is_recorded {
                committing.announce(committing.record(destination.written(), true), true);
            }
            deleted = remove_extras(plan, &plan.filter, Removal::Delete, Report::Notices(notices))?;
        }
    }
    // The lock may be inside the root, whose time its removal would move.
    drop(lock);
    apply_metadata(tree, plan.at_dest(), notices)?;

    // A run that was cut short may have left any of its changes unsynced.
    let has_changed_rights =
        manifest.ids().any(|id| plan.is(id, WRONG_RIGHTS) && !plan.is(id, STAGED | LEFT_OUT));
    let only_moved = !deleted && !has_changed_rights && !destination.history.is_resumed();
    let moved = if only_moved { few_staged(plan, 0) } else { None };
    sync_destination(tree, moved).map_err(|error| cannot_write(tree, 0, error))
}

/// Moves one entry into the destination. Returns true if everything in it has moved with it.
fn move_in(
    destination: &Destination,
    id: EntryId,
    staged: &mut Cursor,
    dest: &mut Cursor,
    renames: &mut Renames,
    notices: &mut Notices,
) -> io::Result<bool> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    if plan.is_in_place(id) {
        renames.release_all();
        destination.hash_index.distrust(id);
        return write_in_place(plan, id, &tree.reopen_finished(id, staged)?, dest, notices)
            .map(|()| false);
    }
    let from = staged.locate(id)?;
    if plan.is(id, BLOCKED) || plan.is(plan.manifest().entry(id).parent, OTHER_DEVICE) {
        renames.release_all();
    } else {
        renames.before(id, plan.manifest().size(id), from);
    }
    let (folder, name) = dest.locate(id)?;
    let is_folder = matches!(plan.manifest().entry(id).kind, Kind::Folder { .. });
    let mut put = || {
        // A folder that another host has made meanwhile is merged into, even if it is empty.
        if is_folder && folder.stat(name)?.is_some_and(|it| it.kind == Type::Folder) {
            return Ok(false);
        }
        if plan.is(id, BLOCKED) {
            remove_all(folder, name)?;
        }
        match from.0.rename(from.1, (folder, name)) {
            Ok(()) => Ok(true),
            Err(error) if is_folder && is_not_empty(&error) => Ok(false),
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                copy_in(tree, id, from, (folder, name), notices).map(|()| false)
            }
            Err(error) => Err(error),
        }
    };
    let moved = if id == 0 { put() } else { folder.unlocked(put) };
    moved.map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy if !is_folder => io::Error::other(MOUNTED_FILE),
        _ => error,
    })
}

/// Copies an entry whose folder is on another file system than the staging.
fn copy_in(
    tree: StagedTree,
    id: EntryId,
    from: (&Folder, &[u8]),
    (folder, name): (&Folder, &[u8]),
    notices: &mut Notices,
) -> io::Result<()> {
    let plan = tree.plan;
    let temporary = &random_name()[..];
    let made = match plan.manifest().entry(id).kind {
        Kind::Folder { .. } => {
            let mode = plan.wanted().mode_while_open(id);
            folder.create_folder(name, mode)?;
            folder.enter(name)?.set_own_mode(mode)?;
            return sync_folder(tree, folder);
        }
        Kind::Symlink { .. } => make_symlink(plan, id, (folder, temporary), notices),
        Kind::Special(special) => make_special(plan, id, special, (folder, temporary)),
        Kind::HardLink { to } => {
            plan.at_dest().locate(to).and_then(|first| first.0.link(first.1, (folder, temporary)))
        }
        _ => folder.create(temporary).and_then(|mut file| {
            io::copy(&mut from.0.read_own(from.1)?, &mut file)?;
            let old = old_rights(plan, id, &mut plan.at_dest())?;
            finish_replacement(plan, id, &file, (folder, temporary), old, notices)?;
            file.sync_all()?;
            os::close(file)
        }),
    };
    made.and_then(|()| folder.rename(temporary, (folder, name)))
        .inspect_err(|_| _ = folder.remove(temporary))
}
