//! The replicated state: typed tables over an ordered key-value store, and the records that they hold.
//!
//! Liveness, facts and progress are not stored, since hosts report them afresh.

mod audit_search;
mod files;
mod history;
mod index;
mod job_search;
mod memory;
mod records;
#[cfg(test)]
mod search_tests;
mod search_words;
mod table;
mod tables;

use covey_types::cbor;
use serde::de::DeserializeOwned;

pub use self::audit_search::AuditFilter;
pub use self::files::*;
pub use self::history::{last_host_number, left_out_hosts};
pub use self::index::{audit_keys, audit_rows, index_rows, job_keys};
pub use self::job_search::{Found, JobFilter, jobs_named};
pub use self::memory::MemoryStore;
pub use self::records::*;
pub use self::search_words::SearchWords;
pub use self::table::{Change, RowKey, Table};
pub use self::tables::*;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The storage engine's own message.
    #[error("{0}")]
    Read(String),
    #[error("a record in the store cannot be read: {0}")]
    Malformed(String),
    #[error("the store lacks {0}")]
    Missing(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
}

pub type RawRows<'a> = Box<dyn Iterator<Item = Result<Box<[u8]>, StoreError>> + Send + 'a>;

/// A read-only view of what has been committed. The core reads it for history, which is too large for
/// memory. What the core has staged is not in it yet.
pub trait Store: Send + Sync {
    fn read_row(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError>;

    /// Returns the values whose keys start with `prefix`, from the key `from` or the next beyond it.
    fn scan_rows(&self, prefix: Vec<u8>, from: Vec<u8>, direction: Direction) -> RawRows<'_>;

    /// Hears of each read that has failed. A master must then stop, since it could give wrong answers.
    fn note_failure(&self, error: &StoreError);
}

/// Typed reads, for any [`Store`].
pub trait ReadTables: Store {
    fn get<K: RowKey, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        key: K,
    ) -> Result<Option<V>, StoreError> {
        let row =
            self.read_row(&table.key(key)).and_then(|row| row.as_deref().map(decode).transpose());
        row.inspect_err(|error| self.note_failure(error))
    }

    fn all<K, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
    ) -> impl Iterator<Item = Result<V, StoreError>> {
        scan(self, table.key(()), table.key(()), Direction::Up)
    }

    /// Returns the rows from the key `from` upwards.
    fn up_from<K: RowKey, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        from: K,
    ) -> impl Iterator<Item = Result<V, StoreError>> {
        scan(self, table.key(()), table.key(from), Direction::Up)
    }

    /// Returns the rows from the key `from` downwards.
    fn down_from<K: RowKey, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
        from: K,
    ) -> impl Iterator<Item = Result<V, StoreError>> {
        scan(self, table.key(()), table.key(from), Direction::Down)
    }

    /// Returns the rows whose keys start with `first`, from the key `(first, from)` upwards.
    fn rows_of<A: RowKey, B: RowKey, V: DeserializeOwned>(
        &self,
        table: Table<(A, B), V>,
        first: A,
        from: B,
    ) -> impl Iterator<Item = Result<V, StoreError>> {
        scan(self, table.key(first), table.key((first, from)), Direction::Up)
    }

    /// Returns the rows whose keys start with `first`, from the key `(first, from)` downwards.
    fn rows_down_of<A: RowKey, B: RowKey, V: DeserializeOwned>(
        &self,
        table: Table<(A, B), V>,
        first: A,
        from: B,
    ) -> impl Iterator<Item = Result<V, StoreError>> {
        scan(self, table.key(first), table.key((first, from)), Direction::Down)
    }
}

impl<S: Store + ?Sized> ReadTables for S {}

fn scan<S: Store + ?Sized, V: DeserializeOwned>(
    store: &S,
    prefix: Vec<u8>,
    from: Vec<u8>,
    direction: Direction,
) -> impl Iterator<Item = Result<V, StoreError>> {
    let rows = store.scan_rows(prefix, from, direction);
    rows.map(|row| {
        row.and_then(|bytes| decode(&bytes)).inspect_err(|error| store.note_failure(error))
    })
}

fn decode<V: DeserializeOwned>(bytes: &[u8]) -> Result<V, StoreError> {
    cbor::try_decode(bytes).map_err(|error| StoreError::Malformed(error.to_string()))
}
