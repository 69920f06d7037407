//! The calls that differ between operating systems. This is Linux's.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::time::Duration;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::time::TimeValLike;
use tokio::net::TcpStream;

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The addresses at which other machines may reach this one, IPv4 first.
pub fn local_ips() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|a| a.address);
    let mut ips: Vec<IpAddr> = addresses
        .filter_map(|address| {
            let v6 = address.as_sockaddr_in6().map(|v6| v6.ip());
            let v6 = v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from);
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6)
        })
        .filter(|ip| !ip.is_loopback())
        .collect();
    ips.sort_by_key(IpAddr::is_ipv6);
    ips
}

/// Takes all the descriptors that the system allows: the usual 1,024 would cap a zone's size.
pub fn raise_file_limit() -> io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// What this process has of the machine.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub resident_bytes: u64,
    pub open_files: u64,
    pub most_files: u64,
    pub process_time: Duration,
    /// That of the calling thread.
    pub thread_time: Duration,
}

pub fn usage() -> Usage {
    let time = |of| {
        getrusage(of).map_or(Duration::ZERO, |it| {
            Duration::from_micros((it.user_time() + it.system_time()).num_microseconds() as u64)
        })
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Usage {
        resident_bytes: resident.and_then(|it| it.trim().parse().ok()).unwrap_or(0) << 10,
        open_files: std::fs::read_dir("/proc/self/fd").map_or(0, |it| it.count() as u64),
        most_files: getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as _),
        process_time: time(UsageWho::RUSAGE_SELF),
        thread_time: time(UsageWho::RUSAGE_THREAD),
    }
}

#[derive(Clone, Copy)]
pub struct Space {
    pub free_bytes: u64,
    pub size_bytes: u64,
}

/// Of the file system that `path` is on.
pub fn disk_space(path: &std::path::Path) -> io::Result<Space> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size() as _);
    Ok(Space {
        free_bytes: bytes(disk.blocks_available() as _),
        size_bytes: bytes(disk.blocks() as _),
    })
}

pub(crate) fn private_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600);
    options
}

pub(crate) fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))
}

pub(crate) fn limit_unacknowledged(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit))
}

/// What a socket buffer of this size was asked for as. The kernel doubles it, for its own records.
pub(crate) fn asked_for(buffer_bytes: usize) -> usize {
    buffer_bytes / 2
}

pub(crate) fn limit_unsent(socket: &TcpStream, bytes: u32) {
    _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(bytes);
}

/// Swaps BBR for CUBIC, where that is allowed. BBR paces a link at the share that it last had, and
/// a swarm's links must take up at once whatever the others leave. Any other choice is kept.
pub(crate) fn avoid_pacing(socket: &TcpStream) {
    let socket = socket2::SockRef::from(socket);
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        _ = socket.set_tcp_congestion(b"cubic");
    }
}

/// Sends bytes that the kernel will not join to later ones.
pub(crate) fn send_burst(socket: &TcpStream, slices: &[io::IoSlice]) -> io::Result<usize> {
    socket2::SockRef::from(socket)
        .send_vectored_with_flags(slices, libc::MSG_EOR | libc::MSG_NOSIGNAL)
}

/// The socket counts as readable only with this much waiting, or at its end, or when it is full.
#[expect(unsafe_code, reason = "no safe wrapper sets SO_RCVLOWAT")]
pub(crate) fn wake_reader_at(socket: &TcpStream, bytes: usize) -> io::Result<()> {
    let value = libc::c_int::try_from(bytes).map_err(io::Error::other)?;
    let (fd, length) = (socket.as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes from the pointer, which is to a value of that size.
    let status = unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const value).cast(), length)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(crate) fn min_round_trip(socket: &TcpStream) -> Option<Duration> {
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

#[expect(unsafe_code, reason = "no safe wrapper reads TCP_INFO")]
fn tcp_info(socket: &TcpStream) -> Option<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is plain integers, for which zero is valid, and the kernel writes at most
    // `length` bytes to it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, pointer) = (socket.as_raw_fd(), (&raw mut info).cast());
        let status = libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, pointer, &mut length);
        (status == 0).then_some(info)
    }
}

/// A regular file's permissions, if this user owns it.
pub(crate) fn mode_if_own(file: &std::fs::Metadata) -> Option<u32> {
    use std::os::unix::fs::MetadataExt;
    (file.is_file() && file.uid() == nix::unistd::geteuid().as_raw()).then_some(file.mode() & 0o777)
}

pub(crate) use std::os::unix::fs::symlink;
