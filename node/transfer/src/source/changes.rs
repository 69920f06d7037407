//! Notices a source that changes while it is sent.

use std::fs::File;
use std::io;
use std::path::Path;

use covey_chunking::{EntryId, Kind, Meta, PieceIndex, Segment};
use covey_swarm::HashBook;

use super::walk::Walk;
use super::{Purpose, Root, Source};
use crate::cursor::{Cursor, RootEntry, display_path};
use crate::hash_index::Version;
use crate::os::{self, Stat};
use crate::stat_ahead::StatAhead;
use crate::trailer::{FileProblem, LiveChanges, Trailer};

/// What shows a change, besides the size and time that the manifest has.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) inode: u64,
    changed_ns: i64,
    /// The count of hard links. Only a difference matters, so the low bits are enough.
    links: u16,
    /// The mode on disk, which may have group bits that the manifest's mode lacks.
    mode: u16,
    /// In a pull, what [`edge_digest`] gave.
    pub(super) edge_digest: u32,
    pub(super) version: Version,
}

impl From<Stat> for Stamp {
    fn from(stat: Stat) -> Self {
        let inode = stat.id.1;
        let links = stat.links as u16;
        let mode = stat.meta.mode;
        Self {
            inode,
            changed_ns: stat.changed_ns,
            links,
            mode,
            edge_digest: 0,
            version: Version::of(&stat),
        }
    }
}

#[derive(PartialEq, Eq)]
pub(super) enum Change {
    None,
    Grew,
    Other,
}

impl Source {
    /// Looks at every entry again, once all have been read.
    pub(crate) fn check_unchanged(&self, book: &HashBook) -> anyhow::Result<Trailer> {
        let mut ahead = match &self.root {
            Root::File(_) => None,
            Root::Folder(root_entry) => Some(StatAhead::new(root_entry, self.manifest())),
        };
        let mut grew = false;
        let mut live = LiveChanges::default();
        for id in self.manifest().ids() {
            let watched = match self.manifest().entry(id).kind {
                Kind::File { .. } => true,
                Kind::Folder { .. } if id == 0 && self.manifest().has_several_sources() => false,
                // A folder's time also moves with the files that a filter leaves out.
                Kind::Folder { .. } => self.purpose == Purpose::Push && self.filter.is_empty(),
                Kind::Symlink { .. } | Kind::HardLink { .. } | Kind::Special(_) => {
                    self.purpose == Purpose::Push
                }
                Kind::Skipped(_) => false,
            };
            let stat = match (&self.root, &mut ahead) {
                _ if !watched => continue,
                (Root::File(file), _) => Stat::of(file).ok(),
                (_, ahead) => ahead.as_mut().and_then(|ahead| ahead.stat(id).ok()?),
            };
            match (stat.map_or(Change::Other, |stat| self.change(id, stat)), self.purpose) {
                (Change::None, _) => {}
                (_, Purpose::Push) => return Err(self.changed(id)),
                (_, Purpose::LivePush) => self.note_live_change(id, &mut live),
                (Change::Grew, _) if self.prefix_holds(id, book) => grew = true,
                (_, Purpose::Pull | Purpose::PullToStdout) => {
                    self.mark_bad(id, FileProblem::Changed)
                }
            }
        }
        if self.purpose == Purpose::LivePush {
            self.check_root_remains()?;
            live.vanished = self.vanished_runs()?;
            return Ok(Trailer { live: Some(live), ..Trailer::default() });
        }
        if self.purpose == Purpose::Push && !self.filter.is_empty() {
            self.check_nothing_is_new()?;
        }
        let mut bad_files =
            Vec::from_iter(self.bad_files.lock().expect("no holder panics").clone());
        let unnamed = bad_files.len().saturating_sub(Trailer::MAX_BAD_FILES) as u32;
        bad_files.truncate(Trailer::MAX_BAD_FILES);
        Ok(Trailer { blake3: None, grew, bad_files, unnamed, live: None })
    }

