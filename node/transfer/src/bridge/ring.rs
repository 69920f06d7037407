//! A bridge's last answers: the newest in memory, and those before them in files with no name.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::os;

/// The memory for a bridge's answers. This also bounds what is in flight to a bridge that has no
/// disk: 100 ms at 300 MB/s.
const MEMORY_BYTES: usize = 32 << 20;
/// This many answers are written at once, each to another file, since the kernel lets one thread at a time write to a file.
const FILES: usize = 4;
const DEFAULT_DISK_BYTES: u64 = 1 << 30;

/// The disk space that a daemon's bridges share.
pub struct CacheLimits {
    folder: PathBuf,
    unclaimed_bytes: AtomicU64,
}

impl CacheLimits {
    pub fn new(folder: PathBuf, disk_bytes: Option<u64>) -> Self {
        Self { folder, unclaimed_bytes: disk_bytes.unwrap_or(DEFAULT_DISK_BYTES).into() }
    }

    /// Reserves disk for one bridge: at most half of what is free.
    fn claim(&self, wanted_bytes: u64) -> u64 {
        let free = || os::Folder::open(&self.folder).ok()?.free_bytes();
        let wanted = if wanted_bytes > 0 { wanted_bytes.min(free().unwrap_or(0) / 2) } else { 0 };
        let take = |left: u64| Some(left.saturating_sub(wanted));
        self.unclaimed_bytes.fetch_update(Relaxed, Relaxed, take).map_or(0, |left| left.min(wanted))
    }
}

pub(super) struct Ring {
    limits: Arc<CacheLimits>,
    claimed_bytes: u64,
    slot_bytes: u64,
    memory_slots: usize,
    newest: VecDeque<Bytes>,
    /// The serial of the first answer in `newest`.
    first: u64,
    /// The writes of the first answers in `newest`, which stay there until they are on disk.
    writes: VecDeque<JoinHandle<io::Result<()>>>,
    /// The length of what each slot on disk holds.
    lengths: Vec<u32>,
    files: Vec<Arc<File>>,
}

impl Ring {
    pub(super) fn new(limits: Arc<CacheLimits>, piece_count: u32, piece_bytes: u32) -> Self {
        let memory_slots = MEMORY_BYTES / piece_bytes as usize;
        let slot_bytes = u64::from(piece_bytes) + covey_swarm::MAX_MESSAGE_BYTES as u64 + 4;
        let spilled = match u64::from(piece_count).saturating_sub(memory_slots as u64) {
            0 => 0,
            count => count + FILES as u64,
        };
        let claimed_bytes = limits.claim(spilled * slot_bytes);
        let disk_slots = (claimed_bytes / slot_bytes) as usize;
        Self {
            limits,
            claimed_bytes,
            slot_bytes,
            memory_slots,
            newest: VecDeque::new(),
            first: 0,
            writes: VecDeque::new(),
            lengths: vec![0; if disk_slots > FILES { disk_slots } else { 0 }],
            files: Vec::new(),
        }
    }

    /// How many answers the ring keeps. One that is being written takes a slot on disk and one in memory. A disk error lowers this.
    pub(super) fn slots(&self) -> usize {
        self.memory_slots + self.lengths.len().saturating_sub(FILES)
    }

    /// Answers get their serials in the order of these calls. Waits while the disk is behind.
    pub(super) async fn push(&mut self, answer: Bytes) {
        self.newest.push_back(answer);
        if self.newest.len() > self.memory_slots {
            if let Some(write) = self.writes.pop_front() {
                let written = write.await.unwrap_or_else(|panic| Err(panic.into()));
                written.unwrap_or_else(|error| self.give_up_disk(error));
            }
            self.newest.pop_front();
            self.first += 1;
        }
        if self.newest.len() + FILES > self.memory_slots {
            self.start_write().unwrap_or_else(|error| self.give_up_disk(error));
        }
    }

    pub(super) fn get(&mut self, serial: u64) -> Option<Bytes> {
        if let Some(at) = serial.checked_sub(self.first) {
            return self.newest.get(at as usize).cloned();
        }
        let slot = self.slot_of(serial)?;
        let mut bytes = vec![0; self.lengths[slot] as usize];
        let read = os::read_at(self.files.get(slot % FILES)?, &mut bytes, self.offset_of(slot));
        read.map(|()| bytes.into()).map_err(|error| self.give_up_disk(error)).ok()
    }

    /// Starts to write the oldest answer that is only in memory.
    fn start_write(&mut self) -> io::Result<()> {
        let Some(slot) = self.slot_of(self.first + self.writes.len() as u64) else { return Ok(()) };
        while self.files.len() < FILES {
            self.files.push(tempfile::tempfile_in(&self.limits.folder)?.into());
        }
        let answer = self.newest[self.writes.len()].clone();
        let file = self.files[slot % FILES].clone();
        let offset = self.offset_of(slot);
        self.lengths[slot] = answer.len() as u32;
        self.writes.push_back(spawn_blocking(move || os::write_at(&file, &answer, offset)));
        Ok(())
    }

    /// `None` if the ring has no disk.
    fn slot_of(&self, serial: u64) -> Option<usize> {
        serial.checked_rem(self.lengths.len() as u64).map(|slot| slot as usize)
    }

    fn offset_of(&self, slot: usize) -> u64 {
        (slot / FILES) as u64 * self.slot_bytes
    }

    fn give_up_disk(&mut self, error: io::Error) {
        let folder = self.limits.folder.display();
        tracing::warn!("a bridge will keep pieces only in memory: cannot use {folder}: {error}");
        (self.files, self.lengths, self.writes) = Default::default();
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.limits.unclaimed_bytes.fetch_add(self.claimed_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE_BYTES: u32 = 4 << 20;

    async fn filled(limits: &Arc<CacheLimits>) -> Ring {
        let mut ring = Ring::new(limits.clone(), 100, PIECE_BYTES);
        for serial in 0..30 {
            ring.push(vec![serial; 1 + serial as usize].into()).await;
        }
        // Writes that are under way must not reach an answer that is still kept.
        while !ring.writes.iter().all(JoinHandle::is_finished) {
            tokio::task::yield_now().await;
        }
        ring
    }

    #[tokio::test]
    async fn the_last_answers_are_kept_within_a_budget_that_bridges_share() {
        let folder = tempfile::tempdir().unwrap();
        let limits = Arc::new(CacheLimits::new(folder.path().into(), Some(37 << 20)));
        let mut ring = filled(&limits).await;
        assert_eq!((ring.slots(), filled(&limits).await.slots()), (8 + 5, 8));
        for serial in 30 - 13..30 {
            assert_eq!(ring.get(serial.into()).unwrap(), vec![serial; 1 + serial as usize]);
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        drop(ring);
        assert_eq!(filled(&limits).await.slots(), 8 + 5);
    }

    #[tokio::test]
    async fn a_disk_that_fails_is_done_without() {
        let folder = tempfile::tempdir().unwrap();
        let mut ring =
            Ring::new(CacheLimits::new(folder.path().into(), None).into(), 10, PIECE_BYTES);
        drop(folder);
        for serial in 0..10 {
            ring.push(vec![serial].into()).await;
        }
        assert_eq!((ring.slots(), ring.get(1), ring.get(2)), (8, None, Some(vec![2].into())));
    }
}
