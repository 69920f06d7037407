//! Replicates the store: openraft over RocksDB, on links between masters.

mod election;
mod log;
mod machine;
pub(crate) mod membership;
mod network;
mod peers;
mod stopped;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use openraft::error::Fatal;
use openraft::{
    AnyError, BasicNode, CommittedLeaderId, Entry, EntryPayload, LogId, Raft, RaftMetrics,
    Snapshot, SnapshotPolicy, StorageError, StorageIOError, Vote,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub(crate) use self::election::Election;
use self::log::Log;
use self::machine::{Machine, Membership, POSITION, position};
use self::network::Network;
pub(crate) use self::peers::{OwnMaster, PeerRequest, Peers, ask};
pub use self::stopped::StoppedStore;
use crate::store::{self, Change, Database};

/// A snapshot is taken after this much log. The log is kept back to the snapshot before, so that a master
/// which is only a little behind needs no snapshot.
const SNAPSHOT_ENTRIES: u64 = 5000;
const SNAPSHOT_BYTES: usize = 64 << 20;
/// For a master that is catching up, the log is kept back this many snapshots further. That master would
/// otherwise need snapshot after snapshot.
const MAX_HELD_SNAPSHOTS: u32 = 50;
const CATCHING_UP_WITHIN: Duration = Duration::from_secs(30);

openraft::declare_raft_types!(
    pub(crate) Types: D = Commit, R = bool, NodeId = u64, Node = BasicNode, SnapshotData = PathBuf,
        Entry = openraft::Entry<Types>, AsyncRuntime = openraft::TokioRuntime,
);

pub(crate) type Metrics = RaftMetrics<u64, BasicNode>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Commit {
    /// The term in which the commit was decided. If it is logged in any other, it has no effect.
    term: u64,
    changes: Vec<Change>,
}

/// Only a new master may create its log and state. One that had lost its log would break its word to the others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfMissing {
    Create,
    Fail,
}

impl IfMissing {
    fn open(self, path: &Path) -> anyhow::Result<Database> {
        match self {
            Self::Create => Database::open_or_create(path),
            Self::Fail => Database::open(path),
        }
    }
}

/// A master's log and state, while Raft is not running.
pub(crate) struct Storage {
    log: Log,
    machine: Machine,
}

/// This master's running Raft node.
#[derive(Clone)]
pub(crate) struct Replica {
    peers: Arc<Peers>,
    pub(crate) raft: Raft<Types>,
    machine: Machine,
    reports: Arc<Mutex<Reports>>,
}

/// openraft's core reports its metrics at every turn, and at least every 375 ms. It also waits for
/// each write of the log, so the reports stop while the disk hangs.
struct Reports {
    metrics: watch::Receiver<Metrics>,
    /// When the latest report was first seen. Reports are looked at every 50 ms.
    seen_at: Instant,
}

impl Reports {
    fn age(&mut self) -> Duration {
        if self.metrics.has_changed().unwrap_or(false) {
            self.metrics.mark_unchanged();
            self.seen_at = Instant::now();
        }
        self.seen_at.elapsed()
    }
}

impl Storage {
    pub(crate) fn open(folder: &Path, if_missing: IfMissing) -> anyhow::Result<Self> {
        let log = Log::open(&folder.join("log"), if_missing)?;
        let machine = Machine::open(folder, if_missing)?;
        ensure!(
            log.purged()? <= position(&machine.state)?.0,
            "its state is older than its log goes back"
        );
        Ok(Self { log, machine })
    }

    pub(crate) fn state(&self) -> Database {
        self.machine.state.clone()
    }

    /// Applies the rest of a log, whether or not it is known to be committed, and gives its last index.
    pub(crate) fn apply_log_of(&self, other: &Self) -> anyhow::Result<u64> {
        let applied = || anyhow::Ok(position(&self.machine.state)?.0.map(|id| id.index));
        for entry in other.log.entries_from(applied()?.map_or(0, |index| index + 1)) {
            self.machine.apply_now(vec![entry?])?;
        }
        Ok(applied()?.unwrap_or(0))
    }

