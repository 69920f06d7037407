//! A border: one connection between relays of two zones, on which either end opens streams.
//!
//! A border always has a TCP connection, which shows at once when a process dies and passes any
//! proxy. Where UDP gets through, a QUIC connection beside it carries the tunnels, since QUIC keeps
//! its speed under loss.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use covey_pki::{Identity, Node};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use crate::preamble::Preamble;
use crate::socket::{Socket, with_dial_timeout};
use crate::{DialError, Link, Protocol, os};

/// More streams than this would end the connection, so it is well over what two routers will open.
pub(crate) const MAX_STREAMS: u32 = 4096;
/// Each stream starts with 256 KiB, and the busy ones share this much more.
const GROWTH_BYTES: usize = 256 << 20;
/// What the kernel may hold unsent, and so the most payload that a control message waits behind.
const MAX_UNSENT_BYTES: u32 = 256 << 10;

#[derive(Clone)]
pub struct Border(Arc<Shared>);

struct Shared {
    node: Node,
    is_parent: bool,
    local: SocketAddr,
    opens: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
    closing: Notify,
    quic: Mutex<Option<quinn::Connection>>,
}

impl Border {
    /// Returns the border, and the future that carries its streams. That future passes `accept`
    /// each stream that the other end opens.
    pub(crate) fn new(
        link: Link,
        node: Node,
        is_parent: bool,
        mode: yamux::Mode,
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
        let mut connection = yamux::Connection::new(link.into_bulk()?.0.compat(), config, mode);
        let closing = Notify::new();
        let quic = Mutex::default();
        let border = Self(Arc::new(Shared { node, is_parent, local, opens, closing, quic }));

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
            tokio::select! { () = carry => {}, () = handle.0.closing.notified() => {} }
            handle.set_quic(None);
        }))
    }

    /// Who is at the other end.
    pub fn node(&self) -> Node {
        self.0.node
    }

    /// Whether the other end has dialled in as this daemon's parent.
    pub fn is_to_parent(&self) -> bool {
        self.0.is_parent
    }

    pub fn has_quic(&self) -> bool {
        self.quic().is_some()
    }

    pub fn close(&self) {
        self.0.closing.notify_one();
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
            stream
                .await
                .map_err(|_| io::Error::new(ErrorKind::NotConnected, "the border has closed"))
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
