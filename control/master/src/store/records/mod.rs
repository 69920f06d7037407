//! The stored form of each record. A field's stored name never changes, and a new field has a default.

mod access;
mod artifacts;
mod cluster;
mod flows;
mod hosts;
mod jobs;
mod syncs;
mod workloads;

pub use self::access::*;
pub use self::artifacts::*;
pub use self::cluster::*;
pub use self::flows::*;
pub use self::hosts::*;
pub use self::jobs::*;
pub use self::syncs::*;
pub use self::workloads::*;
