//! The HTTPS API: its routes, who may use them, and its errors.

mod access;
mod answers;
mod approvals;
mod body;
mod cluster;
mod console;
mod events;
mod files;
mod gate;
mod health;
mod hosts;
mod jobs;
mod openapi;
mod paging;
mod routes;
mod schedules;
mod seals;
mod topology;
mod unread_body;
mod uploads;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::header::{
    CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use covey_api::Problem;
use covey_base::FilePressure;
use covey_link::{Link, Origin, PreAuthLimiter};
use covey_types::{HostId, JobId, RateLimiter};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::sync::watch::{Receiver, Sender};

use self::answers::{Changed, JSON};
use self::gate::Connection;
pub use self::openapi::openapi;
use crate::Failure;
use crate::cluster::Master;
use crate::fleet::{Caller, Directory, Mailbox};
use crate::stats::Roller;
use crate::store::{Proposal, State};

/// Room for a host file of a million names.
const MAX_BODY_BYTES: usize = 32 << 20;
/// Clients that have not shown a user's certificate or token.
pub(crate) const MAX_ANONYMOUS: u64 = 1024;
/// How long each of those may stay.
const ANONYMOUS_FOR: Duration = Duration::from_secs(30);
/// How long a connection may keep one of the last descriptors, which are for short requests.
const CROWDED_FOR: Duration = Duration::from_secs(30);
const PROBLEM: &str = "application/problem+json";

struct Context {
    master: Arc<Master>,
    mailbox: Mailbox,
    state: State,
    directory: Receiver<Directory>,
    roller: Roller,
    /// By user, for those who have a rate.
    allowances: Mutex<HashMap<u32, RateLimiter>>,
}

/// Marks a response as one for the audit log, and gives the reason.
#[derive(Clone)]
struct Refusal(String);

type Shared = axum::extract::State<Arc<Context>>;
type Who = Extension<Caller>;
type Answer<T> = Result<Json<T>, Failure>;

/// The method and path of every route that needs credentials.
pub fn routes() -> Vec<(String, &'static str)> {
    routes::all().iter().map(|route| (route.method.to_string(), route.path)).collect()
}

/// For a master that can take no request.
pub(crate) fn refusing(reason: String) -> Router {
    Router::new().fallback(async |body: axum::body::Body| {
        _ = axum::body::to_bytes(body, 64 << 10).await;
        come_again(reason)
    })
}

/// `Retry-After` tells a client that nothing was done.
fn come_again(reason: String) -> Response {
    let headers = [(RETRY_AFTER, "1"), (CONNECTION, "close")];
    (headers, problem(StatusCode::SERVICE_UNAVAILABLE, reason, None)).into_response()
}

pub(crate) fn router(
    master: Arc<Master>,
    mailbox: Mailbox,
    directory: Receiver<Directory>,
    roller: Roller,
) -> Router {
    let context = Context {
        state: master.replica.state(),
        master,
        mailbox,
        directory,
        roller,
        allowances: Mutex::default(),
    };
    static DOCUMENT: LazyLock<String> = LazyLock::new(openapi);
    let open = console::files()
        .route("/healthz", get(health::check))
        .route("/openapi.json", get(async || ([(CONTENT_TYPE, JSON)], DOCUMENT.as_str())));
    let context = Arc::new(context);
    let add = |router: Router<_>, route: routes::Route| {
        let guard = middleware::from_fn_with_state(
            (context.clone(), route.needs, route.takes_query),
            gate::guard,
        );
        let mut handler = route.handler;
        if route.stays_open {
            handler = handler
                .route_layer(middleware::from_fn_with_state(context.clone(), gate::spare_files));
        }
        router.route(route.path, handler.route_layer(guard))
    };
    routes::all()
        .into_iter()
        .fold(open, add)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(as_problem))
        .layer(middleware::from_fn(unread_body::keep_connection_usable))
        .with_state(context)
}

pub(crate) async fn serve(link: Link, origin: Origin, router: Router, pre_auth: PreAuthLimiter) {
    let Some(seat) = pre_auth.enter(origin.address.ip()) else { return };
    let (from, via) = (origin.address, origin.via.map(HostId));
    let is_crowded = origin.pressure > FilePressure::Low;
    let connection =
        Arc::new(Connection { peer: link.peer(), from, via, is_crowded, user: Sender::new(0) });
    let service = TowerToHyperService::new(router.layer(Extension(connection.clone())));
    let mut user = connection.user.subscribe();
    let overstayed = async move {
        let shown = async { Ok(user.wait_for(|&id| id != 0).await.is_ok()) };
        let stayed = tokio::time::timeout(ANONYMOUS_FOR, seat.hold(shown)).await;
        let has_shown_user = matches!(stayed, Ok(Ok(_)));
        if has_shown_user && is_crowded {
            tokio::time::sleep(CROWDED_FOR).await;
        }
        (!has_shown_user || is_crowded).then_some(())
    };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    // There are no HTTP/2 pings, since a client that is suspended, or blocked on its output, cannot
    // answer them. The socket finds out a client that is gone.
    builder.http2().timer(TokioTimer::new());
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(link.stream), service) => {}
        Some(()) = overstayed => {}
    }
}

async fn propose<T>(
    context: Shared,
    Extension(caller): Who,
    proposal: Proposal,
) -> Result<Changed<T>, Failure> {
    let answer = context.mailbox.write(move |fleet| fleet.propose(&caller, proposal)).await?;
    Ok(Changed(answer, std::marker::PhantomData))
}

/// Rewrites the framework's own refusals, which are plain text, as problem documents.
async fn as_problem(mut response: Response) -> Response {
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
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
        None,
    )
}

fn problem(status: StatusCode, detail: String, pending: Option<JobId>) -> Response {
    let code = covey_api::ProblemCode::implied_by(status.as_u16(), false);
    let title = status.canonical_reason().unwrap_or_default().into();
    (
        status,
        [(CONTENT_TYPE, PROBLEM)],
        Json(Problem { status: status.as_u16(), code, title, detail, pending }),
    )
        .into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Veiled(shown, reason) => {
                return (Extension(Refusal(reason)), *shown).into_response();
            }
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::Stranger(_) => StatusCode::UNAUTHORIZED,
            Self::OverQuota(_) | Self::TooFast(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Pending(_) => StatusCode::ACCEPTED,
            Self::Busy(_) | Self::Stopping => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let pending = if let Self::Pending(id) = self { Some(id) } else { None };
        let mut response = problem(status, self.to_string(), pending);
        response.headers_mut().extend(match self {
            Self::Stranger(_) => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            Self::TooFast(_) => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        });
        let reason = match self {
            Self::Forbidden(it) | Self::Stranger(it) | Self::OverQuota(it) | Self::TooFast(it) => {
                it
            }
            _ => return response,
        };
        response.extensions_mut().insert(Refusal(reason));
        response
    }
}
