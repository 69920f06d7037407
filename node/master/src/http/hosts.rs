//! Routes for the fleet's hosts, groups and tokens.

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use covey_api::{
    Affected, FleetStatus, Group, HostInfo, HostSearch, LabelRequest, Page, Token, TokenRequest,
};
use covey_hosts::Selection;
use serde::Deserialize;

use super::{Answer, Shared};
use crate::fleet::Failure;

pub(super) async fn status(context: Shared) -> Answer<FleetStatus> {
    let (hosts, online, running_jobs) = context.mailbox.read(|fleet| Ok(fleet.counts())).await?;
    let (leader, join, version) =
        (context.name.clone(), context.join.clone(), env!("CARGO_PKG_VERSION").into());
    Ok(Json(FleetStatus { leader, version, join, hosts, online, running_jobs }))
}

pub(super) async fn create_token(
    context: Shared,
    Json(request): Json<TokenRequest>,
) -> Result<(StatusCode, Json<Token>), Failure> {
    Ok((
        StatusCode::CREATED,
        Json(context.mailbox.write(|fleet| fleet.create_token(request)).await?),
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
    Query(query): Query<ListQuery>,
) -> Answer<Page<HostInfo>> {
    let selection = query.hosts.map(|set| Selection { hosts: vec![set], ..Selection::default() });
    search(context, Json(HostSearch { selection, after: query.after, limit: query.limit })).await
}

pub(super) async fn search(
    context: Shared,
    Json(search): Json<HostSearch>,
) -> Answer<Page<HostInfo>> {
    context.mailbox.read(move |fleet| fleet.search_hosts(&search)).await.map(Json)
}

pub(super) async fn label(context: Shared, Json(request): Json<LabelRequest>) -> Answer<Affected> {
    context.mailbox.write(|fleet| fleet.label(request)).await.map(Json)
}

pub(super) async fn groups(context: Shared) -> Answer<Page<Group>> {
    context.mailbox.read(|fleet| Ok(Page { items: fleet.groups(), next: None })).await.map(Json)
}

pub(super) async fn set_group(context: Shared, Json(group): Json<Group>) -> Answer<Affected> {
    context.mailbox.write(|fleet| fleet.set_group(group)).await.map(Json)
}

pub(super) async fn remove_group(context: Shared, Path(name): Path<String>) -> Answer<Group> {
    context.mailbox.write(|fleet| fleet.remove_group(name)).await.map(Json)
}
