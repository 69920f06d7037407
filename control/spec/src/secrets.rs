//! A job's password and secrets, which travel and are stored only sealed.

use std::collections::{BTreeMap, BTreeSet};

use ciborium::Value;
use covey_types::cbor::{decode, encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_SECRETS: usize = 64;

/// Text that no log can print by accident.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(rename = "Hidden")]
pub struct SecretString(pub String);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSecrets {
    /// The OS user's password, for hosts whose policy asks for it.
    pub password: Option<SecretString>,
    /// Variables for the task.
    pub secrets: BTreeMap<String, SecretString>,
}

/// Whether a job has a password, and the names of its secrets. None of that is secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Sealed")]
pub struct SecretsSummary {
    pub password: bool,
    pub secrets: BTreeSet<String>,
}

impl std::fmt::Debug for SecretString {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("hidden")
    }
}

/// No error quotes a value. Nor does one quote a bad name, which may be a value given in a name's place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretsError {
    #[error("a job or a workload can have {MAX_SECRETS} secrets")]
    TooMany,
    #[error("a secret's name must be like DB_PASSWORD: letters, digits and _")]
    BadName,
    #[error("{subject} is empty")]
    Empty { subject: String },
    #[error("{subject} holds a NUL; encode it, as with base64")]
    Nul { subject: String },
    #[error(
        "the secrets of a job or a workload can have 32 KiB in all; push a larger one as a file"
    )]
    TooLarge,
}

impl JobSecrets {
    /// The limit on all the values together.
    pub const MAX_BYTES: usize = 32 << 10;
    /// The limit once sealed, which leaves room for the names and for what encoding and sealing add.
    pub const MAX_SEALED_BYTES: usize = 48 << 10;

    /// `None` if there is nothing to seal.
    pub fn summary(&self) -> Option<SecretsSummary> {
        let secrets = self.secrets.keys().cloned().collect();
        let summary = SecretsSummary { password: self.password.is_some(), secrets };
        (summary != SecretsSummary::default()).then_some(summary)
    }

    pub fn values(&self) -> impl Iterator<Item = &SecretString> {
        self.password.iter().chain(self.secrets.values())
    }

    pub fn check(&self) -> Result<(), SecretsError> {
        if let Some(summary) = self.summary() {
            summary.check()?;
        }
        let password = self.password.iter().map(|value| ("the password".into(), value));
        let secrets =
            self.secrets.iter().map(|(name, value)| (format!("the secret {name}"), value));
        for (subject, SecretString(value)) in password.chain(secrets) {
            // To an LDAP server, an empty password asks for an anonymous bind, which succeeds.
            if value.is_empty() {
                return Err(SecretsError::Empty { subject });
            }
            if value.contains('\0') {
                return Err(SecretsError::Nul { subject });
            }
        }
        if self.values().map(|value| value.0.len()).sum::<usize>() > Self::MAX_BYTES {
            return Err(SecretsError::TooLarge);
        }
        Ok(())
    }
}

impl SecretsSummary {
    pub fn check(&self) -> Result<(), SecretsError> {
        if self.secrets.len() > MAX_SECRETS {
            return Err(SecretsError::TooMany);
        }
        self.secrets.iter().try_for_each(|name| check_secret_name(name))
    }
}

/// A secret's name is that of a variable.
pub fn check_secret_name(name: &str) -> Result<(), SecretsError> {
    let is_valid = (1..=128).contains(&name.len())
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_valid { Ok(()) } else { Err(SecretsError::BadName) }
}

/// What a seal is bound to: all of an encoded [`crate::JobSpec`], its id included, but for the shape,
/// which a source on a host adds later. The binding is of the encoding, so every version gets the same.
pub fn binding_of(spec: &[u8]) -> [u8; 32] {
    let mut spec = decode(spec).unwrap_or(Value::Null);
    let operation = spec
        .as_map_mut()
        .and_then(|fields| fields.iter_mut().find(|(key, _)| key.as_text() == Some("task")));
    if let Some(fields) = operation.and_then(|(_, operation)| operation.as_map_mut()) {
        fields.retain(|(key, _)| key.as_text() != Some("shape"));
    }
    blake3::derive_key("covey sealed job 1", &encode(&spec))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binding_covers_all_but_the_shape() {
        let binding = |id, dest, shape| {
            let spec = serde_json::json!({"id": id, "task": {"dest": dest, "shape": shape}});
            binding_of(&encode(&spec))
        };
        let others = [binding(1, "a", Some(7)), binding(2, "a", None), binding(1, "b", None)];
        assert_eq!(others.map(|it| it == binding(1, "a", None)), [true, false, false]);
    }

    #[test]
    fn an_error_never_quotes_what_may_be_a_secret() {
        let long = "hunter2".repeat(5000);
        for (name, value) in [("hunter2!", "a"), ("A", "hunter2\0"), ("A", ""), ("A", &long)] {
            let secrets = JobSecrets {
                password: None,
                secrets: [(name.into(), SecretString(value.into()))].into(),
            };
            assert!(!secrets.check().unwrap_err().to_string().contains("hunter2"));
        }
    }
}
