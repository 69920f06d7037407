//! This master's own certificates, and the files by which an admin reaches it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_api::Profile;
use covey_base::{disk, unix_ms};
use covey_link::{MasterContact, Router};
use covey_pki::tls::OwnCertificate;
use covey_pki::{Authority, Credentials, Identity, Principal, SecretKey};

use crate::Config;
use crate::cluster::member::Member;
use crate::founding::ADMIN;
use crate::store::{CLUSTER_META, ClusterMeta, MASTERS, State};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// Certificates are valid from a day before they are issued, so this much is harmless.
const CLOCK_SLACK: Duration = Duration::from_secs(3600);
const MIN_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) struct Certifier {
    pub(crate) identity: Arc<Identity>,
    /// That of every daemon's certificate.
    pub(crate) lifetime: Duration,
    name: String,
    data: PathBuf,
    contact: MasterContact,
    /// What the certificates, and the files, were last made from.
    made: Mutex<[Option<Basis>; 2]>,
    own_files: Option<(PathBuf, PathBuf)>,
    /// The operator's certificate for the API, with the text that it was read from.
    own: Mutex<Option<([String; 2], OwnCertificate)>>,
}

/// The CA's edition, the admin's key, and the other masters.
type Basis = (u32, String, Vec<MasterContact>);

impl Certifier {
    /// Only a master that has just joined has no charter.
    pub(crate) fn new(
        config: &Config,
        member: &Member,
        cluster_meta: Option<&ClusterMeta>,
        contact: &MasterContact,
    ) -> anyhow::Result<Self> {
        let (key, lifetime) =
            (member.key()?, config.certificate_lifetime.unwrap_or(DEFAULT_LIFETIME));
        ensure!(
            (MIN_LIFETIME..=Authority::LONG).contains(&lifetime),
            "--certificate-lifetime must be from 10s to ten years"
        );
        let joined = member.credentials.as_ref().map_or(0, |it| it.generation);
        let credentials = match cluster_meta
            .filter(|it| it.authority.generation() >= joined)
            .zip(member.number)
        {
            Some((cluster_meta, number)) => cluster_meta.authority.issue(
                Principal::Master(number),
                &member.name,
                key.public(),
                lifetime,
                covey_base::wall_time(),
            )?,
            None => member.credentials.clone().context("the store has lost the fleet's keys")?,
        };
        let (identity, name, data) =
            (Identity::new(key, credentials)?.into(), member.name.clone(), config.data.clone());
        let certifier = Self {
            identity,
            lifetime,
            name,
            data,
            contact: contact.clone(),
            made: Mutex::default(),
            own_files: config.api_certificate.clone(),
            own: Mutex::default(),
        };
        certifier.read_own().map(|_| certifier)
    }

    /// When the operator's certificate for the API expires.
    pub(crate) fn own_expiry_ms(&self) -> Option<u64> {
        let own = self.own.lock().expect("no holder panics");
        let (_, certificate) = x509_parser::parse_x509_certificate(own.as_ref()?.1.der()).ok()?;
        Some(certificate.validity().not_after.timestamp().max(0) as u64 * 1000)
    }

    /// Whether a daemon's certificate that expires then was issued by a clock that has since been put
    /// back. It may not be valid yet, and would be renewed too late.
    pub(crate) fn is_postdated(&self, expires_ms: u64) -> bool {
        expires_ms > unix_ms() + (self.lifetime + CLOCK_SLACK).as_millis() as u64
    }

    /// Says whether it has changed. Files that cannot be used leave the last one in place.
    fn read_own(&self) -> anyhow::Result<bool> {
        let Some((chain, key)) = &self.own_files else { return Ok(false) };
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (texts, mut own) =
            ([read(chain)?, read(key)?], self.own.lock().expect("no holder panics"));
        if own.as_ref().is_some_and(|it| it.0 == texts) {
            return Ok(false);
        }
        let certificate = OwnCertificate::from_pem(&texts[0], &texts[1])
            .with_context(|| format!("cannot use {} with {}", chain.display(), key.display()))?;
        *own = Some((texts, certificate));
        Ok(true)
    }

    pub(crate) fn profile_path(&self) -> PathBuf {
        self.data.join("admin.toml")
    }

