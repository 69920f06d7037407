//! Requests that submit a job or a flow, control it, or feed it its secrets and input.

use covey_api_types::{Affected, InputState, Recipients, Submitted};
use covey_hosts::Selection;
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_spec::{JobKind, MIN_BYTES_PER_SECOND, shorten};
use covey_types::format_size;

use crate::api::request::{
    AppendInput, CancelHosts, ControlJob, CutInput, EndpointMessage, ExchangeSeals, SetRate, Submit,
};
use crate::api::{AuditAction, JobControl};
use crate::context::Context;
use crate::error::ApiError;
use crate::flows::FlowOrigin;
use crate::hosts::{Selector, Viewer};
use crate::pauses;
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
    if let JobControl::Continue { pause } = &control {
        pauses::check_answer(state, id, pause.as_deref())?;
    }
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
        JobControl::Continue { .. } if is_flow => flows.resume(&mut env, id),
        JobControl::Continue { .. } => env.jobs.resume(env.cx, env.hosts, id),
    };
    let hosts = hosts.ok_or_else(|| pauses::not_paused(id))?;
    if hosts > 0 {
        let what = match control {
            JobControl::Cancel { .. } => "cancelled it",
            JobControl::Hold => "held it back",
            JobControl::Continue { .. } => "let it go on",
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

pub(super) fn cancel_hosts(
    state: &mut Subsystems,
    cx: &mut Context,
    CancelHosts { caller, job: id, set }: CancelHosts,
) -> Result<Affected, ApiError> {
    let Subsystems { hosts, jobs, .. } = state;
    let viewer = Viewer::new(&caller, &hosts.registry);
    let chosen = Selector::new(cx, &hosts.registry).select(&viewer, &Selection::of(&set))?;
    let reason =
        StopReason::cancelled(Reason::Cancelled, format!("cancelled by {}", caller.name()));
    let live = Vec::from_iter(jobs.within(id).map(|job| job.record().id));
    let count = live.into_iter().map(|job| jobs.cancel_on(cx, hosts, job, &chosen, &reason)).sum();
    if count > 0 {
        let detail = format!("cancelled it, on {count} hosts of {}", shorten(&set));
        cx.audit(caller.name(), AuditAction::Control, Some(id), &detail);
    }
    Ok(Affected { hosts: count })
}

pub(super) fn set_rate(
    state: &mut Subsystems,
    cx: &mut Context,
    SetRate { caller, job: id, bytes_per_second }: SetRate,
) -> Result<Affected, ApiError> {
    if bytes_per_second.is_some_and(|rate| rate < MIN_BYTES_PER_SECOND) {
        return Err(ApiError::invalid("the rate must be at least 1kB/s"));
    }
    let Subsystems { hosts, jobs, .. } = state;
    let is_transfer = |kind| matches!(kind, JobKind::Push | JobKind::Pull);
    let records = jobs.within(id).map(|job| job.record());
    let transfers = Vec::from_iter(
        records.filter(|it| is_transfer(it.kind) && !it.has_ended()).map(|it| it.id),
    );
    if transfers.is_empty() {
        return Err(ApiError::conflict(format!("job {id} has no push or pull running")));
    }
    for &job in &transfers {
        jobs.update_transfer(cx, hosts, job, |job, _| job.check_rate_can_change(hosts))
            .transpose()?;
    }
    let set =
        |job| jobs.update_transfer(cx, hosts, job, |job, cx| job.set_rate(cx, bytes_per_second));
    let count = transfers.into_iter().filter_map(set).sum();
    let detail = match bytes_per_second {
        Some(rate) => format!("limited it to {}/s", format_size(rate)),
        None => "lifted its rate limit".into(),
    };
    cx.audit(caller.name(), AuditAction::Control, Some(id), &detail);
    Ok(Affected { hosts: count })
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
