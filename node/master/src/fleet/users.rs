//! Users and their rights.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use covey_access::{Ability, Right, Scope};
use covey_api::{GrantRequest, NewUser, UserInfo};
use covey_hosts::check_name;
use covey_pki::{Authority, Principal, PublicKey, SecretKey};
use covey_report::Status;
use covey_rollout::StopReason;
use covey_types::{HostId, Key};
use data_encoding::HEXLOWER_PERMISSIVE;

use super::{Failure, Fleet};
use crate::founding::ADMIN;
use crate::store::{BEARERS, BearerRecord, CLUSTER_META, RULES, USERS, UserRecord};

/// Each is worked out for every request.
const MAX_RIGHTS: usize = 100;

/// Who may use the API. The server reads it without asking the fleet.
#[derive(Default)]
pub(crate) struct Directory {
    pub(crate) users: BTreeMap<u32, Arc<UserRecord>>,
    /// By the token's hash.
    pub(crate) bearers: HashMap<blake3::Hash, BearerRecord>,
    /// What clients are told of the masters, in a fleet that has had more than one.
    pub(crate) masters: Option<axum::http::HeaderValue>,
}

/// The user behind a request.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) user: Arc<UserRecord>,
    /// `None` with a bearer token.
    pub(crate) key: Option<PublicKey>,
    /// The agent that it says it has come in by. Routes for its transfers start there.
    pub(crate) via: Option<HostId>,
}

impl Directory {
    /// A user who may come in: with this key, or else with a bearer token.
    pub(crate) fn find(&self, id: u32, key: Option<PublicKey>) -> Result<Arc<UserRecord>, Failure> {
        let holds = |user: &&Arc<UserRecord>| key.is_none_or(|key| user.key == Some(key.0.into()));
        match self.users.get(&id).filter(holds) {
            None => Err("this profile has been replaced by a newer one".into()),
            Some(user) if user.revoked => Err(format!("the user {} has been revoked", user.name)),
            Some(user) => Ok(user.clone()),
        }
        .map_err(Failure::Stranger)
    }
}

impl UserRecord {
    /// Anywhere at all.
    pub(crate) fn can(&self, ability: Ability) -> bool {
        let allows =
            |right: &Right| right.can.contains(&ability) || right.can.contains(&Ability::Admin);
        !self.revoked && self.rights.iter().any(allows)
    }

    pub(crate) fn describe(&self) -> UserInfo {
        let Self { name, rights, limits, revoked, .. } = self.clone();
        UserInfo { name, rights, limits, revoked, certificate: None }
    }
}

impl Caller {
    pub(crate) fn name(&self) -> &str {
        &self.user.name
    }

    /// Whether this one may see and steer a job that `owner` submitted.
    pub(crate) fn owns(&self, owner: &str) -> bool {
        self.name() == owner || self.user.can(Ability::Admin)
    }
}

impl Fleet {
    pub(super) fn load_users(&mut self) -> anyhow::Result<()> {
        let users = self.state.all(USERS).map(|user| user.map(|user| (user.id, Arc::new(user))));
        let bearers = self.state.all(BEARERS).map(|it| it.map(|it| ((*it.hash).into(), it)));
        let (users, bearers) =
            (users.collect::<Result<_, _>>()?, bearers.collect::<Result<_, _>>()?);
        self.directory.send_replace(Directory { users, bearers, masters: None });
        if self.directory.borrow().users.is_empty() {
            self.appoint_admin(&SecretKey::from_pem(&self.cluster_meta.admin_key)?);
        }
        Ok(())
    }

    /// Shuts out every copy of `admin.toml`, and lets the new one act alone.
    pub(crate) fn reset_admin(&mut self) {
        const DONE: &str =
            "made a new admin.toml, shut out the old, and turned approve_changes off";
        let key = SecretKey::generate();
        (self.cluster_meta.admin_key, self.rules.approve_changes) = (key.to_pem(), false);
        self.staged.extend([CLUSTER_META.put((), &self.cluster_meta), RULES.put((), &self.rules)]);
        self.forget_bearers(|bearer| bearer.user == ADMIN.0);
        self.drop_proposals_of(ADMIN.1);
        self.appoint_admin(&key);
        self.audit("the master", "user", None, DONE);
        tracing::warn!("{DONE}");
    }

    fn appoint_admin(&mut self, key: &SecretKey) {
        let rights = vec![Right { can: [Ability::Admin].into(), ..Right::default() }];
        let (name, key) = (ADMIN.1.into(), Some(Key::new(key.public().0)));
        self.save_user(UserRecord { id: ADMIN.0, name, key, rights, ..UserRecord::default() });
    }

    pub(crate) fn add_user(
        &mut self,
        caller: &Caller,
        NewUser { name, key }: NewUser,
    ) -> Result<UserInfo, Failure> {
        check_name("user name", &name).map_err(Failure::invalid)?;
        // The audit log and past jobs know users by name.
        if let Ok(known) = self.user_named(&name) {
            let was = if known.revoked {
                "was revoked, and a name is never used again"
            } else {
                "already exists"
            };
            return Err(Failure::Conflict(format!("the user {} {was}", known.name)));
        }
        let key = key.map(|hex| read_key(&hex)).transpose()?;
        let id = self.directory.borrow().users.last_key_value().map_or(1, |(last, _)| last + 1);
        let issue = |key| {
            self.cluster_meta.authority.issue(
                Principal::User(id),
                &name,
                key,
                Authority::LONG,
                covey_base::wall_time(),
            )
        };
        let certificate = key.map(issue).transpose()?.map(|it| it.certificate().into());
        self.audit(caller.name(), "user", None, &format!("added {name}"));
        let user =
            UserRecord { id, name, key: key.map(|key| Key::new(key.0)), ..UserRecord::default() };
        Ok(UserInfo { certificate, ..self.save_user(user) })
    }

