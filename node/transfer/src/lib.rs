//! Moves one file through a swarm: reads it at the source, stages and commits it on hosts, and
//! drives `covey-swarm` over real links.
//!
//! Each transfer has a small runtime of its own, whose threads read and write files directly. A
//! piece thus stays in one core's cache from the socket to the file, and a slow disk holds up only
//! its own transfer.

mod feed;
mod link_end;
mod os;
mod receive;
mod runtime;
mod send;
mod source;
mod staging;
mod take;

pub use receive::{Arrival, ReceiveJob, Receiver, Report};
pub use send::{Sender, SourceReport};
pub use source::Source;
pub use staging::Placement;
