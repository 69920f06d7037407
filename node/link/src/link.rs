//! One TLS connection, and how to dial it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig, CommonState};
use tokio::io::BufReader;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::knock::{Knock, WRONG_PORT};
use crate::principal::ANY_MASTER;
use crate::socket::{Hints, Socket, promptly};
use crate::{Identity, JoinToken, MASTER, Node, Peer, Principal, os, tls};

const OTHER_MEMBER: &str = "another member of the fleet answers there";
/// Spreads one system call over many TLS records, while still fitting a core's cache.
const BULK_BUFFER_BYTES: usize = 128 << 10;

/// A round trip under this is taken to stay inside one site.
const NEARBY: Duration = Duration::from_millis(10);

pub type Stream = TlsStream<BufReader<Socket>>;

/// What a link is for. The name carries the version, and TLS negotiates it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Enrol,
    Control,
    Payload,
    Border,
    /// Between masters: for Raft, and for a client that one passes to the leader.
    Peer,
    Handover,
    Http2,
    Http1,
}

impl Protocol {
    const ALL: [Self; 8] = [
        Self::Enrol,
        Self::Control,
        Self::Payload,
        Self::Border,
        Self::Peer,
        Self::Handover,
        Self::Http2,
        Self::Http1,
    ];

    pub(crate) fn alpn(self) -> Vec<u8> {
        let name = match self {
            Self::Enrol => "covey-enrol/1",
            Self::Control => "covey-control/1",
            Self::Payload => "covey-payload/1",
            Self::Border => "covey-border/1",
            Self::Peer => "covey-peer/1",
            Self::Handover => "covey-handover/1",
            Self::Http2 => "h2",
            Self::Http1 => "http/1.1",
        };
        name.into()
    }
}

