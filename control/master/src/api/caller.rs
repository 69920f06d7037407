//! Who may use the API, and who is behind a request.

use std::collections::BTreeMap;
use std::sync::Arc;

use covey_access::Ability;
use covey_types::{HostId, Key};

use crate::error::ApiError;
use crate::store::{BearerRecord, UserRecord};

/// A snapshot of the users and their tokens, by which a server authenticates requests without the core.
/// A user's `Arc` is replaced whenever that user changes.
#[derive(Clone, Debug, Default)]
pub struct Directory {
    pub users: BTreeMap<u32, Arc<UserRecord>>,
    /// By the token's hash.
    pub bearers: BTreeMap<[u8; 32], BearerRecord>,
}

impl Directory {
    /// Finds a user who may come in: with this key or, without one, by a bearer token.
    pub fn find(&self, id: u32, key: Option<Key>) -> Result<Arc<UserRecord>, ApiError> {
        let Some(user) = self.users.get(&id).filter(|user| key.is_none() || user.key == key) else {
            return Err(ApiError::unauthenticated("this profile has been replaced by a newer one"));
        };
        if user.revoked {
            return Err(ApiError::unauthenticated(format!(
                "the user {} has been revoked",
                user.name
            )));
        }
        Ok(user.clone())
    }
}

/// The user behind a request.
#[derive(Clone, Debug)]
pub struct Caller {
    pub user: Arc<UserRecord>,
    /// The key of the caller's profile. `None` with a bearer token.
    pub key: Option<Key>,
    /// The agent through which the caller says it came. Routes for its transfers start there.
    pub via: Option<HostId>,
}

impl Caller {
    pub fn name(&self) -> &str {
        &self.user.name
    }

    /// Whether the caller may see and control what `owner` submitted.
    pub fn owns(&self, owner: &str) -> bool {
        self.name() == owner || self.user.can(Ability::Admin)
    }
}
