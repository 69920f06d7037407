//! The REST API's types, and its client.

mod access;
mod audit;
mod client;
mod cluster;
mod cursor;
mod files;
mod jobs;
mod lines;
mod profile;
mod schedules;
mod seals;
mod stats;
mod topology;
mod types;

pub use access::*;
pub use audit::*;
pub use client::{Client, ClientError};
pub use cluster::*;
pub use covey_spec::{JobKind, JobRequest, ScriptName};
pub use cursor::*;
pub use files::*;
pub use jobs::*;
pub use lines::{Events, Lines};
pub use profile::Profile;
pub use schedules::*;
pub use seals::*;
pub use stats::*;
pub use topology::*;
pub use types::*;
