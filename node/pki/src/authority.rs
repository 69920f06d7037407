//! The fleet's certificate authority, which only masters hold.
//!
//! When the CA is replaced, the old CA signs the new one's key. A member that trusts only the old
//! CA can therefore check new certificates at once, and can still reach a master after the old CA
//! has been retired.

use std::time::Duration;

use anyhow::{Context, ensure};
use covey_base::random;
use covey_types::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use time::OffsetDateTime;

use crate::credentials::{from_pem, to_pem};
use crate::principal::SUFFIX;
use crate::{ANY_MASTER, Certificate, Credentials, Principal, PublicKey};

/// Lets a host whose clock is behind use a certificate made a moment ago.
const BACKDATE: Duration = Duration::from_secs(86_400);
/// The start of validity for certificates that do not renew themselves: a CA's and a user's.
/// Otherwise one that was issued while the master's clock was ahead would be useless once the clock
/// was corrected.
const ALWAYS: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;
/// webpki follows a chain of at most six.
const MAX_EARLIER: usize = 5;

/// The fleet's CA, with the CAs that it replaced. It reads no clock: the caller passes the time.
/// Its key is P-256, because browsers accept no Ed25519 signature on a certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    name: String,
    key: ByteBuf,
    certificate: ByteBuf,
    #[serde(rename = "edition")]
    generation: u32,
    /// The CAs that this one replaced, newest first.
    earlier: Vec<Earlier>,
}

/// A CA that has been replaced. Its key is gone.
#[derive(Clone, Serialize, Deserialize)]
struct Earlier {
    certificate: ByteBuf,
    /// The certificate that this CA issued for its successor's key.
    handover: ByteBuf,
}

impl Authority {
    /// The lifetime of a user's certificate. It can be long because the master looks the key up for
    /// every request.
    pub const LONG: Duration = Duration::from_secs(3650 * 86_400);

    pub fn generate(now: Timestamp) -> anyhow::Result<Self> {
        // A name of its own makes another fleet's certificate fail as an unknown issuer's.
        let name = format!("Covey fleet {}", data_encoding::HEXLOWER.encode(&random::<8>()));
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = ca_params(&name, now)?.self_signed(&key)?.der().to_vec().into();
        Ok(Self {
            name,
            key: key.serialize_der().into(),
            certificate,
            generation: 0,
            earlier: vec![],
        })
    }

    /// Replaces the CA. The old one is trusted too, until it is retired.
    pub fn rotate(&mut self, now: Timestamp) -> anyhow::Result<()> {
        ensure!(!self.is_rotating(), "the last CA has not been retired");
        let next = Self::generate(now)?;
        let handover = self.sign(ca_params(&next.name, now)?, &next.key_pair()?, now)?;
        let old = std::mem::replace(self, next);
        self.generation = old.generation + 1;
        self.earlier = old.earlier;
        let replaced = Earlier { certificate: old.certificate, handover: handover.to_vec().into() };
        self.earlier.insert(0, replaced);
        self.earlier.truncate(MAX_EARLIER);
        Ok(())
    }

    /// Ends a rotation, as the master's core does to the stored record.
    #[cfg(test)]
    pub(crate) fn retire(&mut self) {
        if self.is_rotating() {
            self.generation += 1;
        }
    }

