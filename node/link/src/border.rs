//! A border: one connection between relays of two zones, on which either end opens streams.
//!
//! A border always has a TCP connection, which shows at once when a process dies and passes any
//! proxy. Where UDP gets through, a QUIC connection beside it carries the tunnels, since QUIC keeps
//! its speed under loss.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use covey_pki::{Identity, Node};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::preamble::Preamble;
use crate::socket::{Socket, with_dial_timeout};
use crate::{DialError, Link, Protocol, os};

/// More streams than this would end the connection, so it is well over what two routers will open.
pub(crate) const MAX_STREAMS: u32 = 4096;
/// Each stream starts with 256 KiB, and the busy ones share this much more.
const GROWTH_BYTES: usize = 256 << 20;
/// What the kernel may hold unsent, and so the most payload that a control message waits behind.
const MAX_UNSENT_BYTES: u32 = 256 << 10;
/// Connections beside one border. Each can keep a core busy at both ends.
pub(crate) const MAX_PARALLEL: usize = 16;

/// Which end of its TCP connection a daemon is.
pub(crate) enum BorderEnd {
    Dialler(BorderAddress),
    Dialled {
        /// The other end has dialled in as this daemon's parent.
        is_parent: bool,
    },
}

pub(crate) struct BorderAddress {
    pub(crate) address: String,
    pub(crate) proxy: Option<String>,
}

