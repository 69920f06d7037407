//! `/healthz`: whether a job could start now.

use std::time::Duration;

use covey_master_core::ApiError;
use covey_master_core::request::TestStore;
use covey_report::ProblemCode;

use super::context::Shared;
use super::error::HttpError;

/// Load balancers usually wait 5 s for a health check.
const COMMIT_WITHIN: Duration = Duration::from_secs(3);

/// Answers `ok` only once a commit has gone through, in this second or the last.
pub(super) async fn check(context: Shared) -> Result<&'static str, HttpError> {
    let error = match tokio::time::timeout(COMMIT_WITHIN, context.leader.ask(TestStore {})).await {
        Ok(Ok(())) => return Ok("ok\n"),
        Ok(Err(_)) => {
            ApiError::new(ProblemCode::Interrupted, "the leader is stopping, or has lost the lead")
        }
        Err(_) => ApiError::busy("the leader has not been able to commit for 3s; look at its disk"),
    };
    Err(error.into())
}
