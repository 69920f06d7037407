//! Routes that list, show and control jobs.

use std::collections::BTreeSet;

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{Affected, JobInfo, JobKind, JobSettings, Page};
use covey_master_core::request::{CancelHosts, ControlJob, PausedJobs, SetRate, ShowJob};
use covey_master_core::{ApiError, JobControl, rfc3339};
use covey_types::{HostId, JobId};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::json_body::JsonBody;
use crate::store::{Approval, JOBS, JobRecord, LOST, REQUESTS, ReadTables, left_out_hosts};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// A page ends after this many jobs, however few of them are the caller's.
const MAX_LOOKED_AT: usize = 20_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListQuery {
    /// The `next` of the page before, which may have been short or empty.
    after: Option<JobId>,
    /// At most 1,000. The default is 100.
    limit: Option<usize>,
    user: Option<String>,
    kind: Option<JobKind>,
    state: Option<JobState>,
    /// Only the jobs with this text in their description.
    search: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum JobState {
    Running,
    Ok,
    NotOk,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CancelQuery {
    /// Also stops a flow's `finally`.
    #[serde(default)]
    force: bool,
    /// Stops the job, or a flow's running steps, only on the hosts of this set.
    hosts: Option<String>,
}

impl ListQuery {
    fn wants(&self, job: &JobRecord) -> bool {
        let state = match job.summary {
            None => JobState::Running,
            Some(_) if job.is_ok() => JobState::Ok,
            Some(_) => JobState::NotOk,
        };
        job.step_of.is_none()
            && self.user.as_ref().is_none_or(|it| *it == job.user)
            && self.kind.is_none_or(|it| it == job.kind)
            && self.state.is_none_or(|it| it == state)
            && self.search.as_ref().is_none_or(|it| job.description.contains(it))
    }
}

/// Lists the newest job first.
pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<ListQuery>,
) -> Answer<Page<JobInfo>> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE);
    let from = JobId(query.after.map_or(u64::MAX, |after| after.0.saturating_sub(1)));
    let mut page = Page { items: Vec::new(), next: None };
    let mut last = None::<JobId>;
    for (looked_at, job) in context.store.down_from(JOBS, from).enumerate() {
        if page.items.len() == limit || looked_at == MAX_LOOKED_AT {
            page.next = last.map(String::from);
            break;
        }
        let job = job?;
        last = Some(job.id);
        if query.wants(&job) && caller.owns(&job.user) {
            page.items.push(describe(job));
        }
    }
    let jobs = page.items.iter().map(|job| job.id).collect();
    let paused = context.leader.ask(PausedJobs { jobs }).await?;
    for job in &mut page.items {
        job.paused = paused.contains(&job.id);
    }
    Ok(Json(page))
}

pub(crate) async fn show(context: Shared, Path(id): Path<JobId>) -> Answer<JobInfo> {
    let live = context.leader.ask(ShowJob { job: id }).await?;
    let mut job = describe(context.store.job(id)?);
    for lost in context.store.rows_of(LOST, id, HostId(0)) {
        job.late_results.extend(lost?.late);
    }
    if let Some(request) = context.store.get(REQUESTS, id)? {
        if request.parse().is_ok_and(|it| it.as_exec().is_some_and(|exec| exec.has_input())) {
            job.input = Some(live.input);
        }
        job.request = Some(request.to_json());
    }
    if job.summary.is_none() {
        job.running = live.running;
        job.waiting = live.waiting;
        job.waiting_for = live.waiting_for;
        job.progress = live.progress;
        job.paused = live.is_paused;
    }
    if job.kind != JobKind::Flow || job.summary.is_some() {
        let left_out = block_in_place(|| left_out_hosts(&context.store, id))?;
        let sets = BTreeSet::from_iter(left_out.into_iter().map(|(_, hosts)| hosts.set));
        if !sets.is_empty() {
            job.left_out = Some(Vec::from_iter(sets).join(","));
        }
    }
    Ok(Json(job))
}

pub(crate) async fn cancel(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
    Query(CancelQuery { force, hosts }): Query<CancelQuery>,
) -> Answer<Affected> {
    match hosts {
        Some(_) if force => {
            Err(ApiError::invalid("force stops a whole flow, and takes no hosts").into())
        }
        Some(set) => context.answer(CancelHosts { caller, job, set }).await,
        None => {
            context.answer(ControlJob { caller, job, control: JobControl::Cancel { force } }).await
        }
    }
}

pub(crate) async fn set(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
    JsonBody(JobSettings { bytes_per_second }): JsonBody<JobSettings>,
) -> Answer<Affected> {
    context.answer(SetRate { caller, job, bytes_per_second }).await
}

pub(crate) async fn hold(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
) -> Answer<Affected> {
    context.answer(ControlJob { caller, job, control: JobControl::Hold }).await
}

pub(crate) async fn resume(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
) -> Answer<Affected> {
    context.answer(ControlJob { caller, job, control: JobControl::Continue }).await
}

/// Fills in only what the job's record shows.
fn describe(job: JobRecord) -> JobInfo {
    JobInfo {
        ok: job.summary.map(|_| job.is_ok()),
        awaits_approval: job.awaits_approval(),
        approved_by: if let Some(Approval::By(name)) = job.approval { Some(name) } else { None },
        id: job.id,
        kind: job.kind,
        description: job.description,
        user: job.user,
        created: rfc3339(job.created_at),
        hosts: job.hosts,
        summary: job.summary,
        flow_outcome: job.flow_outcome,
        resumes: job.resumes,
        step_of: job.step_of,
        paused: false,
        running: None,
        waiting: None,
        waiting_for: Vec::new(),
        left_out: None,
        progress: None,
        input: None,
        request: None,
        late_results: Vec::new(),
    }
}
