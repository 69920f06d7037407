//! Reads the rest of a request's body when the request is answered without it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Version};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::stream::{self, Fuse, Stream, StreamExt};
use tokio::time::timeout;

/// Anyone may send a request, so only this much of a stranger's unwanted body is read.
const MAX_DISCARDED_BYTES: usize = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);
/// A user's body may be of any size, and is read for this long.
const READ_ON_TIMEOUT: Duration = Duration::from_secs(10);

/// A body that is lent to a handler, and can be read on afterwards.
type SharedBody = Arc<Mutex<Fuse<BodyDataStream>>>;

/// Reads a short body to its end, and returns whether it was one.
pub(super) async fn discard(body: Body) -> bool {
    axum::body::to_bytes(body, MAX_DISCARDED_BYTES).await.is_ok()
}

/// Reads what a handler has left of a short HTTP/1 body. After a long one, the response says that the
/// connection will close.
///
/// hyper closes a connection on which a body is still to come, and its response does not say so. The
/// client would find out only as it sent the body, or its next request.
pub(super) async fn keep_connection_usable(request: Request, next: Next) -> Response {
    if request.version() > Version::HTTP_11 || request.body().is_end_stream() {
        return next.run(request).await;
    }
    let (mut response, body) = run_with_lent_body(request, next).await;
    // A handler that still holds the body is streaming it.
    if Arc::strong_count(&body) > 1 {
        return response;
    }
    if timeout(DISCARD_TIMEOUT, discard(Body::from_stream(read(body)))).await != Ok(true) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Reads the rest of a user's body if the handler refuses the request. When curl's upload is cut
/// short, it reports a stream error and not the refusal.
pub(super) async fn read_on_after_refusal(request: Request, next: Next) -> Response {
    let (response, body) = run_with_lent_body(request, next).await;
    if response.status().is_client_error() {
        let rest = read(body).take_while(|part| std::future::ready(part.is_ok()));
        _ = timeout(READ_ON_TIMEOUT, rest.count()).await;
    }
    response
}

async fn run_with_lent_body(request: Request, next: Next) -> (Response, SharedBody) {
    let (parts, body) = request.into_parts();
    let body = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let response =
        next.run(Request::from_parts(parts, Body::from_stream(read(body.clone())))).await;
    (response, body)
}

fn read(body: SharedBody) -> impl Stream<Item = Result<Bytes, axum::Error>> {
    stream::poll_fn(move |task| body.lock().expect("no holder panics").poll_next_unpin(task))
}
