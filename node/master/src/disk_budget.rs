//! Refuses scripts and inputs before they fill a master's disk. Every master stores them, and one
//! whose store cannot be written has to stop.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use covey_link::Link;
use covey_master_core::ApiError;
use covey_report::ProblemCode;
use covey_transfer::ArtifactStore;
use covey_types::format_size;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::blob_store::BlobStore;
use crate::raft::{PeerRequest, Peers, ask};
use crate::store::{Database, MASTERS, MasterRecord, ReadTables};

const MEASURE_EVERY: Duration = Duration::from_millis(500);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// Room for the store's next write-ahead logs and flushes: six of about 16 MiB.
const LEAST_RESERVE_BYTES: u64 = 96 << 20;
/// RocksDB rewrites at most 25 files of 64 MiB in one compaction.
const MOST_COMPACTION_BYTES: u64 = 2 << 30;
/// A byte goes to the write-ahead log, to Raft's log and to the state, and the reserve grows by it.
const COPIES: u64 = 4;
/// A file this small costs about as much as its job does, and jobs are never refused.
const ALWAYS_FITS_BYTES: u64 = 64 << 10;

/// One master's disk.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DiskRoom {
    free_bytes: u64,
    /// How much of the free room the store needs, to go on working.
    reserve_bytes: u64,
}

impl DiskRoom {
    fn new(free_bytes: u64, state_bytes: u64) -> Self {
        let for_compaction = state_bytes.saturating_mul(2).min(MOST_COMPACTION_BYTES);
        Self { free_bytes, reserve_bytes: LEAST_RESERVE_BYTES + for_compaction }
    }

    /// Returns `None` if the system does not say how much room there is.
    pub(crate) async fn measure(data: &Path, store: &Database) -> Option<Self> {
        let data = data.to_owned();
        let store = store.clone();
        let measure = move || {
            let space = covey_base::disk_space(&data).ok().filter(|it| it.size_bytes > 0)?;
            Some(Self::new(space.free_bytes, store.size_bytes()))
        };
        tokio::task::spawn_blocking(measure).await.ok()?
    }

    fn spare_bytes(self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes)
    }
}

#[derive(Clone)]
struct Measurement {
    master: String,
    room: DiskRoom,
    /// The total that had been admitted one round before the measurement. What came later may not have
    /// been on the disk yet.
    admitted_bytes: u64,
}

impl Measurement {
    /// `admitted_bytes` is the running total.
    fn fits(&self, admitted_bytes: u64) -> bool {
        admitted_bytes.saturating_sub(self.admitted_bytes) * COPIES <= self.room.spare_bytes()
    }
}

/// The latest that is known of each master's disk, and what has been let in since.
#[derive(Default)]
pub(crate) struct DiskBudget {
    admitted_bytes: AtomicU64,
    own: watch::Sender<Option<Measurement>>,
    others: watch::Sender<Vec<Measurement>>,
}

impl DiskBudget {
    /// Makes room for `bytes` more of a file that then has `size_bytes`.
    pub(crate) async fn admit(&self, bytes: u64, size_bytes: u64) -> Result<(), ApiError> {
        if bytes == 0 || size_bytes <= ALWAYS_FITS_BYTES {
            return Ok(());
        }
        // A measurement overstates what is on its way. After three more, nothing is counted twice.
        let mut rounds = self.own.subscribe();
        for _ in 0..3 {
            if self.try_admit(bytes).is_ok() {
                return Ok(());
            }
            _ = timeout(ANSWER_WITHIN, rounds.changed()).await;
        }
        self.try_admit(bytes).map_err(|Measurement { master, room, .. }| {
            let [free, reserve] = [room.free_bytes, room.reserve_bytes].map(format_size);
            ApiError::new(ProblemCode::NoSpace, format!(
                "the master {master} has no room for it: its disk has {free} free, and its store needs \
                 {reserve} of that; make room there, or push a file instead"
            ))
        })
    }

