//! Keeps the master's last file descriptors for short requests.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use covey_base::FilePressure;
use covey_master_core::ApiError;

use super::connection::Connection;
use super::context::Shared;
use super::{error, unread_body};
use crate::node::Node;

/// Guards a route whose requests stay open.
pub(super) async fn refuse_when_short(
    context: Shared,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    if connection.is_crowded || FilePressure::now() >= FilePressure::NoHosts {
        unread_body::discard(request.into_body()).await;
        return error::try_again(out_of_files(&context.node));
    }
    next.run(request).await
}

pub(crate) fn out_of_files(node: &Node) -> ApiError {
    ApiError::busy(format!(
        "the master {} has too many connections for its limit of {} open files; try again, or raise \
         that limit (`ulimit -n`, or LimitNOFILE= in its unit)",
        node.name(),
        covey_base::file_limit()
    ))
}
