//! Routes for the topology.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use covey_api::{Applied, Hop, RouteInfo, TopologyInfo, TopologyRequest};
use tokio::time::{Instant, timeout_at};

use super::answers::Changed;
use super::body::Given;
use super::{Answer, Shared, Who, propose};
use crate::Failure;
use crate::store::Proposal;

const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn show(context: Shared) -> Answer<TopologyInfo> {
    context.mailbox.read(|fleet| Ok(fleet.describe_topology())).await.map(Json)
}

pub(super) async fn apply(
    context: Shared,
    caller: Who,
    Given(request): Given<TopologyRequest>,
) -> Result<Changed<Applied>, Failure> {
    propose(context, caller, Proposal::Topology(request)).await
}

pub(super) async fn route(context: Shared, Path(host): Path<String>) -> Answer<RouteInfo> {
    let (traced, mut error) = context.mailbox.read(|fleet| fleet.trace(host)).await?;
    let (until, mut hops) = (Instant::now() + ECHO_TIMEOUT, Vec::new());
    for (hop, echo) in traced {
        hops.push(match timeout_at(until, echo).await {
            Ok(Ok((took, has_quic))) => Hop {
                round_trip_ms: Some(took.as_micros() as f64 / 1000.0),
                transport: if has_quic { "quic".into() } else { hop.transport },
                ..hop
            },
            _ => {
                error.get_or_insert(format!("{} did not answer within 5s", hop.host));
                hop
            }
        });
    }
    Ok(Json(RouteInfo { master: context.master.name.clone(), hops, error }))
}
