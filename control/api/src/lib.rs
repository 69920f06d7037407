//! The bodies of the REST API's requests and responses.

mod access;
mod artifacts;
mod audit;
mod batches;
mod cluster;
mod files;
mod jobs;
mod quotas;
mod schedules;
mod seals;
mod secrets;
mod stats;
mod topology;
mod types;
mod workloads;

pub use access::*;
pub use artifacts::*;
pub use audit::*;
pub use batches::*;
pub use cluster::*;
pub use covey_report::ProblemCode;
pub use files::*;
pub use jobs::*;
pub use quotas::*;
pub use schedules::*;
pub use seals::*;
pub use secrets::*;
pub use stats::*;
pub use topology::*;
pub use types::*;
pub use workloads::*;
