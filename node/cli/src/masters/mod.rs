//! The commands about the masters, and what they hold.

pub(crate) mod backup;
pub(crate) mod ca;
pub(crate) mod cluster;
