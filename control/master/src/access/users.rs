//! Users, their rights, and their bearer tokens. Only the hash of a token is known here.

use std::sync::Arc;

use covey_access::{Ability, Right};
use covey_api_types::{GrantRequest, QuotaRequest};
use covey_hosts::{Inventory, check_name};
use covey_types::Key;
use covey_workload::Priority;

use crate::api::{AuditAction, Caller, Directory, Effect, IssuedToken};
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{
    BEARERS, BearerPurpose, BearerRecord, QuotaRecord, ReadTables, Store, StoreError, USERS,
    UserRecord,
};
use crate::text::rfc3339;

/// The hosts of each right are worked out for every request.
const MAX_RIGHTS: usize = 100;
const MAX_BEARER_MS: u64 = 366 * 86_400_000;
const MAX_BEARERS_EACH: usize = 100;
const MAX_QUOTA_CPUS: f64 = 1e9;

pub(crate) struct Users(Arc<Directory>);

impl Users {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let users = store.all(USERS).map(|row| row.map(|user| (user.id, Arc::new(user))));
        let bearers = store.all(BEARERS).map(|row| row.map(|bearer| (*bearer.hash, bearer)));
        let directory = Directory {
            users: users.collect::<Result<_, _>>()?,
            bearers: bearers.collect::<Result<_, _>>()?,
        };
        Ok(Self(directory.into()))
    }

    pub(crate) fn directory(&self) -> &Directory {
        &self.0
    }

    /// A change is published before it is durable, so that a revocation takes effect at once.
    pub(crate) fn publish(&self, cx: &mut Context) {
        cx.effect(Effect::DirectoryChanged(self.0.clone()));
    }

    /// Finds a user, who may have been revoked.
    pub(crate) fn named(&self, name: &str) -> Result<&Arc<UserRecord>, ApiError> {
        let found = self.0.users.values().find(|user| user.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| ApiError::not_found(format!("there is no user named {name}")))
    }

    /// Finds a user who has not been revoked.
    pub(crate) fn active(&self, name: &str) -> Result<Arc<UserRecord>, ApiError> {
        let user = self.named(name)?;
        if user.revoked {
            return Err(ApiError::conflict(format!("the user {name} has been revoked")));
        }
        Ok(user.clone())
    }

    /// Returns the caller with the rights that they have now. A change may have overtaken their request.
    pub(crate) fn refreshed(&self, caller: &Caller) -> Result<Caller, ApiError> {
        Ok(Caller { user: self.active(caller.name())?, ..caller.clone() })
    }

    pub(crate) fn count_approvers(&self) -> usize {
        self.0.users.values().filter(|user| user.can(Ability::Approve)).count()
    }

    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        name: String,
        key: Option<Key>,
    ) -> Result<Arc<UserRecord>, ApiError> {
        check_name("user name", &name).map_err(ApiError::invalid)?;
        // The audit log and past jobs know users by name.
        if let Ok(known) = self.named(&name) {
            let why = if known.revoked {
                "was revoked, and a name is never used again"
            } else {
                "already exists"
            };
            return Err(ApiError::conflict(format!("the user {} {why}", known.name)));
        }
        let id = self.0.users.last_key_value().map_or(1, |(last, _)| last + 1);
        Ok(self.save(cx, UserRecord { id, name, key, ..UserRecord::default() }))
    }

    /// Returns a user as a grant would leave them. A dry run may name a user who does not exist yet.
    pub(crate) fn with_grant(
        &self,
        name: &str,
        request: &GrantRequest,
        inventory: &Inventory,
    ) -> Result<UserRecord, ApiError> {
        if let Some(right) = &request.right {
            Right::check(right).map_err(ApiError::invalid)?;
            right.hosts.iter().try_for_each(|set| inventory.granted(set).map(drop))?;
        }
        let mut user = if request.dry_run && self.named(name).is_err() {
            UserRecord { name: name.into(), ..UserRecord::default() }
        } else {
            UserRecord::clone(&*self.active(name)?)
        };
        user.rights.retain(|old| !request.replace && Some(old) != request.right.as_ref());
        user.rights.extend(request.right.clone());
        if user.rights.len() > MAX_RIGHTS {
            return Err(ApiError::invalid(format!("a user can have at most {MAX_RIGHTS} rights")));
        }
        // A limit of zero removes the limit.
        let limits = &mut user.limits;
        limits.max_tasks = request.max_tasks.or(limits.max_tasks).filter(|&most| most > 0);
        limits.max_rate = request.max_rate.or(limits.max_rate).filter(|&most| most > 0);
        limits.needs_approval = request.needs_approval.unwrap_or(limits.needs_approval);
        self.check_an_admin_remains(&user)?;
        Ok(user)
    }

    /// Returns a user as a new quota would leave them.
    pub(crate) fn with_quota(&self, request: &QuotaRequest) -> Result<UserRecord, ApiError> {
        let &QuotaRequest { ref user, priority, cpus, memory_bytes } = request;
        if priority == Priority::BestEffort {
            return Err(ApiError::invalid("best-effort work needs no quota, and can have none"));
        }
        if cpus.is_some_and(|cpus| !(0.0..=MAX_QUOTA_CPUS).contains(&cpus)) {
            return Err(ApiError::invalid(format!(
                "a quota's CPUs must be from 0 to {MAX_QUOTA_CPUS}"
            )));
        }
        let mut user = UserRecord::clone(&*self.active(user)?);
        let millicpus = cpus.map(|cpus| (cpus * 1000.0).round() as u64);
        user.quotas.insert(priority, QuotaRecord { millicpus, memory_bytes });
        Ok(user)
    }

    pub(crate) fn without_quota(
        &self,
        name: &str,
        priority: Priority,
    ) -> Result<UserRecord, ApiError> {
        let mut user = UserRecord::clone(&*self.active(name)?);
        match user.quotas.remove(&priority) {
            Some(_) => Ok(user),
            None => Err(ApiError::not_found(format!("{} has no quota for {priority}", user.name))),
        }
    }

    pub(crate) fn revoke(
        &mut self,
        cx: &mut Context,
        name: &str,
    ) -> Result<Arc<UserRecord>, ApiError> {
        let user = UserRecord { revoked: true, ..UserRecord::clone(self.named(name)?) };
        self.check_an_admin_remains(&user)?;
        self.forget_bearers_of(cx, user.id);
        Ok(self.save(cx, user))
    }

    pub(crate) fn save(&mut self, cx: &mut Context, user: UserRecord) -> Arc<UserRecord> {
        cx.stage(USERS.put(user.id, &user));
        let user = Arc::new(user);
        Arc::make_mut(&mut self.0).users.insert(user.id, user.clone());
        self.publish(cx);
        user
    }

    /// Stores a new token for the user `name`, at the request of `caller`.
    pub(crate) fn issue_bearer(
        &mut self,
        cx: &mut Context,
        caller: &Caller,
        name: &str,
        new: NewBearer,
    ) -> Result<IssuedToken, ApiError> {
        let user = self.active(name)?;
        if new.lifetime_ms > MAX_BEARER_MS {
            return Err(ApiError::invalid("a token can last at most a year"));
        }
        let now = cx.now.wall;
        self.forget_bearers(cx, |bearer| bearer.expires_at < now);
        if self.0.bearers.values().filter(|bearer| bearer.user == user.id).count()
            >= MAX_BEARERS_EACH
        {
            return Err(ApiError::over_quota(format!(
                "a user can have {MAX_BEARERS_EACH} tokens at once"
            )));
        }

        let expires_at = now.plus_ms(new.lifetime_ms);
        let record = BearerRecord {
            hash: (*new.hash.as_bytes()).into(),
            user: user.id,
            expires_at,
            purpose: new.purpose,
        };
        cx.stage(BEARERS.put(new.hash, &record));
        Arc::make_mut(&mut self.0).bearers.insert(*record.hash, record);
        self.publish(cx);

        let what = match new.purpose {
            BearerPurpose::Api => "a token",
            BearerPurpose::Login => "a link to the console",
            BearerPurpose::Session => "a session of the console",
        };
        let detail = format!("made {what} for {}, until {}", user.name, rfc3339(expires_at));
        cx.audit(caller.name(), AuditAction::User, None, &detail);
        Ok(IssuedToken { user: user.name.clone(), uses: 1, expires_at })
    }

    /// Forgets a token if it has this purpose, and returns whether it had.
    pub(crate) fn spend_bearer(
        &mut self,
        cx: &mut Context,
        hash: blake3::Hash,
        purpose: BearerPurpose,
    ) -> bool {
        self.forget_bearers(cx, |bearer| {
            *bearer.hash == *hash.as_bytes() && bearer.purpose == purpose
        })
    }

    pub(crate) fn forget_bearers_of(&mut self, cx: &mut Context, user: u32) {
        self.forget_bearers(cx, |bearer| bearer.user == user);
    }

    /// Returns whether there were any.
    fn forget_bearers(
        &mut self,
        cx: &mut Context,
        is_gone: impl Fn(&BearerRecord) -> bool,
    ) -> bool {
        if !self.0.bearers.values().any(&is_gone) {
            return false;
        }
        let gone = Arc::make_mut(&mut self.0).bearers.extract_if(.., |_, bearer| is_gone(bearer));
        cx.stage_all(gone.map(|(hash, _)| BEARERS.delete(hash.into())));
        self.publish(cx);
        true
    }

    fn check_an_admin_remains(&self, changed: &UserRecord) -> Result<(), ApiError> {
        let others = self.0.users.values().map(Arc::as_ref).filter(|user| user.id != changed.id);
        if !others.chain([changed]).any(|user| user.can(Ability::Admin)) {
            return Err(ApiError::conflict(format!(
                "{} is the last admin; make another first",
                changed.name
            )));
        }
        Ok(())
    }
}

