//! Which master this is: its key and its number, which it gets by founding a fleet or by joining one.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use covey_base::{Backoff, disk};
use covey_hosts::with_port;
use covey_link::{DialError, Link, MASTER_PORT, MasterContact};
use covey_pki::{Credentials, Identity, JoinToken, Principal, SecretKey};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::store::{FORMAT, MasterRecord};

const FILE: &str = "member.toml";

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    /// The format version of the whole store.
    format: u32,
    pub(crate) name: String,
    key: String,
    /// The master's Raft id. Absent until the store has been made, and the fleet has taken the master in.
    pub(crate) number: Option<u32>,
    /// This master has written `admin.toml`, so one that is missing has been deleted.
    #[serde(default)]
    pub(crate) has_profile: bool,
    /// This master was promoted, and every start since has had `--promote`.
    #[serde(default)]
    pub(crate) was_promoted: bool,
    /// Why this master may never serve again.
    pub(crate) dismissal: Option<String>,
    /// The credentials that the master got by joining. It uses them until it has the CA's key.
    pub(crate) credentials: Option<Credentials>,
    #[serde(skip)]
    path: PathBuf,
}

impl Member {
    pub(crate) fn new(store: &Path, name: String) -> anyhow::Result<Self> {
        let mut member = Self {
            format: FORMAT,
            name: String::new(),
            key: SecretKey::generate().to_pem(),
            number: None,
            has_profile: false,
            was_promoted: false,
            dismissal: None,
            credentials: None,
            path: store.join(FILE),
        };
        member.rename(name)?;
        Ok(member)
    }

    pub(crate) fn rename(&mut self, name: String) -> anyhow::Result<()> {
        covey_hosts::check_name("master name", &name).map_err(anyhow::Error::msg)?;
        self.name = name;
        Ok(())
    }

    /// Returns `None` if there is no store.
    pub(crate) fn load(store: &Path) -> anyhow::Result<Option<Self>> {
        let path = store.join(FILE);
        let Some(text) = disk::read_if_present(&path)? else {
            ensure!(
                !store.join("state").exists(),
                "{} is missing, so the store is damaged",
                path.display()
            );
            return Ok(None);
        };
        let member = disk::parse_toml::<Self>(&text, FORMAT)
            .with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Some(Self { path, ..member }))
    }

    pub(crate) fn save(&self) -> anyhow::Result<()> {
        disk::replace(&self.path, toml::to_string(self)?.as_bytes(), 0o600).map(drop)
    }

    pub(crate) fn moved_to(self, store: &Path) -> Self {
        Self { path: store.join(FILE), ..self }
    }

    pub(crate) fn key(&self) -> anyhow::Result<SecretKey> {
        SecretKey::from_pem(&self.key)
            .with_context(|| format!("cannot use {}", self.path.display()))
    }

    /// Returns the store's record of this master, as one that has a vote.
    pub(crate) fn voter_record(
        &self,
        number: u32,
        contact: &MasterContact,
    ) -> anyhow::Result<MasterRecord> {
        Ok(MasterRecord {
            number,
            name: self.name.clone(),
            key: self.key()?.public().0.into(),
            contact: contact.clone(),
            is_standby: false,
            is_leaving: false,
        })
    }

    /// Asks until a master answers. The key has been kept, so asking again gives the same number.
    pub(crate) async fn join(
        &mut self,
        config: &Config,
        address: &str,
        contact: &MasterContact,
    ) -> anyhow::Result<()> {
        let address =
            with_port(address, MASTER_PORT).map_err(|error| anyhow!("--join: {error}"))?;
        let token = config
            .token
            .as_ref()
            .context("--join needs --token, from `covey token create --role master`")?;
        let token = token.parse::<JoinToken>().map_err(anyhow::Error::msg)?;
        let key = self.key()?;
        let mut backoff = Backoff::new(Backoff::FOR_RELAYS);
        let credentials = loop {
            let asked = match Link::dial_to_enrol(&token, &address, None).await {
                Ok(link) => link
                    .enrol_master(&token, &self.name, config.standby, contact, &key)
                    .await
                    .map_err(Into::into),
                Err(error @ DialError::OtherFleet(_)) => {
                    bail!("{error} than the one that made this token")
                }
                Err(error) => Err(anyhow!(error)),
            };
            match asked {
                Ok(Ok(enrolled)) => break enrolled.credentials,
                Ok(Err(reason)) => bail!("the fleet refused to take in {}: {reason}", self.name),
                Err(error) => tracing::warn!("cannot join yet: {error}"),
            }
            tokio::time::sleep(backoff.wait()).await;
        };
        let Principal::Master(number) = Identity::new(key, credentials.clone())?.principal() else {
            bail!("the certificate that it was given is not a master's")
        };
        self.number = Some(number);
        self.credentials = Some(credentials);
        self.save()
    }
}
