//! The agent's decisions, as a state machine with no I/O.

mod master_clock;

pub use master_clock::MasterClock;
