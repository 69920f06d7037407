//! Applies committed changes to the state. A snapshot is a RocksDB checkpoint of it.
//!
//! The state has no write-ahead log of its own. Its position is written with each change, so after
//! a crash Raft replays what was not flushed, and the log is cut only behind a checkpoint.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use openraft::storage::RaftStateMachine;
use openraft::{
    BasicNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta,
    StorageError, StoredMembership,
};
use rocksdb::{IteratorMode, WriteBatch};

use super::{IfMissing, Types, blocking};
use crate::store::{self, CLUSTER_META, Change, Database, KeyRange, MASTERS, ReadTables, Table};

pub(super) type Membership = StoredMembership<u64, BasicNode>;
/// The last entry that has been applied, and the membership as of then.
pub(super) type Position = (Option<LogId<u64>>, Membership);
type Stored<T> = Result<T, StorageError<u64>>;

pub(super) const POSITION: Table<(), Position> = Table::new(b'#');
/// The folder of a whole snapshot from another master, until it has been installed.
const RECEIVED: &str = "received";
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Machine {
    pub(super) state: Database,
    /// Holds a checkpoint under each applied index, padded so that names sort.
    snapshots: PathBuf,
    /// Held while a checkpoint is taken or installed. One of a half-replaced state would be useless.
    snapshot_lock: Arc<Mutex<()>>,
    pub(super) bytes_since_snapshot: Arc<AtomicUsize>,
    /// The keys of scripts and inputs that have been removed, and may still take room.
    cleared_files: Arc<Mutex<Vec<KeyRange>>>,
}

impl Machine {
    /// Finishes an installation that was cut short.
    pub(super) fn open(folder: &Path, if_missing: IfMissing) -> anyhow::Result<Self> {
        let state = if_missing.open(&folder.join("state"))?;
        let snapshots = folder.join("snapshots");
        fs::create_dir_all(&snapshots)?;
        let machine = Self {
            state,
            snapshots,
            snapshot_lock: Arc::default(),
            bytes_since_snapshot: Arc::default(),
            cleared_files: Arc::default(),
        };
        let received = machine.snapshots.join(RECEIVED);
        if received.exists()
            && position(&Database::open_checkpoint(&received)?)?.0 > position(&machine.state)?.0
        {
            machine.install(&received)?;
        }
        machine.remove_snapshots(|name| !is_checkpoint(name))?;
        Ok(machine)
    }

    /// Stores another master's dump, and gives it as a snapshot to install.
    pub(super) fn receive(&self, dump: impl std::io::Read) -> anyhow::Result<Snapshot<Types>> {
        let incoming = tempfile::tempdir_in(&self.snapshots)?;
        let received = self.snapshots.join(RECEIVED);
        Database::open_or_create(incoming.path())?.load(dump)?;
        let _lock = self.snapshot_lock.lock().expect("no holder panics");
        self.remove_snapshots(|name| name == RECEIVED)?;
        fs::rename(incoming.path(), &received)?;
        fs::File::open(&self.snapshots)?.sync_all()?;
        read_snapshot(received)
    }

    /// Returns whether each entry took effect.
    pub(super) fn apply_now(&self, entries: Vec<Entry<Types>>) -> anyhow::Result<Vec<bool>> {
        let (mut applied, mut membership) = position(&self.state)?;
        let mut changes = Vec::new();
        let mut effects = Vec::new();
        for Entry { log_id, payload } in entries {
            applied = Some(log_id);
            effects.push(match payload {
                // The commit's master has lost the lead and won it again, and decided on what it knew before.
                EntryPayload::Normal(commit) if commit.term != log_id.leader_id.term => false,
                EntryPayload::Normal(commit) => {
                    changes.extend(commit.changes);
                    true
                }
                EntryPayload::Membership(members) => {
                    membership = Membership::new(applied, members);
                    true
                }
                EntryPayload::Blank => true,
            });
        }
        // A master that has restarted needs these two tables to reach the others, before any replay.
        let is_vital = changes.iter().any(|it: &Change| CLUSTER_META.has(it) || MASTERS.has(it));
        let cleared = Vec::from_iter(changes.iter().filter_map(store::cleared_chunks));
        let batch =
            store::batch(changes.into_iter().chain([POSITION.put((), &(applied, membership))]));
        self.bytes_since_snapshot.fetch_add(batch.size_in_bytes(), Relaxed);
        self.state.write(batch)?;
        self.cleared_files.lock().expect("no holder panics").extend(cleared);
        if is_vital {
            self.state.flush()?;
        }
        Ok(effects)
    }

