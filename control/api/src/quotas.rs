//! How much a user's workloads may ask for in each band.

use covey_workload::Priority;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Amounts;

/// A quota that replaces the user's in its band. A resource that is left out is not limited.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuotaRequest {
    pub user: String,
    pub priority: Priority,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct QuotaInfo {
    pub user: String,
    pub priority: Priority,
    /// Each is absent if it is not limited.
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// What the user's workloads in this band ask for now.
    pub requested: Amounts,
}
