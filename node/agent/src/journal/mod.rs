//! The record of what this host has started, so that no job runs twice.

mod file;
mod late_grants;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, bail, ensure};
use covey_report::Outcome;
use covey_types::{JobId, UnixMs};
use covey_wire::{JournalEntry, OutcomeDigest};
use serde::{Deserialize, Serialize};

use self::file::{Change, Contents, Then, Writer};
use self::late_grants::LateGrants;
use crate::supervisor::protocol::Turn;

const FORMAT: u32 = 1;
const FILE: &str = "journal";
const REMEMBERED: usize = covey_wire::JournalPage::REMEMBERED;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Receiving,
    Running(Box<Running>),
    /// No harm can come of starting it again: the agent died before a command began or during a push,
    /// or its part is only to be a transfer's end or to be pulled from.
    Repeatable,
    Ended(Box<Outcome>),
    /// The master has the result, though one that is restored may ask again. A host that was pulled from never hears it.
    Recorded(Option<Box<Outcome>>),
}

/// A command that has been handed to a supervisor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Running {
    pub(crate) turn: Turn,
    pub(crate) boot: String,
    pub(crate) progress_every_ms: u64,
}

impl Stage {
    fn brief(&self) -> Option<OutcomeDigest> {
        match self {
            Self::Ended(outcome) | Self::Recorded(Some(outcome)) => {
                Some(OutcomeDigest::of(&outcome.clone().sanitized()))
            }
            Self::Recorded(None) | Self::Receiving | Self::Running(_) | Self::Repeatable => None,
        }
    }
}

/// The answer to one write.
pub(crate) struct Written(mpsc::Receiver<anyhow::Result<()>>);

impl Written {
    fn expect() -> (Then, Self) {
        let (answer, written) = mpsc::sync_channel(1);
        (Box::new(move |result| _ = answer.send(result)), Self(written))
    }

    /// Blocks until the write is done.
    pub(crate) fn wait(self) -> anyhow::Result<()> {
        self.0.recv().context("the journal is closed")?
    }
}

#[derive(Serialize, Deserialize)]
enum Record {
    Header {
        format: u32,
        horizon: JobId,
        epoch: u64,
        /// A header may come again, later in the file, to add one of these.
        #[serde(default)]
        late_grants: LateGrants,
    },
    /// And whether the host has begun it.
    Job(JobId, Stage, bool),
    EndClosed(JobId),
}

pub(crate) struct Journal {
    jobs: BTreeMap<JobId, Stage>,
    /// Those of them that the host has not merely refused.
    begun: BTreeSet<JobId>,
    /// The transfers in which its part as the source or sink is over.
    closed_ends: BTreeSet<JobId>,
    /// Nothing is known of the jobs up to this one that are not in `jobs`.
    horizon: JobId,
    late_grants: LateGrants,
    epoch: u64,
    appended: usize,
    writer: Writer,
}

impl Journal {
    /// Writes the journal of a new identity, which cannot have run anything.
    pub(crate) fn create(data: &Path) -> anyhow::Result<()> {
        let late_grants = LateGrants::default();
        let header = Record::Header { format: FORMAT, horizon: JobId(0), epoch: 0, late_grants };
        covey_base::disk::replace(&data.join(FILE), &file::encode(&header), 0o600).map(drop)
    }

    /// Reads the journal, and settles the jobs that the last agent left unfinished.
    pub(crate) fn open(data: &Path, now: UnixMs) -> anyhow::Result<Self> {
        let path = data.join(FILE);
        let Contents { records, whole } = file::read(&path)?;
        let (mut jobs, mut horizon, mut epoch) = (BTreeMap::new(), JobId(0), 0);
        let (mut begun, mut closed_ends) = (BTreeSet::new(), BTreeSet::new());
        let mut late_grants = LateGrants::default();
        for record in &records {
            match covey_base::frame::decode(record) {
                Ok(Record::Job(job, stage, has_begun)) => {
                    jobs.insert(job, stage);
                    begun.extend(has_begun.then_some(job));
                }
                Ok(Record::EndClosed(job)) => _ = closed_ends.insert(job),
                Ok(Record::Header {
                    format,
                    horizon: forgotten,
                    epoch: seen,
                    late_grants: more,
                }) => {
                    ensure!(
                        format == FORMAT,
                        "{} has format {format}, from a newer covey",
                        path.display()
                    );
                    (horizon, epoch) = (forgotten, seen);
                    late_grants.merge(more);
                }
                Err(error) => bail!("{} has a record from a newer covey: {error}", path.display()),
            }
        }
        if !whole {
            tracing::warn!(
                "{} is missing or cut short; earlier jobs will be refused",
                path.display()
            );
            horizon = JobId::next(Some(horizon), now, 0);
            late_grants.forget_until(now);
        }
        for stage in jobs.values_mut().filter(|stage| **stage == Stage::Receiving) {
            *stage = Stage::Repeatable;
        }
        let mut journal = Self {
            jobs,
            begun,
            closed_ends,
            horizon,
            late_grants,
            epoch,
            appended: 0,
            writer: Writer::spawn(path, whole)?,
        };
        // A full disk must not keep the agent down: jobs that need the journal will say so.
        if let Err(error) = journal.compact().wait() {
            tracing::warn!("{error:#}");
        }
        Ok(journal)
    }

