//! What a transfer is to write and where, and what it has found out so far about each entry.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use covey_chunking::{EntryId, Filter, FilterRules, Kind, Manifest, Meta, Payload};
use covey_spec::WriteOptions;

use super::BLOCK_BYTES;
use super::location::Location;
use super::marks::Marks;
use super::notices::spell_path;
use super::pieces::is_zeros;
use super::state::{
    BASIS, DIFFERS, EXISTS, KEEPABLE, KEEPS_MASK, LEFT_OUT, LINKS, PLANTED, PREFILLED, SAME_SIZE,
    SHARES_INODE, STAGED, STAGED_TOUCHED, State, WRONG_RIGHTS,
};
use super::wanted::Wanted;
use crate::archive::LocalAccounts;
use crate::cursor::{Cursor, display_path};
use crate::os::{self, Owner, Stat};

pub(super) struct Plan {
    pub(super) payload: Payload,
    pub(super) write_options: WriteOptions,
    pub(super) rules: FilterRules,
    pub(super) filter: Filter,
    /// If present, the only paths that may be deleted.
    pub(super) stale: Option<BTreeSet<Vec<u8>>>,
    /// The owner that `--owner` gives.
    pub(super) owner: Owner,
    /// Present if the source has sent an archive.
    pub(super) archive: Option<LocalAccounts>,
    pub(super) user: User,
    pub(super) location: Location,
    /// The file system that the staging is on.
    pub(super) device: u64,
    pub(super) marks: Marks,
    pub(super) states: Box<[AtomicU32]>,
}

/// The ids of the user that the transfer runs as.
#[derive(Clone, Copy)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

/// The destination, and the basis if there is one.
pub(super) type OldVersions<'a> = (Cursor<'a>, Option<Cursor<'a>>);

impl Plan {
    pub(super) fn manifest(&self) -> &Manifest {
        self.payload.manifest()
    }

