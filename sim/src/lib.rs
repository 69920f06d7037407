//! Seeded simulators of one push, and of jobs on a fleet. They drive the real state machines of the
//! pure crates, and model only what lies outside them: links, disks, time and faults.

pub mod fleet;
pub mod push;
mod queue;

/// An invariant that a run has broken, and the host that shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("at most one run: host {0} ran a task twice")]
    AtMostOneRun(u32),
    #[error("exactly one final status: host {0} has none, or two")]
    ExactlyOneStatus(u32),
    #[error("a true status: that of host {0} does not fit what it ran")]
    TrueStatus(u32),
    #[error("no unverified byte: host {0} committed one")]
    NoUnverifiedByte(u32),
    #[error("completion: host {0} did not finish, though every fault had healed")]
    Completion(u32),
}
