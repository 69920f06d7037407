//! The bodies about the files that a master holds for a caller who serves none.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileInfo {
    pub path: String,
    pub size_bytes: u64,
    /// The hash of a file that has just been uploaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blake3: Option<String>,
}