    /// Makes a state, which has come from elsewhere, that of a cluster with this one voter. The log starts
    /// as if it had been cut, so that a master which joins is sent the state.
    pub(crate) fn start_afresh(
        &self,
        number: u32,
        address: &str,
        changes: Vec<Change>,
    ) -> anyhow::Result<()> {
        let id = u64::from(number);
        let node = BasicNode::new(address);
        let start = LogId::new(CommittedLeaderId::new(1, id), 1);
        let members =
            openraft::Membership::new(vec![BTreeSet::from([id])], BTreeMap::from([(id, node)]));
        let position = POSITION.put((), &(Some(start), Membership::new(Some(start), members)));
        self.machine.state.write(store::batch(changes.into_iter().chain([position])))?;
        self.machine.state.flush()?;
        self.log.start_after(start, Vote::new(1, id))
    }
}

impl Replica {
    /// The replica calls no election until [`Election::run`] allows it.
    pub(crate) async fn start(
        Storage { log, machine }: Storage,
        peers: Arc<Peers>,
    ) -> anyhow::Result<Self> {
        // A follower waits for the longest of these times, and then for its own: 2.25 to 3 s in all.
        let config = openraft::Config {
            heartbeat_interval: 250,
            election_timeout_min: 750,
            election_timeout_max: 1500,
            enable_elect: false,
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            ..Default::default()
        };
        let raft = Raft::new(
            peers.own.number.into(),
            Arc::new(config.validate()?),
            Network(peers.clone()),
            log,
            machine.clone(),
        );
        let raft = raft.await.map_err(cause_of)?;
        let reports = Mutex::new(Reports { metrics: raft.metrics(), seen_at: Instant::now() });
        Ok(Self { peers, raft, machine, reports: reports.into() })
    }

    pub(crate) fn state(&self) -> Database {
        self.machine.state.clone()
    }

    /// In the result, `millis_since_quorum_ack` is as of now, and not as of openraft's last turn.
    pub(crate) fn metrics(&self) -> Metrics {
        let mut reports = self.reports.lock().expect("no holder panics");
        let age_ms = reports.age().as_millis() as u64;
        let mut metrics = reports.metrics.borrow().clone();
        metrics.millis_since_quorum_ack = metrics.millis_since_quorum_ack.map(|ms| ms + age_ms);
        metrics
    }

    /// How long ago openraft's core last ended a turn.
    pub(crate) fn stalled_for(&self) -> Duration {
        self.reports.lock().expect("no holder panics").age()
    }

    /// Returns the voters whose vote no change that is under way could still take back.
    pub(crate) fn settled_voters(&self) -> anyhow::Result<BTreeSet<u64>> {
        let members = position(&self.machine.state)?.1;
        let configs = members.membership().get_joint_config().iter().cloned();
        Ok(configs.reduce(|one, other| &one & &other).unwrap_or_default())
    }

    /// Returns once the changes are durable on a majority, and readable here, all together. After an error
    /// they may or may not take effect.
    pub(crate) async fn commit(&self, term: u64, changes: Vec<Change>) -> anyhow::Result<()> {
        let written =
            self.raft.client_write(Commit { term, changes }).await.context("cannot commit")?;
        ensure!(written.data, "another master has led meanwhile");
        Ok(())
    }

    pub(crate) fn receive_snapshot(
        &self,
        dump: impl std::io::Read,
    ) -> anyhow::Result<Snapshot<Types>> {
        self.machine.receive(dump)
    }

