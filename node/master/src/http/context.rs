//! What the handlers share, and the types that nearly all of them name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::{Extension, Json};
use covey_master_core::{Ask, Caller};
use covey_types::RateLimiter;

use super::error::HttpError;
use crate::artifacts::Uploads;
use crate::leader::Leader;
use crate::node::Node;
use crate::store::Database;
use crate::workers::Rollup;

pub(crate) type Shared = State<Arc<Context>>;
/// The user that [`super::auth::check`] has found behind the request.
pub(crate) type Authenticated = Extension<Caller>;
pub(crate) type Answer<T> = Result<Json<T>, HttpError>;

pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) store: Database,
    pub(crate) leader: Leader,
    pub(crate) rollup: Rollup,
    /// By the user's id, for the users who have a rate limit.
    pub(crate) rate_limiters: Mutex<HashMap<u32, RateLimiter>>,
}

impl Context {
    pub(crate) fn new(node: Arc<Node>, leader: Leader, rollup: Rollup) -> Self {
        Self { store: node.store.clone(), node, leader, rollup, rate_limiters: Mutex::default() }
    }

    pub(crate) fn uploads<'a>(&'a self, caller: &'a Caller) -> Uploads<'a> {
        Uploads { node: &self.node, leader: &self.leader, caller }
    }

    /// Passes a request to the core, whose answer is the whole of the response.
    pub(crate) async fn answer<R: Ask>(&self, request: R) -> Answer<R::Answer> {
        Ok(Json(self.leader.ask(request).await?))
    }
}
