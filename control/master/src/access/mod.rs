//! Who may do what: users and their rights, their bearer tokens, join tokens, secrets, and the fleet's rules.

mod join_tokens;
mod rules;
mod secrets;
mod users;

pub(crate) use self::join_tokens::JoinTokens;
pub(crate) use self::rules::FleetRules;
pub(crate) use self::secrets::{Secrets, check_values, committed_values};
pub(crate) use self::users::{NewBearer, Users};
use crate::api::Caller;
use crate::error::ApiError;
use crate::store::{ADMIN_ID, Store, StoreError};

pub(crate) struct Access {
    pub(crate) users: Users,
    pub(crate) join_tokens: JoinTokens,
    pub(crate) rules: FleetRules,
    pub(crate) secrets: Secrets,
}

impl Access {
    pub(crate) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        Ok(Self {
            users: Users::load(store)?,
            join_tokens: JoinTokens::load(store)?,
            rules: FleetRules::load(store)?,
            secrets: Secrets::load(store)?,
        })
    }

    /// A backup, and a new master, get every key that the fleet has, and so could undo any approval.
    pub(crate) fn check_disclosure(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.rules.get().approve_changes && caller.user.id != ADMIN_ID {
            return Err(ApiError::forbidden(
                "this gives away the fleet's keys, so while changes need a second person, only `admin` can do it",
            ));
        }
        Ok(())
    }
}