    /// Gives the disk back the room of large files that have been forgotten. RocksDB would keep it
    /// until later writes happened to compact those keys, and a checkpoint until the next one.
    pub(crate) async fn reclaim_room(&self) -> anyhow::Result<Infallible> {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let cleared = self.machine.take_cleared_files();
            let state = self.state();
            if !cleared.is_empty()
                && tokio::task::spawn_blocking(move || state.compact_if_large(&cleared)).await?
            {
                _ = self.raft.trigger().snapshot().await;
            }
        }
    }

    /// Takes snapshots, and cuts the log behind them. Returns only once the store has failed.
    pub(crate) async fn keep_log_short(&self) -> anyhow::Error {
        let index = |id: Option<LogId<u64>>| id.map_or(0, |id| id.index);
        let mut last_snapshot = self.metrics().snapshot;
        let mut held_snapshots = 0;
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let Metrics { running_state, last_applied, snapshot, replication, .. } = self.metrics();
            if let Some(fault) =
                running_state.err().map(cause_of).or_else(|| self.machine.state.fault())
            {
                return fault;
            }
            let previous = std::mem::replace(&mut last_snapshot, snapshot);
            if previous.is_some() && previous != snapshot {
                let is_catching_up = |(id, matched): (u64, _)| {
                    matched < previous && self.peers.has_answered(id as u32, CATCHING_UP_WITHIN)
                };
                if held_snapshots < MAX_HELD_SNAPSHOTS
                    && replication.into_iter().flatten().any(is_catching_up)
                {
                    held_snapshots += 1;
                } else {
                    held_snapshots = 0;
                    _ = self.raft.trigger().purge_log(index(previous)).await;
                }
            } else if index(last_applied) >= index(snapshot) + SNAPSHOT_ENTRIES
                || self.machine.bytes_since_snapshot.load(Relaxed) >= SNAPSHOT_BYTES
            {
                _ = self.raft.trigger().snapshot().await;
            }
        }
    }
}

/// Strips openraft's own wrapping from the message, which would hide the disk's error from an operator.
fn cause_of(fatal: Fatal<u64>) -> anyhow::Error {
    let text = fatal.to_string();
    anyhow!("{}", text.split_once("when Write Store: ").map_or(&*text, |it| it.1))
}

fn size_of_entry(entry: &Entry<Types>) -> usize {
    match &entry.payload {
        EntryPayload::Normal(commit) => commit.changes.iter().map(Change::size_bytes).sum(),
        EntryPayload::Blank | EntryPayload::Membership(_) => 0,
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
    use crate::store::{ReadTables, Table};

    const NUMBERS: Table<u32, u32> = Table::new(b'n');

    struct Builder;

    impl StoreBuilder<Types, Log, Machine, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<u64>> {
            let folder = tempfile::tempdir().unwrap();
            let Storage { log, machine } = Storage::open(folder.path(), IfMissing::Create).unwrap();
            Ok((folder, log, machine))
        }
    }

    fn entry(index: u64, (decided, logged): (u64, u64), number: u32) -> Entry<Types> {
        let payload = EntryPayload::Normal(Commit {
            term: decided,
            changes: vec![NUMBERS.put(number, &number)],
        });
        Entry { log_id: LogId::new(CommittedLeaderId::new(logged, 1), index), payload }
    }

    fn numbers(storage: &Storage) -> Vec<u32> {
        storage.state().all(NUMBERS).map(Result::unwrap).collect()
    }

    #[test]
    fn the_store_passes_openrafts_suite() {
        Suite::test_all(Builder).unwrap();
    }

    #[test]
    fn a_decision_from_an_earlier_term_has_no_effect() {
        let folder = tempfile::tempdir().unwrap();
        let storage = Storage::open(folder.path(), IfMissing::Create).unwrap();
        let effects = storage.machine.apply_now(vec![entry(1, (1, 1), 10), entry(2, (1, 3), 20)]);
        assert_eq!((effects.unwrap(), numbers(&storage)), (vec![true, false], vec![10]));
    }

    #[test]
    fn a_snapshot_that_was_received_before_a_crash_is_installed_after_it() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [leader, follower] =
            folders.each_ref().map(|it| Storage::open(it.path(), IfMissing::Create).unwrap());
        follower.machine.apply_now(vec![entry(1, (1, 1), 10)]).unwrap();
        leader.machine.apply_now(vec![entry(9, (1, 1), 20)]).unwrap();
        let mut dump = Vec::new();
        leader.state().dump(&mut dump).unwrap();
        follower.machine.receive(&dump[..]).unwrap();
        drop(follower);
        assert_eq!(numbers(&Storage::open(folders[1].path(), IfMissing::Fail).unwrap()), [20]);
    }
}
