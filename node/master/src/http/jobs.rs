//! Routes that submit, show and stop jobs.

use std::collections::BTreeSet;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::{Extension, Json};
use covey_api::{Affected, JobInfo, JobKind, JobRequest, Page, RetryRequest, Submitted};
use covey_report::Status;
use covey_rollout::StopReason;
use covey_types::{HostId, JobId};
use covey_wire::FromEndpoint;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::task::block_in_place;

use super::answers::{Created, Started};
use super::body::Given;
use super::openapi::{Input, Operation};
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::{Caller, Fleet, timestamp};
use crate::store::{Approval, JOBS, JobRecord, LOST, REQUESTS};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// A page ends after this many jobs, however few of them are the caller's.
const MAX_LOOKED_AT: usize = 20_000;

pub(super) struct IdempotencyKey(Option<Vec<u8>>);

impl<S: Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        match parts.headers.get("idempotency-key") {
            // Scripts send an empty key by way of an unset variable, and must not all share one job.
            Some(key) if key.is_empty() => {
                Err(Failure::Invalid("the idempotency key is empty".into()))
            }
            key => Ok(Self(key.map(|it| it.as_bytes().into()))),
        }
    }
}

impl Input for IdempotencyKey {
    fn describe(operation: &mut Operation) {
        let (schema, description) = (
            json!({"type": "string", "minLength": 1}),
            "A repeat with the same key gives the first job.",
        );
        operation.takes(json!({"name": "Idempotency-Key", "in": "header", "schema": schema, "description": description}));
    }
}

pub(super) async fn retry(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
    IdempotencyKey(key): IdempotencyKey,
    Given(request): Given<RetryRequest>,
) -> Result<Created<Submitted>, Failure> {
    context
        .mailbox
        .write(move |fleet| fleet.retry(&caller, id, request, key.as_deref()))
        .await
        .map(Created)
}

pub(super) async fn submit(
    context: Shared,
    Extension(caller): Who,
    IdempotencyKey(key): IdempotencyKey,
    Given(mut request): Given<JobRequest>,
) -> Result<Started, Failure> {
    let (secrets, submitter) = (request.take_secrets()?, caller.clone());
    if secrets.is_some() && request.kind() == JobKind::Flow {
        return Err(Failure::Invalid(
            "the master keeps no secret for later steps; a flow's client seals them step by step"
                .into(),
        ));
    }
    context.mailbox.wait_for_facts(&request.selection.filters).await?;
    let answer = context
        .mailbox
        .write(move |fleet| fleet.submit(&submitter, &request, key.as_deref()))
        .await?;
    if let Some((id, secrets)) = answer.id.zip(secrets) {
        super::seals::seal_for(&context.mailbox, &caller, id, &secrets).await?;
    }
    Ok(Started(answer))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    /// The `next` of the page before, which may have been short or empty.
    after: Option<JobId>,
    /// At most 1,000. The default is 100.
    limit: Option<usize>,
    user: Option<String>,
    kind: Option<JobKind>,
    state: Option<JobState>,
    /// Only those with this text in their description.
    search: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum JobState {
    Running,
    Ok,
    NotOk,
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

/// Newest first.
pub(super) async fn list(
    context: Shared,
    Extension(caller): Who,
    Query(query): Query<ListQuery>,
) -> Answer<Page<JobInfo>> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE);
    let from = JobId(query.after.map_or(u64::MAX, |after| after.0.saturating_sub(1)));
    let (mut items, mut next, mut last) = (Vec::new(), None, None::<JobId>);
    for (looked_at, job) in context.state.down_from(JOBS, from).enumerate() {
        if items.len() == limit || looked_at == MAX_LOOKED_AT {
            next = last.map(String::from);
            break;
        }
        let job = job?;
        last = Some(job.id);
        items.extend((query.wants(&job) && caller.owns(&job.user)).then(|| describe(job)));
    }
    mark_paused(&context, &mut items).await?;
    Ok(Json(Page { items, next }))
}

