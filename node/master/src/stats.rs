//! Rolls ended jobs up into periods, and reads those. A job leaves the queue in the commit that counts it,
//! so it counts once, whichever master leads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use covey_base::unix_ms;
use covey_stats::{JobTally, Period, Resolution, Stats};
use covey_types::JobId;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::Failure;
use crate::fleet::Mailbox;
use crate::store::{Change, HISTORY, JOBS, PERIODS, RESULTS, State, UNROLLED};

const ROLL_EVERY: Duration = Duration::from_secs(5);
const ROLLS_A_SWEEP: u64 = 720;
/// How long a report waits for the latest jobs to be counted.
const FRESH_WITHIN: Duration = Duration::from_millis(300);
/// In results. A job itself costs as much as ten.
const WORK_A_COMMIT: u64 = 50_000;
/// In place of a user.
const FLEET: &str = "";

/// By length, start and user.
type Fresh = BTreeMap<(u64, u64, String), Period>;

#[derive(Clone)]
pub(crate) struct Roller {
    mailbox: Mailbox,
    state: State,
    /// Held from reading a period until its commit.
    turn: Arc<Mutex<()>>,
}

impl Roller {
    pub(crate) fn new(mailbox: Mailbox, state: State) -> Self {
        Self { mailbox, state, turn: Arc::default() }
    }

    /// Runs until the lead ends.
    pub(crate) async fn keep_up(self) {
        for roll in 1.. {
            tokio::time::sleep(ROLL_EVERY).await;
            if let Err(error) = self.clone().catch_up(roll % ROLLS_A_SWEEP == 0).await {
                return tracing::warn!("cannot roll history up: {error}");
            }
        }
    }

    /// Of one user's jobs, or of the whole fleet.
    pub(crate) async fn report(&self, user: Option<&str>, seconds: u64) -> Result<Stats, Failure> {
        let step = Resolution::reaching(seconds).ok_or_else(|| {
            Failure::Invalid("statistics go back five years at most (since_seconds)".into())
        })?;
        // On a task of its own, so that no client that leaves can break it off before its commit.
        _ = tokio::time::timeout(FRESH_WITHIN, tokio::spawn(self.clone().catch_up(false))).await;
        let (now, whose) = (unix_ms() / 1000, blake3::hash(user.unwrap_or(FLEET).as_bytes()));
        let first = step.start_of(now.saturating_sub(seconds));
        block_in_place(|| {
            let read = |start| {
                Ok(self.state.get(PERIODS, ((step.seconds, start), whose))?.unwrap_or_default())
            };
            let periods = (first..=now)
                .step_by(step.seconds as usize)
                .map(read)
                .collect::<anyhow::Result<Vec<_>>>()?;
            Ok(Stats::of(first, step, &periods))
        })
    }

    async fn catch_up(self, sweeps: bool) -> Result<(), Failure> {
        let (_turn, now, mut fresh) = (self.turn.lock().await, unix_ms() / 1000, Fresh::new());
        let strains = self.mailbox.read(|fleet| Ok(fleet.take_strains())).await?;
        if strains != Period::default() {
            add(&mut fresh, now, &[FLEET], &strains);
        }
        // Old periods go by the same time as old jobs, which does not follow a clock that leaps ahead.
        let aged_until =
            self.state.get(HISTORY, ())?.map_or(0, |it| it.aged_until_ms / 1000).min(now);
        let oldest = |step: Resolution| {
            (step.seconds, step.start_of(aged_until.saturating_sub(step.kept_seconds)))
        };
        let mut changes = Vec::from_iter(
            Resolution::ALL
                .into_iter()
                .filter(|_| sweeps)
                .map(|step| PERIODS.clear((step.seconds, 0), oldest(step))),
        );
        let mut from = JobId(0);
        loop {
            let is_more =
                block_in_place(|| self.roll(&mut from, std::mem::take(&mut fresh), &mut changes))?;
            if !changes.is_empty() {
                let changes = std::mem::take(&mut changes);
                self.mailbox.change(|fleet| fleet.stage(changes)).await?;
            }
            if !is_more {
                return Ok(());
            }
        }
    }

    /// Says whether more jobs may wait.
    fn roll(
        &self,
        from: &mut JobId,
        mut fresh: Fresh,
        changes: &mut Vec<Change>,
    ) -> anyhow::Result<bool> {
        let (mut queue, mut work) = (self.state.up_from(UNROLLED, *from), 0);
        while work < WORK_A_COMMIT
            && let Some(id) = queue.next()
        {
            *from = id?;
            changes.push(UNROLLED.delete(*from));
            let Some(job) = self.state.get(JOBS, *from)? else { continue };
            let mut tally = JobTally::default();
            self.state
                .rows_of(RESULTS, job.id, 0)
                .try_for_each(|row| row.map(|it| tally.add(it.zone(), &it.result)))?;
            add(
                &mut fresh,
                job.ended_ms.unwrap_or(job.created_ms) / 1000,
                &[FLEET, &job.user],
                &tally.finish(&job.user, job.kind, job.is_ok()),
            );
            work += 10 + u64::from(job.hosts);
        }
        for ((length, start, user), more) in fresh {
            let key = ((length, start), blake3::hash(user.as_bytes()));
            let mut period = self.state.get(PERIODS, key)?.unwrap_or_default();
            period.absorb(&more);
            changes.push(PERIODS.put(key, &period));
        }
        Ok(work >= WORK_A_COMMIT)
    }
}

fn add(fresh: &mut Fresh, time: u64, users: &[&str], more: &Period) {
    let is_kept = |step: &Resolution| time + step.kept_seconds + step.seconds >= unix_ms() / 1000;
    for step in Resolution::ALL.into_iter().filter(is_kept) {
        for &user in users {
            fresh.entry((step.seconds, step.start_of(time), user.into())).or_default().merge(more);
        }
    }
}
