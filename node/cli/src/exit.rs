//! The exit codes.

use std::process::ExitCode;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Ok,
    /// Some host is not ok, or a check has failed.
    SomeNotOk,
    NothingStarted,
    /// The job was accepted, and then the master was lost.
    MasterLost,
    Interrupted,
    /// The largest of the hosts' own codes.
    Remote(u8),
}

/// Scripts depend on these numbers.
impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(match exit {
            Exit::Ok => 0,
            Exit::SomeNotOk => 1,
            Exit::NothingStarted => 2,
            Exit::MasterLost => 3,
            Exit::Interrupted => 130,
            Exit::Remote(code) => code,
        })
    }
}
