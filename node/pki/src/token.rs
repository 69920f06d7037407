//! Join tokens: a secret for the master, and the fingerprint by which a new host knows it.

use std::fmt;
use std::str::FromStr;

use covey_base::random;
use data_encoding::BASE64URL_NOPAD;

use crate::credentials::from_pem;
use crate::{Certificate, Credentials};

const PREFIX: &str = "covey1_";

#[derive(Clone)]
pub struct JoinToken {
    pub ca_fingerprint: [u8; 32],
    secret: [u8; 16],
}

impl JoinToken {
    pub fn generate(ca: &Certificate) -> Self {
        Self { ca_fingerprint: ca.fingerprint().into(), secret: random() }
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    /// Whether the token pins a CA that `credentials` trust.
    pub fn fits(&self, credentials: &Credentials) -> bool {
        from_pem(&credentials.ca)
            .into_iter()
            .flatten()
            .any(|ca| blake3::hash(&ca) == self.ca_fingerprint)
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = [&self.ca_fingerprint[..], &self.secret].concat();
        write!(f, "{PREFIX}{}", BASE64URL_NOPAD.encode(&bytes))
    }
}

impl FromStr for JoinToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let bytes =
                BASE64URL_NOPAD.decode(text.trim().strip_prefix(PREFIX)?.as_bytes()).ok()?;
            let (ca_fingerprint, secret) = bytes.split_first_chunk()?;
            Some(Self { ca_fingerprint: *ca_fingerprint, secret: secret.try_into().ok()? })
        };
        parse()
            .ok_or("the token is malformed; copy the whole line that `covey token create` prints")
    }
}
