//! Why the API refused a request, as a stable code that programs can branch on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why a request was not carried out. A code never changes its meaning, and later versions may add codes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    /// The change is recorded, and waits for a second person.
    AwaitingApproval,
    /// The request is wrong in a way that has no code of its own.
    InvalidRequest,
    /// The request names a host that the fleet does not have, or that the caller may not see.
    UnknownHost,
    /// The selection matches no hosts.
    NoHosts,
    /// Every selected host is offline, and the request asks to leave offline hosts out.
    HostsOffline,
    /// The text of a flow has errors.
    InvalidFlow,
    /// The caller has no valid certificate or token.
    Unauthenticated,
    /// The caller lacks a right.
    Forbidden,
    /// A rule for dangerous commands blocks the command.
    DangerousCommand,
    /// What the path names does not exist, or the caller may not see it.
    NotFound,
    /// The path exists, but not for this method.
    MethodNotAllowed,
    /// The request does not fit the present state of what it would change.
    Conflict,
    /// The idempotency key was used for a different job.
    IdempotencyConflict,
    /// The body is over its limit.
    TooLarge,
    /// The master has no room to keep the files.
    NoSpace,
    /// The body is not of the content type that the route takes.
    UnsupportedMediaType,
    /// The body is JSON, but has an unknown field, a missing one, or a value of the wrong type.
    InvalidBody,
    /// The caller already has as much running or stored as their limits allow.
    OverQuota,
    /// The caller sends requests too fast. The same request may be sent again after `Retry-After`.
    RateLimited,
    /// The master failed. Its log has more.
    Internal,
    /// The master cannot take the request now, and has done nothing.
    Busy,
    /// This master does not lead, and cannot reach a leader. It has done nothing.
    NotLeader,
    /// The master is stopping or has lost the lead. A change may or may not have been made.
    Interrupted,
    /// A code from a later version, or no code, as from covey 0.1.
    #[default]
    #[schemars(skip)]
    #[serde(other)]
    Unknown,
}

impl ProblemCode {
    /// The HTTP status that goes with this code.
    pub fn status(self) -> u16 {
        match self {
            Self::AwaitingApproval => 202,
            Self::InvalidRequest
            | Self::UnknownHost
            | Self::NoHosts
            | Self::HostsOffline
            | Self::InvalidFlow => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden | Self::DangerousCommand => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Conflict | Self::IdempotencyConflict => 409,
            Self::TooLarge | Self::NoSpace => 413,
            Self::UnsupportedMediaType => 415,
            Self::InvalidBody => 422,
            Self::OverQuota | Self::RateLimited => 429,
            Self::Internal | Self::Unknown => 500,
            Self::Busy | Self::NotLeader | Self::Interrupted => 503,
        }
    }

    /// Whether the request itself is at fault, so that it must be corrected before it is sent again.
    pub fn is_invalid_request(self) -> bool {
        self.status() == Self::InvalidRequest.status()
    }

    /// Whether the master could not serve the request just then, so that it may succeed later.
    pub fn is_unavailable(self) -> bool {
        matches!(self, Self::Busy | Self::NotLeader | Self::Interrupted)
    }

    /// The most general code for a response that has only its HTTP status, and perhaps a `Retry-After`.
    pub fn implied_by(status: u16, has_retry_after: bool) -> Self {
        match status {
            202 => Self::AwaitingApproval,
            401 => Self::Unauthenticated,
            403 => Self::Forbidden,
            404 => Self::NotFound,
            405 => Self::MethodNotAllowed,
            409 => Self::Conflict,
            413 => Self::TooLarge,
            415 => Self::UnsupportedMediaType,
            422 => Self::InvalidBody,
            429 if has_retry_after => Self::RateLimited,
            429 => Self::OverQuota,
            400..500 => Self::InvalidRequest,
            503 if has_retry_after => Self::NotLeader,
            503 => Self::Interrupted,
            _ => Self::Internal,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_implied_code_has_the_status_that_implied_it() {
        for status in [202, 400, 401, 403, 404, 405, 409, 413, 415, 422, 429, 500, 503] {
            for has_retry_after in [false, true] {
                assert_eq!(ProblemCode::implied_by(status, has_retry_after).status(), status);
            }
        }
    }

    #[test]
    fn a_later_versions_code_is_read_as_unknown() {
        let read = |text| serde_json::from_str::<ProblemCode>(text).unwrap();
        assert_eq!(read(r#""no_hosts""#), ProblemCode::NoHosts);
        assert_eq!(read(r#""no_fit""#), ProblemCode::Unknown);
    }
}