pub(crate) struct NewBearer {
    pub(crate) hash: blake3::Hash,
    pub(crate) purpose: BearerPurpose,
    pub(crate) lifetime_ms: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{admin, context};

    #[test]
    fn the_last_admin_stays_and_a_revoked_name_is_never_used_again() {
        let mut cx = context();
        let mut users = Users::load(&*cx.store).unwrap();
        assert!(users.revoke(&mut cx, "admin").unwrap_err().message().contains("last admin"));
        let strip = GrantRequest { replace: true, ..GrantRequest::default() };
        assert!(users.with_grant("admin", &strip, &Inventory::default()).is_err());

        users.add(&mut cx, "ann".into(), None).unwrap();
        users.revoke(&mut cx, "ann").unwrap();
        assert!(users.active("ann").is_err());
        assert!(
            users
                .add(&mut cx, "Ann".into(), None)
                .unwrap_err()
                .message()
                .contains("never used again")
        );
    }

    #[test]
    fn a_token_is_spent_once_and_only_for_its_purpose() {
        let mut cx = context();
        let mut users = Users::load(&*cx.store).unwrap();
        let hash = blake3::hash(b"link");
        let new = NewBearer { hash, purpose: BearerPurpose::Login, lifetime_ms: 1000 };
        users.issue_bearer(&mut cx, &admin(), "admin", new).unwrap();
        assert!(!users.spend_bearer(&mut cx, hash, BearerPurpose::Session));
        assert!(users.spend_bearer(&mut cx, hash, BearerPurpose::Login));
        assert!(!users.spend_bearer(&mut cx, hash, BearerPurpose::Login));
    }
}
