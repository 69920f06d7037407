use covey_report::Outcome;

use super::*;

const REMEMBERED: usize = JournalPage::REMEMBERED;

/// A journal, and what it has written.
struct Stored {
    journal: Journal,
    disk: StoredJournal,
}

impl Stored {
    fn open(now_ms: u64, disk: StoredJournal) -> Self {
        Self {
            journal: Journal::recover(Timestamp::from_ms(now_ms), disk.clone(), REMEMBERED)
                .unwrap(),
            disk,
        }
    }

    fn reopen(mut self, now_ms: u64) -> Self {
        while let Some(write) = self.journal.poll_write() {
            self.disk.apply(write.change);
        }
        Self::open(now_ms, self.disk)
    }

    fn record_all(&mut self, jobs: impl Iterator<Item = JobId>) {
        for job in jobs {
            self.journal.set(job, Stage::Recorded(None));
        }
    }
}

fn fresh() -> Stored {
    Stored::open(1000, StoredJournal::fresh())
}

fn submitted_at(ms: u64) -> JobId {
    JobId::next(None, Timestamp::from_ms(ms), 0)
}

#[test]
fn whatever_is_no_longer_remembered_is_behind_the_horizon() {
    let mut stored = fresh();
    stored.journal.set(JobId(1), Stage::Ended(Outcome::ok().into()));
    stored.record_all((2..=REMEMBERED as u64 + 5).map(JobId));
    let journal = stored.reopen(1000).reopen(1000).journal;
    // A result that the master has not recorded is never forgotten.
    assert!(matches!(journal.stage(JobId(1)), Some(Stage::Ended(_))));
    assert!(journal.is_forgotten(JobId(6)));
    assert_eq!(journal.stage(JobId(7)), Some(&Stage::Recorded(None)));
    assert!(!journal.is_forgotten(JobId(9999)));
}

#[test]
fn an_old_job_that_is_granted_late_runs_once() {
    let old = submitted_at(1);
    let granted_at = Timestamp::from_ms(5000);
    let others_from = |ms: u64| (ms..).take(REMEMBERED + 200).map(submitted_at);
    let mut stored = fresh();
    stored.record_all(others_from(2));
    let mut stored = stored.reopen(4000);
    assert!(stored.journal.is_forgotten(old));
    stored.journal.note_late_grant(old, granted_at);
    assert!(!stored.journal.is_forgotten(old));
    stored.journal.set(old, Stage::Recorded(None));

    // The old job is the newest work on this host, whatever its id, and is remembered as that.
    let mut stored = stored.reopen(6000);
    assert_eq!(stored.journal.stage(old), Some(&Stage::Recorded(None)));
    stored.record_all(others_from(6000));
    let mut journal = stored.reopen(9000).reopen(9000).journal;
    journal.note_late_grant(old, granted_at);
    assert!(journal.is_forgotten(old));
}

#[test]
fn a_damaged_journal_refuses_every_earlier_job_from_then_on() {
    let (earlier, later) = (submitted_at(1999), submitted_at(2001));
    let damaged = StoredJournal { records: Vec::new(), is_whole: false };
    let mut journal = Stored::open(2000, damaged).reopen(9000).journal;
    journal.note_late_grant(earlier, Timestamp::from_ms(2000));
    assert!(journal.is_forgotten(earlier) && !journal.is_forgotten(later));
}

#[test]
fn only_a_stage_that_keeps_a_job_from_running_twice_is_synced() {
    let running = Running { run: RunId::first(1), boot: String::new(), progress_every_ms: 1 };
    let ended = || Stage::Ended(Outcome::ok().into());
    let mut journal = fresh().journal;
    journal.poll_write();
    for (job, stage, expected) in [
        (1, Stage::Running(running.into()), true),
        (1, ended(), false),
        (1, Stage::Recorded(None), false),
        (2, Stage::Receiving, true),
        (2, ended(), true),
    ] {
        journal.set(JobId(job), stage);
        let change = journal.poll_write().unwrap().change;
        assert!(
            matches!(change, JournalChange::Append { sync, .. } if sync == expected),
            "{change:?}"
        );
    }
}

#[test]
fn after_a_torn_write_the_journal_is_rewritten_until_a_rewrite_succeeds() {
    let mut journal = fresh().journal;
    let id = journal.poll_write().unwrap().id;
    let mut next_is_rewrite = |can_append| {
        journal.handle_written(&JournalWritten { id, result: Err("full".into()), can_append });
        journal.set(JobId(1), Stage::Receiving);
        matches!(journal.poll_write().unwrap().change, JournalChange::Rewrite(_))
    };
    assert_eq!([false, false, true].map(&mut next_is_rewrite), [true, true, false]);
}

#[test]
fn a_page_tells_a_job_that_began_from_one_that_was_refused() {
    let mut journal = fresh().journal;
    journal.set(JobId(2), Stage::Receiving);
    for job in 1..=3 {
        journal.set(JobId(job), Stage::Ended(Outcome::cancelled().into()));
    }
    let entries = journal.page(7, HostId(1), JobId(1)).entries;
    let begun = Vec::from_iter(entries.iter().map(|entry| (entry.job.0, entry.has_begun)));
    assert_eq!(begun, [(2, true), (3, false)]);
}

#[test]
fn a_journal_of_a_newer_format_is_not_opened() {
    let header = Entry::Header {
        format: 2,
        horizon: JobId(0),
        epoch: 0,
        late_grants: LateGrants::default(),
        master_decrypts: false,
    };
    let stored = StoredJournal { records: vec![Record(header)], is_whole: true };
    assert!(matches!(
        Journal::recover(Timestamp::default(), stored, REMEMBERED),
        Err(NewerFormat(2))
    ));
}
