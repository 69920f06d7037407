//! `/healthz`: whether a job could start now.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::{Shared, problem};
use crate::fleet::Fleet;

/// Load balancers usually wait 5 s for a health check.
const COMMIT_WITHIN: Duration = Duration::from_secs(3);

/// Answers `ok` only once a commit has gone through, in this second or the last.
pub(super) async fn check(context: Shared) -> Response {
    let committed = tokio::time::timeout(COMMIT_WITHIN, context.mailbox.change(Fleet::test_store));
    let trouble = match committed.await {
        Ok(Ok(())) => return "ok\n".into_response(),
        Ok(Err(_)) => "the leader is stopping, or has lost the lead",
        Err(_) => "the leader has not been able to commit for 3s; look at its disk",
    };
    problem(StatusCode::SERVICE_UNAVAILABLE, trouble.into(), None)
}
