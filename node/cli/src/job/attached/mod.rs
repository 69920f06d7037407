//! What the client does while its job runs: it follows the events, and supplies stdin, secrets and files.

pub(super) mod endpoint;
pub(super) mod flow_steps;
pub(super) mod follow;
pub(super) mod secrets;
pub(super) mod stdin;

use std::time::Duration;

/// The wait before a request is sent again, while no master can take it.
pub(super) const RETRY_EVERY: Duration = Duration::from_millis(250);
