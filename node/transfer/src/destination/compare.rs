//! Compares one entry of the manifest with what the destination has under its name.

use std::io;

use covey_chunking::{EntryId, Kind, Meta};

use super::extras::holds_only_stale;
use super::metadata::{SET_ID_BITS, same_time};
use super::permissions::{is_planted, is_shared};
use super::plan::Plan;
use super::state::{
    BLOCKED, DIFFERS, EXISTS, IN_PLANTED, KEEPABLE, KEEPS_MASK, OTHER_DEVICE, OTHER_OWNER, PLANTED,
    SAME_SIZE, SHARED, State, WRONG_METADATA, WRONG_RIGHTS,
};
use crate::cursor::Cursor;
use crate::os::{self, Folder, Stat, Type, acl};

/// Compares the destination's entry `old` with the manifest's entry `id`, whose folder must
/// already have been compared.
pub(super) fn compare(
    plan: &Plan,
    id: EntryId,
    old: Option<Stat>,
    dest: &mut Cursor,
) -> io::Result<State> {
    let Some(old) = old else { return Ok(0) };
    let manifest = plan.manifest();
    let write_options = &plan.write_options;
    let owner = plan.wanted().owner_of(id);
    let mut meta = plan.wanted().meta(id);
    let kind = manifest.entry(id).kind;

    let is_cleared =
        id > 0 && plan.wanted().is_sent(manifest.entry(id).parent) && plan.removes_all_else();
    // What would be in a push's way is only one more difference to a `verify`.
    let clears = is_cleared || write_options.verify;
    let is_mount = |(folder, name): (&Folder, &[u8])| folder.is_mount(name);
    let mut ownership = compare_ownership(plan, id, &old, dest)?;
    if ownership & PLANTED == 0 && keeps_mask(plan, id, &old, dest)? {
        ownership |= KEEPS_MASK;
        meta.mode = acl::with_mask_of(meta.mode, old.meta.mode);
    }
    // A folder that is merged into is not replaced, so it stays whoever's it is.
    let is_merged = old.kind == Type::Folder && !write_options.atomic;
    let owned = owner.uid.is_none_or(|uid| uid == old.uid)
        && owner.gid.is_none_or(|gid| gid == old.gid)
        && (ownership & PLANTED == 0 || is_merged)
        && plan.wanted().has_archived_attributes(id, dest);
    let keeps_mode = plan.wanted().keeps_mode(id);
    // A symlink or a special file gets its time in place, which its other names must not see.
    let can_get_time = old.links == 1 || same_time(old, meta);
    // A hard link to a special file is expected to find a special file under its own name.
    let is_link_to_special = matches!(kind, Kind::HardLink { to } if matches!(manifest.entry(to).kind, Kind::Special(_)));
    let state = match (kind, old.kind) {
        (Kind::Skipped(_), _) => return Ok(0),
        (Kind::Special(special), Type::Special(present)) => {
            let is_right =
                owned && can_get_time && special == present && meta.mode == old.meta.mode;
            return Ok(if is_right { EXISTS } else { 0 });
        }
        (_, Type::Special(_)) if !clears && !is_link_to_special => {
            return Err(io::Error::other("it is a device, socket or FIFO"));
        }
        (_, Type::Folder) if write_options.atomic && dest.locate(id).and_then(is_mount)? => {
            return Err(io::Error::other("it is a mount point, so --atomic cannot replace it"));
        }
        (Kind::Folder { .. }, Type::Folder) => {
            let shared = if is_shared(&old) { SHARED } else { 0 };
            let device = if old.id.0 == plan.device { 0 } else { OTHER_DEVICE };
            EXISTS | shared | device
        }
        (_, Type::Folder) if !clears && !holds_only_stale(plan, id, dest)? => {
            let advice = if id > 0 && (!write_options.delete || plan.stale.is_some()) {
                "; remove it, or give --delete"
            } else {
                ""
            };
            return Err(io::Error::other(format!("a folder has that name{advice}")));
        }
        (Kind::Folder { .. }, _) | (_, Type::Folder) => return Ok(BLOCKED),
        (Kind::HardLink { to }, _) => {
            let is_linked = plan.is(to, EXISTS) && dest.stat(to)?.is_some_and(|it| it.id == old.id);
            return Ok(if is_linked { EXISTS } else { 0 });
        }
        (Kind::Symlink { .. }, Type::Symlink) => {
            let (folder, name) = dest.locate(id)?;
            let is_right = owned && can_get_time && folder.read_link(name)? == manifest.target(id);
            return Ok(ownership | if is_right { EXISTS } else { 0 });
        }
        (Kind::File { size_bytes }, Type::File) => {
            let same_size = size_bytes == old.size_bytes
                && (manifest.extents(id).is_none()
                    || dest.read(id).is_ok_and(|it| plan.has_holes_of(id, &it)));
            plan.marks.note_old(id, old);
            // Another name of the old file, or a reader of the old folder, must see no change.
            let may_own = [0, old.uid].contains(&plan.user.uid);
            // Whoever has the old file open to write must not come to hold a set-id program, and an ACL and an
            // owner cannot be changed in one step.
            let grants_privileges = plan.archive.is_some() || meta.mode & SET_ID_BITS != 0;
            let stays_as = |meta: Meta| {
                if owned && meta == old.meta {
                    may_own || !write_options.atomic
                } else {
                    let has_rights = owned && meta.mode == old.meta.mode;
                    may_own
                        && old.links == 1
                        && !write_options.atomic
                        && (has_rights || !grants_privileges)
                }
            };
            // A push gives no set-id bits, but takes none from a file that is just as the source's.
            let with_set_id = manifest.entry(id).meta.mode;
            if write_options.mode.is_none()
                && owned
                && old.meta.mode == with_set_id
                && stays_as(Meta { mode: with_set_id, ..meta })
            {
                meta.mode = with_set_id;
            }
            let stays = stays_as(meta);
            if !same_size {
                EXISTS | DIFFERS
            } else if stays && ownership & PLANTED == 0 {
                EXISTS | SAME_SIZE | KEEPABLE
            } else {
                EXISTS | SAME_SIZE
            }
        }
        _ => return Ok(0),
    };
    let metadata = if !owned || (meta.mode != old.meta.mode && !keeps_mode) {
        WRONG_METADATA | WRONG_RIGHTS
    } else if meta != old.meta && !keeps_mode {
        WRONG_METADATA
    } else {
        0
    };
    Ok(state | ownership | metadata)
}

