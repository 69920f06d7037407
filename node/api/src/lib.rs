//! The REST API's types, and its client.

mod client;
mod jobs;
mod lines;
mod profile;
mod topology;
mod types;

pub use client::{Client, ClientError};
pub use jobs::*;
pub use lines::{Events, Lines};
pub use profile::Profile;
pub use topology::*;
pub use types::*;
