//! Identity, certificates and mutual TLS links. Knows nothing of jobs.

mod address;
mod authority;
mod control;
pub mod disk;
pub mod frame;
mod identity;
mod key;
mod link;
mod listen;
mod os;
mod principal;
mod socket;
mod tls;
mod token;

pub use address::{API_PORT, MASTER_PORT, PEER_PORT, with_port};
pub use authority::Authority;
pub use control::{Outgoing, pump};
pub use identity::{Certificate, Identity};
pub use key::{PublicKey, SecretKey, random};
pub use link::{DialError, Link, Protocol, Stream};
pub use listen::Listener;
pub use os::{host_name, local_ips, raise_file_limit};
pub use principal::{Peer, Principal};
pub use socket::Hints;
pub use token::JoinToken;

/// Milliseconds since 1970, by this machine's clock.
pub fn unix_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}
