//! The bodies about the masters, and the check of a backup.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The header that lists the masters' API addresses, separated by commas. A fleet with several masters
/// puts it on every answer to a user.
pub const MASTERS_HEADER: &str = "covey-masters";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MasterInfo {
    pub name: String,
    /// The master's Raft id, which is never used again.
    pub id: u32,
    pub role: MasterRole,
    pub online: bool,
    /// Why the master is not online.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How many of the leader's commits the master lacks.
    pub behind: u64,
    pub join: String,
    pub api: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MasterRole {
    Leader,
    Follower,
    Standby,
    /// The master gets its vote once it has caught up.
    Joining,
    Leaving,
}

impl std::fmt::Display for MasterRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A backup ends in the BLAKE3 of all that comes before.
#[derive(Default)]
pub struct BackupCheck {
    hasher: blake3::Hasher,
    last: Vec<u8>,
}

impl BackupCheck {
    pub fn update(&mut self, bytes: &[u8]) {
        self.last.extend_from_slice(bytes);
        let settled = self.last.len().saturating_sub(blake3::OUT_LEN);
        self.hasher.update(&self.last[..settled]);
        self.last.drain(..settled);
    }

    pub fn is_whole(&self) -> bool {
        self.hasher.finalize().as_bytes()[..] == self.last
    }
}
