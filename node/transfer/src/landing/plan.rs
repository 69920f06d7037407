//! The first look at a destination, before any piece is asked for.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::bail;
use covey_chunking::{EntryId, Filter, FilterRules, Kind};
use covey_job::Outcome;
use indicatif::DecimalBytes;

use super::notices::Notices;
use super::remove::{pair_up, remove_all};
use super::{
    BASIS, BLOCK_BYTES, BLOCKED, EXISTS, KEEPABLE, Landing, PRIMED, RETOUCH, SAME_SIZE, STAGED,
    is_zeros,
};
use crate::os::{self, Folder, Stat, Type};
use crate::tree::Cursor;

impl Landing {
    pub(super) fn plan(&self) -> anyhow::Result<()> {
        let (manifest, mut dest) = (self.manifest(), self.at_dest());
        let mut id = if self.place.is_missing { manifest.ids().end } else { 0 };
        self.changed.store(self.place.is_missing, Relaxed);
        while manifest.ids().contains(&id) {
            let state =
                self.compare(id, &mut dest).map_err(|error| self.cannot_write(id, error))?;
            let skipped = matches!(manifest.entry(id).kind, Kind::Skipped(_));
            self.changed.fetch_or(state & EXISTS == 0 && !skipped, Relaxed);
            self.set(id, state);
            id = if state & EXISTS == 0 { manifest.after(id) } else { id + 1 };
        }
        if self.placing.rehearse {
            return Ok(());
        }
        let files = || manifest.ids().filter(|&id| manifest.size(id) > 0);
        if let Some(mut basis) = self.place.basis.as_ref().map(|site| Cursor::new(site, manifest)) {
            let has = |stat: Option<Stat>| stat.is_some_and(|stat| stat.kind == Type::File);
            for id in files().filter(|&id| !self.is(id, SAME_SIZE)) {
                self.set(id, if basis.stat(id).is_ok_and(has) { BASIS } else { 0 });
            }
        }
        if let Some(site) = self.staging.adopt().then(|| self.staging.made()).flatten() {
            self.changed.store(true, Relaxed);
            self.resume(0, &site.folder, &site.name)
                .map_err(|error| self.cannot_write(0, error))?;
        }
        // A large file with an older version may be cloned, and is checked when it is not.
        let may_share = |id| self.payload.is_large(id) && self.is(id, EXISTS | BASIS);
        let new = files().filter(|&id| !self.is(id, KEEPABLE | PRIMED) && !may_share(id));
        self.check_space(0, new.map(|id| self.needed_bytes(id)).fold(0, u64::saturating_add))?;
        files()
            .filter(|&id| self.payload.is_large(id) && !self.is(id, KEEPABLE | STAGED))
            .try_for_each(|id| self.stage_large(id).map(|()| self.set(id, STAGED)))
    }

    /// What a commit would do, judging files by their size and time.
    pub(crate) fn rehearse(&self) -> anyhow::Result<Outcome> {
        let (manifest, mut notices) = (self.manifest(), Notices::default());
        self.name_blockers(&mut notices)?;
        if self.placing.removes() {
            self.remove_extras(
                self.removal_filter().as_ref().unwrap_or(&self.filter),
                true,
                &mut notices,
            )?;
        }
        for id in manifest.ids().filter(|&id| !matches!(manifest.entry(id).kind, Kind::Skipped(_)))
        {
            let is_file = matches!(manifest.entry(id).kind, Kind::File { .. });
            if !self.is(id, EXISTS) {
                notices.add("would write", &manifest.path(id), "");
            } else if is_file && (!self.is(id, SAME_SIZE) || self.is(id, RETOUCH)) {
                notices.add("would update", &manifest.path(id), "");
            }
        }
        let changed = Some(notices.count() > 0);
        Ok(Outcome {
            changed,
            notices: notices.into_lines(),
            path: Some(self.shown(0)),
            ..Outcome::ok()
        })
    }

    /// An atomic switch spares nothing.
    pub(super) fn removal_filter(&self) -> Option<Filter> {
        Filter::new(&FilterRules::default()).ok().filter(|_| self.placing.atomic)
    }

    /// Makes a large file in staging, as a clone of its older version if the file system can.
    pub(super) fn stage_large(&self, id: EntryId) -> anyhow::Result<()> {
        let (size, is_dense) = (self.manifest().size(id), self.manifest().extents(id).is_none());
        let cannot = |error| self.cannot_write(id, error);
        let mut staged = self.making_staging().map_err(cannot)?;
        let file =
            staged.locate(id).and_then(|(folder, name)| folder.write(name)).map_err(cannot)?;
        if is_dense && self.older(id, &mut self.olders()).is_some_and(|old| os::clone(&old, &file))
        {
            self.set(id, PRIMED);
        } else {
            self.check_space(id, self.needed_bytes(id))?;
            match is_dense {
                true => os::reserve(&file, size).map_err(cannot)?,
                false => os::allow_holes(&file),
            }
        }
        file.set_len(size).map_err(cannot)
    }

