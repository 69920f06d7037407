//! Routes by which the fleet is watched: its status, alerts, statistics and metrics.

use axum::body::Body;
use axum::extract::Query;
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{Alert, FleetStatus, Page, PastResult, Stats};
use covey_master_core::request::{CountFleet, ListAlerts, SumCapacity};
use covey_master_core::{ApiError, Caller, rfc3339};
use covey_spec::JobKind;
use covey_types::JobId;
use futures_util::stream;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::follow::append_line;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::paging::Paging;
use crate::http::responses::{Lines, Scrape};
use crate::raft::membership;
use crate::store::{Database, JOBS, RESULTS, ReadTables, StoreError};

const DAY_SECONDS: u64 = 86_400;
/// The most jobs and results, together, behind one part of an export.
const ROWS_PER_READ: usize = 2000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HistoryQuery {
    /// How far back to go. The default is a day.
    since_seconds: Option<u64>,
    /// Only this user's jobs. A caller without the right `audit` gets only their own.
    user: Option<String>,
}

impl HistoryQuery {
    fn seconds(&self) -> u64 {
        self.since_seconds.unwrap_or(DAY_SECONDS)
    }

    /// Returns whose jobs the caller gets, or `None` for everyone's.
    fn user_for(&self, caller: &Caller) -> Result<Option<String>, ApiError> {
        if caller.user.can(Ability::Audit) {
            return Ok(self.user.clone().filter(|it| !it.is_empty()));
        }
        let name = caller.name();
        if self.user.as_ref().is_some_and(|user| user != name) {
            return Err(ApiError::forbidden(format!(
                "{name} lacks the right `audit`, and sees no other user's history"
            )));
        }
        Ok(Some(name.into()))
    }
}

pub(crate) async fn status(
    context: Shared,
    Extension(caller): Authenticated,
) -> Answer<FleetStatus> {
    let counts = context.leader.ask(CountFleet { caller: caller.clone() }).await?;
    let masters = membership::describe(&context.node.replica)?;
    Ok(Json(FleetStatus {
        leader: context.node.name().into(),
        version: env!("CARGO_PKG_VERSION").into(),
        join: context.node.peers.own.contact.join.clone(),
        hosts: counts.hosts.online + counts.hosts.offline,
        online: counts.hosts.online,
        running_jobs: counts.running_jobs,
        masters: masters.len(),
        masters_online: masters.iter().filter(|it| it.online).count(),
        alerts: counts.firing_alerts,
        pending: counts.pending,
        relays: counts.relays.online + counts.relays.offline,
        relays_online: counts.relays.online,
        user: caller.name().into(),
        can: caller.user.rights.iter().flat_map(|it| &it.can).copied().collect(),
    }))
}

/// An alert is paged by a name like `firing hosts_down zone root`, so those that fire come first.
pub(crate) async fn alerts(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<Alert>> {
    let alerts = context.leader.ask(ListAlerts { caller }).await?;
    let state = |alert: &Alert| if alert.resolved.is_some() { "resolved" } else { "firing" };
    Ok(paging.page(alerts, |it| format!("{} {} {}", state(it), it.alert, it.subject)))
}

pub(crate) async fn metrics(context: Shared) -> Scrape {
    let leadership = crate::metrics::Leadership::Leads(context.leader.clone());
    Scrape(crate::metrics::collect(&context.node, leadership).await.into_text())
}

pub(crate) async fn stats(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<HistoryQuery>,
) -> Answer<Stats> {
    let user = query.user_for(&caller)?;
    let history = context.rollup.report(user.as_deref(), query.seconds()).await?;
    Ok(Json(Stats { capacity: context.leader.ask(SumCapacity { caller }).await?, ..history }))
}

/// Streams the results of the jobs that were submitted in the query's time, oldest first.
pub(crate) async fn export(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<HistoryQuery>,
) -> Result<Lines<PastResult>, HttpError> {
    let since = covey_base::wall_time().minus_ms(query.seconds().saturating_mul(1000));
    let export = Export {
        store: context.store.clone(),
        user: query.user_for(&caller)?,
        next: Some(ExportCursor { job: JobId::next(None, since, 0), result: 0 }),
        last: context.store.down_from(JOBS, JobId(u64::MAX)).next().transpose()?.map(|job| job.id),
    };
    let parts = stream::try_unfold(export, async |mut export| {
        Ok::<_, StoreError>(block_in_place(|| export.read())?.map(|lines| (lines, export)))
    });
    Ok(Lines::encoded(Body::from_stream(parts)))
}

struct Export {
    store: Database,
    user: Option<String>,
    /// `None` once all has been read.
    next: Option<ExportCursor>,
    /// The newest job when the export began.
    last: Option<JobId>,
}

struct ExportCursor {
    job: JobId,
    /// The number of the job's first result that has not been read.
    result: u32,
}

impl Export {
    fn read(&mut self) -> Result<Option<Vec<u8>>, StoreError> {
        let Some(start) = self.next.take() else { return Ok(None) };
        let mut lines = Vec::new();
        let mut rows = 0;
        'jobs: for job in self.store.up_from(JOBS, start.job) {
            let job = job?;
            if Some(job.id) > self.last {
                break;
            }
            let first = if job.id == start.job { start.result } else { 0 };
            rows += 1;
            if rows >= ROWS_PER_READ {
                self.next = Some(ExportCursor { job: job.id, result: first });
                break;
            }
            if job.kind == JobKind::Flow || self.user.as_ref().is_some_and(|it| *it != job.user) {
                continue;
            }
            for (number, row) in (first..).zip(self.store.rows_of(RESULTS, job.id, first)) {
                rows += 1;
                if rows > ROWS_PER_READ {
                    self.next = Some(ExportCursor { job: job.id, result: number });
                    break 'jobs;
                }
                let row = row?;
                let result = PastResult {
                    job: job.id,
                    created: rfc3339(job.created_at),
                    user: job.user.clone(),
                    kind: job.kind,
                    description: job.description.clone(),
                    step_of: job.step_of,
                    zone: row.zone().into(),
                    result: row.result,
                };
                append_line(&mut lines, &result);
            }
        }
        Ok(Some(lines))
    }
}
