//! Why a request was not carried out.

use covey_spec::RequestError;
use covey_types::JobId;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    /// No one that the fleet knows has asked.
    #[error("{0}")]
    Stranger(String),
    /// A refusal that must look like another failure, with its true reason for the audit log.
    #[error("{0}")]
    Veiled(Box<Failure>, String),
    #[error("{0}")]
    OverQuota(String),
    #[error("{0}")]
    TooFast(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("the change waits for a second person: covey job approve {0}")]
    Pending(JobId),
    #[error("{0}")]
    Busy(String),
    #[error(
        "the master is stopping, or has lost the lead; if this was a change, look whether it was made"
    )]
    Stopping,
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        Self::invalid(error)
    }
}

impl Failure {
    pub(crate) fn invalid(error: impl ToString) -> Self {
        Self::Invalid(error.to_string())
    }

    /// Says where in a request it is.
    pub(crate) fn at(mut self, place: &str) -> Self {
        match &mut self {
            Self::Invalid(text) | Self::Forbidden(text) | Self::OverQuota(text) => {
                text.insert_str(0, &format!("{place}: "))
            }
            Self::Veiled(shown, _) => {
                **shown = std::mem::replace(&mut **shown, Self::Stopping).at(place)
            }
            _ => {}
        }
        self
    }

    pub(crate) fn veiling(self, reason: impl Into<String>) -> Self {
        Self::Veiled(self.into(), reason.into())
    }
}
