//! Keeps an HTTP/1 connection usable when a request is answered before its body has been read, as
//! one with an unknown path or method is.
//!
//! hyper closes a connection on which a body is still to come, and its response does not say so.
//! The client would find out only as it sent the body, or its next request.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Version};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::stream::{self, StreamExt};

/// Anyone may send a request, so only this much of an unwanted body is read, for only this long.
const MAX_DISCARDED_BYTES: usize = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads and discards what a handler has left of a short body. After a long one, the response says
/// that the connection will close.
pub(super) async fn keep_connection_usable(request: Request, next: Next) -> Response {
    if request.version() > Version::HTTP_11 || request.body().is_end_stream() {
        return next.run(request).await;
    }
    let (parts, body) = request.into_parts();
    let body = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let lent = body.clone();
    let lent =
        stream::poll_fn(move |task| lent.lock().expect("no holder panics").poll_next_unpin(task));
    let mut response = next.run(Request::from_parts(parts, Body::from_stream(lent))).await;

    // A handler that still holds the body is streaming it.
    let Some(rest) = Arc::into_inner(body) else { return response };
    let rest = Body::from_stream(rest.into_inner().expect("no holder panics"));
    let discard = axum::body::to_bytes(rest, MAX_DISCARDED_BYTES);
    if !matches!(tokio::time::timeout(DISCARD_TIMEOUT, discard).await, Ok(Ok(_))) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
