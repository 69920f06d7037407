//! The bodies about users, the fleet's rules, and what waits for approval.

use covey_access::Right;
use covey_spec::Rule;
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::InputState;

/// A user with no rights.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    pub name: String,
    /// An Ed25519 public key, in hex. Without one, the user can have only bearer tokens.
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UserInfo {
    pub name: String,
    pub rights: Vec<Right>,
    #[serde(flatten)]
    pub limits: UserLimits,
    pub revoked: bool,
    /// The certificate, in PEM, of a user who has just been added with a key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UserLimits {
    /// How many hosts may be running this user's jobs at once.
    pub max_tasks: Option<u32>,
    /// How many requests the user may make in a second.
    pub max_rate: Option<u32>,
    /// Every job but a ping waits for a second person.
    pub needs_approval: bool,
}

/// A change of a user's rights and limits. What is absent stays as it is. A limit of zero is no limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantRequest {
    pub right: Option<Right>,
    /// The user's earlier rights are taken away.
    pub replace: bool,
    pub max_tasks: Option<u32>,
    pub max_rate: Option<u32>,
    pub needs_approval: Option<bool>,
    /// The change is only checked. The user need not exist.
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BearerRequest {
    pub ttl_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bearer {
    pub token: String,
    pub user: String,
    pub expires: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// A job on more hosts than this waits for a second person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approve_above: Option<u32>,
    /// A change of rights, labels, groups, the topology or these rules waits for a second person.
    pub approve_changes: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dangerous: Vec<Rule>,
}

/// A job or a change that waits for a second person.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pending {
    pub id: JobId,
    pub user: String,
    pub created: String,
    /// A job's hosts, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<String>,
    /// All that was asked for.
    pub request: Value,
    /// The scripts that the job would run, and its piped input once that has ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<PendingFile>,
    /// The state of the job's piped input. The job cannot be approved while that is open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<InputState>,
}

/// A script or an input, as the hosts would get it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PendingFile {
    /// A script's id, or `stdin`. `GET /v1/approvals/{id}/files/{file}` gives all its bytes.
    pub file: String,
    /// The file's name in the job.
    pub name: String,
    pub size_bytes: u64,
    /// The file's start, up to any line that holds a NUL. A job's texts come to at most 1 MiB.
    pub text: String,
    /// How many bytes follow `text`.
    pub omitted_bytes: u64,
}

impl PendingFile {
    pub const STDIN: &str = "stdin";
}

/// The fleet's certificate authority.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CaState {
    /// The BLAKE3 hash of the CA's certificate.
    pub fingerprint: String,
    /// The previous CA is still trusted too.
    pub rotating: bool,
    /// The online hosts that have yet to hear of the last change, as one set.
    pub behind: Option<String>,
    pub certificate_lifetime_seconds: u64,
    /// What `ca.pem` should hold.
    pub pem: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetireRequest {
    /// Retire the old CA even if that cuts some hosts off for a moment, or breaks a transfer.
    pub force: bool,
}
