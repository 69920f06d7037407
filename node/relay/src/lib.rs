//! The upper ends of control links, at a relay or at the master, and an agent's work as a relay.

mod links;
mod relay;
mod reverse_dialer;

pub use links::{Acceptor, Advertisement, LinkEvent, LinkUpdate, Links};
pub use relay::{Relay, UplinkQueues};
pub use reverse_dialer::{ReverseDialer, quic_use};
