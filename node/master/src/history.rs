//! Forgets the oldest jobs, audit records, scripts and inputs, so that the store levels off.

use std::sync::Arc;
use std::time::Duration;

use covey_api::{AuditHead, JobKind};
use covey_base::{JumpFilter, JumpLimits, steady_ms, unix_ms};
use covey_types::{HostId, JobId, UnixMs};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

use crate::cluster::Master;
use crate::fleet::{Fleet, Mailbox, timestamp};
use crate::store::{
    AUDIT, Change, ENTRIES, FILES, HISTORY, History, JOBS, JobRecord, LEFT_OUT, LOST, MISMATCHES,
    REQUESTS, RESULTS, RETURNED, SUBMISSIONS, State, WAVES, WORK,
};

const DAY: Duration = Duration::from_secs(86_400);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Each pass leaves a few range tombstones, which RocksDB wants to be rare.
const MAX_REST: Duration = Duration::from_secs(600);
/// Whatever the limits. Less would take a job away while its client is still reading it.
const MIN_KEEP: Duration = Duration::from_secs(10);
/// For one that was passed over while it ran, and would else be the first to go for want of room.
const LONG_JOB_STAYS: Duration = Duration::from_secs(3600);
const RECORDS_A_COMMIT: usize = 5000;
/// Scripts and inputs are kept this long after they were last sent, for `job retry`.
const FILES_KEEP_MS: u64 = 7 * 86_400_000;
const FILES_BYTES: u64 = 8 << 30;
/// A file this new may be an upload, or be about to be named by a job.
const FILES_KEEP_AT_LEAST_MS: u64 = 600_000;
/// While a master's disk is short, files of this size are not kept for a retry.
const LARGE_FILE_BYTES: u64 = 1 << 20;
const RELIEVE_EVERY: Duration = Duration::from_secs(3);
/// Forgetting cannot be undone, and forgetting late does no harm. So a clock that has leapt by over
/// an hour is believed only after a day.
const CLOCK_LIMITS: JumpLimits =
    JumpLimits { tolerance_ms: 3_600_000, least_hold_ms: 86_400_000, most_hold_ms: 86_400_000 };
const NOTE_TIME_EVERY_MS: u64 = 300_000;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub jobs: Duration,
    pub audit: Duration,
    /// For the jobs, and again for the audit log.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { jobs: 90 * DAY, audit: 400 * DAY, bytes: 10_000_000_000 }
    }
}

impl Retention {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.jobs.min(self.audit) >= MIN_KEEP,
            "--keep-jobs and --keep-audit must be at least 10s; write days like 30d"
        );
        anyhow::ensure!(
            self.bytes >= 10_000,
            "--keep-size must be at least 10kB; write it like 10GB"
        );
        Ok(())
    }
}

struct Keeper {
    limits: Retention,
    mailbox: Mailbox,
    state: State,
    /// Gives the time by which ages are judged.
    clock: JumpFilter,
}

/// Runs until the leader's lead ends.
pub(crate) async fn keep(master: Arc<Master>, mailbox: Mailbox) {
    let (limits, state) = (master.config.retention, master.replica.state());
    // Ageing goes on from the last leader's time, so that a master which starts with a wrong clock is doubted too.
    let last_ms = state.get(HISTORY, ()).ok().flatten().map(|it| it.aged_until_ms);
    let last_ms = last_ms.filter(|&ms| ms > 0).unwrap_or_else(unix_ms);
    let clock = JumpFilter::new(CLOCK_LIMITS, steady_ms(), last_ms);
    let mut keeper = Keeper { limits, mailbox, state, clock };
    let rest = (limits.jobs.min(limits.audit) / 10).min(MAX_REST);
    let mut due = Instant::now() + rest.min(60 * LOOK_EVERY);
    let mut relieve_at = Instant::now();
    loop {
        sleep(LOOK_EVERY).await;
        let is_full =
            keeper.history().is_ok_and(|it| it.job_bytes.max(it.audit_bytes) > limits.bytes);
        let is_disk_short = master.disk_budget.is_short();
        let now = Instant::now();
        if is_full || now >= due || (is_disk_short && now >= relieve_at) {
            (due, relieve_at) = (now + rest, now + RELIEVE_EVERY);
            if let Err(error) = keeper.pass(is_disk_short).await {
                return tracing::warn!("cannot forget old history: {error:#}");
            }
        }
    }
}

