//! Requests that submit a job or a flow, control it, or feed it its secrets and input.

use covey_api_types::{Affected, InputState, Recipients, Submitted};
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_spec::JobKind;

use crate::api::request::{
    AppendInput, ControlJob, CutInput, EndpointMessage, ExchangeSeals, Submit,
};
use crate::api::{AuditAction, JobControl};
use crate::context::Context;
use crate::error::ApiError;
use crate::flows::FlowOrigin;
use crate::queries::input_state;
use crate::store::{FileRecord, input_of};
use crate::submit::{Origin, Submissions, submit_job};
use crate::subsystems::Subsystems;

pub(super) fn submit(
    state: &mut Subsystems,
    cx: &mut Context,
    request: Submit,
) -> Result<Submitted, ApiError> {
    let Submit { caller, request, idempotency_key, upload_error } = request;
    let key = idempotency_key.map(|key| Submissions::key(&caller, &key));
    if let Some(key) = key
        && let Some(first) = state.submissions.find(cx, key, &request)?
        && !request.dry_run
    {
        let awaits_approval = first.id.is_some_and(|id| state.awaits_approval(id));
        return Ok(Submitted {
            repeat: true,
            absent: None,
            queued: None,
            awaits_approval,
            ..first
        });
    }
    let (flows, mut env) = state.flows(cx);
    let answer = if request.kind() == JobKind::Flow {
        flows.submit(&mut env, &caller, &request, FlowOrigin::Api(key))?
    } else {
        submit_job(&mut env, &caller, &request, Origin::Api { submission: key, upload_error })?
    };
    if let Some(key) = key.filter(|_| !request.dry_run) {
        state.submissions.record(cx, key, &request, answer.clone());
    }
    Ok(answer)
}

pub(super) fn control(
    state: &mut Subsystems,
    cx: &mut Context,
    request: ControlJob,
) -> Result<Affected, ApiError> {
    let ControlJob { caller, job: id, control } = request;
    let (flows, mut env) = state.flows(cx);
    let is_flow = flows.get(id).is_some();
    let cancelled_by = format!("cancelled by {}", caller.name());
    let hosts = match control {
        JobControl::Cancel { force } if is_flow => {
            Some(flows.cancel(&mut env, id, &cancelled_by, force))
        }
        JobControl::Cancel { .. } => Some(env.jobs.cancel(
            env.cx,
            env.hosts,
            id,
            StopReason::cancelled(Reason::Cancelled, cancelled_by),
        )?),
        JobControl::Hold if is_flow => Some(flows.hold(&mut env, id)),
        JobControl::Hold => Some(env.jobs.hold(env.cx, env.hosts, id)),
        JobControl::Continue if is_flow => flows.resume(&mut env, id),
        JobControl::Continue => env.jobs.resume(env.cx, env.hosts, id),
    };
    let hosts = hosts.ok_or_else(|| ApiError::conflict(format!("job {id} is not paused")))?;
    if hosts > 0 {
        let what = match control {
            JobControl::Cancel { .. } => "cancelled it",
            JobControl::Hold => "held it back",
            JobControl::Continue => "let it go on",
        };
        cx.audit(
            caller.name(),
            AuditAction::Control,
            Some(id),
            &format!("{what}, on {hosts} hosts"),
        );
    }
    Ok(Affected { hosts })
}

pub(super) fn exchange_seals(
    state: &mut Subsystems,
    cx: &mut Context,
    request: ExchangeSeals,
) -> Result<Recipients, ApiError> {
    let ExchangeSeals { caller, job: id, batch } = request;
    let hosts = &state.hosts;
    let exchanged = state.jobs.update(cx, hosts, id, |job, cx| {
        if job.record().has_ended() {
            return Ok(Recipients::default());
        }
        if job.record().user != caller.name() {
            return Err(ApiError::forbidden(format!("only its submitter can seal for job {id}")));
        }
        job.exchange_seals(cx, hosts, batch)
    });
    exchanged.unwrap_or(Ok(Recipients::default()))
}

pub(super) fn endpoint_message(
    state: &mut Subsystems,
    cx: &mut Context,
    request: EndpointMessage,
) -> Result<(), ApiError> {
    let EndpointMessage { caller, job: id, message } = request;
    let hosts = &state.hosts;
    let handled = state.jobs.update_transfer(cx, hosts, id, |job, cx| {
        job.handle_endpoint_client(cx, hosts, &caller, message)
    });
    handled.unwrap_or_else(|| Err(ApiError::no_such_transfer(id)))
}

pub(super) fn append_input(
    state: &mut Subsystems,
    cx: &mut Context,
    request: AppendInput,
) -> Result<Option<InputState>, ApiError> {
    let AppendInput { job: id, offset, bytes, end } = request;
    match state
        .jobs
        .update_exec(cx, &state.hosts, id, |job, cx| job.append_input(cx, offset, &bytes, end))
    {
        Some(appended) => Ok(appended),
        None => input_state(state, cx, id).map(Some),
    }
}

pub(super) fn cut_input(
    state: &mut Subsystems,
    cx: &mut Context,
    request: CutInput,
) -> Result<InputState, ApiError> {
    let CutInput { job: id, reason, discard } = request;
    let before = input_state(state, cx, id)?;
    state.jobs.update_exec(cx, &state.hosts, id, |job, cx| job.cut_input(cx, reason));
    if discard && before.open {
        cx.stage(FileRecord::expired(input_of(id), before.bytes).put());
    }
    input_state(state, cx, id)
}
