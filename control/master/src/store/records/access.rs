//! Records about users, tokens and the changes that wait for approval.

use std::collections::BTreeMap;

use covey_access::{Ability, Right};
use covey_spec::Rule;
use covey_types::{JobId, Key, Tag, Timestamp};
use covey_workload::Priority;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use super::GroupRecord;

/// The first user, whose profile every master writes to its `admin.toml`.
pub const ADMIN_ID: u32 = 1;
pub const ADMIN_NAME: &str = "admin";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UserRecord {
    pub id: u32,
    pub name: String,
    /// The key of the user's one valid profile.
    pub key: Option<Key>,
    pub rights: Vec<Right>,
    pub limits: LimitsRecord,
    pub revoked: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub quotas: BTreeMap<Priority, QuotaRecord>,
}

/// What a user's workloads in one band may ask for. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QuotaRecord {
    pub millicpus: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SecretRecord {
    pub owner: String,
    pub name: String,
    pub version: u32,
    #[serde(rename = "updated_ms")]
    pub updated_at: Timestamp,
    /// The value, encrypted with the row's key as its context.
    pub encrypted: ByteBuf,
    pub tag: Tag,
}

impl SecretRecord {
    pub fn key_of(owner: &str, name: &str) -> blake3::Hash {
        blake3::hash(format!("{owner}\0{name}").as_bytes())
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LimitsRecord {
    pub max_tasks: Option<u32>,
    /// Requests in a second.
    pub max_rate: Option<u32>,
    pub needs_approval: bool,
}

impl UserRecord {
    /// The first user, with the public half of [`super::ClusterMeta::admin_key`].
    pub fn admin(key: Key) -> Self {
        let rights = vec![Right { can: [Ability::Admin].into(), ..Right::default() }];
        Self { id: ADMIN_ID, name: ADMIN_NAME.into(), key: Some(key), rights, ..Self::default() }
    }

    /// Whether the user has this ability on any host at all.
    pub fn can(&self, ability: Ability) -> bool {
        let allows =
            |right: &Right| right.can.contains(&ability) || right.can.contains(&Ability::Admin);
        !self.revoked && self.rights.iter().any(allows)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BearerRecord {
    pub hash: ByteArray<32>,
    pub user: u32,
    #[serde(rename = "expires_ms")]
    pub expires_at: Timestamp,
    #[serde(default)]
    pub purpose: BearerPurpose,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BearerPurpose {
    #[default]
    Api,
    /// The token of a link to the console, which can only be exchanged, once, for a session's.
    Login,
    Session,
}

#[derive(Serialize, Deserialize)]
pub struct JoinTokenRecord {
    pub hash: ByteArray<32>,
    pub is_for_master: bool,
    pub uses_left: u32,
    #[serde(rename = "expires_ms")]
    pub expires_at: Timestamp,
    /// The set of names that may enrol with the token.
    pub names: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct ProposalRecord {
    pub id: JobId,
    pub user: String,
    #[serde(rename = "proposal")]
    pub change: ChangeRecord,
}

/// A change that waits for a second person.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeRecord {
    #[serde(rename = "grant")]
    Rights {
        user: String,
        #[serde(rename = "request")]
        change: RightsChange,
    },
    Labels {
        hosts: String,
        labels: BTreeMap<String, String>,
    },
    Group(GroupRecord),
    RemoveGroup(String),
    Topology {
        text: String,
    },
    Rules(RulesRecord),
    Workload(super::WorkloadChange),
    Quota {
        user: String,
        priority: Priority,
        cpus: Option<f64>,
        memory_bytes: Option<u64>,
    },
    RemoveQuota {
        user: String,
        priority: Priority,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RightsChange {
    pub right: Option<Right>,
    pub replace: bool,
    pub max_tasks: Option<u32>,
    pub max_rate: Option<u32>,
    pub needs_approval: Option<bool>,
}

/// A master that does not know one of the rules must not run the fleet without it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RulesRecord {
    pub approve_above: Option<u32>,
    pub approve_changes: bool,
    pub dangerous: Vec<Rule>,
}
