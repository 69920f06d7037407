//! Routes for the fleet's hosts and groups.

use axum::Extension;
use axum::extract::{Path, Query};
use covey_api::{
    Affected, DrainRequest, Group, HostInfo, HostSearch, LabelRequest, Page, RevokeRequest,
    Revoked, UndrainRequest,
};
use covey_hosts::Selection;
use covey_master_core::request::{DrainHosts, ListGroups, RevokeHosts, SearchHosts, UndrainHosts};
use schemars::JsonSchema;
use serde::Deserialize;

use super::approvals::propose;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::paging::Paging;
use crate::http::responses::Changed;
use covey_master_core::Proposal;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListQuery {
    /// A set of hosts.
    hosts: Option<String>,
    /// A filter, like `role=web` or `cpus>8`.
    #[serde(rename = "where")]
    filter: Option<String>,
    /// Only the hosts with this text in their name, or at the start of an IP.
    search: Option<String>,
    online: Option<bool>,
    /// `host`, `ip`, `zone`, `online`, `version`, or the name of a fact. The default is the order in which hosts enrolled.
    sort: Option<String>,
    #[serde(default)]
    descending: bool,
    /// The `next` of the page before.
    after: Option<String>,
    /// At most 10,000, which is the default.
    limit: Option<usize>,
}

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<ListQuery>,
) -> Answer<Page<HostInfo>> {
    let ListQuery { hosts, filter, search, online, sort, descending, after, limit } = query;
    let selection = Selection {
        hosts: hosts.into_iter().collect(),
        filters: filter.into_iter().collect(),
        ..Selection::default()
    };
    let selection = Some(selection).filter(|it| *it != Selection::default());
    context
        .answer(SearchHosts {
            caller,
            search: HostSearch { selection, search, online, sort, descending, after, limit },
        })
        .await
}

pub(crate) async fn search(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(search): JsonBody<HostSearch>,
) -> Answer<Page<HostInfo>> {
    context.answer(SearchHosts { caller, search }).await
}

pub(crate) async fn label(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<LabelRequest>,
) -> Result<Changed<Affected>, HttpError> {
    propose(&context, caller, Proposal::Labels(request)).await
}

pub(crate) async fn drain(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<DrainRequest>,
) -> Answer<Affected> {
    context.answer(DrainHosts { caller, request }).await
}

pub(crate) async fn undrain(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<UndrainRequest>,
) -> Answer<Affected> {
    context.answer(UndrainHosts { caller, set: request.hosts }).await
}

pub(crate) async fn revoke(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<RevokeRequest>,
) -> Answer<Revoked> {
    context.answer(RevokeHosts { caller, request }).await
}

pub(crate) async fn groups(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<Group>> {
    Ok(paging.page(context.leader.ask(ListGroups { caller }).await?, |it| it.name.clone()))
}

pub(crate) async fn set_group(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(group): JsonBody<Group>,
) -> Result<Changed<Affected>, HttpError> {
    propose(&context, caller, Proposal::Group(group)).await
}

pub(crate) async fn remove_group(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Result<Changed<Group>, HttpError> {
    propose(&context, caller, Proposal::RemoveGroup(name)).await
}
