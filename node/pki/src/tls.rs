//! TLS 1.3 configurations. Each trusts the fleet's CAs and nothing else.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{
    ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier,
};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore,
    ServerConfig, SignatureScheme, WantsVerifier,
};

use crate::tls_clock::TlsClock;
use crate::{Peer, SecretKey};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds for every host"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    use ring::cipher_suite::*;
    // Fastest first, on processors with AES instructions.
    let cipher_suites =
        vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    // A rustls server picks P-384 whenever both ends offer it, and is slow at it. These two groups
    // are as strong as the fleet's keys.
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1];
    Arc::new(CryptoProvider { cipher_suites, kx_groups, ..ring::default_provider() })
});

/// The settings for TLS with something outside the fleet, which may need TLS 1.2.
#[expect(deprecated, reason = "ring has no post-quantum key exchange")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub(crate) fn client(
    roots: &Arc<RootCertStore>,
    chain: &[CertificateDer<'static>],
    key: &SecretKey,
) -> Result<ClientConfig, Error> {
    let builder = client_builder()?.with_root_certificates(roots.clone());
    let mut config = builder.with_client_auth_cert(chain.to_vec(), key.der())?;
    // Every link proves its certificate afresh.
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The settings for a dialler that learns from the certificate who has answered.
pub(crate) fn for_any_member(client: &ClientConfig, roots: &Arc<RootCertStore>) -> ClientConfig {
    let mut config = client.clone();
    config.dangerous().set_certificate_verifier(Arc::new(Trust::AnyMember(roots.clone())));
    config
}

/// The settings for a host that has no certificate yet, and knows the CA only by its fingerprint.
pub fn enrolling_client(fingerprint: [u8; 32]) -> Result<ClientConfig, Error> {
    let verifier = Arc::new(Trust::PinnedCa(fingerprint));
    Ok(client_builder()?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// The settings for a member whose certificate may be refused.
pub(crate) fn anonymous_client(roots: &Arc<RootCertStore>) -> Result<ClientConfig, Error> {
    Ok(client_builder()?.with_root_certificates(roots.clone()).with_no_client_auth())
}

/// `chain` starts with the server's own certificate.
pub(crate) fn server(
    verifier: Arc<dyn ClientCertVerifier>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<ServerConfig, Error> {
    let mut config = ServerConfig::builder_with_details(PROVIDER.clone(), Arc::new(TlsClock))
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// A certificate for the API that an operator has supplied.
#[derive(Clone, Debug)]
pub struct OwnCertificate(Arc<CertifiedKey>);

impl OwnCertificate {
    /// The chain starts with the server's certificate.
    pub fn from_pem(chain: &str, key: &str) -> anyhow::Result<Self> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect();
        let chain = chain.map_err(|error| anyhow::anyhow!("the chain is damaged: {error}"))?;
        anyhow::ensure!(!chain.is_empty(), "there is no certificate in PEM form");
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
        let key = key.map_err(|_| anyhow::anyhow!("there is no unencrypted key in PEM form"))?;
        match CertifiedKey::from_der(chain, key, &PROVIDER) {
            Err(Error::InconsistentKeys(_)) => {
                anyhow::bail!("the key is not that of the first certificate")
            }
            certified => Ok(Self(certified?.into())),
        }
    }

    pub fn der(&self) -> &[u8] {
        &self.0.cert[0]
    }

    /// Has the server show this certificate to all but Covey's own clients, which ask for a master
    /// by the fleet's name.
    pub fn add_to(self, config: &mut ServerConfig) {
        config.cert_resolver = Arc::new(ByName { own: self, fleets: config.cert_resolver.clone() });
    }
}

#[derive(Debug)]
struct ByName {
    own: OwnCertificate,
    fleets: Arc<dyn ResolvesServerCert>,
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        match hello.server_name() {
            Some(crate::ANY_MASTER) => self.fleets.resolve(hello),
            _ => Some(self.own.0.clone()),
        }
    }
}

/// Which clients a server lets through the handshake.
#[derive(Clone, Copy)]
pub enum Clients {
    /// Only clients with a certificate of this fleet.
    MembersOnly,
    /// Also clients that show no certificate.
    Anyone,
}

pub(crate) fn client_verifier(
    roots: &Arc<RootCertStore>,
    clients: Clients,
) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), PROVIDER.clone());
    let builder = match clients {
        Clients::MembersOnly => builder,
        Clients::Anyone => builder.allow_unauthenticated(),
    };
    Ok(builder.build()?)
}

fn client_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_details(PROVIDER.clone(), Arc::new(TlsClock))
        .with_protocol_versions(&[&TLS13])
}

pub(crate) fn roots<'a>(
    all: impl IntoIterator<Item = CertificateDer<'a>>,
) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    all.into_iter().try_for_each(|root| roots.add(root))?;
    Ok(Arc::new(roots))
}

pub fn is_other_fleet(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)
    )
}

/// Whether the error says that either end refused the other's certificate.
pub(crate) fn is_distrust(error: &std::io::Error) -> bool {
    use rustls::AlertDescription::{CertificateExpired, UnknownCA};
    let cause = error.get_ref().and_then(|inner| inner.downcast_ref());
    matches!(cause, Some(Error::AlertReceived(CertificateExpired | UnknownCA)))
        || cause.is_some_and(is_other_fleet)
}

/// A verifier that first finds the root or the name to expect, and then verifies as usual.
#[derive(Debug)]
enum Trust {
    /// The only root is the one in the server's chain with this fingerprint.
    PinnedCa([u8; 32]),
    /// The name is the principal's that the certificate itself gives.
    AnyMember(Arc<RootCertStore>),
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (roots, name) = match self {
            Self::PinnedCa(pin) => {
                let ca = intermediates.iter().find(|der| blake3::hash(der) == *pin);
                (roots([ca.ok_or(CertificateError::UnknownIssuer)?.clone()])?, name.to_owned())
            }
            Self::AnyMember(roots) => {
                let own =
                    Peer::of(end_entity).and_then(|it| it.principal.dns_name().try_into().ok());
                (roots.clone(), own.unwrap_or_else(|| name.to_owned()))
            }
        };
        let verifier = WebPkiServerVerifier::builder_with_provider(roots, PROVIDER.clone());
        let verifier = verifier.build().map_err(|error| Error::General(error.to_string()))?;
        verifier.verify_server_cert(end_entity, intermediates, &name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rustls::{HandshakeKind, NamedGroup};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;
    use crate::{Principal, testing};

    #[tokio::test]
    async fn a_handshake_takes_one_round_trip_and_the_cheapest_curve() {
        let host = testing::identity(&testing::authority(), Principal::Host(1));
        let (near, far) = tokio::io::duplex(1 << 16);
        let config = host.server_config(Clients::MembersOnly).unwrap();
        let name = Principal::Host(1).dns_name().try_into().unwrap();
        let dial = TlsConnector::from(host.client_config()).connect(name, near);
        let (dialled, _) =
            tokio::try_join!(dial, TlsAcceptor::from(Arc::new(config)).accept(far)).unwrap();
        let session = dialled.get_ref().1;
        assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
        assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519);
    }
}
