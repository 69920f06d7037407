//! Why a job was not `ok` on a host, as a stable code that programs can branch on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Status;

/// Why a result is not `ok`. A code never changes its meaning, and later versions may add codes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The command ended with an exit code that does not count as success.
    Exited,
    /// A signal ended the command.
    Signalled,
    /// The kernel ended the command for passing its memory limit.
    OutOfMemory,
    /// The host could not start the command or the transfer.
    CannotStart,
    /// The command's input or script stopped before its end.
    InputCut,
    /// A transfer's source could not be read, has changed, or is out of touch.
    SourceFailed,
    /// A transfer's destination could not be written.
    DestinationFailed,
    /// A transfer's destination has no room.
    NoSpace,
    /// No peer could supply a transfer's pieces.
    TransferStalled,
    /// A `verify` has found that the host's copy is not as the source is.
    Differs,
    /// A newer job has taken this one's place.
    Superseded,
    /// The job needs a capability that the host's agent lacks. Upgrade the agent.
    Unsupported,
    /// The host refused a new program for its agent, or went back to the old one.
    UpgradeFailed,
    /// The submitter never sent the job's password or secrets, or the host could not open them.
    SecretsMissing,
    /// The job did not end within its time limit.
    TimeLimit,
    /// A user cancelled the job.
    Cancelled,
    /// An approver rejected the job.
    Rejected,
    /// The host's policy refused the job.
    PolicyDenied,
    /// The host did not accept the password.
    PasswordRefused,
    /// The host refused a grant that was altered, expired or meant for another host.
    BadGrant,
    /// The host stayed offline for as long as the job would wait.
    HostOffline,
    /// The host may have started the job, and its result is unknown.
    HostLost,
    /// The host or the job's user was revoked.
    Revoked,
    /// The job was not started here, because it had failed on too many other hosts.
    TooManyErrors,
    /// The job was stopped before this host's turn came.
    NotStarted,
    /// Any other cause, which the result's `error` describes.
    #[serde(other)]
    Other,
}

impl Reason {
    /// The code of a result that has none, because covey 0.1 reported or stored it. `None` for `ok`.
    pub(crate) fn implied_by(
        status: Status,
        exit_code: Option<i32>,
        signal: Option<i32>,
    ) -> Option<Self> {
        Some(match status {
            Status::Ok => return None,
            Status::Failed if exit_code.is_some() => Self::Exited,
            Status::Failed if signal.is_some() => Self::Signalled,
            Status::Failed | Status::Denied => Self::Other,
            Status::Timeout => Self::TimeLimit,
            Status::Cancelled => Self::Cancelled,
            Status::Unreachable => Self::HostOffline,
            Status::Lost => Self::HostLost,
            Status::Skipped => Self::NotStarted,
        })
    }
}
