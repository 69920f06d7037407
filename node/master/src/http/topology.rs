//! Routes for the topology.

use std::marker::PhantomData;
use std::time::Duration;

use axum::extract::Path;
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{Applied, Hop, RouteInfo, TopologyInfo, TopologyRequest};
use covey_types::JobId;
use tokio::time::{Instant, timeout_at};

use super::answers::Changed;
use super::body::Given;
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::{Caller, Fleet, PreparedTopology};
use crate::store::{PROPOSALS, Proposal};

const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn show(context: Shared) -> Answer<TopologyInfo> {
    context.mailbox.read(|fleet| Ok(fleet.describe_topology())).await.map(Json)
}

pub(super) async fn apply(
    context: Shared,
    Extension(caller): Who,
    Given(request): Given<TopologyRequest>,
) -> Result<Changed<Applied>, Failure> {
    let prepared = prepare(&context, request.text.clone()).await?;
    let propose = move |fleet: &mut Fleet| fleet.propose(&caller, Proposal::Topology(request));
    let answer =
        context.mailbox.write(|fleet| fleet.with_topology(Some(prepared), propose)).await?;
    Ok(Changed(answer, PhantomData))
}

/// The topology that waits for approval under this id, if it is one and the caller may approve changes.
pub(super) async fn prepare_proposed(
    context: &Shared,
    caller: &Caller,
    id: JobId,
) -> Result<Option<PreparedTopology>, Failure> {
    match context.state.get(PROPOSALS, id)?.map(|it| it.proposal) {
        // A fault in it is for the approval to report, to one who may know of it.
        Some(Proposal::Topology(request)) if caller.user.can(Ability::Approve) => {
            Ok(prepare(context, request.text).await.ok())
        }
        _ => Ok(None),
    }
}

async fn prepare(context: &Shared, text: String) -> Result<PreparedTopology, Failure> {
    let base = context.mailbox.read(|fleet| Ok(fleet.topology())).await?;
    let prepared = tokio::task::spawn_blocking(move || PreparedTopology::new(&text, base));
    prepared.await.map_err(anyhow::Error::from)?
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
