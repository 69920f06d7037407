//! Reads a source whose files are in use, as a database's are during a base backup.
//!
//! Each file is sent at the size that was listed: what it has gained since is left off, and what it has lost is sent as
//! zeros. PostgreSQL's own `pg_basebackup` does the same, and the log that is replayed afterwards mends both.

use std::fs::File;
use std::io::{self, ErrorKind};

use anyhow::{Context, ensure};
use covey_chunking::{EntryId, Segment};

use super::{Root, Source};
use crate::cursor::Cursor;
use crate::os::{Stat, Type};
use crate::trailer::{FileProblem, LiveChanges};

/// How often a read may find its file shorter than it was a moment before.
const MAX_SHORT_READS: usize = 100;

impl Source {
    pub(super) fn read_live(
        &self,
        cursor: &mut Option<Cursor>,
        segment: Segment,
        bytes: &mut [u8],
    ) -> anyhow::Result<()> {
        let read = match (cursor, &self.root) {
            (Some(cursor), _) => self.reopen(cursor, segment.entry).and_then(|file| match file {
                Some(file) => self.read_padded(&file, segment, bytes),
                None => {
                    bytes.fill(0);
                    self.mark_bad(segment.entry, FileProblem::Changed);
                    Ok(())
                }
            }),
            (None, Root::File(file)) => self.read_padded(file, segment, bytes),
            (None, Root::Folder(_)) => unreachable!("a folder has a cursor"),
        };
        read.with_context(|| self.cannot_read(segment.entry))
    }

    /// `None` if the file that was listed has vanished. Another file under its name will do only if it has the same
    /// size, since one that was cut or padded would be neither the old nor the new.
    fn reopen(&self, cursor: &mut Cursor, id: EntryId) -> io::Result<Option<File>> {
        let file = match cursor.read(id) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            opened => opened?,
        };
        let now = Stat::of(&file)?;
        let fits = now.id.1 == self.stamps[id as usize].inode
            || now.size_bytes == self.manifest().size(id);
        Ok((now.kind == Type::File && fits).then_some(file))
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
