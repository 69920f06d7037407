//! The socket calls that differ between operating systems.

#[cfg_attr(target_os = "linux", path = "linux_tcp.rs")]
#[cfg_attr(not(target_os = "linux"), path = "plain_tcp.rs")]
mod tcp;

pub(crate) use self::tcp::*;

/// Whether a listener sets `SO_REUSEADDR`. On Unix, a daemon that restarts would otherwise find its port taken for a
/// minute. On Windows, the option would let another program take the port.
pub(crate) const REUSES_ADDRESSES: bool = cfg!(unix);