/// One of a border's places for a parallel connection. That connection ends when the border does.
pub(crate) struct Lease {
    _place: OwnedSemaphorePermit,
    border_closed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Lease {
    pub(crate) fn poll_expiry(&mut self, cx: &mut Context) -> io::Result<()> {
        if self.border_closed.as_mut().poll(cx).is_ready() { Err(closed()) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct Border(Arc<Shared>);

struct Shared {
    node: Node,
    end: BorderEnd,
    local: SocketAddr,
    opens: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
    closing: CancellationToken,
    parallel_places: Arc<Semaphore>,
    /// Who waits for the other end to call back.
    expected_calls: Mutex<Vec<oneshot::Sender<Link>>>,
    quic: Mutex<Option<quinn::Connection>>,
}

impl Border {
    /// Returns the border, and the future that carries its streams. That future passes `accept`
    /// each stream that the other end opens.
    pub(crate) fn new(
        link: Link,
        node: Node,
        end: BorderEnd,
        accept: impl Fn(Socket),
    ) -> io::Result<(Self, impl Future<Output = ()>)> {
        let local = link.local_address();
        let (opens, mut wanted) = mpsc::channel(64);
        if let Some(tcp) = link.socket().tcp() {
            os::limit_unsent(tcp, MAX_UNSENT_BYTES);
        }
        let mut config = yamux::Config::default();
        let first_windows = MAX_STREAMS as usize * yamux::DEFAULT_CREDIT as usize;
        config.set_max_connection_receive_window(Some(first_windows + GROWTH_BYTES));
        config.set_max_num_streams(MAX_STREAMS as usize).set_split_send_size(64 << 10);
        let mode = match end {
            BorderEnd::Dialler(_) => yamux::Mode::Client,
            BorderEnd::Dialled { .. } => yamux::Mode::Server,
        };
        let mut connection = yamux::Connection::new(link.into_bulk()?.0.compat(), config, mode);
        let border = Self(Arc::new(Shared {
            node,
            end,
            local,
            opens,
            closing: CancellationToken::new(),
            parallel_places: Semaphore::new(MAX_PARALLEL).into(),
            expected_calls: Mutex::default(),
            quic: Mutex::default(),
        }));

        let mut waiting = None::<oneshot::Sender<_>>;
        let handle = border.clone();
        let carry = poll_fn(move |cx| {
            loop {
                if waiting.is_none() {
                    let Poll::Ready(Some(next)) = wanted.poll_recv(cx) else { break };
                    waiting = Some(next);
                }
                match connection.poll_new_outbound(cx) {
                    Poll::Ready(Ok(stream)) => {
                        if let Some(opener) = waiting.take() {
                            _ = opener.send(stream);
                        }
                    }
                    Poll::Ready(Err(_)) => return Poll::Ready(()),
                    Poll::Pending => break,
                }
            }
            while let Some(Ok(stream)) = ready!(connection.poll_next_inbound(cx)) {
                accept(Socket::pipe(stream.compat(), local));
            }
            Poll::Ready(())
        });
        Ok((border, async move {
            handle.0.closing.run_until_cancelled(carry).await;
            handle.close();
            handle.set_quic(None);
        }))
    }

    /// Who is at the other end.
    pub fn node(&self) -> Node {
        self.0.node
    }

    /// Whether the other end has dialled in as this daemon's parent.
    pub fn is_to_parent(&self) -> bool {
        matches!(self.0.end, BorderEnd::Dialled { is_parent: true })
    }

    pub fn has_quic(&self) -> bool {
        self.quic().is_some()
    }

    pub fn close(&self) {
        self.0.closing.cancel();
    }

    pub async fn closed(&self) {
        self.0.opens.closed().await;
    }

    /// A control link to the other end.
    pub async fn dial(&self, identity: &Identity, label: &str) -> Result<Link, DialError> {
        let socket = self.open_on_tcp(&Preamble::Here);
        Link::with_member(identity, label, socket, Protocol::Control).await
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.opens.is_closed()
    }

    pub(crate) fn local(&self) -> SocketAddr {
        self.0.local
    }

    /// Where this end has dialled the border. `None` at the other end.
    pub(crate) fn dialled_at(&self) -> Option<&BorderAddress> {
        if let BorderEnd::Dialler(address) = &self.0.end { Some(address) } else { None }
    }

    pub(crate) fn lease(&self) -> io::Result<Lease> {
        let place = self.0.parallel_places.clone().try_acquire_owned();
        Ok(Lease {
            _place: place.map_err(|_| io::Error::other("too many connections are beside it"))?,
            border_closed: Box::pin(self.0.closing.clone().cancelled_owned()),
        })
    }

    /// Gives the next connection that the other end dials in answer to [`Preamble::CallBack`].
    pub(crate) fn expect_call(&self) -> oneshot::Receiver<Link> {
        let (sender, call) = oneshot::channel();
        let mut expected = self.0.expected_calls.lock().expect("no holder panics");
        expected.retain(|it| !it.is_closed());
        expected.push(sender);
        call
    }

    /// Drops the link if no one waits for it.
    pub(crate) fn deliver_call(&self, link: Link) {
        let mut expected = self.0.expected_calls.lock().expect("no holder panics");
        if let Some(waiting) = expected.extract_if(.., |it| !it.is_closed()).next() {
            _ = waiting.send(link);
        }
    }

    pub(crate) fn set_quic(&self, connection: Option<quinn::Connection>) {
        let mut quic = self.0.quic.lock().expect("no holder panics");
        if let Some(old) = std::mem::replace(&mut *quic, connection) {
            old.close(0u8.into(), b"");
        }
    }

    /// Opens a stream, on QUIC if there is a connection, and sends the preamble.
    pub(crate) async fn open(&self, preamble: &Preamble) -> io::Result<Socket> {
        if let Some(quic) = self.quic()
            && let Ok((send, receive)) = quic.open_bi().await
        {
            let mut socket = Socket::pipe(tokio::io::join(receive, send), self.0.local);
            let answer = socket.preamble(preamble).await;
            if quic.close_reason().is_none() {
                return answer.map(|_| socket);
            }
        }
        self.open_on_tcp(preamble).await
    }

    async fn open_on_tcp(&self, preamble: &Preamble) -> io::Result<Socket> {
        let open = async {
            let (sender, stream) = oneshot::channel();
            _ = self.0.opens.send(sender).await;
            stream.await.map_err(|_| closed())
        };
        let mut socket = Socket::pipe(with_dial_timeout(open).await?.compat(), self.0.local);
        socket.preamble(preamble).await.map(|_| socket)
    }

    fn quic(&self) -> Option<quinn::Connection> {
        self.0
            .quic
            .lock()
            .expect("no holder panics")
            .clone()
            .filter(|it| it.close_reason().is_none())
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::NotConnected, "the border has closed")
}
