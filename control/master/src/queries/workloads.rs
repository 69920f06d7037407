//! Answers questions about workloads, and their secrets and quotas.

use std::collections::BTreeSet;

use covey_access::Ability;
use covey_api_types::{Capacity, Endpoints, HostInstance, QuotaInfo, SecretInfo, Why};
use covey_hosts::Selection;

use crate::api::Caller;
use crate::api::request::ListEndpoints;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Selector, Viewer};
use crate::store::SecretRecord;
use crate::subsystems::Subsystems;
use crate::text::rfc3339;
use crate::workloads::Described;

/// For its owner, an admin or an auditor.
pub(super) fn visible<'a>(
    state: &'a mut Subsystems,
    caller: &Caller,
    name: &str,
) -> Result<Described<'a>, ApiError> {
    let (workloads, view) = state.workloads();
    let id =
        workloads.catalog.find_visible(&view.access.users.refreshed(caller)?, name)?.record().id;
    Ok(workloads.described(view, id))
}

/// For its owner or an admin.
pub(super) fn own<'a>(
    state: &'a mut Subsystems,
    caller: &Caller,
    name: &str,
) -> Result<Described<'a>, ApiError> {
    let (workloads, view) = state.workloads();
    let id = workloads.catalog.find_own(&view.access.users.refreshed(caller)?, name)?.record().id;
    Ok(workloads.described(view, id))
}

pub(super) fn on_host(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
) -> Result<Vec<HostInstance>, ApiError> {
    let registry = &state.hosts.registry;
    let selected =
        Selector::new(cx, registry).select(&Viewer::new(caller, registry), &Selection::of(name))?;
    let [host] = Vec::from_iter(selected)[..] else {
        return Err(ApiError::invalid(format!("{name} is not one host")));
    };
    let (workloads, view) = state.workloads();
    let own = workloads.with_instances_on(host).filter(|it| caller.owns(&it.record().owner));
    let ids = BTreeSet::from_iter(own.map(|it| it.record().id));
    Ok(ids.into_iter().flat_map(|id| workloads.described(view, id).instances_on(host)).collect())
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

pub(crate) fn describe_secret(state: &Subsystems, record: &SecretRecord) -> SecretInfo {
    let users = state.workloads.catalog.using_secret(&record.owner, &record.name);
    SecretInfo {
        name: record.name.clone(),
        version: record.version,
        updated: rfc3339(record.updated_at),
        workloads: users.map(|it| it.record().name.clone()).collect(),
    }
}

pub(super) fn quotas(state: &Subsystems, caller: &Caller) -> Vec<QuotaInfo> {
    let users = state.access.users.directory().users.values();
    users
        .filter(|user| {
            !user.revoked && (user.id == caller.user.id || caller.user.can(Ability::Audit))
        })
        .flat_map(|user| user.quotas.keys().map(|&band| state.workloads.describe_quota(user, band)))
        .collect()
}

pub(super) fn sum_capacity(state: &Subsystems, caller: &Caller) -> Option<Capacity> {
    let viewer = Viewer::new(caller, &state.hosts.registry);
    let is_visible = |host| viewer.scope.visible().is_none_or(|it| it.contains(&host));
    state.workloads.sum_capacity(|host| state.hosts.is_online(host) && is_visible(host))
}
