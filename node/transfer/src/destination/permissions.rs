//! Passes the owner, group, ACL and attributes of an entry on to the one that replaces it.

use std::fs::File;
use std::io::{self, ErrorKind};

use covey_chunking::EntryId;

use super::notices::Notices;
use super::plan::Plan;
use super::remove::is_gone;
use super::state::{DIFFERS, EXISTS, KEEPS_MASK, OTHER_OWNER, PASSES_RIGHTS, PLANTED};
use crate::cursor::Cursor;
use crate::os::{self, CAPABILITIES, Folder, Owner, Stat, Type, acl};

/// What the entry that is being replaced has.
pub(super) struct OldRights {
    stat: Stat,
    /// An attribute that this user may not read has no value.
    attributes: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// Whether anyone may create entries in a folder, and none may remove another's.
pub(super) fn is_shared(folder: &Stat) -> bool {
    folder.meta.mode & 0o1002 == 0o1002
}

/// Whether a stranger may have put an entry where `user` would write, as Linux's `protected_regular`
/// has it. Root is no stranger.
pub(super) fn is_planted(entry: &Stat, folder: &Stat, user: u32) -> bool {
    is_shared(folder) && ![0, user, folder.uid].contains(&entry.uid)
}

/// Whether an attribute may be copied as it is. IMA and EVM sign the old file, and XFS shows ACLs a
/// second time, under names of its own.
fn is_transferable(key: &[u8]) -> bool {
    !matches!(key, b"security.ima" | b"security.evm") && !key.starts_with(b"trusted.SGI_ACL_")
}

impl OldRights {
    fn read(folder: &Folder, name: &[u8], stat: Stat, keys: Vec<Vec<u8>>) -> io::Result<Self> {
        let mut attributes = Vec::new();
        for key in keys.into_iter().filter(|key| is_transferable(key)) {
            match os::attribute(folder, name, &key) {
                Ok(Some(value)) => attributes.push((key, Some(value))),
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    attributes.push((key, None))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Self { stat, attributes })
    }

    fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.attributes.iter().find(|(own, _)| own == key)?.1.as_deref()
    }
}

/// The rights of the entry that `id` replaces. `None` if nothing is replaced, in an archive, or if a new entry
/// gets the same rights anyway. That is the usual case, and costs one system call.
pub(super) fn old_rights(
    plan: &Plan,
    id: EntryId,
    dest: &mut Cursor,
) -> io::Result<Option<OldRights>> {
    if !plan.is(id, EXISTS) || plan.is(id, PLANTED) || plan.archive.is_some() {
        return Ok(None);
    }
    let read = |dest: &mut Cursor| {
        let (folder, name) = dest.locate(id)?;
        let keys = os::attribute_names(folder, name)?;
        let inherits = id == 0 || plan.is(plan.manifest().entry(id).parent, PASSES_RIGHTS);
        if keys.is_empty() && !inherits && !plan.is(id, OTHER_OWNER) {
            return Ok(None);
        }
        let stat = folder.stat(name)?.ok_or(ErrorKind::NotFound)?;
        OldRights::read(folder, name, stat, keys).map(Some)
    };
    let found = match read(dest) {
        // A host that shares the file system may have swapped the folder that the cursor has open.
        Err(error) if is_gone(&error) => read(&mut plan.at_dest()),
        found => found,
    };
    match found {
        Err(error) if is_gone(&error) => Ok(None),
        found => found,
    }
}

/// Gives a staged file or folder the old one's rights, where the push gives no others. The caller
/// then sets the mode, which a change of owner or of ACL may disturb.
pub(super) fn keep_rights(
    plan: &Plan,
    id: EntryId,
    new: &File,
    old: &OldRights,
    notices: &mut Notices,
) -> io::Result<()> {
    let path = plan.notice_path(id);
    let is_folder = old.stat.kind == Type::Folder;
    let now = Stat::of(new)?;
    // Only a user who may write a file may set its attributes.
    if now.meta.mode & 0o200 == 0 {
        os::set_mode(new, now.meta.mode | 0o200)?;
    }
    keep_owner(plan, id, &old.stat, |owner| os::set_owner(new, owner), notices)?;
    // A folder stays open to its owner until all that is in it is finished.
    let mut mode = plan.wanted().meta(id).mode | if is_folder { 0o700 } else { 0o200 };
    if plan.is(id, KEEPS_MASK) {
        mode = acl::with_mask_of(mode, old.stat.meta.mode);
    }
    let access = old.get(acl::ACCESS).map(|it| acl::with_mode(it, mode));
    os::set_attribute(new, acl::ACCESS, access.as_deref())
        .map_err(|error| io::Error::new(error.kind(), format!("cannot keep its ACL: {error}")))?;

    // Capabilities come last, since a change of owner drops them.
    let others = old.attributes.iter().filter(|(key, _)| key != acl::ACCESS);
    for (key, value) in others.filter(|(key, _)| key != CAPABILITIES) {
        let kept = match value.as_deref() {
            None => Err(ErrorKind::PermissionDenied.into()),
            // A user may have no right to set the very label that the file has inherited.
            same if os::attribute_of(new, key).is_ok_and(|it| it.as_deref() == same) => Ok(()),
            value => os::set_attribute(new, key, value),
        };
        match kept {
            Err(error) if is_refusal(&error) => {
                let remark = format!(": {}", String::from_utf8_lossy(key));
                notices.add("could not keep an attribute of", &path, &remark);
            }
            kept => kept?,
        }
    }
    Ok(())
}

/// Only root can give a file away, and any other user only to a group of its own.
pub(super) fn keep_owner(
    plan: &Plan,
    id: EntryId,
    old: &Stat,
    set_owner: impl Fn(Owner) -> io::Result<()>,
    notices: &mut Notices,
) -> io::Result<()> {
    let uid = plan.owner.uid.is_none().then_some(old.uid);
    let gid = plan.owner.gid.is_none().then_some(old.gid);
    match set_owner(Owner { uid, gid }) {
        Err(error) if is_refusal(&error) => {}
        set => return set,
    }
    let keeps_owner = uid.is_none_or(|uid| uid == plan.user.uid);
    let keeps_group = set_owner(Owner { uid: None, gid }).is_ok();
    if !keeps_owner {
        notices.add("could not keep the owner of", &plan.notice_path(id), "");
    }
    if !keeps_group {
        notices.add("could not keep the group of", &plan.notice_path(id), "");
    }
    Ok(())
}

/// Capabilities were granted to the old content, so only the same content keeps them.
pub(super) fn keep_capabilities(
    plan: &Plan,
    id: EntryId,
    new: &File,
    old: &OldRights,
    notices: &mut Notices,
) {
    let Some(value) = old.get(CAPABILITIES) else { return };
    if plan.is(id, DIFFERS) || os::set_attribute(new, CAPABILITIES, Some(value)).is_err() {
        notices.add(
            "dropped the capabilities of",
            &plan.notice_path(id),
            ": setcap gives them back",
        );
    }
}

pub(super) fn has_capabilities(id: EntryId, dest: &mut Cursor) -> bool {
    let read = dest.locate(id).and_then(|(at, name)| os::attribute(at, name, CAPABILITIES));
    read.is_ok_and(|value| value.is_some())
}

/// An owner with no number in this user namespace, and a label that is unknown, are invalid.
fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    matches!(error.kind(), PermissionDenied | Unsupported | InvalidInput)
}
