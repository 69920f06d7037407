//! Renews members' certificates, and replaces the CA.

use covey_api::{CaState, RetireRequest};
use covey_base::unix_ms;
use covey_link::{Claim, EnrolRequest, Enrolled};
use covey_pki::{Authority, Principal, PublicKey};
use covey_types::{HostId, Key};
use covey_wire::{Down, HostSecret};

use super::identities::REVOKED_HOST;
use super::{Caller, Failure, Fleet, timestamp};
use crate::store::{CLUSTER_META, HOSTS};

/// A fleet that is asked to renew does so at 500 hosts a second.
const RENEWAL_MS: u64 = 2;

impl Fleet {
    /// The caller has seen proof that the asker holds the key.
    pub(crate) fn certify(
        &mut self,
        EnrolRequest { claim, key, .. }: EnrolRequest,
    ) -> Result<Enrolled, Failure> {
        let refuse = |reason: &str| Err(Failure::Forbidden(reason.into()));
        match claim {
            Claim::Token { secret, name, sealing_key } => {
                let host = self.enrol(&secret, name, key, sealing_key)?;
                self.certify_host(host)
            }
            Claim::Master { secret, name, is_standby, contact } => {
                self.enrol_master(&secret, (name, is_standby), key, contact)
            }
            Claim::Host { number } => match self.hosts.get(&HostId(number)) {
                Some(host) if host.key == key => self.certify_host(host.id),
                None if self.revoked.contains_key(&HostId(number)) => refuse(REVOKED_HOST),
                _ => refuse("it is not enrolled here"),
            },
            Claim::User { number } => self.certify_user(number, key),
        }
    }

    /// `None` if that edition's CA has been retired.
    pub(super) fn secret_of(&self, host: HostId, generation: u32) -> Option<HostSecret> {
        let fleet = match self.cluster_meta.authority.age_of(generation)? {
            0 => self.cluster_meta.secret,
            1 => self.cluster_meta.earlier_secret?,
            _ => return None,
        };
        Some(HostSecret::derive(&fleet, host))
    }

    pub(super) fn handle_renewed(&mut self, host: HostId, generation: u32) {
        let secret = self.secret_of(host, generation);
        if let Some((member, secret)) =
            self.tree.member(host).filter(|it| it.generation < generation).zip(secret)
        {
            member.generation = generation;
            member.secrets.renew(secret);
        }
        self.prompt_renewal(&[host], 0);
    }

    /// Those of them that are behind, among this many hosts in all.
    pub(super) fn prompt_renewal(&mut self, hosts: &[HostId], among: usize) {
        let generation = self.cluster_meta.authority.generation();
        let is_behind =
            |&host: &HostId| self.tree.member(host).is_some_and(|it| it.generation < generation);
        let behind = Vec::from_iter(hosts.iter().copied().filter(is_behind));
        if !behind.is_empty() {
            self.tree.send_all(&behind, &Down::Renew { within_ms: among as u64 * RENEWAL_MS });
        }
    }

    pub(super) fn renew_postdated(&mut self) {
        let postdated = self.hosts.values().filter(|host| {
            self.master.certifier.is_postdated(host.certified_ms) && self.tree.is_online(host.id)
        });
        let hosts = Vec::from_iter(postdated.map(|host| host.id));
        if !hosts.is_empty() {
            let within_ms = hosts.len() as u64 * RENEWAL_MS;
            self.tree.send_all(&hosts, &Down::Renew { within_ms });
        }
    }

    pub(crate) fn describe_ca(&self) -> CaState {
        let authority = &self.cluster_meta.authority;
        let behind = self.tree.members().filter(|(_, it)| it.generation < authority.generation());
        CaState {
            fingerprint: authority.certificate().fingerprint().to_string(),
            rotating: authority.is_rotating(),
            behind: self.fold(behind.map(|(host, _)| host)),
            certificate_lifetime_seconds: self.master.certifier.lifetime.as_secs(),
            pem: authority.trusted(),
        }
    }

    /// The hosts' secrets go with it, since whoever had the one had the others.
    pub(crate) fn rotate_ca(&mut self, caller: &Caller) -> Result<CaState, Failure> {
        if self.cluster_meta.authority.is_rotating() {
            return Err(Failure::Conflict(
                "a rotation is under way; end it with `covey ca retire`".into(),
            ));
        }
        self.cluster_meta.authority.rotate(covey_base::wall_time())?;
        self.cluster_meta.earlier_secret =
            Some(std::mem::replace(&mut self.cluster_meta.secret, covey_base::random().into()));
        self.cluster_meta.rotated_ms = unix_ms();
        Ok(self.publish_ca(caller, "rotated the CA, to"))
    }

