//! RocksDB under the core's tables. The tables and their records are the core's, and are re-exported.

mod database;
mod dump;
mod tails;

use std::path::Path;

use anyhow::anyhow;
pub(crate) use covey_master_core::store::*;

pub(crate) use self::database::{Database, KeyRange, batch};
pub(crate) use self::dump::stream_dump;
pub(crate) use self::tails::Tails;

/// The format version of the store, of backups, and of what masters send each other.
pub(crate) const FORMAT: u32 = 1;
/// The store's folder, within a master's data folder.
pub(crate) const FOLDER: &str = "store";

/// The error with which a master stops when its store has failed.
pub(crate) fn explain_failure(data: &Path, fault: anyhow::Error) -> anyhow::Error {
    // RocksDB and openraft pass the system's error on only as its message.
    let is_disk_full = format!("{fault:#}").contains("No space left");
    let advice = if is_disk_full {
        "make room, and start the master again"
    } else {
        "if it is damaged, use `covey cluster remove` and join again with an empty data folder, or else --restore a backup"
    };
    anyhow!("cannot use the store in {}: {fault:#}; {advice}", data.display())
}
