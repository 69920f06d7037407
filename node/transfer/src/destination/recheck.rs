//! Makes sure that what is committed is what was verified: the files that stay as they are, and those
//! in staging. A file that was touched is read again, since another push of the same bytes is no fault.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail, ensure};
use covey_chunking::{EntryId, Kind};
use covey_swarm::HashBook;

use super::{
    BLOCKED, COMPARED, DIFFERS, Destination, EXISTS, KEEPABLE, LEFT_OUT, LINKS, STAGED,
    STAGED_TOUCHED,
};
use crate::os::{Stat, Type};
use crate::stat_ahead::StatAhead;

impl Destination {
    /// Notes how the destination's file stood before its bytes were looked at.
    pub(super) fn mark_old(&self, id: EntryId, stat: Stat) {
        self.marks[id as usize].old.store(old_digest(stat), Relaxed);
    }

    /// Notes how a staged file stands once it is finished.
    pub(super) fn mark_finished(&self, id: EntryId, stat: Stat) {
        self.marks[id as usize].staged.store(finished_digest(stat), Relaxed);
    }

    /// Notes which file a large one is staged in.
    pub(super) fn mark_unfinished(&self, id: EntryId, file: &File) -> io::Result<()> {
        self.marks[id as usize].staged.store(unfinished_digest(file)?, Relaxed);
        Ok(())
    }

    /// Notes if a large staged file has been replaced or resized. Call this each time the file is
    /// opened, since a later write could hide that it was cut short.
    pub(super) fn check_unfinished(&self, id: EntryId, file: &File) -> io::Result<()> {
        if unfinished_digest(file)? != self.marks[id as usize].staged.load(Relaxed) {
            self.set(id, STAGED_TOUCHED);
        }
        Ok(())
    }

    /// Compares every entry with the destination again, since much may have happened there meanwhile.
    pub(super) fn recheck_destination(&self, book: &HashBook) -> anyhow::Result<()> {
        self.location.check_unmoved()?;
        let manifest = self.manifest();
        let (mut dest, mut snapshot) = self.old_versions();
        let mut ahead = StatAhead::new(&self.location.root_entry, manifest);
        let mut touched = BTreeSet::new();
        let changed =
            |id| format!("{} was changed on the host during the transfer", self.display_path(id));
        for id in manifest.ids().filter(|&id| !self.is(id, LEFT_OUT)) {
            let failed = |error| self.cannot_write(id, error);
            let may_exist = id == 0 || self.is(manifest.entry(id).parent, EXISTS);
            let old = if may_exist { ahead.stat(id).map_err(failed)? } else { None };
            let is_file = matches!(manifest.entry(id).kind, Kind::File { .. });
            let mark = self.marks[id as usize].old.load(Relaxed);
            if let Some(snapshot) =
                snapshot.as_mut().filter(|_| self.is(id, LINKS) && !self.is(id, STAGED))
            {
                self.set(id, self.compare(id, old, &mut dest).map_err(failed)? & BLOCKED);
                let now =
                    snapshot.stat(id).ok().flatten().filter(|now| self.can_link(id, now, snapshot));
                let now = now.with_context(|| {
                    format!("the file that {} was to be linked to was changed or removed during the transfer", self.display_path(id))
                })?;
                if old_digest(now) != mark && manifest.size(id) > 0 {
                    touched.insert(id);
                }
                self.mark_finished(id, now);
                continue;
            }
            if !is_file || !self.is(id, EXISTS) || old.map(old_digest) != Some(mark) {
                let was_kept = self.is(id, KEEPABLE) && !self.is(id, STAGED);
                let state = self.compare(id, old, &mut dest).map_err(failed)?;
                self.clear(id, COMPARED);
                self.set(id, state);
                if was_kept && manifest.size(id) > 0 {
                    ensure!(state & KEEPABLE != 0, changed(id));
                    touched.insert(id);
                } else if manifest.size(id) > 0 {
                    self.set(id, DIFFERS);
                }
            }
            // An atomic switch stages the very file that stays.
            if let Some(old) = old.filter(|_| self.is(id, KEEPABLE) && !self.is(id, STAGED)) {
                self.mark_finished(id, old);
            }
        }
        match self.find_wrong(&touched, book) {
            Some(id) => bail!(changed(id)),
            None => Ok(()),
        }
    }

    /// Checks the staging for the last time before it is renamed into place.
    pub(super) fn recheck_staging(&self, book: &HashBook) -> anyhow::Result<()> {
        let Some(root_entry) = self.staging.made() else { return Ok(()) };
        let manifest = self.manifest();
        let mut staged = StatAhead::new(root_entry, manifest);
        let mut touched = BTreeSet::new();
        ensure!(self.staging.is_in_place(), self.lost_from_staging(0));
        for id in manifest.ids().filter(|&id| self.is(id, STAGED) && !self.is(id, LEFT_OUT)) {
            let stat = match staged.stat(id) {
                // A finished folder may shut its own owner out, and then also that user's cleaners.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => continue,
                stat => stat.map_err(|error| self.cannot_stage(id, error))?,
            };
            let Some(stat) = stat else { return Err(self.lost_from_staging(id)) };
            if let Kind::File { size_bytes } = manifest.entry(id).kind {
                let fits = stat.kind == Type::File && stat.size_bytes == size_bytes;
                ensure!(fits, self.lost_from_staging(id));
                let mark = self.marks[id as usize].staged.load(Relaxed);
                if finished_digest(stat) != mark || self.is(id, STAGED_TOUCHED) {
                    touched.insert(id);
                } else if stat.links == 1 {
                    // A file with another name may be one of the destination's own, which others can write.
                    self.hash_index.trust_written(id, &stat);
                }
            }
        }
        match self.find_wrong(&touched, book) {
            Some(id) => Err(self.lost_from_staging(id)),
            None => Ok(()),
        }
    }

    /// Reads these files again, and gives one whose bytes are not the source's.
    fn find_wrong(&self, files: &BTreeSet<EntryId>, book: &HashBook) -> Option<EntryId> {
        // A stream's hashes have been forgotten, so nothing could show that its file is still right.
        if files.is_empty() || self.payload.descriptor().is_stream {
            return files.first().copied();
        }
        let mut bytes = Vec::new();
        self.payload.data_pieces().find_map(|piece| {
            let mut entries = self.payload.segments(piece).into_iter().map(|it| it.entry);
            let id = entries.find(|id| files.contains(id))?;
            bytes.resize(self.payload.length(piece), 0);
            let read = self.read(piece, &mut bytes).ok();
            (read.map(|()| self.payload.hash(piece, &bytes)) != book.hash(piece)).then_some(id)
        })
    }
}

fn old_digest(stat: Stat) -> u64 {
    digest((stat.id, stat.size_bytes, stat.changed_ns))
}

/// This digest has no time of last change, since the commit itself links files and gives them their owners.
fn finished_digest(stat: Stat) -> u64 {
    digest((stat.id, stat.size_bytes, stat.meta.modified_seconds, stat.meta.modified_nanos))
}

/// The time of birth tells a file from a later one that has been given its inode's number.
fn unfinished_digest(file: &File) -> io::Result<u64> {
    let stat = Stat::of(file)?;
    Ok(digest((stat.id, stat.size_bytes, file.metadata()?.created().ok())))
}

fn digest(seen: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(seen)
}
