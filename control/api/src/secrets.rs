//! The secrets that the master keeps for workloads and commands. No answer has a value.

use covey_spec::SecretString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRequest {
    #[schemars(extend("writeOnly" = true))]
    pub value: SecretString,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretInfo {
    pub name: String,
    /// Counts the values that it has had.
    pub version: u32,
    pub updated: String,
    /// The workloads that use it, and have neither ended nor been stopped.
    pub workloads: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretSet {
    #[serde(flatten)]
    pub secret: SecretInfo,
    /// False if it had this value already.
    pub changed: bool,
    /// One for each service or system workload that uses it.
    pub restarts: Vec<SecretRestart>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretRestart {
    pub workload: String,
    /// The version that replaces its instances, if that has begun.
    pub version: Option<u32>,
    /// Why it has not, as when it waits for a second person.
    pub error: Option<String>,
}
