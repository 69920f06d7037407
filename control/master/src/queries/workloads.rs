//! Answers questions about workloads.

use covey_api_types::{Endpoints, Why};

use crate::api::Caller;
use crate::api::request::ListEndpoints;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Viewer;
use crate::subsystems::Subsystems;
use crate::workloads::Described;

/// For its owner, an admin or an auditor.
pub(super) fn visible<'a>(
    state: &'a mut Subsystems,
    caller: &Caller,
    name: &str,
) -> Result<Described<'a>, ApiError> {
    let (workloads, view) = state.workloads();
    let id = workloads.find_visible(&view.access.users.refreshed(caller)?, name)?.record().id;
    Ok(workloads.described(view, id))
}

/// For its owner or an admin.
pub(super) fn own<'a>(
    state: &'a mut Subsystems,
    caller: &Caller,
    name: &str,
) -> Result<Described<'a>, ApiError> {
    let (workloads, view) = state.workloads();
    let id = workloads.find_own(&view.access.users.refreshed(caller)?, name)?.record().id;
    Ok(workloads.described(view, id))
}

pub(super) fn why(
    state: &mut Subsystems,
    cx: &Context,
    caller: &Caller,
    name: &str,
) -> Result<Why, ApiError> {
    let viewer = Viewer::new(caller, &state.hosts.registry);
    Ok(own(state, caller, name)?
        .why(cx, |host| viewer.scope.visible().is_none_or(|it| it.contains(&host))))
}

pub(super) fn endpoints(
    state: &mut Subsystems,
    ListEndpoints { caller, name, unless }: ListEndpoints,
) -> Result<Option<Endpoints>, ApiError> {
    let workload = visible(state, &caller, &name)?;
    Ok(Some(workload.endpoint_tag())
        .filter(|tag| unless.as_ref() != Some(tag))
        .map(|tag| Endpoints { tag, items: workload.endpoints() }))
}
