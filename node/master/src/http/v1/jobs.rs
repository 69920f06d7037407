//! Routes that list, show and control jobs.

use std::collections::BTreeSet;

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{Affected, JobInfo, JobKind, JobSettings, JobState, Page, TerminalRoute};
use covey_master_core::request::{
    CancelHosts, ControlJob, NameHostsInHistory, PausedJobs, RouteToTerminal, SetRate, ShowJob,
};
use covey_master_core::{ApiError, JobControl, find_job, rfc3339};
use covey_report::Reason;
use covey_types::{HostId, JobId, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Download;
use crate::store::{
    Approval, FileId, JobFilter, JobRecord, LOST, REQUESTS, ReadTables, SearchWords, StoreError,
    left_out_hosts, usable_file,
};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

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
    /// Only the jobs on a host of this set, and a flow's steps in place of the flow. A ping that has ended is on no host.
    hosts: Option<String>,
    /// Only the jobs that had not ended before this Unix time, in milliseconds.
    since_ms: Option<u64>,
    /// Only the jobs that were submitted at this Unix time, in milliseconds, or earlier.
    until_ms: Option<u64>,
    /// Only the jobs that have each of these words in their id, user or description, in any case.
    search: Option<String>,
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ContinueQuery {
    /// The job's `pause`. If the job has gone on from that pause, the answer is a 409. Only the first request to continue a job may leave this out.
    pause: Option<String>,
}

/// Lists the newest job first.
pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<ListQuery>,
) -> Answer<Page<JobInfo>> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE);
    let ListQuery { after, user, kind, state, hosts, since_ms, until_ms, search, .. } = query;
    if user.as_ref().is_some_and(|user| !caller.owns(user)) {
        return Ok(Json(Page { items: Vec::new(), next: None }));
    }
    let user = user.or_else(|| (!caller.user.can(Ability::Admin)).then(|| caller.name().into()));
    let hosts = match hosts {
        Some(set) => Some(
            context
                .leader
                .ask(NameHostsInHistory { caller: Some(caller), set })
                .await?
                .into_keys()
                .collect(),
        ),
        None => None,
    };
    let [since, until] = [since_ms, until_ms].map(|ms| ms.map(Timestamp::from_ms));
    let filter = JobFilter {
        hosts,
        user,
        kind,
        state,
        since,
        until,
        words: SearchWords::new(search.as_deref()),
    };
    let found = block_in_place(|| filter.search(&context.store, after, limit))?;
    let with_results = |job| {
        Ok(JobInfo { on_hosts: filter.results_on_hosts(&context.store, &job)?, ..describe(job) })
    };
    let mut page = Page {
        items: block_in_place(|| {
            found.items.into_iter().map(with_results).collect::<Result<_, StoreError>>()
        })?,
        next: found.next.map(String::from),
    };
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
        job.out_of_contact = live.out_of_contact;
        job.waiting = live.waiting;
        job.waiting_for = live.waiting_for;
        job.progress = live.progress;
        job.paused = live.pause.is_some();
        job.pause = live.pause;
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

pub(crate) async fn find(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Answer<JobId> {
    let reference = reference.parse().map_err(ApiError::invalid)?;
    Ok(Json(block_in_place(|| find_job(&context.store, reference, Some(&caller)))?))
}

pub(crate) async fn script(
    context: Shared,
    Path((id, file)): Path<(JobId, String)>,
) -> Result<Download, HttpError> {
    let request = context.store.get(REQUESTS, id)?.and_then(|request| request.parse().ok());
    let is_own = request.is_some_and(|request| {
        request.as_exec().and_then(|exec| exec.script.as_ref()).is_some_and(|own| own.id == file)
    });
    let script = FileId::from_hex(&file).ok().filter(|_| is_own);
    let script = script.ok_or_else(|| {
        ApiError::not_found(format!("job {id} has no script with the id {file:?}"))
    })?;
    let forgotten = || {
        ApiError::not_found(format!(
            "the script of job {id} is no longer kept; its BLAKE3 is {file}"
        ))
    };
    let size_bytes = usable_file(&context.store, script)?.ok_or_else(forgotten)?.size_bytes;
    Ok(Download::of_stored(context.store.clone(), script, size_bytes))
}

pub(crate) async fn terminal(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
) -> Answer<TerminalRoute> {
    context.answer(RouteToTerminal { caller, job }).await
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
    Query(ContinueQuery { pause }): Query<ContinueQuery>,
) -> Answer<Affected> {
    context.answer(ControlJob { caller, job, control: JobControl::Continue { pause } }).await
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
        on_hosts: None,
        flow_outcome: job.flow_outcome,
        resumes: job.resumes,
        step_of: job.step_of,
        paused: false,
        pause: None,
        retry_of: job.retry_of,
        retried_by: job.retried_by.into_iter().chain(job.resumed_by).collect(),
        rejection: job.stop.filter(|it| it.code == Some(Reason::Rejected)).map(|it| it.error),
        running: None,
        out_of_contact: None,
        waiting: None,
        waiting_for: Vec::new(),
        left_out: None,
        progress: None,
        input: None,
        request: None,
        late_results: Vec::new(),
    }
}
