//! The record of what this host has started, so that no job runs twice.
//!
//! Each change takes effect here at once, and goes to the driver as a write. The journal keeps at least
//! the last 1,000 jobs. Older ones fall behind its horizon, and are refused.

mod late_grants;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::time::Duration;

use covey_types::{HostId, JobId, Timestamp};
use covey_wire::{JournalEntry, JournalPage, OutcomeDigest};

use self::late_grants::LateGrants;
use self::record::{Entry, FORMAT};
pub use self::record::{
    JournalChange, JournalWrite, JournalWritten, NewerFormat, Record, RunId, StoredJournal, WriteId,
};
pub(crate) use self::record::{Running, Stage};

/// The journal is compacted once it has grown by about as many commands as it remembers.
const RECORDS_PER_COMMAND: usize = 3;
/// How far the master's wall clock is taken to be ahead of this host's, at most. Taking a grant for later
/// than it was only keeps its job in the journal for longer.
const MASTER_CLOCK_SLACK: Duration = Duration::from_secs(3600);

struct JobEntry {
    stage: Stage,
    /// False for a job that the host only refused.
    has_begun: bool,
}

pub(crate) struct Journal {
    jobs: BTreeMap<JobId, JobEntry>,
    /// How many jobs are kept at least.
    remembered: usize,
    /// The transfers in which this host's part as the source or sink is over.
    closed_endpoints: BTreeSet<JobId>,
    /// Nothing is known of the jobs up to this one that are not in `jobs`.
    horizon: JobId,
    late_grants: LateGrants,
    /// The newest epoch of the fleet that the host has seen.
    epoch: u64,
    /// What the last grant has said. That is stored, since a relay
    /// could hide it from a restarted agent, and then read what its tasks have written.
    master_decrypts: bool,
    appends_since_compaction: usize,
    /// False while the stored journal may end in part of a record. Each write is then a rewrite.
    can_append: bool,
    next_serial: u64,
    writes: VecDeque<JournalWrite>,
}

impl Journal {
    /// Replays the stored records, and asks for them to be rewritten in compact form.
    pub(crate) fn recover(
        now: Timestamp,
        stored: StoredJournal,
        remembered: usize,
    ) -> Result<Self, NewerFormat> {
        let mut journal = Self {
            jobs: BTreeMap::new(),
            remembered,
            closed_endpoints: BTreeSet::new(),
            horizon: JobId(0),
            late_grants: LateGrants::default(),
            epoch: 0,
            master_decrypts: false,
            appends_since_compaction: 0,
            can_append: stored.is_whole,
            next_serial: 0,
            writes: VecDeque::new(),
        };
        for Record(entry) in stored.records {
            journal.replay(entry)?;
        }
        if !stored.is_whole {
            journal.horizon = JobId::next(Some(journal.horizon), now, 0);
            journal.late_grants.forget_until(now);
        }
        journal.compact(None);
        Ok(journal)
    }

    fn replay(&mut self, entry: Entry) -> Result<(), NewerFormat> {
        match entry {
            Entry::Header { format, .. } if format != FORMAT => return Err(NewerFormat(format)),
            Entry::Header { horizon, epoch, late_grants, master_decrypts, .. } => {
                self.master_decrypts = master_decrypts;
                self.horizon = horizon;
                self.epoch = epoch;
                self.late_grants.merge(late_grants);
            }
            // A push died with the agent that was receiving it.
            Entry::Job(job, Stage::Receiving, has_begun) => {
                self.jobs.insert(job, JobEntry { stage: Stage::Repeatable, has_begun });
            }
            Entry::Job(job, stage, has_begun) => {
                self.jobs.insert(job, JobEntry { stage, has_begun });
            }
            Entry::EndpointClosed(job) => {
                self.closed_endpoints.insert(job);
            }
        }
        Ok(())
    }

    /// The rewrite that follows the recovery. Until it has finished, what was read may be only in the
    /// page cache.
    pub(crate) const RECOVERY_WRITE: WriteId = WriteId { serial: 0, waiter: None };

    pub(crate) fn stage(&self, job: JobId) -> Option<&Stage> {
        self.jobs.get(&job).map(|entry| &entry.stage)
    }

