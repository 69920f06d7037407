//! What carries a link, and the hints by which a payload link saves packets and wake-ups.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use covey_base::{FilePressure, TokenBucket};
use covey_pki::Node;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, Sleep, sleep_until, timeout};
use tokio_socks::tcp::Socks5Stream;

use crate::address::first_success;
use crate::border::Lease;
use crate::liveness::{DEAD_AFTER, PeerCheck};
use crate::os;
use crate::resolver::resolve;

/// Ten full packets at an MTU of 1,500, which with their headers fit a bucket of 16 kB.
const SMALL_BURST_BYTES: usize = 10 * 1448;
/// A round trip under this is taken to stay inside one site.
const NEARBY: Duration = Duration::from_millis(10);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A proxy may itself wait 5 s for a silent name server before it dials.
const PROXY_TIMEOUT: Duration = Duration::from_secs(12);

/// What the user of a link knows of its traffic. Hints change costs, and never what is delivered.
#[derive(Default)]
pub struct TrafficHints {
    small_bursts: AtomicBool,
    reply_bytes: AtomicUsize,
}

impl TrafficHints {
    /// Keeps the kernel from joining writes into bursts of 64 KiB. A shaper whose bucket is smaller
    /// than a burst must cut it into packets and set a timer for each, which doubles its cost.
    pub fn set_small_bursts(&self, small: bool) {
        self.small_bursts.store(small, Relaxed);
    }

    /// The next write will be answered by at least this much, so nothing less need wake the reader.
    pub fn expect_reply(&self, bytes: usize) {
        self.reply_bytes.store(bytes, Relaxed);
    }
}

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

enum Carrier {
    Tcp(TcpStream),
    /// One of a border's streams, or the inside of a connection beside it.
    Pipe(Box<dyn Duplex>),
}

pub struct Socket {
    carrier: Carrier,
    pub(crate) local: SocketAddr,
    pub(crate) hints: Arc<TrafficHints>,
    /// The other end may be further off than the kernel knows.
    pub(crate) is_tunnel: bool,
    /// The rate limit of the border that this socket crosses. It applies only once `is_payload` is
    /// set.
    pub(crate) bucket: Option<Arc<TokenBucket>>,
    pub(crate) is_payload: bool,
    /// The daemon that has opened this socket, if it did so across a border.
    pub(crate) opened_across: Option<Node>,
    /// Held by a connection that is beside a border.
    pub(crate) lease: Option<Lease>,
    /// Fires when the rate limit allows the next write.
    rate_limit_timer: Option<Pin<Box<Sleep>>>,
    awaits_reply: bool,
    /// Absent where heartbeats show a dead peer.
    checks: Option<PeerChecks>,
}

#[derive(Default)]
struct PeerChecks {
    reading: PeerCheck,
    writing: PeerCheck,
}

