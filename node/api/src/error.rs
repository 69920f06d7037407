//! Why a request to the master failed, sorted by whether it may have taken effect.

use covey_link::DialError;

use crate::{Problem, ProblemCode};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The request was never sent.
    #[error("no master can be reached: {0}")]
    Unreachable(DialError),
    /// The masters have no leader, so the request was not carried out.
    #[error("{0}")]
    Leaderless(String),
    /// The connection broke, so the request may or may not have taken effect.
    #[error("lost the master: {0}")]
    Broken(String),
    /// The master answered with a problem. Its code is never `Unknown`: where the master gave none that
    /// this version knows, it is the one that the HTTP status implies.
    #[error(transparent)]
    Refused(Problem),
    /// The request could not be written, or the answer could not be read.
    #[error("{0}")]
    Malformed(String),
}

impl ClientError {
    /// The code of the master's refusal, if that is what this is.
    pub fn code(&self) -> Option<ProblemCode> {
        match self {
            Self::Refused(problem) => Some(problem.code),
            _ => None,
        }
    }

    /// The id under which a change waits for a second person, if that is why it was not made.
    pub fn pending(&self) -> Option<covey_types::JobId> {
        if let Self::Refused(problem) = self { problem.pending } else { None }
    }

    /// Whether the same request might succeed later.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Leaderless(_) | Self::Broken(_) => true,
            Self::Refused(problem) => problem.code.is_unavailable(),
            Self::Malformed(_) => false,
        }
    }

    /// Keeps only the root cause, since the layers of hyper's errors say nothing to a user.
    pub(crate) fn broken(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let outermost: &dyn std::error::Error = &*error;
        let causes = std::iter::successors(Some(outermost), |error| error.source());
        Self::Broken(causes.last().map(ToString::to_string).unwrap_or_default())
    }

    pub fn malformed(error: impl std::fmt::Display) -> Self {
        Self::Malformed(format!("malformed API message: {error}"))
    }
}
