//! Applies committed changes to the state. A snapshot is a RocksDB checkpoint of it.
//!
//! The state has no write-ahead log of its own. Its position is written with each change, so after
//! a crash Raft replays what was not flushed, and the log is cut only behind a checkpoint.

use std::path::{Path, PathBuf};

use openraft::storage::RaftStateMachine;
use openraft::{
    BasicNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta,
    StorageError, StoredMembership,
};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{DB, IteratorMode, WriteBatch, WriteOptions};

use super::{Types, blocking};
use crate::store::{self, State, Table};

type Membership = StoredMembership<u64, BasicNode>;
type Position = (Option<LogId<u64>>, Membership);
type Stored<T> = Result<T, StorageError<u64>>;

const POSITION: Table<(), Position> = Table::new(b'#');

#[derive(Clone)]
pub(super) struct Machine {
    state: State,
    /// Holds a checkpoint under each applied index, padded so that names sort.
    snapshots: PathBuf,
}

impl Machine {
    pub(super) fn open(folder: &Path) -> anyhow::Result<Self> {
        let snapshots = folder.join("snapshots");
        std::fs::create_dir_all(&snapshots)?;
        Ok(Self { state: State(store::open(&folder.join("state"))?), snapshots })
    }

    pub(super) fn state(&self) -> State {
        self.state.clone()
    }

    fn write(&self, batch: WriteBatch) -> anyhow::Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        Ok(self.state.0.write_opt(batch, &options)?)
    }

    fn checkpoint(&self) -> anyhow::Result<Snapshot<Types>> {
        let fresh =
            self.snapshots.join(format!("new-{:x}", u64::from_ne_bytes(covey_link::random())));
        self.state.0.flush()?;
        Checkpoint::new(&self.state.0)?.create_checkpoint(&fresh)?;
        let mut snapshot = read_snapshot(fresh)?;
        let path = self.snapshots.join(&snapshot.meta.snapshot_id);
        if !path.exists() {
            std::fs::rename(&*snapshot.snapshot, &path)?;
        }
        for entry in std::fs::read_dir(&self.snapshots)? {
            Some(entry?.path())
                .filter(|old| *old != path)
                .map(std::fs::remove_dir_all)
                .transpose()?;
        }
        *snapshot.snapshot = path;
        Ok(snapshot)
    }

    fn newest_snapshot(&self) -> anyhow::Result<Option<Snapshot<Types>>> {
        let names = std::fs::read_dir(&self.snapshots)?.map(|entry| Ok(entry?.file_name()));
        let names = names.collect::<std::io::Result<Vec<_>>>()?;
        let newest = names
            .iter()
            .filter(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
            .max();
        newest.map(|name| read_snapshot(self.snapshots.join(name))).transpose()
    }

    fn install(&self, checkpoint: &Path) -> anyhow::Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete_range([u8::MIN], [u8::MAX]);
        for row in open_checkpoint(checkpoint)?.0.iterator(IteratorMode::Start) {
            let (key, value) = row?;
            batch.put(key, value);
        }
        self.write(batch)?;
        self.checkpoint().map(drop)
    }
}

fn open_checkpoint(path: &Path) -> anyhow::Result<State> {
    Ok(State(DB::open_for_read_only(&store::options(), path, false)?.into()))
}

fn position(state: &State) -> anyhow::Result<Position> {
    Ok(state.get(POSITION, ())?.unwrap_or_default())
}

fn read_snapshot(path: PathBuf) -> anyhow::Result<Snapshot<Types>> {
    let (last_log_id, last_membership) = position(&open_checkpoint(&path)?)?;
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
        let state = self.state();
        blocking(move || position(&state)).await
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<()>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        let (machine, entries) = (self.clone(), Vec::from_iter(entries));
        blocking(move || {
            let (mut position, mut changes, count) =
                (position(&machine.state)?, Vec::new(), entries.len());
            for entry in entries {
                position.0 = Some(entry.log_id);
                match entry.payload {
                    EntryPayload::Blank => {}
                    EntryPayload::Normal(more) => changes.extend(more),
                    EntryPayload::Membership(members) => {
                        position.1 = Membership::new(position.0, members)
                    }
                }
            }
            changes.push(POSITION.put((), &position));
            machine.write(store::batch(changes)).map(|()| vec![(); count])
        })
        .await
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<PathBuf>> {
        Ok(self.snapshots.join("incoming").into())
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
