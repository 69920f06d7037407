//! A zone's side of its hosts' control links, and the trackers of its swarms.

mod host_link;
mod swarms;
mod zone;

pub use host_link::{LinkEvent, serve_host};
pub use zone::{Notice, Zone};
