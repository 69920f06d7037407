//! Decides who may have a job, when each of its hosts starts, when to stop waiting for it, and how messages and output
//! travel through the tree.

mod allowance;
mod backlog;
mod backpressure;
mod choice;
mod clock;
mod holder;
mod hub;
mod mask;
mod policy;
mod reader;
mod reconcile;
mod restarts;
mod rollout;
mod roster;
mod scope;
mod teller;
pub mod topology;

pub use allowance::{Allowance, Guesses};
pub use backlog::Backlog;
pub use backpressure::Backpressure;
pub use choice::{Probe, choose};
pub use clock::MasterClock;
pub use holder::{Holder, Verdict};
pub use hub::{Hub, Lane};
pub use mask::Mask;
pub use policy::{Ldap, Pam, PasswordCheck, Policy};
pub use reader::{Answer, Ask, Reader, Shown};
pub use reconcile::{Recorded, mismatch};
pub use restarts::order_restarts;
pub use rollout::{Action, Halt, Patience, Rollout};
pub use roster::{Heard, Roster, RosterAction};
pub use scope::Scope;
pub use teller::Teller;
