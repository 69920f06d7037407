//! The calls that differ between operating systems.

#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

pub(crate) use self::system::*;

/// How a command was asked to stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StopSignal {
    CtrlC,
    Terminate,
}
