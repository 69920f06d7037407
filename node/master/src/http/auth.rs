//! Finds who is behind a request, checks that they may make it, and audits refusals.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use covey_access::Ability;
use covey_base::{steady_time, wall_time};
use covey_master_core::request::{AuditLogin, AuditRefusal};
use covey_master_core::{ApiError, Caller, Directory};
use covey_pki::{Peer, Principal};
use covey_report::ProblemCode;
use covey_types::{JobId, Timestamp};

use super::admission::{Admission, LAPSED};
use super::connection::Connection;
use super::context::Context;
use super::error::HttpError;
use super::unread_body;
use crate::store::{BearerPurpose, UserRecord};

/// How many seconds' worth of a user's requests may come at once.
const BURST_SECONDS: u32 = 5;

/// Who may use a route.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needs {
    User,
    /// A user who has this right on any host, or an admin.
    Right(Ability),
    /// The job's submitter, or an admin. To others the job does not exist.
    JobOwner,
    /// The token of a link to the console, which is good for nothing else.
    Login,
}

/// What [`check`] knows of the route that it stands before.
#[derive(Clone)]
pub(super) struct RouteGuard {
    pub(super) context: Arc<Context>,
    pub(super) needs: Needs,
    pub(super) takes_query: bool,
}

struct Identified {
    caller: Caller,
    /// When the caller's bearer token expires.
    expires_at: Option<Timestamp>,
}

pub(super) async fn check(
    State(guard): State<RouteGuard>,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, body) = request.into_parts();
    let connection = parts.extensions.get::<Arc<Connection>>().cloned().expect("`serve` adds it");
    let ip = connection.from.ip().to_canonical();
    let what = format!("{} {} from {ip}", parts.method, parts.uri.path());
    let leader = &guard.context.leader;

    let identified = identify(&leader.directory.borrow(), &connection, &parts, guard.needs);
    let user_name = identified.as_ref().ok().map(|it| it.caller.name().to_owned());
    let admitted = match identified {
        Ok(identified) => {
            admit(&guard, &connection, &identified.caller, &mut parts).await.map(|()| identified)
        }
        Err(error) => Err(error),
    };
    let response = match admitted {
        Ok(identified) => run_handler(&guard, identified, parts, body, next).await,
        Err(error) => {
            unread_body::discard(body).await;
            HttpError::from(error).into_response()
        }
    };

    if let Some(error) = response.extensions().get::<ApiError>()
        && let Some(reason) = error.refusal_reason()
    {
        // A client that is told to slow down does so, and is no sign of an attack.
        let is_suspect = error.code() != ProblemCode::RateLimited;
        let source = is_suspect.then(|| user_name.clone().unwrap_or_else(|| ip.to_string()));
        let actor = user_name.unwrap_or_else(|| "a stranger".into());
        let refusal = AuditRefusal { actor, source, detail: format!("{what}: {reason}") };
        leader.tell(refusal).await;
    }
    response
}

/// Returns the hash of the request's bearer token.
pub(super) fn bearer_token(parts: &Parts) -> Option<blake3::Hash> {
    let (scheme, token) = parts.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| blake3::hash(token.trim().as_bytes()))
}

fn identify(
    directory: &Directory,
    connection: &Connection,
    parts: &Parts,
    needs: Needs,
) -> Result<Identified, ApiError> {
    let via = connection.via;
    if parts.headers.contains_key(AUTHORIZATION) {
        let bearer = bearer_token(parts)
            .and_then(|hash| directory.bearers.get(hash.as_bytes()))
            .filter(|bearer| wall_time() < bearer.expires_at)
            .ok_or_else(|| {
                ApiError::unauthenticated("the bearer token is unknown, expired or revoked")
            })?;
        if (bearer.purpose == BearerPurpose::Login) != (needs == Needs::Login) {
            return Err(ApiError::forbidden(
                "a link's token, and no other, is for opening a session of the console",
            ));
        }
        let caller = Caller { user: directory.find(bearer.user, None)?, key: None, via };
        return Ok(Identified { caller, expires_at: Some(bearer.expires_at) });
    }
    match connection.peer {
        Some(Peer { principal: Principal::User(id), key }) => {
            let key = Some(key.0.into());
            Ok(Identified {
                caller: Caller { user: directory.find(id, key)?, key, via },
                expires_at: None,
            })
        }
        Some(peer) => Err(ApiError::forbidden(format!("{} may not use the API", peer.principal))),
        None => Err(ApiError::unauthenticated(
            "this route needs a profile's certificate, or a bearer token",
        )),
    }
}

