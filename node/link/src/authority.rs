//! The fleet's certificate authority, which only masters hold.

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use time::{Duration, OffsetDateTime};

use crate::principal::{ANY_MASTER, SUFFIX};
use crate::{Certificate, Principal, PublicKey, random};

/// Lets a host whose clock is behind use a certificate made a moment ago.
const BACKDATE: Duration = Duration::days(1);
const LIFETIME: Duration = Duration::days(3650);

/// The key is P-256, because browsers accept no Ed25519 signature on a certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    name: String,
    key: ByteBuf,
    certificate: ByteBuf,
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        // A name of its own makes another fleet's certificate fail as an unknown issuer's.
        let name = format!("Covey fleet {}", data_encoding::HEXLOWER.encode(&random::<8>()));
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = ca_params(&name)?.self_signed(&key)?.der().to_vec().into();
        Ok(Self { name, key: key.serialize_der().into(), certificate })
    }

    pub fn certificate(&self) -> Certificate {
        Certificate::from_der(self.certificate.to_vec())
    }

    /// Certifies `key` as `principal`'s. `name` is for people who read the certificate.
    pub fn issue(
        &self,
        principal: Principal,
        name: &str,
        key: PublicKey,
    ) -> anyhow::Result<Certificate> {
        let mut names = vec![principal.dns_name()];
        let mut usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if let Principal::Master(_) = principal {
            names.push(ANY_MASTER.into());
        }
        if !matches!(principal, Principal::User(_)) {
            usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        self.sign(params(name, names)?, usages, &key)
    }

    /// A fresh key and certificate for the API, good for these host names and IPs.
    pub(crate) fn issue_api(
        &self,
        names: &[String],
    ) -> anyhow::Result<(Certificate, PrivateKeyDer<'static>)> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let names = names.iter().filter(|name| name.is_ascii() && !name.ends_with(SUFFIX));
        let params = params("Covey API", names.cloned().chain([ANY_MASTER.into()]).collect())?;
        let certificate = self.sign(params, vec![ExtendedKeyUsagePurpose::ServerAuth], &key)?;
        Ok((certificate, PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        usages: Vec<ExtendedKeyUsagePurpose>,
        key: &impl PublicKeyData,
    ) -> anyhow::Result<Certificate> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = usages;
        params.use_authority_key_identifier_extension = true;
        let ca_key = KeyPair::try_from(self.key.as_slice()).context("the CA's key is damaged")?;
        let issuer = Issuer::new(ca_params(&self.name)?, ca_key);
        Ok(Certificate::from_der(params.signed_by(key, &issuer)?.der().to_vec()))
    }
}

fn ca_params(name: &str) -> anyhow::Result<CertificateParams> {
    let mut params = params(name, Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.not_after += LIFETIME;
    Ok(params)
}

fn params(common_name: &str, names: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    // X.520 allows a common name 64 characters.
    params
        .distinguished_name
        .push(DnType::CommonName, String::from_iter(common_name.chars().take(64)));
    params.serial_number = Some(random::<16>().to_vec().into());
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - BACKDATE, now + LIFETIME);
    Ok(params)
}