pub struct Link {
    pub stream: Stream,
    handshake: Duration,
}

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
        let socket = reach(address, through_agent.then_some(Knock::Api { via: None }));
        Self::dial(
            identity.certified().client.clone(),
            address,
            socket,
            ANY_MASTER.into(),
            Protocol::Http2,
        )
        .await
    }

    /// From one master to another.
    pub async fn dial_master(
        identity: &Identity,
        address: &str,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        Self::dial(
            identity.certified().client.clone(),
            address,
            reach(address, None),
            ANY_MASTER.into(),
            protocol,
        )
        .await
    }

    /// Opens a payload link. It fails unless the other end is the daemon with this number. With a
    /// signed [`crate::Permit`], `address` is that of its first hop.
    pub async fn dial_host(
        identity: &Identity,
        address: &str,
        permit: Option<&[u8]>,
        node: Node,
    ) -> Result<Self, DialError> {
        let knock =
            permit.map(|permit| Knock::Tunnel { permit: permit.to_vec().into(), passed: 0 });
        let label = if permit.is_some() { "a host in another zone" } else { address };
        let name =
            if node == MASTER { ANY_MASTER.into() } else { Principal::Host(node).dns_name() };
        let (config, socket) = (identity.certified().client.clone(), reach(address, knock));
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
        Self::to_enrol(token, address, Socket::open(address, proxy, &Knock::Enrol)).await
    }

    pub(crate) async fn to_enrol(
        token: &JoinToken,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
    ) -> Result<Self, DialError> {
        Self::anonymously(tls::enrolling_client(token.ca_fingerprint), label, socket).await
    }

    /// A host dials the master or a relay.
    pub async fn dial_to_renew(
        identity: &Identity,
        address: &str,
        proxy: Option<&str>,
    ) -> Result<Self, DialError> {
        Self::to_renew(identity, address, Socket::open(address, proxy, &Knock::Enrol)).await
    }

    /// A user dials as for [`Self::dial_api`].
    pub async fn dial_api_to_renew(
        identity: &Identity,
        address: &str,
        through_agent: bool,
    ) -> Result<Self, DialError> {
        Self::to_renew(
            identity,
            address,
            reach(address, through_agent.then_some(Knock::Api { via: None })),
        )
        .await
    }

    pub(crate) async fn to_renew(
        identity: &Identity,
        label: &str,
        socket: impl Future<Output = io::Result<Socket>>,
    ) -> Result<Self, DialError> {
        Self::anonymously(tls::renewing_client(&identity.certified().roots), label, socket).await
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
        let config = identity.certified().any_member.clone();
        let dialled = Self::dial(config, label, socket, ANY_MASTER.into(), protocol).await;
        let is_odd = |link: &Self| link.is_ahead_of(identity);
        if dialled.as_ref().map_or_else(|error| matches!(error, DialError::OtherFleet(_)), is_odd) {
            identity.doubts.notify_one();
        }
        dialled
    }

    pub(crate) async fn accept(acceptor: &TlsAcceptor, socket: Socket) -> io::Result<Self> {
        let began = Instant::now();
        let stream = acceptor.accept(unbuffered(socket)).await?.into();
        let mut link = Self { stream, handshake: began.elapsed() };
        link.stream.get_mut().0.get_mut().is_payload = link.protocol() == Some(Protocol::Payload);
        Ok(link)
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
            let (socket, connector) = (unbuffered(socket.await?), TlsConnector::from(config));
            let (began, connector) = (Instant::now(), connector.with_alpn(vec![protocol.alpn()]));
            let stream = promptly(connector.connect(name, socket)).await?.into();
            Ok(Self { stream, handshake: began.elapsed() })
        };
        connect.await.map_err(|error| explain(label, error))
    }

    /// Who the other end has proved to be. `None` if it showed no principal's certificate.
    pub fn peer(&self) -> Option<Peer> {
        Peer::of(self.session().peer_certificates()?.first()?)
    }

    /// The other end's certificate is from a newer CA than `identity` knows.
    pub fn is_ahead_of(&self, identity: &Identity) -> bool {
        let own = self.session().peer_certificates().and_then(<[_]>::first);
        own.is_some_and(|certificate| !identity.certified().knows_issuer_of(certificate))
    }

    pub fn protocol(&self) -> Option<Protocol> {
        let chosen = self.session().alpn_protocol()?;
        Protocol::ALL.into_iter().find(|protocol| protocol.alpn() == chosen)
    }

    /// The daemon at the other end.
    pub fn node(&self) -> Option<Node> {
        self.peer()?.principal.node()
    }

    /// Fails if `node` is given, and is not the one that has answered.
    pub fn expect(&self, address: &str, node: Option<Node>) -> Result<(), DialError> {
        let other = || DialError::Failed(address.into(), io::Error::other(OTHER_MEMBER));
        (node.is_none() || node == self.node()).then_some(()).ok_or_else(other)
    }

    pub fn local_address(&self) -> SocketAddr {
        self.socket().local
    }

    /// The shortest that the kernel has seen or, through a tunnel, the time of the TLS handshake.
    pub fn round_trip(&self) -> Duration {
        match self.socket().tcp().filter(|_| !self.socket().is_tunnel) {
            Some(tcp) => os::min_round_trip(tcp).unwrap_or(Duration::from_millis(1)),
            None => self.handshake,
        }
    }

    /// The share of its packets that this end has had to send again.
    pub fn loss(&self) -> f64 {
        self.socket().tcp().and_then(os::resent_share).unwrap_or(0.0)
    }

    /// Moves the link to the current runtime, and gives it buffers for payload. Call it once.
    pub fn into_bulk(mut self) -> io::Result<(Stream, Arc<Hints>)> {
        self.socket().tcp().filter(|_| self.round_trip() < NEARBY).map(os::avoid_pacing);
        let stand_in = unbuffered(Socket::pipe(tokio::io::empty(), self.local_address()));
        let mut socket = std::mem::replace(self.stream.get_mut().0, stand_in).into_inner();
        socket.move_here()?;
        let hints = socket.hints.clone();
        *self.stream.get_mut().0 = BufReader::with_capacity(BULK_BUFFER_BYTES, socket);
        match &mut self.stream {
            TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(None),
            TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(None),
        }
        Ok((self.stream, hints))
    }

    pub(crate) fn binding(&self) -> [u8; 32] {
        let label = b"EXPERIMENTAL covey key proof";
        let material = match &self.stream {
            TlsStream::Client(tls) => tls.get_ref().1.export_keying_material([0; 32], label, None),
            TlsStream::Server(tls) => tls.get_ref().1.export_keying_material([0; 32], label, None),
        };
        material.expect("a link's handshake is complete")
    }

    fn session(&self) -> &CommonState {
        self.stream.get_ref().1
    }

    pub(crate) fn socket(&self) -> &Socket {
        self.stream.get_ref().0.get_ref()
    }
}

/// Every read is at least a byte long, and so passes this buffer by. An idle link thus costs little.
fn unbuffered(socket: Socket) -> BufReader<Socket> {
    BufReader::with_capacity(1, socket)
}

async fn reach(address: &str, knock: Option<Knock>) -> io::Result<Socket> {
    match knock {
        Some(knock) => Socket::open(address, None, &knock).await,
        None => Socket::connect(address, None).await,
    }
}

fn explain(address: &str, error: io::Error) -> DialError {
    use {CertificateError as Certificate, rustls::Error as Tls};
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
