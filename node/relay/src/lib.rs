//! The upper ends of control links: a relay's, which pass messages on, and the master's.

mod bridges;
mod calls;
mod links;
mod relay;
mod routes;
mod swarms;
mod tree;

pub use calls::ReverseDialer;
pub use links::{Acceptor, LinkEvent};
pub use relay::{Relay, UplinkQueues};
pub use routes::Region;
pub use tree::{LiveTree, Member, TreeEvent};
