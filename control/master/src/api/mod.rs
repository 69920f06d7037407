//! The core's interface: what a driver passes in, and what it gets back.

mod caller;
mod effect;
mod input;
mod parsed_topology;
mod records;
pub mod request;
mod values;

pub use self::caller::{Caller, Directory};
pub use self::effect::{Effect, HostAnswer, JobUpdate};
pub use self::input::{ClientId, Input, LeaderHealth, RequestId};
pub use self::parsed_topology::ParsedTopology;
pub use self::request::{Ask, Reply, Request};
pub use self::values::*;
