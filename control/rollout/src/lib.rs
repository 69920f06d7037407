//! When each host of a job starts, and when to stop waiting for it.

mod backlog;
mod restarts;
mod rollout;
mod stop_reason;
mod timeouts;

pub use backlog::Backlog;
pub use restarts::order_restarts;
pub use rollout::{Rollout, RolloutAction};
pub use stop_reason::StopReason;
pub use timeouts::Timeouts;
