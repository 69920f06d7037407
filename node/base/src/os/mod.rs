//! The calls that differ between operating systems.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::net::IpAddr;
use std::time::Duration;

pub(crate) use self::system::*;
pub use self::system::{disk_space, file_limit, raise_file_limit, usage};

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

/// The addresses at which other machines may reach this one, IPv4 first.
pub fn local_ips() -> Vec<IpAddr> {
    let is_near = |ip: &IpAddr| match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => true,
        ip => ip.is_loopback(),
    };
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let mut ips = Vec::from_iter(all.iter().map(|it| it.ip()).filter(|ip| !is_near(ip)));
    ips.sort_by_key(IpAddr::is_ipv6);
    ips
}

/// What this process uses of the machine. A figure that the system does not give is zero.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub resident_bytes: u64,
    pub open_files: u64,
    pub most_files: u64,
    pub process_time: Duration,
    /// The processor time of the calling thread.
    pub thread_time: Duration,
}

#[derive(Clone, Copy)]
pub struct Space {
    pub free_bytes: u64,
    pub size_bytes: u64,
}
