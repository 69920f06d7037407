//! Opens borders, keeps the list of them, and adds QUIC where it gets through.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use covey_pki::{ANY_MASTER, Node};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::io::InspectReader;

use super::Router;
use crate::border::{BorderAddress, BorderEnd};
use crate::preamble::{Answer, Preamble};
use crate::socket::Socket;
use crate::{Border, DialError, Link, Protocol, carriers, os, quic};

const MAX_BORDERS: usize = 4096;
/// An agent that is no relay is dialled only by those who are about to make it one.
const MAX_EARLY_BORDERS: usize = 32;
/// Several of a peer's addresses may answer at once. Past this many borders with one peer, the
/// oldest is closed.
const MAX_BORDERS_EACH: usize = 3;
const QUIC_RETRY: Duration = Duration::from_secs(15);
/// Under this round trip, TCP recovers from a loss before its window has drained.
const NEAR: Duration = Duration::from_millis(2);
/// The share of packets that a near border may lose, or reorder, and still be faster by TCP.
const MAX_LOSS: f64 = 0.005;
const LOSS_CHECK_EVERY: Duration = Duration::from_secs(2);

/// When a border adds a QUIC connection to its TCP one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QuicUse {
    Never,
    /// QUIC keeps its speed over distance and loss. Elsewhere TCP is faster, since each byte costs less.
    WhereFaster,
    Always,
}

/// How a border is dialled.
#[derive(Clone, Copy)]
pub struct BorderDial<'a> {
    pub as_parent: bool,
    pub quic: QuicUse,
    pub proxy: Option<&'a str>,
    /// Who must answer, if that is known.
    pub node: Option<Node>,
}

impl Router {
    /// The newest border with that relay or master.
    pub fn border(&self, node: Node) -> Option<Border> {
        self.state().borders.iter().rfind(|it| it.node() == node && !it.is_closed()).cloned()
    }

    pub fn borders(&self) -> Vec<Border> {
        self.state().borders.iter().filter(|border| !border.is_closed()).cloned().collect()
    }

    /// Changes whenever a parent dials in.
    pub fn watch_borders(&self) -> watch::Receiver<()> {
        self.parent_dialled.subscribe()
    }

    /// Dials a border. A child that needs a certificate is first taken to a master.
    pub async fn dial_border(
        self: &Arc<Self>,
        address: &str,
        how: BorderDial<'_>,
    ) -> Result<Border, DialError> {
        let failed = |error| DialError::Failed(address.into(), error);
        let mut socket = Socket::connect(address, how.proxy).await.map_err(failed)?;
        let from = socket.tcp().map_or(Ok(socket.local), |tcp| tcp.peer_addr()).map_err(failed)?;
        let answer = socket.preamble(&Preamble::Border { is_parent: how.as_parent }).await;
        if let Answer::Enrolling = answer.map_err(failed)? {
            let enrolled = if how.as_parent { self.enrol_over(socket).await } else { Ok(()) };
            let cause = enrolled.map_or_else(|error| format!(": {error:#}"), |()| String::new());
            return Err(failed(io::Error::other(format!("it needed a certificate first{cause}"))));
        }
        let link =
            Link::with_member(&self.identity, address, async { Ok(socket) }, Protocol::Border)
                .await?;
        link.expect(address, how.node)?;
        let watched = link.socket().tcp().filter(|_| how.quic == QuicUse::WhereFaster);
        let watched = watched.map(duplicate).transpose().map_err(failed)?;
        let dialled_at =
            BorderAddress { address: address.into(), proxy: how.proxy.map(Into::into) };
        let border = self.add_border(link, from, BorderEnd::Dialler(dialled_at)).map_err(failed)?;
        if how.quic != QuicUse::Never && how.proxy.is_none() {
            let router = self.clone();
            let border = border.clone();
            carriers::runtime().map_err(failed)?.spawn(async move {
                let quic = async {
                    while watched.as_ref().is_some_and(is_near_and_clean) {
                        tokio::time::sleep(LOSS_CHECK_EVERY).await;
                    }
                    router.keep_quic(&border, from).await
                };
                tokio::select! { () = border.closed() => {}, _ = quic => {} }
            });
        }
        Ok(border)
    }