async fn admit(
    guard: &RouteGuard,
    connection: &Connection,
    caller: &Caller,
    parts: &mut Parts,
) -> Result<(), ApiError> {
    let context = &guard.context;
    check_rate(context, &caller.user)?;
    if connection.user.send_replace(Some(caller.user.id)) != Some(caller.user.id) {
        let how = if caller.key.is_some() { "a profile" } else { "a bearer token" };
        let detail = format!("from {}, with {how}", connection.from.ip().to_canonical());
        context.leader.tell(AuditLogin { user: caller.user.clone(), detail }).await;
    }
    match guard.needs {
        Needs::Right(ability) if !caller.user.can(ability) => {
            return Err(ApiError::forbidden(format!(
                "{} lacks the right `{ability}`",
                caller.name()
            )));
        }
        Needs::JobOwner => check_job_owner(context, caller, parts).await?,
        Needs::Right(_) | Needs::User | Needs::Login => {}
    }
    if !guard.takes_query
        && let Some(query) = parts.uri.query().filter(|it| !it.is_empty())
    {
        let name = query.split(['=', '&']).next().unwrap_or_default();
        return Err(ApiError::invalid(format!(
            "unknown parameter `{name}`: this route takes none"
        )));
    }
    Ok(())
}

fn check_rate(context: &Context, user: &UserRecord) -> Result<(), ApiError> {
    let Some(rate) = user.limits.max_rate else { return Ok(()) };
    let mut limiters = context.rate_limiters.lock().expect("no holder panics");
    if limiters.entry(user.id).or_default().take(
        steady_time(),
        rate,
        rate.saturating_mul(BURST_SECONDS),
    ) {
        return Ok(());
    }
    Err(ApiError::new(
        ProblemCode::RateLimited,
        format!("{} may make only {rate} requests a second", user.name),
    ))
}

async fn check_job_owner(
    context: &Context,
    caller: &Caller,
    parts: &mut Parts,
) -> Result<(), ApiError> {
    #[derive(serde::Deserialize)]
    struct JobPath {
        id: JobId,
    }
    let path = Path::<JobPath>::from_request_parts(parts, &()).await;
    let id = path.map_err(|rejection| ApiError::invalid(rejection.body_text()))?.id;
    if !caller.owns(&context.store.job(id)?.user) {
        return Err(ApiError::no_such_job(id).masking("it is another user's"));
    }
    Ok(())
}

async fn run_handler(
    guard: &RouteGuard,
    identified: Identified,
    mut parts: Parts,
    body: Body,
    next: Next,
) -> Response {
    let leader = &guard.context.leader;
    let admission = Admission {
        directory: leader.directory.clone(),
        user: identified.caller.user.clone(),
        // The token of a link is spent by its own request.
        token: bearer_token(&parts).filter(|_| guard.needs != Needs::Login),
        expires_at: identified.expires_at,
    };
    let masters =
        leader.api_addresses.borrow().as_deref().and_then(|it| HeaderValue::from_str(it).ok());
    parts.extensions.insert(identified.caller);
    let request = Request::from_parts(parts, admission.clone().limit(body));

    let mut response = unread_body::read_on_after_refusal(request, next).await;
    let is_streamed = response.body().size_hint().exact().is_none();
    // A handler whose body was broken off takes that for the client's fault.
    if response.status() == StatusCode::BAD_REQUEST && admission.has_lapsed() {
        response = HttpError::from(ApiError::busy(LAPSED)).into_response();
    } else if is_streamed {
        response = response.map(|body| admission.limit(body));
    }
    if let Some(masters) = masters {
        response.headers_mut().insert(covey_api::MASTERS_HEADER, masters);
    }
    response
}
