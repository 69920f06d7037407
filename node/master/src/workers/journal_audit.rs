//! Compares hosts' signed journals with the store, on request and from time to time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_api::{JournalCheck, Mismatch};
use covey_base::frame;
use covey_master_core::request::{AskForJournal, NameHosts, RecordMismatches, RecordUnchecked};
use covey_master_core::{ApiError, HostAnswer, JournalAsked, RecordedResult, mismatch, rfc3339};
use covey_pki::PublicKey;
use covey_report::Status;
use covey_types::{HostId, JobId, Timestamp};
use covey_wire::{JOURNAL_PAGE_PURPOSE, JournalEntry, JournalPage, OutcomeDigest};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::leader::{Leader, TimedAnswer};
use crate::store::{Database, HOST_JOBS, HostJob, JOBS, LOST, RESULTS, ReadTables, StoreError};

const HOSTS_AT_ONCE: usize = 16;
const DEFAULT_EVERY: Duration = Duration::from_secs(3600);
/// The store can have been tampered with only while the master was down, so the first pass comes soon.
const FIRST_AFTER: Duration = Duration::from_secs(300);
/// A periodic pass reads at most 2,000 entries a second.
const TIME_PER_ENTRY: Duration = Duration::from_micros(500);
/// For that rate, a host counts as at least this many entries.
const MIN_ENTRIES_PER_HOST: usize = 100;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// An honest journal has only a few pages.
const MAX_PAGES: usize = 20;
/// The mismatches of the newest jobs are the ones that are reported.
const MAX_MISMATCHES: usize = 1000;

#[derive(Clone)]
pub(crate) struct JournalAuditor {
    leader: Leader,
    store: Database,
}

/// A host's whole journal, and how the fleet stood before it was asked for.
#[derive(Default)]
struct Journal {
    entries: BTreeMap<JobId, JournalEntry>,
    /// The host may have forgotten the jobs with ids up to this.
    horizon: u64,
    /// The jobs in which the host had no result yet.
    open: BTreeSet<JobId>,
    last_job: Option<JobId>,
}

/// Why a host's journal could not be checked.
#[derive(Debug, thiserror::Error)]
enum Unchecked {
    #[error("it is offline")]
    Offline,
    #[error("it did not answer within 15s")]
    Silent,
    #[error("its answer is not signed by its key")]
    Unsigned,
    #[error("its answer is too long")]
    PageTooLong,
    #[error("its journal is too long")]
    JournalTooLong,
    #[error(transparent)]
    Master(#[from] ApiError),
}

impl JournalAuditor {
    pub(crate) fn new(leader: Leader, store: Database) -> Self {
        Self { leader, store }
    }

    /// Checks every host at this interval. Zero is never.
    pub(super) async fn run(self, every: Option<Duration>) {
        let every = every.unwrap_or(DEFAULT_EVERY);
        if every.is_zero() {
            return;
        }
        sleep(every.min(FIRST_AFTER)).await;
        while let Ok(hosts) = self.leader.ask(NameHosts { set: None }).await {
            stream::iter(hosts)
                .for_each_concurrent(HOSTS_AT_ONCE, |(host, _)| self.check_slowly(host))
                .await;
            sleep(every).await;
        }
    }

    /// Checks these hosts, in order. The reports leave out the jobs from before `since`.
    pub(crate) fn report(
        self,
        hosts: Vec<(HostId, String)>,
        since: Timestamp,
    ) -> impl Stream<Item = JournalCheck> {
        let report = move |(id, host)| {
            let auditor = self.clone();
            async move {
                let mut report = auditor.check(id).await.unwrap_or_else(|error| JournalCheck {
                    error: Some(error.to_string()),
                    ..JournalCheck::default()
                });
                report.mismatches.retain(|it| it.job.created() >= since);
                JournalCheck { host, ..report }
            }
        };
        stream::iter(hosts).map(report).buffered(HOSTS_AT_ONCE)
    }

    async fn check_slowly(&self, host: HostId) {
        let mut entries = MIN_ENTRIES_PER_HOST;
        match self.check(host).await {
            Ok(report) => entries = entries.max(report.jobs),
            Err(Unchecked::Offline) => {}
            Err(error) => {
                self.leader.tell(RecordUnchecked { host, error: error.to_string() }).await
            }
        }
        sleep(TIME_PER_ENTRY * (entries * HOSTS_AT_ONCE) as u32).await;
    }

    async fn check(&self, host: HostId) -> Result<JournalCheck, Unchecked> {
        let journal = self.fetch(host).await?;
        let mismatches =
            tokio::task::block_in_place(|| self.compare(host, &journal)).map_err(ApiError::from)?;
        self.leader.ask(RecordMismatches { host, mismatches: mismatches.clone() }).await?;
        let since = (journal.horizon > 0).then(|| rfc3339(JobId(journal.horizon).created()));
        Ok(JournalCheck {
            jobs: journal.entries.len(),
            since,
            mismatches,
            ..JournalCheck::default()
        })
    }

