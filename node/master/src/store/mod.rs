//! The replicated state, as typed tables over one RocksDB.

mod dump;
mod files;
mod records;
mod table;
mod tails;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use covey_base::frame;
use covey_report::{Event, Tagged};
use covey_types::JobId;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    BlockBasedOptions, Cache, DB, DBCompressionType, DBRecoveryMode, Direction, IteratorMode,
    Options, PrefixRange, Range, ReadOptions, WriteBatch, WriteOptions,
};
use serde::de::DeserializeOwned;

pub(crate) use self::dump::stream_of;
pub(crate) use self::files::*;
pub(crate) use self::records::*;
pub(crate) use self::table::{Change, Key, Table};
pub(crate) use self::tails::Tails;
use crate::Failure;

/// That of a store, of a backup, and of what masters send each other.
pub(crate) const FORMAT: u32 = 1;
/// With two write buffers, each database stays under 64 MiB.
const WRITE_BUFFER_BYTES: usize = 16 << 20;
const CACHE_BYTES: usize = 32 << 20;
/// Less is not worth a compaction of its own.
const LARGE_RANGE_BYTES: u64 = 4 << 20;

pub(crate) type KeyRange = std::ops::Range<Vec<u8>>;

pub(crate) fn options() -> Options {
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

/// Reads what has been committed. Only Raft writes.
#[derive(Clone)]
pub(crate) struct State {
    pub(crate) db: Arc<DB>,
    /// The first read that has failed. The master then stops, since it could give wrong answers.
    fault: Arc<OnceLock<String>>,
}

impl State {
    pub(crate) fn open(path: &Path, may_create: bool) -> anyhow::Result<Self> {
        let mut options = options();
        options.create_if_missing(may_create);
        // The default would silently drop all that follows a damaged record, acknowledged or not.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        Ok(Self { db: DB::open(&options, path)?.into(), fault: Arc::default() })
    }

    /// It holds all its files open, and so outlives their removal.
    pub(crate) fn open_checkpoint(path: &Path) -> anyhow::Result<Self> {
        let mut options = options();
        options.set_max_open_files(-1);
        Ok(Self {
            db: DB::open_for_read_only(&options, path, false)?.into(),
            fault: Arc::default(),
        })
    }

    /// A copy of this state's, so that damage to it is damage to this one's files.
    pub(crate) fn open_own_checkpoint(&self, path: &Path) -> anyhow::Result<Self> {
        Ok(Self { fault: self.fault.clone(), ..Self::open_checkpoint(path)? })
    }

    pub(crate) fn note_fault(&self, error: &anyhow::Error) {
        _ = self.fault.set(format!("{error:#}"));
    }

    pub(crate) fn fault(&self) -> Option<anyhow::Error> {
        self.fault.get().cloned().map(anyhow::Error::msg)
    }

    /// It is durable only after a flush.
    pub(crate) fn write(&self, batch: WriteBatch) -> anyhow::Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        Ok(self.db.write_opt(batch, &options)?)
    }

    pub(crate) fn flush(&self) -> anyhow::Result<()> {
        Ok(self.db.flush()?)
    }

    /// On the disk, and in memory on its way there.
    pub(crate) fn size_bytes(&self) -> u64 {
        let size = |property| self.db.property_int_value(property).ok().flatten().unwrap_or(0);
        size("rocksdb.live-sst-files-size") + size("rocksdb.cur-size-all-mem-tables")
    }

    /// Compacts those of the ranges that take much room, and says whether there were any.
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

    pub(crate) fn get<K: Key, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        key: K,
    ) -> anyhow::Result<Option<V>> {
        let row = self.db.get_pinned(table.key(key)).map_err(Into::into);
        self.checked(row.and_then(|row| row.map(|bytes| decode(&bytes)).transpose()))
    }

    /// The hosts that were left out of a job, or out of each step of a flow in turn, with the job of each.
    pub(crate) fn left_out(&self, id: JobId) -> anyhow::Result<Vec<(JobId, LeftOut)>> {
        let mut jobs = vec![id];
        for entry in self.rows_of(ENTRIES, id, 0) {
            if let Some(Tagged { event: Event::Step(step), tag: Some(tag) }) = entry?.event {
                jobs.extend(tag.job.filter(|_| step.status.is_running()));
            }
        }
        let of_job =
            |job| self.get(LEFT_OUT, job).map(|it| it.map(|hosts| (job, hosts))).transpose();
        jobs.into_iter().filter_map(of_job).collect()
    }

    pub(crate) fn job(&self, id: JobId) -> Result<JobRecord, Failure> {
        self.get(JOBS, id)?.ok_or_else(|| Failure::NotFound(format!("there is no job {id}")))
    }

    pub(crate) fn all<K, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        self.scan(table.key(()), table.key(()), Direction::Forward)
    }

    /// The rows whose keys start with `first`, from the one that continues with `from`.
    pub(crate) fn rows_of<A: Key, B: Key, V: DeserializeOwned>(
        &self,
        table: Table<(A, B), V>,
        first: A,
        from: B,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        self.scan(table.key(first), table.key((first, from)), Direction::Forward)
    }

    /// The same, downwards.
    pub(crate) fn rows_down_of<A: Key, B: Key, V: DeserializeOwned>(
        &self,
        table: Table<(A, B), V>,
        first: A,
        from: B,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        self.scan(table.key(first), table.key((first, from)), Direction::Reverse)
    }

    pub(crate) fn up_from<K: Key, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        from: K,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        self.scan(table.key(()), table.key(from), Direction::Forward)
    }

    /// The rows from `from` downwards.
    pub(crate) fn down_from<K: Key, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        from: K,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        self.scan(table.key(()), table.key(from), Direction::Reverse)
    }

    fn scan<V: DeserializeOwned>(
        &self,
        prefix: Vec<u8>,
        from: Vec<u8>,
        direction: Direction,
    ) -> impl Iterator<Item = anyhow::Result<V>> {
        // Without bounds, the step past the last row would walk every deleted row that follows it.
        let mut options = ReadOptions::default();
        options.set_iterate_range(PrefixRange(prefix));
        let rows = self.db.iterator_opt(IteratorMode::From(&from, direction), options);
        rows.map(|row| self.checked(row.map_err(Into::into).and_then(|row| decode(&row.1))))
    }

    fn checked<T>(&self, read: anyhow::Result<T>) -> anyhow::Result<T> {
        read.inspect_err(|error| self.note_fault(error))
    }
}

fn decode<V: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<V> {
    frame::decode(bytes).context("a record in the store cannot be read")
}
