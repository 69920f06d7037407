//! A user's profile: all that a client needs to reach a fleet, in one file.

use std::path::Path;

use anyhow::{Context, ensure};
use covey_link::{Certificate, Identity, SecretKey, disk};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Profile {
    format: u32,
    pub user: String,
    /// The API's addresses, as `HOST:PORT`. The first that answers is used.
    pub masters: Vec<String>,
    ca: String,
    certificate: String,
    key: String,
}

impl Profile {
    pub fn new(user: &str, key: &SecretKey, certificate: &Certificate, ca: &Certificate) -> Self {
        Self {
            format: FORMAT,
            user: user.into(),
            masters: Vec::new(),
            ca: ca.to_pem(),
            certificate: certificate.to_pem(),
            key: key.to_pem(),
        }
    }

    /// For another user of the same fleet.
    pub fn of_another(self, user: &str, key: &SecretKey, certificate: &Certificate) -> Self {
        Self { user: user.into(), certificate: certificate.to_pem(), key: key.to_pem(), ..self }
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let load = || {
            // The parser's own message quotes the line, which may be part of the key.
            let profile: Self = toml::from_str(&std::fs::read_to_string(path)?)
                .map_err(|error| anyhow::anyhow!("it is not a profile: {}", error.message()))?;
            ensure!(
                profile.format == FORMAT,
                "it has format {}, from a newer covey",
                profile.format
            );
            ensure!(!profile.masters.is_empty(), "it names no master");
            Ok(profile)
        };
        load().with_context(|| format!("cannot use the profile {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        disk::replace(path, toml::to_string(self)?.as_bytes(), 0o600).map(drop)
    }

    pub fn is_of(&self, ca: &Certificate) -> bool {
        Certificate::from_pem(&self.ca).is_ok_and(|own| own == *ca)
    }

    pub fn identity(&self) -> anyhow::Result<Identity> {
        let identity = || {
            let (certificate, ca) =
                (Certificate::from_pem(&self.certificate)?, Certificate::from_pem(&self.ca)?);
            Identity::new(SecretKey::from_pem(&self.key)?, certificate, ca)
        };
        identity().context("the profile is damaged")
    }
}