    pub(super) fn wanted(&self) -> Wanted<'_> {
        Wanted {
            manifest: self.manifest(),
            mode: self.write_options.mode,
            owner: self.owner,
            accounts: self.archive.as_ref(),
            is_root_given: self.location.is_given,
        }
    }

    pub(super) fn is(&self, id: EntryId, any_of: State) -> bool {
        self.states[id as usize].load(Acquire) & any_of != 0
    }

    pub(super) fn set(&self, id: EntryId, flags: State) {
        self.states[id as usize].fetch_or(flags, AcqRel);
    }

    pub(super) fn clear(&self, id: EntryId, flags: State) {
        self.states[id as usize].fetch_and(!flags, AcqRel);
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.write_options.dry_run
    }

    /// Whether the commit alters anything of this entry but its time.
    pub(super) fn changes(&self, id: EntryId) -> bool {
        !matches!(self.manifest().entry(id).kind, Kind::Skipped(_))
            && !self.is(id, LEFT_OUT)
            && (!self.is(id, EXISTS) || self.is(id, DIFFERS | WRONG_RIGHTS))
    }

    /// Whether the destination's file can stay as it is, as far as it has been compared.
    pub(super) fn may_stay(&self, id: EntryId) -> bool {
        self.is(id, KEEPABLE) && !self.is(id, DIFFERS | STAGED | PREFILLED | LEFT_OUT)
    }

    /// Whether the host has a file of this size, in which no difference has been found so far.
    pub(super) fn may_match(&self, id: EntryId) -> bool {
        self.is(id, SAME_SIZE) && !self.is(id, DIFFERS)
    }

    pub(super) fn is_to_move(&self, id: EntryId) -> bool {
        self.is(id, STAGED) && !self.is(id, LEFT_OUT)
    }

    /// A planted file is replaced all the same, since whoever planted it could read what was written into it.
    pub(super) fn is_in_place(&self, id: EntryId) -> bool {
        self.write_options.in_place
            && matches!(self.manifest().entry(id).kind, Kind::File { .. })
            && self.is(id, EXISTS)
            && !self.is(id, PLANTED | SHARES_INODE)
    }

    /// Like [`Wanted::meta`], for an entry that already has the ACL which it is to keep.
    pub(super) fn meta_for(&self, id: EntryId, file: &File) -> io::Result<Meta> {
        let meta = self.wanted().meta(id);
        if !self.is(id, KEEPS_MASK) {
            return Ok(meta);
        }
        Ok(Meta { mode: os::acl::with_mask_of(meta.mode, Stat::of(file)?.meta.mode), ..meta })
    }

    /// Whether the commit removes all that the source lacks, and spares nothing.
    pub(super) fn removes_all_else(&self) -> bool {
        self.write_options.atomic
            || (self.write_options.delete && self.stale.is_none() && self.filter.is_empty())
    }

    /// For `--atomic`, a filter that takes everything, since the switch spares no old file.
    pub(super) fn removal_filter(&self) -> Option<Filter> {
        Filter::new(&FilterRules::default()).ok().filter(|_| self.write_options.atomic)
    }

    /// Notes if a large staged file has been replaced or resized. Call this each time the file is
    /// opened, since a later write could hide that it was cut short.
    pub(super) fn check_unfinished(&self, id: EntryId, file: &File) -> io::Result<()> {
        if !self.marks.matches_unfinished(id, file)? {
            self.set(id, STAGED_TOUCHED);
        }
        Ok(())
    }

    pub(super) fn at_dest(&self) -> Cursor<'_> {
        Cursor::new(&self.location.root_entry, self.manifest())
    }

    pub(super) fn old_versions(&self) -> OldVersions<'_> {
        (
            self.at_dest(),
            self.location.basis.as_ref().map(|root_entry| Cursor::new(root_entry, self.manifest())),
        )
    }

    pub(super) fn old_version(&self, id: EntryId, (dest, basis): &mut OldVersions) -> Option<File> {
        match basis {
            Some(basis) if self.is(id, BASIS) => basis.read(id).ok(),
            _ => self.is(id, EXISTS).then(|| dest.read(id).ok())?,
        }
    }

    /// The tree that has the file which may stay: the destination, or else the snapshot of `--link-dest`.
    pub(super) fn tree_of_old<'a, 'b>(
        &self,
        id: EntryId,
        (dest, basis): &'a mut OldVersions<'b>,
    ) -> &'a mut Cursor<'b> {
        basis.as_mut().filter(|_| self.is(id, LINKS)).unwrap_or(dest)
    }

    /// Whether the folder that holds the root is a planted one.
    pub(super) fn is_in_planted_folder(&self) -> io::Result<bool> {
        let trusted = [0, self.user.uid, self.wanted().owner_of(0).uid.unwrap_or(0)];
        Ok(self.location.is_in_planted
            && !trusted.contains(&Stat::of(self.location.root_entry.folder.file())?.uid))
    }

    /// Whether a file has only zeros wherever the source has holes.
    pub(super) fn has_holes_of(&self, id: EntryId, file: &File) -> bool {
        let extents = self.manifest().extents(id).unwrap_or_default();
        let size = self.manifest().size(id);
        let starts = [0].into_iter().chain(extents.iter().map(|extent| extent.end));
        let holes = starts.zip(extents.iter().map(|extent| extent.start).chain([size]));
        let mut bytes = vec![0; 64 * BLOCK_BYTES];
        holes.flat_map(|(start, end)| os::data_in(file, start..end)).all(|data| {
            data.clone().step_by(bytes.len()).all(|at| {
                let bytes = &mut bytes[..(data.end - at).min(64 * BLOCK_BYTES as u64) as usize];
                os::read_quietly(file, bytes, at).is_ok() && is_zeros(bytes)
            })
        })
    }

    pub(super) fn display_path(&self, id: EntryId) -> String {
        display_path(&self.location.path, self.manifest(), id).display().to_string()
    }

    /// An entry's path in a notice: from the root, or else the root's own name.
    pub(super) fn notice_path(&self, id: EntryId) -> Vec<u8> {
        match self.location.path.file_name() {
            Some(name) if id == 0 => name.as_encoded_bytes().into(),
            _ => self.manifest().path(id),
        }
    }

    pub(super) fn change_path(&self, id: EntryId) -> String {
        match id {
            0 if !self.manifest().is_one_file() => ".".into(),
            _ => spell_path(&self.notice_path(id)),
        }
    }
}
