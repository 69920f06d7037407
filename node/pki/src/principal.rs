//! Who holds a certificate. The role and number are a DNS name in it, which only the CA writes.

use std::fmt;

use rustls::pki_types::CertificateDer;

use crate::PublicKey;

/// `.internal` is reserved, so these names never belong to a real host.
pub(crate) const SUFFIX: &str = ".covey.internal";
/// The name that every master's certificates carry, and that those who dial one expect.
pub const ANY_MASTER: &str = "masters.covey.internal";

/// A daemon's number in the relay tree: a host's number, or [`MASTER`].
pub type Node = u32;
pub const MASTER: Node = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Principal {
    Master(u32),
    Host(u32),
    User(u32),
}

impl Principal {
    pub fn node(self) -> Option<Node> {
        match self {
            Self::Master(_) => Some(MASTER),
            Self::Host(number) => Some(number),
            Self::User(_) => None,
        }
    }

    pub fn dns_name(self) -> String {
        let (role, number) = self.parts();
        format!("{number}.{role}{SUFFIX}")
    }

    fn from_dns_name(name: &str) -> Option<Self> {
        let (number, role) = name.strip_suffix(SUFFIX)?.split_once('.')?;
        let number = number.parse().ok()?;
        let roles = [Self::Master(number), Self::Host(number), Self::User(number)];
        roles.into_iter().find(|principal| principal.parts().0 == role)
    }

    fn parts(self) -> (&'static str, u32) {
        match self {
            Self::Master(number) => ("master", number),
            Self::Host(number) => ("host", number),
            Self::User(number) => ("user", number),
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (role, number) = self.parts();
        write!(f, "{role} {number}")
    }
}

/// A principal and its key, as a certificate states them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub principal: Principal,
    pub key: PublicKey,
}

impl Peer {
    /// Reads a certificate. Its chain is the caller's to check.
    pub fn of(certificate: &CertificateDer) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        let principal = certificate.valid_dns_names().find_map(Principal::from_dns_name)?;
        Some(Self { principal, key: PublicKey::from_spki(&certificate.subject_public_key_info())? })
    }
}
