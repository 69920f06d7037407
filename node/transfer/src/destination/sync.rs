//! Makes the staging durable before the commit, and the destination after it. A sync that cannot be
//! made, or cannot report a failed write, is replaced by one that can.

use std::io::{self, ErrorKind};
use std::ops::Range;

use covey_chunking::{EntryId, Kind};

use super::BLOCK_BYTES;
use super::errors::{cannot_stage, cannot_write};
use super::inherit::StagedTree;
use super::plan::Plan;
use super::state::{LEFT_OUT, OTHER_DEVICE};
use crate::cursor::{Cursor, RootEntry};
use crate::os::{self, Assurance, FileSystem, Folder};
use crate::parallel::map_shares;

/// Up to this many entries are synced one by one. More share one sync of their whole file system,
/// unless that would wait longer for what other programs have written.
const FEW_ENTRIES: usize = 16;
/// The sync of one entry costs about as much as writing this much to a disk.
const BYTES_PER_SYNC: u64 = 128 << 10;
/// Syncs that wait together share one flush of the disk's cache, or one round trip's time.
const SYNC_THREADS: usize = 16;
const MIN_ENTRIES_PER_THREAD: usize = 16;

/// The entries that are staged, if syncing them one by one is the quicker way. `own_dirty_bytes` of
/// them may still be on their way to the disk.
pub(super) fn few_staged(plan: &Plan, own_dirty_bytes: u64) -> Option<Vec<EntryId>> {
    let staged = Vec::from_iter(plan.manifest().ids().filter(|&id| plan.is_to_move(id)));
    let others_dirty_bytes = || os::dirty_bytes().unwrap_or(0).saturating_sub(own_dirty_bytes);
    let is_few =
        staged.len() <= FEW_ENTRIES || staged.len() as u64 * BYTES_PER_SYNC < others_dirty_bytes();
    is_few.then_some(staged)
}

pub(super) fn sync_staging(tree: StagedTree) -> anyhow::Result<()> {
    let plan = tree.plan;
    let (Some(root_entry), Some(file_system)) = (tree.staging.made(), tree.staging.file_system())
    else {
        return Ok(());
    };
    let is_dirty = |&id: &EntryId| plan.is_to_move(id) && !crate::is_huge(&plan.payload, id);
    let dirty = plan.manifest().ids().filter(is_dirty);
    let dirty_bytes = dirty.map(|id| plan.manifest().size(id).next_multiple_of(BLOCK_BYTES as u64));
    let assurance = match few_staged(plan, dirty_bytes.sum()) {
        Some(_) => Assurance::None,
        None => file_system.sync().map_err(|error| cannot_write(tree, 0, error))?,
    };
    if assurance == Assurance::Durable {
        return Ok(());
    }
    let ids = plan.manifest().ids();
    let count = ids.clone().filter(|&id| plan.is_to_move(id)).count();
    let threads = (count / MIN_ENTRIES_PER_THREAD).clamp(1, SYNC_THREADS);
    map_shares(ids, threads, |ids| sync_each(tree, root_entry, ids, assurance))
        .into_iter()
        .collect()
}

fn sync_each(
    tree: StagedTree,
    root_entry: &RootEntry,
    ids: Range<EntryId>,
    assurance: Assurance,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let mut staged = Cursor::new(root_entry, plan.manifest());
    for id in ids.filter(|&id| plan.is_to_move(id)) {
        let synced = match (plan.manifest().entry(id).kind, assurance) {
            (Kind::File { .. }, Assurance::Attempted) => {
                tree.reopen_finished(id, &mut staged).and_then(|it| os::check_written(&it))
            }
            (Kind::File { .. }, _) => {
                tree.reopen_finished(id, &mut staged).and_then(|it| os::sync(&it))
            }
            (Kind::Folder { .. }, Assurance::None) => {
                staged.enter(id).and_then(|folder| sync_folder(tree, folder))
            }
            _ => Ok(()),
        };
        match synced {
            // A finished folder may shut its own owner out.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                sync_file_system(tree, &root_entry.folder).map(drop)
            }
            synced => synced,
        }
        .map_err(|error| cannot_stage(tree, id, error))?;
    }
    Ok(())
}

/// Makes the destination durable. `moved` lists what was renamed into place, if that was little
/// and nothing else has changed.
pub(super) fn sync_destination(tree: StagedTree, moved: Option<Vec<EntryId>>) -> io::Result<()> {
    let plan = tree.plan;
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let is_folder = |&id: &EntryId| matches!(manifest.entry(id).kind, Kind::Folder { .. });
    let folders = match moved {
        Some(moved) => {
            if moved.contains(&0) {
                sync_folder(tree, &plan.location.root_entry.folder)?;
            }
            let parents = moved.iter().filter(|&&id| id > 0).map(|&id| manifest.entry(id).parent);
            let mut folders =
                Vec::from_iter(parents.chain(moved.iter().copied().filter(is_folder)));
            folders.sort_unstable();
            folders.dedup();
            folders
        }
        None => {
            let is_done = sync_file_system(tree, tree.staging.home())? != Assurance::None;
            sync_folder(tree, &plan.location.root_entry.folder)?;
            let is_left =
                |&id: &EntryId| !plan.is(id, LEFT_OUT) && (!is_done || plan.is(id, OTHER_DEVICE));
            Vec::from_iter(manifest.ids().filter(is_folder).filter(is_left))
        }
    };
    for id in folders {
        match dest.enter(id) {
            Ok(folder) => sync_folder(tree, folder)?,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                sync_file_system(tree, tree.staging.home())?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// A drop folder cannot be opened for a sync, so its whole file system is synced.
pub(super) fn sync_folder(tree: StagedTree, folder: &Folder) -> io::Result<()> {
    if !folder.sync()? {
        sync_file_system(tree, folder)?;
    }
    Ok(())
}

/// Syncs the destination's whole file system. `near` is a folder on it, for when nothing was
/// staged.
fn sync_file_system(tree: StagedTree, near: &Folder) -> io::Result<Assurance> {
    let plan = tree.plan;
    if let Some(file_system) = tree.staging.file_system() {
        return file_system.sync();
    }
    let mut dest = plan.at_dest();
    let is_near = |&id: &EntryId| !plan.is(id, OTHER_DEVICE);
    let opened = near.read(b".").or_else(|error| {
        plan.manifest().ids().filter(is_near).find_map(|id| dest.read(id).ok()).ok_or(error)
    });
    FileSystem::of(opened?).sync()
}
