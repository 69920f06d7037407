//! The HTTPS API and the console. `routes` has the one table of routes and rights, and `v1` the handlers.

mod admission;
mod auth;
mod connection;
mod console;
mod context;
mod descriptors;
mod error;
mod health;
mod json_body;
mod openapi;
mod paging;
mod responses;
mod routes;
mod unread_body;
mod v1;

use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use axum::{Router, middleware};
use covey_master_core::ApiError;

use self::auth::RouteGuard;
pub(crate) use self::connection::{MAX_ANONYMOUS, serve};
use self::context::Context;
pub(crate) use self::descriptors::out_of_files;
use crate::leader::Leader;
use crate::node::Node;
use crate::workers::Rollup;

/// Room for a host file of a million names.
const MAX_BODY_BYTES: usize = 32 << 20;

/// Returns the method and path of every route that needs credentials.
pub fn routes() -> Vec<(String, &'static str)> {
    routes::all().iter().map(|route| (route.method.to_string(), route.path)).collect()
}

pub(crate) fn router(node: Arc<Node>, leader: Leader, rollup: Rollup) -> Router {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| openapi::document(routes::all()));
    let context = Arc::new(Context::new(node, leader, rollup));
    let mut router = console::files().route("/healthz", get(health::check)).route(
        "/openapi.json",
        get(async || ([(CONTENT_TYPE, responses::JSON)], DOCUMENT.as_str())),
    );
    for route in routes::all() {
        let mut handler = route.handler;
        if route.stays_open {
            handler = handler.route_layer(middleware::from_fn_with_state(
                context.clone(),
                descriptors::refuse_when_short,
            ));
        }
        let guard = RouteGuard {
            context: context.clone(),
            needs: route.needs,
            takes_query: route.takes_query,
        };
        router = router.route(
            route.path,
            handler.route_layer(middleware::from_fn_with_state(guard, auth::check)),
        );
    }
    router
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(error::as_problem))
        .layer(middleware::from_fn(unread_body::keep_connection_usable))
        .with_state(context)
}

/// Returns a router that answers every request with this error, for a master that can take none.
pub(crate) fn refusing(error: ApiError) -> Router {
    Router::new().fallback(async |body: Body| {
        unread_body::discard(body).await;
        error::try_again(error)
    })
}
