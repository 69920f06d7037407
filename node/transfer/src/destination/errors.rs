//! Turns an error of the destination's file system into a message that names its cause.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::anyhow;
use covey_chunking::EntryId;

use super::inherit::StagedTree;
use super::plan::Plan;
use super::state::EXISTS;
use crate::cursor::display_path;
use crate::error::TransferError;
use crate::os::{self, Folder, Owner, Stat};

pub(super) const NO_INODES: &str = "its file system has no inodes left; remove some files there";
pub(super) const MOUNTED_FILE: &str = "it is a mount point, which a rename cannot replace; \
     give --inplace, push to the file that is mounted there, or mount its folder instead";

pub(super) fn cannot_write(tree: StagedTree, id: EntryId, error: io::Error) -> anyhow::Error {
    let plan = tree.plan;
    if plan.write_options.verify {
        return anyhow!("cannot read {}: {error}", plan.display_path(id));
    }
    let data_bytes = plan.payload.descriptor().data_bytes;
    let cause = match error.kind() {
        ErrorKind::StorageFull if tree.staging.home().is_out_of_inodes() => NO_INODES.into(),
        ErrorKind::StorageFull if data_bytes == 0 => "the disk filled up".into(),
        ErrorKind::StorageFull => {
            let what = if plan.manifest().is_one_file() { "file" } else { "folder" };
            format!("the disk filled up; the {what} needs {}", decimal_size(data_bytes))
        }
        ErrorKind::PermissionDenied
            if !plan.is_in_place(id)
                && let Some(folder) = closed_folder(tree, id) =>
        {
            return folder_is_closed(plan, id, folder);
        }
        _ if tree.staging.is_lost() => return lost_from_staging(tree, 0),
        _ => error.to_string(),
    };
    TransferError::of_write(&error, format!("cannot write {}: {cause}", plan.display_path(id)))
        .into()
}

/// Like [`Self::cannot_write`], for an error in the staging, from which nothing should ever be
/// missing.
pub(super) fn cannot_stage(tree: StagedTree, id: EntryId, error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => lost_from_staging(tree, id),
        _ => cannot_write(tree, id, error),
    }
}

pub(super) fn lost_from_staging(tree: StagedTree, id: EntryId) -> anyhow::Error {
    let plan = tree.plan;
    anyhow!(
        "cannot write {}: something removed or changed its staging, {}, during the transfer; \
             keep cleaners away from .covey-*.part, and try again",
        plan.display_path(id),
        tree.staging.path().display()
    )
}

pub(super) fn folder_is_closed(plan: &Plan, id: EntryId, folder: PathBuf) -> anyhow::Error {
    anyhow!(
        "cannot write {}: Permission denied: this user may not create files in the folder {}, \
             where it would be staged or renamed; open that folder, run as another user, or give --inplace if the file is there",
        plan.display_path(id),
        folder.display()
    )
}

/// The folder that keeps an entry from being staged or renamed into place, if there is one.
pub(super) fn closed_folder(tree: StagedTree, id: EntryId) -> Option<PathBuf> {
    let plan = tree.plan;
    let home = tree.staging.home();
    let is_home_closed =
        if tree.staging.is_inside() { stays_closed(home) } else { home.is_closed() };
    if is_home_closed {
        return Some(tree.staging.home_path().into());
    }
    let manifest = plan.manifest();
    let mut dest = plan.at_dest();
    let parent = manifest.entry(id).parent;
    let is_renamed_into = id > 0 && !plan.write_options.atomic && plan.is(parent, EXISTS);
    (is_renamed_into && dest.enter(parent).is_ok_and(stays_closed))
        .then(|| display_path(&plan.location.path, manifest, parent))
}

/// Whether this user cannot change a folder's entries. A folder that the user owns does not count,
/// since its mode is lifted for the change.
pub(super) fn stays_closed(folder: &Folder) -> bool {
    folder.is_closed() && !Stat::of(folder.file()).is_ok_and(|it| it.uid == os::own_uid())
}

/// A size like `8.39 MB`. Two sizes that are compared in one message have the same form.
pub(super) fn decimal_size(bytes: u64) -> String {
    format!("{:.2}", bytesize::ByteSize(bytes).display().si())
}

pub(super) fn cannot_give_owner(Owner { uid, gid }: Owner, error: io::Error) -> io::Error {
    let uid = uid.map(|it| it.to_string()).unwrap_or_default();
    let gid = gid.map(|it| format!(":{it}")).unwrap_or_default();
    io::Error::other(format!("cannot give it the owner {uid}{gid}: {error}"))
}
