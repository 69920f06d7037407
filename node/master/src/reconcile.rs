//! Compares hosts' signed journals with the store, on request and from time to time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_api::{Mismatch, Reconciled};
use covey_base::frame;
use covey_master_core::{RecordedResult, mismatch};
use covey_pki::PublicKey;
use covey_report::Status;
use covey_types::{HostId, JobId};
use covey_wire::{JOURNAL_PAGE_PURPOSE, JournalEntry, JournalPage, OutcomeDigest};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::fleet::{Mailbox, OFFLINE, timestamp};
use crate::store::{HISTORY, JOBS, LOST, RESULTS, State, WORK, Work};

pub(crate) const HOSTS_AT_ONCE: usize = 16;
const DEFAULT_EVERY: Duration = Duration::from_secs(3600);
/// The store can have been changed only while the master was down, so the first pass comes soon.
const FIRST_AFTER: Duration = Duration::from_secs(300);
/// Unasked, it reads at most 2,000 entries a second. A host counts as at least 100.
const ENTRY_COST: Duration = Duration::from_micros(500);
const HOST_COST: usize = 100;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// An honest journal has a few.
const MAX_PAGES: usize = 20;
/// Of the newest jobs.
const MAX_MISMATCHES: usize = 1000;

#[derive(Clone)]
pub(crate) struct Reconciler {
    pub(crate) mailbox: Mailbox,
    pub(crate) state: State,
}

/// A host's whole journal, and how the fleet stood before it was asked for.
#[derive(Default)]
struct Journal {
    entries: BTreeMap<JobId, JournalEntry>,
    horizon: u64,
    open: BTreeSet<JobId>,
    last_job: Option<JobId>,
}

impl Reconciler {
    pub(crate) async fn patrol(self, every: Option<Duration>) {
        let every = every.unwrap_or(DEFAULT_EVERY);
        let mut rest = every.min(FIRST_AFTER);
        while !every.is_zero() {
            sleep(std::mem::replace(&mut rest, every)).await;
            let Ok(hosts) = self.mailbox.read(|fleet| fleet.hosts_to_reconcile(None)).await else {
                return;
            };
            let paced = |(id, name)| {
                let (checked, mailbox) = (self.clone().check((id, name), 0), self.mailbox.clone());
                async move {
                    let Reconciled { jobs, error, .. } = checked.await;
                    if let Some(error) = error {
                        _ = mailbox.tell(move |fleet| fleet.note_unchecked(id, &error)).await;
                    }
                    sleep(ENTRY_COST * (jobs.max(HOST_COST) * HOSTS_AT_ONCE) as u32).await;
                }
            };
            stream::iter(hosts).for_each_concurrent(HOSTS_AT_ONCE, paced).await;
        }
    }

    /// It leaves out the jobs from before `since_ms`.
    pub(crate) async fn check(self, (id, host): (HostId, String), since_ms: u64) -> Reconciled {
        let check = async {
            let journal = self.fetch(id).await?;
            let mut mismatches = tokio::task::block_in_place(|| self.compare(id, &journal))?;
            let found = mismatches.clone();
            self.mailbox.write(move |fleet| fleet.note_mismatches(id, &found)).await?;
            mismatches.retain(|it| it.job.created_ms() >= since_ms);
            let since =
                (journal.horizon > 0).then(|| timestamp(JobId(journal.horizon).created_ms()));
            anyhow::Ok(Reconciled {
                jobs: journal.entries.len(),
                since,
                mismatches,
                ..Reconciled::default()
            })
        };
        let unchecked =
            |error| Reconciled { error: Some(format!("{error:#}")), ..Reconciled::default() };
        Reconciled { host, ..check.await.unwrap_or_else(unchecked) }
    }

