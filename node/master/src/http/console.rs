//! The console's files, which anyone may fetch, and the routes by which a browser gets its token.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::http::request::Parts;
use axum::routing::get;
use axum::{Extension, Json, Router};
use covey_api::Bearer;

use super::answers::Created;
use super::openapi::Input;
use super::{Answer, Context, Shared, Who, gate};
use crate::Failure;

/// Nothing from elsewhere, nothing inline, and no way from text to markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! embed {
    ($($name:literal),*) => {
        [$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),*]
    };
}

pub(super) fn files() -> Router<Arc<Context>> {
    let files = embed!(
        "api.js",
        "dom.js",
        "fold.js",
        "format.js",
        "hostmap.js",
        "hosts.js",
        "job.js",
        "jobs.js",
        "logs.js",
        "main.js",
        "overview.js",
        "plot.js",
        "trends.js",
        "watcher.js",
        "icon.svg",
        "style.css"
    );
    let page = ("/", include_str!("../../console/index.html"));
    files.into_iter().chain([page]).fold(Router::new(), |router, (path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (CACHE_CONTROL, "no-cache"),
            (REFERRER_POLICY, "no-referrer"),
        ];
        router.route(path, get(move || std::future::ready((headers.clone(), text))))
    })
}

/// The hash of the request's bearer token.
pub(super) struct Shown(blake3::Hash);

impl<S: Sync> FromRequestParts<S> for Shown {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        gate::token_of(parts)
            .map(Self)
            .ok_or_else(|| Failure::Forbidden("this is no session of the console".into()))
    }
}

impl Input for Shown {}

pub(super) async fn link(
    context: Shared,
    Extension(caller): Who,
) -> Result<Created<Bearer>, Failure> {
    context.mailbox.write(move |fleet| fleet.create_login(&caller)).await.map(Created)
}

pub(super) async fn log_in(
    context: Shared,
    Extension(caller): Who,
    Shown(token): Shown,
) -> Result<Created<Bearer>, Failure> {
    context.mailbox.write(move |fleet| fleet.open_session(&caller, token)).await.map(Created)
}

pub(super) async fn log_out(context: Shared, Shown(token): Shown) -> Answer<()> {
    context.mailbox.write(move |fleet| fleet.close_session(token)).await.map(Json)
}
