//! Records about hosts and their places in the tree.

use std::collections::BTreeMap;

use covey_types::{HostId, Key, Timestamp};
use covey_wire::Contact;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct TopologyRecord {
    /// Zero until a topology is first applied.
    pub version: u64,
    pub text: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: HostId,
    pub name: String,
    pub key: Key,
    /// The public key to which a job's secrets are sealed.
    pub sealing_key: Key,
    /// When the host's newest certificate expires.
    #[serde(rename = "certified_ms")]
    pub certified_until: Timestamp,
    pub labels: BTreeMap<String, String>,
    /// Absent until the host first connects.
    pub contact: Option<Contact>,
    /// The facts that rarely change, as of the host's latest connection. Each is a line of `KEY=VALUE`.
    #[serde(default)]
    pub facts: String,
}

impl HostRecord {
    /// A host that has just enrolled.
    pub fn new(id: HostId, name: String, key: Key, sealing_key: Key) -> Self {
        Self {
            id,
            name,
            key,
            sealing_key,
            certified_until: Timestamp::default(),
            labels: BTreeMap::new(),
            contact: None,
            facts: String::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupRecord {
    pub name: String,
    /// The host set, as it was written.
    pub hosts: String,
}
