//! What a host reports about itself.

use std::collections::BTreeMap;

use covey_spec::Capabilities;
use covey_types::{HostId, JobId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Mac;

/// How hard a relay has worked since its last report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayLoad {
    /// The time since the last report.
    pub over_ms: u64,
    /// The part of `over_ms` in which the relay's thread was busy.
    pub busy_ms: u64,
    pub open_files: u64,
    /// The limit on open files.
    pub most_files: u64,
    /// The payload that the relay has sent to each relay or master across a border.
    pub sent_bytes: Vec<(HostId, u64)>,
}

/// One run of an agent, as of one of its hellos. The master compares these to notice a cloned host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// A random number, drawn when the agent starts.
    pub id: u64,
    /// How many hellos this run has sent.
    pub hellos: u32,
    /// When the hello was sent, by the host's clock.
    #[serde(rename = "clock_ms")]
    pub sent_at: Timestamp,
    /// The nonce of the last [`super::Down::Challenge`].
    pub nonce: Option<u64>,
}

/// A host's first message on each link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub contact: Contact,
    pub facts: BTreeMap<String, String>,
    /// The jobs that this host is running or uploading, or has an unacknowledged result for.
    pub jobs: Vec<JobId>,
    /// The digest of the host's [`crate::tree::UplinkConfig`], or zero if it has none.
    #[serde(rename = "place")]
    pub uplink_digest: u32,
    /// The address at which the host has reached its relay, unless the link crosses a border.
    pub dialled: Option<String>,
    /// The generation of the CA that issued the host's credentials, and so of its secret.
    #[serde(rename = "edition")]
    pub generation: u32,
    #[serde(rename = "life")]
    pub incarnation: Incarnation,
    /// Covers the fields above, which are those that covey 0.1 knows.
    pub mac: Mac,
    /// What the agent can do. Covey 0.1 lists nothing.
    #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
    pub capabilities: Capabilities,
    /// Covers `capabilities` and `mac`, so that a relay cannot change the list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities_mac: Option<Mac>,
}

impl Hello {
    pub const MAX_TEXT_BYTES: usize = 256;
    /// This many job ids fit in a frame beside the facts.
    pub const MAX_JOBS: usize = 3000;

    /// Whether a fact or a label is small enough to keep, and safe to show.
    pub fn is_plain(text: &str) -> bool {
        text.len() <= Self::MAX_TEXT_BYTES && !text.contains(char::is_control)
    }
}

/// What the master remembers of a host while the host is offline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub version: String,
    /// Where peers dial the host, as `HOST:PORT`.
    pub address: String,
    pub ips: Vec<String>,
}

impl Contact {
    pub const MAX_IPS: usize = 64;

    /// Whether the host runs covey 0.1, which has no capabilities, or has not said what it runs.
    pub fn may_be_first_release(&self) -> bool {
        self.version.is_empty() || self.version.starts_with("0.1.")
    }
}