    /// The generation grows by one when a rotation begins, and again when the old CA is retired.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn is_rotating(&self) -> bool {
        is_rotating(self.generation)
    }

    pub fn certificate(&self) -> Certificate {
        Certificate::from_der(&self.certificate)
    }

    /// The CAs that members trust, in PEM.
    pub fn trusted(&self) -> String {
        to_pem(self.lineage().take(1 + usize::from(self.is_rotating())))
    }

    /// Whether `credentials` come from this CA, or from an earlier one of this fleet.
    pub fn has_issued(&self, credentials: &Credentials) -> bool {
        let is_own = |root: &CertificateDer| self.lineage().any(|own| own == &**root);
        from_pem(&credentials.ca).is_ok_and(|roots| roots.iter().any(is_own))
    }

    /// Certifies `key` as `principal`'s. `name` is for people who read the certificate.
    pub fn issue(
        &self,
        principal: Principal,
        name: &str,
        key: PublicKey,
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Credentials> {
        let is_master = matches!(principal, Principal::Master(_));
        let mut names = vec![principal.dns_name()];
        if is_master {
            names.push(ANY_MASTER.into());
        }
        let mut params = member_params(name, names, lifetime, now)?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if matches!(principal, Principal::User(_)) {
            params.not_before = ALWAYS;
        } else {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let own = self.sign(params, &key, now)?;
        let mut chain = vec![&*own];
        if is_master {
            // A master is also dialled by hosts that are rotations behind, or have only a token's pin.
            chain.extend(self.handovers().chain(self.lineage()));
        } else if self.is_rotating() {
            chain.extend(self.handovers().next());
        }
        Ok(Credentials {
            certificate: to_pem(chain),
            ca: self.trusted(),
            generation: self.generation,
            renew_at: renewal_time(key, lifetime, now),
            expires_at: now + lifetime,
        })
    }

    /// A fresh key and chain for the API, good for these host names and IPs.
    pub fn issue_api(
        &self,
        names: &[String],
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let names = names.iter().filter(|name| name.is_ascii() && !name.ends_with(SUFFIX));
        let names = names.cloned().chain([ANY_MASTER.into()]).collect();
        let mut params = member_params("Covey API", names, lifetime, now)?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let handovers = self.handovers().map(|der| der.to_vec().into());
        let chain = [self.sign(params, &key, now)?].into_iter().chain(handovers).collect();
        Ok((chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
    }

    fn lineage(&self) -> impl Iterator<Item = &[u8]> {
        let earlier = self.earlier.iter().map(|it| it.certificate.as_slice());
        [self.certificate.as_slice()].into_iter().chain(earlier)
    }

    fn handovers(&self) -> impl Iterator<Item = &[u8]> {
        self.earlier.iter().map(|it| it.handover.as_slice())
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
        now: Timestamp,
    ) -> anyhow::Result<CertificateDer<'static>> {
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::new(ca_params(&self.name, now)?, self.key_pair()?);
        Ok(params.signed_by(key, &issuer)?.into())
    }

    fn key_pair(&self) -> anyhow::Result<KeyPair> {
        KeyPair::try_from(self.key.as_slice()).context("the CA's key is damaged")
    }
}

pub(crate) fn is_rotating(generation: u32) -> bool {
    generation % 2 == 1
}

/// A time between a quarter and a half of the way through a certificate's life. The time depends on
/// the key, so that hosts which enrolled together do not renew together.
fn renewal_time(key: PublicKey, lifetime: Duration, now: Timestamp) -> Timestamp {
    let quarter_ms = lifetime.as_millis() as u64 / 4;
    let hash = blake3::keyed_hash(&key.0, &now.as_ms().to_le_bytes());
    let spread = u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"));
    now.plus_ms(quarter_ms + spread % quarter_ms.max(1))
}

fn ca_params(name: &str, now: Timestamp) -> anyhow::Result<CertificateParams> {
    let mut params = member_params(name, Vec::new(), 2 * Authority::LONG, now)?;
    params.not_before = ALWAYS;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn member_params(
    common_name: &str,
    names: Vec<String>,
    lifetime: Duration,
    now: Timestamp,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    // X.520 allows a common name 64 characters.
    params
        .distinguished_name
        .push(DnType::CommonName, String::from_iter(common_name.chars().take(64)));
    params.serial_number = Some(random::<16>().to_vec().into());
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    let now = OffsetDateTime::UNIX_EPOCH + Duration::from_millis(now.as_ms());
    params.not_before = now - BACKDATE;
    params.not_after = now + lifetime;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn certificates_follow_the_given_time_and_hosts_renew_at_different_times() {
        let now = Timestamp::from_ms(1_000_000_000);
        let authority = Authority::generate(now).unwrap();
        let lifetime = Duration::from_secs(4000);
        let renew_at = |host: u8| {
            let key = PublicKey([host; 32]);
            let issued = authority.issue(Principal::Host(1), "h", key, lifetime, now).unwrap();
            assert_eq!(issued.expires_at, now + lifetime);
            assert!((now + lifetime / 4..now + lifetime / 2).contains(&issued.renew_at));
            issued.renew_at
        };
        assert_eq!(BTreeSet::from_iter((0..8).map(renew_at)).len(), 8);
        assert_eq!(renew_at(1), renew_at(1));
    }
}
