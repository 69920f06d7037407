//! The upper ends of control links: a relay's, which pass messages on, and the master's.

mod bridges;
mod calls;
mod links;
mod relay;
mod routes;
mod swarms;
mod tree;

pub use calls::Calls;
pub use links::{Doorway, LinkEvent};
pub use relay::{Relay, Trunk};
pub use routes::Region;
pub use tree::{Member, Notice, Tree};
