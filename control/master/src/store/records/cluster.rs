//! Records about the masters, their keys and their history.

use covey_api_types::AuditHead;
use covey_hosts::MasterContact;
use covey_types::{JobId, Key, Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

/// The number of the master that founds a fleet.
pub const FIRST_MASTER: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterMeta {
    pub authority: AuthorityRecord,
    /// Grows with each restore or promotion. Hosts refuse the grants of an earlier epoch.
    pub epoch: u64,
    /// The secret from which each host's own is derived.
    pub secret: ByteArray<32>,
    /// The secret that went with the old CA, until that CA is retired.
    pub earlier_secret: Option<ByteArray<32>>,
    /// When the CA was last replaced.
    #[serde(rename = "rotated_ms")]
    pub rotated_at: Timestamp,
    /// The admin's private key, in PEM. Every master writes it to its `admin.toml`.
    pub admin_key: String,
    /// The highest number that a master has had.
    pub last_master: u32,
    /// The numbers of the masters that have been removed.
    pub removed: Vec<u32>,
    /// The masters that the last promotion replaced, with their addresses.
    pub deposed: Vec<(u32, String)>,
    /// No new host gets a lower number.
    pub first_free_host: u32,
}

impl ClusterMeta {
    /// The record of a new fleet.
    pub fn new(authority: AuthorityRecord, secret: [u8; 32], admin_key: String) -> Self {
        Self {
            authority,
            epoch: 1,
            secret: secret.into(),
            earlier_secret: None,
            rotated_at: Timestamp::default(),
            admin_key,
            last_master: FIRST_MASTER,
            removed: Vec::new(),
            deposed: Vec::new(),
            first_free_host: 1,
        }
    }
}

/// The fleet's CA. The core follows its generation, and only a driver uses its key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AuthorityRecord {
    pub name: String,
    pub key: ByteBuf,
    pub certificate: ByteBuf,
    /// Grows by one when a rotation begins, and again when the old CA is retired.
    #[serde(rename = "edition")]
    pub generation: u32,
    /// The CAs that this one replaced, newest first.
    pub earlier: Vec<ReplacedAuthority>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReplacedAuthority {
    pub certificate: ByteBuf,
    /// The certificate that this CA issued for its successor's key.
    pub handover: ByteBuf,
}

impl AuthorityRecord {
    pub fn is_rotating(&self) -> bool {
        self.generation % 2 == 1
    }
}

/// Leaves the key out.
impl std::fmt::Debug for AuthorityRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (generation {})", self.name, self.generation)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MasterRecord {
    pub number: u32,
    pub name: String,
    pub key: Key,
    pub contact: MasterContact,
    pub is_standby: bool,
    pub is_leaving: bool,
}

/// How much history there is, and how much has been forgotten.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub job_bytes: u64,
    pub audit_bytes: u64,
    /// A job with an id up to this may have been forgotten, in whole or in part.
    pub horizon: u64,
    /// Every job with an id up to this has been forgotten, but for the stragglers.
    pub swept: u64,
    /// The jobs that the sweep passed over because they ended late.
    pub stragglers: Vec<JobId>,
    /// The last audit record that has been forgotten.
    pub audit_base: AuditHead,
    /// The time by which ages were last judged, or zero. It does not follow a clock that leaps ahead.
    #[serde(default, rename = "aged_until_ms")]
    pub aged_until: Timestamp,
    /// What the index lacks. Covey 0.1 keeps no index, and drops this field, so without it the index may lack anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unindexed: Option<Unindexed>,
}

/// The last job's id, and the last audit record's number, from before the index was begun.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Unindexed {
    pub jobs: u64,
    pub audit_records: u64,
}

/// A change of an alert, for the webhook.
#[derive(Serialize, Deserialize)]
pub struct WebhookMessage {
    /// Made like a job's id, so it is unique, ordered, and tells its time.
    pub id: JobId,
    pub alert: AlertRecord,
}

/// An alert, with its times in RFC 3339.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlertRecord {
    /// The kind's name, which may be that of a later version's kind.
    #[serde(rename = "alert")]
    pub kind: String,
    pub subject: String,
    pub detail: String,
    pub since: String,
    /// Absent while the alert fires.
    pub resolved: Option<String>,
    /// The user who may see the alert, besides those who may audit.
    pub user: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct UploadRecord {
    pub user: u32,
    pub path: String,
    /// The number of the master that has the file.
    pub master: u32,
    #[serde(rename = "uploaded_ms")]
    pub uploaded_at: Timestamp,
    /// Absent for an upload to covey 0.1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<JobId>,
}

impl UploadRecord {
    pub fn key_of(user: u32, path: &str) -> (u32, blake3::Hash) {
        (user, blake3::hash(path.as_bytes()))
    }
}