    pub(crate) fn has_written_files(&self) -> bool {
        self.made.lock().expect("no holder panics")[1].is_some()
    }

    /// Does whatever is due, and says whether there are new certificates.
    pub(crate) fn tend(&self, state: &State, router: &Router) -> anyhow::Result<bool> {
        let is_own_new = self.read_own();
        if matches!(is_own_new, Ok(true)) {
            self.made.lock().expect("no holder panics")[0] = None;
        }
        let (is_renewed, made) =
            (self.certify(state, router)?, &mut self.made.lock().expect("no holder panics")[1]);
        if let Some((cluster_meta, basis)) =
            self.read(state)?.filter(|it| Some(&it.1) != made.as_ref())
        {
            self.write_files(&cluster_meta, &basis.2)?;
            *made = Some(basis);
        }
        // Relays must hear of a renewal, whatever else has gone wrong.
        if is_renewed { Ok(true) } else { is_own_new.map(|_| false) }
    }

    /// The same for the certificates alone. The API's names every master, since any may hand a client over.
    pub(crate) fn certify(&self, state: &State, router: &Router) -> anyhow::Result<bool> {
        let made = &mut self.made.lock().expect("no holder panics")[0];
        let Credentials { renew_at, expires_at, .. } = self.identity.credentials();
        let is_due = covey_base::wall_time() >= renew_at || self.is_postdated(expires_at.as_ms());
        let Some((ClusterMeta { authority, .. }, basis)) =
            self.read(state)?.filter(|it| is_due || Some(&it.1) != made.as_ref())
        else {
            return Ok(false);
        };
        let (principal, key) = (self.identity.principal(), self.identity.key().public());
        self.identity.renew(authority.issue(
            principal,
            &self.name,
            key,
            self.lifetime,
            covey_base::wall_time(),
        )?)?;
        let names = Vec::from_iter(
            [&self.contact].into_iter().chain(&basis.2).flat_map(|it| it.names.clone()),
        );
        let own = self.own.lock().expect("no holder panics").as_ref().map(|it| it.1.clone());
        router.certify_api(&authority, &names, self.lifetime, own)?;
        *made = Some(basis);
        Ok(true)
    }

    fn read(&self, state: &State) -> anyhow::Result<Option<(ClusterMeta, Basis)>> {
        // One that has just joined goes through the fleet's past, with its retired CAs.
        let is_current =
            |it: &ClusterMeta| it.authority.generation() >= self.identity.credentials().generation;
        let Some(cluster_meta) = state.get(CLUSTER_META, ())?.filter(is_current) else {
            return Ok(None);
        };
        let mut masters = state.all(MASTERS).collect::<anyhow::Result<Vec<_>>>()?;
        masters.retain(|it| Principal::Master(it.number) != self.identity.principal());
        let basis = (
            cluster_meta.authority.generation(),
            cluster_meta.admin_key.clone(),
            masters.into_iter().map(|it| it.contact).collect(),
        );
        Ok(Some((cluster_meta, basis)))
    }

    fn write_files(
        &self,
        ClusterMeta { authority, admin_key, last_master, .. }: &ClusterMeta,
        others: &[MasterContact],
    ) -> anyhow::Result<()> {
        let (path, key) = (self.profile_path(), SecretKey::from_pem(admin_key)?);
        if path.exists() && !authority.has_issued(&Profile::load(&path)?.credentials) {
            // Only one of several masters can have missed a whole change of the CA.
            ensure!(
                *last_master > 1,
                "{} belongs to another fleet than the store beside it; restore that store, or move the \
                 profile away to go on with a new fleet",
                path.display()
            );
            std::fs::rename(&path, path.with_extension("toml.old"))?;
            tracing::warn!("admin.toml was not from this fleet's CA, and is now admin.toml.old");
        }
        disk::replace(&self.data.join("ca.pem"), authority.trusted().as_bytes(), 0o644)?;
        let credentials = authority.issue(
            Principal::User(ADMIN.0),
            ADMIN.1,
            key.public(),
            Authority::LONG,
            covey_base::wall_time(),
        )?;
        let mut profile = Profile::new(ADMIN.1, &key, credentials);
        profile.masters.clone_from(&self.contact.api);
        profile.learn(others.iter().flat_map(|it| it.api.first()).cloned());
        profile.save(&path)
    }
}
