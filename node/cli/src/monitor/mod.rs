//! The commands that show how the fleet is doing.

pub(crate) mod console;
pub(crate) mod stats;
pub(crate) mod status;
