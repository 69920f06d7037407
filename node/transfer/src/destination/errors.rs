//! Turns an error of the destination's file system into a message that names its cause.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::anyhow;
use covey_chunking::EntryId;

use super::{Destination, EXISTS};
use crate::cursor::display_path;
use crate::error::TransferError;
use crate::os::{self, Folder, Stat};

pub(super) const NO_INODES: &str = "its file system has no inodes left; remove some files there";
pub(super) const MOUNTED_FILE: &str = "it is a mount point, which a rename cannot replace; \
     give --inplace, push to the file that is mounted there, or mount its folder instead";

impl Destination {
    pub(super) fn cannot_write(&self, id: EntryId, error: io::Error) -> anyhow::Error {
        if self.write_options.verify {
            return anyhow!("cannot read {}: {error}", self.display_path(id));
        }
        let data_bytes = self.payload.descriptor().data_bytes;
        let cause = match error.kind() {
            ErrorKind::StorageFull if self.staging.home().is_out_of_inodes() => NO_INODES.into(),
            ErrorKind::StorageFull if data_bytes == 0 => "the disk filled up".into(),
            ErrorKind::StorageFull => {
                let what = if self.manifest().is_one_file() { "file" } else { "folder" };
                format!("the disk filled up; the {what} needs {}", decimal_size(data_bytes))
            }
            ErrorKind::PermissionDenied
                if !self.is_in_place(id)
                    && let Some(folder) = self.closed_folder(id) =>
            {
                return self.folder_is_closed(id, folder);
            }
            _ if self.staging.is_lost() => return self.lost_from_staging(0),
            _ => error.to_string(),
        };
        TransferError::of_write(&error, format!("cannot write {}: {cause}", self.display_path(id)))
            .into()
    }

    /// Like [`Self::cannot_write`], for an error in the staging, from which nothing should ever be
    /// missing.
    pub(super) fn cannot_stage(&self, id: EntryId, error: io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => self.lost_from_staging(id),
            _ => self.cannot_write(id, error),
        }
    }

    pub(super) fn lost_from_staging(&self, id: EntryId) -> anyhow::Error {
        anyhow!(
            "cannot write {}: something removed or changed its staging, {}, during the transfer; \
             keep cleaners away from .covey-*.part, and try again",
            self.display_path(id),
            self.staging.path().display()
        )
    }

    pub(super) fn folder_is_closed(&self, id: EntryId, folder: PathBuf) -> anyhow::Error {
        anyhow!(
            "cannot write {}: Permission denied: this user may not create files in the folder {}, \
             where it would be staged or renamed; open that folder, run as another user, or give --inplace if the file is there",
            self.display_path(id),
            folder.display()
        )
    }

    /// The folder that keeps an entry from being staged or renamed into place, if there is one.
    pub(super) fn closed_folder(&self, id: EntryId) -> Option<PathBuf> {
        let home = self.staging.home();
        let is_home_closed =
            if self.staging.is_inside() { stays_closed(home) } else { home.is_closed() };
        if is_home_closed {
            return Some(self.staging.home_path().into());
        }
        let manifest = self.manifest();
        let mut dest = self.at_dest();
        let parent = manifest.entry(id).parent;
        let is_renamed_into = id > 0 && !self.write_options.atomic && self.is(parent, EXISTS);
        (is_renamed_into && dest.enter(parent).is_ok_and(stays_closed))
            .then(|| display_path(&self.location.path, manifest, parent))
    }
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
