//! Routes that stream JSON lines. Each reads only as fast as its client does.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use covey_api::{EventsRequest, ReconcileRequest};
use covey_job::{JobId, JobKind};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use super::{Shared, Who};
use crate::fleet::{Caller, Failure};
use crate::follow::{Encoder, FlowFollower, Follower, Window, append_line};
use crate::reconcile::{HOSTS_AT_ONCE, Reconciler};

const JSON_LINES: &str = "application/x-ndjson";

pub(super) async fn get(
    context: Shared,
    caller: Who,
    id: Path<JobId>,
    Query(request): Query<EventsRequest>,
) -> Result<Response, Failure> {
    post(context, caller, id, Json(request)).await
}

/// For a request that is too long for a URL.
pub(super) async fn post(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
    Json(request): Json<EventsRequest>,
) -> Result<Response, Failure> {
    let kind = if request.raw { "application/octet-stream" } else { JSON_LINES };
    let (mailbox, state, tails) =
        (context.mailbox.clone(), context.state.clone(), context.master.tails.clone());
    let window = Window { mailbox, state, tails };
    let body = if window.state.job(id)?.kind == JobKind::Flow {
        let follower = FlowFollower::new(window, caller, id, request).await?;
        Body::from_stream(stream::try_unfold(follower, async |mut follower| {
            Ok::<_, Failure>(follower.next().await?.map(|bytes| (bytes, follower)))
        }))
    } else {
        let encoder = Encoder::new(request.raw, None);
        Body::from_stream(
            Follower::new(window, Some(caller), id, request, encoder).await?.into_stream(),
        )
    };
    Ok(([(CONTENT_TYPE, kind)], body).into_response())
}

/// What a client is to do as a push's source or a pull's sink.
pub(super) async fn orders(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
) -> Result<Response, Failure> {
    let mut orders = context.mailbox.read(move |fleet| fleet.attach_client(id, &caller)).await?;
    Ok(json_lines(stream::poll_fn(move |task| orders.poll_recv(task))))
}

/// A line for each host.
pub(super) async fn reconcile(
    context: Shared,
    Json(request): Json<ReconcileRequest>,
) -> Result<Response, Failure> {
    let since_ms = request
        .since_seconds
        .map_or(0, |it| covey_link::unix_ms().saturating_sub(it.saturating_mul(1000)));
    let hosts = context.mailbox.read(|fleet| fleet.hosts_to_reconcile(request.hosts)).await?;
    let reconciler = Reconciler { mailbox: context.mailbox.clone(), state: context.state.clone() };
    let checks = stream::iter(hosts).map(move |host| reconciler.clone().check(host, since_ms));
    Ok(json_lines(checks.buffered(HOSTS_AT_ONCE)))
}

fn json_lines(values: impl Stream<Item: Serialize> + Send + 'static) -> Response {
    let body = values.map(|value| {
        let mut line = Vec::new();
        append_line(&mut line, &value);
        Ok::<_, Infallible>(line)
    });
    ([(CONTENT_TYPE, JSON_LINES)], Body::from_stream(body)).into_response()
}
