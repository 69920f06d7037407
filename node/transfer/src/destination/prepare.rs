//! Goes through the destination before any piece is requested: compares each entry, takes up an earlier
//! transfer's staging, and checks for space.

use std::collections::HashMap;
use std::io;

use covey_chunking::{EntryId, Kind};

use super::compare::compare;
use super::errors::{cannot_stage, cannot_write, decimal_size};
use super::extras::pair_up;
use super::inherit::{Inheritance, StagedTree};
use super::link_dest::find_linkable;
use super::plan::Plan;
use super::remove::remove_all;
use super::state::{BASIS, EXISTS, KEEPABLE, MADE, PREFILLED, SAME_SIZE, SHARES_INODE, STAGED};
use super::{BLOCK_BYTES, Destination};
use crate::cursor::Cursor;
use crate::error::TransferError;
use crate::hash_index::Version;
use crate::os::{self, Folder, Stat, Type};
use crate::stat_ahead::StatAhead;

pub(super) fn prepare(destination: &Destination) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let mut ahead = StatAhead::new(&plan.location.root_entry, manifest);
    let mut file_by_inode = HashMap::new();
    let mut id = if plan.location.is_missing { manifest.ids().end } else { 0 };
    while manifest.ids().contains(&id) {
        let failed = |error| cannot_write(tree, id, error);
        let old = ahead.stat(id).map_err(failed)?;
        let state = compare(plan, id, old, &mut dest).map_err(failed)?;
        plan.set(id, state);
        if let Some(old) = old.filter(|_| state & SAME_SIZE != 0) {
            destination.hash_index.list(id, Version::of(&old));
        }
        if let Some(old) = old.filter(|old| plan.write_options.in_place && old.links > 1)
            && matches!(manifest.entry(id).kind, Kind::File { .. })
            && let Some(other) = file_by_inode.insert(old.id, id)
        {
            plan.set(id, SHARES_INODE);
            plan.set(other, SHARES_INODE);
        }
        id = if state & EXISTS == 0 { manifest.after(id) } else { id + 1 };
    }
    destination.hash_index.load(&plan.payload);
    find_linkable(plan)?;
    let files = || manifest.ids().filter(|&id| manifest.size(id) > 0);
    if let Some(mut basis) =
        plan.location.basis.as_ref().map(|root_entry| Cursor::new(root_entry, manifest))
    {
        let has = |stat: Option<Stat>| stat.is_some_and(|stat| stat.kind == Type::File);
        for id in files().filter(|&id| !plan.is(id, SAME_SIZE)) {
            if basis.stat(id).is_ok_and(has) {
                plan.set(id, BASIS);
            }
        }
    }
    if !plan.write_options.dry_run
        && tree.staging.adopt()
        && let Some(root_entry) = tree.staging.made()
    {
        resume(tree, 0, &root_entry.folder, &root_entry.name)
            .map_err(|error| cannot_write(tree, 0, error))?;
    }
    // A large file with an older version may be cloned. Its space is checked later, only if the
    // clone fails.
    let may_share = |id| plan.payload.is_large(id) && plan.is(id, EXISTS | BASIS);
    let new = files().filter(|&id| !plan.is(id, KEEPABLE | PREFILLED) && !may_share(id));
    if !plan.write_options.verify {
        check_space(tree, 0, new.map(|id| needed_bytes(plan, id)).fold(0, u64::saturating_add))?;
    }
    if plan.write_options.dry_run {
        return Ok(());
    }
    for id in files().filter(|&id| plan.payload.is_large(id) && !plan.is(id, KEEPABLE | STAGED)) {
        stage_large(tree, id)?;
        plan.set(id, STAGED);
    }
    Ok(())
}

/// Makes a large file in staging, as a clone of its older version if the file system can.
pub(super) fn stage_large(tree: StagedTree, id: EntryId) -> anyhow::Result<()> {
    let plan = tree.plan;
    let size = plan.manifest().size(id);
    let is_dense = plan.manifest().extents(id).is_none();
    let failed = |error| cannot_stage(tree, id, error);
    let mut staged = tree.ensure_staging().map_err(failed)?;
    let file = tree.create_staged(id, &mut staged).map_err(failed)?;
    if is_dense
        && plan.old_version(id, &mut plan.old_versions()).is_some_and(|old| os::clone(&old, &file))
    {
        plan.set(id, PREFILLED);
    } else {
        check_space(tree, id, needed_bytes(plan, id))?;
        if is_dense {
            os::reserve(&file, size).map_err(failed)?;
        } else {
            os::allow_holes(&file);
        }
    }
    file.set_len(size).map_err(failed)?;
    plan.marks.note_unfinished(id, &file).and_then(|()| os::close(file)).map_err(failed)
}

/// Keeps of an earlier transfer's staging only what this one could have made.
fn resume(tree: StagedTree, id: EntryId, folder: &Folder, name: &[u8]) -> io::Result<()> {
    let plan = tree.plan;
    let Some(stat) = folder.stat(name)? else { return Ok(()) };
    let manifest = plan.manifest();
    match (manifest.entry(id).kind, stat.kind) {
        (Kind::Folder { .. }, Type::Folder) if stat.uid == plan.user.uid => {
            let inner = folder.enter(name)?;
            inner.unlock();
            // The folder's contents have inherited from it, so they can be kept only if it
            // still passes on the same rights.
            let before = Inheritance::of(&inner)?;
            tree.prepare_folder(id, &inner)?;
            let is_current = before == Inheritance::of(&inner)?
                && (plan.is(id, EXISTS)
                    || before.default_acl == Inheritance::of(folder)?.default_acl);
            if !is_current && id > 0 {
                drop(inner);
                return remove_all(folder, name);
            }
            plan.set(id, MADE);
            pair_up(manifest, id, inner.names()?).try_for_each(|(name, entry)| match entry {
                Some(id) if is_current => resume(tree, id, &inner, &name),
                _ => remove_all(&inner, &name),
            })
        }
        // A file with another name may be one of the destination's own.
        (Kind::File { size_bytes: size @ 1.. }, Type::File)
            if stat.links == 1
                && size == stat.size_bytes
                && (!plan.payload.is_large(id)
                    || !os::HAS_MODES
                    || (stat.meta.mode == 0o600 && stat.uid == plan.user.uid))
                && (manifest.extents(id).is_none()
                    || plan.has_holes_of(id, &folder.read(name)?)) =>
        {
            if plan.payload.is_large(id) {
                plan.marks.note_unfinished(id, &folder.read(name)?)?;
                plan.set(id, STAGED);
            }
            plan.set(id, PREFILLED);
            Ok(())
        }
        _ if id == 0 => folder.write(name)?.set_len(0),
        _ => remove_all(folder, name),
    }
}

fn needed_bytes(plan: &Plan, id: EntryId) -> u64 {
    plan.manifest().data_bytes(id).next_multiple_of(BLOCK_BYTES as u64)
}

fn check_space(tree: StagedTree, id: EntryId, needed_bytes: u64) -> anyhow::Result<()> {
    let plan = tree.plan;
    match tree.staging.home().free_bytes() {
        Some(free) if free < needed_bytes => {
            let [needed, free] = [needed_bytes, free].map(decimal_size);
            let message = format!(
                "cannot write {}: not enough space: needs {needed}, {free} free",
                plan.display_path(id)
            );
            Err(TransferError::NoSpace(message).into())
        }
        _ => Ok(()),
    }
}
