//! Why a request was not carried out.

use std::fmt::Display;

use covey_hosts::SelectError;
use covey_report::ProblemCode;
use covey_spec::RequestError;
use covey_types::JobId;

use crate::store::StoreError;

const TEN_YEARS_SECONDS: f64 = 3650.0 * 86_400.0;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: ProblemCode,
    message: String,
    /// The id under which a change waits for approval.
    pending: Option<JobId>,
    /// The true reason for a refusal that must look like another error. Only the audit log gets it.
    masked_reason: Option<String>,
}

impl ApiError {
    pub fn new(code: ProblemCode, message: impl Display) -> Self {
        Self { code, message: message.to_string(), pending: None, masked_reason: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ProblemCode::InvalidRequest, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(ProblemCode::NotFound, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(ProblemCode::Conflict, message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(ProblemCode::Forbidden, message)
    }

    pub fn unauthenticated(message: impl Display) -> Self {
        Self::new(ProblemCode::Unauthenticated, message)
    }

    pub fn over_quota(message: impl Display) -> Self {
        Self::new(ProblemCode::OverQuota, message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(ProblemCode::Busy, message)
    }

    /// The alternate format makes an `anyhow::Error` show its causes.
    pub fn internal(error: impl Display) -> Self {
        Self::new(ProblemCode::Internal, format_args!("{error:#}"))
    }

    /// For a request whose reply will never come, because the core has been dropped.
    pub fn interrupted() -> Self {
        let message = "the master is stopping, or has lost the lead; if this was a change, check whether it was made";
        Self::new(ProblemCode::Interrupted, message)
    }

    pub fn no_such_job(id: JobId) -> Self {
        Self::not_found(format_args!("there is no job {id}"))
    }

    pub(crate) fn no_such_transfer(id: JobId) -> Self {
        Self::not_found(format_args!("job {id} is not a running transfer"))
    }

    pub(crate) fn awaiting_approval(id: JobId) -> Self {
        let message = format!("the change waits for a second person: covey job approve {id}");
        Self { pending: Some(id), ..Self::new(ProblemCode::AwaitingApproval, message) }
    }

    /// Marks this error as the cover for a refusal, so that the caller cannot learn what exists.
    pub fn masking(self, reason: impl Into<String>) -> Self {
        Self { masked_reason: Some(reason.into()), ..self }
    }

    /// Says where in the request the error is.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds another mistake in the same request, on a line of its own.
    pub(crate) fn followed_by(self, other: &Self) -> Self {
        Self { message: format!("{}\n{}", self.message, other.message), ..self }
    }

    pub(crate) fn with_hint(self, hint: impl Display) -> Self {
        Self { message: format!("{}; {hint}", self.message), ..self }
    }

    pub fn code(&self) -> ProblemCode {
        self.code
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn pending(&self) -> Option<JobId> {
        self.pending
    }

    /// What the audit log should say, if the request was refused for who made it.
    pub fn refusal_reason(&self) -> Option<&str> {
        let is_refusal = matches!(
            self.code,
            ProblemCode::Unauthenticated
                | ProblemCode::Forbidden
                | ProblemCode::DangerousCommand
                | ProblemCode::OverQuota
                | ProblemCode::RateLimited
        );
        self.masked_reason.as_deref().or(is_refusal.then_some(&self.message))
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Self::internal(error)
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        Self::invalid(error)
    }
}

impl From<SelectError> for ApiError {
    fn from(error: SelectError) -> Self {
        Self::new(error.code(), error)
    }
}

/// Converts a time from a request to milliseconds. `field` names it in the error.
pub(crate) fn seconds_to_ms(field: &str, seconds: f64, least: f64) -> Result<u64, ApiError> {
    if !(least..=TEN_YEARS_SECONDS).contains(&seconds) {
        return Err(ApiError::invalid(format!("{field} must be from {least}s to ten years")));
    }
    Ok((seconds * 1000.0).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_masked_refusal_shows_its_cover_and_audits_its_reason() {
        let error = ApiError::no_such_job(JobId(1)).masking("it is another user's").at("line 3");
        assert_eq!(error.code(), ProblemCode::NotFound);
        assert_eq!(error.message(), "line 3: there is no job 0000000000000001");
        assert_eq!(error.refusal_reason(), Some("it is another user's"));
        assert_eq!(ApiError::invalid("bad").refusal_reason(), None);
        assert_eq!(ApiError::forbidden("no").refusal_reason(), Some("no"));
    }
}