    /// Whether a disk is so full that scripts and inputs should not be kept for a retry.
    pub(crate) fn is_short(&self) -> bool {
        self.find(|it| it.room.spare_bytes() < it.room.reserve_bytes).is_some()
    }

    fn try_admit(&self, bytes: u64) -> Result<(), Measurement> {
        let total = self.admitted_bytes.fetch_add(bytes, Relaxed) + bytes;
        let Some(full) = self.find(|it| !it.fits(total)) else { return Ok(()) };
        self.admitted_bytes.fetch_sub(bytes, Relaxed);
        Err(full)
    }

    fn find(&self, test: impl Fn(&Measurement) -> bool) -> Option<Measurement> {
        self.own.borrow().iter().chain(&*self.others.borrow()).find(|it| test(it)).cloned()
    }

    /// Measures this master's disk for as long as the master runs, and makes files and artifacts keep clear of the reserve.
    pub(crate) async fn watch_own(
        &self,
        name: &str,
        data: &Path,
        store: &Database,
        blob_store: &BlobStore,
        artifacts: &ArtifactStore,
    ) -> Infallible {
        let mut admitted_bytes = 0;
        loop {
            let next = self.admitted_bytes.load(Relaxed);
            let room = DiskRoom::measure(data, store).await;
            if let Some(room) = room {
                blob_store.keep_free(room.reserve_bytes, room.spare_bytes());
                artifacts.keep_free(room.reserve_bytes);
            }
            self.own.send_replace(room.map(|room| Measurement {
                master: name.into(),
                room,
                admitted_bytes,
            }));
            admitted_bytes = next;
            sleep(MEASURE_EVERY).await;
        }
    }

    /// Asks the other masters for their room while this one leads. One that does not answer holds nothing up.
    pub(crate) async fn watch_others(&self, peers: &Peers, store: &Database) -> Infallible {
        let mut links = HashMap::new();
        let mut admitted_bytes = self.admitted_bytes.load(Relaxed);
        loop {
            let next = self.admitted_bytes.load(Relaxed);
            let mut others = Vec::from_iter(store.all(MASTERS).flatten());
            others.retain(|it| peers.has_answered(it.number, ANSWER_WITHIN));
            let answers =
                join_all(others.iter().map(|it| ask_for_room(peers, it, links.remove(&it.number))))
                    .await;
            let mut measured = Vec::new();
            links.clear();
            for (other, answer) in others.into_iter().zip(answers) {
                let Some((link, room)) = answer else { continue };
                links.insert(other.number, link);
                measured.push(Measurement { master: other.name, room, admitted_bytes });
            }
            self.others.send_replace(measured);
            admitted_bytes = next;
            sleep(MEASURE_EVERY).await;
        }
    }
}

/// Also returns the link, for the next round.
async fn ask_for_room(
    peers: &Peers,
    other: &MasterRecord,
    link: Option<Link>,
) -> Option<(Link, DiskRoom)> {
    let exchange = async {
        let mut link = match link {
            Some(link) => link,
            None => peers.dial(other.number, &other.contact.join).await.ok()?,
        };
        let room: Option<DiskRoom> = ask(&mut link, &PeerRequest::DiskRoom).await.ok()?;
        Some((link, room?))
    };
    timeout(ANSWER_WITHIN, exchange).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fullest_disk_decides_and_what_is_on_its_way_counts() {
        let measured = |master: &str, free_mib: u64| Measurement {
            master: master.into(),
            room: DiskRoom::new(free_mib << 20, 50 << 20),
            admitted_bytes: 0,
        };
        let budget = DiskBudget::default();
        budget.own.send_replace(Some(measured("m1", 10_000)));
        assert!(!budget.is_short());
        budget.others.send_replace(vec![measured("m2", 96 + 100 + 40)]);
        let admit = |mib: u64| budget.try_admit(mib << 20).map_err(|full| full.master);
        assert_eq!([admit(6), admit(6), admit(4)], [Ok(()), Err("m2".into()), Ok(())]);
        assert!(budget.is_short());
    }
}
