//! Bearer tokens: those for the API, and the console's.

use covey_access::Ability;
use covey_api::{Bearer, BearerRequest};
use covey_base::unix_ms;
use data_encoding::BASE64URL_NOPAD;

use super::{Caller, Failure, Fleet, timestamp, to_ms};
use crate::store::{BEARERS, BearerRecord, Purpose, UserRecord};

const BEARER_PREFIX: &str = "coveyapi1_";
const DEFAULT_BEARER_MS: u64 = 30 * 86_400_000;
const MAX_BEARER_MS: u64 = 366 * 86_400_000;
const MAX_BEARERS_EACH: usize = 100;
/// Or one that had leaked could be renewed for ever.
const NO_RENEWAL: &str = "a bearer token cannot make another; use a profile";
const LOGIN_MS: u64 = 600_000;
const SESSION_MS: u64 = 12 * 3_600_000;

impl Fleet {
    pub(crate) fn create_bearer(
        &mut self,
        caller: &Caller,
        name: &str,
        request: BearerRequest,
    ) -> Result<Bearer, Failure> {
        let refusal = match (caller.name().eq_ignore_ascii_case(name), caller.key) {
            (_, None) => Some(NO_RENEWAL),
            (true, _) => None,
            _ if !caller.user.can(Ability::Admin) => {
                Some("only an admin can make another user's token")
            }
            _ if self.rules.approve_changes || self.rules.approve_above.is_some() => {
                let could_approve = self.live_user(name)?.can(Ability::Approve);
                could_approve.then_some(
                    "this fleet needs a second person, so that user must make their own token",
                )
            }
            _ => None,
        };
        refusal.map_or(Ok(()), |reason| Err(Failure::Forbidden(reason.into())))?;
        let user = self.live_user(name)?;
        let lifetime_ms = to_ms("a token's lifetime (ttl_seconds)", request.ttl_seconds, 0.001)?
            .unwrap_or(DEFAULT_BEARER_MS);
        self.issue(caller, user, Purpose::Api, lifetime_ms)
    }

    fn issue(
        &mut self,
        caller: &Caller,
        user: UserRecord,
        purpose: Purpose,
        lifetime_ms: u64,
    ) -> Result<Bearer, Failure> {
        let now = unix_ms();
        self.forget_bearers(|bearer| bearer.expires_ms < now);
        let count =
            self.directory.borrow().bearers.values().filter(|it| it.user == user.id).count();
        if lifetime_ms > MAX_BEARER_MS {
            return Err(Failure::Invalid("a token can last at most a year".into()));
        }
        if count >= MAX_BEARERS_EACH {
            return Err(Failure::OverQuota(format!(
                "a user can have {MAX_BEARERS_EACH} tokens at once"
            )));
        }
        let token = BEARER_PREFIX.to_owned() + &BASE64URL_NOPAD.encode(&covey_base::random::<24>());
        let (hash, expires_ms) = (blake3::hash(token.as_bytes()), now + lifetime_ms);
        let record =
            BearerRecord { hash: (*hash.as_bytes()).into(), user: user.id, expires_ms, purpose };
        self.staged.push(BEARERS.put(hash, &record));
        self.directory.send_modify(|directory| _ = directory.bearers.insert(hash, record));
        let (expires, what) = (
            timestamp(expires_ms),
            match purpose {
                Purpose::Api => "a token",
                Purpose::Login => "a link to the console",
                Purpose::Session => "a session of the console",
            },
        );
        self.audit(
            caller.name(),
            "user",
            None,
            &format!("made {what} for {}, until {expires}", user.name),
        );
        Ok(Bearer { token, user: user.name, expires })
    }

    pub(crate) fn create_login(&mut self, caller: &Caller) -> Result<Bearer, Failure> {
        caller.key.ok_or_else(|| Failure::Forbidden(NO_RENEWAL.into()))?;
        self.issue(caller, self.live_user(caller.name())?, Purpose::Login, LOGIN_MS)
    }

    /// `login` is the hash of the token that the caller has shown.
    pub(crate) fn open_session(
        &mut self,
        caller: &Caller,
        login: blake3::Hash,
    ) -> Result<Bearer, Failure> {
        self.spend(login, Purpose::Login)
            .ok_or_else(|| Failure::Stranger("the link has been used".into()))?;
        self.issue(caller, self.live_user(caller.name())?, Purpose::Session, SESSION_MS)
    }

    pub(crate) fn close_session(&mut self, session: blake3::Hash) -> Result<(), Failure> {
        self.spend(session, Purpose::Session)
            .ok_or_else(|| Failure::Forbidden("this is no session of the console".into()))
    }

    fn spend(&mut self, hash: blake3::Hash, purpose: Purpose) -> Option<()> {
        self.directory.borrow().bearers.get(&hash).filter(|it| it.purpose == purpose)?;
        self.forget_bearers(|it| *it.hash == *hash.as_bytes());
        Some(())
    }

    pub(super) fn forget_bearers(&mut self, is_gone: impl Fn(&BearerRecord) -> bool) {
        self.directory.send_modify(|directory| {
            let gone = directory.bearers.extract_if(|_, bearer| is_gone(bearer));
            self.staged.extend(gone.map(|(hash, _)| BEARERS.delete(hash)));
        });
    }
}
