//! An artifact: how users name one, and what a daemon needs in order to fetch one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use covey_chunking::PayloadDescriptor;
use covey_types::{CipherKey, JobId, Key};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A push's source starts with this if it is an artifact.
pub const ARTIFACT_SCHEME: &str = "artifact://";
const MAX_NAME_BYTES: usize = 200;
/// As for a container image's tag.
const MAX_LABEL_BYTES: usize = 128;

/// Names one version's content for good. It is drawn as a job's id is, and stands in for one in links, tickets and bridges.
pub type ArtifactId = JobId;

/// Whoever has this can check and decrypt the artifact's pieces, and with a ticket can fetch them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactContent {
    pub id: ArtifactId,
    /// All versions of one name have the same, so that a store can find a base for a delta.
    pub family: u64,
    pub shape: PayloadDescriptor,
    /// The key that has signed the piece hashes. Its private half was thrown away afterwards.
    #[schemars(with = "[u8; 32]")]
    pub signer: Key,
    pub payload_key: CipherKey,
}

/// What a push has in place of a source, if it installs an artifact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArtifactSource {
    pub id: ArtifactId,
    pub family: u64,
    /// The hosts only bring the artifact into their caches.
    pub is_prefetch: bool,
    /// The sync that has made the push. Hosts remove what that sync's earlier pushes have left, and this one lacks.
    pub sync: Option<JobId>,
    /// The names of the other syncs on these hosts, by their keys. Only a host can tell whether two destinations are one.
    pub other_syncs: BTreeMap<JobId, String>,
}

/// `NAME:VERSION`, `NAME:TAG`, or `NAME` alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArtifactReference {
    pub name: String,
    /// A version or a tag.
    pub label: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReferenceError {
    #[error(
        "{0:?} is not an artifact's name: use up to {MAX_NAME_BYTES} letters, digits, `-`, `_` and `.`, in parts with / between them that each start with a letter or a digit"
    )]
    Name(String),
    #[error(
        "{0:?} is not a version or a tag: use up to {MAX_LABEL_BYTES} letters, digits, `-`, `_`, `+` and `.`, starting with a letter or a digit"
    )]
    Label(String),
    #[error("give {0} a version or a tag, as in {0}:1.0")]
    NoLabel(String),
}

impl ArtifactReference {
    /// Like `parse`, but `NAME` alone is an error. Returns the name, and the version or tag.
    pub fn split(text: &str) -> Result<(String, String), ReferenceError> {
        match text.parse()? {
            Self { name, label: Some(label) } => Ok((name, label)),
            Self { name, label: None } => Err(ReferenceError::NoLabel(name)),
        }
    }

    pub fn check_label(label: &str) -> Result<(), ReferenceError> {
        let is_valid = label.len() <= MAX_LABEL_BYTES && is_word(label, "-_.+");
        if is_valid { Ok(()) } else { Err(ReferenceError::Label(label.into())) }
    }
}

impl FromStr for ArtifactReference {
    type Err = ReferenceError;

    /// The text may start with [`ARTIFACT_SCHEME`].
    fn from_str(text: &str) -> Result<Self, ReferenceError> {
        let text = text.strip_prefix(ARTIFACT_SCHEME).unwrap_or(text);
        let (name, label) =
            text.split_once(':').map_or((text, None), |(name, label)| (name, Some(label)));
        if name.len() > MAX_NAME_BYTES || !name.split('/').all(|part| is_word(part, "-_.")) {
            return Err(ReferenceError::Name(name.into()));
        }
        label.map(Self::check_label).transpose()?;
        Ok(Self { name: name.into(), label: label.map(Into::into) })
    }
}

impl fmt::Display for ArtifactReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.label.iter().try_for_each(|label| write!(f, ":{label}"))
    }
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_has_only_plain_words() {
        let parse = |text: &str| text.parse::<ArtifactReference>().map(|it| it.to_string());
        for text in ["app", "app:1.4.0+build7", "library/nginx:stable"] {
            assert_eq!(parse(text).as_deref(), Ok(text));
        }
        assert_eq!(parse("artifact://app:prod").as_deref(), Ok("app:prod"));
        for text in ["", ":1", "app:", "app:1:2", "../app:1", "a//b:1", "app:1/", "app:-1", "app 1"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