    pub(super) fn add_border(
        self: &Arc<Self>,
        link: Link,
        from: SocketAddr,
        end: BorderEnd,
    ) -> io::Result<Border> {
        let node = link.node().ok_or(io::Error::other("only a daemon may open a border"))?;
        // The border's socket and task go to the runtime that is current.
        let _carriers = carriers::runtime()?.enter();
        self.endpoint();
        let router = self.clone();
        let mut state = self.state();
        state.borders.retain(|border| !border.is_closed());
        let own = state.borders.iter().rev().filter(|border| border.node() == node);
        own.skip(MAX_BORDERS_EACH - 1).for_each(Border::close);
        if state.borders.len() >= if state.is_relay { MAX_BORDERS } else { MAX_EARLY_BORDERS } {
            return Err(io::Error::other("too many borders are open"));
        }
        let accept = move |socket| router.accept(socket, from, node);
        let (border, carrying) = Border::new(link, node, end, accept)?;
        tokio::spawn(carrying);
        state.borders.push(border.clone());
        if border.is_to_parent() {
            self.parent_dialled.send_replace(());
        }
        Ok(border)
    }

    async fn keep_quic(self: &Arc<Self>, border: &Border, address: SocketAddr) -> Option<()> {
        loop {
            let config = quic::configure(&self.identity).ok()?.1;
            let dial = self.endpoint()?.connect_with(config, address, ANY_MASTER).ok()?;
            if let Ok(connection) = dial.await
                && quic::node_of(&connection) == Some(border.node())
            {
                self.carry_quic(border, connection).await;
            }
            tokio::time::sleep(QUIC_RETRY).await;
        }
    }

    async fn carry_quic(self: &Arc<Self>, border: &Border, connection: quinn::Connection) {
        border.set_quic(Some(connection.clone()));
        let open = Arc::new(());
        while let Ok((send, receive)) = connection.accept_bi().await {
            connection
                .set_max_concurrent_bi_streams(quic::streams_allowed(Arc::strong_count(&open)));
            let counted = open.clone();
            let receive = InspectReader::new(receive, move |_: &[u8]| _ = Arc::as_ptr(&counted));
            let socket = Socket::pipe(tokio::io::join(receive, send), border.local());
            self.accept(socket, connection.remote_address(), border.node());
        }
    }

    pub(super) fn endpoint(self: &Arc<Self>) -> Option<&quinn::Endpoint> {
        let bind = || {
            let _carriers = carriers::runtime().ok()?.enter();
            let endpoint = quic::bind(self.listening, &self.identity).inspect_err(|error| {
                tracing::warn!(
                    "borders will use only TCP: cannot use UDP {}: {error}",
                    self.listening
                )
            });
            endpoint.inspect(|it| _ = tokio::spawn(self.clone().accept_quic(it.clone()))).ok()
        };
        self.quic.get_or_init(bind).as_ref()
    }

    async fn accept_quic(self: Arc<Self>, endpoint: quinn::Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            // Nothing is kept for, or sent to, an address that may be forged.
            if !incoming.remote_address_validated() {
                _ = incoming.retry();
                continue;
            }
            let Some(slot) = self.handshakes.enter(incoming.remote_address().ip()) else {
                continue;
            };
            let router = self.clone();
            tokio::spawn(async move {
                let config = quic::configure(&router.identity).ok()?.0.into();
                let connection =
                    slot.hold(async { Ok(incoming.accept_with(config)?.await?) }).await.ok()?;
                drop(slot);
                let border = router.border(quic::node_of(&connection)?)?;
                router.carry_quic(&border, connection).await;
                Some(())
            });
        }
    }
}

/// A second handle on a socket, for its statistics. It is in no runtime, and so is never woken.
fn duplicate(tcp: &TcpStream) -> io::Result<socket2::Socket> {
    SockRef::from(tcp).try_clone()
}

/// False where the system keeps no such figures.
fn is_near_and_clean(tcp: &socket2::Socket) -> bool {
    os::min_round_trip(tcp).is_some_and(|it| it < NEAR)
        && os::troubled_share(tcp).is_some_and(|it| it <= MAX_LOSS)
}
