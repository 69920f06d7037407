//! Ed25519 keys. One key serves a principal's TLS links and its signatures.

use anyhow::Context;
use covey_base::random;
use libp2p_identity::{Keypair, ed25519};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

/// The fixed DER that precedes an Ed25519 key's 32 bytes (RFC 8410, sections 7 and 4).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const SPKI_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// An Ed25519 public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub [u8; 32]);

impl PublicKey {
    /// `None` if the bytes are not a point on the curve.
    pub fn verifier(&self) -> Option<libp2p_identity::PublicKey> {
        ed25519::PublicKey::try_from_bytes(&self.0).ok().map(Into::into)
    }

    pub fn has_signed(&self, purpose: &str, bytes: &[u8], signature: &[u8]) -> bool {
        self.verifier().is_some_and(|key| key.verify(&for_purpose(purpose, bytes), signature))
    }

    pub(crate) fn from_spki(der: &[u8]) -> Option<Self> {
        der.strip_prefix(SPKI_PREFIX)?.try_into().ok().map(Self)
    }
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

#[derive(Clone)]
pub struct SecretKey(ed25519::Keypair);

impl SecretKey {
    pub fn generate() -> Self {
        Self::from_seed(random())
    }

    pub fn from_pem(text: &str) -> anyhow::Result<Self> {
        let der = pem::parse(text).context("the key is not in PEM form")?.into_contents();
        let seed = der.strip_prefix(PKCS8_PREFIX).and_then(|seed| seed.try_into().ok());
        Ok(Self::from_seed(seed.context("the key is not an Ed25519 key in PKCS #8")?))
    }

    pub fn to_pem(&self) -> String {
        encode_pem("PRIVATE KEY", self.der().secret_der())
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public().to_bytes())
    }

    pub fn signer(&self) -> Keypair {
        self.0.clone().into()
    }

    pub fn sign(&self, purpose: &str, bytes: &[u8]) -> Vec<u8> {
        self.0.sign(&for_purpose(purpose, bytes))
    }

    /// Derives a secret that reveals nothing of this key, or of the secrets for other purposes.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, self.0.secret().as_ref())
    }

    pub(crate) fn der(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from([PKCS8_PREFIX, self.0.secret().as_ref()].concat()).into()
    }

    fn from_seed(seed: [u8; 32]) -> Self {
        Self(ed25519::SecretKey::try_from_bytes(seed).expect("any 32 bytes are a key").into())
    }
}

fn for_purpose(purpose: &str, bytes: &[u8]) -> Vec<u8> {
    [purpose.as_bytes(), b"\0", bytes].concat()
}

pub(crate) fn encode_pem(tag: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(tag, der), config)
}
