//! Why a request is invalid, whatever the state of the fleet.

use super::JobKind;
use super::exec::ExecRequestError;
use super::transfer::TransferRequestError;
use super::upgrade::UpgradeRequestError;
use crate::{PaceError, SecretsError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("{}", foreign_field_message(*.kind, .field))]
    ForeignField { kind: JobKind, field: &'static str },
    #[error("{field} must be from {min_seconds}s to ten years")]
    TimeOutOfRange { field: &'static str, min_seconds: u32 },
    #[error("utc_offset_seconds is out of range")]
    UtcOffset,
    #[error(
        "--exclude {0:?} spares less than it did in covey 0.1, for which this job may have been written; \
         check it, and submit the job anew with a newer client, or with rsync_patterns in the API"
    )]
    NarrowedExclusion(String),
    #[error("give sealed, or else password and secrets")]
    SealedAndPlainSecrets,
    #[error("a flow needs its text, in flow")]
    NoFlowText,
    #[error("this version of covey cannot read the stored request: {0}")]
    Unreadable(String),
    #[error(transparent)]
    Pace(#[from] PaceError),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error(transparent)]
    Exec(#[from] ExecRequestError),
    #[error(transparent)]
    Transfer(#[from] TransferRequestError),
    #[error(transparent)]
    Upgrade(#[from] UpgradeRequestError),
}

fn foreign_field_message(kind: JobKind, field: &str) -> String {
    match kind {
        JobKind::Flow => format!("a flow takes no {field}; its steps do"),
        _ => format!("this kind of job takes no {field}"),
    }
}
