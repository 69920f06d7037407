//! Finds and removes what a destination has and its source does not.

use std::collections::{HashMap, HashSet};
use std::io;

use anyhow::anyhow;
use covey_chunking::{EntryId, Filter, Kind, Manifest};

use super::errors::cannot_write;
use super::inherit::StagedTree;
use super::location::Location;
use super::notices::Notices;
use super::plan::Plan;
use super::remove::{Removal, Remover, Report, is_gone};
use super::state::{BLOCKED, EXISTS, LEFT_OUT, VANISHED};
use crate::cursor::{Cursor, fold_case, is_staging};
use crate::os::Folder;

/// Whether the folder that has this entry's name holds nothing but what a sync's earlier versions have left.
pub(super) fn holds_only_stale(plan: &Plan, id: EntryId, dest: &mut Cursor) -> io::Result<bool> {
    let Some(stale) = plan.stale.as_ref().filter(|_| id > 0) else { return Ok(false) };
    let manifest = plan.manifest();
    let (own_path, mut parent) = (manifest.path(id), manifest.path(manifest.entry(id).parent));
    let spares = |path: &[u8], _| path != own_path && !stale.contains(path);
    let (folder, name) = dest.locate(id)?;
    let mut remover = Remover::new(&spares, Removal::ListOnly, Report::Nothing);
    Ok(remover.remove(folder, name, &mut parent, 0)?.is_some())
}

/// Removes a sync's earlier versions of one file, which had other names in DEST. Returns whether there were any.
pub(super) fn remove_stale_files(plan: &Plan, notices: &mut Notices) -> anyhow::Result<bool> {
    let Location { root_entry, parent_path, is_file_name, .. } = &plan.location;
    let mut remover =
        Remover::new(&|_, is_folder| is_folder, Removal::Delete, Report::Notices(notices));
    if plan.manifest().is_one_file() && !is_file_name {
        for name in plan.stale.iter().flatten().filter(|name| !name.contains(&b'/')) {
            remover.remove_and_report(&root_entry.folder, name, parent_path, Vec::new())?;
        }
    }
    Ok(remover.has_removed)
}

/// Names what must go because an entry of another kind takes its name.
pub(super) fn name_blockers(tree: StagedTree, report: Report) -> anyhow::Result<()> {
    let plan = tree.plan;
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let mut remover = Remover::new(&|_, _| false, Removal::ListOnly, report);
    for id in manifest.ids().filter(|&id| plan.is(id, BLOCKED) && !plan.is(id, LEFT_OUT)) {
        let (folder, name) = dest.locate(id).map_err(|error| cannot_write(tree, id, error))?;
        let parent = manifest.path(manifest.entry(id).parent);
        remover.remove_and_report(folder, name, &plan.location.path, parent)?;
    }
    Ok(())
}

/// Removes the entries that the source lacks, except those that `filter` leaves out. Returns
/// whether there were any.
pub(super) fn remove_extras(
    plan: &Plan,
    filter: &Filter,
    removal: Removal,
    report: Report,
) -> anyhow::Result<bool> {
    // With no filter, an extra folder goes whole, with any staging in it: an earlier job has been
    // superseded there, and a later one starts over.
    let spares = |path: &[u8], is_folder| {
        !filter.takes(path, is_folder)
            || plan.stale.as_ref().is_some_and(|only| !only.contains(path))
            || (!filter.is_empty()
                && path.rsplit(|&byte| byte == b'/').next().is_some_and(is_staging))
    };
    let mut remover = Remover::new(&spares, removal, report);
    remover.spares_folders = filter.picks_files();
    // An atomic switch succeeds even if the old folder cannot be removed afterwards.
    remover.checks_access =
        plan.is_dry_run() && !plan.write_options.verify && !plan.write_options.atomic;
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let is_old_folder = |&id: &EntryId| {
        plan.wanted().is_sent(id)
            && plan.is(id, EXISTS)
            && matches!(manifest.entry(id).kind, Kind::Folder { .. })
    };
    for id in manifest.ids().filter(is_old_folder) {
        let failed = |error| anyhow!("cannot delete from {}: {error}", plan.display_path(id));
        let listed = dest.enter(id).and_then(|folder| Ok((extras(manifest, id, folder)?, folder)));
        let (extras, folder) = match listed {
            // A host that shares the file system has switched first, and is removing the old folder.
            Err(error) if is_gone(&error) && plan.write_options.atomic => continue,
            listed => listed.map_err(failed)?,
        };
        let vanished = manifest.children(id).filter(|&child| plan.is(child, VANISHED));
        let vanished = vanished.map(|child| manifest.name(child).to_vec());
        for name in extras.into_iter().chain(vanished) {
            if is_staging(&name) {
                continue;
            }
            let mode = if removal == Removal::Delete { folder.unlock() } else { None };
            let removed =
                remover.remove_and_report(folder, &name, &plan.location.path, manifest.path(id));
            mode.map_or(Ok(()), |mode| folder.set_own_mode(mode)).map_err(failed).and(removed)?;
        }
    }
    Ok(remover.has_removed)
}

/// Each name in a folder on disk, with the entry that has it in the manifest's folder, if any does.
pub(super) fn pair_up(
    manifest: &Manifest,
    id: EntryId,
    names: Vec<Vec<u8>>,
) -> impl Iterator<Item = (Vec<u8>, Option<EntryId>)> {
    let mut children = manifest.children(id).peekable();
    names.into_iter().map(move |name| {
        while children.next_if(|&child| *manifest.name(child) < *name).is_some() {}
        let entry = children.next_if(|&child| *manifest.name(child) == *name);
        (name, entry)
    })
}

/// The names in a folder on disk that the manifest's folder lacks. Where the file system ignores case,
/// a file that was sent as `a` may be listed as `A`, and is not one of them.
fn extras(manifest: &Manifest, id: EntryId, folder: &Folder) -> io::Result<Vec<Vec<u8>>> {
    let (sent, mut extras): (Vec<_>, Vec<_>) =
        pair_up(manifest, id, folder.names()?).partition(|(_, entry)| entry.is_some());
    if !extras.is_empty() {
        let listed = HashSet::<_>::from_iter(sent.iter().filter_map(|(_, entry)| *entry));
        let unlisted = manifest.children(id).filter(|child| !listed.contains(child));
        let unlisted =
            unlisted.map(|child| (fold_case(manifest.name(child)), manifest.name(child)));
        let unlisted = HashMap::<_, _>::from_iter(unlisted);
        let opens = |name: &&[u8]| folder.stat(name).is_ok_and(|it| it.is_some());
        extras.retain(|(name, _)| !unlisted.get(&fold_case(name)).is_some_and(opens));
    }
    Ok(extras.into_iter().map(|(name, _)| name).collect())
}
