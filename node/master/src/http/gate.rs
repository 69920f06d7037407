//! Finds who is behind a request, and checks that they may make it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use covey_job::{Ability, HostId, JobId, UnixMs};
use covey_link::{Peer, Principal, steady_ms, unix_ms};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::{Context, Refusal};
use crate::fleet::{Caller, Directory, Failure, Fleet};
use crate::store::{JOBS, UserRecord};

/// How many seconds' worth of a user's requests may come at once.
const BURST_SECONDS: u32 = 5;
const LAPSED: &str = "the user has changed, or the token expired, during the request";

#[derive(Clone, Copy)]
pub(super) enum Needs {
    User,
    /// On any host, or as an admin.
    Right(Ability),
    /// The job's submitter, or an admin. To others it does not exist.
    TheJob,
}

/// What all the requests on one connection share.
pub(super) struct Connection {
    pub(super) peer: Option<Peer>,
    pub(super) from: SocketAddr,
    pub(super) via: Option<HostId>,
    /// The last user to have been let in, or zero.
    pub(super) user: watch::Sender<u32>,
}

/// `needs` is a route's.
pub(super) async fn guard(
    State((context, needs)): State<(Arc<Context>, Needs)>,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, body) = request.into_parts();
    let connection = parts.extensions.get::<Arc<Connection>>().cloned().expect("`serve` adds it");
    let what = format!(
        "{} {} from {}",
        parts.method,
        parts.uri.path(),
        connection.from.ip().to_canonical()
    );
    let known = identify(&context.directory.borrow(), &connection, &parts);
    let actor = known.as_ref().map_or("a stranger", |(caller, _)| caller.name()).to_owned();
    let admitted = match known {
        Ok((caller, until)) => {
            admit(&context, &connection, &caller, needs, &mut parts).await.map(|()| (caller, until))
        }
        Err(failure) => Err(failure),
    };
    let masters = admitted.as_ref().ok().and_then(|_| context.directory.borrow().masters.clone());
    let mut response = match admitted {
        Ok((caller, until)) => {
            let admission = Admission {
                directory: context.directory.clone(),
                user: caller.user.clone(),
                until,
            };
            parts.extensions.insert(caller);
            match next.run(Request::from_parts(parts, admission.clone().limit(body))).await {
                it if it.status() == StatusCode::BAD_REQUEST && admission.has_lapsed() => {
                    Failure::Busy(LAPSED.into()).into_response()
                }
                it if it.body().size_hint().exact().is_some() => it,
                it => it.map(|body| admission.limit(body)),
            }
        }
        Err(failure) => {
            // curl reports a stream error, and not the refusal, if its upload is cut short.
            _ = axum::body::to_bytes(body, 64 << 10).await;
            failure.into_response()
        }
    };
    response
        .headers_mut()
        .extend(masters.map(|it| (HeaderName::from_static(covey_api::MASTERS_HEADER), it)));
    if let Some(Refusal(reason)) = response.extensions().get().cloned() {
        let detail = format!("{what}: {reason}");
        _ = context
            .mailbox
            .tell(move |fleet| fleet.audit_noise(&actor, "refusal", None, &detail))
            .await;
    }
    response
}

/// Also says when a bearer token expires.
fn identify(
    directory: &Directory,
    connection: &Connection,
    parts: &Parts,
) -> Result<(Caller, Option<UnixMs>), Failure> {
    let stranger = |reason: &str| Failure::Stranger(reason.into());
    let (id, key, until) = match (parts.headers.get(AUTHORIZATION), connection.peer) {
        (Some(header), _) => {
            let words = header.to_str().ok().and_then(|text| text.split_once(' '));
            let token =
                words.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim());
            let bearer =
                token.and_then(|token| directory.bearers.get(&blake3::hash(token.as_bytes())));
            let bearer = bearer.filter(|bearer| unix_ms() < bearer.expires_ms);
            let bearer = bearer
                .ok_or_else(|| stranger("the bearer token is unknown, expired or revoked"))?;
            (bearer.user, None, Some(bearer.expires_ms))
        }
        (None, Some(Peer { principal: Principal::User(id), key })) => (id, Some(key), None),
        (None, Some(peer)) => {
            return Err(Failure::Forbidden(format!("{} may not use the API", peer.principal)));
        }
        (None, None) => {
            return Err(stranger("this route needs a profile's certificate, or a bearer token"));
        }
    };
    Ok((Caller { user: directory.find(id, key)?, key, via: connection.via }, until))
}

async fn admit(
    context: &Context,
    connection: &Connection,
    caller: &Caller,
    needs: Needs,
    parts: &mut Parts,
) -> Result<(), Failure> {
    let UserRecord { id, name, limits, .. } = &*caller.user;
    if let Some(rate) = limits.max_rate {
        let mut allowances = context.allowances.lock().expect("no holder panics");
        if !allowances.entry(*id).or_default().take(
            steady_ms(),
            rate,
            rate.saturating_mul(BURST_SECONDS),
        ) {
            return Err(Failure::TooFast(format!("{name} may make only {rate} requests a second")));
        }
    }
    if connection.user.send_replace(*id) != *id {
        let how = if caller.key.is_some() { "a profile" } else { "a bearer token" };
        let (name, detail) =
            (name.clone(), format!("from {}, with {how}", connection.from.ip().to_canonical()));
        // One with no rights has no other way to fill the log.
        let record = if caller.user.rights.is_empty() { Fleet::audit_noise } else { Fleet::audit };
        context.mailbox.tell(move |fleet| record(fleet, &name, "login", None, &detail)).await?;
    }
    match needs {
        Needs::Right(ability) if !caller.user.can(ability) => {
            Err(Failure::Forbidden(format!("{name} lacks the right `{ability}`")))
        }
        Needs::Right(_) | Needs::User => Ok(()),
        Needs::TheJob => {
            let path = Path::<JobId>::from_request_parts(parts, &()).await;
            let Path(job) = path.map_err(|rejection| Failure::Invalid(rejection.body_text()))?;
            let missing = Failure::NotFound(format!("there is no job {job}"));
            match context.state.get(JOBS, job)? {
                Some(record) if caller.owns(&record.user) => Ok(()),
                Some(_) => Err(missing.veiling("it is another user's")),
                None => Err(missing),
            }
        }
    }
}

/// A request is good only while its token lasts and its user is unchanged. The client then asks again.
#[derive(Clone)]
struct Admission {
    directory: watch::Receiver<Directory>,
    user: Arc<UserRecord>,
    until: Option<UnixMs>,
}

impl Admission {
    fn holds_in(&self, directory: &Directory) -> bool {
        directory.users.get(&self.user.id).is_some_and(|it| Arc::ptr_eq(it, &self.user))
            && self.until.is_none_or(|until| unix_ms() < until)
    }

    fn has_lapsed(&self) -> bool {
        !self.holds_in(&self.directory.borrow())
    }

    /// Breaks the body off when it lapses, so that no part passes for the whole.
    fn limit(self, body: Body) -> Body {
        let (mut directory, at_end) = (self.directory.clone(), self.clone());
        let lapse = async move {
            let left_ms = self.until.map_or(u64::MAX, |until| until.saturating_sub(unix_ms()) + 1);
            _ = tokio::time::timeout(
                Duration::from_millis(left_ms),
                directory.wait_for(|it| !self.holds_in(it)),
            )
            .await;
        };
        let verdict =
            stream::once(async move { at_end.has_lapsed().then(|| Err(axum::Error::new(LAPSED))) });
        Body::from_stream(
            body.into_data_stream().take_until(lapse).chain(verdict.filter_map(std::future::ready)),
        )
    }
}
