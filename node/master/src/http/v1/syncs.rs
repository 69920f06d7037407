//! Routes for syncs. A user sees their own, and how those of their artifacts stand. An admin sees all.

use std::time::{Duration, Instant};

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{Page, SyncHost, SyncInfo, SyncRequest, SyncState};
use covey_master_core::request::{
    AddSync, ListSyncHosts, ListSyncs, PauseSync, RemoveSync, ShowSync,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::paging::Paging;
use crate::http::responses::Created;

const MAX_WAIT: Duration = Duration::from_secs(30);
/// A request that waits looks this many times in the time that it has waited so far.
const LOOKS_PER_WAIT: u32 = 50;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShowQuery {
    /// While the sync is rolling, wait up to this long before answering. More than 30 s counts as 30 s.
    #[serde(default)]
    wait_ms: u64,
}

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<SyncInfo>> {
    Ok(paging.page(context.leader.ask(ListSyncs { caller }).await?, |it| it.name.clone()))
}

pub(crate) async fn add(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<SyncRequest>,
) -> Result<Created<SyncInfo>, HttpError> {
    Ok(Created(context.leader.ask(AddSync { caller, request }).await?))
}

pub(crate) async fn show(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<ShowQuery>,
) -> Answer<SyncInfo> {
    let (began, limit) = (Instant::now(), Duration::from_millis(query.wait_ms).min(MAX_WAIT));
    loop {
        let info =
            context.leader.ask(ShowSync { caller: caller.clone(), name: name.clone() }).await?;
        if info.state != SyncState::Rolling || began.elapsed() >= limit {
            return Ok(Json(info));
        }
        tokio::time::sleep(
            began.elapsed() / LOOKS_PER_WAIT + Duration::from_micros(info.hosts.into()),
        )
        .await;
    }
}

pub(crate) async fn hosts(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(paging): Query<Paging>,
) -> Answer<Page<SyncHost>> {
    Ok(paging.page(context.leader.ask(ListSyncHosts { caller, name }).await?, |it| it.host.clone()))
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<SyncInfo> {
    context.answer(RemoveSync { caller, name }).await
}

pub(crate) async fn pause(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<SyncInfo> {
    context.answer(PauseSync { caller, name, is_paused: true }).await
}

pub(crate) async fn resume(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<SyncInfo> {
    context.answer(PauseSync { caller, name, is_paused: false }).await
}
