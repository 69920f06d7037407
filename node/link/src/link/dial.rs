//! How each kind of link is dialled, and what is said when that fails.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use covey_pki::{ANY_MASTER, Identity, JoinToken, MASTER, Node, Principal, tls};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig};
use tokio_rustls::TlsConnector;

use super::{Link, Protocol, unbuffered};
use crate::preamble::{Preamble, WRONG_PORT};
use crate::socket::{Socket, with_dial_timeout};

const OTHER_MEMBER: &str = "another member of the fleet answers there";

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0} has a certificate from another fleet")]
    OtherFleet(String),
    #[error("cannot connect to {0}: {1}")]
    Failed(String, io::Error),
}

impl Link {
    /// Opens a link to the API, at a master's own address or else `through_agent`.
    pub async fn dial_api(
        identity: &Identity,
        address: &str,
        through_agent: bool,
    ) -> Result<Self, DialError> {
        let socket = reach(address, through_agent.then_some(Preamble::Api { via: None }));
        Self::dial(identity.client_config(), address, socket, ANY_MASTER.into(), Protocol::Http2)
            .await
    }

    /// Opens a link from one master to another.
    pub async fn dial_master(
        identity: &Identity,
        address: &str,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        Self::dial(
            identity.client_config(),
            address,
            reach(address, None),
            ANY_MASTER.into(),
            protocol,
        )
        .await
    }

    /// Opens a payload link. It fails unless the other end is the daemon with this number. With a
    /// signed [`crate::RouteTicket`], `address` is that of its first hop.
    pub async fn dial_host(
        identity: &Identity,
        address: &str,
        ticket: Option<&[u8]>,
        node: Node,
    ) -> Result<Self, DialError> {
        let tunnel = ticket.map(|ticket| Preamble::tunnel(ticket, false));
        Self::dial_payload(identity, address, tunnel, node).await
    }

    /// Like [`Self::dial_host`], for a further link of a fast transfer. It gets a connection of its own across each border.
    pub async fn dial_parallel(
        identity: &Identity,
        address: &str,
        ticket: Option<&[u8]>,
        node: Node,
    ) -> Result<Self, DialError> {
        let tunnel = ticket.map(|ticket| Preamble::tunnel(ticket, true));
        Self::dial_payload(identity, address, tunnel, node).await
    }

    async fn dial_payload(
        identity: &Identity,
        address: &str,
        tunnel: Option<Preamble>,
        node: Node,
    ) -> Result<Self, DialError> {
        let label = if tunnel.is_some() { "a host in another zone" } else { address };
        let name =
            if node == MASTER { ANY_MASTER.into() } else { Principal::Host(node).dns_name() };
        let config = identity.client_config();
        let socket = reach(address, tunnel);
        Self::dial(config, label, socket, name, Protocol::Payload).await
    }

    /// Opens a control link to whichever master or host answers.
    pub async fn dial_upstream(
        identity: &Identity,
        address: &str,
        proxy: Option<&str>,
    ) -> Result<Self, DialError> {
        Self::with_member(identity, address, Socket::connect(address, proxy), Protocol::Control)
            .await
    }

    /// Dials the master that a token pins, or a relay that leads to it.
    pub async fn dial_to_enrol(
        token: &JoinToken,
        address: &str,
        proxy: Option<&str>,
    ) -> Result<Self, DialError> {
        Self::to_enrol(token, address, Socket::open(address, proxy, &Preamble::Enrol)).await
    }

    pub(crate) async fn to_enrol(
        token: &JoinToken,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
    ) -> Result<Self, DialError> {
        Self::anonymously(tls::enrolling_client(token.ca_fingerprint), label, socket).await
    }

    /// Dials a master or a relay, for a host that renews its certificate.
    pub async fn dial_to_renew(
        identity: &Identity,
        address: &str,
        proxy: Option<&str>,
    ) -> Result<Self, DialError> {
        Self::to_renew(identity, address, Socket::open(address, proxy, &Preamble::Enrol)).await
    }

    /// Dials as [`Self::dial_api`] does, for a user who renews a certificate.
    pub async fn dial_api_to_renew(
        identity: &Identity,
        address: &str,
        through_agent: bool,
    ) -> Result<Self, DialError> {
        Self::to_renew(
            identity,
            address,
            reach(address, through_agent.then_some(Preamble::Api { via: None })),
        )
        .await
    }

    pub(crate) async fn to_renew(
        identity: &Identity,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
    ) -> Result<Self, DialError> {
        Self::anonymously(identity.anonymous_config(), label, socket).await
    }

    async fn anonymously(
        config: Result<ClientConfig, rustls::Error>,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
    ) -> Result<Self, DialError> {
        let config =
            config.map_err(|error| DialError::Failed(label.into(), io::Error::other(error)))?;
        Self::dial(Arc::new(config), label, socket, ANY_MASTER.into(), Protocol::Enrol).await
    }

    pub(crate) async fn with_member(
        identity: &Identity,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        let config = identity.any_member_config();
        let dialled = Self::dial(config, label, socket, ANY_MASTER.into(), protocol).await;
        let may_be_stale = match &dialled {
            Ok(link) => link.is_ahead_of(identity),
            Err(error) => matches!(error, DialError::OtherFleet(_)),
        };
        if may_be_stale {
            identity.suspect_stale();
        }
        dialled
    }

    /// Fails if `node` is given, and is not the one that has answered.
    pub fn expect(&self, address: &str, node: Option<Node>) -> Result<(), DialError> {
        if node.is_some() && node != self.node() {
            return Err(DialError::Failed(address.into(), io::Error::other(OTHER_MEMBER)));
        }
        Ok(())
    }

    async fn dial(
        config: Arc<ClientConfig>,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
        name: String,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        let connect = async {
            let name = ServerName::try_from(name).map_err(io::Error::other)?;
            let socket = unbuffered(socket.await?);
            let connector = TlsConnector::from(config);
            let began = Instant::now();
            let connector = connector.with_alpn(protocol.alpns());
            let stream = with_dial_timeout(connector.connect(name, socket)).await?.into();
            Ok(Self { stream, handshake: began.elapsed() })
        };
        connect.await.map_err(|error| explain(label, error))
    }
}

async fn reach(address: &str, preamble: Option<Preamble>) -> io::Result<Socket> {
    match preamble {
        Some(preamble) => Socket::open(address, None, &preamble).await,
        None => Socket::connect(address, None).await,
    }
}

fn explain(address: &str, error: io::Error) -> DialError {
    use CertificateError as Certificate;
    use rustls::Error as Tls;
    let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(error) if tls::is_other_fleet(error) => return DialError::OtherFleet(address.into()),
        Some(Tls::InvalidCertificate(Certificate::NotValidForNameContext { .. })) => OTHER_MEMBER,
        Some(Tls::InvalidCertificate(
            Certificate::NotValidYetContext { .. } | Certificate::ExpiredContext { .. },
        )) => "its certificate is not valid now; check this machine's clock",
        Some(Tls::AlertReceived(AlertDescription::NoApplicationProtocol)) => WRONG_PORT,
        _ => return DialError::Failed(address.into(), error),
    };
    DialError::Failed(address.into(), io::Error::other(cause))
}
