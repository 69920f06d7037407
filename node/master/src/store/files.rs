//! The scripts and inputs that hosts fetch. They are in the state, so that any master can serve them.

use anyhow::Context;
use covey_types::{JobId, UnixMs};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::{Change, KeyRange, State, Table};

pub(crate) const FILES: Table<FileId, FileRecord> = Table::new(b'f');
/// By their offsets.
const CHUNKS: Table<(FileId, u64), Chunk> = Table::new(b'F');
/// A host of a large job asks for only a few KiB at a time, and each ask reads a whole chunk.
const CHUNK_BYTES: usize = 32 << 10;

/// A script's BLAKE3, or else [`input_of`] a job.
pub(crate) type FileId = blake3::Hash;

#[derive(Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) id: ByteArray<32>,
    /// Of an input, what has been stored so far.
    pub(crate) size_bytes: u64,
    /// A script is not, until all of it has been stored.
    pub(crate) is_usable: bool,
    pub(crate) used_ms: UnixMs,
}

#[derive(Serialize, Deserialize)]
struct Chunk(u64, ByteBuf);

pub(crate) fn input_of(job: JobId) -> FileId {
    blake3::derive_key("covey input of a job", &job.0.to_be_bytes()).into()
}

/// An empty file, which shows that this user has sent that script. Its hash alone, which others may see,
/// gives no right to it.
pub(crate) fn receipt_of(script: FileId, user: u32) -> FileId {
    blake3::keyed_hash(script.as_bytes(), &user.to_be_bytes())
}

pub(crate) fn note_file(id: FileId, size_bytes: u64, is_usable: bool) -> Change {
    FILES.put(
        id,
        &FileRecord {
            id: (*id.as_bytes()).into(),
            size_bytes,
            is_usable,
            used_ms: covey_base::unix_ms(),
        },
    )
}

pub(crate) fn write_file(id: FileId, offset: u64, bytes: &[u8]) -> impl Iterator<Item = Change> {
    let chunks = (offset..).step_by(CHUNK_BYTES).zip(bytes.chunks(CHUNK_BYTES));
    chunks.map(move |(at, bytes)| CHUNKS.put((id, at), &Chunk(at, bytes.to_vec().into())))
}

/// `size_bytes` is its record's.
pub(crate) fn remove_file(id: FileId, size_bytes: u64) -> impl Iterator<Item = Change> {
    [FILES.delete(id)]
        .into_iter()
        .chain((size_bytes > 0).then(|| CHUNKS.clear((id, 0u64), (id, u64::MAX))))
}

/// The keys of the bytes that this change removes, if it is one that removes a file's.
pub(crate) fn cleared_file(change: &Change) -> Option<KeyRange> {
    match change {
        Change::Clear(from, until) if CHUNKS.has(change) => Some(from.to_vec()..until.to_vec()),
        _ => None,
    }
}

/// Has a file forgotten as soon as no job needs it.
pub(crate) fn expire_file(id: FileId, size_bytes: u64) -> Change {
    let record =
        FileRecord { id: (*id.as_bytes()).into(), size_bytes, is_usable: false, used_ms: 0 };
    FILES.put(id, &record)
}

impl State {
    pub(crate) fn usable_file(&self, id: FileId) -> anyhow::Result<Option<FileRecord>> {
        Ok(self.get(FILES, id)?.filter(|file| file.is_usable))
    }

    /// Up to `length` bytes.
    pub(crate) fn read_file(
        &self,
        id: FileId,
        offset: u64,
        length: usize,
    ) -> anyhow::Result<Vec<u8>> {
        let mut chunks = self.rows_down_of(CHUNKS, id, offset).take(1).chain(self.rows_of(
            CHUNKS,
            id,
            offset + 1,
        ));
        let mut read = Vec::new();
        while read.len() < length
            && let Some(chunk) = chunks.next()
        {
            let Chunk(at, bytes) = chunk?;
            let rest = (offset + read.len() as u64)
                .checked_sub(at)
                .and_then(|skip| bytes.get(skip as usize..));
            let rest = rest.context("it has a gap")?;
            read.extend_from_slice(&rest[..rest.len().min(length - read.len())]);
        }
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_and_a_neighbour_never_does() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::open(folder.path(), true).unwrap();
        let (bytes, [one, other]) = (
            Vec::from_iter((0..100_000u32).map(|it| (it % 251) as u8)),
            [1, 2].map(|it| [it; 32].into()),
        );
        state
            .write(crate::store::batch(write_file(one, 0, &bytes[..7]).chain(write_file(
                one,
                7,
                &bytes[7..],
            ))))
            .unwrap();
        for (offset, length) in [(0, 1), (3, 70_000), (7, 9), (32_774, 2), (99_990, 50)] {
            let end = bytes.len().min(offset + length);
            assert_eq!(state.read_file(one, offset as u64, length).unwrap(), bytes[offset..end]);
        }
        assert!(state.read_file(other, 0, 1).unwrap().is_empty());
        state.write(crate::store::batch(remove_file(one, 100_000))).unwrap();
        assert!(state.read_file(one, 40_000, 1).unwrap().is_empty());
    }
}
