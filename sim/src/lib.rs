//! A seeded simulator of one push. It drives the real `covey-swarm` state machines, and models only
//! what lies outside them: links, time and faults.

mod network;
mod queue;
mod scenario;
mod world;

pub use scenario::{Fault, Outcome, Scenario};
