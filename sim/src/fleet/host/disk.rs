//! The file that holds an agent's journal. It takes one write at a time, as the agent's thread does.

use std::collections::VecDeque;

use covey_agent_core::{JournalChange, JournalWrite, JournalWritten, StoredJournal};
use fastrand::Rng;

const FULL: &str = "the disk is full";

pub(super) struct Disk {
    /// What a reader sees, which includes what is only in the page cache.
    file: StoredJournal,
    /// How many of the file's records would survive a loss of power.
    synced: usize,
    /// False while the file may end in part of a record.
    can_append: bool,
    queue: VecDeque<JournalWrite>,
    /// The first write in the queue has been appended, and waits for its sync.
    is_syncing: bool,
}

/// The kind of work that the disk does next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DiskWork {
    Append,
    Sync,
}

impl Disk {
    pub(super) fn new() -> Self {
        let file = StoredJournal::fresh();
        let synced = file.records.len();
        Self { file, synced, can_append: true, queue: VecDeque::new(), is_syncing: false }
    }

    /// Opens the file for a new agent. The writes that the last one had queued are gone.
    pub(super) fn open(&mut self) -> StoredJournal {
        self.queue.clear();
        self.is_syncing = false;
        self.can_append = self.file.is_whole;
        self.file.clone()
    }

    pub(super) fn enqueue(&mut self, write: JournalWrite) {
        self.queue.push_back(write);
    }

    pub(super) fn next_work(&self) -> Option<DiskWork> {
        Some(match self.queue.front()?.change {
            JournalChange::Append { .. } if !self.is_syncing => DiskWork::Append,
            JournalChange::Append { .. } | JournalChange::Rewrite(_) => DiskWork::Sync,
        })
    }

    /// Finishes what [`Self::next_work`] gave, and returns the answer if one is now due.
    pub(super) fn finish_work(&mut self, is_full: bool, rng: &mut Rng) -> Option<JournalWritten> {
        let write = self.queue.pop_front()?;
        let was_syncing = std::mem::take(&mut self.is_syncing);
        let result = match &write.change {
            JournalChange::Rewrite(_) if is_full => Err(FULL.to_owned()),
            JournalChange::Rewrite(records) => {
                self.file = StoredJournal { records: records.clone(), is_whole: true };
                self.synced = records.len();
                self.can_append = true;
                Ok(())
            }
            JournalChange::Append { .. } if !self.can_append => {
                Err("an earlier write failed".into())
            }
            JournalChange::Append { .. } if is_full => {
                // A write that fails may have left a part of its record behind.
                self.file.is_whole &= was_syncing || rng.bool();
                self.can_append = false;
                Err(FULL.into())
            }
            JournalChange::Append { .. } if was_syncing => {
                self.synced = self.file.records.len();
                Ok(())
            }
            JournalChange::Append { record, sync } => {
                self.file.records.push(record.clone());
                if *sync {
                    self.is_syncing = true;
                    self.queue.push_front(write);
                    return None;
                }
                Ok(())
            }
        };
        let needs_answer = write.needs_answer || result.is_err();
        needs_answer.then_some(JournalWritten { id: write.id, result, can_append: self.can_append })
    }

    /// Loses some of the records that were not synced, perhaps from the middle of one.
    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        let written = self.file.records.len();
        self.synced = rng.usize(self.synced..=written);
        self.file.records.truncate(self.synced);
        if self.synced < written && rng.u32(..4) == 0 {
            self.file.is_whole = false;
        }
    }

    pub(super) fn delete(&mut self) {
        self.file = StoredJournal { records: Vec::new(), is_whole: false };
        self.synced = 0;
    }
}
