//! Keys, certificates, signed statements and TLS configurations.

mod authority;
mod credentials;
mod enrolment;
mod identity;
mod key;
mod principal;
mod sealing;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod tls;
mod tls_clock;
mod token;

pub use authority::Authority;
pub use credentials::{Certificate, Credentials};
pub use enrolment::{Claim, EnrolReply, EnrolRequest, Enrolled, MasterContact};
pub use identity::Identity;
pub use key::{PublicKey, SecretKey};
pub use principal::{ANY_MASTER, MASTER, Node, Peer, Principal};
pub use sealing::{Sealer, SealingKey};

pub use token::JoinToken;
