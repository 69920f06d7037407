//! The console's files, which anyone may fetch.

use std::sync::Arc;

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::routing::get;

use super::context::Context;

/// The policy allows nothing from elsewhere, nothing inline, and no way from text to markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! embed {
    ($($name:literal),*) => {
        [$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),*]
    };
}

pub(super) fn files() -> Router<Arc<Context>> {
    let files = embed!(
        "address.js",
        "api.js",
        "job/excerpt.js",
        "job/host-map.js",
        "job/output.js",
        "job/page.js",
        "job/part.js",
        "job/steps.js",
        "job/watcher.js",
        "main.js",
        "pages/alerts.js",
        "pages/approvals.js",
        "pages/artifacts.js",
        "pages/audit.js",
        "pages/batches.js",
        "pages/capacity.js",
        "pages/host.js",
        "pages/hosts.js",
        "pages/jobs.js",
        "pages/overview.js",
        "pages/syncs.js",
        "pages/trends.js",
        "pages/workload-logs.js",
        "pages/workload.js",
        "pages/workloads.js",
        "rights.js",
        "ui/controls.js",
        "ui/dom.js",
        "ui/format.js",
        "ui/history-search.js",
        "ui/host-sets.js",
        "ui/live.js",
        "ui/patch.js",
        "ui/plot.js",
        "ui/tables.js",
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
