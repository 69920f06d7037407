//! One TLS connection, and how to dial it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig, CommonState};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, TlsStream};

use crate::principal::ANY_MASTER;
use crate::socket::{Hints, Socket};
use crate::{Certificate, Identity, JoinToken, Peer, Principal, PublicKey, SecretKey, os, tls};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// When the kernel gives up on a peer that acknowledges nothing.
const DEAD_AFTER: Duration = Duration::from_secs(30);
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
    Http2,
    Http1,
}

impl Protocol {
    const ALL: [Self; 5] = [Self::Enrol, Self::Control, Self::Payload, Self::Http2, Self::Http1];

    pub(crate) fn alpn(self) -> Vec<u8> {
        let name = match self {
            Self::Enrol => "covey-enrol/1",
            Self::Control => "covey-control/1",
            Self::Payload => "covey-payload/1",
            Self::Http2 => "h2",
            Self::Http1 => "http/1.1",
        };
        name.into()
    }
}

pub struct Link {
    pub stream: Stream,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0} has a certificate from another fleet")]
    OtherFleet(String),
    #[error("cannot connect to {0}: {1}")]
    Failed(String, io::Error),
}

impl Link {
    pub async fn dial_master(
        identity: &Identity,
        address: &str,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        Self::dial(identity.client.clone(), address, ANY_MASTER.into(), protocol).await
    }

    /// Opens a payload link. It fails unless the other end is the host with this number.
    pub async fn dial_host(
        identity: &Identity,
        address: &str,
        host: u32,
    ) -> Result<Self, DialError> {
        let name = Principal::Host(host).dns_name();
        Self::dial(identity.client.clone(), address, name, Protocol::Payload).await
    }

    /// Dials the master that a token pins, and gives the fleet's CA certificate as well.
    pub async fn dial_to_enrol(
        token: &JoinToken,
        address: &str,
    ) -> Result<(Self, Certificate), DialError> {
        let config = tls::enrolling_client(token.ca_fingerprint)
            .map_err(|error| DialError::Failed(address.into(), io::Error::other(error)))?;
        let link =
            Self::dial(Arc::new(config), address, ANY_MASTER.into(), Protocol::Enrol).await?;
        let chain = link.session().peer_certificates().unwrap_or_default();
        let ca = tls::find_pinned(chain, &token.ca_fingerprint);
        Ok((link, ca.ok_or_else(|| DialError::OtherFleet(address.into()))?))
    }

    async fn dial(
        config: Arc<ClientConfig>,
        address: &str,
        name: String,
        protocol: Protocol,
    ) -> Result<Self, DialError> {
        let connect = async {
            let socket = prepare(TcpStream::connect(address).await?)?;
            let name = ServerName::try_from(name).map_err(io::Error::other)?;
            let connector = TlsConnector::from(config);
            let stream = connector.with_alpn(vec![protocol.alpn()]).connect(name, socket).await?;
            Ok(Self { stream: stream.into() })
        };
        let timed_out = || Err(io::Error::new(io::ErrorKind::TimedOut, "no answer within 5s"));
        let result =
            tokio::time::timeout(DIAL_TIMEOUT, connect).await.unwrap_or_else(|_| timed_out());
        result.map_err(|error| explain(address, error))
    }

    /// Who the other end has proved to be. `None` if it showed no principal's certificate.
    pub fn peer(&self) -> Option<Peer> {
        Peer::of(self.session().peer_certificates()?.first()?)
    }

    pub fn protocol(&self) -> Option<Protocol> {
        let chosen = self.session().alpn_protocol()?;
        Protocol::ALL.into_iter().find(|protocol| protocol.alpn() == chosen)
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket().local_addr()
    }

    /// The shortest round trip that the kernel has seen on this link.
    pub fn round_trip(&self) -> Duration {
        os::min_round_trip(self.socket()).unwrap_or(Duration::from_millis(1))
    }

    /// Signs this session with `key`, to show that its holder is at this end.
    pub fn prove_key(&self, key: &SecretKey) -> Vec<u8> {
        key.sign(&self.binding())
    }

    pub fn is_key_proved(&self, key: PublicKey, proof: &[u8]) -> bool {
        key.verifier().is_some_and(|key| key.verify(&self.binding(), proof))
    }

    /// Moves the link to the current runtime, and gives it buffers for payload. Call it once.
    pub fn into_bulk(mut self) -> io::Result<(Stream, Arc<Hints>)> {
        let socket =
            Socket::new(TcpStream::from_std(SockRef::from(self.socket()).try_clone()?.into())?);
        let hints = socket.hints.clone();
        if self.round_trip() < NEARBY {
            os::avoid_pacing(&socket.tcp);
        }
        *self.stream.get_mut().0 = BufReader::with_capacity(BULK_BUFFER_BYTES, socket);
        match &mut self.stream {
            TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(None),
            TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(None),
        }
        Ok((self.stream, hints))
    }

    fn binding(&self) -> [u8; 32] {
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

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.stream.get_ref().0.get_ref().tcp
    }
}

/// Sets a new socket's options. It gets no read buffer, so an idle link costs little.
pub(crate) fn prepare(socket: TcpStream) -> io::Result<BufReader<Socket>> {
    socket.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(DEAD_AFTER / 2).with_interval(DEAD_AFTER / 6);
    SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    os::limit_unacknowledged(&socket, DEAD_AFTER)?;
    // Every read is at least this long, and so passes the buffer by.
    Ok(BufReader::with_capacity(1, Socket::new(socket)))
}

fn explain(address: &str, error: io::Error) -> DialError {
    use {CertificateError as Certificate, rustls::Error as Tls};
    let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(error) if tls::is_other_fleet(error) => return DialError::OtherFleet(address.into()),
        Some(Tls::InvalidCertificate(Certificate::NotValidForNameContext { .. })) => {
            "another member of the fleet answers there"
        }
        Some(Tls::InvalidCertificate(
            Certificate::NotValidYetContext { .. } | Certificate::ExpiredContext { .. },
        )) => "its certificate is not valid now; check this machine's clock",
        Some(Tls::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            "that port serves something else; agents join a master's --listen port, and clients \
             use its --api port"
        }
        _ => return DialError::Failed(address.into(), error),
    };
    DialError::Failed(address.into(), io::Error::other(cause))
}