    pub(super) fn compare(&self, id: EntryId, dest: &mut Cursor) -> io::Result<u16> {
        let (manifest, Some(old)) = (self.manifest(), dest.stat(id)?) else { return Ok(0) };
        let Self { placing, owner, .. } = self;
        let (meta, kind) = (self.meta(id), manifest.entry(id).kind);
        let clears = id > 0 && (placing.atomic || (placing.delete && self.filter.is_empty()));
        let is_mount = |(folder, name): (&Folder, &[u8])| folder.is_mount(name);
        let owned = owner.uid.is_none_or(|uid| uid == old.uid)
            && owner.gid.is_none_or(|gid| gid == old.gid);
        let state = match (kind, old.kind) {
            (Kind::Skipped(_), _) => return Ok(0),
            (_, Type::Special) if !clears => {
                return Err(io::Error::other("it is a device, socket or FIFO"));
            }
            (Kind::Folder { .. }, Type::Folder) if id == 0 && self.place.is_given => {
                return Ok(EXISTS);
            }
            (_, Type::Folder) if placing.atomic && dest.locate(id).and_then(is_mount)? => {
                return Err(io::Error::other("it is a mount point, so --atomic cannot replace it"));
            }
            (Kind::Folder { .. }, Type::Folder) => EXISTS,
            (_, Type::Folder) if !clears => return Err(io::Error::other("a folder has that name")),
            (Kind::Folder { .. }, _) | (_, Type::Folder) => return Ok(BLOCKED),
            (Kind::HardLink { to }, _) => {
                return Ok(
                    if self.is(to, EXISTS) && dest.stat(to)?.is_some_and(|it| it.id == old.id) {
                        EXISTS
                    } else {
                        0
                    },
                );
            }
            (Kind::Symlink { .. }, Type::Symlink) => {
                let (folder, name) = dest.locate(id)?;
                return Ok(if owned && folder.read_link(name)? == manifest.target(id) {
                    EXISTS
                } else {
                    0
                });
            }
            (Kind::File { size_bytes }, Type::File) => {
                let same_size = size_bytes == old.size_bytes
                    && (manifest.extents(id).is_none()
                        || dest.read(id).is_ok_and(|it| self.has_holes_of(id, &it)));
                self.changed.fetch_or(!same_size, Relaxed);
                self.mark(id, old);
                // Another name of the old file, or a reader of the old folder, must see no change.
                let may_own = [0, old.uid].contains(&os::own_uid());
                let stays = match owned && meta == old.meta {
                    true => may_own || !placing.atomic,
                    false => may_own && old.links == 1 && !placing.atomic,
                };
                EXISTS
                    | if !same_size {
                        0
                    } else if stays {
                        SAME_SIZE | KEEPABLE
                    } else {
                        SAME_SIZE
                    }
            }
            _ => return Ok(0),
        };
        self.changed.fetch_or(!owned || meta.mode != old.meta.mode, Relaxed);
        Ok(state | if owned && meta == old.meta { 0 } else { RETOUCH })
    }

    /// Keeps of an earlier transfer's staging only what this one could have made.
    fn resume(&self, id: EntryId, folder: &Folder, name: &[u8]) -> io::Result<()> {
        let (manifest, Some(stat)) = (self.manifest(), folder.stat(name)?) else { return Ok(()) };
        match (manifest.entry(id).kind, stat.kind) {
            (Kind::Folder { .. }, Type::Folder) => {
                let inner = folder.enter(name)?;
                inner.unlock();
                pair_up(manifest, id, inner.names()?).try_for_each(|(name, entry)| match entry {
                    Some(id) => self.resume(id, &inner, &name),
                    None => remove_all(&inner, &name),
                })
            }
            // A file with another name may be one of the destination's own.
            (Kind::File { size_bytes: size @ 1.. }, Type::File)
                if stat.links == 1
                    && size == stat.size_bytes
                    && (!self.payload.is_large(id)
                        || !os::HAS_MODES
                        || stat.meta.mode == 0o600)
                    && (manifest.extents(id).is_none()
                        || self.has_holes_of(id, &folder.read(name)?)) =>
            {
                self.set(id, if self.payload.is_large(id) { PRIMED | STAGED } else { PRIMED });
                Ok(())
            }
            _ if id == 0 => folder.write(name)?.set_len(0),
            _ => remove_all(folder, name),
        }
    }

    /// Whether a file has only zeros wherever the source has holes.
    fn has_holes_of(&self, id: EntryId, file: &File) -> bool {
        let (extents, size) =
            (self.manifest().extents(id).unwrap_or_default(), self.manifest().size(id));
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
        match self.staging.free_bytes() {
            Some(free) if free < needed_bytes => {
                let (needed, free) = (DecimalBytes(needed_bytes), DecimalBytes(free));
                bail!(
                    "cannot write {}: not enough space: needs {needed}, {free} free",
                    self.shown(id)
                )
            }
            _ => Ok(()),
        }
    }
}
