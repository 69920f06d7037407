//! Shares out a process's file descriptors, so that connections never take those that its files need.
//!
//! Unix gives out the lowest free number. A new descriptor's number thus says, with no counting, that
//! at least so many are in use. Connections that are kept below a number leave all above it free.

use tokio::net::TcpStream;

use crate::os;

/// How near a descriptor is to the process's limit. Each level also refuses what those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FilePressure {
    Low,
    /// No request that would stay open is taken, which leaves room for hosts.
    NoStreams,
    /// No more hosts are taken, which leaves room for short requests and for other masters.
    NoHosts,
    /// New connections wait. The rest is for files.
    NoConnections,
}

impl FilePressure {
    /// Judges by the number that the next descriptor would get.
    pub fn now() -> Self {
        Self::of(os::next_descriptor())
    }

    pub fn of_socket(socket: &TcpStream) -> Self {
        Self::of(os::descriptor_of(socket))
    }

    fn of(descriptor: u64) -> Self {
        Self::under_limit(descriptor, os::file_limit())
    }

    /// Under the usual limit of 1,024, the levels begin at 768, 832 and 896.
    fn under_limit(descriptor: u64, limit: u64) -> Self {
        let step = (limit / 16).clamp(1, 512);
        match limit.saturating_sub(descriptor).div_ceil(step) {
            0..=2 => Self::NoConnections,
            3 => Self::NoHosts,
            4 => Self::NoStreams,
            _ => Self::Low,
        }
    }
}

/// Whether an error comes of the process's or the system's lack of descriptors or memory.
pub fn is_out_of_resources(error: &std::io::Error) -> bool {
    /// `ENFILE` and `EMFILE`, which have these numbers on every Unix.
    const TOO_MANY_FILES: [i32; 2] = [23, 24];
    error.kind() == std::io::ErrorKind::OutOfMemory
        || (cfg!(unix) && error.raw_os_error().is_some_and(|code| TOO_MANY_FILES.contains(&code)))
}

#[cfg(test)]
mod tests {
    use super::FilePressure::{self, *};

    #[test]
    fn streams_give_way_first_and_a_large_limit_keeps_little_back() {
        let levels =
            [767, 768, 831, 832, 895, 896, u64::MAX].map(|it| FilePressure::under_limit(it, 1024));
        assert_eq!(
            levels,
            [Low, NoStreams, NoStreams, NoHosts, NoHosts, NoConnections, NoConnections]
        );
        assert_eq!(FilePressure::under_limit(522_000, 524_288), Low);
        assert_eq!(FilePressure::under_limit(0, u64::MAX), Low);
    }
}
