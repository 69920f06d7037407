//! Join tokens, which let hosts and masters enrol. Only the hash of a token's secret is known here.

use std::collections::BTreeMap;

use covey_api_types::{TokenRequest, TokenRole};
use covey_hosts::HostSet;

use crate::api::IssuedToken;
use crate::context::Context;
use crate::error::{ApiError, seconds_to_ms};
use crate::hosts::check_labels;
use crate::store::{JOIN_TOKENS, JoinTokenRecord, ReadTables, Store, StoreError};
use crate::text::rfc3339;

const DEFAULT_LIFETIME_MS: u64 = 3_600_000;
/// An expired token is remembered this long, so that its holder is told why it fails.
const KEEP_EXPIRED_MS: u64 = 7 * 86_400_000;

pub(crate) struct JoinTokens(BTreeMap<[u8; 32], JoinTokenRecord>);

impl JoinTokens {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let tokens = store.all(JOIN_TOKENS).map(|row| row.map(|token| (*token.hash, token)));
        tokens.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn create(
        &mut self,
        cx: &mut Context,
        request: TokenRequest,
        hash: blake3::Hash,
    ) -> Result<IssuedToken, ApiError> {
        let TokenRequest { role, uses, ttl_seconds, names, mut labels } = request;
        let uses = uses.unwrap_or(1);
        if uses == 0 {
            return Err(ApiError::invalid("a token needs at least one use"));
        }
        let lifetime_ms =
            ttl_seconds.map(|it| seconds_to_ms("a token's lifetime", it, 0.001)).transpose()?;
        if let Some(names) = &names
            && names.parse::<HostSet>().map_err(ApiError::invalid)?.allows_name("").is_none()
        {
            return Err(ApiError::invalid(
                "a token's names can have ranges and wildcards, but no `@` or network",
            ));
        }
        check_labels(&labels)?;
        let is_for_master = role == TokenRole::Master;
        if is_for_master && !labels.is_empty() {
            return Err(ApiError::invalid("a master has no labels"));
        }

        let now = cx.now.wall;
        let stale =
            self.0.extract_if(.., |_, token| token.expires_at.plus_ms(KEEP_EXPIRED_MS) < now);
        cx.stage_all(stale.map(|(hash, _)| JOIN_TOKENS.delete(hash.into())));

        labels.retain(|_, value| !value.is_empty());
        let expires_at = now.plus_ms(lifetime_ms.unwrap_or(DEFAULT_LIFETIME_MS));
        let record = JoinTokenRecord {
            hash: (*hash.as_bytes()).into(),
            is_for_master,
            uses_left: uses,
            expires_at,
            names,
            labels,
        };
        cx.stage(JOIN_TOKENS.put(hash, &record));
        self.0.insert(*hash.as_bytes(), record);
        Ok(IssuedToken { user: String::new(), uses, expires_at })
    }

    /// Finds a token for this role, which may be spent or expired.
    pub(crate) fn find(
        &self,
        hash: blake3::Hash,
        role: TokenRole,
    ) -> Result<&JoinTokenRecord, ApiError> {
        let reason = match (self.0.get(hash.as_bytes()), role) {
            (None, _) => "the token is not one that this master knows",
            (Some(token), TokenRole::Agent) if token.is_for_master => {
                "the token is for a master; create one for agents"
            }
            (Some(token), TokenRole::Master) if !token.is_for_master => {
                "the token is for agents; create one with --role master"
            }
            (Some(token), _) => return Ok(token),
        };
        Err(ApiError::forbidden(reason))
    }

    /// Checks that a token can enrol this name now.
    pub(crate) fn check(cx: &Context, token: &JoinTokenRecord, name: &str) -> Result<(), ApiError> {
        if token.expires_at < cx.now.wall {
            return Err(ApiError::forbidden(format!(
                "the token expired at {}; create another",
                rfc3339(token.expires_at)
            )));
        }
        if token.uses_left == 0 {
            return Err(ApiError::forbidden(
                "the token is spent: it has no uses left; create another",
            ));
        }
        if let Some(names) = &token.names
            && !names.parse::<HostSet>().is_ok_and(|set| set.allows_name(name) == Some(true))
        {
            return Err(ApiError::forbidden(format!("the token is only for {names}")));
        }
        Ok(())
    }

    /// Takes one use of a token that has passed [`Self::check`].
    pub(crate) fn spend(&mut self, cx: &mut Context, hash: blake3::Hash) {
        if let Some(token) = self.0.get_mut(hash.as_bytes()) {
            token.uses_left -= 1;
            cx.stage(JOIN_TOKENS.put(hash, token));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::context;

    #[test]
    fn a_token_is_good_for_its_role_names_uses_and_time() {
        let mut cx = context();
        let mut tokens = JoinTokens::load(&*cx.store).unwrap();
        let hash = blake3::hash(b"secret");
        let request = TokenRequest { names: Some("web[1-2]".into()), ..TokenRequest::default() };
        tokens.create(&mut cx, request, hash).unwrap();
        let refusal = |tokens: &JoinTokens, cx: &Context, name| {
            let checked = JoinTokens::check(cx, tokens.find(hash, TokenRole::Agent).unwrap(), name);
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert!(tokens.find(hash, TokenRole::Master).is_err());
        assert_eq!(refusal(&tokens, &cx, "web1"), "");
        assert_eq!(refusal(&tokens, &cx, "db1"), "the token is only for web[1-2]");
        tokens.spend(&mut cx, hash);
        assert!(refusal(&tokens, &cx, "web2").contains("spent"));
        cx.now = cx.now.plus_ms(DEFAULT_LIFETIME_MS + 1);
        assert!(refusal(&tokens, &cx, "web2").contains("expired"));
    }
}
