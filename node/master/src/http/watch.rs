//! Routes by which the fleet is watched: its status, alerts, statistics and metrics.

use axum::body::Body;
use axum::extract::Query;
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{Alert, FleetStatus, Page, PastResult, Stats};
use covey_base::unix_ms;
use covey_spec::JobKind;
use covey_types::JobId;
use futures_util::stream;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::answers::{Lines, Scrape};
use super::paging::Paging;
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::{Caller, timestamp};
use crate::follow::append_line;
use crate::store::{JOBS, RESULTS, State};

const DAY_SECONDS: u64 = 86_400;
/// Jobs and results together.
const ROWS_A_READ: usize = 2000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HistoryQuery {
    /// How far back to go. The default is a day.
    since_seconds: Option<u64>,
    /// Only this user's jobs. Those without the right `audit` get only their own.
    user: Option<String>,
}

impl HistoryQuery {
    fn settle(self, caller: &Caller) -> Result<(u64, Option<String>), Failure> {
        let user = match self.user {
            user if caller.user.can(Ability::Audit) => user.filter(|it| !it.is_empty()),
            Some(other) if other != caller.name() => {
                return Err(Failure::Forbidden(format!(
                    "{} lacks the right `audit`, and sees no other user's history",
                    caller.name()
                )));
            }
            _ => Some(caller.name().into()),
        };
        Ok((self.since_seconds.unwrap_or(DAY_SECONDS), user))
    }
}

pub(super) async fn status(context: Shared, Extension(caller): Who) -> Answer<FleetStatus> {
    context.mailbox.read(move |fleet| fleet.status(&caller)).await.map(Json)
}

/// An alert's name is like `firing hosts_down zone root`, so those that fire come first.
pub(super) async fn alerts(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Page<Alert>> {
    let alerts =
        context.mailbox.read(move |fleet| Ok(fleet.alerts(&caller).cloned().collect())).await?;
    let state = |alert: &Alert| if alert.resolved.is_some() { "resolved" } else { "firing" };
    Ok(paging.page(alerts, |it| format!("{} {} {}", state(it), it.alert, it.subject)))
}

pub(super) async fn metrics(context: Shared) -> Scrape {
    Scrape(context.master.metrics().await.into_text())
}

pub(super) async fn stats(
    context: Shared,
    Extension(caller): Who,
    Query(query): Query<HistoryQuery>,
) -> Answer<Stats> {
    let (seconds, user) = query.settle(&caller)?;
    context.roller.report(user.as_deref(), seconds).await.map(Json)
}

/// Oldest first, of the jobs that were submitted in that time.
pub(super) async fn export(
    context: Shared,
    Extension(caller): Who,
    Query(query): Query<HistoryQuery>,
) -> Result<Lines<PastResult>, Failure> {
    let ((seconds, user), state, now) = (query.settle(&caller)?, context.state.clone(), unix_ms());
    let next = (JobId::next(None, now.saturating_sub(seconds.saturating_mul(1000)), 0), 0);
    let last = state.down_from(JOBS, JobId(u64::MAX)).next().transpose()?.map(|job| job.id);
    let export = Export { state, user, next: Some(next), last };
    let parts = stream::try_unfold(export, async |mut export| {
        Ok::<_, Failure>(block_in_place(|| export.read())?.map(|lines| (lines, export)))
    });
    Ok(Lines::encoded(Body::from_stream(parts), false))
}

struct Export {
    state: State,
    user: Option<String>,
    /// A job, and the number of one of its results.
    next: Option<(JobId, u32)>,
    /// The newest job when it began.
    last: Option<JobId>,
}

impl Export {
    fn read(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let Some((first, skipped)) = self.next.take() else { return Ok(None) };
        let (mut lines, mut rows) = (Vec::new(), 0);
        for job in self.state.up_from(JOBS, first) {
            let job = job?;
            let from = if job.id == first { skipped } else { 0 };
            let is_wanted =
                job.kind != JobKind::Flow && self.user.as_ref().is_none_or(|it| *it == job.user);
            rows += 1;
            match rows {
                _ if Some(job.id) > self.last => break,
                ROWS_A_READ.. => self.next = Some((job.id, from)),
                _ if !is_wanted => continue,
                _ => {}
            }
            for (number, row) in (from..).zip(self.state.rows_of(RESULTS, job.id, from)) {
                rows += 1;
                if rows > ROWS_A_READ {
                    self.next = Some((job.id, number));
                    break;
                }
                let row = row?;
                append_line(
                    &mut lines,
                    &PastResult {
                        job: job.id,
                        created: timestamp(job.created_ms),
                        user: job.user.clone(),
                        kind: job.kind,
                        description: job.description.clone(),
                        step_of: job.step_of,
                        zone: row.zone().into(),
                        result: row.result,
                    },
                );
            }
            if self.next.is_some() {
                break;
            }
        }
        Ok(Some(lines))
    }
}
