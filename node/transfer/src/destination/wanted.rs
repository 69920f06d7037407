//! What each entry is to have besides its content: the source's metadata, under the job's flags.

use covey_chunking::{EntryId, Kind, Manifest, Meta};

use crate::archive::{Holder, LocalAccounts, LocalRights};
use crate::cursor::Cursor;
use crate::os::{self, Owner};

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub(super) manifest: &'a Manifest,
    /// What `--mode` gives.
    pub(super) mode: Option<u16>,
    /// What `--owner` gives.
    pub(super) owner: Owner,
    /// Present if the source has sent an archive.
    pub(super) accounts: Option<&'a LocalAccounts>,
    /// The root is a folder that the user has named, and that was there.
    pub(super) is_root_given: bool,
}

impl<'a> Wanted<'a> {
    /// False for the root of several sources. That stands for DEST, of which nothing is to change but the entries that are sent.
    pub(super) fn is_sent(self, id: EntryId) -> bool {
        id > 0 || !self.manifest.has_several_sources()
    }

    /// An entry's rights, if the source has sent an archive.
    pub(super) fn archived(self, id: EntryId) -> Option<LocalRights<'a>> {
        let accounts = self.accounts.filter(|_| self.is_sent(id))?;
        Some(accounts.localize(self.manifest.archive()?.rights(id)))
    }

    pub(super) fn owner_of(self, id: EntryId) -> Owner {
        let given = if self.is_sent(id) { self.owner } else { Owner::default() };
        self.archived(id).map_or(given, |rights| rights.owner)
    }

    /// Outside an archive, a file's set-id bits are dropped unless `--mode` gives them, since its owner is not kept.
    pub(super) fn meta(self, id: EntryId) -> Meta {
        let entry = self.manifest.entry(id);
        let sent = entry.meta.mode;
        let is_folder = matches!(entry.kind, Kind::Folder { .. });
        let mode = match self.mode {
            Some(given) if is_folder => (given & 0o777) | (given & 0o444) >> 2,
            Some(given) => given,
            None if is_folder => sent,
            None => self.archived(id).map_or(sent & 0o777, |rights| rights.file_mode(sent)),
        };
        os::as_kept(Meta { mode, ..entry.meta }, is_folder)
    }

    /// Whether the entry is a DEST that was there, and keeps its mode. Only an archive gives it another.
    pub(super) fn keeps_mode(self, id: EntryId) -> bool {
        id == 0 && self.is_root_given && self.archived(0).is_none()
    }

    /// A new folder's mode while it is being filled. In an archive, the source's mode is safe only with its owner, group and ACL.
    pub(super) fn mode_while_open(self, id: EntryId) -> u16 {
        if self.accounts.is_some() { 0o700 } else { self.meta(id).mode | 0o700 }
    }

    /// Whether the entry in `tree` has the attributes that an archive gives it. True if there is no archive.
    pub(super) fn has_archived_attributes(self, id: EntryId, tree: &mut Cursor) -> bool {
        self.archived(id).is_none_or(|rights| {
            let mode = self.meta(id).mode;
            tree.locate(id)
                .is_ok_and(|(at, name)| rights.match_attributes(Holder::Named(at, name), mode))
        })
    }
}
