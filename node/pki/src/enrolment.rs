//! The request for a certificate, and the master's reply.

pub use covey_hosts::MasterContact;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use crate::{Credentials, PublicKey, SecretKey};

const PROOF_PURPOSE: &str = "covey key proof 1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnrolRequest {
    pub claim: Claim,
    pub key: ByteArray<32>,
    /// The key's signature over this TLS session, which shows that the asker holds it.
    proof: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Claim {
    /// Asks to join as a new host.
    Token { secret: ByteBuf, name: String, sealing_key: ByteArray<32> },
    /// Asks to join as a new master.
    Master { secret: ByteBuf, name: String, is_standby: bool, contact: MasterContact },
    /// Asks to renew this host's certificate.
    Host { number: u32 },
    /// Asks to renew this user's certificate.
    User { number: u32 },
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolled {
    pub name: String,
    pub credentials: Credentials,
    /// The secret that a host shares with the masters.
    pub secret: Option<ByteArray<32>>,
}

/// The error is the master's reason to refuse.
pub type EnrolReply = Result<Enrolled, String>;

impl EnrolRequest {
    /// `session` is a value that only the two ends of the request's TLS session share.
    pub fn new(claim: Claim, key: &SecretKey, session: &[u8]) -> Self {
        Self { claim, key: key.public().0.into(), proof: key.sign(PROOF_PURPOSE, session).into() }
    }

    /// Whether the sender has shown, within this session, that it holds the key.
    pub fn proves_key(&self, session: &[u8]) -> bool {
        PublicKey(*self.key).has_signed(PROOF_PURPOSE, session, &self.proof)
    }
}

#[cfg(test)]
mod tests {
    use covey_base::frame;
    use covey_types::Timestamp;

    use super::*;

    #[test]
    fn wire_bytes_are_pinned() {
        let key = ByteArray::new([9; 32]);
        let text = || "a".to_owned();
        let token = Claim::Token { secret: vec![1].into(), name: text(), sealing_key: key };
        let request = EnrolRequest { claim: token, key, proof: vec![2].into() };
        let credentials = Credentials {
            certificate: text(),
            ca: text(),
            generation: 1,
            renew_at: Timestamp::from_ms(2),
            expires_at: Timestamp::from_ms(3),
        };
        let replies = [Ok(Enrolled { name: text(), credentials, secret: Some(key) }), Err(text())];
        let all = (request, [Claim::Host { number: 1 }, Claim::User { number: 2 }], replies);
        insta::assert_snapshot!(data_encoding::HEXLOWER.encode(&frame::encode(&all)));
    }
}
