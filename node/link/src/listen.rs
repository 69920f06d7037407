//! Accepts connections, and bounds those that have not yet proved anything.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustls::ServerConfig;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::{Authority, Identity, Link, Principal, Protocol, link, tls};

const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A whole zone reconnects at once when its master restarts.
const BACKLOG: i32 = 4096;

pub struct Listener(TcpListener);

impl Listener {
    /// Listens on `address`, or else on `default_port` of every address.
    pub fn bind(address: Option<SocketAddr>, default_port: u16) -> anyhow::Result<Self> {
        let everywhere = || {
            let has_ipv6 = std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
            let ip =
                if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
            SocketAddr::new(ip, default_port)
        };
        let address = address.unwrap_or_else(everywhere);
        let bind = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            TcpListener::from_std(socket.into())
        };
        bind().map(Self).with_context(|| format!("cannot listen on {address}"))
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket has an address")
    }

    /// Serves a host's payload links, or a master's control and enrolment links.
    ///
    /// Only a master lets a peer in without a certificate, and such a peer may only enrol.
    pub fn serve<H, F>(
        self,
        identity: &Identity,
        handle: H,
    ) -> anyhow::Result<impl Future<Output = ()> + use<H, F>>
    where
        H: Fn(Link, SocketAddr) -> F + Clone + Send + 'static,
        F: Future<Output = ()> + Send,
    {
        let is_master = matches!(identity.principal(), Principal::Master(_));
        let verifier = tls::client_verifier(&identity.ca, is_master)?;
        let (chain, protocols): (&[_], &[_]) = match is_master {
            true => (&[&identity.certificate, &identity.ca], &[Protocol::Control, Protocol::Enrol]),
            false => (&[&identity.certificate], &[Protocol::Payload]),
        };
        Ok(self.accept(tls::server(verifier, chain, identity.key.der())?, protocols, handle))
    }

    /// Serves HTTPS under these host names and IPs. A client's certificate is optional.
    pub fn serve_api<H, F>(
        self,
        authority: &Authority,
        names: &[String],
        handle: H,
    ) -> anyhow::Result<impl Future<Output = ()> + use<H, F>>
    where
        H: Fn(Link, SocketAddr) -> F + Clone + Send + 'static,
        F: Future<Output = ()> + Send,
    {
        let (ca, (certificate, key)) = (authority.certificate(), authority.issue_api(names)?);
        let config = tls::server(tls::client_verifier(&ca, true)?, &[&certificate, &ca], key)?;
        Ok(self.accept(config, &[Protocol::Http2, Protocol::Http1], handle))
    }

    fn accept<H, F>(
        self,
        mut config: ServerConfig,
        protocols: &[Protocol],
        handle: H,
    ) -> impl Future<Output = ()> + use<H, F>
    where
        H: Fn(Link, SocketAddr) -> F + Clone + Send + 'static,
        F: Future<Output = ()> + Send,
    {
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.alpn()).collect();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        async move {
            while let Ok(permit) = handshakes.clone().acquire_owned().await {
                let (socket, from) = match self.0.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        // Most likely no descriptors are left, which a quick retry won't mend.
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                let (acceptor, handle) = (acceptor.clone(), handle.clone());
                tokio::spawn(async move {
                    let handshake =
                        Box::pin(async { acceptor.accept(link::prepare(socket)?).await });
                    let result = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await;
                    drop(permit);
                    match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                        Ok(stream) => handle(Link { stream: stream.into() }, from).await,
                        Err(error) => tracing::debug!(%from, "handshake failed: {error}"),
                    }
                });
            }
        }
    }
}
