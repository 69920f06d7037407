//! Keeps this master's certificates, and the admin's files, in step with the store.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_base::wall_time;
use covey_link::{MasterContact, Router};
use covey_master_core::is_postdated;
use covey_pki::tls::OwnCertificate;
use covey_pki::{Authority, Credentials, Identity, Principal};
use covey_types::Timestamp;

use super::{Member, admin_profile, load_authority};
use crate::config::Config;
use crate::store::{CLUSTER_META, ClusterMeta, Database, MASTERS, ReadTables};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
const MIN_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) struct OwnCertificates {
    pub(crate) identity: Arc<Identity>,
    /// The lifetime of every daemon's certificate.
    pub(crate) lifetime: Duration,
    name: String,
    data: PathBuf,
    contact: MasterContact,
    /// What the certificates were last made from.
    certified: Mutex<Option<Basis>>,
    /// What the admin's files were last made from.
    written: Mutex<Option<Basis>>,
    /// The files of the operator's certificate for the API, and of its key.
    operator_files: Option<(PathBuf, PathBuf)>,
    operator_certificate: Mutex<Option<OperatorCertificate>>,
}

/// All in the store that the certificates and the admin's files depend on.
#[derive(PartialEq)]
struct Basis {
    ca_generation: u32,
    admin_key: String,
    other_masters: Vec<MasterContact>,
}

struct OperatorCertificate {
    chain_pem: String,
    key_pem: String,
    parsed: OwnCertificate,
}

impl OwnCertificates {
    /// `meta` is absent only for a master that has just joined.
    pub(crate) fn new(
        config: &Config,
        member: &Member,
        meta: Option<&ClusterMeta>,
        contact: &MasterContact,
    ) -> anyhow::Result<Self> {
        let key = member.key()?;
        let lifetime = config.certificate_lifetime.unwrap_or(DEFAULT_LIFETIME);
        ensure!(
            (MIN_LIFETIME..=Authority::LONG).contains(&lifetime),
            "--certificate-lifetime must be from 10s to ten years"
        );
        let joined_generation = member.credentials.as_ref().map_or(0, |it| it.generation);
        let meta = meta.filter(|it| it.authority.generation >= joined_generation);
        let credentials = match meta.zip(member.number) {
            Some((meta, number)) => {
                let authority = load_authority(&meta.authority)?;
                authority.issue(
                    Principal::Master(number),
                    &member.name,
                    key.public(),
                    lifetime,
                    wall_time(),
                )?
            }
            None => member.credentials.clone().context("the store has lost the fleet's keys")?,
        };
        let certificates = Self {
            identity: Identity::new(key, credentials)?.into(),
            lifetime,
            name: member.name.clone(),
            data: config.data.clone(),
            contact: contact.clone(),
            certified: Mutex::default(),
            written: Mutex::default(),
            operator_files: config.api_certificate.clone(),
            operator_certificate: Mutex::default(),
        };
        certificates.reload_operator_certificate()?;
        Ok(certificates)
    }

    /// When the operator's certificate for the API expires, if there is one.
    pub(crate) fn operator_certificate_expiry(&self) -> Option<Timestamp> {
        let operator = lock(&self.operator_certificate);
        let (_, certificate) =
            x509_parser::parse_x509_certificate(operator.as_ref()?.parsed.der()).ok()?;
        let seconds = certificate.validity().not_after.timestamp().max(0) as u64;
        Some(Timestamp::from_ms(seconds * 1000))
    }

    pub(crate) fn has_written_admin_files(&self) -> bool {
        lock(&self.written).is_some()
    }

    /// Renews the certificates and rewrites the admin's files, as far as either is due. Returns whether
    /// there are new certificates.
    pub(crate) fn refresh(&self, store: &Database, router: &Router) -> anyhow::Result<bool> {
        let reloaded = self.reload_operator_certificate();
        let is_renewed = self.renew(store, router)?;
        let mut written = lock(&self.written);
        if let Some((meta, basis)) = self.read_basis(store)?
            && written.as_ref() != Some(&basis)
        {
            admin_profile::write(&self.data, &meta, &self.contact, &basis.other_masters)?;
            *written = Some(basis);
        }
        // Relays must hear of a renewal even if the operator's files cannot be used.
        if !is_renewed {
            reloaded?;
        }
        Ok(is_renewed)
    }

    /// Renews the certificates if that is due, and returns whether it was.
    pub(crate) fn renew(&self, store: &Database, router: &Router) -> anyhow::Result<bool> {
        let mut certified = lock(&self.certified);
        let Some((meta, basis)) = self.read_basis(store)? else { return Ok(false) };
        let Credentials { renew_at, expires_at, .. } = self.identity.credentials();
        let now = wall_time();
        let is_old = now >= renew_at || is_postdated(expires_at, self.lifetime, now);
        if !is_old && certified.as_ref() == Some(&basis) {
            return Ok(false);
        }
        let authority = load_authority(&meta.authority)?;
        let key = self.identity.key().public();
        self.identity.renew(authority.issue(
            self.identity.principal(),
            &self.name,
            key,
            self.lifetime,
            now,
        )?)?;
        // The API's certificate names every master, since any may hand a client over to this one.
        let masters = [&self.contact].into_iter().chain(&basis.other_masters);
        let names = Vec::from_iter(masters.flat_map(|it| it.names.clone()));
        let operator = lock(&self.operator_certificate).as_ref().map(|it| it.parsed.clone());
        router.certificates.certify_api(&authority, &names, self.lifetime, operator)?;
        *certified = Some(basis);
        Ok(true)
    }

    /// Files that cannot be used leave the last certificate in place.
    fn reload_operator_certificate(&self) -> anyhow::Result<()> {
        let Some((chain, key)) = &self.operator_files else { return Ok(()) };
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let chain_pem = read(chain)?;
        let key_pem = read(key)?;
        let mut operator = lock(&self.operator_certificate);
        if operator.as_ref().is_some_and(|it| it.chain_pem == chain_pem && it.key_pem == key_pem) {
            return Ok(());
        }
        let parsed = OwnCertificate::from_pem(&chain_pem, &key_pem)
            .with_context(|| format!("cannot use {} with {}", chain.display(), key.display()))?;
        *operator = Some(OperatorCertificate { chain_pem, key_pem, parsed });
        // `renew` takes the two locks in the other order.
        drop(operator);
        *lock(&self.certified) = None;
        Ok(())
    }

    /// Returns `None` while a master that has just joined replays the fleet's past, with its retired CAs.
    fn read_basis(&self, store: &Database) -> anyhow::Result<Option<(ClusterMeta, Basis)>> {
        let own_generation = self.identity.credentials().generation;
        let meta = store.get(CLUSTER_META, ())?;
        let Some(meta) = meta.filter(|it| it.authority.generation >= own_generation) else {
            return Ok(None);
        };
        let mut masters = store.all(MASTERS).collect::<Result<Vec<_>, _>>()?;
        masters.retain(|it| Principal::Master(it.number) != self.identity.principal());
        let basis = Basis {
            ca_generation: meta.authority.generation,
            admin_key: meta.admin_key.clone(),
            other_masters: masters.into_iter().map(|it| it.contact).collect(),
        };
        Ok(Some((meta, basis)))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
