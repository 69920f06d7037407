//! Mutual TLS links, borders and tunnels. Knows nothing of jobs.

mod address;
mod border;
mod carriers;
mod control;
mod enrolment;
mod link;
mod listen;
mod liveness;

mod os;
mod pre_auth;
mod preamble;
pub mod probe;
mod quic;
mod resolver;
mod router;
mod socket;

pub use address::{API_PORT, MASTER_PORT, PEER_PORT, first_to_answer, own_address};
pub use border::Border;
pub use control::{HEARTBEAT_EVERY, Heartbeat, Outgoing, run_control_link};
pub use covey_pki::{Claim, EnrolReply, EnrolRequest, Enrolled, MasterContact};
pub use link::{DialError, Link, Protocol, Stream};
pub use listen::Listener;
pub use pre_auth::{PreAuthLimiter, PreAuthSlot};
pub use preamble::{Hop, ROUTE_TICKET_PURPOSE, RouteTicket};
pub use router::{
    BorderDial, ELECTION_TIMEOUT, LeaderRoute, Origin, QuicUse, Router, UpstreamRoute,
};
pub use socket::{TrafficHints, connect_tcp};

#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    use covey_base::frame::decode;
    use covey_pki::Peer;

    use crate::preamble::{Answer, Preamble};

    /// Whether the bytes decode as a preamble, its answer, or a member's certificate.
    pub fn read(bytes: &[u8]) -> bool {
        decode::<Preamble>(bytes).is_ok()
            | decode::<Answer>(bytes).is_ok()
            | Peer::of(&bytes.into()).is_some()
    }
}
