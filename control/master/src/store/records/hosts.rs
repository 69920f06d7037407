//! Records about hosts and their places in the tree.

use std::collections::{BTreeMap, BTreeSet};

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
    /// It may have run out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain: Option<Box<DrainRecord>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DrainRecord {
    pub by: String,
    pub reason: Option<String>,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
}

/// The first and the last of each run of hosts' numbers.
#[derive(Serialize, Deserialize)]
pub struct AuditedHosts(Vec<(HostId, HostId)>);

impl AuditedHosts {
    pub fn new(hosts: impl IntoIterator<Item = HostId>) -> Self {
        let mut hosts = Vec::from_iter(hosts);
        hosts.sort_unstable();
        hosts.dedup();
        Self(
            hosts.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| (run[0], run[run.len() - 1])).collect(),
        )
    }

    pub fn iter(&self) -> impl Iterator<Item = HostId> {
        self.0.iter().flat_map(|(first, last)| (first.0..=last.0).map(HostId))
    }

    pub fn has_any(&self, hosts: &BTreeSet<HostId>) -> bool {
        self.0.iter().any(|&(first, last)| hosts.range(first..=last).next().is_some())
    }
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
            drain: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupRecord {
    pub name: String,
    /// The host set, as it was written.
    pub hosts: String,
}
