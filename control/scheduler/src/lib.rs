//! Placement: a function from some hosts, as they stand, to the hosts that equal instances go to. It changes nothing.
//!
//! | Module | Decides |
//! |---|---|
//! | `machine` | Whether an instance fits a host |
//! | `ledger` | How much of a host each band and each reservation sees |
//! | `preemption` | Which instances give way to one of a higher band |
//! | `fair_share` | Which of the batches that wait gets room next |
//! | `score` | How well it packs there |
//! | `place` | The order of spread, preferences and packing |
//! | `rejections` | Nothing: it counts the hosts that each reason has ruled out |

mod fair_share;
mod ledger;
mod machine;
mod place;
mod preemption;
mod rejections;
mod score;

pub use fair_share::{Contender, FairShare, Turn};
pub use ledger::{Claim, FreeRoom, Ledger, Preemption, Room, Totals};
pub use machine::{Demand, Machine};
pub use place::{Candidate, Request, Stacking, place};
pub use rejections::{Rejection, Rejections};