    pub(crate) fn retire_ca(
        &mut self,
        caller: &Caller,
        request: RetireRequest,
        laggard: Option<String>,
    ) -> Result<CaState, Failure> {
        let authority = &self.cluster_meta.authority;
        if !authority.is_rotating() {
            return Err(Failure::Conflict(
                "there is no old CA; `covey ca rotate` comes first".into(),
            ));
        }
        let behind = self.tree.members().filter(|(_, it)| it.generation < authority.generation());
        let behind = Vec::from_iter(behind.map(|(host, _)| host));
        // Its routes were signed under the old CA, and a client at its end may not know the new.
        let transfer = self.jobs.values().find(|job| {
            job.record.created_ms <= self.cluster_meta.rotated_ms && job.transfer.is_some()
        });
        let obstacle =
            self.fold(behind.iter().copied()).map(|set| format!("{set} must renew first"));
        let obstacle =
            obstacle.or(transfer.map(|job| format!("job {} must end first", job.record.id)));
        let obstacle = obstacle.or(laggard.map(|name| format!("the master {name} must catch up first, or it will have to be removed and added again")));
        if let Some(obstacle) = obstacle.filter(|_| !request.force) {
            return Err(Failure::Conflict(format!("{obstacle}; wait, or give --force")));
        }
        self.cluster_meta.authority.retire();
        self.cluster_meta.earlier_secret = None;
        for host in behind {
            self.cut_off(host, &[Down::Renew { within_ms: 0 }]);
        }
        Ok(self.publish_ca(caller, "retired the CA before"))
    }

    /// Follows what has just been committed, without waiting for the housekeeping to.
    pub(super) fn renew_own(&mut self) {
        if let Err(error) = self.master.certifier.tend(&self.state, &self.zones.router) {
            tracing::error!("cannot renew this master's certificates: {error:#}");
        }
        self.reappoint_relays();
    }

    /// An appointment lasts only as long as the certificate that signed it.
    pub(crate) fn reappoint_relays(&mut self) {
        for relay in Vec::from_iter(self.zones.duties.keys().copied()) {
            self.brief_host(relay);
        }
    }

    fn publish_ca(&mut self, caller: &Caller, what: &str) -> CaState {
        let state = self.describe_ca();
        self.audit(caller.name(), "change", None, &format!("{what} {}", state.fingerprint));
        self.staged.push(CLUSTER_META.put((), &self.cluster_meta));
        self.after_commit(|fleet| {
            fleet.renew_own();
            let online = Vec::from_iter(fleet.tree.routing_table().online().map(|(host, _)| host));
            fleet.prompt_renewal(&online, online.len());
        });
        state
    }

    fn certify_host(&mut self, id: HostId) -> Result<Enrolled, Failure> {
        let host = self.hosts.get_mut(&id).expect("the caller has found it");
        let (name, key) = (host.name.clone(), PublicKey(*host.key));
        let credentials = self.cluster_meta.authority.issue(
            Principal::Host(id.0),
            &name,
            key,
            self.master.certifier.lifetime,
            covey_base::wall_time(),
        )?;
        let last_ms = std::mem::replace(&mut host.certified_ms, credentials.expires_at.as_ms());
        self.staged.push(HOSTS.put(id, host));
        if (1..unix_ms()).contains(&last_ms) {
            let detail =
                format!("came back, with a certificate that expired at {}", timestamp(last_ms));
            self.audit(&format!("host {name}"), "enrol", None, &detail);
        }
        Ok(Enrolled {
            name,
            secret: self.secret_of(id, credentials.generation).map(|it| it.0),
            credentials,
        })
    }

    fn certify_user(&self, id: u32, key: Key) -> Result<Enrolled, Failure> {
        let user = self.directory.borrow().find(id, Some(PublicKey(*key)))?;
        let credentials = self.cluster_meta.authority.issue(
            Principal::User(id),
            &user.name,
            PublicKey(*key),
            Authority::LONG,
            covey_base::wall_time(),
        )?;
        Ok(Enrolled { name: user.name.clone(), credentials, secret: None })
    }
}
