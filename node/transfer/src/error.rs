//! Why a transfer failed, as a reason that the master and scripts can branch on.

use std::io::{self, ErrorKind};

use covey_report::{Outcome, Reason};

/// Each variant holds the whole message for the user.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TransferError {
    /// The transfer could not get its thread, its user or its destination's name.
    #[error("{0}")]
    CannotStart(String),
    /// The source could not be read or reached, changed, or sent what it should not.
    #[error("{0}")]
    SourceFailed(String),
    #[error("{0}")]
    DestinationFailed(String),
    /// The destination is out of bytes, inodes or quota.
    #[error("{0}")]
    NoSpace(String),
    /// No pieces are arriving.
    #[error("{0}")]
    Stalled(String),
    /// A later job has already written the destination.
    #[error("{0}")]
    Superseded(String),
}

/// Whether writing has failed because a disk is full.
pub fn is_lack_of_space(error: &anyhow::Error) -> bool {
    let of_io = error.downcast_ref().map(|cause| TransferError::of_write(cause, String::new()));
    matches!(of_io.as_ref().or(error.downcast_ref()), Some(TransferError::NoSpace(_)))
}

impl TransferError {
    pub(crate) fn cannot_start(error: impl Into<anyhow::Error>) -> Self {
        Self::CannotStart(format!("{:#}", error.into()))
    }

    pub(crate) fn source_failed(error: impl Into<anyhow::Error>) -> Self {
        Self::SourceFailed(format!("{:#}", error.into()))
    }

    /// Classifies an error from work on the destination. A `TransferError` inside keeps its kind.
    pub(crate) fn at_destination(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            let message = format!("{error:#}");
            match error.downcast_ref::<io::Error>() {
                Some(cause) => Self::of_write(cause, message),
                None => Self::DestinationFailed(message),
            }
        })
    }

    /// Classifies a failed write by its cause.
    pub(crate) fn of_write(cause: &io::Error, message: String) -> Self {
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::NoSpace(message),
            _ => Self::DestinationFailed(message),
        }
    }

    fn reason(&self) -> Reason {
        match self {
            Self::CannotStart(_) => Reason::CannotStart,
            Self::SourceFailed(_) => Reason::SourceFailed,
            Self::DestinationFailed(_) => Reason::DestinationFailed,
            Self::NoSpace(_) => Reason::NoSpace,
            Self::Stalled(_) => Reason::TransferStalled,
            Self::Superseded(_) => Reason::Superseded,
        }
    }
}

impl From<TransferError> for Outcome {
    fn from(error: TransferError) -> Self {
        Self::failed(&error).with_code(error.reason())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_at_the_destination_is_classified_by_its_type_and_never_by_its_text() {
        let writing = |kind| anyhow::Error::new(io::Error::new(kind, "no")).context("cannot write");
        for (error, reason, message) in [
            (writing(ErrorKind::StorageFull), Reason::NoSpace, "cannot write: no"),
            (writing(ErrorKind::QuotaExceeded), Reason::NoSpace, "cannot write: no"),
            (writing(ErrorKind::PermissionDenied), Reason::DestinationFailed, "cannot write: no"),
            (anyhow::anyhow!("not enough space"), Reason::DestinationFailed, "not enough space"),
            (TransferError::Superseded("late".into()).into(), Reason::Superseded, "late"),
        ] {
            let outcome = Outcome::from(TransferError::at_destination(error));
            assert_eq!((outcome.code, outcome.error.as_deref()), (Some(reason), Some(message)));
        }
    }
}
