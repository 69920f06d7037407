//! Routes that stream JSON lines. Each reads only as fast as its client does.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use covey_api::EventsRequest;
use covey_job::JobId;
use futures_util::{StreamExt, stream};

use super::encode::append_line;
use super::follower::Follower;
use super::{Shared, Who};
use crate::fleet::{Caller, Failure};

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
    let follower = Follower::new(context.0, caller, id, request).await?;
    let body = stream::try_unfold(follower, async |mut follower| {
        Ok::<_, Failure>(follower.next().await?.map(|bytes| (bytes, follower)))
    });
    Ok(([(CONTENT_TYPE, kind)], Body::from_stream(body)).into_response())
}

/// What a client is to do as a push's source or a pull's sink.
pub(super) async fn orders(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
) -> Result<Response, Failure> {
    let mut orders = context.mailbox.read(move |fleet| fleet.attach_client(id, &caller)).await?;
    let body = stream::poll_fn(move |task| orders.poll_recv(task)).map(|order| {
        let mut line = Vec::new();
        append_line(&mut line, &order);
        Ok::<_, Infallible>(line)
    });
    Ok(([(CONTENT_TYPE, JSON_LINES)], Body::from_stream(body)).into_response())
}
