//! Identity, certificates, mutual TLS links, borders and tunnels. Knows nothing of jobs.

mod address;
mod authority;
mod backoff;
mod border;
mod bucket;
mod control;
mod credentials;
pub mod disk;
mod enrolment;
pub mod frame;
mod identity;
mod junction;
mod key;
mod knock;
mod link;
mod listen;
mod lobby;
pub mod metrics;
mod os;
mod principal;
pub mod probe;
mod quic;
mod sealing;
mod socket;
mod tls;
mod token;

use std::sync::LazyLock;
use std::time::Instant;

pub use address::{API_PORT, MASTER_PORT, PEER_PORT, first_to_answer, own_door};
pub use authority::Authority;
pub use backoff::Backoff;
pub use border::Border;
pub use bucket::Bucket;
pub use control::{HEARTBEAT_EVERY, Heartbeat, Outgoing, pump};
pub use credentials::{Certificate, Credentials};
pub use enrolment::{Claim, EnrolReply, EnrolRequest, Enrolled, MasterContact};
pub use identity::Identity;
pub use junction::{Crossing, ELECTION_PATIENCE, Junction, Lead, Origin, Upward};
pub use key::{PublicKey, SecretKey, random, random_u64};
pub use knock::{Hop, PERMIT_PURPOSE, Permit};
pub use link::{DialError, Link, Protocol, Stream};
pub use listen::Listener;
pub use lobby::{Lobby, Seat};
pub use os::{Space, Usage, disk_space, host_name, local_ips, raise_file_limit, usage};
pub use principal::{MASTER, Node, Peer, Principal};
pub use sealing::{Sealer, SealingKey};
pub use socket::Hints;
pub use tls::{OwnCertificate, crypto_provider};
pub use token::JoinToken;

/// Like [`unix_ms`], but it does not jump when the clock is set.
pub fn steady_ms() -> u64 {
    static START: LazyLock<(u64, Instant)> = LazyLock::new(|| (unix_ms(), Instant::now()));
    START.0 + START.1.elapsed().as_millis() as u64
}

/// Milliseconds since 1970, by this machine's clock.
pub fn unix_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    use crate::knock::{Answer, Knock};
    use crate::{Peer, frame::decode};

    /// Says whether the bytes are a knock, its answer, or a member's certificate.
    pub fn read(bytes: &[u8]) -> bool {
        decode::<Knock>(bytes).is_ok()
            | decode::<Answer>(bytes).is_ok()
            | Peer::of(&bytes.into()).is_some()
    }
}
