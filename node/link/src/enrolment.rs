//! How a member gets or renews its credentials: one request, on a link where only the master shows
//! a certificate. This therefore also works for a member whose own certificate has expired.

use std::io;
use std::time::Duration;

use covey_base::frame;
use covey_pki::{
    Claim, EnrolReply, EnrolRequest, Enrolled, Identity, JoinToken, MasterContact, Principal,
    SecretKey,
};

use crate::Link;

const MAX_REPLY_BYTES: usize = 64 << 10;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

impl Link {
    /// Whether the sender of `request` has shown, on this link, that it holds the request's key.
    pub fn proves_key_of(&self, request: &EnrolRequest) -> bool {
        request.proves_key(&self.session_secret())
    }

    /// Asks to join as a host, on a link from [`Self::dial_to_enrol`].
    pub async fn enrol(
        self,
        token: &JoinToken,
        name: &str,
        key: &SecretKey,
    ) -> io::Result<EnrolReply> {
        let secret = token.secret().to_vec().into();
        let sealing_key = key.sealing_key().0.into();
        self.ask(Claim::Token { secret, name: name.into(), sealing_key }, key).await
    }

    /// Asks to join as a master or a standby, on a link from [`Self::dial_to_enrol`].
    pub async fn enrol_master(
        self,
        token: &JoinToken,
        name: &str,
        is_standby: bool,
        contact: &MasterContact,
        key: &SecretKey,
    ) -> io::Result<EnrolReply> {
        let secret = token.secret().to_vec().into();
        let contact = contact.clone();
        self.ask(Claim::Master { secret, name: name.into(), is_standby, contact }, key).await
    }

    /// Asks for a new certificate, on a link from [`Self::dial_to_renew`]. On success, `identity`
    /// has the new credentials.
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
        let request = EnrolRequest::new(claim, key, &self.session_secret());
        frame::write(&mut self.stream, &request).await?;
        tokio::time::timeout(REPLY_TIMEOUT, frame::read(&mut self.stream, MAX_REPLY_BYTES)).await?
    }
}