impl Keeper {
    fn history(&self) -> anyhow::Result<History> {
        Ok(self.state.get(HISTORY, ())?.unwrap_or_default())
    }

    /// How much of this must go. Once there is too much, a tenth goes, so that the next pass is not at once.
    fn excess(&self, bytes: u64) -> u64 {
        if bytes > self.limits.bytes { bytes - self.limits.bytes / 10 * 9 } else { 0 }
    }

    async fn pass(&mut self, is_disk_short: bool) -> anyhow::Result<()> {
        let (history, believed_ms) = (self.history()?, self.clock.read(steady_ms(), unix_ms()));
        if believed_ms.abs_diff(history.aged_until_ms) >= NOTE_TIME_EVERY_MS {
            self.change(Vec::new(), move |history| history.aged_until_ms = believed_ms).await?;
        }
        let now = believed_ms.min(unix_ms());
        let before = |keep: Duration| now.saturating_sub(keep.as_millis() as u64);
        let rested = if self.excess(history.job_bytes) > 0 {
            self.limits.jobs.min(LONG_JOB_STAYS)
        } else {
            self.limits.jobs
        };
        for &id in &history.stragglers {
            let is_due = |job: &JobRecord| job.ended_ms.is_some_and(|at| at < before(rested));
            if let Some(job) = self.state.get(JOBS, id)?.filter(is_due) {
                self.forget_jobs(vec![job]).await?;
            }
        }
        let mut excess = self.excess(self.history()?.job_bytes);
        while self.forget_oldest_jobs(before(self.limits.jobs), &mut excess).await? {}
        let mut excess = self.excess(history.audit_bytes);
        while self.forget_oldest_records(before(self.limits.audit), &mut excess).await? {}
        let uploads = block_in_place(|| crate::blob_store::expired_uploads(&self.state, now))?;
        if !uploads.is_empty() {
            self.change(uploads, |_| ()).await?;
        }
        self.forget_files(now, is_disk_short).await
    }

    /// Says whether there may be more to forget.
    async fn forget_oldest_jobs(&self, before: UnixMs, excess: &mut u64) -> anyhow::Result<bool> {
        let (after, mut run, mut straggler) = (self.history()?.swept, Vec::new(), None);
        for job in self.state.up_from(JOBS, JobId(after + 1)).take(RECORDS_A_COMMIT) {
            let job = job?;
            if job.created_ms >= before && *excess == 0 {
                break;
            }
            let keep = if *excess > 0 { unix_ms() - MIN_KEEP.as_millis() as u64 } else { before };
            if job.ended_ms.is_none_or(|at| at >= keep) {
                straggler = Some(job.id).filter(|_| job.created_ms < keep);
                break;
            }
            *excess = excess.saturating_sub(job.size_bytes);
            run.push(job);
        }
        let is_more = !run.is_empty() || straggler.is_some();
        self.forget_jobs(run).await?;
        if let Some(id) = straggler {
            self.change(Vec::new(), move |history| {
                history.stragglers.push(id);
                history.swept = id.0;
            })
            .await?;
        }
        Ok(is_more)
    }

