//! All that the CA gives a member, and that the member keeps beside its key.

use anyhow::{Context, ensure};
use covey_types::Timestamp;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate(CertificateDer<'static>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// In PEM: the member's own certificate, then those that earlier CAs issued for its issuer.
    pub certificate: String,
    /// In PEM: the CA to trust, and during a rotation the one before it.
    pub ca: String,
    /// See [`crate::Authority::generation`].
    #[serde(rename = "edition")]
    pub generation: u32,
    #[serde(rename = "renew_ms")]
    pub renew_at: Timestamp,
    #[serde(rename = "expires_ms")]
    pub expires_at: Timestamp,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Self {
        Self(der.to_vec().into())
    }

    pub fn fingerprint(&self) -> blake3::Hash {
        blake3::hash(&self.0)
    }
}

impl Credentials {
    /// The member's certificate and its chain, in PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// The credentials of another member, whose certificate the same CA has just issued.
    pub fn with_certificate(self, certificate: String) -> Self {
        Self { certificate, ..self }
    }

    /// Whether these credentials still trust a CA that is to be retired.
    pub fn are_provisional(&self) -> bool {
        crate::authority::is_rotating(self.generation)
    }
}

/// Reads one or more certificates.
pub(crate) fn from_pem(text: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    const NOT_PEM: &str = "the certificate is not in PEM form";
    let all = pem::parse_many(text).context(NOT_PEM)?;
    ensure!(!all.is_empty(), NOT_PEM);
    Ok(all.into_iter().map(|pem| pem.into_contents().into()).collect())
}

pub(crate) fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a [u8]>) -> String {
    certificates.into_iter().map(|der| crate::key::encode_pem("CERTIFICATE", der)).collect()
}
