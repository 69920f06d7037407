//! The commands about who may do what, and who has done what.

pub(crate) mod audit;
pub(crate) mod quotas;
pub(crate) mod rules;
pub(crate) mod secrets;
pub(crate) mod users;