    /// They have ended, and no other job lies between them. Each goes whole, with the last commit.
    async fn forget_jobs(&self, jobs: Vec<JobRecord>) -> anyhow::Result<()> {
        let Some((first, last)) =
            jobs.first().zip(jobs.last()).map(|(first, last)| (first.id, last.id))
        else {
            return Ok(());
        };
        // First, so that no reconciling takes the rows that go next for a mismatch.
        self.change(Vec::new(), move |history| history.horizon = history.horizon.max(last.0))
            .await?;
        let mut changes = Vec::new();
        for job in jobs.iter().filter(|job| job.kind != JobKind::Ping) {
            let targets = self.state.rows_of(RESULTS, job.id, 0).map(|row| row.map(|it| it.id));
            let hosts: Vec<HostId> =
                block_in_place(|| targets.chain(job.end.map(Ok)).collect::<anyhow::Result<_>>())?;
            for host in hosts {
                changes.push(WORK.delete((host, job.id)));
                if changes.len() >= RECORDS_A_COMMIT {
                    self.change(std::mem::take(&mut changes), |_| ()).await?;
                }
            }
        }
        changes.extend(
            jobs.iter().filter_map(|job| Some(SUBMISSIONS.delete((*job.submission?).into()))),
        );
        let past = JobId(last.0 + 1);
        changes.extend([
            JOBS.clear(first, past),
            REQUESTS.clear(first, past),
            RESULTS.clear(first, past),
            WAVES.clear(first, past),
        ]);
        changes.extend([
            ENTRIES.clear(first, past),
            LEFT_OUT.clear(first, past),
            LOST.clear(first, past),
            RETURNED.clear(first, past),
            MISMATCHES.clear(first, past),
        ]);
        let bytes = jobs.iter().map(|job| job.size_bytes).sum();
        self.change(changes, move |history| {
            (history.job_bytes, history.swept) =
                (history.job_bytes.saturating_sub(bytes), history.swept.max(last.0));
            history.stragglers.retain(|&id| id != first);
        })
        .await
    }

    /// The newest record always stays, as the end of the chain.
    async fn forget_oldest_records(
        &self,
        before: UnixMs,
        excess: &mut u64,
    ) -> anyhow::Result<bool> {
        let (first, before) = (self.history()?.audit_base.records + 1, timestamp(before));
        let mut records = self
            .state
            .up_from(AUDIT, first)
            .take(RECORDS_A_COMMIT)
            .collect::<anyhow::Result<Vec<_>>>()?;
        records.pop();
        let (mut base, mut bytes) = (None, 0);
        for record in records {
            if record.time >= before && *excess == 0 {
                break;
            }
            let size_bytes = AUDIT.put(record.number, &record).size_bytes() as u64;
            (*excess, bytes) = (excess.saturating_sub(size_bytes), bytes + size_bytes);
            base = Some(AuditHead { records: record.number, hash: record.hash });
        }
        let Some(base) = base else { return Ok(false) };
        let gone = vec![AUDIT.clear(first, base.records + 1)];
        self.change(gone, move |it| {
            (it.audit_base, it.audit_bytes) = (base, it.audit_bytes.saturating_sub(bytes))
        })
        .await?;
        Ok(true)
    }

    /// What is old, and then the oldest of what is too much.
    async fn forget_files(&self, now: UnixMs, is_disk_short: bool) -> anyhow::Result<()> {
        let mut files =
            block_in_place(|| self.state.all(FILES).collect::<anyhow::Result<Vec<_>>>())?;
        files.sort_by_key(|file| std::cmp::Reverse(file.used_ms));
        let mut total_bytes = 0;
        let keep_ms = FILES_KEEP_MS.min(self.limits.jobs.as_millis() as u64);
        files.retain(|file| {
            let age_ms = now.saturating_sub(file.used_ms);
            total_bytes += file.size_bytes;
            let needs_room = total_bytes > FILES_BYTES.min(self.limits.bytes)
                || (is_disk_short && file.size_bytes >= LARGE_FILE_BYTES);
            // Room cannot wait for a doubted clock to be believed.
            let is_settled = unix_ms().saturating_sub(file.used_ms) > FILES_KEEP_AT_LEAST_MS;
            is_settled && (age_ms > keep_ms || needs_room)
        });
        if !files.is_empty() {
            self.mailbox.write(move |fleet| fleet.forget_files(files)).await?;
        }
        Ok(())
    }

    async fn change(
        &self,
        changes: Vec<Change>,
        update: impl FnOnce(&mut History) + Send + 'static,
    ) -> anyhow::Result<()> {
        let change = move |fleet: &mut Fleet| {
            update(fleet.history());
            fleet.stage(changes);
        };
        Ok(self.mailbox.change(change).await?)
    }
}
