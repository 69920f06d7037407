//! Forgets the oldest jobs, audit records, scripts and inputs, so that the store levels off.

use std::sync::Arc;
use std::time::Duration;

use covey_api::{AuditHead, JobKind};
use covey_base::{JumpFilter, JumpLimits, steady_time, wall_time};
use covey_master_core::request::{ForgetHistory, ForgetUploads};
use covey_master_core::{ApiError, RetentionStep, rfc3339};
use covey_types::{JobId, Timestamp};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

use crate::config::Retention;
use crate::leader::Leader;
use crate::node::Node;
use crate::store::{
    AUDIT, AUDIT_HOSTS, Database, FILES, JOBS, JobRecord, RESULTS, ReadTables, audit_keys,
    audit_rows, job_keys,
};

const POLL_EVERY: Duration = Duration::from_secs(1);
const FIRST_PASS_WITHIN: Duration = Duration::from_secs(60);
/// Each pass leaves a few range tombstones, which RocksDB wants to be rare.
const MAX_BETWEEN_PASSES: Duration = Duration::from_secs(600);
const BETWEEN_PASSES_WHEN_DISK_IS_SHORT: Duration = Duration::from_secs(3);
const ROWS_PER_COMMIT: usize = 5000;
/// When room is short, a job that was passed over while it ran stays this long after its end. It is the
/// oldest, and would otherwise be the first to go.
const STRAGGLER_STAYS: Duration = Duration::from_secs(3600);

/// Scripts and inputs are kept this long after they were last sent, for `job retry`.
const KEEP_FILES: Duration = Duration::from_secs(7 * 86_400);
const MAX_FILES_BYTES: u64 = 8 << 30;
/// A newer file may still be on its way in, or be about to be named by a job.
const MIN_FILE_AGE: Duration = Duration::from_secs(600);
/// While a master's disk is short, files of this size are not kept for a retry.
const LARGE_FILE_BYTES: u64 = 1 << 20;

/// Forgetting cannot be undone, and forgetting late does no harm. So a clock that has leapt by over
/// an hour is believed only after a day.
const CLOCK_LIMITS: JumpLimits =
    JumpLimits { tolerance_ms: 3_600_000, least_hold_ms: 86_400_000, most_hold_ms: 86_400_000 };
const STORE_TIME_EVERY_MS: u64 = 300_000;

struct Sweeper {
    node: Arc<Node>,
    leader: Leader,
    store: Database,
    limits: Retention,
    /// Gives the time by which ages are judged.
    clock: JumpFilter,
}

pub(super) async fn run(node: Arc<Node>, leader: Leader) {
    let limits = node.config.retention;
    let store = node.store.clone();
    // Ageing goes on from the last leader's time, so that a master which starts with a wrong clock is doubted too.
    let aged_until =
        store.history().ok().map(|it| it.aged_until).filter(|&time| time != Timestamp::default());
    let clock = JumpFilter::new(
        CLOCK_LIMITS,
        steady_time().as_ms(),
        aged_until.unwrap_or_else(wall_time).as_ms(),
    );
    let mut sweeper = Sweeper { node, leader, store, limits, clock };

    let between_passes = (limits.jobs.min(limits.audit) / 10).min(MAX_BETWEEN_PASSES);
    let mut due = Instant::now() + between_passes.min(FIRST_PASS_WITHIN);
    let mut due_if_disk_is_short = Instant::now();
    loop {
        sleep(POLL_EVERY).await;
        let is_full =
            sweeper.store.history().is_ok_and(|it| it.job_bytes.max(it.audit_bytes) > limits.bytes);
        let now = Instant::now();
        if is_full
            || now >= due
            || (now >= due_if_disk_is_short && sweeper.node.disk_budget.is_short())
        {
            due = now + between_passes;
            due_if_disk_is_short = now + BETWEEN_PASSES_WHEN_DISK_IS_SHORT;
            if let Err(error) = sweeper.pass().await {
                return tracing::warn!("cannot forget old history: {error}");
            }
        }
    }
}

