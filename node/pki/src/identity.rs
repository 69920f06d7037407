//! A principal's key and present credentials, and the statements that masters sign with theirs.

use std::sync::{Arc, Mutex, OnceLock, RwLock};

use anyhow::{Context, anyhow, ensure};
use covey_base::frame;
use libp2p_core::SignedEnvelope;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use crate::{Credentials, Peer, Principal, SecretKey, TlsClock, from_pem, tls};

pub struct Identity {
    pub key: SecretKey,
    principal: Principal,
    current: RwLock<Arc<Certified>>,
    pub doubts: Notify,
}

/// One set of credentials, ready for use.
pub struct Certified {
    credentials: Credentials,
    pub chain: Vec<CertificateDer<'static>>,
    pub roots: Arc<RootCertStore>,
    pub client: Arc<ClientConfig>,
    pub any_member: Arc<ClientConfig>,
    pub verifier: Arc<dyn ClientCertVerifier>,
    /// A daemon's, from its first use.
    pub acceptor: OnceLock<TlsAcceptor>,
    /// The signer's certificate that was last verified, and in which minute. A push brings the same
    /// one with its grant and with every ticket, and its check is the dearest part of each.
    last_signer: Mutex<(Vec<u8>, u64)>,
}

/// An envelope verifies against the key inside it, so it travels with that key's certificate.
#[derive(Serialize, Deserialize)]
struct Statement {
    envelope: ByteBuf,
    signer: ByteBuf,
    /// During a rotation: the old CA's certificate for the new.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    handover: Option<ByteBuf>,
}

impl Identity {
    /// The credentials may have expired.
    pub fn new(key: SecretKey, credentials: Credentials) -> anyhow::Result<Self> {
        let (principal, certified) = Certified::new(&key, credentials)?;
        Ok(Self { key, principal, current: Arc::new(certified).into(), doubts: Notify::new() })
    }

    /// New links use these. Open ones go on.
    pub fn renew(&self, credentials: Credentials) -> anyhow::Result<()> {
        let (principal, certified) = Certified::new(&self.key, credentials)?;
        ensure!(principal == self.principal, "the certificate is for {principal}");
        *self.current.write().expect("no holder panics") = certified.into();
        Ok(())
    }

    /// Completes when a handshake has suggested that the credentials are out of date.
    pub async fn doubted(&self) {
        self.doubts.notified().await;
    }

    /// A link has failed so. In TLS 1.3 a dialler hears that its certificate is refused only when it reads.
    pub fn note_failure(&self, error: &std::io::Error) {
        tls::is_distrust(error).then(|| self.doubts.notify_one());
    }

    pub fn credentials(&self) -> Credentials {
        self.certified().credentials.clone()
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
        let Certified { chain, credentials, .. } = &*self.certified();
        let handover = chain.get(1).filter(|_| credentials.are_provisional());
        let (signer, handover) = (chain[0].to_vec().into(), handover.map(|it| it.to_vec().into()));
        frame::encode(&Statement { envelope, signer, handover })
    }

    /// Opens what a master of this fleet has signed for `purpose`.
    pub fn open<T: DeserializeOwned>(&self, purpose: &str, signed: &[u8]) -> anyhow::Result<T> {
        let statement: Statement = frame::decode(signed)?;
        let certificate = CertificateDer::from(statement.signer.as_slice());
        let handover = statement.handover.as_ref().map(|it| CertificateDer::from(it.as_slice()));
        self.certified().verify_signer(&certificate, handover.as_slice())?;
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

    pub fn certified(&self) -> Arc<Certified> {
        self.current.read().expect("no holder panics").clone()
    }
}

impl Certified {
    fn new(key: &SecretKey, credentials: Credentials) -> anyhow::Result<(Principal, Self)> {
        let chain = from_pem(&credentials.certificate)?;
        let holder = Peer::of(&chain[0]).context("the certificate is not one of Covey's")?;
        ensure!(holder.key == key.public(), "the certificate is for another key");
        let roots = tls::roots(from_pem(&credentials.ca)?)?;
        let client = Arc::new(tls::client(&roots, &chain, key)?);
        let any_member = Arc::new(tls::for_any_member(&client, &roots));
        let verifier = tls::client_verifier(&roots, false)?;
        let issued = verifier.verify_client_cert(&chain[0], &chain[1..], TlsClock::now());
        ensure!(
            !issued.is_err_and(|error| tls::is_other_fleet(&error)),
            "the certificate is from another fleet than the CA beside it"
        );
        let (acceptor, last_signer) = Default::default();
        let certified =
            Self { credentials, chain, roots, client, any_member, verifier, acceptor, last_signer };
        Ok((holder.principal, certified))
    }

    /// A certificate that has been verified, and is not directly from one of the roots, is from a newer CA.
    pub fn knows_issuer_of(&self, certificate: &CertificateDer) -> bool {
        let certificate = webpki::EndEntityCert::try_from(certificate);
        certificate
            .is_ok_and(|it| self.roots.roots.iter().any(|root| *root.subject == *it.issuer()))
    }

    fn verify_signer(&self, own: &CertificateDer, rest: &[CertificateDer]) -> anyhow::Result<()> {
        let (now, mut last) = (TlsClock::now(), self.last_signer.lock().expect("no holder panics"));
        let this = (own.to_vec(), now.as_secs() / 60);
        if *last != this {
            self.verifier.verify_client_cert(own, rest, now).map_err(|error| match error {
                rustls::Error::InvalidCertificate(
                    CertificateError::ExpiredContext { .. }
                    | CertificateError::NotValidYetContext { .. },
                ) => anyhow!("its signer's certificate is not valid now; check this host's clock"),
                error => anyhow!("its signer's certificate is not this fleet's: {error}"),
            })?;
            *last = this;
        }
        Ok(())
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
        host.current = master.certified().into();
        assert_eq!(
            open(host.sign("grant", &7)),
            Err("its signer's certificate is another's".into())
        );
    }

    #[test]
    fn neighbouring_generations_trust_each_other_and_a_retired_ca_is_trusted_no_more() {
        let mut fleet = Authority::generate().unwrap();
        let steps = [
            |_: &mut Authority| {},
            |it: &mut _| Authority::rotate(it).unwrap(),
            Authority::retire,
        ];
        let masters = steps.map(|step| {
            step(&mut fleet);
            fleet.new_identity(Principal::Master(1), "m").unwrap()
        });
        let opened = masters.each_ref().map(|reader| {
            masters.each_ref().map(|signer| reader.open::<u8>("a", &signer.sign("a", &7)).is_ok())
        });
        assert_eq!(opened, [[true, true, false], [true; 3], [false, true, true]]);
        assert!(fleet.has_issued(&masters[0].credentials()));
        assert_eq!(
            [0, 1, 2, 3].map(|generation| fleet.age_of(generation)),
            [Some(1), Some(0), Some(0), None]
        );
    }
}