    async fn fetch(&self, host: HostId) -> anyhow::Result<Journal> {
        let mut journal = Journal::default();
        for page in 0..MAX_PAGES {
            let after = journal.entries.keys().next_back().copied().unwrap_or(JobId(0));
            let asked = self.mailbox.read(move |fleet| Ok(fleet.ask_for_journal(host, after)));
            let asked = asked.await?.context(OFFLINE)?;
            if page == 0 {
                (journal.open, journal.last_job) = (asked.open, asked.last_job);
            }
            let answer = timeout(ANSWER_TIMEOUT, asked.answer).await;
            let (extract, signature) = answer.ok().context("it did not answer within 15s")??;
            let is_signed =
                PublicKey(*asked.key).has_signed(JOURNAL_PAGE_PURPOSE, &extract, &signature);
            let extract = frame::decode::<JournalPage>(&extract)
                .ok()
                .filter(|it| is_signed && (it.id, it.host) == (asked.id, host));
            let JournalPage { horizon, entries, .. } =
                extract.context("its answer is not signed by its key")?;
            ensure!(entries.len() <= JournalPage::MAX_ENTRIES, "its answer is too long");
            journal.horizon = journal.horizon.max(horizon.0);
            journal.entries.extend(entries.iter().map(|&entry| (entry.job, entry)));
            if entries.len() < JournalPage::MAX_ENTRIES {
                return Ok(journal);
            }
        }
        anyhow::bail!("its journal is too long")
    }

    fn compare(&self, host: HostId, journal: &Journal) -> anyhow::Result<Vec<Mismatch>> {
        let mut jobs = BTreeSet::from_iter(journal.entries.keys().copied());
        let (mut found, newest) =
            (Vec::new(), self.state.rows_down_of(WORK, host, JobId(u64::MAX)));
        for work in newest.take(MAX_PAGES * JournalPage::MAX_ENTRIES) {
            let Work { job, .. } = work?;
            if job.0 > journal.horizon {
                jobs.insert(job);
                continue;
            }
            // A journal forgets nothing until it is full.
            if journal.entries.len() < JournalPage::REMEMBERED {
                let problem = "the host has lost its journal, so this job and those before it cannot be checked".into();
                found.push(Mismatch { job, problem });
            }
            break;
        }
        for job in jobs.into_iter().rev() {
            // The two sides may have seen such a job at different moments.
            if journal.open.contains(&job)
                || (Some(job) > journal.last_job && self.state.get(JOBS, job)?.is_some())
            {
                continue;
            }
            let problem = mismatch(journal.entries.get(&job).copied(), self.recorded(host, job)?);
            // Read afterwards, since it moves before the rows behind it go.
            if problem.is_some()
                && job.0 <= self.state.get(HISTORY, ())?.unwrap_or_default().horizon
            {
                continue;
            }
            found.extend(problem.map(|problem| Mismatch { job, problem }));
            if found.len() == MAX_MISMATCHES {
                break;
            }
        }
        found.sort_by_key(|it| it.job);
        Ok(found)
    }

    /// It reads the result that users are shown, and not a copy.
    fn recorded(&self, host: HostId, job: JobId) -> anyhow::Result<Option<RecordedResult>> {
        let Some(Work { result, is_pull, .. }) = self.state.get(WORK, (host, job))? else {
            return Ok(None);
        };
        if self.state.get(JOBS, job)?.is_none() {
            return Ok(None);
        }
        let Some(number) = result else { return Ok(Some(RecordedResult::End)) };
        let Some(row) = self.state.get(RESULTS, (job, number))?.filter(|row| row.id == host) else {
            return Ok(None);
        };
        let outcome = match row.result.outcome.status {
            status if is_pull => return Ok(Some(RecordedResult::Pulled(status))),
            Status::Lost => {
                self.state.get(LOST, (job, host))?.and_then(|it| it.late).unwrap_or(row.result)
            }
            _ => row.result,
        }
        .outcome;
        Ok(Some(RecordedResult::Result(OutcomeDigest::of(&outcome))))
    }
}
