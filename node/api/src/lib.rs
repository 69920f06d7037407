//! The REST API's types, and its client.

mod client;
mod profile;
mod types;

pub use client::{Client, ClientError, Lines};
pub use profile::Profile;
pub use types::*;