    pub(crate) fn has_begun(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|entry| entry.has_begun)
    }

    /// Whether nothing in the journal stands in the way of starting the job.
    pub(crate) fn is_unstarted(&self, job: JobId) -> bool {
        matches!(self.stage(job), None | Some(Stage::Repeatable))
    }

    /// Every job, for the recovery after a restart.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = (JobId, &Stage)> {
        self.jobs.iter().map(|(&job, entry)| (job, &entry.stage))
    }

    /// Whether the job may have run here without the journal knowing.
    pub(crate) fn is_forgotten(&self, job: JobId) -> bool {
        job <= self.horizon && !self.jobs.contains_key(&job) && !self.late_grants.contains(job)
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn is_endpoint_closed(&self, job: JobId) -> bool {
        self.closed_endpoints.contains(&job)
    }

    /// What is known of the jobs after `after`, in answer to the master's request `id`.
    pub(crate) fn page(&self, id: u64, host: HostId, after: JobId) -> JournalPage {
        let later = self.jobs.range((Bound::Excluded(after), Bound::Unbounded));
        let entries = later.take(JournalPage::MAX_ENTRIES).map(|(&job, entry)| {
            let outcome = match &entry.stage {
                Stage::Ended(outcome) | Stage::Recorded(Some(outcome)) => {
                    Some(OutcomeDigest::of(&outcome.clone().sanitized()))
                }
                Stage::Recorded(None)
                | Stage::Receiving
                | Stage::Running(_)
                | Stage::Repeatable => None,
            };
            JournalEntry { job, has_begun: entry.has_begun, outcome }
        });
        JournalPage { id, host, horizon: self.horizon, entries: entries.collect() }
    }

    pub(crate) fn set(&mut self, job: JobId, stage: Stage) {
        let durability = self.durability_of(job, &stage);
        self.write_stage(job, stage, durability, None);
    }

    /// Like [`Self::set`], for a job that waits for the answer to the write.
    pub(crate) fn set_awaited(&mut self, job: JobId, stage: Stage) -> WriteId {
        let durability = self.durability_of(job, &stage);
        self.write_stage(job, stage, durability, Some(job))
    }

    /// Like [`Self::set_awaited`], and the answer always means that the stage survives the host's crash.
    pub(crate) fn set_durable(&mut self, job: JobId, stage: Stage) -> WriteId {
        self.write_stage(job, stage, Durability::Synced, Some(job))
    }

    /// Leaves a trace, for the master's audit, of a part that is safe to repeat.
    pub(crate) fn note_repeatable(&mut self, job: JobId) {
        if self.stage(job).is_none() && !self.is_forgotten(job) {
            self.set(job, Stage::Repeatable);
        }
    }

    /// Notes when this host was first granted a job, which may be long after the job's submission.
    pub(crate) fn note_late_grant(&mut self, job: JobId, first_granted_at: Timestamp) {
        if let Some(late_grants) = self.late_grants.add(job, first_granted_at) {
            // The record of the job's start comes next, and syncs this one with it.
            self.append(self.header(late_grants), Durability::Unsynced, None);
        }
    }

    /// Notes that a job is ending here though its grant may never have been seen. That grant may be a
    /// late one, which the horizon of late grants must cover once the job is forgotten.
    pub(crate) fn expect_late_grant(&mut self, job: JobId, now: Timestamp) {
        if self.stage(job).is_none() && !self.is_forgotten(job) {
            self.note_late_grant(job, now + MASTER_CLOCK_SLACK);
        }
    }

    pub(crate) fn close_endpoint(&mut self, job: JobId) {
        if self.closed_endpoints.insert(job) {
            self.append(Entry::EndpointClosed(job), Durability::Unsynced, None);
        }
    }

    /// For a part that must not be repeated. The answer means that the record survives the host's crash.
    pub(crate) fn close_endpoint_durably(&mut self, job: JobId) -> WriteId {
        self.closed_endpoints.insert(job);
        self.append(Entry::EndpointClosed(job), Durability::Synced, Some(job))
    }

    pub(crate) fn raise_epoch(&mut self, epoch: u64) {
        if epoch > self.epoch {
            self.epoch = epoch;
            self.compact(None);
        }
    }

    pub(crate) fn master_decrypts(&self) -> bool {
        self.master_decrypts
    }

    pub(crate) fn set_master_decrypts(&mut self, decrypts: bool) {
        if std::mem::replace(&mut self.master_decrypts, decrypts) != decrypts {
            self.compact(None);
        }
    }

    pub(crate) fn poll_write(&mut self) -> Option<JournalWrite> {
        self.writes.pop_front()
    }

    pub(crate) fn handle_written(&mut self, written: &JournalWritten) {
        self.can_append = written.can_append;
    }

    /// A stage needs no sync if, should the host's crash lose it, the stage before it still keeps the job
    /// from running twice.
    fn durability_of(&self, job: JobId, stage: &Stage) -> Durability {
        match (self.stage(job), stage) {
            (_, Stage::Recorded(_)) | (Some(Stage::Running(_)), Stage::Ended(_)) => {
                Durability::Unsynced
            }
            _ => Durability::Synced,
        }
    }

    fn write_stage(
        &mut self,
        job: JobId,
        stage: Stage,
        durability: Durability,
        waiter: Option<JobId>,
    ) -> WriteId {
        let has_begun =
            self.has_begun(job) || !matches!(stage, Stage::Ended(_) | Stage::Recorded(_));
        self.jobs.insert(job, JobEntry { stage: stage.clone(), has_begun });
        self.append(Entry::Job(job, stage, has_begun), durability, waiter)
    }

    fn append(&mut self, entry: Entry, durability: Durability, waiter: Option<JobId>) -> WriteId {
        if !self.can_append {
            return self.compact(waiter);
        }
        let sync = durability == Durability::Synced;
        let id = self.write(JournalChange::Append { record: Record(entry), sync }, waiter);
        self.appends_since_compaction += 1;
        if self.appends_since_compaction > RECORDS_PER_COMMAND * self.remembered {
            self.compact(None);
        }
        id
    }

    /// Forgets the oldest jobs, and rewrites the journal with one record for each of the rest.
    fn compact(&mut self, waiter: Option<JobId>) -> WriteId {
        self.forget_oldest();
        self.appends_since_compaction = 0;
        let mut entries = vec![self.header(self.late_grants.clone())];
        for (&job, entry) in &self.jobs {
            entries.push(Entry::Job(job, entry.stage.clone(), entry.has_begun));
        }
        entries.extend(self.closed_endpoints.iter().copied().map(Entry::EndpointClosed));
        self.write(JournalChange::Rewrite(entries.into_iter().map(Record).collect()), waiter)
    }

    /// Only jobs that need nothing more are forgotten, in the order in which they were granted.
    fn forget_oldest(&mut self) {
        let excess = self.jobs.len().saturating_sub(self.remembered);
        let mut settled: Vec<JobId> = self
            .jobs()
            .filter(|(_, stage)| matches!(stage, Stage::Recorded(_) | Stage::Repeatable))
            .map(|(job, _)| job)
            .collect();
        settled.sort_by_key(|&job| self.late_grants.granted_at(job));
        for job in settled.into_iter().take(excess) {
            self.horizon = self.horizon.max(job);
            self.jobs.remove(&job);
            self.late_grants.forget(job);
        }
        self.late_grants.prune(|job| self.jobs.contains_key(&job));
        while self.closed_endpoints.len() > self.remembered {
            self.closed_endpoints.pop_first();
        }
    }

    fn header(&self, late_grants: LateGrants) -> Entry {
        Entry::Header {
            format: FORMAT,
            horizon: self.horizon,
            epoch: self.epoch,
            late_grants,
            master_decrypts: self.master_decrypts,
        }
    }

    fn write(&mut self, change: JournalChange, waiter: Option<JobId>) -> WriteId {
        let id = WriteId { serial: self.next_serial, waiter };
        self.next_serial += 1;
        // A rewrite's answer says whether appending is possible again.
        let needs_answer = waiter.is_some() || matches!(change, JournalChange::Rewrite(_));
        self.writes.push_back(JournalWrite { id, change, needs_answer });
        id
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Synced,
    Unsynced,
}
