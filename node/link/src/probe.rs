//! Probes of the path to a daemon. They need no certificate, and so work even with a wrong clock.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use covey_base::{random, wall_time};
use tokio::net::UdpSocket;

use crate::preamble::{Answer, Preamble, WRONG_PORT};
use crate::quic;
use crate::socket::Socket;

pub const WANTED_BUFFER_BYTES: usize = quic::SOCKET_BUFFER_BYTES;
/// QUIC answers no first packet that is shorter (RFC 9000, section 14.1).
const DATAGRAM_BYTES: usize = 1200;
const UDP_TRIES: u32 = 4;
const UDP_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Probed {
    pub round_trip: Duration,
    /// How far this machine's clock is ahead of that one's.
    pub ahead_ms: i64,
    /// This end's address.
    pub local: SocketAddr,
    /// The daemon's UDP address, if it has one and no proxy is in the way.
    pub udp: Option<SocketAddr>,
}

pub async fn probe(address: &str, proxy: Option<&str>) -> io::Result<Probed> {
    let mut socket = Socket::connect(address, proxy).await?;
    let began = Instant::now();
    let began_at = wall_time();
    let Answer::Probed { time, has_udp } = socket.preamble(&Preamble::Probe).await? else {
        return Err(io::Error::other(WRONG_PORT));
    };
    let round_trip = began.elapsed();
    let peer = socket.tcp().and_then(|tcp| tcp.peer_addr().ok());
    let own_time = began_at + round_trip / 2;
    Ok(Probed {
        round_trip,
        ahead_ms: (own_time.as_ms() as i64).saturating_sub_unsigned(time.as_ms()),
        local: socket.local,
        udp: peer.filter(|_| has_udp && proxy.is_none()),
    })
}

/// Offers a QUIC version that is reserved never to exist, which a server answers with its own.
pub async fn udp_gets_through(address: SocketAddr) -> io::Result<bool> {
    let socket = match address {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
    };
    socket.connect(address).await?;
    let id = random::<8>();
    let mut packet = [&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, 8][..], &id, &[8], &id].concat();
    packet.resize(DATAGRAM_BYTES, 0);
    for _ in 0..UDP_TRIES {
        socket.send(&packet).await?;
        if let Ok(answer) = tokio::time::timeout(UDP_TIMEOUT, socket.recv(&mut [0; 256])).await {
            return answer.map(|_| true);
        }
    }
    Ok(false)
}

/// The smaller of the two buffers that the system gives a border's UDP socket.
pub fn udp_buffer_bytes() -> io::Result<usize> {
    let socket = quic::socket_for((Ipv4Addr::UNSPECIFIED, 0).into())?;
    Ok(crate::os::asked_for(socket.recv_buffer_size()?.min(socket.send_buffer_size()?)))
}
