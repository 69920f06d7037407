//! One RocksDB database, as a [`Store`].

use std::path::Path;
use std::sync::{Arc, OnceLock};

use covey_master_core::ApiError;
use covey_types::JobId;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    BlockBasedOptions, Cache, DB, DBCompressionType, DBRecoveryMode, IteratorMode, Options,
    PrefixRange, Range, ReadOptions, WriteBatch, WriteOptions,
};

use super::{
    CLUSTER_META, Change, ClusterMeta, Direction, HISTORY, History, JOBS, JobRecord, RawRows,
    ReadTables, Store, StoreError,
};

/// With two write buffers, each database stays under 64 MiB.
const WRITE_BUFFER_BYTES: usize = 16 << 20;
const CACHE_BYTES: usize = 32 << 20;
/// A smaller range is not worth a compaction of its own.
const LARGE_RANGE_BYTES: u64 = 4 << 20;

pub(crate) type KeyRange = std::ops::Range<Vec<u8>>;

pub(super) fn options() -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(CACHE_BYTES));
    table.set_cache_index_and_filter_blocks(true);
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(WRITE_BUFFER_BYTES);
    options.set_max_write_buffer_number(2);
    // Connections leave an eighth of the process's descriptors free, for the log and the state.
    options.set_max_open_files((covey_base::file_limit() / 32).clamp(20, 256) as i32);
    options.set_keep_log_file_num(3);
    // Builds of RocksDB differ in their compressors, and any must open what another wrote.
    options.set_compression_type(DBCompressionType::None);
    options
}

pub(crate) fn batch(changes: impl IntoIterator<Item = Change>) -> WriteBatch {
    let mut batch = WriteBatch::default();
    for change in changes {
        match change {
            Change::Put(key, value) => batch.put(key, value),
            Change::Delete(key) => batch.delete(key),
            Change::Clear(from, until) => batch.delete_range(from, until),
        }
    }
    batch
}

/// Any task may read a database. While a master runs, only Raft writes.
#[derive(Clone)]
pub(crate) struct Database {
    pub(crate) db: Arc<DB>,
    /// The first read that has failed. The master then stops, since it could give wrong answers.
    fault: Arc<OnceLock<String>>,
}

impl Database {
    /// Fails if there is no database at `path`.
    pub(crate) fn open(path: &Path) -> anyhow::Result<Self> {
        let mut options = options();
        options.create_if_missing(false);
        Self::open_with(options, path)
    }

    pub(crate) fn open_or_create(path: &Path) -> anyhow::Result<Self> {
        Self::open_with(options(), path)
    }

    fn open_with(mut options: Options, path: &Path) -> anyhow::Result<Self> {
        // The default would silently drop all that follows a damaged record, acknowledged or not.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        Ok(Self { db: DB::open(&options, path)?.into(), fault: Arc::default() })
    }

    /// The checkpoint holds all its files open, and so outlives their removal.
    pub(crate) fn open_checkpoint(path: &Path) -> anyhow::Result<Self> {
        let mut options = options();
        options.set_max_open_files(-1);
        let db = DB::open_for_read_only(&options, path, false)?;
        Ok(Self { db: db.into(), fault: Arc::default() })
    }

    /// Opens a checkpoint of this database. The two share files, so a fault in it is a fault in this one.
    pub(crate) fn open_own_checkpoint(&self, path: &Path) -> anyhow::Result<Self> {
        Ok(Self { fault: self.fault.clone(), ..Self::open_checkpoint(path)? })
    }

    pub(crate) fn note_fault(&self, error: &impl std::fmt::Display) {
        _ = self.fault.set(format!("{error:#}"));
    }

    pub(crate) fn fault(&self) -> Option<anyhow::Error> {
        self.fault.get().cloned().map(anyhow::Error::msg)
    }

    /// The write is durable only after a flush.
    pub(crate) fn write(&self, batch: WriteBatch) -> anyhow::Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        Ok(self.db.write_opt(batch, &options)?)
    }

    pub(crate) fn flush(&self) -> anyhow::Result<()> {
        Ok(self.db.flush()?)
    }

    /// Counts what is on the disk, and what is in memory on its way there.
    pub(crate) fn size_bytes(&self) -> u64 {
        let size = |property| self.db.property_int_value(property).ok().flatten().unwrap_or(0);
        size("rocksdb.live-sst-files-size") + size("rocksdb.cur-size-all-mem-tables")
    }

    /// Compacts those of the ranges that take much room, and returns whether there were any.
    pub(crate) fn compact_if_large(&self, ranges: &[KeyRange]) -> bool {
        let mut has_compacted = false;
        for KeyRange { start, end } in ranges {
            if self.db.get_approximate_sizes(&[Range::new(start, end)])[0] >= LARGE_RANGE_BYTES {
                self.db.compact_range(Some(start), Some(end));
                has_compacted = true;
            }
        }
        has_compacted
    }

    pub(crate) fn checkpoint(&self, path: &Path) -> anyhow::Result<()> {
        self.flush()?;
        Ok(Checkpoint::new(&self.db)?.create_checkpoint(path)?)
    }

    pub(crate) fn job(&self, id: JobId) -> Result<JobRecord, ApiError> {
        self.get(JOBS, id)?.ok_or_else(|| ApiError::no_such_job(id))
    }

    pub(crate) fn history(&self) -> Result<History, StoreError> {
        Ok(self.get(HISTORY, ())?.unwrap_or_default())
    }

    /// Only a master that has just joined, and has yet to be sent the state, lacks the record.
    pub(crate) fn cluster_meta(&self) -> Result<ClusterMeta, StoreError> {
        self.get(CLUSTER_META, ())?.ok_or_else(|| StoreError::Missing("the fleet's keys".into()))
    }
}

impl Store for Database {
    fn read_row(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.db.get(key).map_err(read_failed)
    }

    fn scan_rows(&self, prefix: Vec<u8>, from: Vec<u8>, direction: Direction) -> RawRows<'_> {
        // Without bounds, the step past the last row would walk every deleted row that follows it.
        let mut options = ReadOptions::default();
        options.set_iterate_range(PrefixRange(prefix));
        let direction = match direction {
            Direction::Up => rocksdb::Direction::Forward,
            Direction::Down => rocksdb::Direction::Reverse,
        };
        let rows = self.db.iterator_opt(IteratorMode::From(&from, direction), options);
        Box::new(rows.map(|row| row.map(|(_, value)| value).map_err(read_failed)))
    }

    fn note_failure(&self, error: &StoreError) {
        self.note_fault(error);
    }
}

fn read_failed(error: rocksdb::Error) -> StoreError {
    StoreError::Read(error.into_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Table;

    const PAIRS: Table<(u32, u32), u32> = Table::new(b'n');

    #[test]
    fn a_scan_stays_within_its_prefix_and_a_malformed_row_is_a_fault() {
        let folder = tempfile::tempdir().unwrap();
        let store = Database::open_or_create(folder.path()).unwrap();
        let keys = [(1, 9), (2, 1), (2, 5), (3, 0)];
        store.write(batch(keys.map(|key| PAIRS.put(key, &(10 * key.0 + key.1))))).unwrap();
        assert_eq!(Vec::from_iter(store.rows_of(PAIRS, 2, 2).flatten()), [25]);
        assert_eq!(Vec::from_iter(store.rows_down_of(PAIRS, 2, u32::MAX).flatten()), [25, 21]);
        assert!(store.fault().is_none());

        let texts = Table::<(u32, u32), String>::new(b'n');
        assert!(matches!(store.get(texts, (1, 9)), Err(StoreError::Malformed(_))));
        assert!(store.fault().is_some());
    }
}
