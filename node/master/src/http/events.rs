//! Routes that stream JSON lines. Each reads only as fast as its client does.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use covey_api::{EventsRequest, ReconcileRequest, Reconciled};
use covey_report::{Event, Tagged};
use covey_spec::JobKind;
use covey_types::JobId;
use covey_wire::ToEndpoint;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::timeout;

use super::answers::Lines;
use super::body::Given;
use super::{Shared, Who};
use crate::Failure;
use crate::fleet::Caller;
use crate::follow::{Encoder, FlowFollower, Follower, Window, append_line};
use crate::reconcile::{HOSTS_AT_ONCE, Reconciler};

/// Proxies and load balancers commonly end a response that has been silent for 30 or 60 s.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(15);

pub(super) async fn get(
    context: Shared,
    caller: Who,
    id: Path<JobId>,
    Query(request): Query<EventsRequest>,
) -> Result<Lines<Tagged>, Failure> {
    post(context, caller, id, Given(request)).await
}

/// For a request that is too long for a URL.
pub(super) async fn post(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
    Given(request): Given<EventsRequest>,
) -> Result<Lines<Tagged>, Failure> {
    let is_raw = request.raw;
    let (mailbox, state, tails) =
        (context.mailbox.clone(), context.state.clone(), context.master.tails.clone());
    let window = Window { mailbox, state, tails };
    let body = if window.state.job(id)?.kind == JobKind::Flow {
        let follower = FlowFollower::new(window, caller, id, request).await?;
        with_keepalives(stream::try_unfold(follower, async |mut follower| {
            Ok(follower.next().await?.map(|bytes| (bytes, follower)))
        }))
    } else {
        let encoder = Encoder::new(request.raw, None);
        with_keepalives(
            Follower::new(window, Some(caller), id, request, None, encoder).await?.into_stream(),
        )
    };
    Ok(Lines::encoded(body, is_raw))
}

/// Each of `parts` is whole events, so that another may go between any two.
fn with_keepalives(parts: impl Stream<Item = Result<Vec<u8>, Failure>> + Send + 'static) -> Body {
    Body::from_stream(stream::unfold(parts.boxed(), async |mut parts| {
        let part = timeout(KEEPALIVE_AFTER, parts.next()).await.unwrap_or_else(|_| {
            let mut line = Vec::new();
            append_line(&mut line, &Event::Keepalive);
            Some(Ok(line))
        });
        Some((part?, parts))
    }))
}

/// What a client is to do as a push's source or a pull's sink.
pub(super) async fn orders(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
) -> Result<Lines<ToEndpoint>, Failure> {
    let mut orders = context.mailbox.read(move |fleet| fleet.attach_client(id, &caller)).await?;
    Ok(Lines::of(stream::poll_fn(move |task| orders.poll_recv(task))))
}

/// A line for each host.
pub(super) async fn reconcile(
    context: Shared,
    Given(request): Given<ReconcileRequest>,
) -> Result<Lines<Reconciled>, Failure> {
    let since_ms = request
        .since_seconds
        .map_or(0, |it| covey_base::unix_ms().saturating_sub(it.saturating_mul(1000)));
    let hosts = context.mailbox.read(|fleet| fleet.hosts_to_reconcile(request.hosts)).await?;
    let reconciler = Reconciler { mailbox: context.mailbox.clone(), state: context.state.clone() };
    let checks = stream::iter(hosts).map(move |host| reconciler.clone().check(host, since_ms));
    Ok(Lines::of(checks.buffered(HOSTS_AT_ONCE)))
}
