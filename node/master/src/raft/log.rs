//! Raft's log and vote, in a RocksDB of their own whose every write is synced.

use std::fmt::Debug;
use std::mem::take;
use std::ops::{Bound, Range, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, StorageError, Vote};
use rocksdb::{WriteBatch, WriteOptions};

use super::{IfMissing, Types, blocking};
use crate::store::{self, Database, ReadTables, StoreError, Table};

/// Keyed by the index, under an empty first key, so that entries can be read from any index on.
const ENTRIES: Table<((), u64), Entry<Types>> = Table::new(b'e');
const VOTE: Table<(), Vote<u64>> = Table::new(b'v');
const PURGED: Table<(), LogId<u64>> = Table::new(b'p');

/// A request to another master ends with the entry that takes it past this size.
const MAX_SENT_BYTES: usize = 1 << 20;

type Stored<T> = Result<T, StorageError<u64>>;

#[derive(Clone)]
pub(super) struct Log {
    database: Database,
    /// The entries of the last append, until they are read. Raft reads each entry back to apply it.
    newest: Arc<Mutex<Vec<Entry<Types>>>>,
}

impl Log {
    pub(super) fn open(path: &Path, if_missing: IfMissing) -> anyhow::Result<Self> {
        if if_missing == IfMissing::Fail {
            // RocksDB would open without its write-ahead log, and the newest commits would be gone without a word.
            let is_wal =
                |file: std::fs::DirEntry| file.path().extension().is_some_and(|it| it == "log");
            let has_wal = path.read_dir().into_iter().flatten().flatten().any(is_wal);
            anyhow::ensure!(has_wal, "a .log file is missing from {}", path.display());
        }
        if_missing.open(path).map(|database| Self { database, newest: Arc::default() })
    }

    pub(super) fn purged(&self) -> Result<Option<LogId<u64>>, StoreError> {
        self.database.get(PURGED, ())
    }

    pub(super) fn entries_from(
        &self,
        index: u64,
    ) -> impl Iterator<Item = Result<Entry<Types>, StoreError>> {
        self.database.rows_of(ENTRIES, (), index)
    }

    /// Makes an empty log look as if it had been cut after `start`.
    pub(super) fn start_after(&self, start: LogId<u64>, vote: Vote<u64>) -> anyhow::Result<()> {
        self.database.write(store::batch([PURGED.put((), &start), VOTE.put((), &vote)]))?;
        self.database.flush()
    }

    fn newest(&self) -> MutexGuard<'_, Vec<Entry<Types>>> {
        self.newest.lock().expect("no holder panics")
    }

    /// Takes the entries of the last append, if they are exactly those with these indexes.
    fn take_newest(&self, indexes: Range<u64>) -> Option<Vec<Entry<Types>>> {
        let mut newest = self.newest();
        newest.iter().map(|entry| entry.log_id.index).eq(indexes).then(|| take(&mut *newest))
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Stored<T> {
        let state = self.database.clone();
        blocking(move || Ok(read(&state)?)).await
    }

    async fn write(&self, batch: WriteBatch) -> Stored<()> {
        let db = self.database.db.clone();
        blocking(move || {
            let mut options = WriteOptions::default();
            options.set_sync(true);
            Ok(db.write_opt(batch, &options)?)
        })
        .await
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let first = match range.0 {
            Bound::Included(first) => first,
            Bound::Excluded(before) => before + 1,
            Bound::Unbounded => 0,
        };
        if let Bound::Excluded(end) = range.1
            && let Some(entries) = self.take_newest(first..end)
        {
            return Ok(entries);
        }
        let past = move |entry: &Entry<Types>| !range.contains(&entry.log_id.index);
        self.read(move |state| {
            state
                .rows_of(ENTRIES, (), first)
                .take_while(|row| !row.as_ref().is_ok_and(past))
                .collect()
        })
        .await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> Stored<Vec<Entry<Types>>> {
        let log = self.clone();
        blocking(move || {
            let mut entries = Vec::new();
            let mut bytes = 0;
            for entry in log.entries_from(start).take((end - start) as usize) {
                let entry = entry?;
                bytes += super::size_of_entry(&entry);
                entries.push(entry);
                if bytes >= MAX_SENT_BYTES {
                    break;
                }
            }
            Ok(entries)
        })
        .await
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        self.read(|state| {
            let purged = state.get(PURGED, ())?;
            let last = state.down_from(ENTRIES, ((), u64::MAX)).next().transpose()?;
            Ok(LogState {
                last_purged_log_id: purged,
                last_log_id: last.map(|entry| entry.log_id).or(purged),
            })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<u64>) -> Stored<()> {
        self.write(store::batch([VOTE.put((), vote)])).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<u64>>> {
        self.read(|state| state.get(VOTE, ())).await
    }

    async fn append<I>(&mut self, entries: I, callback: LogFlushed<Types>) -> Stored<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let entries = Vec::from_iter(entries);
        let rows = entries.iter().map(|entry| ENTRIES.put(((), entry.log_id.index), entry));
        let batch = store::batch(rows);
        self.write(batch).await?;
        *self.newest() = entries;
        callback.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, since: LogId<u64>) -> Stored<()> {
        self.newest().clear();
        let mut batch = WriteBatch::default();
        batch.delete_range(ENTRIES.key(since.index), ENTRIES.key(u64::MAX));
        self.write(batch).await
    }

    async fn purge(&mut self, through: LogId<u64>) -> Stored<()> {
        let mut batch = store::batch([PURGED.put((), &through)]);
        let from = ENTRIES.key(0u64);
        let until = ENTRIES.key(through.index + 1);
        batch.delete_range(&from, &until);
        self.write(batch).await?;
        // Files that lie wholly in the range need not wait for a compaction.
        let db = self.database.db.clone();
        blocking(move || Ok(db.delete_file_in_range(from, ENTRIES.key(through.index))?)).await
    }
}
