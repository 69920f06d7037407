//! When each host of a job starts, and when to stop waiting for it.

mod backlog;
mod limits;
mod restarts;
mod rollout;

pub use backlog::Backlog;
pub use limits::{StopReason, Timeouts};
pub use restarts::order_restarts;
pub use rollout::{Rollout, RolloutAction};