    pub(crate) fn grant(
        &mut self,
        actor: &str,
        name: &str,
        request: GrantRequest,
    ) -> Result<UserInfo, Failure> {
        let GrantRequest { right, replace, max_tasks, max_rate, needs_approval, dry_run } = request;
        right.iter().try_for_each(Right::check).map_err(Failure::invalid)?;
        let hosts = right.iter().filter_map(|right| right.hosts.as_ref());
        hosts
            .map(|set| self.inventory.granted(set))
            .try_for_each(|it| it.map(drop))
            .map_err(|error| Failure::Invalid(error.to_string()))?;
        let mut user = match self.live_user(name) {
            Err(Failure::NotFound(_)) if dry_run => {
                UserRecord { name: name.into(), ..UserRecord::default() }
            }
            user => user?,
        };
        user.rights.retain(|old| !replace && Some(old) != right.as_ref());
        user.rights.extend(right);
        if user.rights.len() > MAX_RIGHTS {
            return Err(Failure::Invalid(format!("a user can have at most {MAX_RIGHTS} rights")));
        }
        let limits = &mut user.limits;
        limits.max_tasks = max_tasks.or(limits.max_tasks).filter(|&most| most > 0);
        limits.max_rate = max_rate.or(limits.max_rate).filter(|&most| most > 0);
        limits.needs_approval = needs_approval.unwrap_or(limits.needs_approval);
        self.keep_an_admin(&user)?;
        if dry_run {
            return Ok(user.describe());
        }
        self.audit(actor, "user", None, &format!("granted {}", serde_json::json!(user.describe())));
        Ok(self.save_user(user))
    }

    /// It never waits for approval, and cancels the user's jobs.
    pub(crate) fn revoke_user(&mut self, caller: &Caller, name: &str) -> Result<UserInfo, Failure> {
        let user = UserRecord { revoked: true, ..UserRecord::clone(&*self.user_named(name)?) };
        self.keep_an_admin(&user)?;
        self.forget_bearers(|bearer| bearer.user == user.id);
        self.drop_proposals_of(&user.name);
        let error = format!("{} was revoked by {}", user.name, caller.name());
        let jobs = self.jobs.iter().filter(|(_, job)| job.record.user == user.name);
        for id in Vec::from_iter(jobs.map(|(&id, _)| id)) {
            self.halt(
                id,
                StopReason { status: Status::Cancelled, error: error.clone(), discard: false },
            );
        }
        let flows = self.flows.values().filter(|flow| flow.record.user == user.name);
        for id in Vec::from_iter(flows.map(|flow| flow.record.id)) {
            self.stop_flow(id, covey_flow::StopLevel::Kill, &error);
        }
        self.pause_schedules_of(&user.name);
        self.audit(caller.name(), "user", None, &format!("revoked {}", user.name));
        Ok(self.save_user(user))
    }

    pub(crate) fn scope<'a>(&self, caller: &'a Caller) -> Scope<'a> {
        Scope::new(&caller.user.rights, &self.inventory)
    }

    pub(crate) fn live_user(&self, name: &str) -> Result<UserRecord, Failure> {
        match self.user_named(name)? {
            user if user.revoked => {
                Err(Failure::Conflict(format!("the user {name} has been revoked")))
            }
            user => Ok(UserRecord::clone(&user)),
        }
    }

    fn user_named(&self, name: &str) -> Result<Arc<UserRecord>, Failure> {
        let found = self
            .directory
            .borrow()
            .users
            .values()
            .find(|it| it.name.eq_ignore_ascii_case(name))
            .cloned();
        found.ok_or_else(|| Failure::NotFound(format!("there is no user named {name}")))
    }

    fn keep_an_admin(&self, changed: &UserRecord) -> Result<(), Failure> {
        let directory = self.directory.borrow();
        let others =
            directory.users.values().map(|user| &**user).filter(|user| user.id != changed.id);
        match others.chain([changed]).any(|user| user.can(Ability::Admin)) {
            true => Ok(()),
            false => Err(Failure::Conflict(format!(
                "{} is the last admin; make another first",
                changed.name
            ))),
        }
    }

    fn save_user(&mut self, user: UserRecord) -> UserInfo {
        let info = user.describe();
        self.staged.push(USERS.put(user.id, &user));
        self.directory.send_modify(|directory| _ = directory.users.insert(user.id, user.into()));
        info
    }
}

fn read_key(hex: &str) -> Result<PublicKey, Failure> {
    let bytes = HEXLOWER_PERMISSIVE.decode(hex.as_bytes()).ok();
    let key = bytes
        .and_then(|bytes| bytes.try_into().ok())
        .map(PublicKey)
        .filter(|key| key.verifier().is_some());
    key.ok_or_else(|| {
        Failure::Invalid("key must be an Ed25519 public key, in 64 hex digits".into())
    })
}
