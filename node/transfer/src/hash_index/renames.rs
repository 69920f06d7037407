//! Keeps large files in the index while a commit renames them into place.
//!
//! A rename moves the ctime, and a write in the same tick would not move it again. So each file has a
//! lease, which holds back any writer, from before its rename until the clock has ticked.

use std::collections::VecDeque;

use covey_chunking::EntryId;

use super::ctime::is_past_its_tick;
use super::{TreeIndex, Version};
use crate::os::{Folder, Lease, Stat};

/// A smaller file is left out of the index until it has been read again.
const MIN_BYTES: u64 = 1 << 20;
/// This many files share one wait for the clock.
const MAX_LEASES: usize = 32;

/// Drop this as soon as the last file has been renamed.
pub(crate) struct Renames<'a> {
    index: &'a TreeIndex,
    leases: VecDeque<(EntryId, Lease)>,
}

impl<'a> Renames<'a> {
    pub(crate) fn new(index: &'a TreeIndex) -> Self {
        Self { index, leases: VecDeque::new() }
    }

    /// Call this before each rename.
    pub(crate) fn before(
        &mut self,
        id: EntryId,
        size_bytes: u64,
        (folder, name): (&Folder, &[u8]),
    ) {
        let is_ready = |lease: &Lease| Stat::of(lease.file()).is_ok_and(|it| is_past_its_tick(&it));
        while self.leases.len() >= MAX_LEASES
            || self.leases.front().is_some_and(|it| is_ready(&it.1))
        {
            self.release_oldest();
        }
        if size_bytes >= MIN_BYTES
            && let Some(staged) = self.index.trusted(id)
            && let Some(lease) = folder.read(name).ok().and_then(Lease::take)
            && Stat::of(lease.file()).is_ok_and(|stat| Version::of(&stat) == staged)
        {
            self.leases.push_back((id, lease));
        }
    }

    /// Call this before anything slow, so that no writer waits for that.
    pub(crate) fn release_all(&mut self) {
        while !self.leases.is_empty() {
            self.release_oldest();
        }
    }

    fn release_oldest(&mut self) {
        let Some((id, lease)) = self.leases.pop_front() else { return };
        if let Ok(stat) = Stat::of(lease.file()) {
            self.index.trust_written(id, &stat);
        }
        if !lease.is_held() {
            self.index.distrust(id);
        }
    }
}

impl Drop for Renames<'_> {
    fn drop(&mut self) {
        self.release_all();
    }
}
