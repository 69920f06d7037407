//! The certificates that a router shows, and the ways by which a host's is renewed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_pki::tls::{Clients, OwnCertificate};
use covey_pki::{Authority, Identity, MASTER};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

use super::UpstreamRoute;
use crate::preamble::Preamble;
use crate::socket::Socket;
use crate::{DialError, Link, Protocol};

pub struct Certificates {
    identity: Arc<Identity>,
    api: Mutex<Option<TlsAcceptor>>,
    /// Who waits for the parent's next call, to renew over it.
    renewer: Mutex<Option<oneshot::Sender<Socket>>>,
}

impl Certificates {
    pub(super) fn new(identity: Arc<Identity>) -> Self {
        Self { identity, api: Mutex::default(), renewer: Mutex::default() }
    }

    /// Gives the API a new certificate, for these host names and IPs. A client's certificate is
    /// optional.
    pub fn certify_api(
        &self,
        authority: &Authority,
        names: &[String],
        lifetime: Duration,
        own: Option<OwnCertificate>,
    ) -> anyhow::Result<()> {
        let (chain, key) = authority.issue_api(names, lifetime, covey_base::wall_time())?;
        let protocols = [Protocol::Http2, Protocol::Http1, Protocol::Enrol];
        let mut config = self.identity.api_server_config(chain, key)?;
        if let Some(own) = own {
            own.add_to(&mut config);
        }
        config.alpn_protocols = protocols.map(Protocol::alpns).concat();
        *self.api.lock().expect("no holder panics") = Some(Arc::new(config).into());
        Ok(())
    }

    /// Opens a link for [`Link::renew`], along an upstream route that is in use.
    pub async fn dial_to_renew(&self, route: &UpstreamRoute) -> Result<Link, DialError> {
        Link::to_renew(&self.identity, "the master", route.open(&Preamble::Enrol)).await
    }

    /// Opens a link for [`Link::renew`] over the next connection from a parent that dials down.
    pub async fn renew_when_dialled(&self) -> Result<Link, DialError> {
        let (renewer, call) = oneshot::channel();
        *self.renewer.lock().expect("no holder panics") = Some(renewer);
        Link::to_renew(&self.identity, "the master", async {
            call.await.map_err(std::io::Error::other)
        })
        .await
    }

    /// Where to send a parent's call, if a renewal is waiting for one.
    pub(super) fn take_renewer(&self) -> Option<oneshot::Sender<Socket>> {
        self.renewer.lock().expect("no holder panics").take().filter(|it| !it.is_closed())
    }

    pub(super) fn api_acceptor(&self) -> Option<TlsAcceptor> {
        self.api.lock().expect("no holder panics").clone()
    }

    /// The TLS acceptor for members. Only a master lets a peer in without a certificate, so that it
    /// can get one.
    pub(super) fn member_acceptor(&self) -> Option<TlsAcceptor> {
        let is_master = self.identity.principal().node() == Some(MASTER);
        let clients = if is_master { Clients::Anyone } else { Clients::MembersOnly };
        let alpn_protocols = || {
            let mut protocols = vec![Protocol::Payload, Protocol::Control, Protocol::Border];
            if is_master {
                protocols.extend([Protocol::Enrol, Protocol::Peer, Protocol::Handover]);
            }
            protocols.into_iter().flat_map(Protocol::alpns).collect()
        };
        self.identity.shared_server_config(clients, alpn_protocols).ok().map(TlsAcceptor::from)
    }
}
