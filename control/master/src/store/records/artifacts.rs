//! Records about artifacts. Their bytes are with the keepers, and never in this store.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::{ArtifactContent, ArtifactId};
use covey_types::{HostId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// A daemon, as the owner of a store of artifacts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreId {
    Master(u32),
    Host(HostId),
}

/// What all the versions of one name share.
#[derive(Clone, Serialize, Deserialize)]
pub struct ArtifactName {
    pub name: String,
    pub owner: String,
    /// The version that each tag names.
    pub tags: BTreeMap<String, String>,
    /// Who else may read it.
    pub users: BTreeSet<String>,
    pub hosts: Option<HostShare>,
}

/// The hosts that may pull a name by themselves.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostShare {
    pub set: String,
    /// The share holds only where this user may push.
    pub by: String,
}

/// One version, or one of the API's uploads.
#[derive(Clone, Serialize, Deserialize)]
pub struct ArtifactRecord {
    /// For an upload, a name that no user can give.
    pub name: String,
    /// For an upload, its path.
    pub version: String,
    pub sealed: SealedArtifact,
    #[serde(rename = "created_ms")]
    pub created_at: Timestamp,
    /// How many keepers should have it, unless that is the default.
    pub copies: Option<u32>,
    /// The stores that have said that they hold it durably.
    pub keepers: BTreeSet<StoreId>,
}

/// What a master has learned of an artifact by reading all of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SealedArtifact {
    pub content: ArtifactContent,
    pub blake3: ByteArray<32>,
    pub size_bytes: u64,
    /// Absent for a folder, whose `blake3` covers its modes.
    pub file_mode: Option<u16>,
    pub image: Option<ImageRecord>,
}

/// An artifact that is an OCI image layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageRecord {
    /// The digest of the manifest or index that the artifact's version and tags name.
    pub digest: String,
    /// By digest.
    pub blobs: BTreeMap<String, BlobRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlobRecord {
    pub size_bytes: u64,
    /// Present for a manifest or an index.
    pub media_type: Option<String>,
}

impl ArtifactName {
    pub fn key(&self) -> blake3::Hash {
        blake3::hash(self.name.as_bytes())
    }
}

impl ArtifactRecord {
    pub fn id(&self) -> ArtifactId {
        self.sealed.content.id
    }

    /// The name under which a user's uploads are kept.
    pub fn name_of_uploads(user: u32) -> String {
        format!("uploads of {user}")
    }

    pub fn reference(&self) -> String {
        format!("{}:{}", self.name, self.version)
    }

    pub fn is_folder(&self) -> bool {
        self.sealed.file_mode.is_none()
    }

    pub fn is_upload(&self) -> bool {
        self.name.contains(' ')
    }
}
