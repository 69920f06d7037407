//! The REST API's client, with the types that it sends and receives.

mod client;
mod cursor;
mod lines;
mod profile;
mod sealing;

pub use client::{Client, ClientError};
pub use covey_api_types::*;
pub use covey_spec::{JobKind, JobRequest, ScriptName};
pub use cursor::*;
pub use lines::{Events, Lines};
pub use profile::Profile;
pub use sealing::seal_secrets;
