//! The bodies of the REST API's requests and responses.

mod access;
mod artifacts;
mod audit;
mod cluster;
mod files;
mod jobs;
mod schedules;
mod seals;
mod stats;
mod topology;
mod types;
mod workloads;

pub use access::*;
pub use artifacts::*;
pub use audit::*;
pub use cluster::*;
pub use covey_report::ProblemCode;
pub use files::*;
pub use jobs::*;
pub use schedules::*;
pub use seals::*;
pub use stats::*;
pub use topology::*;
pub use types::*;
pub use workloads::*;