    async fn fetch(&self, host: HostId) -> Result<Journal, Unchecked> {
        let mut journal = Journal::default();
        for number in 0..MAX_PAGES {
            let after = journal.entries.keys().next_back().copied().unwrap_or(JobId(0));
            let (asked, page) = self.fetch_page(host, after).await?;
            if number == 0 {
                journal.open = asked.open;
                journal.last_job = asked.last_job;
            }
            journal.horizon = journal.horizon.max(page.horizon.0);
            journal.entries.extend(page.entries.iter().map(|&entry| (entry.job, entry)));
            if page.entries.len() < JournalPage::MAX_ENTRIES {
                return Ok(journal);
            }
        }
        Err(Unchecked::JournalTooLong)
    }

    async fn fetch_page(
        &self,
        host: HostId,
        after: JobId,
    ) -> Result<(JournalAsked, JournalPage), Unchecked> {
        let id = covey_base::random_u64();
        let (asked, mut answers) =
            self.leader.ask_hosts(AskForJournal { host, id, after }, id).await?;
        let asked = asked.ok_or(Unchecked::Offline)?;
        let answer = async {
            loop {
                let TimedAnswer { host: from, answer, .. } =
                    answers.recv().await.ok_or_else(ApiError::interrupted)?;
                if from == host
                    && let HostAnswer::Journal { page, signature } = answer
                {
                    return Ok::<_, ApiError>((page, signature));
                }
            }
        };
        let (page, signature) =
            timeout(ANSWER_TIMEOUT, answer).await.map_err(|_| Unchecked::Silent)??;
        if !PublicKey(*asked.key).has_signed(JOURNAL_PAGE_PURPOSE, &page, &signature) {
            return Err(Unchecked::Unsigned);
        }
        let page = frame::decode::<JournalPage>(&page).ok();
        let page = page.filter(|it| it.id == id && it.host == host).ok_or(Unchecked::Unsigned)?;
        if page.entries.len() > JournalPage::MAX_ENTRIES {
            return Err(Unchecked::PageTooLong);
        }
        Ok((asked, page))
    }

    fn compare(&self, host: HostId, journal: &Journal) -> Result<Vec<Mismatch>, StoreError> {
        let mut jobs = BTreeSet::from_iter(journal.entries.keys().copied());
        let mut found = Vec::new();
        let newest = self.store.rows_down_of(HOST_JOBS, host, JobId(u64::MAX));
        for row in newest.take(MAX_PAGES * JournalPage::MAX_ENTRIES) {
            let job = row?.job;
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
            if self.was_in_progress(job, journal)? {
                continue;
            }
            let entry = journal.entries.get(&job).copied();
            let Some(problem) = mismatch(entry, self.recorded(host, job)?) else { continue };
            // The store's horizon is read afterwards, since it moves before the rows behind it go.
            if job.0 > self.store.history()?.horizon {
                found.push(Mismatch { job, problem });
            }
            if found.len() == MAX_MISMATCHES {
                break;
            }
        }
        found.sort_by_key(|it| it.job);
        Ok(found)
    }

    /// Whether the journal and the store may show the job at different moments.
    fn was_in_progress(&self, job: JobId, journal: &Journal) -> Result<bool, StoreError> {
        if journal.open.contains(&job) {
            return Ok(true);
        }
        let record = self.store.get(JOBS, job)?;
        Ok(record.is_some_and(|it| !it.has_ended() || Some(job) > journal.last_job))
    }

    /// Reads the very result that users are shown, and not a copy of it.
    fn recorded(&self, host: HostId, job: JobId) -> Result<Option<RecordedResult>, StoreError> {
        let Some(HostJob { result, is_pull, .. }) = self.store.get(HOST_JOBS, (host, job))? else {
            return Ok(None);
        };
        if self.store.get(JOBS, job)?.is_none() {
            return Ok(None);
        }
        let Some(number) = result else { return Ok(Some(RecordedResult::Endpoint)) };
        let Some(row) = self.store.get(RESULTS, (job, number))?.filter(|row| row.id == host) else {
            return Ok(None);
        };
        let mut outcome = row.result.outcome;
        if is_pull {
            return Ok(Some(RecordedResult::Pulled(outcome.status)));
        }
        if outcome.status == Status::Lost
            && let Some(late) = self.store.get(LOST, (job, host))?.and_then(|it| it.late)
        {
            outcome = late.outcome;
        }
        Ok(Some(RecordedResult::Result(OutcomeDigest::of(&outcome))))
    }
}
