//! Rolls ended jobs up into periods, and reads those. A job leaves the queue in the commit that counts it,
//! so it counts once, whichever master leads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use covey_master_core::ApiError;
use covey_master_core::request::{SaveRollup, TakeUtilization};
use covey_stats::{JobTally, Period, Resolution, Stats};
use covey_types::JobId;
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use crate::leader::Leader;
use crate::store::{
    Database, JOBS, PENDING_ROLLUP, PERIODS, PeriodKey, RESULTS, ReadTables, StoreError,
};

const ROLL_EVERY: Duration = Duration::from_secs(5);
/// Old periods are deleted once an hour.
const ROLLS_PER_SWEEP: u64 = 720;
/// How long a report waits for the latest jobs to be counted.
const FRESH_WITHIN: Duration = Duration::from_millis(300);
/// A commit counts about this many results.
const RESULTS_PER_COMMIT: u64 = 50_000;
/// Besides its results, a job takes as long to count as this many of them.
const RESULTS_PER_JOB: u64 = 10;
/// The whole fleet's periods are stored as those of a user with this name.
const FLEET: &str = "";

#[derive(Clone)]
pub(crate) struct Rollup {
    leader: Leader,
    store: Database,
    /// Held from the reading of a period until its commit.
    lock: Arc<Mutex<()>>,
}

/// What is to be added to the stored periods, by their length and start in seconds, and their user.
#[derive(Default)]
struct Additions(BTreeMap<(u64, u64, String), Period>);

impl Rollup {
    pub(crate) fn new(leader: Leader, store: Database) -> Self {
        Self { leader, store, lock: Arc::default() }
    }

    pub(super) async fn run(self) {
        for roll in 1.. {
            sleep(ROLL_EVERY).await;
            let mut rolled = self.catch_up().await;
            if rolled.is_ok() && roll % ROLLS_PER_SWEEP == 0 {
                rolled = self.forget_old_periods().await;
            }
            if let Err(error) = rolled {
                return tracing::warn!("cannot roll history up: {error}");
            }
        }
    }

    /// Reports on the last `seconds` of one user's jobs, or of the whole fleet's.
    pub(crate) async fn report(&self, user: Option<&str>, seconds: u64) -> Result<Stats, ApiError> {
        let step = Resolution::reaching(seconds).ok_or_else(|| {
            ApiError::invalid("statistics go back five years at most (since_seconds)")
        })?;
        // This has a task of its own, so that a client that leaves cannot break it off before its commit.
        let rollup = self.clone();
        _ = timeout(FRESH_WITHIN, tokio::spawn(async move { rollup.catch_up().await })).await;

        let now = now_seconds();
        let first = step.start_of(now.saturating_sub(seconds));
        block_in_place(|| {
            let mut periods = Vec::new();
            for start in (first..=now).step_by(step.seconds as usize) {
                let key = period_key(step.seconds, start, user.unwrap_or(FLEET));
                periods.push(self.store.get(PERIODS, key)?.unwrap_or_default());
            }
            Ok(Stats::of(first, step, &periods))
        })
    }

    async fn catch_up(&self) -> Result<(), ApiError> {
        let _lock = self.lock.lock().await;
        let mut additions = Additions::default();
        let utilization = self.leader.ask(TakeUtilization {}).await?;
        if utilization != Period::default() {
            additions.add(now_seconds(), FLEET, &utilization);
        }
        let mut from = JobId(0);
        loop {
            let (rollup, is_last) =
                block_in_place(|| self.count_jobs(from, std::mem::take(&mut additions)))?;
            if rollup.jobs.is_empty() && rollup.periods.is_empty() {
                return Ok(());
            }
            from = rollup.jobs.last().copied().unwrap_or(from);
            self.leader.ask(rollup).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Counts as many queued jobs as fit one commit. Also returns whether those were all.
    fn count_jobs(
        &self,
        from: JobId,
        mut additions: Additions,
    ) -> Result<(SaveRollup, bool), StoreError> {
        let mut queue = self.store.up_from(PENDING_ROLLUP, from);
        let mut jobs = Vec::new();
        let mut results = 0;
        while results < RESULTS_PER_COMMIT
            && let Some(id) = queue.next()
        {
            let id = id?;
            jobs.push(id);
            let Some(job) = self.store.get(JOBS, id)? else { continue };
            let mut tally = JobTally::default();
            for row in self.store.rows_of(RESULTS, id, 0) {
                let row = row?;
                tally.add(row.zone(), &row.result);
            }
            let period = tally.finish(&job.user, job.kind, job.is_ok());
            let ended_seconds = job.ended_at.unwrap_or(job.created_at).as_ms() / 1000;
            additions.add(ended_seconds, FLEET, &period);
            additions.add(ended_seconds, &job.user, &period);
            results += RESULTS_PER_JOB + u64::from(job.hosts);
        }
        let mut periods = Vec::new();
        for ((length, start, user), addition) in additions.0 {
            let key = period_key(length, start, &user);
            let mut period = self.store.get(PERIODS, key)?.unwrap_or_default();
            period.absorb(&addition);
            periods.push((key, period));
        }
        Ok((SaveRollup { jobs, periods, oldest_kept: Vec::new() }, results < RESULTS_PER_COMMIT))
    }

    async fn forget_old_periods(&self) -> Result<(), ApiError> {
        // Periods age by the same time as jobs, which does not follow a clock that leaps ahead.
        let aged_until = (self.store.history()?.aged_until.as_ms() / 1000).min(now_seconds());
        let oldest = |step: Resolution| {
            (step.seconds, step.start_of(aged_until.saturating_sub(step.kept_seconds)))
        };
        let oldest_kept = Resolution::ALL.map(oldest).into();
        self.leader.ask(SaveRollup { jobs: Vec::new(), periods: Vec::new(), oldest_kept }).await
    }
}

impl Additions {
    /// Adds to the period of each length that has this time, unless that period is too old to keep.
    fn add(&mut self, time_seconds: u64, user: &str, addition: &Period) {
        for step in Resolution::ALL {
            if time_seconds + step.kept_seconds + step.seconds >= now_seconds() {
                let key = (step.seconds, step.start_of(time_seconds), user.into());
                self.0.entry(key).or_default().merge(addition);
            }
        }
    }
}

fn period_key(length_seconds: u64, start_seconds: u64, user: &str) -> PeriodKey {
    ((length_seconds, start_seconds), blake3::hash(user.as_bytes()))
}

fn now_seconds() -> u64 {
    covey_base::wall_time().as_ms() / 1000
}
