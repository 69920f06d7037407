//! The master's decisions, as a state machine with no I/O.

mod journal_audit;

pub use journal_audit::{RecordedResult, mismatch};
