//! The REST API's client, with the types that it sends and receives.

mod client;
mod connection;
mod cursor;
mod error;
mod lines;
mod profile;
mod sealing;

pub use client::{AuditQuery, Client, HistoryScope, JobQuery, StatsQuery};
pub use covey_api_types::*;
pub use covey_spec::{JobKind, JobRequest, ScriptName};
pub use cursor::*;
pub use error::ClientError;
pub use lines::{Events, Lines};
pub use profile::Profile;
pub use sealing::seal_secrets;
