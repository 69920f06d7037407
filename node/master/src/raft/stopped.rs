//! Direct access to the store of a master that is not running.

use std::path::{Path, PathBuf};

use super::{IfMissing, Storage};
use crate::store::{self, Change, Store};

/// Writes bypass Raft, so this is only for a fleet with one master. Benchmarks make large stores with it.
pub struct StoppedStore {
    folder: PathBuf,
    storage: Storage,
}

impl StoppedStore {
    /// `data` is the master's data folder.
    pub fn open(data: &Path) -> anyhow::Result<Self> {
        let folder = data.join(store::FOLDER);
        let storage = Storage::open(&folder, IfMissing::Fail)?;
        storage.apply_log_of(&storage)?;
        Ok(Self { folder, storage })
    }

    pub fn tables(&self) -> &dyn Store {
        &self.storage.machine.state
    }

    pub fn write(&self, changes: Vec<Change>) -> anyhow::Result<()> {
        self.storage.machine.state.write(store::batch(changes))
    }

    /// Makes the writes durable.
    pub fn close(self) -> anyhow::Result<()> {
        self.storage.machine.state.flush()?;
        // The next start takes a new snapshot, so that a master which joins gets the writes too.
        Ok(std::fs::remove_dir_all(self.folder.join("snapshots"))?)
    }
}
