//! Requests that change workloads, and the messages of their hosts.

use covey_api_types::{DeployRequest, Deployed, WorkloadInfo, WorkloadState};
use covey_types::HostId;
use covey_wire::FromWorkloads;

use crate::api::request::ControlWorkload;
use crate::api::{AuditAction, Caller, Effect, HostAnswer, Proposal};
use crate::context::Context;
use crate::deploys;
use crate::error::ApiError;
use crate::store::WorkloadChange;
use crate::subsystems::Subsystems;

pub(super) fn handle_message(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    message: FromWorkloads,
) {
    let (workloads, view) = state.workloads();
    match message {
        FromWorkloads::Report(report) => workloads.handle_report(cx, view, host, report),
        FromWorkloads::WantLease { request } => workloads.request_lease(cx, host, request),
        FromWorkloads::WatchNames => workloads.watch_names(cx, host),
        FromWorkloads::Log { id, chunk } => {
            cx.effect(Effect::HostAnswered { host, id, answer: HostAnswer::Log(chunk) })
        }
        FromWorkloads::Unknown => {}
    }
}

pub(super) fn deploy(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    request: &DeployRequest,
) -> Result<Deployed, ApiError> {
    let caller = &state.access.users.refreshed(caller)?;
    let change = deploys::read(&mut state.job_env(cx), caller, request)?;
    if request.dry_run {
        return Ok(deploys::check(&mut state.job_env(cx), caller, &change, true)?.answer);
    }
    make_or_propose(state, cx, caller, change)
}

pub(super) fn control(
    state: &mut Subsystems,
    cx: &mut Context,
    ControlWorkload { caller, name, control }: ControlWorkload,
) -> Result<Deployed, ApiError> {
    let caller = &state.access.users.refreshed(&caller)?;
    let change = deploys::change_for(state.workloads.catalog.find_own(caller, &name)?, control)?;
    make_or_propose(state, cx, caller, change)
}

/// Makes a change that a second person has approved, with its author's rights of the moment.
pub(super) fn make_approved(
    state: &mut Subsystems,
    cx: &mut Context,
    author: &str,
    change: &WorkloadChange,
) -> Result<(), ApiError> {
    let caller = Caller { user: state.access.users.active(author)?, key: None, via: None };
    let mut env = state.job_env(cx);
    let checked = deploys::check(&mut env, &caller, change, false)?;
    deploys::apply(&mut env, &caller, change, checked);
    Ok(())
}

pub(super) fn promote(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
    pause: Option<String>,
) -> Result<WorkloadInfo, ApiError> {
    let (workloads, view) = state.workloads();
    let workload = workloads.catalog.find_own(caller, name)?;
    if workload.state() != WorkloadState::Paused {
        return Err(ApiError::conflict(format!(
            "no update waits between two waves: {}",
            workload.describe().summary()
        )));
    }
    if pause.is_some() && pause != workload.describe().pause {
        return Err(ApiError::conflict(format!(
            "the update has gone on to another pause: {}",
            workload.describe().summary()
        )));
    }
    cx.audit(
        caller.name(),
        AuditAction::Control,
        None,
        &format!("promoted version {} of the workload {name}", workload.record().current),
    );
    workloads.promote(cx, view, workload.record().id);
    Ok(workloads.catalog.find_own(caller, name)?.describe())
}

pub(super) fn remove(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
) -> Result<WorkloadInfo, ApiError> {
    let (workloads, view) = state.workloads();
    let workload = workloads.catalog.find_own(caller, name)?;
    deploys::check_is_removable(workload)?;
    let info = workload.describe();
    workloads.remove(cx, view, workload.record().id)?;
    cx.audit(caller.name(), AuditAction::Change, None, &format!("removed the workload {name}"));
    Ok(info)
}

pub(super) fn make_or_propose(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    change: WorkloadChange,
) -> Result<Deployed, ApiError> {
    let checked = deploys::check(&mut state.job_env(cx), caller, &change, false)?;
    if !checked.needs_approval {
        return Ok(deploys::apply(&mut state.job_env(cx), caller, &change, checked));
    }
    let what = match &change {
        WorkloadChange::Version(new) => new.cause.clone(),
        WorkloadChange::RestartInstance { index, .. } => format!("restart of the instance {index}"),
        WorkloadChange::Stop { .. } => "stop".into(),
    };
    let detail = format!(
        "{what}: the workload {}{}",
        change.name(),
        deploys::audited_differences(&checked.answer)
    );
    let id = state.proposals.add(cx, caller.name(), Proposal::Workload(change))?;
    cx.audit(caller.name(), AuditAction::Propose, Some(id), &detail);
    Err(ApiError::awaiting_approval(id))
}