    pub(super) fn take_cleared_files(&self) -> Vec<KeyRange> {
        std::mem::take(&mut self.cleared_files.lock().expect("no holder panics"))
    }

    fn checkpoint(&self) -> anyhow::Result<Snapshot<Types>> {
        let _lock = self.snapshot_lock.lock().expect("no holder panics");
        let fresh = tempfile::tempdir_in(&self.snapshots)?;
        self.bytes_since_snapshot.store(0, Relaxed);
        self.state.checkpoint(&fresh.path().join("new"))?;
        let mut snapshot = read_snapshot(fresh.path().join("new"))?;
        let path = self.snapshots.join(&snapshot.meta.snapshot_id);
        if !path.exists() {
            fs::rename(&*snapshot.snapshot, &path)?;
        }
        self.remove_snapshots(|name| is_checkpoint(name) && name != snapshot.meta.snapshot_id)?;
        *snapshot.snapshot = path;
        Ok(snapshot)
    }

    fn newest_snapshot(&self) -> anyhow::Result<Option<Snapshot<Types>>> {
        let _lock = self.snapshot_lock.lock().expect("no holder panics");
        let newest = self.snapshot_names()?.into_iter().filter(|name| is_checkpoint(name)).max();
        newest.map(|name| read_snapshot(self.snapshots.join(name))).transpose()
    }

    /// The position goes first and comes last, so that a state which is half replaced has none.
    fn install(&self, checkpoint: &Path) -> anyhow::Result<()> {
        let lock = self.snapshot_lock.lock().expect("no holder panics");
        let source = Database::open_checkpoint(checkpoint)?;
        let mut batch = WriteBatch::default();
        batch.delete_range([u8::MIN], [u8::MAX]);
        for row in source.db.iterator(IteratorMode::Start) {
            let (key, value) = row?;
            if *key != *POSITION.key(()) {
                batch.put(key, value);
            }
            if batch.size_in_bytes() > BATCH_BYTES {
                self.state.write(std::mem::take(&mut batch))?;
            }
        }
        self.state.write(batch)?;
        self.state.write(store::batch([POSITION.put((), &position(&source)?)]))?;
        self.state.flush()?;
        self.remove_snapshots(|name| name == RECEIVED)?;
        drop(lock);
        self.checkpoint().map(drop)
    }

    fn snapshot_names(&self) -> std::io::Result<Vec<String>> {
        fs::read_dir(&self.snapshots)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn remove_snapshots(&self, is_unwanted: impl Fn(&str) -> bool) -> std::io::Result<()> {
        for name in self.snapshot_names()?.into_iter().filter(|name| is_unwanted(name)) {
            // A snapshot is renamed first, so that no crash leaves half of one under its name.
            let bin = tempfile::tempdir_in(&self.snapshots)?;
            fs::rename(self.snapshots.join(name), bin.path().join("old"))?;
        }
        Ok(())
    }
}

pub(super) fn position(state: &Database) -> anyhow::Result<Position> {
    Ok(state.get(POSITION, ())?.unwrap_or_default())
}

fn is_checkpoint(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_digit())
}

fn read_snapshot(path: PathBuf) -> anyhow::Result<Snapshot<Types>> {
    let (last_log_id, last_membership) = position(&Database::open_checkpoint(&path)?)?;
    let snapshot_id = format!("{:020}", last_log_id.map_or(0, |id| id.index + 1));
    Ok(Snapshot {
        meta: SnapshotMeta { last_log_id, last_membership, snapshot_id },
        snapshot: path.into(),
    })
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let machine = self.clone();
        blocking(move || machine.checkpoint()).await
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> Stored<Position> {
        let state = self.state.clone();
        blocking(move || position(&state)).await
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<bool>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let machine = self.clone();
        let entries = Vec::from_iter(entries);
        blocking(move || machine.apply_now(entries)).await
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<PathBuf>> {
        Ok(self.snapshots.join(RECEIVED).into())
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMeta<u64, BasicNode>,
        checkpoint: Box<PathBuf>,
    ) -> Stored<()> {
        let machine = self.clone();
        blocking(move || machine.install(&checkpoint)).await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let machine = self.clone();
        blocking(move || machine.newest_snapshot()).await
    }
}
