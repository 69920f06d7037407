//! Opens borders, keeps the list of them, and adds QUIC where it gets through.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use covey_pki::{ANY_MASTER, Identity, Node};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::io::InspectReader;

use super::rates::Rates;
use crate::border::{BorderAddress, BorderEnd};

use crate::socket::Socket;
use crate::{Border, DialError, Link, PreAuthLimiter, Protocol, carriers, os, quic};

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

/// Takes a stream that the daemon at a border's other end has opened.
type AcceptStream = Box<dyn Fn(Socket, SocketAddr) + Send + Sync>;

pub struct Borders {
    pub rates: Rates,
    identity: Arc<Identity>,
    listening: SocketAddr,
    /// QUIC handshakes share the limit of the TCP ones.
    handshakes: Arc<PreAuthLimiter>,
    accept_stream: AcceptStream,
    is_relay: AtomicBool,
    /// The newest last.
    open: Mutex<Vec<Border>>,
    /// Bound for the first border, so that an ordinary host has no UDP port.
    quic: OnceLock<Option<quinn::Endpoint>>,
    parent_dialled: watch::Sender<()>,
}

impl Borders {
    pub(super) fn new(
        identity: Arc<Identity>,
        listening: SocketAddr,
        handshakes: Arc<PreAuthLimiter>,
        accept_stream: AcceptStream,
    ) -> Self {
        Self {
            rates: Rates::default(),
            identity,
            listening,
            handshakes,
            accept_stream,
            is_relay: AtomicBool::new(false),
            open: Mutex::default(),
            quic: OnceLock::new(),
            parent_dialled: watch::Sender::new(()),
        }
    }

    pub fn set_relay(&self, is_relay: bool) {
        self.is_relay.store(is_relay, Relaxed);
    }

    pub fn is_relay(&self) -> bool {
        self.is_relay.load(Relaxed)
    }

    /// The newest border with that relay or master.
    pub fn with(&self, node: Node) -> Option<Border> {
        self.list().iter().rfind(|it| it.node() == node && !it.is_closed()).cloned()
    }

    pub fn all(&self) -> Vec<Border> {
        self.list().iter().filter(|border| !border.is_closed()).cloned().collect()
    }

    /// Changes whenever a parent dials in.
    pub fn watch_parents(&self) -> watch::Receiver<()> {
        self.parent_dialled.subscribe()
    }

    /// Makes a border of a connection that this end has dialled, and whose preamble has been accepted.
    pub(super) async fn add_dialled(
        self: &Arc<Self>,
        socket: Socket,
        from: SocketAddr,
        address: &str,
        how: BorderDial<'_>,
    ) -> Result<Border, DialError> {
        let failed = |error| DialError::Failed(address.into(), error);
        let link =
            Link::with_member(&self.identity, address, async { Ok(socket) }, Protocol::Border)
                .await?;
        link.expect(address, how.node)?;
        let watched = link.socket().tcp().filter(|_| how.quic == QuicUse::WhereFaster);
        let watched = watched.map(duplicate).transpose().map_err(failed)?;
        let dialled_at =
            BorderAddress { address: address.into(), proxy: how.proxy.map(Into::into) };
        let border = self.add(link, from, BorderEnd::Dialler(dialled_at)).map_err(failed)?;
        if how.quic != QuicUse::Never && how.proxy.is_none() {
            let borders = self.clone();
            let border = border.clone();
            carriers::runtime().map_err(failed)?.spawn(async move {
                let quic = async {
                    while watched.as_ref().is_some_and(is_near_and_clean) {
                        tokio::time::sleep(LOSS_CHECK_EVERY).await;
                    }
                    borders.keep_quic(&border, from).await
                };
                tokio::select! { () = border.closed() => {}, _ = quic => {} }
            });
        }
        Ok(border)
    }

    pub(super) fn add(
        self: &Arc<Self>,
        link: Link,
        from: SocketAddr,
        end: BorderEnd,
    ) -> io::Result<Border> {
        let node = link.node().ok_or(io::Error::other("only a daemon may open a border"))?;
        // The border's socket and task go to the runtime that is current.
        let _carriers = carriers::runtime()?.enter();
        self.endpoint();
        let borders = self.clone();
        let mut open = self.list();
        open.retain(|border| !border.is_closed());
        let own = open.iter().rev().filter(|border| border.node() == node);
        own.skip(MAX_BORDERS_EACH - 1).for_each(Border::close);
        if open.len() >= if self.is_relay() { MAX_BORDERS } else { MAX_EARLY_BORDERS } {
            return Err(io::Error::other("too many borders are open"));
        }
        let accept = move |socket| borders.accept(socket, from, node);
        let (border, carrying) = Border::new(link, node, end, accept)?;
        tokio::spawn(carrying);
        open.push(border.clone());
        if border.is_to_parent() {
            self.parent_dialled.send_replace(());
        }
        Ok(border)
    }

    /// Passes on a stream that `node` has opened across its border.
    pub(super) fn accept(&self, mut socket: Socket, from: SocketAddr, node: Node) {
        socket.bucket = Some(self.rates.bucket(node));
        socket.opened_across = Some(node);
        (self.accept_stream)(socket, from);
    }

    fn list(&self) -> MutexGuard<'_, Vec<Border>> {
        self.open.lock().expect("no holder panics")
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
            let borders = self.clone();
            tokio::spawn(async move {
                let config = quic::configure(&borders.identity).ok()?.0.into();
                let connection =
                    slot.hold(async { Ok(incoming.accept_with(config)?.await?) }).await.ok()?;
                drop(slot);
                let border = borders.with(quic::node_of(&connection)?)?;
                borders.carry_quic(&border, connection).await;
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
