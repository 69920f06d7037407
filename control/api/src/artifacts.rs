//! Artifacts, their keepers, and syncs.

use covey_spec::{ArtifactContent, JobRequest};
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One version of an artifact.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactInfo {
    pub name: String,
    pub version: String,
    pub tags: Vec<String>,
    /// A file's own hash. For a folder, the hash of its entries' paths, modes and contents.
    pub blake3: String,
    pub size_bytes: u64,
    /// How many keepers have it, leaving out any that are lost.
    pub copies: u32,
    pub copies_wanted: u32,
    pub keepers: Vec<String>,
    pub owner: String,
    pub created: String,
    pub is_folder: bool,
    /// For a container image, the digest of its manifest or index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TagRequest {
    pub tag: String,
    /// The tag is moved only if it names this version now. Otherwise the answer is a 409.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
}

/// Who may read all versions of a name, besides its owner and admins. In a request, a field that is absent stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sharing {
    pub users: Option<Vec<String>>,
    /// The set of hosts that may pull it by themselves. An empty text is none.
    pub hosts: Option<String>,
}

/// What a client needs in order to download an artifact from the master over a payload link.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactTicket {
    pub content: ArtifactContent,
    pub ticket: Vec<u8>,
    pub peer: covey_wire::Peer,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PartialUpload {
    /// The upload goes on from this offset.
    pub received_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeepersRequest {
    /// A set, whose present hosts become the keepers. Without one, the masters do.
    pub hosts: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeeperInfo {
    pub name: String,
    pub is_master: bool,
    pub online: bool,
    /// How many versions and uploads it keeps.
    pub artifacts: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SyncRequest {
    pub name: String,
    /// A push whose `source` is `artifact://NAME:TAG`, with its choice of hosts and its pace.
    pub job: JobRequest,
    /// A shell command that each host runs after each change.
    pub then: Option<String>,
    /// That command runs even if a rule for dangerous commands blocks it.
    #[serde(default)]
    pub allow_dangerous: bool,
    /// How often hosts compare their files with the artifact, and repair the files that differ.
    pub every_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SyncInfo {
    pub name: String,
    pub user: String,
    /// `NAME:TAG`.
    pub artifact: String,
    pub dest: String,
    pub then: Option<String>,
    pub every_seconds: Option<f64>,
    /// The version that the tag names.
    pub version: String,
    /// The newest version that has passed its waves, which late hosts get.
    pub passed_version: Option<String>,
    pub state: SyncState,
    /// Why it is halted, or what it waits for.
    pub note: Option<String>,
    pub hosts: u32,
    pub current: u32,
    pub failed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SyncState {
    /// The tag's version has passed its waves, and every host that is online and not drained has it.
    Current,
    Rolling,
    /// All that can be done has been, and some hosts have failed.
    Failed,
    /// No more waves start until it is resumed or its tag moves.
    Halted,
    Paused,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SyncHost {
    pub host: String,
    /// The version that it has last installed whole.
    pub version: Option<String>,
    pub state: SyncHostState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The job that is running there, or that has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum SyncHostState {
    Current,
    Behind,
    Failed,
    Offline,
}

impl std::fmt::Display for SyncState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::fmt::Display for SyncHostState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl SyncInfo {
    /// Why a wait for another version has failed.
    pub fn tag_has_moved(&self) -> String {
        format!(
            "{} names version {} now, which is not the one that was waited for",
            self.artifact, self.version
        )
    }

    /// How the sync stands, in words.
    pub fn summary(&self) -> String {
        let Self { name, state, current, hosts, version, failed, .. } = self;
        let failed = if *failed > 0 { format!(", and {failed} failed") } else { String::new() };
        let note = self.note.as_ref().map(|note| format!("; {note}")).unwrap_or_default();
        let state =
            if *state == SyncState::Failed { "has failed".into() } else { format!("is {state}") };
        format!("{name} {state}: {current} of {hosts} hosts have version {version}{failed}{note}")
    }
}