impl Sweeper {
    async fn pass(&mut self) -> Result<(), ApiError> {
        let history = self.store.history()?;
        let believed =
            Timestamp::from_ms(self.clock.read(steady_time().as_ms(), wall_time().as_ms()));
        if believed.as_ms().abs_diff(history.aged_until.as_ms()) >= STORE_TIME_EVERY_MS {
            self.commit(RetentionStep::AgedUntil(believed)).await?;
        }
        let now = believed.min(wall_time());

        let mut keep_stragglers = self.limits.jobs;
        if self.excess(history.job_bytes) > 0 {
            keep_stragglers = keep_stragglers.min(STRAGGLER_STAYS);
        }
        for &id in &history.stragglers {
            if let Some(job) = self.store.get(JOBS, id)?
                && job.ended_at.is_some_and(|at| at < now - keep_stragglers)
            {
                self.forget_jobs(&[job]).await?;
            }
        }
        let mut excess = self.excess(self.store.history()?.job_bytes);
        while self.forget_oldest_jobs(now - self.limits.jobs, &mut excess).await? {}
        let mut excess = self.excess(history.audit_bytes);
        while self.forget_oldest_records(now - self.limits.audit, &mut excess).await? {}

        let expired = block_in_place(|| self.node.upload_ledger().expired(now))?;
        if !expired.is_empty() {
            let uploads = expired.into_iter().map(|it| (it.user, it.path)).collect();
            self.leader.ask(ForgetUploads { uploads }).await?;
        }
        self.forget_files(now).await
    }

    /// Returns how many of these bytes must go. Once there are too many, a tenth of the limit goes
    /// too, so that the next pass is not due at once.
    fn excess(&self, bytes: u64) -> u64 {
        if bytes > self.limits.bytes { bytes - self.limits.bytes / 10 * 9 } else { 0 }
    }

    /// Forgets a run of jobs that are from before `cutoff`, or make up `excess`. Returns whether there
    /// may be more to forget.
    async fn forget_oldest_jobs(
        &self,
        cutoff: Timestamp,
        excess: &mut u64,
    ) -> Result<bool, ApiError> {
        let first = JobId(self.store.history()?.swept + 1);
        let mut jobs = Vec::new();
        let mut straggler = None;
        for job in self.store.up_from(JOBS, first).take(ROWS_PER_COMMIT) {
            let job = job?;
            if job.created_at >= cutoff && *excess == 0 {
                break;
            }
            let keep_from = if *excess > 0 { wall_time() - Retention::MIN_AGE } else { cutoff };
            if job.ended_at.is_none_or(|at| at >= keep_from) {
                if job.created_at < keep_from {
                    straggler = Some(job.id);
                }
                break;
            }
            *excess = excess.saturating_sub(job.size_bytes);
            jobs.push(job);
        }
        self.forget_jobs(&jobs).await?;
        if let Some(id) = straggler {
            self.commit(RetentionStep::PassOver(id)).await?;
        }
        Ok(!jobs.is_empty() || straggler.is_some())
    }

