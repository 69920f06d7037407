//! Decides when each host of a job starts, and when to stop waiting for it.

mod rollout;

pub use rollout::{Action, Halt, Patience, Rollout};
