//! A dry run and a `verify`: they compare contents as a real transfer does, and write nothing.

use std::io::{self, ErrorKind};

use covey_chunking::{EntryId, Kind, PieceIndex, Recipe, VerifiedPiece};
use covey_report::{Change, ChangeKind, Outcome, Reason};
use covey_swarm::HashBook;

use super::Destination;
use super::diff::diffs;
use super::errors::{
    MOUNTED_FILE, cannot_give_owner, cannot_write, closed_folder, folder_is_closed,
};
use super::extras::{name_blockers, remove_extras};
use super::inherit::StagedTree;
use super::left_out::leave_out_bad_files;
use super::notices::{Notices, spell_path};
use super::old_file::OldFile;
use super::permissions::has_capabilities;
use super::pieces::compare_small;
use super::plan::Plan;
use super::remove::{Removal, Report};
use super::state::{BLOCKED, DIFFERS, EXISTS, KEEPABLE, PLANTED, SAME_SIZE};
use crate::cursor::Cursor;
use crate::trailer::Trailer;

/// Compares a fetched piece's small files with the destination's, in place of writing them.
pub(super) fn compare_piece(destination: &Destination, piece: &VerifiedPiece) {
    let plan = &destination.plan;
    let mut old = plan.old_versions();
    for segment in plan.payload.segments(piece.index()) {
        if !plan.payload.is_large(segment.entry) {
            compare_small(destination, segment.entry, &piece.bytes()[segment.within()], &mut old);
        }
    }
    destination.held.hold(piece);
}

/// Finds out which files of a pack differ from the hashes of their chunks. Returns false unless this is a dry run.
pub(crate) fn compare_recipe(
    destination: &Destination,
    piece: PieceIndex,
    recipe: &Recipe,
) -> bool {
    let plan = &destination.plan;
    if !plan.is_dry_run() {
        return false;
    }
    let mut old = plan.old_versions();
    let mut bytes = vec![0; plan.payload.length(piece)];
    let segments = plan.payload.segments(piece);
    for segment in segments.iter().filter(|it| plan.may_match(it.entry)) {
        let filled = plan.tree_of_old(segment.entry, &mut old).read(segment.entry).map(|file| {
            let mut file = OldFile::new(&file, false);
            recipe.rebuild(&mut bytes, segment.within(), 0, None, &mut 0, |to, from| {
                file.read(to, from)
            })
        });
        if !filled.is_ok_and(|it| it.iter().map(|at| at.len()).sum::<usize>() == segment.length) {
            plan.set(segment.entry, DIFFERS);
        }
    }
    // A recipe is not signed, and its hashes are weak. It never clears a pack whose own hash has differed.
    if segments.iter().all(|it| plan.may_match(it.entry)) {
        segments.iter().for_each(|it| plan.set(it.entry, DIFFERS));
    }
    destination.held.hold_recipe(piece, recipe);
    true
}

/// Reports what a commit would do. Also returns the whole list of changes as lines of JSON, if the outcome lacks any of it.
pub(crate) fn dry_run(
    destination: &Destination,
    trailer: &Trailer,
    book: &HashBook,
) -> anyhow::Result<(Outcome, Vec<u8>)> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let mut notices = Notices::default();
    leave_out_bad_files(tree, trailer, &mut notices, &mut Notices::default())?;
    let mut changes = deletions(tree)?;
    if plan.write_options.verify {
        check_readable(tree)?;
    } else {
        check_writable(tree, &mut notices)?;
    }
    let mut diffs =
        if plan.write_options.diff { diffs(destination, book) } else { Default::default() };
    let mut dest = plan.at_dest();
    for id in plan.manifest().ids().filter(|&id| plan.wanted().is_sent(id)) {
        let Some(change) = change_of(plan, id, &mut dest) else { continue };
        let diff = diffs.remove(&id).transpose().unwrap_or_else(|why| {
            why.remark().inspect(|it| notices.add("no diff of", &plan.notice_path(id), it));
            None
        });
        changes.push(Change { path: plan.change_path(id), change, diff });
    }

    let inline = Change::inline(&changes);
    let mut lines = Vec::new();
    if inline != changes {
        for change in &changes {
            serde_json::to_writer(&mut lines, change)?;
            lines.push(b'\n');
        }
    }
    let verdict = match changes.len() {
        count @ 1.. if plan.write_options.verify => {
            let entries = if count == 1 { "entry differs" } else { "entries differ" };
            Outcome::failed(format!("{count} {entries}")).with_code(Reason::Differs)
        }
        _ => Outcome::ok(),
    };
    let outcome = Outcome {
        changed: Some(!changes.is_empty()),
        more_changes: Some((changes.len() - inline.len()) as u64).filter(|&count| count > 0),
        changes: Some(inline),
        stdout_bytes: Some(lines.len() as u64).filter(|&bytes| bytes > 0),
        notices: notices.into_lines(),
        path: Some(plan.display_path(0)),
        ..verdict
    };
    Ok((outcome, lines))
}

