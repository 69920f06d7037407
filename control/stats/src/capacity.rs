//! How much of some hosts' room workloads have asked for, and use.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Capacity {
    pub offered: Amounts,
    /// By all bands. It is more than is offered while anything is lent.
    pub requested: Amounts,
    pub used: Amounts,
    /// What production has requested, and is not expected to need.
    pub reclaimed: Amounts,
    /// The part of that which batch and best-effort work has.
    pub lent: Amounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Amounts {
    pub cpus: f64,
    pub memory_bytes: u64,
}
