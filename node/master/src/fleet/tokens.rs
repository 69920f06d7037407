//! Join tokens, and the enrolments that they allow.

use covey_api::{Token, TokenRequest, TokenRole};
use covey_base::unix_ms;
use covey_hosts::{HostSet, check_name};
use covey_pki::JoinToken;
use covey_types::{HostId, Key};

use super::hosts::check_labels;
use super::{Caller, Failure, Fleet, timestamp, to_ms};
use crate::store::{HostRecord, TOKENS, TokenRecord};

const DEFAULT_TTL_MS: u64 = 3_600_000;
/// An expired token is remembered this long, so that its holder is told why it fails.
const KEEP_EXPIRED_MS: u64 = 7 * 86_400_000;

impl Fleet {
    pub(super) fn load_tokens(&mut self) -> anyhow::Result<()> {
        for token in self.state.all(TOKENS) {
            let token = token?;
            self.tokens.insert((*token.hash).into(), token);
        }
        Ok(())
    }

    pub(crate) fn create_token(
        &mut self,
        caller: &Caller,
        request: TokenRequest,
    ) -> Result<Token, Failure> {
        let uses = request.uses.unwrap_or(1);
        if uses == 0 {
            return Err(Failure::Invalid("a token needs at least one use".into()));
        }
        let now = unix_ms();
        let expires_ms = now
            + to_ms("a token's lifetime", request.ttl_seconds, 0.001)?.unwrap_or(DEFAULT_TTL_MS);
        if let Some(names) = &request.names {
            let set =
                names.parse::<HostSet>().map_err(|error| Failure::Invalid(error.to_string()))?;
            let needs_fleet = || {
                Failure::Invalid(
                    "a token's names can have ranges and wildcards, but no `@` or network".into(),
                )
            };
            set.allows_name("").ok_or_else(needs_fleet)?;
        }
        check_labels(&request.labels)?;
        let is_for_master = request.role == TokenRole::Master;
        if is_for_master {
            self.check_disclosure(caller)?;
            request
                .labels
                .is_empty()
                .then_some(())
                .ok_or(Failure::Invalid("a master has no labels".into()))?;
        }

        self.audit(
            caller.name(),
            "change",
            None,
            &format!("made a join token: {}", serde_json::json!(request)),
        );
        let stale = self.tokens.extract_if(|_, token| token.expires_ms + KEEP_EXPIRED_MS < now);
        self.staged.extend(stale.map(|(hash, _)| TOKENS.delete(hash)));
        let token = JoinToken::generate(&self.cluster_meta.authority.certificate());
        let hash = blake3::hash(token.secret());
        let TokenRequest { names, mut labels, .. } = request;
        labels.retain(|_, value| !value.is_empty());
        let record = TokenRecord {
            hash: (*hash.as_bytes()).into(),
            is_for_master,
            uses_left: uses,
            expires_ms,
            names,
            labels,
        };
        self.staged.push(TOKENS.put(hash, &record));
        self.tokens.insert(hash, record);
        Ok(Token { token: token.to_string(), uses, expires: timestamp(expires_ms) })
    }

    pub(super) fn enrol(
        &mut self,
        secret: &[u8],
        name: String,
        key: Key,
        sealing_key: Key,
    ) -> Result<HostId, Failure> {
        let token = self.find_token(secret, false)?;
        check_name("host name", &name).map_err(Failure::invalid)?;
        let holder = self.inventory.named(&name).map(|id| &self.hosts[&id]);
        // The same host again, which never got the first reply.
        if let Some(holder) = holder.filter(|holder| holder.key == key) {
            return Ok(holder.id);
        }
        self.check_token(token, &name)?;
        if let Some(HostRecord { name, .. }) = holder {
            return Err(Failure::Forbidden(format!(
                "the name {name} is taken by another host; choose one with --name"
            )));
        }

        let last = self.hosts.keys().next_back().max(self.revoked.keys().next_back());
        let id = HostId(last.map_or(0, |last| last.0 + 1).max(self.cluster_meta.first_free_host));
        self.spend_token(token);
        let labels = self.tokens[&token].labels.clone();
        tracing::info!("enrolled {name}");
        self.audit(&format!("host {name}"), "enrol", None, &format!("as host {id}"));
        self.save_host(HostRecord {
            id,
            name,
            key,
            sealing_key,
            certified_ms: 0,
            labels,
            contact: None,
            facts: String::new(),
        });
        Ok(id)
    }

    pub(super) fn find_token(
        &self,
        secret: &[u8],
        for_master: bool,
    ) -> Result<blake3::Hash, Failure> {
        let hash = blake3::hash(secret);
        Err(Failure::Forbidden(
            match self.tokens.get(&hash).map(|it| it.is_for_master) {
                None => "the token is not one that this master knows",
                Some(true) if !for_master => "the token is for a master; create one for agents",
                Some(false) if for_master => {
                    "the token is for agents; create one with --role master"
                }
                Some(_) => return Ok(hash),
            }
            .into(),
        ))
    }

    pub(super) fn check_token(&self, token: blake3::Hash, name: &str) -> Result<(), Failure> {
        let TokenRecord { expires_ms, uses_left, names, .. } = &self.tokens[&token];
        let allows = |names: &str| {
            names.parse::<HostSet>().is_ok_and(|set| set.allows_name(name) == Some(true))
        };
        Err(Failure::Forbidden(match names {
            _ if *expires_ms < unix_ms() => {
                format!("the token expired at {}; create another", timestamp(*expires_ms))
            }
            _ if *uses_left == 0 => {
                "the token is spent: it has no uses left; create another".into()
            }
            Some(names) if !allows(names) => format!("the token is only for {names}"),
            _ => return Ok(()),
        }))
    }

    pub(super) fn spend_token(&mut self, hash: blake3::Hash) {
        if let Some(token) = self.tokens.get_mut(&hash) {
            token.uses_left -= 1;
            self.staged.push(TOKENS.put(hash, token));
        }
    }
}
