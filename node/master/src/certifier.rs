//! Keeps this master's own certificates, and the files that name its CA, up to date.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use covey_job::UnixMs;
use covey_link::{Authority, Identity, Junction, Principal, SecretKey, unix_ms};

use crate::founding::{self, Advertised};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
const MIN_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) struct Certifier {
    pub(crate) identity: Arc<Identity>,
    /// That of every daemon's certificate.
    pub(crate) lifetime: Duration,
    /// By the wall clock, which certificates go by.
    pub(crate) renew_ms: UnixMs,
    name: String,
    data: PathBuf,
    advertised: Advertised,
}

impl Certifier {
    /// A master's key is made at each start, and is never stored.
    pub(crate) fn new(
        authority: &Authority,
        (number, name): (u32, &str),
        config: &crate::Config,
        advertised: Advertised,
    ) -> anyhow::Result<Self> {
        let (key, lifetime) =
            (SecretKey::generate(), config.certificate_lifetime.unwrap_or(DEFAULT_LIFETIME));
        ensure!(
            (MIN_LIFETIME..=Authority::LONG).contains(&lifetime),
            "--certificate-lifetime must be from 10s to ten years"
        );
        let credentials =
            authority.issue(Principal::Master(number), name, key.public(), lifetime)?;
        let (renew_ms, identity) = (credentials.renew_ms, Identity::new(key, credentials)?.into());
        Ok(Self {
            identity,
            lifetime,
            renew_ms,
            name: name.into(),
            data: config.data.clone(),
            advertised,
        })
    }

    /// After a failure it is due again in a minute.
    pub(crate) fn renew(
        &mut self,
        authority: &Authority,
        junction: &Junction,
    ) -> anyhow::Result<()> {
        self.renew_ms = unix_ms() + 60_000;
        let (principal, key) = (self.identity.principal(), self.identity.key().public());
        let credentials = authority.issue(principal, &self.name, key, self.lifetime)?;
        let is_new_edition = credentials.edition != self.identity.credentials().edition;
        self.identity.renew(credentials)?;
        junction.certify_api(authority, &self.advertised.names, self.lifetime)?;
        self.renew_ms = self.identity.credentials().renew_ms;
        if is_new_edition {
            founding::write_files(&self.data, authority, &self.advertised)?;
        }
        Ok(())
    }
}
