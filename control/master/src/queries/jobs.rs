//! What the store does not show of a job, and the requests of the clients that follow or serve one.

use std::collections::BTreeSet;

use covey_api_types::{InputState, TerminalRoute};
use covey_hosts::Selection;
use covey_report::TransferProgress;
use covey_spec::JobSpec;
use covey_types::{JobId, cbor};
use covey_wire::Ticket;
use covey_wire::tree::MASTER;

use crate::api::request::{AttachEndpoint, FollowJob};
use crate::api::{Caller, FollowStart, JobUpdate, LiveJob, OpenInput};
use crate::config::Statement;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Routes, Selector, Viewer};
use crate::jobs::{Job, closed_input};
use crate::pauses;
use crate::store::{JOBS, ReadTables};
use crate::subsystems::Subsystems;

pub(super) fn show(state: &Subsystems, cx: &Context, id: JobId) -> Result<LiveJob, ApiError> {
    let (mut running, mut waiting, mut out_of_contact) = (None, None, None);
    if let Some(rollout) = state.jobs.get(id).map(Job::rollout) {
        let (queued, started): (Vec<_>, Vec<_>) =
            rollout.running().partition(|&host| rollout.is_queued(host));
        out_of_contact = state.hosts.fold(
            started.iter().copied().filter(|&host| host != MASTER && !state.hosts.is_online(host)),
        );
        running = state.hosts.fold(started);
        waiting = state.hosts.fold(rollout.waiting().chain(queued));
    }
    let waiting_for = state.jobs.explain_waiting(cx, &state.hosts, id);
    Ok(LiveJob {
        running,
        waiting,
        waiting_for,
        out_of_contact,
        progress: state.jobs.within(id).filter_map(Job::progress).reduce(TransferProgress::plus),
        input: input_state(state, cx, id)?,
        pause: pauses::name_of(state, id),
    })
}

pub(super) fn follow(
    state: &Subsystems,
    cx: &mut Context,
    request: FollowJob,
) -> Result<FollowStart, ApiError> {
    let FollowJob { job: id, hosts, names, with_output } = request;
    let registry = &state.hosts.registry;
    let select = |(caller, set): (Caller, String)| {
        Selector::new(cx, registry).select(&Viewer::new(&caller, registry), &Selection::of(set))
    };
    Ok(FollowStart {
        is_live: state.jobs.get(id).is_some() || state.flows.get(id).is_some(),
        paused: state.jobs.get(id).and_then(Job::published_pause),
        hosts: hosts.map(select).transpose()?.map(BTreeSet::from_iter),
        named: names.iter().map(|name| registry.named(name)).collect(),
        output: if with_output { live_output(state, id) } else { Vec::new() },
    })
}

pub(super) fn live_output(state: &Subsystems, id: JobId) -> Vec<JobUpdate> {
    state.jobs.get(id).map(|job| job.live_output(&state.hosts)).unwrap_or_default()
}

pub(super) fn attach_endpoint(
    state: &mut Subsystems,
    cx: &mut Context,
    request: AttachEndpoint,
) -> Result<(), ApiError> {
    let AttachEndpoint { caller, job: id, client } = request;
    let hosts = &state.hosts;
    let attached = state
        .jobs
        .update_transfer(cx, hosts, id, |job, cx| job.attach_client(cx, hosts, &caller, client));
    attached.unwrap_or_else(|| Err(ApiError::no_such_transfer(id)))
}

pub(super) fn route_to_terminal(
    state: &Subsystems,
    cx: &Context,
    caller: &Caller,
    id: JobId,
) -> Result<TerminalRoute, ApiError> {
    let not_running =
        || ApiError::conflict(format!("job {id} has no terminal on a host that is online"));
    let job =
        state.jobs.get(id).filter(|job| job.record().stop.is_none()).ok_or_else(not_running)?;
    let spec: JobSpec = cbor::try_decode(job.spec()).map_err(ApiError::internal)?;
    let terminal =
        spec.operation.command().and_then(|exec| exec.terminal).ok_or_else(not_running)?;
    if caller.key != Some(terminal.client) {
        return Err(ApiError::forbidden(format!("this profile is not the client of job {id}")));
    }
    let host = job.rollout().running().next().ok_or_else(not_running)?;
    let (routes, first_hop) = (Routes(&state.hosts), caller.via.unwrap_or(MASTER));
    let mut peers = vec![routes.peer(cx, first_hop, host).ok_or_else(not_running)?];
    // A client may be able to reach the API, and not the host's own port.
    if peers[0].route.is_none() {
        peers.extend(routes.peer_along_links(cx, first_hop, host));
    }
    let ticket = cx.signer.sign(Statement::Ticket(&Ticket::new(cx.now.wall, id, terminal.client)));
    Ok(TerminalRoute { peers, ticket: ticket.into_vec() })
}

pub(super) fn touch_input(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    id: JobId,
) -> Result<Option<OpenInput>, ApiError> {
    if state.jobs.get(id).is_some_and(|job| job.record().user != caller.name()) {
        return Err(ApiError::forbidden(format!("another user gives job {id} its input")));
    }
    Ok(state.jobs.update_exec(cx, &state.hosts, id, |job, cx| job.touch_input(cx)).flatten())
}

/// While an input is open, its size is only in memory.
pub(crate) fn input_state(
    state: &Subsystems,
    cx: &Context,
    id: JobId,
) -> Result<InputState, ApiError> {
    if let Some(job) = state.jobs.get(id) {
        return Ok(job.input_state());
    }
    Ok(match cx.store.get(JOBS, id)? {
        Some(record) => closed_input(&record),
        None => InputState::closed(0, None),
    })
}
