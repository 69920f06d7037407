//! What a dry run or a `verify` finds on a host.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An entry that a push would change.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Change {
    /// From the folder that the result's `path` names, which is itself `.`. A lone file has its own name.
    pub path: String,
    pub change: ChangeKind,
    /// A unified diff from the host's file to the source's, if one was asked for and both are text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// The host has the entry, and the source does not.
    Delete,
    /// The source has the entry, and the host does not.
    Create,
    /// A file's bytes differ, or what a link leads to, or the kind of entry.
    Content,
    /// Only the mode, the owner or the attributes differ.
    Metadata,
}

impl Change {
    /// The room for changes in a result, which every master stores.
    const MAX_INLINE_BYTES: usize = 16 << 10;
    /// What a change takes in a message, besides its path.
    const OTHER_BYTES: usize = 32;

    /// The first changes, as many as fit a result. They are without their diffs, which no master stores.
    pub fn inline(changes: &[Self]) -> Vec<Self> {
        let mut bytes = 0;
        let fitting = changes.iter().take_while(|it| {
            bytes += it.path.len() + Self::OTHER_BYTES;
            bytes <= Self::MAX_INLINE_BYTES
        });
        fitting.map(|it| Self { path: it.path.clone(), change: it.change, diff: None }).collect()
    }
}