impl Socket {
    pub(crate) fn new(tcp: TcpStream) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(DEAD_AFTER / 2).with_interval(DEAD_AFTER / 6);
        SockRef::from(&tcp).set_tcp_keepalive(&keepalive)?;
        os::limit_backoff(&tcp, DEAD_AFTER / 3);
        if os::min_round_trip(&tcp).is_some_and(|round_trip| round_trip >= NEARBY) {
            os::allow_pacing(SockRef::from(&tcp));
        }
        Ok(Self::on(tcp.local_addr()?, Carrier::Tcp(tcp)))
    }

    pub(crate) fn pipe(stream: impl Duplex + 'static, local: SocketAddr) -> Self {
        Self { is_tunnel: true, ..Self::on(local, Carrier::Pipe(Box::new(stream))) }
    }

    /// `proxy` is a SOCKS5 server, which also looks up the name.
    pub(crate) async fn connect(address: &str, proxy: Option<&str>) -> io::Result<Self> {
        let Some(proxy) = proxy else {
            return Self::new(connect_tcp(address).await?);
        };
        let through = async {
            let tcp = connect_tcp(proxy).await?;
            let onward = Socks5Stream::connect_with_socket(tcp, address);
            let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer within 12s");
            timeout(PROXY_TIMEOUT, onward).await.map_err(silent)?.map_err(io::Error::other)
        };
        let named = |error| io::Error::other(format!("through the proxy {proxy}: {error}"));
        let socket = Self::new(through.await.map_err(named)?.into_inner())?;
        Ok(Self { is_tunnel: true, ..socket })
    }

    pub(crate) fn tcp(&self) -> Option<&TcpStream> {
        if let Carrier::Tcp(tcp) = &self.carrier { Some(tcp) } else { None }
    }

    /// How near this socket's descriptor is to the process's limit. A border's stream has no
    /// descriptor of its own.
    pub(crate) fn file_pressure(&self) -> FilePressure {
        self.tcp().map_or(FilePressure::Low, FilePressure::of_socket)
    }

    /// Spares the timers that look for a dead peer, on a link whose heartbeats do that.
    pub(crate) fn rely_on_heartbeats(&mut self) {
        self.checks = None;
    }

    /// Registers the socket with the current runtime, in place of the one that opened it.
    pub(crate) fn move_here(&mut self) -> io::Result<()> {
        if let Carrier::Tcp(tcp) = &mut self.carrier {
            *tcp = TcpStream::from_std(SockRef::from(&*tcp).try_clone()?.into())?;
            // Timers belong to a runtime too.
            self.checks = Some(PeerChecks::default());
        }
        Ok(())
    }

    fn on(local: SocketAddr, carrier: Carrier) -> Self {
        let (hints, bucket, rate_limit_timer) = Default::default();
        Self {
            carrier,
            local,
            hints,
            is_tunnel: false,
            bucket,
            is_payload: false,
            opened_across: None,
            lease: None,
            rate_limit_timer,
            awaits_reply: false,
            checks: Some(PeerChecks::default()),
        }
    }

    fn poll_send(&mut self, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let bucket =
            self.bucket.as_ref().filter(|it| self.is_payload && it.rate() != TokenBucket::FREE);
        if let Some(bucket) = bucket.cloned() {
            return self.poll_write_capped(cx, slices, &bucket);
        }
        let Self { carrier, hints, awaits_reply, .. } = self;
        let tcp = match carrier {
            Carrier::Tcp(tcp) => tcp,
            Carrier::Pipe(pipe) => return Pin::new(pipe).poll_write_vectored(cx, slices),
        };
        if let bytes @ 1.. = hints.reply_bytes.swap(0, Relaxed) {
            os::wake_reader_at(tcp, bytes)?;
            *awaits_reply = true;
        }
        if !hints.small_bursts.load(Relaxed) {
            return Pin::new(tcp).poll_write_vectored(cx, slices);
        }
        let burst = first_bytes(slices, SMALL_BURST_BYTES);
        loop {
            ready!(tcp.poll_write_ready(cx))?;
            match tcp.try_io(Interest::WRITABLE, || os::send_burst(tcp, &burst)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn poll_write_capped(
        &mut self,
        cx: &mut Context,
        slices: &[IoSlice],
        bucket: &TokenBucket,
    ) -> Poll<io::Result<usize>> {
        if let Some(rate_limit_timer) = &mut self.rate_limit_timer {
            ready!(rate_limit_timer.as_mut().poll(cx));
        }
        let part = first_bytes(slices, bucket.part_bytes());
        let sent = ready!(self.stream().poll_write_vectored(cx, &part))?;
        let now = Instant::now();
        let due = bucket.charge(now, sent);
        self.rate_limit_timer = (due > now).then(|| Box::pin(sleep_until(due)));
        Poll::Ready(Ok(sent))
    }

    /// Watches the peer while a read or a write has to wait. This is ready only if the peer is gone.
    fn poll_peer<T>(
        &mut self,
        cx: &mut Context,
        direction: fn(&mut PeerChecks) -> &mut PeerCheck,
    ) -> Poll<io::Result<T>> {
        if let (Carrier::Tcp(tcp), Some(checks)) = (&self.carrier, &mut self.checks) {
            direction(checks).poll(tcp, cx)?;
        }
        if let Some(lease) = &mut self.lease {
            lease.poll_expiry(cx)?;
        }
        Poll::Pending
    }

    fn stream(&mut self) -> Pin<&mut dyn Duplex> {
        match &mut self.carrier {
            Carrier::Tcp(tcp) => Pin::new(tcp),
            Carrier::Pipe(pipe) => Pin::new(&mut **pipe),
        }
    }
}

fn first_bytes<'a>(slices: &'a [IoSlice], mut room: usize) -> Vec<IoSlice<'a>> {
    Vec::from_iter(slices.iter().map_while(|slice| {
        let part = (room > 0).then(|| &slice[..slice.len().min(room)])?;
        room -= part.len();
        Some(IoSlice::new(part))
    }))
}

/// Dials `HOST:PORT`. The lookup has a time limit of its own, and a silent address does not keep the name's others waiting.
pub async fn connect_tcp(address: &str) -> io::Result<TcpStream> {
    let addresses = resolve(address).await?;
    let connect = |address| with_dial_timeout(connect_unpaced(address));
    first_success(addresses.into_iter(), connect, |_| false)
        .await
        .map_err(|error| error.unwrap_or_else(|| io::Error::other("its name has no address")))
}

async fn connect_unpaced(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    os::avoid_pacing(SockRef::from(&socket));
    socket.connect(address).await
}

/// Runs one step of a dial, with a timeout.
pub(crate) async fn with_dial_timeout<T>(
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer within 5s");
    timeout(DIAL_TIMEOUT, step).await.map_err(timed_out)?
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.stream().poll_read(cx, buffer)?.is_pending() {
            return self.poll_peer(cx, |checks| &mut checks.reading);
        }
        // Part of the reply may now have been read, so the rest could fall short of the mark.
        if std::mem::take(&mut self.awaits_reply) {
            self.tcp().map_or(Ok(()), |tcp| os::wake_reader_at(tcp, 1))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let Poll::Ready(sent) = this.poll_send(cx, slices)? else {
            return this.poll_peer(cx, |checks| &mut checks.writing);
        };
        if let Some(bucket) = this.bucket.as_ref().filter(|_| this.is_payload) {
            bucket.sent_bytes.fetch_add(sent as u64, Relaxed);
        }
        Poll::Ready(Ok(sent))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}
