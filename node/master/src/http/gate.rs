//! Finds who is behind a request, and checks that they may make it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use covey_access::Ability;
use covey_base::{FilePressure, steady_ms, unix_ms};
use covey_pki::{Peer, Principal};
use covey_types::{HostId, JobId, UnixMs};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::{Context, Refusal, come_again};
use crate::Failure;
use crate::fleet::{Caller, Directory, Fleet};
use crate::store::{JOBS, Purpose, UserRecord};

/// How many seconds' worth of a user's requests may come at once.
const BURST_SECONDS: u32 = 5;
const HEAR_OUT_FOR: Duration = Duration::from_secs(10);
const LAPSED: &str = "the user has changed, or the token expired, during the request";

#[derive(Clone, Copy)]
pub(super) enum Needs {
    User,
    /// On any host, or as an admin.
    Right(Ability),
    /// The job's submitter, or an admin. To others it does not exist.
    TheJob,
    /// The token of a link to the console, which is good for nothing else.
    Login,
}

/// What all the requests on one connection share.
pub(super) struct Connection {
    pub(super) peer: Option<Peer>,
    pub(super) from: SocketAddr,
    pub(super) via: Option<HostId>,
    /// The connection came while the master was short of descriptors.
    pub(super) is_crowded: bool,
    /// The last user to have been let in, or zero.
    pub(super) user: watch::Sender<u32>,
}

/// `needs` is a route's.
pub(super) async fn guard(
    State((context, needs, takes_query)): State<(Arc<Context>, Needs, bool)>,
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
    let known = identify(&context.directory.borrow(), &connection, &parts, needs);
    let actor = known.as_ref().map_or("a stranger", |(caller, _)| caller.name()).to_owned();
    let source =
        if known.is_ok() { actor.clone() } else { connection.from.ip().to_canonical().to_string() };
    let admitted = match known {
        Ok((caller, until)) => {
            let admitted = admit(&context, &connection, &caller, needs, &mut parts).await;
            match parts
                .uri
                .query()
                .filter(|it| !takes_query && !it.is_empty())
                .and_then(|it| it.split(['=', '&']).next())
            {
                Some(name) => admitted.and(Err(Failure::Invalid(format!(
                    "unknown parameter `{name}`: this route takes none"
                )))),
                None => admitted.map(|()| (caller, until)),
            }
        }
        Err(failure) => Err(failure),
    };
    let masters = admitted.as_ref().ok().and_then(|_| context.directory.borrow().masters.clone());
    let mut response = match admitted {
        Ok((caller, until)) => {
            let admission = Admission {
                directory: context.directory.clone(),
                user: caller.user.clone(),
                token: token_of(&parts).filter(|_| !matches!(needs, Needs::Login)),
                until,
            };
            parts.extensions.insert(caller);
            let request = Request::from_parts(parts, admission.clone().limit(body));
            match hear_out(request, next).await {
                it if it.status() == StatusCode::BAD_REQUEST && admission.has_lapsed() => {
                    Failure::Busy(LAPSED.into()).into_response()
                }
                it if it.body().size_hint().exact().is_some() => it,
                it => it.map(|body| admission.limit(body)),
            }
        }
        Err(failure) => {
            // As in `hear_out`, but with less patience.
            _ = axum::body::to_bytes(body, 64 << 10).await;
            failure.into_response()
        }
    };
    response
        .headers_mut()
        .extend(masters.map(|it| (HeaderName::from_static(covey_api::MASTERS_HEADER), it)));
    if let Some(Refusal(reason)) = response.extensions().get().cloned() {
        let detail = format!("{what}: {reason}");
        // A client that is told to slow down does so, and is no threat.
        let is_notable = !response.headers().contains_key(RETRY_AFTER);
        let record = move |fleet: &mut Fleet| {
            fleet.audit_noise(&actor, "refusal", None, &detail);
            is_notable.then(|| fleet.note_refusal(&source, &detail));
        };
        _ = context.mailbox.tell(record).await;
    }
    response
}

/// Refuses a request that would stay open, while the master is short of descriptors.
pub(super) async fn spare_files(
    State(context): State<Arc<Context>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    if connection.is_crowded || FilePressure::now() >= FilePressure::NoHosts {
        _ = axum::body::to_bytes(request.into_body(), 64 << 10).await;
        return come_again(context.master.out_of_files());
    }
    next.run(request).await
}

/// Reads on after a refusal. curl reports a stream error, and not the refusal, if its upload is cut short.
async fn hear_out(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let body = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let reader = |body: Arc<Mutex<stream::Fuse<BodyDataStream>>>| {
        stream::poll_fn(move |task| body.lock().expect("no holder panics").poll_next_unpin(task))
    };
    let response =
        next.run(Request::from_parts(parts, Body::from_stream(reader(body.clone())))).await;
    if response.status().is_client_error() {
        let rest = reader(body).take_while(|it| std::future::ready(it.is_ok())).count();
        _ = tokio::time::timeout(HEAR_OUT_FOR, rest).await;
    }
    response
}

/// The hash of its bearer token.
pub(super) fn token_of(parts: &Parts) -> Option<blake3::Hash> {
    let (scheme, token) = parts.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| blake3::hash(token.trim().as_bytes()))
}

/// Also says when a bearer token expires.
fn identify(
    directory: &Directory,
    connection: &Connection,
    parts: &Parts,
    needs: Needs,
) -> Result<(Caller, Option<UnixMs>), Failure> {
    let stranger = |reason: &str| Failure::Stranger(reason.into());
    let (id, key, until) = match (parts.headers.get(AUTHORIZATION), connection.peer) {
        (Some(_), _) => {
            let bearer = token_of(parts).and_then(|hash| directory.bearers.get(&hash));
            let bearer = bearer.filter(|bearer| unix_ms() < bearer.expires_ms);
            let bearer = bearer
                .ok_or_else(|| stranger("the bearer token is unknown, expired or revoked"))?;
            if (bearer.purpose == Purpose::Login) != matches!(needs, Needs::Login) {
                return Err(Failure::Forbidden(
                    "a link's token, and no other, is for opening a session of the console".into(),
                ));
            }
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
        Needs::Right(_) | Needs::User | Needs::Login => Ok(()),
        Needs::TheJob => {
            #[derive(serde::Deserialize)]
            struct Named {
                id: JobId,
            }
            let path = Path::<Named>::from_request_parts(parts, &()).await;
            let Path(Named { id: job }) =
                path.map_err(|rejection| Failure::Invalid(rejection.body_text()))?;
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
    /// Not that of a link, which its request spends.
    token: Option<blake3::Hash>,
    until: Option<UnixMs>,
}

impl Admission {
    fn holds_in(&self, directory: &Directory) -> bool {
        directory.users.get(&self.user.id).is_some_and(|it| Arc::ptr_eq(it, &self.user))
            && self.token.is_none_or(|it| directory.bearers.contains_key(&it))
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
