//! Compares the manifest with the destination before any piece is requested, and prepares the
//! staging.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use covey_chunking::{EntryId, Filter, FilterRules, Kind, Meta};

use super::errors::{MOUNTED_FILE, decimal_size};
use super::finish::{SET_ID_BITS, same_time};
use super::inherit::Inheritance;
use super::permissions::{is_planted, is_shared};
use super::remove::{pair_up, remove_all};
use super::{
    BASIS, BLOCK_BYTES, BLOCKED, DIFFERS, Destination, EXISTS, IN_PLANTED, KEEPABLE, KEEPS_MASK,
    MADE, OTHER_DEVICE, OTHER_OWNER, PLANTED, PREFILLED, SAME_SIZE, SHARED, SHARES_INODE, STAGED,
    State, WRONG_METADATA, WRONG_RIGHTS, is_zeros,
};
use crate::cursor::Cursor;
use crate::error::TransferError;
use crate::hash_index::Version;
use crate::os::{self, Folder, Stat, Type, acl};
use crate::stat_ahead::StatAhead;

impl Destination {
    pub(super) fn prepare(&self) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let mut dest = self.at_dest();
        let mut ahead = StatAhead::new(&self.location.root_entry, manifest);
        let mut file_by_inode = HashMap::new();
        let mut id = if self.location.is_missing { manifest.ids().end } else { 0 };
        while manifest.ids().contains(&id) {
            let failed = |error| self.cannot_write(id, error);
            let old = ahead.stat(id).map_err(failed)?;
            let state = self.compare(id, old, &mut dest).map_err(failed)?;
            self.set(id, state);
            if let Some(old) = old.filter(|_| state & SAME_SIZE != 0) {
                self.hash_index.list(id, Version::of(&old));
            }
            if let Some(old) = old.filter(|old| self.write_options.in_place && old.links > 1)
                && matches!(manifest.entry(id).kind, Kind::File { .. })
                && let Some(other) = file_by_inode.insert(old.id, id)
            {
                self.set(id, SHARES_INODE);
                self.set(other, SHARES_INODE);
            }
            id = if state & EXISTS == 0 { manifest.after(id) } else { id + 1 };
        }
        self.hash_index.load(&self.payload);
        self.find_linkable()?;
        let files = || manifest.ids().filter(|&id| manifest.size(id) > 0);
        if let Some(mut basis) =
            self.location.basis.as_ref().map(|root_entry| Cursor::new(root_entry, manifest))
        {
            let has = |stat: Option<Stat>| stat.is_some_and(|stat| stat.kind == Type::File);
            for id in files().filter(|&id| !self.is(id, SAME_SIZE)) {
                if basis.stat(id).is_ok_and(has) {
                    self.set(id, BASIS);
                }
            }
        }
        if !self.write_options.dry_run
            && self.staging.adopt()
            && let Some(root_entry) = self.staging.made()
        {
            self.resume(0, &root_entry.folder, &root_entry.name)
                .map_err(|error| self.cannot_write(0, error))?;
        }
        // A large file with an older version may be cloned. Its space is checked later, only if the
        // clone fails.
        let may_share = |id| self.payload.is_large(id) && self.is(id, EXISTS | BASIS);
        let new = files().filter(|&id| !self.is(id, KEEPABLE | PREFILLED) && !may_share(id));
        if !self.write_options.verify {
            self.check_space(0, new.map(|id| self.needed_bytes(id)).fold(0, u64::saturating_add))?;
        }
        if self.write_options.dry_run {
            return Ok(());
        }
        for id in files().filter(|&id| self.payload.is_large(id) && !self.is(id, KEEPABLE | STAGED))
        {
            self.stage_large(id)?;
            self.set(id, STAGED);
        }
        Ok(())
    }

    /// For `--atomic`, a filter that takes everything, since the switch spares no old file.
    pub(super) fn removal_filter(&self) -> Option<Filter> {
        Filter::new(&FilterRules::default()).ok().filter(|_| self.write_options.atomic)
    }

    /// Makes a large file in staging, as a clone of its older version if the file system can.
    pub(super) fn stage_large(&self, id: EntryId) -> anyhow::Result<()> {
        let size = self.manifest().size(id);
        let is_dense = self.manifest().extents(id).is_none();
        let failed = |error| self.cannot_stage(id, error);
        let mut staged = self.ensure_staging().map_err(failed)?;
        let file = self.create_staged(id, &mut staged).map_err(failed)?;
        if is_dense
            && self
                .old_version(id, &mut self.old_versions())
                .is_some_and(|old| os::clone(&old, &file))
        {
            self.set(id, PREFILLED);
        } else {
            self.check_space(id, self.needed_bytes(id))?;
            if is_dense {
                os::reserve(&file, size).map_err(failed)?;
            } else {
                os::allow_holes(&file);
            }
        }
        file.set_len(size).map_err(failed)?;
        self.mark_unfinished(id, &file).and_then(|()| os::close(file)).map_err(failed)
    }

    /// Gives an entry's empty file. For the root, that is the staging itself.
    pub(super) fn create_staged(&self, id: EntryId, staged: &mut Cursor) -> io::Result<File> {
        if id == 0 {
            return staged.open_file(0, Folder::write);
        }
        let (folder, name) = self.ensure_parent(id, staged)?;
        folder.create(name)
    }

    /// Compares the destination's entry `old` with the manifest's entry `id`, whose folder must
    /// already have been compared.
    pub(super) fn compare(
        &self,
        id: EntryId,
        old: Option<Stat>,
        dest: &mut Cursor,
    ) -> io::Result<State> {
        let Some(old) = old else { return Ok(0) };
        let manifest = self.manifest();
        let write_options = &self.write_options;
        let owner = self.wanted().owner_of(id);
        let mut meta = self.wanted().meta(id);
        let kind = manifest.entry(id).kind;

        let is_cleared =
            id > 0 && self.wanted().is_sent(manifest.entry(id).parent) && self.removes_all_else();
        // What would be in a push's way is only one more difference to a `verify`.
        let clears = is_cleared || write_options.verify;
        let is_mount = |(folder, name): (&Folder, &[u8])| folder.is_mount(name);
        let mut ownership = self.compare_ownership(id, &old, dest)?;
        if ownership & PLANTED == 0 && self.keeps_mask(id, &old, dest)? {
            ownership |= KEEPS_MASK;
            meta.mode = acl::with_mask_of(meta.mode, old.meta.mode);
        }
        // A folder that is merged into is not replaced, so it stays whoever's it is.
        let is_merged = old.kind == Type::Folder && !write_options.atomic;
        let owned = owner.uid.is_none_or(|uid| uid == old.uid)
            && owner.gid.is_none_or(|gid| gid == old.gid)
            && (ownership & PLANTED == 0 || is_merged)
            && self.wanted().has_archived_attributes(id, dest);
        let keeps_mode = self.wanted().keeps_mode(id);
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
                let device = if old.id.0 == self.staging.device() { 0 } else { OTHER_DEVICE };
                EXISTS | shared | device
            }
            (_, Type::Folder) if !clears && !self.holds_only_stale(id, dest)? => {
                let advice = if id > 0 && (!write_options.delete || self.stale.is_some()) {
                    "; remove it, or give --delete"
                } else {
                    ""
                };
                return Err(io::Error::other(format!("a folder has that name{advice}")));
            }
            (Kind::Folder { .. }, _) | (_, Type::Folder) => return Ok(BLOCKED),
            (Kind::HardLink { to }, _) => {
                let is_linked =
                    self.is(to, EXISTS) && dest.stat(to)?.is_some_and(|it| it.id == old.id);
                return Ok(if is_linked { EXISTS } else { 0 });
            }
            (Kind::Symlink { .. }, Type::Symlink) => {
                let (folder, name) = dest.locate(id)?;
                let is_right =
                    owned && can_get_time && folder.read_link(name)? == manifest.target(id);
                return Ok(ownership | if is_right { EXISTS } else { 0 });
            }
            (Kind::File { size_bytes }, Type::File) => {
                let same_size = size_bytes == old.size_bytes
                    && (manifest.extents(id).is_none()
                        || dest.read(id).is_ok_and(|it| self.has_holes_of(id, &it)));
                self.mark_old(id, old);
                // Another name of the old file, or a reader of the old folder, must see no change.
                let may_own = [0, old.uid].contains(&self.user.uid);
                // Whoever has the old file open to write must not come to hold a set-id program, and an ACL and an
                // owner cannot be changed in one step.
                let grants_privileges = self.archive.is_some() || meta.mode & SET_ID_BITS != 0;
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
    fn keeps_mask(&self, id: EntryId, old: &Stat, dest: &mut Cursor) -> io::Result<bool> {
        let group_bits = |mode: u16| mode & 0o070;
        let pushed = group_bits(self.wanted().meta(id).mode);
        let is_same_kind = matches!(
            (self.manifest().entry(id).kind, old.kind),
            (Kind::File { .. }, Type::File) | (Kind::Folder { .. }, Type::Folder)
        );
        if !is_same_kind
            || self.archive.is_some()
            || self.write_options.mode.is_some()
            || group_bits(old.meta.mode) & !pushed == 0
        {
            return Ok(false);
        }
        let (folder, name) = dest.locate(id)?;
        let access = os::attribute(folder, name, acl::ACCESS).unwrap_or_default();
        Ok(access.is_some_and(|it| group_bits(acl::mode_without(&it, old.meta.mode)) == pushed))
    }

    fn compare_ownership(&self, id: EntryId, old: &Stat, dest: &mut Cursor) -> io::Result<State> {
        let parent = self.manifest().entry(id).parent;
        let is_in_planted = if id == 0 {
            self.location.is_in_planted
        } else if self.is(parent, IN_PLANTED) {
            true
        } else {
            self.is(parent, SHARED)
                && is_planted(old, &Stat::of(dest.enter(parent)?.file())?, self.user.uid)
        };
        let uid = self.wanted().owner_of(id).uid.unwrap_or(self.user.uid);
        let gid = self.wanted().owner_of(id).gid.unwrap_or(self.user.gid);
        let mut state = if (old.uid, old.gid) == (uid, gid) { 0 } else { OTHER_OWNER };
        if is_in_planted {
            state |= IN_PLANTED;
            if ![0, uid, self.user.uid].contains(&old.uid) {
                state |= PLANTED;
            }
        }
        Ok(state)
    }

    /// Fails if a file that is to be replaced is a mount point. It asks the kernel only where a rename
    /// would not say so before harm is done.
    pub(super) fn check_not_mounted(&self, id: EntryId, dest: &mut Cursor) -> io::Result<()> {
        if self.write_options.atomic && self.is(id, EXISTS) {
            let (folder, name) = dest.locate(id)?;
            if folder.is_mounted_file(name) {
                return Err(io::Error::other(MOUNTED_FILE));
            }
        }
        Ok(())
    }

    /// Keeps of an earlier transfer's staging only what this one could have made.
    fn resume(&self, id: EntryId, folder: &Folder, name: &[u8]) -> io::Result<()> {
        let Some(stat) = folder.stat(name)? else { return Ok(()) };
        let manifest = self.manifest();
        match (manifest.entry(id).kind, stat.kind) {
            (Kind::Folder { .. }, Type::Folder) if stat.uid == self.user.uid => {
                let inner = folder.enter(name)?;
                inner.unlock();
                // The folder's contents have inherited from it, so they can be kept only if it
                // still passes on the same rights.
                let before = Inheritance::of(&inner)?;
                self.prepare_folder(id, &inner)?;
                let is_current = before == Inheritance::of(&inner)?
                    && (self.is(id, EXISTS)
                        || before.default_acl == Inheritance::of(folder)?.default_acl);
                if !is_current && id > 0 {
                    drop(inner);
                    return remove_all(folder, name);
                }
                self.set(id, MADE);
                pair_up(manifest, id, inner.names()?).try_for_each(|(name, entry)| match entry {
                    Some(id) if is_current => self.resume(id, &inner, &name),
                    _ => remove_all(&inner, &name),
                })
            }
            // A file with another name may be one of the destination's own.
            (Kind::File { size_bytes: size @ 1.. }, Type::File)
                if stat.links == 1
                    && size == stat.size_bytes
                    && (!self.payload.is_large(id)
                        || !os::HAS_MODES
                        || (stat.meta.mode == 0o600 && stat.uid == self.user.uid))
                    && (manifest.extents(id).is_none()
                        || self.has_holes_of(id, &folder.read(name)?)) =>
            {
                if self.payload.is_large(id) {
                    self.mark_unfinished(id, &folder.read(name)?)?;
                    self.set(id, STAGED);
                }
                self.set(id, PREFILLED);
                Ok(())
            }
            _ if id == 0 => folder.write(name)?.set_len(0),
            _ => remove_all(folder, name),
        }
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

    fn needed_bytes(&self, id: EntryId) -> u64 {
        self.manifest().data_bytes(id).next_multiple_of(BLOCK_BYTES as u64)
    }

    fn check_space(&self, id: EntryId, needed_bytes: u64) -> anyhow::Result<()> {
        match self.staging.home().free_bytes() {
            Some(free) if free < needed_bytes => {
                let [needed, free] = [needed_bytes, free].map(decimal_size);
                let message = format!(
                    "cannot write {}: not enough space: needs {needed}, {free} free",
                    self.display_path(id)
                );
                Err(TransferError::NoSpace(message).into())
            }
            _ => Ok(()),
        }
    }
}