    pub(crate) fn stage(&self, job: JobId) -> Option<&Stage> {
        self.jobs.get(&job)
    }

    pub(crate) fn is_forgotten(&self, job: JobId) -> bool {
        job <= self.horizon && !self.jobs.contains_key(&job) && !self.late_grants.has(job)
    }

    /// Takes the master's word of when this host was first granted a job, which may be long after its submission.
    pub(crate) fn note_late_grant(&mut self, job: JobId, first_granted_ms: UnixMs) {
        if let Some(late_grants) = self.late_grants.add(job, first_granted_ms) {
            // The record of the job's start comes next, and syncs this one with it.
            let header = file::encode(&self.header(late_grants));
            self.append(header, false, Box::new(drop));
        }
    }

    /// The results that the master has not yet acknowledged.
    pub(crate) fn unrecorded(&self) -> impl Iterator<Item = (JobId, &Outcome)> {
        self.jobs.iter().filter_map(|(&job, stage)| match stage {
            Stage::Ended(outcome) => Some((job, &**outcome)),
            _ => None,
        })
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = (JobId, &Running)> {
        self.jobs.iter().filter_map(|(&job, stage)| match stage {
            Stage::Running(running) => Some((job, &**running)),
            _ => None,
        })
    }

    /// The horizon, and what is known of each job after `after`.
    pub(crate) fn entries(&self, after: JobId) -> (JobId, impl Iterator<Item = JournalEntry>) {
        let entries = self.jobs.range(after..).filter(move |(job, _)| **job > after);
        (
            self.horizon,
            entries.map(|(&job, stage)| JournalEntry {
                job,
                has_begun: self.begun.contains(&job),
                outcome: stage.brief(),
            }),
        )
    }

    /// Leaves a trace of a part that needs no record to be safe.
    pub(crate) fn note_part(&mut self, job: JobId) {
        if self.stage(job).is_none() && !self.is_forgotten(job) {
            self.set(job, Stage::Repeatable);
        }
    }

    pub(crate) fn is_end_closed(&self, job: JobId) -> bool {
        self.closed_ends.contains(&job)
    }

    pub(crate) fn close_end(&mut self, job: JobId) {
        if self.closed_ends.insert(job) {
            self.append(file::encode(&Record::EndClosed(job)), false, Box::new(drop));
        }
    }

    /// The newest epoch of the fleet that a grant has shown.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn raise_epoch(&mut self, epoch: u64) {
        if epoch > self.epoch {
            self.epoch = epoch;
            self.compact();
        }
    }

    /// Takes effect here at once, and on disk when the answer says so.
    pub(crate) fn set(&mut self, job: JobId, stage: Stage) -> Written {
        let (then, written) = Written::expect();
        self.set_then(job, stage, then);
        written
    }

    /// Like [`Self::set`], with the answer given on the journal's own thread.
    pub(crate) fn set_then(
        &mut self,
        job: JobId,
        stage: Stage,
        then: impl FnOnce(anyhow::Result<()>) + Send + 'static,
    ) {
        if !matches!(stage, Stage::Ended(_) | Stage::Recorded(_)) {
            self.begun.insert(job);
        }
        let record = file::encode(&Record::Job(job, stage.clone(), self.begun.contains(&job)));
        // If the host's crash loses one of these, the stage before it still keeps the job from
        // running twice.
        let sync = !matches!(
            (self.jobs.get(&job), &stage),
            (_, Stage::Recorded(_)) | (Some(Stage::Running(_)), Stage::Ended(_))
        );
        self.jobs.insert(job, stage);
        self.append(record, sync, Box::new(then));
    }

    fn append(&mut self, record: Vec<u8>, sync: bool, then: Then) {
        if self.writer.needs_rewrite() {
            let records = self.compacted();
            return self.writer.send(Change::Rewrite(records), then);
        }
        self.writer.send(Change::Append { record, sync }, then);
        self.appended += 1;
        if self.appended > 3 * REMEMBERED {
            self.compact();
        }
    }

    fn compact(&mut self) -> Written {
        let ((then, written), records) = (Written::expect(), self.compacted());
        self.writer.send(Change::Rewrite(records), then);
        written
    }

