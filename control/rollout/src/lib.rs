//! When each host of a job starts, and when to stop waiting for it.

mod backlog;
mod restarts;
mod rollout;

pub use backlog::Backlog;
pub use restarts::order_restarts;
pub use rollout::{Rollout, RolloutAction, StopReason, Timeouts};
