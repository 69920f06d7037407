//! One TLS connection.

mod dial;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::CommonState;
use tokio::io::BufReader;
use tokio_rustls::{TlsAcceptor, TlsStream};

pub use self::dial::DialError;
use covey_pki::{Identity, Node, Peer};

use crate::border::Lease;
use crate::socket::{Socket, TrafficHints};
use crate::{carriers, os};

/// Spreads one system call over many TLS records, while still fitting a core's cache.
const BULK_BUFFER_BYTES: usize = 128 << 10;

/// Version 2 adds summaries of hashes.
const PAYLOAD_VERSION_1: &str = "covey-payload/1";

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

    /// The names of the versions that this end speaks, the newest first.
    pub(crate) fn alpns(self) -> Vec<Vec<u8>> {
        let name = match self {
            Self::Enrol => "covey-enrol/1",
            Self::Control => "covey-control/1",
            Self::Payload => "covey-payload/2",
            Self::Border => "covey-border/1",
            Self::Peer => "covey-peer/1",
            Self::Handover => "covey-handover/1",
            Self::Http2 => "h2",
            Self::Http1 => "http/1.1",
        };
        let older = (self == Self::Payload).then_some(PAYLOAD_VERSION_1);
        std::iter::once(name).chain(older).map(Vec::from).collect()
    }
}

pub struct Link {
    pub stream: Stream,
    handshake: Duration,
}

impl Link {
    pub(crate) async fn accept(acceptor: &TlsAcceptor, socket: Socket) -> io::Result<Self> {
        let began = Instant::now();
        let stream = acceptor.accept(unbuffered(socket)).await?.into();
        let mut link = Self { stream, handshake: began.elapsed() };
        link.stream.get_mut().0.get_mut().is_payload = link.protocol() == Some(Protocol::Payload);
        Ok(link)
    }

    /// Who the other end has proved to be. `None` if it showed no principal's certificate.
    pub fn peer(&self) -> Option<Peer> {
        Peer::of(self.session().peer_certificates()?.first()?)
    }

    /// Whether the other end's certificate is from a newer CA than `identity` knows.
    pub fn is_ahead_of(&self, identity: &Identity) -> bool {
        let own = self.session().peer_certificates().and_then(<[_]>::first);
        own.is_some_and(|certificate| !identity.knows_issuer_of(certificate))
    }

    pub fn protocol(&self) -> Option<Protocol> {
        let chosen = self.session().alpn_protocol()?;
        Protocol::ALL.into_iter().find(|protocol| protocol.alpns().iter().any(|it| it == chosen))
    }

    pub fn is_payload_version_1(&self) -> bool {
        self.session().alpn_protocol() == Some(PAYLOAD_VERSION_1.as_bytes())
    }

    /// The daemon at the other end.
    pub fn node(&self) -> Option<Node> {
        self.peer()?.principal.node()
    }

    pub fn local_address(&self) -> SocketAddr {
        self.socket().local
    }

    /// The shortest round trip that the kernel has seen or, through a tunnel, the time of the TLS
    /// handshake.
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
    pub fn into_bulk(mut self) -> io::Result<(Stream, Arc<TrafficHints>)> {
        let placeholder = unbuffered(Socket::pipe(tokio::io::empty(), self.local_address()));
        let mut socket = std::mem::replace(self.stream.get_mut().0, placeholder).into_inner();
        socket.move_here()?;
        let hints = socket.hints.clone();
        *self.stream.get_mut().0 = BufReader::with_capacity(BULK_BUFFER_BYTES, socket);
        limit_unsent(&mut self.stream, None);
        Ok((self.stream, hints))
    }

    /// Makes a connection beside a border into the carrier of one tunnel.
    pub(crate) fn into_pipe(self, lease: Lease) -> io::Result<Socket> {
        let local = self.local_address();
        let _carriers = carriers::runtime()?.enter();
        let mut stream = self.into_bulk()?.0;
        // A relay that passes the tunnel on flushes only when it has nothing to read.
        limit_unsent(&mut stream, Some(2 * BULK_BUFFER_BYTES));
        let mut socket = Socket::pipe(stream, local);
        socket.lease = Some(lease);
        Ok(socket)
    }

    pub(crate) fn session_secret(&self) -> [u8; 32] {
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

fn limit_unsent(stream: &mut Stream, bytes: Option<usize>) {
    match stream {
        TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(bytes),
        TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(bytes),
    }
}

/// A reader with a buffer of one byte, which every read bypasses, so that an idle link costs little
/// memory.
fn unbuffered(socket: Socket) -> BufReader<Socket> {
    BufReader::with_capacity(1, socket)
}
