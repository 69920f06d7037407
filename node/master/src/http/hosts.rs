//! Routes for the fleet's hosts, groups and tokens.

use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::{Extension, Json};
use covey_api::{
    FleetStatus, Group, HostInfo, HostSearch, LabelRequest, Page, RevokeRequest, Revoked, Token,
    TokenRequest,
};
use covey_hosts::Selection;
use serde::Deserialize;

use serde_json::Value;

use super::{Answer, Shared, Who, propose};
use crate::fleet::Failure;
use crate::store::Proposal;

pub(super) async fn status(context: Shared, Extension(caller): Who) -> Answer<FleetStatus> {
    let (hosts, online, running_jobs) =
        context.mailbox.read(move |fleet| Ok(fleet.counts(&caller))).await?;
    let (leader, join, version) = (
        context.master.name.clone(),
        context.master.contact.join.clone(),
        env!("CARGO_PKG_VERSION").into(),
    );
    let all = context.master.describe_masters()?;
    let (masters, masters_online) = (all.len(), all.iter().filter(|it| it.online).count());
    Ok(Json(FleetStatus {
        leader,
        version,
        join,
        hosts,
        online,
        running_jobs,
        masters,
        masters_online,
    }))
}

pub(super) async fn create_token(
    context: Shared,
    Extension(caller): Who,
    Json(request): Json<TokenRequest>,
) -> Result<(StatusCode, Json<Token>), Failure> {
    Ok((
        StatusCode::CREATED,
        Json(context.mailbox.write(move |fleet| fleet.create_token(&caller, request)).await?),
    ))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    hosts: Option<String>,
    after: Option<String>,
    limit: Option<usize>,
}

pub(super) async fn list(
    context: Shared,
    caller: Who,
    Query(query): Query<ListQuery>,
) -> Answer<Page<HostInfo>> {
    let selection = query.hosts.map(|set| Selection { hosts: vec![set], ..Selection::default() });
    search(context, caller, Json(HostSearch { selection, after: query.after, limit: query.limit }))
        .await
}

pub(super) async fn search(
    context: Shared,
    Extension(caller): Who,
    Json(search): Json<HostSearch>,
) -> Answer<Page<HostInfo>> {
    context.mailbox.read(move |fleet| fleet.search_hosts(&caller, &search)).await.map(Json)
}

pub(super) async fn label(
    context: Shared,
    caller: Who,
    Json(request): Json<LabelRequest>,
) -> Answer<Value> {
    propose(context, caller, Proposal::Labels(request)).await
}

pub(super) async fn revoke(
    context: Shared,
    Extension(caller): Who,
    Json(request): Json<RevokeRequest>,
) -> Answer<Revoked> {
    context.mailbox.write(move |fleet| fleet.revoke_hosts(&caller, request)).await.map(Json)
}

pub(super) async fn groups(context: Shared, Extension(caller): Who) -> Answer<Page<Group>> {
    let items = context.mailbox.read(move |fleet| Ok(fleet.groups(&caller))).await?;
    Ok(Json(Page { items, next: None }))
}

pub(super) async fn set_group(
    context: Shared,
    caller: Who,
    Json(group): Json<Group>,
) -> Answer<Value> {
    propose(context, caller, Proposal::Group(group)).await
}

pub(super) async fn remove_group(
    context: Shared,
    caller: Who,
    Path(name): Path<String>,
) -> Answer<Value> {
    propose(context, caller, Proposal::RemoveGroup(name)).await
}
