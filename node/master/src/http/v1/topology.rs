//! Routes for the topology.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::Path;
use axum::{Extension, Json};
use covey_api::{Applied, RouteInfo, TopologyInfo, TopologyRequest};
use covey_master_core::request::{ShowTopology, TraceRoute};
use covey_master_core::{HostAnswer, Route};
use tokio::time::{Instant, timeout_at};

use super::approvals::propose;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Changed;
use covey_master_core::Proposal;

const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn show(context: Shared) -> Answer<TopologyInfo> {
    context.answer(ShowTopology {}).await
}

pub(crate) async fn apply(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<TopologyRequest>,
) -> Result<Changed<Applied>, HttpError> {
    propose(&context, caller, Proposal::Topology(request)).await
}

pub(crate) async fn route(context: Shared, Path(host): Path<String>) -> Answer<RouteInfo> {
    let id = covey_base::random_u64();
    let (Route { hops, error }, mut answers) =
        context.leader.ask_hosts(TraceRoute { host, id }, id).await?;
    let deadline = Instant::now() + ECHO_TIMEOUT;
    let mut echoes = HashMap::new();
    while hops.iter().any(|(host, _)| !echoes.contains_key(host))
        && let Ok(Some(echo)) = timeout_at(deadline, answers.recv()).await
    {
        echoes.insert(echo.host, echo);
    }
    let mut route = RouteInfo { master: context.node.name().into(), hops: Vec::new(), error };
    for (host, mut hop) in hops {
        if let Some(echo) = echoes.get(&host)
            && let HostAnswer::Echo { has_quic } = echo.answer
        {
            hop.round_trip_ms = Some(echo.round_trip.as_micros() as f64 / 1000.0);
            if has_quic {
                hop.transport = "quic".into();
            }
        } else {
            route.error.get_or_insert(format!("{} did not answer within 5s", hop.host));
        }
        route.hops.push(hop);
    }
    Ok(Json(route))
}
