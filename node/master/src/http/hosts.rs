//! Routes for the fleet's hosts, groups and tokens.

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{
    Affected, Group, HostInfo, HostSearch, LabelRequest, Page, RevokeRequest, Revoked, Token,
    TokenRequest,
};
use covey_hosts::Selection;
use schemars::JsonSchema;
use serde::Deserialize;

use super::answers::{Changed, Created};
use super::body::Given;
use super::paging::Paging;
use super::{Answer, Shared, Who, propose};
use crate::Failure;
use crate::store::Proposal;

pub(super) async fn create_token(
    context: Shared,
    Extension(caller): Who,
    Given(request): Given<TokenRequest>,
) -> Result<Created<Token>, Failure> {
    Ok(Created(context.mailbox.write(move |fleet| fleet.create_token(&caller, request)).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    /// A set.
    hosts: Option<String>,
    /// Like `role=web` or `cpus>8`.
    #[serde(rename = "where")]
    filter: Option<String>,
    /// Only those with this text in their name, or at the start of an IP.
    search: Option<String>,
    online: Option<bool>,
    /// The `next` of the page before.
    after: Option<String>,
    /// At most 10,000, which is the default.
    limit: Option<usize>,
}

pub(super) async fn list(
    context: Shared,
    caller: Who,
    Query(query): Query<ListQuery>,
) -> Answer<Page<HostInfo>> {
    let ListQuery { hosts, filter, search: text, online, after, limit } = query;
    let selection = Selection {
        hosts: hosts.into_iter().collect(),
        filters: filter.into_iter().collect(),
        ..Selection::default()
    };
    let selection = Some(selection).filter(|it| *it != Selection::default());
    search(context, caller, Given(HostSearch { selection, search: text, online, after, limit }))
        .await
}

pub(super) async fn search(
    context: Shared,
    Extension(caller): Who,
    Given(search): Given<HostSearch>,
) -> Answer<Page<HostInfo>> {
    context.mailbox.read(move |fleet| fleet.search_hosts(&caller, &search)).await.map(Json)
}

pub(super) async fn label(
    context: Shared,
    caller: Who,
    Given(request): Given<LabelRequest>,
) -> Result<Changed<Affected>, Failure> {
    propose(context, caller, Proposal::Labels(request)).await
}

pub(super) async fn revoke(
    context: Shared,
    Extension(caller): Who,
    Given(request): Given<RevokeRequest>,
) -> Answer<Revoked> {
    context.mailbox.write(move |fleet| fleet.revoke_hosts(&caller, request)).await.map(Json)
}

pub(super) async fn groups(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Page<Group>> {
    let items = context.mailbox.read(move |fleet| Ok(fleet.groups(&caller))).await?;
    Ok(paging.page(items, |it| it.name.clone()))
}

pub(super) async fn set_group(
    context: Shared,
    caller: Who,
    Given(group): Given<Group>,
) -> Result<Changed<Affected>, Failure> {
    propose(context, caller, Proposal::Group(group)).await
}

pub(super) async fn remove_group(
    context: Shared,
    caller: Who,
    Path(name): Path<String>,
) -> Result<Changed<Group>, Failure> {
    propose(context, caller, Proposal::RemoveGroup(name)).await
}
