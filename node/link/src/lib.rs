//! Identity, certificates, mutual TLS links, borders and tunnels. Knows nothing of jobs.

mod address;
mod authority;
mod backoff;
mod border;
mod bucket;
mod clock;
mod control;
mod credentials;
mod descriptors;
pub mod disk;
mod enrolment;
pub mod frame;
mod identity;
mod junction;
mod key;
mod knock;
mod link;
mod listen;
mod liveness;
mod lobby;
pub mod metrics;
mod os;
mod principal;
pub mod probe;
mod quic;
mod resolver;
mod sealing;
mod socket;
mod tls;
mod token;

pub use address::{API_PORT, MASTER_PORT, PEER_PORT, first_to_answer, own_door};
pub use authority::Authority;
pub use backoff::Backoff;
pub use border::Border;
pub use bucket::Bucket;
pub use clock::{JumpFilter, JumpLimits, filter_clock_jumps, steady_ms, unix_ms};
pub use control::{HEARTBEAT_EVERY, Heartbeat, Outgoing, pump};
pub use credentials::{Certificate, Credentials};
pub use descriptors::FilePressure;
pub use enrolment::{Claim, EnrolReply, EnrolRequest, Enrolled, MasterContact};
pub use identity::Identity;
pub use junction::{Crossing, ELECTION_PATIENCE, Junction, Lead, Origin, Upward};
pub use key::{PublicKey, SecretKey, random, random_u64};
pub use knock::{Hop, PERMIT_PURPOSE, Permit};
pub use link::{DialError, Link, Protocol, Stream};
pub use listen::Listener;
pub use lobby::{Lobby, Seat};
pub use os::{Space, Usage, disk_space, file_limit, host_name, local_ips, raise_file_limit, usage};
pub use principal::{MASTER, Node, Peer, Principal};
pub use sealing::{Sealer, SealingKey};
pub use socket::{Hints, connect_tcp};
pub use tls::{OwnCertificate, crypto_provider};
pub use token::JoinToken;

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
