//! Reads a source whose files are in use, as a database's are during a base backup.
//!
//! Each file is sent at the size that was listed: what it has gained since is left off, and what it has lost is sent as
//! zeros. PostgreSQL's own `pg_basebackup` does the same, and the log that is replayed afterwards mends both.
//! No log mends a small file that is replaced whole, as settings are, so those are also copied as soon as they are listed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};

use anyhow::{Context, ensure};
use covey_chunking::{EntryId, Kind, Segment};

use super::{Root, Source};
use crate::cursor::Cursor;
use crate::os::{self, Stat, Type};
use crate::trailer::{FileProblem, LiveChanges};

/// How often a read may find its file shorter than it was a moment before.
const MAX_SHORT_READS: usize = 100;

/// The largest file of which an early copy is kept, and the room for all of them.
const MAX_COPY_BYTES: u64 = 64 << 10;
const MAX_COPIES_BYTES: u64 = 16 << 20;

/// Small files as they were when they were listed.
pub(super) type EarlyCopies = BTreeMap<EntryId, Vec<u8>>;

impl Source {
    /// Those nearest the root come first, since that is where settings are.
    pub(super) fn copy_small_files(&self) -> EarlyCopies {
        let manifest = self.manifest();
        let Some(mut cursor) = self.cursor() else { return EarlyCopies::new() };
        let is_small = |&id: &EntryId| {
            matches!(manifest.entry(id).kind, Kind::File { size_bytes: 1..=MAX_COPY_BYTES })
        };
        let parent = |&id: &EntryId| (id > 0).then(|| manifest.entry(id).parent);
        let mut small = Vec::from_iter(manifest.ids().filter(is_small));
        small.sort_by_cached_key(|&id| std::iter::successors(Some(id), parent).count());
        let mut total_bytes = 0;
        let fitting = small.into_iter().take_while(|&id| {
            total_bytes += manifest.size(id);
            total_bytes <= MAX_COPIES_BYTES
        });
        let copy = |id| {
            let file = cursor.read(id).ok()?;
            let mut bytes = vec![0; manifest.size(id) as usize];
            os::read_at(&file, &mut bytes, 0).ok()?;
            (Stat::of(&file).ok()?.size_bytes == manifest.size(id)).then_some((id, bytes))
        };
        fitting.filter_map(copy).collect()
    }

    pub(super) fn read_live(
        &self,
        cursor: &mut Option<Cursor>,
        segment: Segment,
        bytes: &mut [u8],
    ) -> anyhow::Result<()> {
        let read = match (cursor, &self.root) {
            (Some(cursor), _) => self.read_by_name(cursor, segment, bytes),
            (None, Root::File(file)) => self.read_padded(file, segment, bytes),
            (None, Root::Folder(_)) => unreachable!("a folder has a cursor"),
        };
        read.with_context(|| self.cannot_read(segment.entry))
    }

    fn read_by_name(
        &self,
        cursor: &mut Cursor,
        segment: Segment,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let id = segment.entry;
        let Some((file, now)) = reopen(cursor, id)? else {
            bytes.fill(0);
            self.mark_bad(id, FileProblem::Changed);
            return Ok(());
        };
        match self.early_copies.get(&id) {
            Some(copy) if now.size_bytes != copy.len() as u64 => {
                bytes.copy_from_slice(&copy[segment.offset as usize..][..bytes.len()]);
                Ok(())
            }
            _ => self.read_padded(&file, segment, bytes),
        }
    }

    /// A source that has been removed whole would otherwise pass for one whose files have all vanished.
    pub(super) fn check_root_remains(&self) -> anyhow::Result<()> {
        let is_removed =
            matches!(self.root, Root::Folder(_)) && Stat::of(self.root.file())?.links == 0;
        ensure!(!is_removed, "{} was removed during the push", super::shown(&self.path));
        Ok(())
    }

    fn read_padded(&self, file: &File, segment: Segment, bytes: &mut [u8]) -> io::Result<()> {
        let mut length = bytes.len();
        for _ in 0..MAX_SHORT_READS {
            match crate::read_segment(&self.payload, file, segment, &mut bytes[..length]) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    let left = Stat::of(file)?.size_bytes.saturating_sub(segment.offset);
                    length = left.min(bytes.len() as u64) as usize;
                }
                read => return read.map(|_| bytes[length..].fill(0)),
            }
        }
        Err(ErrorKind::UnexpectedEof.into())
    }

    /// Notes a file that is no longer as it was listed, unless it has vanished, and so is named as that.
    pub(super) fn note_live_change(&self, id: EntryId, changes: &mut LiveChanges) {
        if self.bad_files.lock().expect("no holder panics").contains_key(&id) {
            return;
        }
        if changes.changed.len() < LiveChanges::MAX_CHANGED {
            changes.changed.push(id);
        } else {
            changes.more_changed += 1;
        }
    }

    pub(super) fn vanished_runs(&self) -> anyhow::Result<Vec<(EntryId, EntryId)>> {
        let vanished = self.bad_files();
        let runs = vanished.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1]));
        let runs = Vec::from_iter(runs);
        ensure!(
            runs.len() <= LiveChanges::MAX_VANISHED_RUNS,
            "{} files vanished during the push, too many to name; --exclude the folders of temporary files",
            vanished.len()
        );
        Ok(runs)
    }
}

/// The regular file that has an entry's name now, if any has.
fn reopen(cursor: &mut Cursor, id: EntryId) -> io::Result<Option<(File, Stat)>> {
    let is_gone =
        |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    match cursor.read(id) {
        Ok(file) => Stat::of(&file).map(|now| (now.kind == Type::File).then_some((file, now))),
        Err(error) if is_gone(&error) => Ok(None),
        // Opening a symlink or a socket fails with an error that has no kind of its own.
        Err(error) => match cursor.stat(id)? {
            Some(now) if now.kind == Type::File => Err(error),
            _ => Ok(None),
        },
    }
}
