//! The scripts and inputs that hosts fetch. They are replicated, so that any master can serve them.

use std::ops::Range;

use covey_types::{JobId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::{Change, ReadTables, Store, StoreError, Table};

pub const FILES: Table<FileId, FileRecord> = Table::new(b'f');
/// Keyed by the file and the offset.
const CHUNKS: Table<(FileId, u64), Chunk> = Table::new(b'F');

/// A host of a large job asks for only a few KiB at a time, and each request reads a whole chunk.
const CHUNK_BYTES: usize = 32 << 10;

/// A script's BLAKE3 hash, or else the result of [`input_of`] or [`receipt_of`].
pub type FileId = blake3::Hash;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileRecord {
    pub id: ByteArray<32>,
    /// For an input, how much has been stored so far.
    pub size_bytes: u64,
    /// False while a script's upload is incomplete, and for an input that has been discarded.
    pub is_usable: bool,
    #[serde(rename = "used_ms")]
    pub last_used: Timestamp,
}

/// An offset, and the bytes there.
#[derive(Serialize, Deserialize)]
struct Chunk(u64, ByteBuf);

/// The file that holds a job's stdin.
pub fn input_of(job: JobId) -> FileId {
    blake3::derive_key("covey input of a job", &job.0.to_be_bytes()).into()
}

/// An empty file whose presence shows that this user has sent that script. A script's hash, which others
/// may see, gives no right to it.
pub fn receipt_of(script: FileId, user: u32) -> FileId {
    blake3::keyed_hash(script.as_bytes(), &user.to_be_bytes())
}

pub fn usable_file(store: &dyn Store, id: FileId) -> Result<Option<FileRecord>, StoreError> {
    Ok(store.get(FILES, id)?.filter(|file| file.is_usable))
}

/// Reads up to `length` bytes.
pub fn read_file(
    store: &dyn Store,
    id: FileId,
    offset: u64,
    length: usize,
) -> Result<Vec<u8>, StoreError> {
    let first = store.rows_down_of(CHUNKS, id, offset).take(1);
    let mut chunks = first.chain(store.rows_of(CHUNKS, id, offset + 1));
    let mut read = Vec::new();
    while read.len() < length
        && let Some(chunk) = chunks.next()
    {
        let Chunk(start, bytes) = chunk?;
        let skip = (offset + read.len() as u64).checked_sub(start);
        let rest = skip.and_then(|skip| bytes.get(skip as usize..));
        let rest = rest.ok_or_else(|| StoreError::Missing("a part of the file".into()))?;
        read.extend_from_slice(&rest[..rest.len().min(length - read.len())]);
    }
    Ok(read)
}

/// Returns the keys that `change` deletes, if it deletes a file's bytes.
pub fn cleared_chunks(change: &Change) -> Option<Range<Vec<u8>>> {
    match change {
        Change::Clear(from, until) if CHUNKS.has(change) => Some(from.to_vec()..until.to_vec()),
        _ => None,
    }
}

impl FileRecord {
    pub(crate) fn usable(id: FileId, size_bytes: u64, now: Timestamp) -> Self {
        Self { id: (*id.as_bytes()).into(), size_bytes, is_usable: true, last_used: now }
    }

    /// A record that has the file forgotten as soon as no job needs it.
    pub(crate) fn expired(id: FileId, size_bytes: u64) -> Self {
        Self { is_usable: false, ..Self::usable(id, size_bytes, Timestamp::default()) }
    }

    pub(crate) fn put(&self) -> Change {
        FILES.put((*self.id).into(), self)
    }

    pub(crate) fn delete(&self) -> impl Iterator<Item = Change> + use<> {
        let id = FileId::from(*self.id);
        let chunks = (self.size_bytes > 0).then(|| CHUNKS.clear((id, 0u64), (id, u64::MAX)));
        [FILES.delete(id)].into_iter().chain(chunks)
    }
}

pub(crate) fn write_file(id: FileId, offset: u64, bytes: &[u8]) -> impl Iterator<Item = Change> {
    let chunks = (offset..).step_by(CHUNK_BYTES).zip(bytes.chunks(CHUNK_BYTES));
    chunks.map(move |(start, bytes)| CHUNKS.put((id, start), &Chunk(start, bytes.to_vec().into())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::MemoryStore;

    #[test]
    fn a_read_crosses_chunks_and_stops_at_the_end() {
        let store = MemoryStore::default();
        let id = input_of(JobId(1));
        let bytes = Vec::from_iter((0..100_000u32).map(|at| (at % 251) as u8));
        store.apply(write_file(id, 0, &bytes[..40_000]));
        store.apply(write_file(id, 40_000, &bytes[40_000..]));
        assert_eq!(read_file(&store, id, 32_000, 9000).unwrap(), bytes[32_000..41_000]);
        assert_eq!(read_file(&store, id, 99_990, 500).unwrap(), bytes[99_990..]);
        store.apply(FileRecord::expired(id, 100_000).delete());
        assert_eq!(read_file(&store, id, 0, 500).unwrap(), b"");
    }
}
