//! Gives entries their owners, modes and times.

use std::fs::File;
use std::io::{self, ErrorKind};

use covey_chunking::{EntryId, Kind, Meta, Special};

use super::errors::{cannot_give_owner, cannot_write};
use super::inherit::StagedTree;
use super::notices::Notices;
use super::permissions::{OldRights, keep_capabilities, keep_owner, keep_rights, old_rights};
use super::plan::Plan;
use super::state::{
    EXISTS, LATER_MODE, LATER_OWNER, LEFT_OUT, OTHER_OWNER, PLANTED, STAGED, WRONG_METADATA,
    WRONG_RIGHTS,
};
use crate::archive::{Holder, LocalRights};
use crate::cursor::Cursor;
use crate::os::{self, Folder, Owner, Stat, Type};

pub(super) const SET_ID_BITS: u16 = 0o6000;

/// The owner comes first, since a change of owner clears set-id bits.
pub(super) fn finish_file(
    plan: &Plan,
    id: EntryId,
    file: &File,
    (folder, name): (&Folder, &[u8]),
) -> io::Result<Stat> {
    let meta = plan.meta_for(id, file)?;
    let owner = plan.wanted().owner_of(id);
    os::set_owner(file, owner).map_err(|error| cannot_give_owner(owner, error))?;
    let Some(rights) = plan.wanted().archived(id) else {
        return os::finish(file, (folder, name), meta);
    };
    rights.give_attributes(Holder::Open(file), meta.mode)?;
    let finished = os::finish(file, (folder, name), meta)?;
    rights.check_given(&finished, meta.mode).map(|()| finished)
}

pub(super) fn finish_replacement(
    plan: &Plan,
    id: EntryId,
    file: &File,
    location: (&Folder, &[u8]),
    old: Option<OldRights>,
    notices: &mut Notices,
) -> io::Result<()> {
    let Some(old) = old else {
        // A lone file is staged beside its destination, and has inherited from that folder.
        if id == 0 && plan.is_in_planted_folder()? {
            os::set_attribute(file, os::acl::ACCESS, None)?;
        }
        return finish_file(plan, id, file, location).map(drop);
    };
    keep_rights(plan, id, file, &old, notices)?;
    finish_file(plan, id, file, location)?;
    keep_capabilities(plan, id, file, &old, notices);
    Ok(())
}

pub(super) fn make_symlink(
    plan: &Plan,
    id: EntryId,
    (folder, name): (&Folder, &[u8]),
    notices: &mut Notices,
) -> io::Result<()> {
    folder.symlink(name, plan.manifest().target(id))?;
    if let Some(rights) = plan.wanted().archived(id) {
        return finish_unopened(plan, id, rights, (folder, name));
    }
    if plan.is(id, EXISTS | OTHER_OWNER)
        && !plan.is(id, PLANTED)
        && let Some(old) = plan.at_dest().stat(id)?.filter(|old| old.kind == Type::Symlink)
    {
        keep_owner(plan, id, &old, |owner| folder.set_owner(name, owner), notices)?;
    }
    folder.set_owner(name, plan.owner)?;
    folder.set_modified(name, plan.wanted().meta(id))
}

pub(super) fn make_special(
    plan: &Plan,
    id: EntryId,
    special: Special,
    (folder, name): (&Folder, &[u8]),
) -> io::Result<()> {
    let rights = plan.wanted().archived(id).expect("only an archive has special files");
    os::create_special(folder, name, special).map_err(|error| {
        io::Error::other(format!("cannot make a device, socket or FIFO: {error}"))
    })?;
    finish_unopened(plan, id, rights, (folder, name))
}

/// Gives a new symlink or special file all that an archive has of it.
fn finish_unopened(
    plan: &Plan,
    id: EntryId,
    rights: LocalRights,
    (folder, name): (&Folder, &[u8]),
) -> io::Result<()> {
    let meta = plan.wanted().meta(id);
    folder.set_owner(name, rights.owner).map_err(|error| cannot_give_owner(rights.owner, error))?;
    rights.give_attributes(Holder::Named(folder, name), meta.mode)?;
    if let Kind::Special(_) = plan.manifest().entry(id).kind {
        os::set_mode_at(folder, name, meta.mode)?;
    }
    folder.set_modified(name, meta)?;
    rights.check_given(&folder.stat(name)?.ok_or(ErrorKind::NotFound)?, meta.mode)
}

