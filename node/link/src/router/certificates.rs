//! The certificates that a router shows, and the ways by which a host's is renewed.

use std::sync::Arc;
use std::time::Duration;

use covey_pki::tls::OwnCertificate;
use covey_pki::{Authority, MASTER, tls};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

use super::{Router, UpstreamRoute};
use crate::preamble::Preamble;
use crate::{DialError, Link, Protocol};

impl Router {
    /// Gives the API a new certificate, for these host names and IPs. A client's is optional.
    pub fn certify_api(
        &self,
        authority: &Authority,
        names: &[String],
        lifetime: Duration,
        own: Option<OwnCertificate>,
    ) -> anyhow::Result<()> {
        let (chain, key) = authority.issue_api(names, lifetime)?;
        let verifier = tls::client_verifier(&self.identity.certified().roots, true)?;
        let protocols = [Protocol::Http2, Protocol::Http1, Protocol::Enrol];
        let mut config = tls::server(verifier, chain, key)?;
        own.into_iter().for_each(|it| it.add_to(&mut config));
        self.state().api = Some(acceptor(config, &protocols));
        Ok(())
    }

    /// A link for [`Link::renew`], by a way that is in use.
    pub async fn dial_to_renew(&self, way: &UpstreamRoute) -> Result<Link, DialError> {
        Link::to_renew(&self.identity, "the master", way.open(&Preamble::Enrol)).await
    }

    /// The same, over the next call from a parent that dials down.
    pub async fn be_called_to_renew(&self) -> Result<Link, DialError> {
        let (renewer, call) = oneshot::channel();
        self.state().renewer = Some(renewer);
        Link::to_renew(&self.identity, "the master", async {
            call.await.map_err(std::io::Error::other)
        })
        .await
    }

    /// Only a master lets a peer in without a certificate, to get one.
    pub(super) fn members(&self) -> Option<TlsAcceptor> {
        let (own, is_master) = (self.identity.certified(), self.node == MASTER);
        if own.acceptor.get().is_none() {
            let mut protocols = vec![Protocol::Payload, Protocol::Control, Protocol::Border];
            protocols.extend(
                [Protocol::Enrol, Protocol::Peer, Protocol::Handover]
                    .into_iter()
                    .filter(|_| is_master),
            );
            let verifier = tls::client_verifier(&own.roots, is_master).ok()?;
            let config = tls::server(verifier, own.chain.clone(), self.identity.key.der()).ok()?;
            _ = own.acceptor.set(acceptor(config, &protocols));
        }
        own.acceptor.get().cloned()
    }
}

fn acceptor(mut config: rustls::ServerConfig, protocols: &[Protocol]) -> TlsAcceptor {
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.alpn()).collect();
    Arc::new(config).into()
}
