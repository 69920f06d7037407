//! The fleet's certificate authority, which only masters hold.
//!
//! When it is replaced, the old CA signs the new one's key. Whoever trusts only the old can thus check
//! new certificates at once, and can still find the master after the old has been retired.

use std::time::Duration;

use anyhow::{Context, ensure};
use covey_base::{random, unix_ms};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use time::OffsetDateTime;

use crate::{
    ANY_MASTER, Certificate, Credentials, Identity, Principal, PublicKey, SUFFIX, SecretKey,
    from_pem, to_pem,
};

/// Lets a host whose clock is behind use a certificate made a moment ago.
const BACKDATE: Duration = Duration::from_secs(86_400);
/// The start of a certificate that is not renewed by itself: a CA's or a user's. One that was made while
/// the master's clock was ahead would else be useless once the clock had been put right.
const ALWAYS: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;
/// webpki follows a chain of at most six.
const MAX_EARLIER: usize = 5;

/// The key is P-256, because browsers accept no Ed25519 signature on a certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    name: String,
    key: ByteBuf,
    certificate: ByteBuf,
    #[serde(rename = "edition")]
    generation: u32,
    /// Newest first.
    earlier: Vec<Earlier>,
}

/// A CA that has been replaced. Its key is gone.
#[derive(Clone, Serialize, Deserialize)]
struct Earlier {
    certificate: ByteBuf,
    /// Its certificate for the next CA's key.
    handover: ByteBuf,
}

impl Authority {
    /// For a user's certificate, whose key the master looks up for every request.
    pub const LONG: Duration = Duration::from_secs(3650 * 86_400);

    pub fn generate() -> anyhow::Result<Self> {
        // A name of its own makes another fleet's certificate fail as an unknown issuer's.
        let name = format!("Covey fleet {}", data_encoding::HEXLOWER.encode(&random::<8>()));
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = ca_params(&name)?.self_signed(&key)?.der().to_vec().into();
        Ok(Self {
            name,
            key: key.serialize_der().into(),
            certificate,
            generation: 0,
            earlier: vec![],
        })
    }

    /// Replaces the CA. The old one is trusted too, until it is retired.
    pub fn rotate(&mut self) -> anyhow::Result<()> {
        ensure!(!self.is_rotating(), "the last CA has not been retired");
        let next = Self::generate()?;
        let handover = self.sign(ca_params(&next.name)?, &next.key_pair()?)?.to_vec().into();
        let Self { certificate, generation, earlier, .. } = std::mem::replace(self, next);
        let earlier = [Earlier { certificate, handover }].into_iter().chain(earlier);
        (self.generation, self.earlier) = (generation + 1, earlier.take(MAX_EARLIER).collect());
        Ok(())
    }

    pub fn retire(&mut self) {
        self.generation += u32::from(self.is_rotating());
    }

    /// It grows by one when a rotation begins, and again when the old CA is retired.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn is_rotating(&self) -> bool {
        is_rotating(self.generation)
    }

    /// How many CAs ago a certificate of this edition was issued.
    pub fn age_of(&self, generation: u32) -> Option<u32> {
        self.generation.div_ceil(2).checked_sub(generation.div_ceil(2))
    }

    pub fn certificate(&self) -> Certificate {
        Certificate::from_der(&self.certificate)
    }

    /// The CAs that members trust, in PEM.
    pub fn trusted(&self) -> String {
        to_pem(self.lineage().take(1 + usize::from(self.is_rotating())))
    }

    /// They are from this CA, or an earlier one of this fleet.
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
    ) -> anyhow::Result<Credentials> {
        let is_master = matches!(principal, Principal::Master(_));
        let names = [principal.dns_name()].into_iter().chain(is_master.then(|| ANY_MASTER.into()));
        let mut params = member_params(name, names.collect(), lifetime)?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        if matches!(principal, Principal::User(_)) {
            params.not_before = ALWAYS;
        } else {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let own = self.sign(params, &key)?;
        // A master is also dialled by those who are rotations behind, or have only a token's pin.
        let (handovers, roots) =
            if is_master { (usize::MAX, usize::MAX) } else { (self.is_rotating().into(), 0) };
        let rest = self.handovers().take(handovers).chain(self.lineage().take(roots));
        // Between a quarter and a half of its life, so that hosts which enrolled together drift apart.
        let (now, incarnation_ms) = (unix_ms(), lifetime.as_millis() as u64);
        let renew_ms =
            now + incarnation_ms / 4 + covey_base::random_u64() % (incarnation_ms / 4).max(1);
        Ok(Credentials {
            certificate: to_pem([&*own].into_iter().chain(rest)),
            ca: self.trusted(),
            generation: self.generation,
            renew_ms,
            expires_ms: now + incarnation_ms,
        })
    }

    /// Makes a key and gives it a long-lived certificate.
    pub fn new_identity(&self, principal: Principal, name: &str) -> anyhow::Result<Identity> {
        let key = SecretKey::generate();
        let credentials = self.issue(principal, name, key.public(), Self::LONG)?;
        Identity::new(key, credentials)
    }

    /// A fresh key and chain for the API, good for these host names and IPs.
    pub fn issue_api(
        &self,
        names: &[String],
        lifetime: Duration,
    ) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let names = names.iter().filter(|name| name.is_ascii() && !name.ends_with(SUFFIX));
        let names = names.cloned().chain([ANY_MASTER.into()]).collect();
        let mut params = member_params("Covey API", names, lifetime)?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let handovers = self.handovers().map(|der| der.to_vec().into());
        let chain = [self.sign(params, &key)?].into_iter().chain(handovers).collect();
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
    ) -> anyhow::Result<CertificateDer<'static>> {
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::new(ca_params(&self.name)?, self.key_pair()?);
        Ok(params.signed_by(key, &issuer)?.into())
    }

    fn key_pair(&self) -> anyhow::Result<KeyPair> {
        KeyPair::try_from(self.key.as_slice()).context("the CA's key is damaged")
    }
}

pub(crate) fn is_rotating(generation: u32) -> bool {
    generation % 2 == 1
}

fn ca_params(name: &str) -> anyhow::Result<CertificateParams> {
    let mut params = member_params(name, Vec::new(), 2 * Authority::LONG)?;
    params.not_before = ALWAYS;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn member_params(
    common_name: &str,
    names: Vec<String>,
    lifetime: Duration,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    // X.520 allows a common name 64 characters.
    params
        .distinguished_name
        .push(DnType::CommonName, String::from_iter(common_name.chars().take(64)));
    params.serial_number = Some(random::<16>().to_vec().into());
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    let now = OffsetDateTime::UNIX_EPOCH + Duration::from_millis(unix_ms());
    (params.not_before, params.not_after) = (now - BACKDATE, now + lifetime);
    Ok(params)
}