/// Sets the modes, owners and times of folders, and of what has stayed in place. It goes
/// backwards, since a folder's mode may shut out what is in it.
pub(super) fn apply_metadata(
    tree: StagedTree,
    mut at: Cursor,
    notices: &mut Notices,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let mut dest = plan.at_dest();
    for id in plan
        .manifest()
        .ids()
        .rev()
        .filter(|&id| plan.wanted().is_sent(id) && !plan.is(id, LEFT_OUT))
    {
        let stayed = plan.is(id, EXISTS) && !plan.is(id, STAGED);
        let retouched = match plan.manifest().entry(id).kind {
            Kind::Folder { .. } => at.enter(id).and_then(|folder| {
                // Only an atomic switch replaces a folder that is there.
                if !stayed && let Some(old) = old_rights(plan, id, &mut dest)? {
                    keep_rights(plan, id, folder.file(), &old, notices)?;
                }
                apply_folder_metadata(plan, id, folder)
            }),
            Kind::File { .. } if stayed && plan.is(id, WRONG_METADATA) => {
                apply_file_metadata(plan, id, &mut at, notices)
            }
            Kind::Symlink { .. } | Kind::Special(_) if stayed => {
                at.locate(id).and_then(|(folder, name)| {
                    let meta = plan.wanted().meta(id);
                    let stale = folder.stat(name)?.is_some_and(|it| !same_time(it, meta));
                    if stale { folder.set_modified(name, meta) } else { Ok(()) }
                })
            }
            _ => Ok(()),
        };
        match retouched {
            // Anyone who may write in a folder may push to it, and need not own it.
            Err(error)
                if stayed
                    && plan.archive.is_none()
                    && error.kind() == ErrorKind::PermissionDenied
                    && (plan.write_options.owner.is_none() || !plan.is(id, WRONG_RIGHTS)) =>
            {
                if plan.is(id, WRONG_METADATA) {
                    let path = plan.manifest().path(id);
                    notices.add("could not set the mode and time of", &path, "");
                }
            }
            retouched => retouched.map_err(|error| cannot_write(tree, id, error))?,
        }
    }
    Ok(())
}

fn apply_file_metadata(
    plan: &Plan,
    id: EntryId,
    at: &mut Cursor,
    notices: &mut Notices,
) -> io::Result<()> {
    if !plan.is(id, WRONG_RIGHTS) {
        return at.locate(id).and_then(|(at, name)| at.set_modified(name, plan.wanted().meta(id)));
    }
    // Setting an owner, even the same one, drops the file's capabilities.
    let old = if plan.owner == Owner::default() { None } else { old_rights(plan, id, at)? };
    let (folder, name) = at.locate(id)?;
    let file = folder.read(name)?;
    if plan.owner != Owner::default() {
        // The new owner and group must not have the old mode, even for a moment.
        os::set_mode(&file, Stat::of(&file)?.meta.mode & plan.meta_for(id, &file)?.mode)?;
    }
    finish_file(plan, id, &file, (folder, name))?;
    if let Some(old) = old {
        keep_capabilities(plan, id, &file, &old, notices);
    }
    Ok(())
}

/// What a later job has given the folder stays.
fn apply_archived_to_folder(
    plan: &Plan,
    id: EntryId,
    rights: LocalRights,
    folder: &Folder,
) -> io::Result<()> {
    let now = Stat::of(folder.file())?;
    let meta = if plan.is(id, LATER_MODE) && !plan.is(id, STAGED) {
        now.meta
    } else {
        plan.wanted().meta(id)
    };
    let holder = Holder::Open(folder.file());
    let is_owned = rights.owner == Owner { uid: Some(now.uid), gid: Some(now.gid) };
    let has_rights =
        plan.is(id, LATER_OWNER) || (is_owned && rights.match_attributes(holder, meta.mode));
    if !has_rights {
        // No mix of the old and the new owner, group, ACL and mode may open the folder to anyone.
        folder.set_own_mode(0o700)?;
        let given = folder
            .set_owner(b".", rights.owner)
            .map_err(|error| cannot_give_owner(rights.owner, error));
        given.inspect_err(|_| _ = folder.set_own_mode(now.meta.mode))?;
        rights.give_attributes(holder, meta.mode)?;
    }
    if !same_time(now, meta) {
        folder.set_modified(b".", meta)?;
    }
    if !has_rights || now.meta.mode != meta.mode {
        folder.set_own_mode(meta.mode)?;
    }
    if plan.is(id, LATER_OWNER) {
        Ok(())
    } else {
        rights.check_given(&Stat::of(folder.file())?, meta.mode)
    }
}

fn apply_folder_metadata(plan: &Plan, id: EntryId, folder: &Folder) -> io::Result<()> {
    if let Some(rights) = plan.wanted().archived(id) {
        return apply_archived_to_folder(plan, id, rights, folder);
    }
    let now = Stat::of(folder.file())?;
    let meta = plan.meta_for(id, folder.file())?;
    let owner @ Owner { uid, gid } = plan.wanted().owner_of(id);
    let is_owned = uid.is_none_or(|uid| uid == now.uid) && gid.is_none_or(|gid| gid == now.gid);
    if !is_owned && !plan.is(id, LATER_OWNER) {
        folder.set_owner(b".", owner).map_err(|error| cannot_give_owner(owner, error))?;
    }
    if plan.is(id, LATER_MODE) && !plan.is(id, STAGED) {
        return Ok(());
    }
    if !same_time(now, meta) {
        folder.set_modified(b".", meta)?;
    }
    if !plan.wanted().keeps_mode(id) && now.meta.mode != meta.mode {
        folder.set_own_mode(meta.mode)?;
    }
    Ok(())
}

pub(super) fn same_time(stat: Stat, meta: Meta) -> bool {
    Meta { mode: meta.mode, ..stat.meta } == meta
}
