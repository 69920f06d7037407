//! A principal's key and present credentials, and the statements that masters sign with theirs.

use std::sync::{Arc, Mutex, OnceLock, RwLock};

use anyhow::{Context, anyhow, ensure};
use covey_base::frame;
use libp2p_core::SignedEnvelope;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::Notify;

use crate::credentials::from_pem;
use crate::tls_clock::TlsClock;
use crate::{Credentials, Peer, Principal, SecretKey, tls};

/// A member of the fleet: its key, and credentials that are replaced as they are renewed.
pub struct Identity {
    key: SecretKey,
    principal: Principal,
    current: RwLock<Arc<Certified>>,
    stale: Notify,
}

/// One set of credentials, parsed and ready for use.
struct Certified {
    credentials: Credentials,
    chain: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    client: Arc<ClientConfig>,
    any_member: Arc<ClientConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    /// Made when a daemon first accepts a connection with these credentials.
    server: OnceLock<Arc<ServerConfig>>,
    /// A push brings the same signer's certificate with its grant and with every ticket. Checking
    /// that certificate costs more than the rest of each, so the last success is remembered.
    last_signer: Mutex<VerifiedSigner>,
}

#[derive(Default, PartialEq)]
struct VerifiedSigner {
    certificate: Vec<u8>,
    /// The minute since 1970 in which it was verified.
    minute: u64,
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
        Ok(Self { key, principal, current: Arc::new(certified).into(), stale: Notify::new() })
    }

    /// Replaces the credentials for new links. Open links are not affected.
    pub fn renew(&self, credentials: Credentials) -> anyhow::Result<()> {
        let (principal, certified) = Certified::new(&self.key, credentials)?;
        ensure!(principal == self.principal, "the certificate is for {principal}");
        *self.current.write().expect("no holder panics") = certified.into();
        Ok(())
    }

    /// Completes when a handshake has suggested that the credentials are out of date.
    pub async fn suspected_stale(&self) {
        self.stale.notified().await;
    }

    /// Records a sign that the credentials are out of date, and so completes [`Self::suspected_stale`].
    pub fn suspect_stale(&self) {
        self.stale.notify_one();
    }

    /// Looks at the error that ended a link for signs of stale credentials. In TLS 1.3, a client
    /// learns that its certificate was refused only when it first reads.
    pub fn note_failure(&self, error: &std::io::Error) {
        if tls::is_distrust(error) {
            self.suspect_stale();
        }
    }

    /// Whether a certificate comes directly from a trusted CA. One that has been verified and does
    /// not is from a newer CA.
    pub fn knows_issuer_of(&self, certificate: &CertificateDer) -> bool {
        let Ok(certificate) = webpki::EndEntityCert::try_from(certificate) else { return false };
        self.certified().roots.roots.iter().any(|root| *root.subject == *certificate.issuer())
    }

    /// The TLS settings for dialling a member whose name is known.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        self.certified().client.clone()
    }

    /// The TLS settings for dialling any member, and learning from its certificate which one answered.
    pub fn any_member_config(&self) -> Arc<ClientConfig> {
        self.certified().any_member.clone()
    }

    /// The TLS settings for dialling a master without showing a certificate, which might be refused.
    pub fn anonymous_config(&self) -> Result<ClientConfig, rustls::Error> {
        tls::anonymous_client(&self.certified().roots)
    }

    /// The TLS settings for accepting connections under this member's own certificate.
    pub fn server_config(&self, clients: tls::Clients) -> anyhow::Result<ServerConfig> {
        self.certified().server_config(&self.key, clients)
    }

    /// [`Self::server_config`], made once for each set of credentials. Every call must pass the
    /// same arguments.
    pub fn shared_server_config(
        &self,
        clients: tls::Clients,
        alpn_protocols: impl FnOnce() -> Vec<Vec<u8>>,
    ) -> anyhow::Result<Arc<ServerConfig>> {
        let certified = self.certified();
        if let Some(config) = certified.server.get() {
            return Ok(config.clone());
        }
        let mut config = certified.server_config(&self.key, clients)?;
        config.alpn_protocols = alpn_protocols();
        Ok(certified.server.get_or_init(|| config.into()).clone())
    }

    /// The TLS settings for the API, which has a certificate of its own. A client's certificate is optional.
    pub fn api_server_config(
        &self,
        chain: Vec<CertificateDer<'static>>,
        key: rustls::pki_types::PrivateKeyDer<'static>,
    ) -> anyhow::Result<ServerConfig> {
        let verifier = tls::client_verifier(&self.certified().roots, tls::Clients::Anyone)?;
        Ok(tls::server(verifier, chain, key)?)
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

    /// Signs `value`. The result opens only for the same `purpose`.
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
        let handover = handover.map(|der| der.to_vec().into());
        frame::encode(&Statement { envelope, signer: chain[0].to_vec().into(), handover })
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

    fn certified(&self) -> Arc<Certified> {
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
        let verifier = tls::client_verifier(&roots, tls::Clients::MembersOnly)?;
        let issued = verifier.verify_client_cert(&chain[0], &chain[1..], TlsClock::now());
        ensure!(
            !issued.is_err_and(|error| tls::is_other_fleet(&error)),
            "the certificate is from another fleet than the CA beside it"
        );
        let certified = Self {
            credentials,
            chain,
            roots,
            client,
            any_member,
            verifier,
            server: OnceLock::new(),
            last_signer: Mutex::default(),
        };
        Ok((holder.principal, certified))
    }

    fn server_config(
        &self,
        key: &SecretKey,
        clients: tls::Clients,
    ) -> anyhow::Result<ServerConfig> {
        let verifier = tls::client_verifier(&self.roots, clients)?;
        Ok(tls::server(verifier, self.chain.clone(), key.der())?)
    }

    fn verify_signer(&self, own: &CertificateDer, rest: &[CertificateDer]) -> anyhow::Result<()> {
        let now = TlsClock::now();
        let this = VerifiedSigner { certificate: own.to_vec(), minute: now.as_secs() / 60 };
        let mut last = self.last_signer.lock().expect("no holder panics");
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
    use crate::{Authority, testing};

    #[test]
    fn only_what_this_fleets_master_signed_for_the_purpose_opens() {
        let fleet = testing::authority();
        let other = testing::authority();
        let master = testing::identity(&fleet, Principal::Master(1));
        let mut host = testing::identity(&fleet, Principal::Host(1));
        let stranger = testing::identity(&other, Principal::Master(1));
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
        let mut fleet = testing::authority();
        let steps = [
            |_: &mut Authority| {},
            |it: &mut _| Authority::rotate(it, covey_base::wall_time()).unwrap(),
            Authority::retire,
        ];
        let masters = steps.map(|step| {
            step(&mut fleet);
            testing::identity(&fleet, Principal::Master(1))
        });
        let opened = masters.each_ref().map(|reader| {
            masters.each_ref().map(|signer| reader.open::<u8>("a", &signer.sign("a", &7)).is_ok())
        });
        assert_eq!(opened, [[true, true, false], [true; 3], [false, true, true]]);
        assert!(fleet.has_issued(&masters[0].credentials()));
    }
}