/// Whether the pushed mode differs from an old entry's only in showing the group's own rights in place of
/// an ACL's mask. To make that the mask would shut out the users whom the ACL names.
fn keeps_mask(plan: &Plan, id: EntryId, old: &Stat, dest: &mut Cursor) -> io::Result<bool> {
    let group_bits = |mode: u16| mode & 0o070;
    let pushed = group_bits(plan.wanted().meta(id).mode);
    let is_same_kind = matches!(
        (plan.manifest().entry(id).kind, old.kind),
        (Kind::File { .. }, Type::File) | (Kind::Folder { .. }, Type::Folder)
    );
    if !is_same_kind
        || plan.archive.is_some()
        || plan.write_options.mode.is_some()
        || group_bits(old.meta.mode) & !pushed == 0
    {
        return Ok(false);
    }
    let (folder, name) = dest.locate(id)?;
    let access = os::attribute(folder, name, acl::ACCESS).unwrap_or_default();
    Ok(access.is_some_and(|it| group_bits(acl::mode_without(&it, old.meta.mode)) == pushed))
}

fn compare_ownership(plan: &Plan, id: EntryId, old: &Stat, dest: &mut Cursor) -> io::Result<State> {
    let parent = plan.manifest().entry(id).parent;
    let is_in_planted = if id == 0 {
        plan.location.is_in_planted
    } else if plan.is(parent, IN_PLANTED) {
        true
    } else {
        plan.is(parent, SHARED)
            && is_planted(old, &Stat::of(dest.enter(parent)?.file())?, plan.user.uid)
    };
    let uid = plan.wanted().owner_of(id).uid.unwrap_or(plan.user.uid);
    let gid = plan.wanted().owner_of(id).gid.unwrap_or(plan.user.gid);
    let mut state = if (old.uid, old.gid) == (uid, gid) { 0 } else { OTHER_OWNER };
    if is_in_planted {
        state |= IN_PLANTED;
        if ![0, uid, plan.user.uid].contains(&old.uid) {
            state |= PLANTED;
        }
    }
    Ok(state)
}