    fn check_nothing_is_new(&self) -> anyhow::Result<()> {
        let Root::Folder(RootEntry { folder, members, .. }) = &self.root else { return Ok(()) };
        let then = self.manifest();
        let walk = Walk::new(&self.path, &self.filter, Default::default(), self.purpose);
        let stat = Stat::of(folder.file())?;
        let (now, _) = match members {
            Some(members) => walk.several(members, stat)?,
            None => walk.folder(then.name(0), folder, stat)?,
        };
        let is_new = |id: &EntryId| !then.ids().contains(id) || then.name(*id) != now.name(*id);
        now.ids()
            .find(is_new)
            .map_or(Ok(()), |id| Err(changed(&display_path(&self.path, &now, id))))
    }

    /// Reads a segment, and checks its file for changes. The flag is true if the bytes came from
    /// the disk and not from the page cache.
    pub(super) fn read_segment(
        &self,
        cursor: &mut Option<Cursor>,
        segment: Segment,
        bytes: &mut [u8],
        before_read: &dyn Fn(EntryId, &File),
    ) -> io::Result<(Change, bool)> {
        let opened = match cursor.as_mut().map(|cursor| cursor.read(segment.entry)).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok((Change::Other, false));
            }
            opened => opened?,
        };
        let file = match (&opened, &self.root) {
            (Some(file), _) | (None, Root::File(file)) => file,
            (None, Root::Folder(_)) => unreachable!("a folder has a cursor"),
        };
        before_read(segment.entry, file);
        let read = crate::read_segment(&self.payload, file, segment, bytes);
        let size_bytes = self.manifest().size(segment.entry);
        // Check for a change before the read's error, since a file that has shrunk also fails the
        // read.
        match self.change(segment.entry, Stat::of(file)?) {
            Change::Other => Ok((Change::Other, false)),
            Change::Grew
                if edge_digest(file, size_bytes)
                    != self.stamps[segment.entry as usize].edge_digest =>
            {
                Ok((Change::Other, false))
            }
            change => Ok((change, read?)),
        }
    }

    fn change(&self, id: EntryId, now: Stat) -> Change {
        let entry = self.manifest().entry(id);
        let then = self.stamps[id as usize];
        let size =
            if let Kind::File { size_bytes } = entry.kind { size_bytes } else { now.size_bytes };
        // Gaining or losing a name is no change to the bytes.
        let untouched = now.changed_ns == then.changed_ns || now.links as u16 != then.links;
        let same_meta = now.meta == Meta { mode: then.mode, ..entry.meta };
        match now.size_bytes.cmp(&size) {
            _ if now.id.1 != then.inode => Change::Other,
            std::cmp::Ordering::Equal if same_meta && untouched => Change::None,
            std::cmp::Ordering::Greater => Change::Grew,
            _ => Change::Other,
        }
    }

    /// Whether a file that has grown still begins with what was hashed. A small one was read at once.
    fn prefix_holds(&self, id: EntryId, book: &HashBook) -> bool {
        let own =
            |&piece: &PieceIndex| self.payload.range(piece).is_some_and(|range| range.entry == id);
        let mut bytes = Vec::new();
        !self.payload.is_large(id)
            || self.payload.data_pieces().filter(own).all(|piece| {
                bytes.resize(self.payload.length(piece), 0);
                self.read(piece, &mut bytes, &|_, _| ()).is_ok()
                    && book.hash(piece) == Some(self.payload.hash(piece, &bytes))
            })
    }

    pub(super) fn mark_bad(&self, id: EntryId, why: FileProblem) {
        self.bad_files.lock().expect("no holder panics").entry(id).or_insert(why);
    }

    pub(super) fn changed(&self, id: EntryId) -> anyhow::Error {
        changed(&self.display_path(id))
    }
}

fn changed(path: &Path) -> anyhow::Error {
    anyhow::anyhow!("the source {} changed during the push", path.display())
}

/// A digest of the first and last bytes of a file's first `size_bytes`. It tells a file that was added
/// to from one that was written anew, and longer, before any of it had been hashed.
pub(super) fn edge_digest(file: &File, size_bytes: u64) -> u32 {
    const END_BYTES: u64 = 512;
    let mut bytes = [[0; END_BYTES as usize]; 2];
    let length = size_bytes.min(END_BYTES);
    for (bytes, at) in bytes.iter_mut().zip([0, size_bytes - length]) {
        _ = os::read_at(file, &mut bytes[..length as usize], at);
    }
    let [a, b, c, d, ..] = *blake3::hash(bytes.as_flattened()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}
