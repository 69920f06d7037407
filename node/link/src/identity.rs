//! A principal's key and certificate, and the statements that masters sign with theirs.

use std::sync::{Arc, Mutex};

use anyhow::{Context, anyhow, ensure};
use libp2p_core::SignedEnvelope;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Peer, Principal, SecretKey, frame, tls};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate(pub(crate) CertificateDer<'static>);

impl Certificate {
    pub fn from_der(der: Vec<u8>) -> Self {
        Self(der.into())
    }

    pub fn from_pem(text: &str) -> anyhow::Result<Self> {
        let pem = pem::parse(text).context("the certificate is not in PEM form")?;
        Ok(Self::from_der(pem.into_contents()))
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn to_pem(&self) -> String {
        crate::key::to_pem("CERTIFICATE", self.der())
    }

    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        blake3::hash(self.der()).into()
    }
}

pub struct Identity {
    pub(crate) key: SecretKey,
    pub(crate) certificate: Certificate,
    pub(crate) ca: Certificate,
    pub(crate) client: Arc<rustls::ClientConfig>,
    pub(crate) any_member: Arc<rustls::ClientConfig>,
    principal: Principal,
    verifier: Arc<dyn ClientCertVerifier>,
    /// The signer's certificate that was last verified, and in which minute. A push brings the same
    /// one with its grant and with every ticket, and its check is the dearest part of each.
    last_signer: Mutex<(Vec<u8>, u64)>,
}

/// An envelope verifies against the key inside it, so it travels with that key's certificate.
#[derive(Serialize, Deserialize)]
struct Statement {
    envelope: ByteBuf,
    signer: ByteBuf,
}

impl Identity {
    pub fn new(key: SecretKey, certificate: Certificate, ca: Certificate) -> anyhow::Result<Self> {
        let holder = Peer::of(&certificate.0).context("the certificate is not one of Covey's")?;
        ensure!(holder.key == key.public(), "the certificate is for another key");
        let client = Arc::new(tls::client(&ca, &certificate, &key)?);
        let any_member = Arc::new(tls::for_any_member(&client, &ca));
        let verifier = tls::client_verifier(&ca, false)?;
        let issued = verifier.verify_client_cert(&certificate.0, &[], UnixTime::now());
        ensure!(
            !issued.is_err_and(|error| tls::is_other_fleet(&error)),
            "the certificate is from another fleet than the CA beside it"
        );
        Ok(Self {
            key,
            certificate,
            ca,
            client,
            any_member,
            principal: holder.principal,
            verifier,
            last_signer: Mutex::default(),
        })
    }

    pub fn principal(&self) -> Principal {
        self.principal
    }

    pub fn key(&self) -> &SecretKey {
        &self.key
    }

    /// Signs `value`. It opens only for the same `purpose`.
    pub fn sign(&self, purpose: &str, value: &impl Serialize) -> Vec<u8> {
        let envelope = SignedEnvelope::new(
            &self.key.signer(),
            purpose.into(),
            Vec::new(),
            frame::encode(value),
        );
        let envelope =
            envelope.expect("Ed25519 signing cannot fail").into_protobuf_encoding().into();
        frame::encode(&Statement { envelope, signer: self.certificate.der().to_vec().into() })
    }

    /// Opens what a master of this fleet has signed for `purpose`.
    pub fn open<T: DeserializeOwned>(&self, purpose: &str, signed: &[u8]) -> anyhow::Result<T> {
        let statement: Statement = frame::decode(signed)?;
        let certificate = CertificateDer::from(statement.signer.as_slice());
        self.verify_signer(&certificate)?;
        let signer = Peer::of(&certificate).filter(|p| matches!(p.principal, Principal::Master(_)));
        let signer = signer.context("its signer is not a master")?;

        let envelope = SignedEnvelope::from_protobuf_encoding(&statement.envelope)?;
        let (payload, key) = envelope.payload_and_signing_key(purpose.into(), &[])?;
        ensure!(
            signer.key.verifier().as_ref() == Some(key),
            "its signer's certificate is another's"
        );
        Ok(frame::decode(payload)?)
    }

    fn verify_signer(&self, certificate: &CertificateDer) -> anyhow::Result<()> {
        let (now, mut last) = (UnixTime::now(), self.last_signer.lock().expect("no holder panics"));
        let this = (certificate.to_vec(), now.as_secs() / 60);
        if *last != this {
            let verified = self.verifier.verify_client_cert(certificate, &[], now);
            verified.map_err(|error| {
                anyhow!("its signer's certificate is not this fleet's: {error}")
            })?;
            *last = this;
        }
        Ok(())
    }
}

impl crate::Authority {
    /// Makes a key and certifies it, for a principal on the master's own machine.
    pub fn new_identity(&self, principal: Principal, name: &str) -> anyhow::Result<Identity> {
        let key = SecretKey::generate();
        let certificate = self.issue(principal, name, key.public())?;
        Identity::new(key, certificate, self.certificate())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn only_what_this_fleets_master_signed_for_the_purpose_opens() {
        let (fleet, other) = (Authority::generate().unwrap(), Authority::generate().unwrap());
        let master = fleet.new_identity(Principal::Master(1), "m").unwrap();
        let mut host = fleet.new_identity(Principal::Host(1), "h").unwrap();
        let stranger = other.new_identity(Principal::Master(1), "m").unwrap();
        let open = |signed: Vec<u8>| master.open::<u8>("grant", &signed).map_err(|e| e.to_string());

        assert_eq!(open(master.sign("grant", &7)), Ok(7));
        assert!(open(master.sign("ticket", &7)).is_err());
        assert!(open(stranger.sign("grant", &7)).unwrap_err().contains("not this fleet's"));
        assert_eq!(open(host.sign("grant", &7)), Err("its signer is not a master".into()));
        host.certificate = master.certificate.clone();
        assert_eq!(
            open(host.sign("grant", &7)),
            Err("its signer's certificate is another's".into())
        );
    }
}
