//! Linux's controls and figures for a TCP socket.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;

use crate::liveness::Acknowledgements;

/// Caps the time between two retransmissions, or two probes of a shut window. Before Linux 6.15 it
/// stays at two minutes.
pub(crate) fn limit_backoff(socket: &TcpStream, limit: Duration) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    _ = set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, limit.as_millis() as libc::c_int);
}

pub(crate) fn acknowledgements(socket: &TcpStream) -> Option<Acknowledgements> {
    let info = tcp_info(socket)?;
    let heard_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Some(Acknowledgements {
        since_last_heard: Duration::from_millis(heard_ms.into()),
        awaits_answer: info.tcpi_unacked > 0 && info.tcpi_last_data_sent < heard_ms,
        unanswered_probes: info.tcpi_probes,
    })
}

/// The size that was requested for a socket buffer that has this size. The kernel doubles a
/// request, for its own records.
pub(crate) fn asked_for(buffer_bytes: usize) -> usize {
    buffer_bytes / 2
}

pub(crate) fn limit_unsent(socket: &TcpStream, bytes: u32) {
    _ = SockRef::from(socket).set_tcp_notsent_lowat(bytes);
}

/// Swaps BBR for CUBIC, where that is allowed. BBR paces a link at the share that it last had, and
/// a swarm's links must take up at once whatever the others leave. Any other choice is kept.
///
/// Call it before the socket connects or listens: one that has begun with BBR stays paced, at the cost of
/// a timer for each burst.
pub(crate) fn avoid_pacing(socket: SockRef) {
    if system_bbr().is_some() {
        _ = socket.set_tcp_congestion(b"cubic");
    }
}

/// Undoes [`avoid_pacing`].
pub(crate) fn allow_pacing(socket: SockRef) {
    if let Some(name) = system_bbr() {
        _ = socket.set_tcp_congestion(name);
    }
}

/// The name of the system's congestion control, if that is a version of BBR.
fn system_bbr() -> Option<&'static [u8]> {
    static NAME: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
        Socket::new(Domain::IPV4, Type::STREAM, None).and_then(|it| it.tcp_congestion()).ok()
    });
    NAME.as_deref().filter(|name| name.starts_with(b"bbr"))
}

/// Sends bytes that the kernel will not join to later ones.
pub(crate) fn send_burst(socket: &TcpStream, slices: &[io::IoSlice]) -> io::Result<usize> {
    SockRef::from(socket).send_vectored_with_flags(slices, libc::MSG_EOR | libc::MSG_NOSIGNAL)
}

/// The socket counts as readable only with this much waiting, or at its end, or when it is full.
pub(crate) fn wake_reader_at(socket: &TcpStream, bytes: usize) -> io::Result<()> {
    let value = libc::c_int::try_from(bytes).map_err(io::Error::other)?;
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value)
}

#[expect(unsafe_code, reason = "no safe wrapper sets SO_RCVLOWAT or TCP_RTO_MAX_MS")]
fn set_option(
    socket: &TcpStream,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    let fd = socket.as_raw_fd();
    let length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes from the pointer, which is to a value of that size.
    let status = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), length) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(crate) fn min_round_trip(socket: &impl AsRawFd) -> Option<Duration> {
    // An old kernel leaves the field at zero, and a new one has all ones before the first sample.
    let micros = Some(tcp_info(socket)?.tcpi_min_rtt).filter(|&us| us != 0 && us != u32::MAX)?;
    Some(Duration::from_micros(micros.into()))
}

pub(crate) fn is_hung_up(socket: &TcpStream) -> bool {
    const CLOSE_WAIT: u8 = 8;
    tcp_info(socket).is_some_and(|info| info.tcpi_state == CLOSE_WAIT)
}

pub(crate) fn resent_share(socket: &TcpStream) -> Option<f64> {
    let info = tcp_info(socket).filter(|info| info.tcpi_segs_out > 0)?;
    Some(f64::from(info.tcpi_total_retrans) / f64::from(info.tcpi_segs_out))
}

/// The share of packets, in both directions, that were sent again or came out of order. The first few
/// do not count for much.
pub(crate) fn troubled_share(socket: &impl AsRawFd) -> Option<f64> {
    const MIN_PACKETS: f64 = 10_000.0;
    let info = tcp_info(socket)?;
    let packets = f64::from(info.tcpi_data_segs_out) + f64::from(info.tcpi_data_segs_in);
    let troubled = f64::from(info.tcpi_total_retrans) + f64::from(info.tcpi_rcv_ooopack);
    Some(troubled / packets.max(MIN_PACKETS))
}

#[expect(unsafe_code, reason = "no safe wrapper reads TCP_INFO")]
fn tcp_info(socket: &impl AsRawFd) -> Option<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is plain integers, for which zero is valid, and the kernel writes at most
    // `length` bytes to it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let fd = socket.as_raw_fd();
        let pointer = (&raw mut info).cast();
        let status = libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, pointer, &mut length);
        (status == 0).then_some(info)
    }
}
