//! A user's profile: all that a client needs to reach a fleet, in one file.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_link::{Credentials, Identity, SecretKey, disk};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    format: u32,
    pub user: String,
    /// The API's addresses, as `HOST:PORT`. The first that answers is used.
    pub masters: Vec<String>,
    #[serde(flatten)]
    pub credentials: Credentials,
    key: String,
    /// Where it was loaded from.
    #[serde(skip)]
    path: Option<PathBuf>,
}

impl Profile {
    pub fn new(user: &str, key: &SecretKey, credentials: Credentials) -> Self {
        let (user, key) = (user.into(), key.to_pem());
        Self { format: FORMAT, user, masters: Vec::new(), credentials, key, path: None }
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

    /// Writes new credentials to the file, if they are news and it is this user's to change.
    /// One that stays as it is will be renewed again at each use.
    pub(crate) fn keep(&self, credentials: Credentials) {
        if let Some(path) =
            self.path.as_ref().filter(|_| credentials.edition != self.credentials.edition)
            && let Ok(text) = toml::to_string(&Self { credentials, ..self.clone() })
        {
            _ = disk::update_own(path, text.as_bytes());
        }
    }
}
