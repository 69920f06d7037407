//! How a member gets or renews its credentials: one request, on a link where only the master has a
//! certificate. It thus works as well for one whose own has expired.

use std::io;
use std::time::Duration;

use covey_base::frame;
use covey_pki::{Credentials, Identity, JoinToken, Principal, PublicKey, SecretKey};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use crate::Link;

const PROOF_PURPOSE: &str = "covey key proof 1";
const MAX_REPLY_BYTES: usize = 64 << 10;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// To be a new host.
    Token {
        secret: ByteBuf,
        name: String,
        sealing_key: ByteArray<32>,
    },
    /// To be a new master.
    Master {
        secret: ByteBuf,
        name: String,
        is_standby: bool,
        contact: MasterContact,
    },
    /// To be this one already.
    Host {
        number: u32,
    },
    User {
        number: u32,
    },
}

/// The addresses at which others can reach a master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterContact {
    /// For agents, and for other masters.
    pub join: String,
    /// Best first, and never empty.
    pub api: Vec<String>,
    /// What the API's certificate must be good for.
    pub names: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolled {
    pub name: String,
    pub credentials: Credentials,
    /// What a host shares with the masters.
    pub secret: Option<ByteArray<32>>,
}

/// The error is the master's reason to refuse.
pub type EnrolReply = Result<Enrolled, String>;

impl MasterContact {
    pub fn check(&self) -> Result<(), String> {
        self.api.first().ok_or("it has no address for its API")?;
        self.api
            .iter()
            .chain([&self.join])
            .try_for_each(|it| covey_hosts::with_port(it, 0).map(drop))
    }
}

impl EnrolRequest {
    pub fn is_proved_on(&self, link: &Link) -> bool {
        PublicKey(*self.key).has_signed(PROOF_PURPOSE, &link.binding(), &self.proof)
    }
}

impl Link {
    /// On a link from [`Self::dial_to_enrol`].
    pub async fn enrol(
        self,
        token: &JoinToken,
        name: &str,
        key: &SecretKey,
    ) -> io::Result<EnrolReply> {
        let (secret, sealing_key) = (token.secret().to_vec().into(), key.sealing_key().0.into());
        self.ask(Claim::Token { secret, name: name.into(), sealing_key }, key).await
    }

    /// The same for a master, which may be a standby.
    pub async fn enrol_master(
        self,
        token: &JoinToken,
        (name, is_standby): (&str, bool),
        contact: &MasterContact,
        key: &SecretKey,
    ) -> io::Result<EnrolReply> {
        let (secret, contact) = (token.secret().to_vec().into(), contact.clone());
        self.ask(Claim::Master { secret, name: name.into(), is_standby, contact }, key).await
    }

    /// On a link from [`Self::dial_to_renew`]. The identity has the new credentials on success.
    pub async fn renew(self, identity: &Identity) -> io::Result<EnrolReply> {
        let claim = match identity.principal() {
            Principal::Host(number) => Claim::Host { number },
            Principal::User(number) => Claim::User { number },
            Principal::Master(_) => return Ok(Err("a master certifies itself".into())),
        };
        let reply = self.ask(claim, identity.key()).await?;
        if let Ok(Enrolled { credentials, .. }) = &reply {
            identity.renew(credentials.clone()).map_err(io::Error::other)?;
        }
        Ok(reply)
    }

    async fn ask(mut self, claim: Claim, key: &SecretKey) -> io::Result<EnrolReply> {
        let proof = key.sign(PROOF_PURPOSE, &self.binding()).into();
        let request = EnrolRequest { claim, key: key.public().0.into(), proof };
        frame::write(&mut self.stream, &request).await?;
        tokio::time::timeout(REPLY_TIMEOUT, frame::read(&mut self.stream, MAX_REPLY_BYTES)).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wire_bytes_are_pinned() {
        let (key, text) = (ByteArray::new([9; 32]), || "a".to_owned());
        let token = Claim::Token { secret: vec![1].into(), name: text(), sealing_key: key };
        let request = EnrolRequest { claim: token, key, proof: vec![2].into() };
        let credentials = Credentials {
            certificate: text(),
            ca: text(),
            generation: 1,
            renew_ms: 2,
            expires_ms: 3,
        };
        let replies = [Ok(Enrolled { name: text(), credentials, secret: Some(key) }), Err(text())];
        let all = (request, [Claim::Host { number: 1 }, Claim::User { number: 2 }], replies);
        insta::assert_snapshot!(data_encoding::HEXLOWER.encode(&frame::encode(&all)));
    }
}
