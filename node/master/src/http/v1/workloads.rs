//! Routes for workloads and their endpoints. A user sees their own. An admin sees all, and an auditor how all stand.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{
    DeployRequest, Deployed, DiscoveredTarget, EndpointInfo, Endpoints, HostInstance, InstanceInfo,
    Page, RestartRequest, RollbackRequest, ScaleRequest, VersionInfo, Why, WorkloadInfo,
};
use covey_master_core::request::{
    ControlWorkload, Deploy, ExplainWorkload, ListEndpoints, ListHostInstances, ListInstances,
    ListVersions, ListWorkloads, PromoteWorkload, RemoveWorkload, ShowWorkload,
};
use covey_master_core::{Caller, WorkloadControl};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::http::context::{Answer, Authenticated, Context, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::paging::Paging;
use crate::http::responses::Changed;

const MAX_WAIT: Duration = Duration::from_secs(30);
/// A request that waits looks this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);
const INSTANCES_PER_PAGE: usize = 5000;

type ChangeAnswer = Result<Changed<Deployed>, HttpError>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShowQuery {
    /// While the change that made `version` current goes on, wait up to this long before answering. More than 30 s counts as 30 s.
    #[serde(default)]
    wait_ms: u64,
    version: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct InstancesQuery {
    /// The `next` of the page before.
    after: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EndpointsQuery {
    /// An earlier answer's `tag`. While it holds, wait up to `wait_ms` before answering, and 30 s at most.
    after: Option<String>,
    #[serde(default)]
    wait_ms: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DiscoveryQuery {
    /// Only this workload's instances.
    workload: Option<String>,
    /// Only the ports of this name.
    port: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PromoteQuery {
    /// The workload's `pause`. If the update has gone on from that pause, the answer is a 409.
    pause: Option<String>,
}

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<WorkloadInfo>> {
    Ok(paging.page(context.leader.ask(ListWorkloads { caller }).await?, |it| it.name.clone()))
}

pub(crate) async fn deploy(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<DeployRequest>,
) -> ChangeAnswer {
    Ok(Changed::new(json!(context.leader.ask(Deploy { caller, request }).await?)))
}

pub(crate) async fn show(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<ShowQuery>,
) -> Answer<WorkloadInfo> {
    let deadline = deadline_in(query.wait_ms);
    loop {
        let info =
            context.leader.ask(ShowWorkload { caller: caller.clone(), name: name.clone() }).await?;
        if info.verdict(query.version.unwrap_or(info.version)).is_some()
            || Instant::now() >= deadline
        {
            return Ok(Json(info));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub(crate) async fn instances(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<InstancesQuery>,
) -> Answer<Page<InstanceInfo>> {
    let from_index = query.after.map_or(0, |index| index.saturating_add(1));
    let items = context
        .leader
        .ask(ListInstances { caller, name, from_index, most: INSTANCES_PER_PAGE })
        .await?;
    let next =
        items.last().filter(|_| items.len() >= INSTANCES_PER_PAGE).map(|it| it.index.to_string());
    Ok(Json(Page { items, next }))
}

pub(crate) async fn on_host(
    context: Shared,
    Extension(caller): Authenticated,
    Path(host): Path<String>,
) -> Answer<Vec<HostInstance>> {
    context.answer(ListHostInstances { caller, host }).await
}

pub(crate) async fn versions(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<Vec<VersionInfo>> {
    context.answer(ListVersions { caller, name }).await
}

pub(crate) async fn why(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<Why> {
    context.answer(ExplainWorkload { caller, name }).await
}

pub(crate) async fn scale(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<ScaleRequest>,
) -> ChangeAnswer {
    control(&context, caller, name, WorkloadControl::Scale(request.count)).await
}

pub(crate) async fn rollback(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<RollbackRequest>,
) -> ChangeAnswer {
    control(&context, caller, name, WorkloadControl::Rollback(request.version)).await
}

pub(crate) async fn restart(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<RestartRequest>,
) -> ChangeAnswer {
    control(&context, caller, name, WorkloadControl::Restart(request.index)).await
}

pub(crate) async fn retry(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> ChangeAnswer {
    control(&context, caller, name, WorkloadControl::Retry).await
}

pub(crate) async fn stop(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> ChangeAnswer {
    control(&context, caller, name, WorkloadControl::Stop).await
}

pub(crate) async fn promote(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(PromoteQuery { pause }): Query<PromoteQuery>,
) -> Answer<WorkloadInfo> {
    context.answer(PromoteWorkload { caller, name, pause }).await
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<WorkloadInfo> {
    context.answer(RemoveWorkload { caller, name }).await
}

pub(crate) async fn endpoints(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<EndpointsQuery>,
) -> Answer<Endpoints> {
    let deadline = deadline_in(query.wait_ms);
    loop {
        let unless = query.after.clone().filter(|_| Instant::now() < deadline);
        if let Some(endpoints) = context
            .leader
            .ask(ListEndpoints { caller: caller.clone(), name: name.clone(), unless })
            .await?
        {
            return Ok(Json(endpoints));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub(crate) async fn discovery(
    context: Shared,
    Extension(caller): Authenticated,
    Query(query): Query<DiscoveryQuery>,
) -> Answer<Vec<DiscoveredTarget>> {
    let names = match query.workload {
        Some(name) => vec![name],
        None => context
            .leader
            .ask(ListWorkloads { caller: caller.clone() })
            .await?
            .into_iter()
            .map(|it| it.name)
            .collect(),
    };
    let mut targets = Vec::new();
    for name in names {
        let endpoints = context
            .leader
            .ask(ListEndpoints { caller: caller.clone(), name: name.clone(), unless: None })
            .await?;
        for EndpointInfo { index, host, ip, ports } in endpoints.into_iter().flat_map(|it| it.items)
        {
            for (port_name, port) in ports
                .into_iter()
                .filter(|(name, _)| query.port.as_ref().is_none_or(|it| it == name))
            {
                let labels = [
                    ("workload", name.clone()),
                    ("index", index.to_string()),
                    ("host", host.clone()),
                    ("port", port_name),
                ];
                targets.push(DiscoveredTarget {
                    targets: vec![SocketAddr::new(ip, port).to_string()],
                    labels: BTreeMap::from(labels.map(|(key, value)| (key.into(), value))),
                });
            }
        }
    }
    Ok(Json(targets))
}

async fn control(
    context: &Context,
    caller: Caller,
    name: String,
    control: WorkloadControl,
) -> ChangeAnswer {
    Ok(Changed::new(json!(context.leader.ask(ControlWorkload { caller, name, control }).await?)))
}

fn deadline_in(wait_ms: u64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms).min(MAX_WAIT)
}