    fn header(&self, late_grants: LateGrants) -> Record {
        Record::Header { format: FORMAT, horizon: self.horizon, epoch: self.epoch, late_grants }
    }

    /// Forgets the oldest jobs, and gives the records of the rest.
    fn compacted(&mut self) -> Vec<u8> {
        let excess = self.jobs.len().saturating_sub(REMEMBERED);
        let is_settled = |stage: &Stage| matches!(stage, Stage::Recorded(_) | Stage::Repeatable);
        let mut settled =
            Vec::from_iter(self.jobs.iter().filter(|(_, it)| is_settled(it)).map(|(&job, _)| job));
        settled.sort_by_key(|&job| self.late_grants.granted_ms(job));
        for job in settled.into_iter().take(excess) {
            self.horizon = self.horizon.max(job);
            self.jobs.remove(&job);
            self.begun.remove(&job);
            self.late_grants.forget(job);
        }
        self.late_grants.prune(|job| self.jobs.contains_key(&job));
        while self.closed_ends.len() > REMEMBERED {
            self.closed_ends.pop_first();
        }
        self.appended = 0;
        let ends = self.closed_ends.iter().copied().map(Record::EndClosed);
        let header = self.header(self.late_grants.clone());
        let jobs = self
            .jobs
            .iter()
            .map(|(&job, stage)| Record::Job(job, stage.clone(), self.begun.contains(&job)));
        [header]
            .into_iter()
            .chain(jobs)
            .chain(ends)
            .flat_map(|record| file::encode(&record))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh() -> (tempfile::TempDir, Journal) {
        let data = tempfile::tempdir().unwrap();
        Journal::create(data.path()).unwrap();
        let journal = Journal::open(data.path(), 1000).unwrap();
        (data, journal)
    }

    #[test]
    fn an_interrupted_push_may_start_over() {
        let (data, mut journal) = fresh();
        journal.set(JobId(1), Stage::Receiving).wait().unwrap();
        let journal = Journal::open(data.path(), 2000).unwrap();
        assert_eq!(journal.stage(JobId(1)), Some(&Stage::Repeatable));
    }

    #[test]
    fn whatever_is_no_longer_remembered_is_behind_the_horizon() {
        let (data, mut journal) = fresh();
        journal
            .jobs
            .extend((1..=REMEMBERED as u64 + 5).map(|job| (JobId(job), Stage::Recorded(None))));
        journal.compact().wait().unwrap();
        let journal = Journal::open(data.path(), 1000).unwrap();
        assert!(journal.is_forgotten(JobId(5)));
        assert_eq!(journal.stage(JobId(6)), Some(&Stage::Recorded(None)));
        assert!(!journal.is_forgotten(JobId(9999)));
    }

    #[test]
    fn an_old_job_that_is_granted_late_runs_once() {
        let (data, mut journal) = fresh();
        let (old, granted_ms) = (JobId::next(None, 1, 0), 5000);
        let run_others = |journal: &mut Journal, from_ms: u64| {
            let others = (from_ms..).take(REMEMBERED + 200).map(|ms| JobId::next(None, ms, 0));
            journal.jobs.extend(others.map(|job| (job, Stage::Recorded(None))));
            journal.compact().wait().unwrap();
        };
        run_others(&mut journal, 2);
        assert!(journal.is_forgotten(old));
        journal.note_late_grant(old, granted_ms);
        assert!(!journal.is_forgotten(old));
        journal.set(old, Stage::Recorded(None)).wait().unwrap();

        // The old job is the newest work on this host, whatever its id, and is remembered as that.
        let mut journal = Journal::open(data.path(), 6000).unwrap();
        assert_eq!(journal.stage(old), Some(&Stage::Recorded(None)));
        run_others(&mut journal, 6000);
        let mut journal = Journal::open(data.path(), 9000).unwrap();
        journal.note_late_grant(old, granted_ms);
        assert!(journal.is_forgotten(old));
    }

    #[test]
    fn a_damaged_or_missing_journal_refuses_every_earlier_job() {
        let (earlier, later) = (JobId::next(None, 1999, 0), JobId::next(None, 2001, 0));
        for damage in [
            |path: &Path| std::fs::remove_file(path),
            |path: &Path| std::fs::write(path, []),
            |path: &Path| std::fs::write(path, std::fs::read(path)?.split_last().unwrap().1),
        ] {
            let (data, mut journal) = fresh();
            journal.set(earlier, Stage::Recorded(None)).wait().unwrap();
            damage(&data.path().join(FILE)).unwrap();
            let mut journal = Journal::open(data.path(), 2000).unwrap();
            journal.note_late_grant(earlier, 2000);
            assert!(journal.is_forgotten(earlier) && !journal.is_forgotten(later));
        }
    }
}