fn deletions(tree: StagedTree) -> anyhow::Result<Vec<Change>> {
    let plan = tree.plan;
    let mut paths = Vec::new();
    name_blockers(tree, Report::Paths(&mut paths))?;
    if plan.write_options.removes() {
        let everything = plan.removal_filter();
        let filter = everything.as_ref().unwrap_or(&plan.filter);
        remove_extras(plan, filter, Removal::ListOnly, Report::Paths(&mut paths))?;
    }
    paths.sort_unstable();
    let deletion =
        |path: Vec<u8>| Change { path: spell_path(&path), change: ChangeKind::Delete, diff: None };
    Ok(paths.into_iter().map(deletion).collect())
}

fn change_of(plan: &Plan, id: EntryId, dest: &mut Cursor) -> Option<ChangeKind> {
    let manifest = plan.manifest();
    let entry = manifest.entry(id);
    match entry.kind {
        // A further name gets whatever its first does.
        Kind::HardLink { to } if plan.is(id, EXISTS) => return change_of(plan, to, dest),
        _ if !plan.changes(id) => return None,
        _ if plan.is(id, EXISTS) && plan.is(id, DIFFERS) => return Some(ChangeKind::Content),
        _ if plan.is(id, EXISTS) => return Some(ChangeKind::Metadata),
        _ => {}
    }
    let may_be_there =
        if id == 0 { !plan.location.is_missing } else { plan.is(entry.parent, EXISTS) };
    if !may_be_there || plan.is(id, BLOCKED) || !dest.stat(id).is_ok_and(|old| old.is_some()) {
        return Some(ChangeKind::Create);
    }
    let is_same = match entry.kind {
        Kind::Symlink { .. } => dest
            .locate(id)
            .and_then(|(at, name)| at.read_link(name))
            .is_ok_and(|it| it == manifest.target(id)),
        Kind::Special(special) => dest
            .stat(id)
            .is_ok_and(|old| old.is_some_and(|it| it.kind == crate::os::Type::Special(special))),
        _ => false,
    };
    Some(if is_same { ChangeKind::Metadata } else { ChangeKind::Content })
}

/// A push replaces a file that it cannot read, but a `verify` must not say that such a file differs.
fn check_readable(tree: StagedTree) -> anyhow::Result<()> {
    let plan = tree.plan;
    let mut dest = plan.at_dest();
    for id in plan.manifest().ids().filter(|&id| plan.is(id, SAME_SIZE) && plan.is(id, DIFFERS)) {
        dest.read(id).map_err(|error| cannot_write(tree, id, error))?;
    }
    Ok(())
}

/// Fails where a commit would be sure to fail.
fn check_writable(tree: StagedTree, notices: &mut Notices) -> anyhow::Result<()> {
    let plan = tree.plan;
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let mut checked_folder = None;
    for id in manifest.ids().filter(|&id| plan.changes(id)) {
        let owner = plan.wanted().owner_of(id);
        if plan.user.uid != 0 && owner.uid.is_some_and(|uid| uid != plan.user.uid) {
            let refusal = cannot_give_owner(owner, ErrorKind::PermissionDenied.into());
            return Err(cannot_write(tree, id, refusal));
        }
        if !would_stage(plan, id) {
            continue;
        }
        let parent = manifest.entry(id).parent;
        if !plan.is_in_place(id) {
            if checked_folder.replace(parent) != Some(parent)
                && let Some(folder) = closed_folder(tree, id)
            {
                return Err(folder_is_closed(plan, id, folder));
            }
            if plan.is(id, EXISTS)
                && dest.locate(id).is_ok_and(|(at, name)| at.is_mounted_file(name))
            {
                return Err(cannot_write(tree, id, io::Error::other(MOUNTED_FILE)));
            }
        }
        if plan.is(id, EXISTS)
            && plan.is(id, DIFFERS)
            && !plan.is(id, PLANTED)
            && plan.archive.is_none()
            && has_capabilities(id, &mut dest)
        {
            notices.add("would drop the capabilities of", &plan.notice_path(id), "");
        }
    }
    Ok(())
}

fn would_stage(plan: &Plan, id: EntryId) -> bool {
    match plan.manifest().entry(id).kind {
        Kind::File { .. } => !plan.is(id, KEEPABLE) || plan.is(id, DIFFERS),
        _ => !plan.is(id, EXISTS),
    }
}