    /// The jobs have ended, and no other job lies between them. Each goes whole, with the last commit.
    async fn forget_jobs(&self, jobs: &[JobRecord]) -> Result<(), ApiError> {
        let (Some(first), Some(last)) = (jobs.first(), jobs.last()) else { return Ok(()) };
        // The horizon moves first, so that no journal audit takes the rows that go next for a mismatch.
        self.commit(RetentionStep::RaiseHorizon(last.id)).await?;
        let mut host_jobs = Vec::new();
        for job in jobs.iter().filter(|job| job.kind != JobKind::Ping) {
            let targets = block_in_place(|| {
                self.store
                    .rows_of(RESULTS, job.id, 0)
                    .map(|row| row.map(|it| it.id))
                    .collect::<Result<Vec<_>, _>>()
            })?;
            for host in targets.into_iter().chain(job.endpoint) {
                host_jobs.push((host, job.id));
                if host_jobs.len() >= ROWS_PER_COMMIT {
                    self.commit(RetentionStep::ForgetHostJobs(std::mem::take(&mut host_jobs)))
                        .await?;
                }
            }
        }
        if !host_jobs.is_empty() {
            self.commit(RetentionStep::ForgetHostJobs(host_jobs)).await?;
        }
        self.commit(RetentionStep::ForgetJobs {
            first: first.id,
            last: last.id,
            submissions: jobs
                .iter()
                .filter_map(|job| job.submission)
                .map(|key| (*key).into())
                .collect(),
            index_keys: jobs.iter().flat_map(job_keys).collect(),
            size_bytes: jobs.iter().map(|job| job.size_bytes).sum(),
        })
        .await
    }

    /// Forgets a run of audit records that are from before `cutoff`, or make up `excess`. Returns whether
    /// there may be more to forget.
    async fn forget_oldest_records(
        &self,
        cutoff: Timestamp,
        excess: &mut u64,
    ) -> Result<bool, ApiError> {
        let history = self.store.history()?;
        let first = history.audit_base.records + 1;
        let mut records = self
            .store
            .up_from(AUDIT, first)
            .take(ROWS_PER_COMMIT)
            .collect::<Result<Vec<_>, _>>()?;
        // The newest record always stays, as the end of the chain.
        records.pop();
        let cutoff = rfc3339(cutoff);
        let mut base = None;
        let mut size_bytes = 0;
        let mut index_keys = Vec::new();
        for record in records {
            if (record.time >= cutoff && *excess == 0) || index_keys.len() >= ROWS_PER_COMMIT {
                break;
            }
            let hosts = self.store.get(AUDIT_HOSTS, record.number)?;
            index_keys.extend(audit_keys(&record, hosts.as_ref()));
            let mut rows = audit_rows(&record, hosts.as_ref());
            if history.unindexed.is_none_or(|it| record.number <= it.audit_records) {
                // Only the record itself, which comes first, was counted when it was stored.
                rows.truncate(1);
            }
            let record_bytes: u64 = rows.iter().map(|row| row.size_bytes() as u64).sum();
            *excess = excess.saturating_sub(record_bytes);
            size_bytes += record_bytes;
            base = Some(AuditHead { records: record.number, hash: record.hash });
        }
        let Some(base) = base else { return Ok(false) };
        self.commit(RetentionStep::ForgetAudit { base, index_keys, size_bytes }).await?;
        Ok(true)
    }

    /// Forgets the scripts and inputs that are old, and then the oldest of those that take too much room.
    async fn forget_files(&self, now: Timestamp) -> Result<(), ApiError> {
        let mut files = block_in_place(|| self.store.all(FILES).collect::<Result<Vec<_>, _>>())?;
        files.sort_by_key(|file| std::cmp::Reverse(file.last_used));
        let is_disk_short = self.node.disk_budget.is_short();
        let mut total_bytes = 0;
        files.retain(|file| {
            total_bytes += file.size_bytes;
            let is_old = now.since(file.last_used) > KEEP_FILES.min(self.limits.jobs);
            let needs_room = total_bytes > MAX_FILES_BYTES.min(self.limits.bytes)
                || (is_disk_short && file.size_bytes >= LARGE_FILE_BYTES);
            // This goes by the wall clock, because room cannot wait for a doubted clock to be believed.
            let is_settled = wall_time().since(file.last_used) > MIN_FILE_AGE;
            is_settled && (is_old || needs_room)
        });
        if !files.is_empty() {
            self.commit(RetentionStep::ForgetFiles(files)).await?;
        }
        Ok(())
    }

    async fn commit(&self, step: RetentionStep) -> Result<(), ApiError> {
        self.leader.ask(ForgetHistory { step }).await
    }
}
