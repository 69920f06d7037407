//! Decides when each host of a job starts, when to stop waiting for it, and how messages and output
//! travel through the tree.

mod choice;
mod clock;
mod hub;
mod reader;
mod rollout;
mod roster;
mod teller;
pub mod topology;

pub use choice::{Probe, choose};
pub use clock::MasterClock;
pub use hub::{Hub, Lane};
pub use reader::{Answer, Ask, Reader, Shown};
pub use rollout::{Action, Halt, Patience, Rollout};
pub use roster::{Heard, Roster, RosterAction};
pub use teller::Teller;
