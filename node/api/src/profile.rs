//! A user's profile: all that a client needs to reach a fleet, in one file.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_base::disk;
use covey_pki::{Credentials, Identity, SecretKey};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    format: u32,
    pub user: String,
    /// The API's addresses, as `HOST:PORT`. The first that answers is used.
    pub masters: Vec<String>,
    /// The addresses of the other masters, as the fleet last gave them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    learned: Vec<String>,
    #[serde(flatten)]
    pub credentials: Credentials,
    key: String,
    /// The file that the profile was loaded from.
    #[serde(skip)]
    path: Option<PathBuf>,
}

impl Profile {
    pub fn new(user: &str, key: &SecretKey, credentials: Credentials) -> Self {
        Self {
            format: FORMAT,
            user: user.into(),
            masters: Vec::new(),
            learned: Vec::new(),
            credentials,
            key: key.to_pem(),
            path: None,
        }
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let load = || {
            let profile: Self = disk::parse_toml(&std::fs::read_to_string(path)?, FORMAT)?;
            ensure!(!profile.masters.is_empty(), "it names no master");
            Ok(Self { path: Some(path.into()), ..profile })
        };
        load().with_context(|| format!("cannot use the profile {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        disk::replace(path, toml::to_string(self)?.as_bytes(), 0o600).map(drop)
    }

    pub fn identity(&self) -> anyhow::Result<Identity> {
        let key = SecretKey::from_pem(&self.key);
        key.and_then(|key| Identity::new(key, self.credentials.clone()))
            .context("the profile is damaged")
    }

    /// Notes the masters' addresses as the fleet gives them, and says whether they have changed.
    pub fn learn(&mut self, addresses: impl IntoIterator<Item = String>) -> bool {
        let learned = Vec::from_iter(addresses.into_iter().filter(|it| !self.masters.contains(it)));
        std::mem::replace(&mut self.learned, learned) != self.learned
    }

    /// Every address to try. The file is read again, since other clients may have written new addresses to it
    /// while this one waited.
    pub(crate) fn addresses(&mut self) -> Vec<String> {
        let on_disk = self.path.as_deref().and_then(|path| Self::load(path).ok());
        let mut new_addresses =
            on_disk.filter(|it| it.key == self.key).map(|it| it.learned).unwrap_or_default();
        new_addresses.retain(|it| !self.learned.contains(it));
        self.learned.extend(new_addresses);
        [&self.masters[..], &self.learned].concat()
    }

    /// Saves the profile, if its file is this user's to change. If not, each use of it learns the same again.
    pub(crate) fn write_back(&self) {
        if let Some((path, text)) = self.path.as_ref().zip(toml::to_string(self).ok()) {
            _ = disk::update_own(path, text.as_bytes());
        }
    }
}
