//! Makes sure that what is committed is what was verified: the files that stay as they are, and those
//! in staging. A file that was touched is read again, since another push of the same bytes is no fault.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use anyhow::{Context, bail, ensure};
use covey_chunking::{EntryId, Kind};
use covey_swarm::HashBook;

use super::Destination;
use super::compare::compare;
use super::errors::{cannot_stage, cannot_write, lost_from_staging};
use super::link_dest::can_link;
use super::state::{
    BLOCKED, COMPARED, DIFFERS, EXISTS, KEEPABLE, LEFT_OUT, LINKS, STAGED, STAGED_TOUCHED,
};
use crate::os::Type;
use crate::stat_ahead::StatAhead;

/// Compares every entry with the destination again, since much may have happened there meanwhile.
pub(super) fn recheck_destination(
    destination: &Destination,
    book: &HashBook,
) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    plan.location.check_unmoved()?;
    let manifest = plan.manifest();
    let (mut dest, mut snapshot) = plan.old_versions();
    let mut ahead = StatAhead::new(&plan.location.root_entry, manifest);
    let mut touched = BTreeSet::new();
    let changed =
        |id| format!("{} was changed on the host during the transfer", plan.display_path(id));
    for id in manifest.ids().filter(|&id| !plan.is(id, LEFT_OUT)) {
        let failed = |error| cannot_write(tree, id, error);
        let may_exist = id == 0 || plan.is(manifest.entry(id).parent, EXISTS);
        let old = if may_exist { ahead.stat(id).map_err(failed)? } else { None };
        let is_file = matches!(manifest.entry(id).kind, Kind::File { .. });
        let is_untouched = |stat| plan.marks.matches_old(id, stat);
        if let Some(snapshot) =
            snapshot.as_mut().filter(|_| plan.is(id, LINKS) && !plan.is(id, STAGED))
        {
            plan.set(id, compare(plan, id, old, &mut dest).map_err(failed)? & BLOCKED);
            let now =
                snapshot.stat(id).ok().flatten().filter(|now| can_link(plan, id, now, snapshot));
            let now = now.with_context(|| {
                    format!("the file that {} was to be linked to was changed or removed during the transfer", plan.display_path(id))
                })?;
            if !is_untouched(now) && manifest.size(id) > 0 {
                touched.insert(id);
            }
            plan.marks.note_finished(id, now);
            continue;
        }
        if !is_file || !plan.is(id, EXISTS) || !old.is_some_and(is_untouched) {
            let was_kept = plan.is(id, KEEPABLE) && !plan.is(id, STAGED);
            let state = compare(plan, id, old, &mut dest).map_err(failed)?;
            plan.clear(id, COMPARED);
            plan.set(id, state);
            if was_kept && manifest.size(id) > 0 {
                ensure!(state & KEEPABLE != 0, changed(id));
                touched.insert(id);
            } else if manifest.size(id) > 0 {
                plan.set(id, DIFFERS);
            }
        }
        // An atomic switch stages the very file that stays.
        if let Some(old) = old.filter(|_| plan.is(id, KEEPABLE) && !plan.is(id, STAGED)) {
            plan.marks.note_finished(id, old);
        }
    }
    match find_wrong(destination, &touched, book) {
        Some(id) => bail!(changed(id)),
        None => Ok(()),
    }
}

/// Checks the staging for the last time before it is renamed into place.
pub(super) fn recheck_staging(destination: &Destination, book: &HashBook) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let Some(root_entry) = tree.staging.made() else { return Ok(()) };
    let manifest = plan.manifest();
    let mut staged = StatAhead::new(root_entry, manifest);
    let mut touched = BTreeSet::new();
    ensure!(tree.staging.is_in_place(), lost_from_staging(tree, 0));
    for id in manifest.ids().filter(|&id| plan.is(id, STAGED) && !plan.is(id, LEFT_OUT)) {
        let stat = match staged.stat(id) {
            // A finished folder may shut its own owner out, and then also that user's cleaners.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => continue,
            stat => stat.map_err(|error| cannot_stage(tree, id, error))?,
        };
        let Some(stat) = stat else { return Err(lost_from_staging(tree, id)) };
        if let Kind::File { size_bytes } = manifest.entry(id).kind {
            let fits = stat.kind == Type::File && stat.size_bytes == size_bytes;
            ensure!(fits, lost_from_staging(tree, id));

            if !plan.marks.matches_finished(id, stat) || plan.is(id, STAGED_TOUCHED) {
                touched.insert(id);
            } else if stat.links == 1 {
                // A file with another name may be one of the destination's own, which others can write.
                destination.hash_index.trust_written(id, &stat);
            }
        }
    }
    match find_wrong(destination, &touched, book) {
        Some(id) => Err(lost_from_staging(tree, id)),
        None => Ok(()),
    }
}

/// Reads these files again, and gives one whose bytes are not the source's.
fn find_wrong(
    destination: &Destination,
    files: &BTreeSet<EntryId>,
    book: &HashBook,
) -> Option<EntryId> {
    let plan = &destination.plan;
    // A stream's hashes have been forgotten, so nothing could show that its file is still right.
    if files.is_empty() || plan.payload.descriptor().is_stream {
        return files.first().copied();
    }
    let mut bytes = Vec::new();
    plan.payload.data_pieces().find_map(|piece| {
        let mut entries = plan.payload.segments(piece).into_iter().map(|it| it.entry);
        let id = entries.find(|id| files.contains(id))?;
        bytes.resize(plan.payload.length(piece), 0);
        let read = destination.read(piece, &mut bytes).ok();
        (read.map(|()| plan.payload.hash(piece, &bytes)) != book.hash(piece)).then_some(id)
    })
}
