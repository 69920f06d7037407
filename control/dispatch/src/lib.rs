//! Decides when each host of a job starts, when to stop waiting for it, and how its output travels.

mod reader;
mod rollout;
mod teller;

pub use reader::{Answer, Ask, Reader, Shown};
pub use rollout::{Action, Halt, Patience, Rollout};
pub use teller::Teller;
