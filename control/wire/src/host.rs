//! What a host says of itself.

use std::collections::BTreeMap;

use covey_types::{HostId, JobId};
use serde::{Deserialize, Serialize};

use crate::Mac;

/// How hard a relay has worked since it last said.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayLoad {
    pub over_ms: u64,
    /// The part of that in which its processor was busy.
    pub busy_ms: u64,
    pub open_files: u64,
    pub most_files: u64,
    /// The payload that it has sent to each relay or master across a border.
    pub sent_bytes: Vec<(HostId, u64)>,
}

/// One run of an agent, as of one of its hellos.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// Drawn when it starts.
    pub id: u64,
    pub hellos: u32,
    pub clock_ms: u64,
    /// From the last [`super::Down::Challenge`].
    pub nonce: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub contact: Contact,
    pub facts: BTreeMap<String, String>,
    /// The jobs that this host is running or feeding, or has a result for.
    pub jobs: Vec<JobId>,
    /// The digest of the [`crate::tree::UplinkConfig`] that it knows, or zero.
    pub place: u32,
    /// The address at which it has reached its relay, unless that is over a border.
    pub dialled: Option<String>,
    /// That of its credentials, and so of its secret.
    #[serde(rename = "edition")]
    pub generation: u32,
    #[serde(rename = "life")]
    pub incarnation: Incarnation,
    pub mac: Mac,
}

impl Hello {
    pub const MAX_TEXT_BYTES: usize = 256;
    /// With the facts, these fit a frame.
    pub const MAX_JOBS: usize = 3000;

    /// Whether a fact or a label is small enough to keep, and safe to show.
    pub fn is_plain(text: &str) -> bool {
        text.len() <= Self::MAX_TEXT_BYTES && !text.contains(char::is_control)
    }
}

/// What the master remembers of a host while it is offline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub version: String,
    /// Where peers dial it, as `HOST:PORT`.
    pub address: String,
    pub ips: Vec<String>,
}

impl Contact {
    pub const MAX_IPS: usize = 64;
}
