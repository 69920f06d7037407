//! Placement: a function from some hosts, as they stand, to the hosts that equal instances go to. It changes nothing.
//!
//! | Module | Decides |
//! |---|---|
//! | `machine` | Whether an instance fits a host |
//! | `score` | How well it packs there |
//! | `place` | The order of spread, preferences and packing |
//! | `rejections` | Nothing: it counts the hosts that each reason has ruled out |

mod machine;
mod place;
mod rejections;
mod score;

pub use machine::{Demand, Machine};
pub use place::{Candidate, Request, place};
pub use rejections::{Rejection, Rejections};