pub(super) async fn show(context: Shared, Path(id): Path<JobId>) -> Answer<JobInfo> {
    let live = move |fleet: &mut Fleet| {
        Ok((fleet.open_hosts(id), fleet.waiting_hosts(id), fleet.input_state(id)))
    };
    let (open_hosts, waiting_for, input) = context.mailbox.read(live).await?;
    let mut job = describe(context.state.job(id)?);
    for lost in context.state.rows_of(LOST, id, HostId(0)) {
        job.late_results.extend(lost?.late);
    }
    if let Some(request) = context.state.get(REQUESTS, id)? {
        job.input = request
            .parse()
            .is_ok_and(|it| it.as_exec().is_some_and(|exec| exec.has_input()))
            .then_some(input);
        job.request = Some(request.to_json());
    }
    if job.summary.is_none() {
        [job.running, job.waiting] = open_hosts;
        job.waiting_for = waiting_for;
    }
    if job.kind != JobKind::Flow || job.summary.is_some() {
        let sets = block_in_place(|| context.state.left_out(id))?.into_iter().map(|(_, it)| it.set);
        let sets = Vec::from_iter(BTreeSet::from_iter(sets));
        job.left_out = (!sets.is_empty()).then(|| sets.join(","));
    }
    mark_paused(&context, std::slice::from_mut(&mut job)).await?;
    Ok(Json(job))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CancelQuery {
    /// Also stops a flow's `finally`.
    #[serde(default)]
    force: bool,
}

pub(super) async fn cancel(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
    Query(CancelQuery { force }): Query<CancelQuery>,
) -> Answer<Affected> {
    let error = format!("cancelled by {}", caller.name());
    let halt = StopReason { status: Status::Cancelled, error, discard: false };
    let cancel = move |fleet: &mut Fleet| Ok(fleet.cancel(id, halt, force)?);
    steer(context, caller, id, "cancelled it", cancel).await
}

pub(super) async fn hold(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Affected> {
    steer(context, caller, id, "held it back", move |fleet| Ok(fleet.hold(id))).await
}

pub(super) async fn resume(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Affected> {
    let not_paused = move || Failure::Conflict(format!("job {id} is not paused"));
    steer(context, caller, id, "let it go on", move |fleet| fleet.resume(id).ok_or_else(not_paused))
        .await
}

/// `act` says on how many hosts it has acted.
async fn steer(
    context: Shared,
    caller: Caller,
    id: JobId,
    what: &'static str,
    act: impl FnOnce(&mut Fleet) -> Result<usize, Failure> + Send + 'static,
) -> Answer<Affected> {
    let write = move |fleet: &mut Fleet| {
        let hosts = act(fleet)?;
        (hosts > 0).then(|| {
            fleet.audit(caller.name(), "steer", Some(id), &format!("{what}, on {hosts} hosts"))
        });
        Ok(Json(Affected { hosts }))
    };
    context.mailbox.write(write).await
}

pub(super) async fn hear_end(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
    Given(news): Given<FromEndpoint>,
) -> Answer<()> {
    context.mailbox.write(move |fleet| fleet.hear_client(id, &caller, news)).await.map(Json)
}

async fn mark_paused(context: &Shared, jobs: &mut [JobInfo]) -> Result<(), Failure> {
    let paused = context.mailbox.read(|fleet| Ok(fleet.paused_jobs())).await?;
    jobs.iter_mut().for_each(|job| job.paused = paused.contains(&job.id));
    Ok(())
}

fn describe(job: JobRecord) -> JobInfo {
    let ok = job.summary.map(|_| job.is_ok());
    let JobRecord {
        id,
        kind,
        description,
        user,
        hosts,
        summary,
        approval,
        step_of,
        resumes,
        verdict,
        ..
    } = job;
    let created = timestamp(job.created_ms);
    JobInfo {
        id,
        kind,
        description,
        user,
        created,
        hosts,
        summary,
        ok,
        verdict,
        resumes,
        step_of,
        paused: false,
        awaits_approval: summary.is_none() && approval == Some(Approval::Awaited),
        approved_by: if let Some(Approval::By(name)) = approval { Some(name) } else { None },
        running: None,
        waiting: None,
        waiting_for: Vec::new(),
        left_out: None,
        input: None,
        request: None,
        late_results: Vec::new(),
    }
}
