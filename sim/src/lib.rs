//! Seeded simulators of one push, and of jobs and flows on a fleet. They drive the real state machines of
//! the pure crates, and model only what lies outside them.

pub mod fleet;
pub mod packing;
pub mod push;
mod queue;
pub mod sharing;
