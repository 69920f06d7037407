//! A job's password and secrets, which travel and are stored only sealed.

use std::collections::{BTreeMap, BTreeSet};

use ciborium::Value;
use covey_types::cbor::{decode, encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Text that no log can print by accident.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(rename = "Hidden")]
pub struct SecretString(pub String);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSecrets {
    /// That of the OS user, for hosts whose policy asks for it.
    pub password: Option<SecretString>,
    /// Variables for the task.
    pub secrets: BTreeMap<String, SecretString>,
}

/// What a job says in the open of its [`JobSecrets`].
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

impl JobSecrets {
    /// For all the values together.
    pub const MAX_BYTES: usize = 32 << 10;
    /// Also room for the names, and for what encoding and sealing add.
    pub const MAX_SEALED_BYTES: usize = 48 << 10;

    /// `None` if there is nothing to seal.
    pub fn outline(&self) -> Option<SecretsSummary> {
        let secrets = self.secrets.keys().cloned().collect();
        Some(SecretsSummary { password: self.password.is_some(), secrets })
            .filter(|it| *it != SecretsSummary::default())
    }

    pub fn values(&self) -> impl Iterator<Item = &SecretString> {
        self.password.iter().chain(self.secrets.values())
    }

    pub fn check(&self) -> Result<(), String> {
        self.outline().iter().try_for_each(SecretsSummary::check)?;
        let password = self.password.iter().map(|value| ("the password".into(), value));
        let secrets =
            self.secrets.iter().map(|(name, value)| (format!("the secret {name}"), value));
        for (what, SecretString(value)) in password.chain(secrets) {
            // To an LDAP server, an empty password asks for an anonymous bind, which succeeds.
            if value.is_empty() {
                return Err(format!("{what} is empty"));
            }
            if value.contains('\0') {
                return Err(format!("{what} holds a NUL; encode it, as with base64"));
            }
        }
        let fits = self.values().map(|it| it.0.len()).sum::<usize>() <= Self::MAX_BYTES;
        fits.then_some(())
            .ok_or("a job's secrets can have 32 KiB in all; push a larger one as a file".into())
    }
}

impl SecretsSummary {
    pub fn check(&self) -> Result<(), String> {
        let is_name = |name: &&String| {
            (1..=128).contains(&name.len())
                && !name.starts_with(|c: char| c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        // It is not quoted, since it may be a value that was given in a name's place.
        match self.secrets.iter().all(|name| is_name(&name)) {
            _ if self.secrets.len() > 64 => Err("a job can have 64 secrets".into()),
            false => Err("a secret's name must be like DB_PASSWORD: letters, digits and _".into()),
            true => Ok(()),
        }
    }
}

/// What a seal is bound to: all of an encoded [`crate::JobSpec`], its id included, but for the shape,
/// which a source on a host adds later. It works on the encoding, so every version gets the same.
pub fn binding_of(spec: &[u8]) -> [u8; 32] {
    let mut spec = decode(spec).unwrap_or(Value::Null);
    let task =
        spec.as_map_mut().and_then(|it| it.iter_mut().find(|it| it.0.as_text() == Some("task")));
    if let Some(task) = task.and_then(|(_, task)| task.as_map_mut()) {
        task.retain(|(key, _)| key.as_text() != Some("shape"));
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
            assert!(!secrets.check().unwrap_err().contains("hunter2"));
        }
    }
}
