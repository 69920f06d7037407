//! The HTTPS API: its routes, who may use them, and its errors.

mod encode;
mod events;
mod follower;
mod hosts;
mod jobs;
mod topology;
mod uploads;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use covey_api::Problem;
use covey_job::HostId;
use covey_link::{Link, Node, Peer};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;

use crate::files::Files;
use crate::fleet::{Caller, Failure, Mailbox};
use crate::founding::ADMIN;
use crate::store::{State, Tails};

/// Room for a host file of a million names.
const MAX_BODY_BYTES: usize = 32 << 20;
const KEEPALIVE: Duration = Duration::from_secs(10);
/// How long a client without a certificate, which can ask only for `/healthz`, may stay.
const ANONYMOUS_FOR: Duration = Duration::from_secs(30);
const PROBLEM: &str = "application/problem+json";

pub(crate) struct Context {
    pub(crate) mailbox: Mailbox,
    pub(crate) state: State,
    pub(crate) tails: Tails,
    pub(crate) files: Files,
    pub(crate) name: String,
    pub(crate) join: String,
}

type Shared = axum::extract::State<Arc<Context>>;
type Answer<T> = Result<Json<T>, Failure>;

pub(crate) fn router(context: Context) -> Router {
    Router::new()
        .route("/v1/status", get(hosts::status))
        .route("/v1/tokens", post(hosts::create_token))
        .route("/v1/hosts", get(hosts::list))
        .route("/v1/hosts/search", post(hosts::search))
        .route("/v1/hosts/labels", post(hosts::label))
        .route("/v1/groups", get(hosts::groups).post(hosts::set_group))
        .route("/v1/groups/{name}", delete(hosts::remove_group))
        .route("/v1/topology", get(topology::show).post(topology::apply))
        .route("/v1/topology/route/{host}", get(topology::route))
        .route("/v1/jobs", get(jobs::list).post(jobs::submit))
        .route("/v1/jobs/{id}", get(jobs::show))
        .route("/v1/jobs/{id}/events", get(events::get).post(events::post))
        .route("/v1/jobs/{id}/input", post(uploads::input))
        .route("/v1/jobs/{id}/continue", post(jobs::go_on))
        .route("/v1/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{id}/hold", post(jobs::hold))
        .route("/v1/jobs/{id}/end", get(events::orders).post(jobs::hear_end))
        .route("/v1/scripts", post(uploads::script))
        .route_layer(middleware::from_fn(authenticate))
        .route("/healthz", get(async || "ok\n"))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(as_problem))
        .with_state(Arc::new(context))
}

pub(crate) async fn serve(link: Link, via: Option<Node>, router: Router) {
    let peer = link.peer();
    let service = TowerToHyperService::new(router.layer(Extension((peer, via.map(HostId)))));
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE * 2);
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(link.stream), service) => {}
        () = tokio::time::sleep(ANONYMOUS_FOR), if peer.is_none() => {}
    }
}

async fn authenticate(
    Extension((peer, via)): Extension<(Option<Peer>, Option<HostId>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let refusal = match peer {
        Some(Peer { principal, key }) if principal == ADMIN.0 => {
            request.extensions_mut().insert(Caller { name: ADMIN.1.into(), key, via });
            return next.run(request).await;
        }
        Some(peer) => {
            problem(StatusCode::FORBIDDEN, format!("{} may not use the API", peer.principal))
        }
        None => {
            problem(StatusCode::UNAUTHORIZED, "this route needs a profile's certificate".into())
        }
    };
    // curl reports a stream error, and not the refusal, if its upload is cut short.
    _ = axum::body::to_bytes(request.into_body(), 64 << 10).await;
    refusal
}

/// Rewrites the framework's own refusals, which are plain text, as problem documents.
async fn as_problem(response: Response) -> Response {
    let status = response.status();
    if status.is_success()
        || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == PROBLEM)
    {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), 64 << 10).await.unwrap_or_default();
    problem(
        status,
        if text.is_empty() { status.to_string() } else { String::from_utf8_lossy(&text).into() },
    )
}

fn problem(status: StatusCode, detail: String) -> Response {
    let title = status.canonical_reason().unwrap_or_default().into();
    (status, [(CONTENT_TYPE, PROBLEM)], Json(Problem { status: status.as_u16(), title, detail }))
        .into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::Busy(_) | Self::Stopping => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        problem(status, self.to_string())
    }
}
