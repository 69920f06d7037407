//! The stored form of each record. A field's stored name never changes, and a new field has a default.

mod access;
mod cluster;
mod flows;
mod hosts;
mod jobs;

pub use self::access::*;
pub use self::cluster::*;
pub use self::flows::*;
pub use self::hosts::*;
pub use self::jobs::*;
