//! A bridge's last answers: the newest in memory, and those before them in a file with no name.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::os;

/// The memory for a bridge's answers. This also bounds what is in flight to a bridge that has no
/// disk: 100 ms at 300 MB/s.
const MEMORY_BYTES: usize = 32 << 20;
const DEFAULT_DISK_BYTES: u64 = 1 << 30;

/// The disk that a daemon's bridges share.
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
    /// The length of what each of the file's slots holds.
    lengths: Vec<u32>,
    file: Option<File>,
}

impl Ring {
    pub(super) fn new(limits: Arc<CacheLimits>, piece_count: u32, piece_bytes: u32) -> Self {
        let memory_slots = MEMORY_BYTES / piece_bytes as usize;
        let slot_bytes = u64::from(piece_bytes) + covey_swarm::MAX_MESSAGE_BYTES as u64 + 4;
        let spilled = u64::from(piece_count).saturating_sub(memory_slots as u64);
        let claimed_bytes = limits.claim(spilled * slot_bytes);
        let lengths = vec![0; (claimed_bytes / slot_bytes) as usize];
        let (newest, first, file) = Default::default();
        Self { limits, claimed_bytes, slot_bytes, memory_slots, newest, first, lengths, file }
    }

    /// How many answers the ring keeps. A disk error lowers this.
    pub(super) fn slots(&self) -> usize {
        self.memory_slots + self.lengths.len()
    }

    /// Answers get their serials in the order of these calls.
    pub(super) fn push(&mut self, answer: Bytes) {
        self.newest.push_back(answer);
        let is_over = self.newest.len() > self.memory_slots;
        if let Some(oldest) = self.newest.pop_front_if(|_| is_over) {
            self.spill(&oldest).unwrap_or_else(|error| self.give_up_disk(error));
            self.first += 1;
        }
    }

    pub(super) fn get(&mut self, serial: u64) -> Option<Bytes> {
        if let Some(at) = serial.checked_sub(self.first) {
            return self.newest.get(at as usize).cloned();
        }
        let slot = serial.checked_rem(self.lengths.len() as u64)?;
        let mut bytes = vec![0; self.lengths[slot as usize] as usize];
        let read = os::read_at(self.file.as_ref()?, &mut bytes, slot * self.slot_bytes);
        read.map(|()| bytes.into()).map_err(|error| self.give_up_disk(error)).ok()
    }

    fn spill(&mut self, answer: &[u8]) -> io::Result<()> {
        let Some(slot) = self.first.checked_rem(self.lengths.len() as u64) else { return Ok(()) };
        let file =
            self.file.take().map_or_else(|| tempfile::tempfile_in(&self.limits.folder), Ok)?;
        self.lengths[slot as usize] = answer.len() as u32;
        os::write_at(self.file.insert(file), answer, slot * self.slot_bytes)
    }

    fn give_up_disk(&mut self, error: io::Error) {
        let folder = self.limits.folder.display();
        tracing::warn!("a bridge will keep pieces only in memory: cannot use {folder}: {error}");
        (self.file, self.lengths) = Default::default();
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

    fn filled(limits: &Arc<CacheLimits>) -> Ring {
        let mut ring = Ring::new(limits.clone(), 100, PIECE_BYTES);
        for serial in 0..30 {
            ring.push(vec![serial; 1 + serial as usize].into());
        }
        ring
    }

    #[test]
    fn the_last_answers_are_kept_within_a_budget_that_bridges_share() {
        let folder = tempfile::tempdir().unwrap();
        let limits = Arc::new(CacheLimits::new(folder.path().into(), Some(21 << 20)));
        let mut ring = filled(&limits);
        assert_eq!((ring.slots(), filled(&limits).slots()), (8 + 5, 8));
        for serial in 30 - 13..30 {
            assert_eq!(ring.get(serial.into()).unwrap(), vec![serial; 1 + serial as usize]);
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        drop(ring);
        assert_eq!(filled(&limits).slots(), 8 + 5);
    }

    #[test]
    fn a_disk_that_fails_is_done_without() {
        let folder = tempfile::tempdir().unwrap();
        let mut ring =
            Ring::new(CacheLimits::new(folder.path().into(), None).into(), 10, PIECE_BYTES);
        drop(folder);
        for serial in 0..10 {
            ring.push(vec![serial].into());
        }
        assert_eq!((ring.slots(), ring.get(1), ring.get(2)), (8, None, Some(vec![2].into())));
    }
}
