//! Finishes the staging for the commit: adds the entries that have no pieces, and completes the files that do.

use std::io;

use covey_chunking::{EntryId, Kind};

use super::errors::{MOUNTED_FILE, cannot_stage};
use super::inherit::StagedTree;
use super::metadata::{
    SET_ID_BITS, apply_metadata, finish_replacement, make_special, make_symlink,
};
use super::notices::Notices;
use super::permissions::{keep_capabilities, keep_rights, old_rights};
use super::plan::{OldVersions, Plan};
use super::remove::is_gone;
use super::state::{EXISTS, KEEPABLE, LEFT_OUT, LINKS, PLANTED, STAGED};
use crate::cursor::Cursor;
use crate::os::{self, Folder, Owner, Stat, Type};

/// Fails if a file that is to be replaced is a mount point. It asks the kernel only where a rename
/// would not say so before harm is done.
fn check_not_mounted(plan: &Plan, id: EntryId, dest: &mut Cursor) -> io::Result<()> {
    if plan.write_options.atomic && plan.is(id, EXISTS) {
        let (folder, name) = dest.locate(id)?;
        if folder.is_mounted_file(name) {
            return Err(io::Error::other(MOUNTED_FILE));
        }
    }
    Ok(())
}

/// Stages every entry that has no pieces. If the staging is to be `whole`, also stages the
/// entries that stay as they are.
pub(super) fn finish_staging(
    tree: StagedTree,
    whole: bool,
    notices: &mut Notices,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let manifest = plan.manifest();
    let mut old = plan.old_versions();
    let mut staged = None;
    for id in manifest.ids().filter(|&id| !plan.is(id, LEFT_OUT)) {
        let needed = match manifest.entry(id).kind {
            Kind::Skipped(_) => false,
            Kind::File { .. } => whole || plan.is(id, STAGED | LINKS) || !plan.is(id, KEEPABLE),
            Kind::HardLink { to } if plan.is(to, STAGED) && !plan.is_in_place(to) => true,
            _ => whole || !plan.is(id, EXISTS),
        };
        note_lost_rights(plan, id, whole, notices);
        if needed {
            let failed = |error| cannot_stage(tree, id, error);
            let staged = match &mut staged {
                Some(staged) => staged,
                None => staged.insert(tree.ensure_staging().map_err(failed)?),
            };
            stage(tree, id, staged, &mut old, notices).map_err(failed)?;
            plan.set(id, STAGED);
        }
    }
    match staged {
        Some(staged) if whole => apply_metadata(tree, staged, notices),
        _ => Ok(()),
    }
}

/// Adds a notice if an entry will lack rights that the source's entry, or the one that it
/// replaces, has.
fn note_lost_rights(plan: &Plan, id: EntryId, whole: bool, notices: &mut Notices) {
    let entry = plan.manifest().entry(id);
    let is_folder = matches!(entry.kind, Kind::Folder { .. });
    if plan.is(id, PLANTED) && plan.archive.is_none() && (whole || !is_folder) {
        let remark = ": anyone could have put it there; --owner gives it one";
        notices.add("did not keep the owner of", &plan.notice_path(id), remark);
    }
    if matches!(entry.kind, Kind::File { .. })
        && entry.meta.mode & SET_ID_BITS & !plan.wanted().meta(id).mode != 0
        && plan.write_options.mode.is_none()
        && (plan.changes(id) || plan.is(id, STAGED))
    {
        notices.add("dropped the set-id bits of", &plan.notice_path(id), "");
    }
}

fn stage(
    tree: StagedTree,
    id: EntryId,
    staged: &mut Cursor,
    old: &mut OldVersions,
    notices: &mut Notices,
) -> io::Result<()> {
    let plan = tree.plan;
    let dest = &mut old.0;
    match plan.manifest().entry(id).kind {
        Kind::Folder { .. } => tree.make_folder(id, staged),
        Kind::File { .. } => {
            check_not_mounted(plan, id, dest)?;
            if plan.is(id, KEEPABLE) && !plan.is(id, STAGED) {
                link_kept(plan, id, tree.ensure_parent(id, staged)?, old)
            } else {
                finish_staged_file(tree, id, staged, dest, notices)
            }
        }
        Kind::HardLink { to } => {
            let mut first = tree
                .in_staging()
                .filter(|_| plan.is(to, STAGED) && !plan.is_in_place(to))
                .unwrap_or_else(|| plan.at_dest());
            let (folder, name) = first.locate(to)?;
            folder.link(name, tree.ensure_parent(id, staged)?)?;
            note_lost_owner(plan, id, staged, dest, notices)
        }
        Kind::Special(special) => make_special(plan, id, special, tree.ensure_parent(id, staged)?),
        _ => make_symlink(plan, id, tree.ensure_parent(id, staged)?, notices),
    }
}

/// A hard link has its first name's owner and group, whatever those of the file that it replaces.
fn note_lost_owner(
    plan: &Plan,
    id: EntryId,
    staged: &mut Cursor,
    dest: &mut Cursor,
    notices: &mut Notices,
) -> io::Result<()> {
    let may_replace = plan.is(plan.manifest().entry(id).parent, EXISTS);
    if may_replace
        && plan.wanted().owner_of(id) == Owner::default()
        && let Some(old) = dest.stat(id)?.filter(|old| old.kind == Type::File)
        && staged.stat(id)?.is_some_and(|new| (new.uid, new.gid) != (old.uid, old.gid))
    {
        notices.add(
            "could not keep the owner of",
            &plan.notice_path(id),
            ": it is now a hard link to another file",
        );
    }
    Ok(())
}

fn link_kept(
    plan: &Plan,
    id: EntryId,
    to: (&Folder, &[u8]),
    old: &mut OldVersions,
) -> io::Result<()> {
    let link = |old: &mut OldVersions| {
        plan.tree_of_old(id, old).locate(id).and_then(|(at, name)| at.link(name, to))
    };
    match link(old) {
        // A host that shares the file system has swapped the folder that the cursor has open.
        Err(error) if is_gone(&error) => link(&mut plan.old_versions()),
        linked => linked,
    }
}

/// A small file was finished when it was written, and is opened again only to get old rights.
fn finish_staged_file(
    tree: StagedTree,
    id: EntryId,
    staged: &mut Cursor,
    dest: &mut Cursor,
    notices: &mut Notices,
) -> io::Result<()> {
    let plan = tree.plan;
    let old = if plan.is_in_place(id) { None } else { old_rights(plan, id, dest)? };
    let is_finished = plan.is(id, STAGED) && id > 0 && !plan.payload.is_large(id);
    if is_finished {
        if let Some(old) = old {
            let file = tree.reopen_finished(id, staged)?;
            keep_rights(plan, id, &file, &old, notices)?;
            os::set_mode(&file, plan.meta_for(id, &file)?.mode)?;
            keep_capabilities(plan, id, &file, &old, notices);
        }
        return Ok(());
    }
    let file = if plan.is(id, STAGED) {
        let file = staged.open_file(id, Folder::write)?;
        plan.check_unfinished(id, &file)?;
        file
    } else {
        tree.create_staged(id, staged)?
    };
    // A file that is only to be copied from stays private.
    if !plan.is_in_place(id) {
        finish_replacement(plan, id, &file, staged.locate(id)?, old, notices)?;
    }
    plan.marks.note_finished(id, Stat::of(&file)?);
    // The root is in no private folder, so its mode cannot be lifted later to sync it.
    if id == 0 && plan.wanted().meta(0).mode & 0o400 == 0 {
        os::sync(&file)?;
    }
    os::close(file)
}
