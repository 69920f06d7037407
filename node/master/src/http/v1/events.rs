//! Routes that stream a job's events, and those of a client that is a transfer's source or sink. Each
//! stream is read only as fast as its client reads.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use covey_api::EventsRequest;
use covey_master_core::ApiError;
use covey_master_core::request::EndpointMessage;
use covey_report::{Event, Tagged};
use covey_spec::JobKind;
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::timeout;

use crate::follow::{Audience, Encoder, EventSources, FlowSubscriber, JobSubscriber, append_line};
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Lines;

/// Proxies and load balancers commonly end a response that has been silent for 30 or 60 s.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(15);

pub(crate) async fn get(
    context: Shared,
    caller: Authenticated,
    id: Path<JobId>,
    Query(request): Query<EventsRequest>,
) -> Result<Lines<Tagged>, HttpError> {
    post(context, caller, id, JsonBody(request)).await
}

/// Takes a request that is too long for a URL.
pub(crate) async fn post(
    context: Shared,
    Extension(caller): Authenticated,
    Path(id): Path<JobId>,
    JsonBody(request): JsonBody<EventsRequest>,
) -> Result<Lines<Tagged>, HttpError> {
    let is_raw = request.raw;
    let sources = EventSources::new(&context.node, context.leader.clone());
    let body = if context.store.job(id)?.kind == JobKind::Flow {
        with_keepalives(FlowSubscriber::new(sources, caller, id, request).await?.into_stream())
    } else {
        let encoder = Encoder::new(is_raw, None);
        with_keepalives(
            JobSubscriber::new(sources, Audience::Client(caller), id, request, encoder)
                .await?
                .into_stream(),
        )
    };
    Ok(if is_raw { Lines::with_raw_output(body) } else { Lines::encoded(body) })
}

/// Streams what a client is to do as a push's source or a pull's sink.
pub(crate) async fn to_endpoint(
    context: Shared,
    Extension(caller): Authenticated,
    Path(id): Path<JobId>,
) -> Result<Lines<ToEndpoint>, HttpError> {
    let client = context.leader.attach_endpoint(caller, id).await?;
    Ok(Lines::of(stream::unfold(client, async |mut client| Some((client.next().await?, client)))))
}

pub(crate) async fn from_endpoint(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
    JsonBody(message): JsonBody<FromEndpoint>,
) -> Answer<()> {
    context.answer(EndpointMessage { caller, job, message }).await
}

/// Each of `parts` has only whole events, so that a keepalive may go between any two.
fn with_keepalives(parts: impl Stream<Item = Result<Vec<u8>, ApiError>> + Send + 'static) -> Body {
    Body::from_stream(stream::unfold(parts.boxed(), async |mut parts| {
        let part = timeout(KEEPALIVE_AFTER, parts.next()).await.unwrap_or_else(|_| {
            let mut line = Vec::new();
            append_line(&mut line, &Event::Keepalive);
            Some(Ok(line))
        });
        Some((part?, parts))
    }))
}
