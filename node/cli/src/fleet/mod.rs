//! The commands about hosts: how they join, and how they are named, grouped and placed in zones.

pub(crate) mod bootstrap;
pub(crate) mod groups;
pub(crate) mod hosts;
pub(crate) mod join_tokens;
pub(crate) mod topology;
