//! Keys, certificates, signed statements and TLS configurations.

mod authority;
mod credentials;
mod identity;
mod key;
mod principal;
mod sealing;
pub mod tls;
mod tls_clock;
mod token;

pub use authority::Authority;
pub use credentials::{Certificate, Credentials, from_pem, to_pem};
pub use identity::{Certified, Identity};
pub use key::{PublicKey, SecretKey};
pub use principal::{ANY_MASTER, MASTER, Node, Peer, Principal, SUFFIX};
pub use sealing::{Sealer, SealingKey};
pub use tls_clock::TlsClock;
pub use token::JoinToken;
