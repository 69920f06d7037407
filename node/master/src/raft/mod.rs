//! openraft over RocksDB, with this master as the only voter.

mod log;
mod machine;
mod network;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_link::disk;
use openraft::{AnyError, BasicNode, Raft, StorageError, StorageIOError};

use self::log::Log;
use self::machine::Machine;
use self::network::NoPeers;
use crate::store::{Change, State};

const FORMAT: &str = "1\n";

openraft::declare_raft_types!(
    pub(crate) Types: D = Vec<Change>, R = (), NodeId = u64, Node = BasicNode, SnapshotData = PathBuf,
        Entry = openraft::Entry<Types>, AsyncRuntime = openraft::TokioRuntime,
);

#[derive(Clone)]
pub(crate) struct Replica {
    raft: Raft<Types>,
    state: State,
}

impl Replica {
    /// Opens or creates the store, and returns once all that was ever committed can be read.
    pub(crate) async fn open(folder: &Path, id: u64) -> anyhow::Result<Self> {
        disk::create_private_folder(folder)?;
        match disk::read_if_present(&folder.join("FORMAT"))? {
            Some(format) => ensure!(
                format == FORMAT,
                "{} has format {}, from a newer covey",
                folder.display(),
                format.trim()
            ),
            None => _ = disk::replace(&folder.join("FORMAT"), FORMAT.as_bytes(), 0o600)?,
        }
        let (log, machine) = (Log::open(&folder.join("log"))?, Machine::open(folder)?);
        let state = machine.state();
        let config = openraft::Config {
            heartbeat_interval: 250,
            election_timeout_min: 1000,
            election_timeout_max: 2000,
            ..Default::default()
        };
        let raft = Raft::new(id, Arc::new(config.validate()?), NoPeers, log, machine).await?;
        if !raft.is_initialized().await? {
            raft.initialize(BTreeSet::from([id])).await?;
        }
        raft.wait(Some(Duration::from_secs(60))).current_leader(id, "start").await?;
        let replica = Self { raft, state };
        replica.commit(Vec::new()).await?;
        Ok(replica)
    }

    pub(crate) fn state(&self) -> State {
        self.state.clone()
    }

    /// Returns once the changes are durable, and readable, all together.
    pub(crate) async fn commit(&self, changes: Vec<Change>) -> anyhow::Result<()> {
        self.raft.client_write(changes).await.map(drop).context("cannot write to the store")
    }

    pub(crate) async fn shut_down(&self) {
        _ = self.raft.shutdown().await;
    }
}

/// Runs a piece of storage work off the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, StorageError<u64>> {
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    result.map_err(|error| StorageIOError::write(AnyError::error(format!("{error:#}"))).into())
}

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::store::Table;

    struct Builder;

    impl StoreBuilder<Types, Log, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<u64>> {
            let folder = tempfile::tempdir().unwrap();
            let (log, machine) =
                (Log::open(&folder.path().join("log")), Machine::open(folder.path()));
            Ok((folder, log.unwrap(), machine.unwrap()))
        }
    }

    #[test]
    fn the_store_passes_openrafts_suite() {
        Suite::test_all(Builder).unwrap();
    }

    #[tokio::test]
    async fn commits_on_both_sides_of_a_snapshot_outlive_the_log_before_it() {
        const NUMBERS: Table<u32, u32> = Table::new(b'n');
        let folder = tempfile::tempdir().unwrap();
        let replica = Replica::open(folder.path(), 1).await.unwrap();
        replica.commit(vec![NUMBERS.put(1, &10)]).await.unwrap();
        let (raft, wait) = (&replica.raft, replica.raft.wait(None));
        raft.trigger().snapshot().await.unwrap();
        let snapshot =
            wait.metrics(|metrics| metrics.snapshot.is_some(), "").await.unwrap().snapshot;
        raft.trigger().purge_log(snapshot.unwrap().index).await.unwrap();
        wait.purged(snapshot, "").await.unwrap();
        replica.commit(vec![NUMBERS.put(2, &20)]).await.unwrap();

        // A copy of the open store is what a killed master leaves.
        let copy = tempfile::tempdir().unwrap();
        let copied =
            std::process::Command::new("cp").arg("-rT").args([folder.path(), copy.path()]).status();
        assert!(copied.unwrap().success());
        let state = Replica::open(copy.path(), 1).await.unwrap().state();
        assert_eq!(state.all(NUMBERS).map(Result::unwrap).collect::<Vec<_>>(), [10, 20]);
    }
}
