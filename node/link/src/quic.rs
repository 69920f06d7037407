//! QUIC, set for long and lossy links.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use covey_pki::{Identity, Node, Peer, tls};
use quinn::congestion::BbrConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Connection, Endpoint, ServerConfig, TokioRuntime, TransportConfig};
use rustls::pki_types::CertificateDer;
use socket2::{Domain, Socket, Type};

use crate::Protocol;
use crate::border::MAX_STREAMS;

/// 1 Gbit/s at 100 ms is 12.5 MB in flight, and a lost packet holds a stream up for as long again.
const STREAM_WINDOW_BYTES: u32 = 32 << 20;
const WINDOW_BYTES: u32 = 2 * STREAM_WINDOW_BYTES;
/// The kernel gives less, unless `net.core.rmem_max` and `wmem_max` allow it.
pub(crate) const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// Tunnels go back to TCP this long after UDP stops getting through.
const IDLE_TIMEOUT: Duration = Duration::from_secs(6);

/// How many streams the other end may have, while it has this many. quinn keeps the buffers of a stream
/// that has ended for each that is allowed, which for the most would come to 200 MB.
pub(crate) fn streams_allowed(open: usize) -> quinn::VarInt {
    ((2 * open + 32).min(MAX_STREAMS as usize) as u32).into()
}

/// The server's and the client's configuration, for the identity's present certificate.
pub(crate) fn configure(identity: &Identity) -> anyhow::Result<(ServerConfig, ClientConfig)> {
    let mut transport = TransportConfig::default();
    transport
        .congestion_controller_factory(Arc::new(BbrConfig::default()))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .max_concurrent_bidi_streams(streams_allowed(0))
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None)
        .keep_alive_interval(Some(IDLE_TIMEOUT / 4))
        .max_idle_timeout(Some(IDLE_TIMEOUT.try_into()?));
    let transport = Arc::new(transport);
    let protocols = Protocol::Border.alpns();

    let mut server = identity.server_config(tls::Clients::MembersOnly)?;
    let mut client = rustls::ClientConfig::clone(&identity.any_member_config());
    server.alpn_protocols = protocols.clone();
    client.alpn_protocols = protocols;
    let mut server = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?));
    let mut client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?));
    server.transport_config(transport.clone());
    client.transport_config(transport);
    Ok((server, client))
}

pub(crate) fn socket_for(address: SocketAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    _ = socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    _ = socket.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    Ok(socket)
}

pub(crate) fn bind(address: SocketAddr, identity: &Identity) -> anyhow::Result<Endpoint> {
    let socket = socket_for(address)?;
    socket.bind(&address.into())?;
    let server = configure(identity)?.0;
    let runtime = Arc::new(TokioRuntime);
    Ok(Endpoint::new(Default::default(), Some(server), socket.into(), runtime)?)
}

/// Who the other end has proved to be.
pub(crate) fn node_of(connection: &Connection) -> Option<Node> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
    Peer::of(chain.first()?)?.principal.node()
}
