//! Adds and revokes users, and makes their bearer tokens.

use covey_access::Ability;
use covey_api_types::UserInfo;
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_types::Key;

use crate::access::NewBearer;
use crate::api::request::{AddUser, CreateBearer, OpenSession};
use crate::api::{AuditAction, Caller, CertificateOrder, IssuedToken, Subject};
use crate::context::Context;
use crate::error::{ApiError, seconds_to_ms};
use crate::store::{ADMIN_ID, ADMIN_NAME, BearerPurpose, UserRecord};
use crate::subsystems::Subsystems;
use crate::text::THE_MASTER;

const DEFAULT_BEARER_MS: u64 = 30 * 86_400_000;
const LOGIN_MS: u64 = 600_000;
const SESSION_MS: u64 = 12 * 3_600_000;

pub(super) fn add_user(
    state: &mut Subsystems,
    cx: &mut Context,
    request: AddUser,
) -> Result<(UserInfo, Option<CertificateOrder>), ApiError> {
    let AddUser { caller, name, key } = request;
    let user = state.access.users.add(cx, name, key)?;
    cx.audit(caller.name(), AuditAction::User, None, &format!("added {}", user.name));
    let order =
        key.map(|_| state.cluster.order_certificate(cx, Subject::User(user.id), &user.name));
    Ok((UserInfo::from(&*user), order))
}

/// A revocation never waits for approval, and stops all that the user has running, proposed or scheduled.
pub(super) fn revoke_user(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
) -> Result<UserInfo, ApiError> {
    let user = state.access.users.revoke(cx, name)?;
    state.proposals.remove_all_of(cx, &user.name);
    state.schedules.pause_all_of(cx, &user.name);
    state.syncs.pause_all_of(cx, &user.name);
    let error = format!("{} was revoked by {}", user.name, caller.name());
    for id in Vec::from_iter(state.jobs.of_user(&user.name).map(|job| job.record().id)) {
        state.jobs.stop(cx, &state.hosts, id, StopReason::cancelled(Reason::Revoked, &error));
    }
    for id in Vec::from_iter(state.flows.of_user(&user.name)) {
        state.flows.kill(cx, id, &error);
    }
    cx.audit(caller.name(), AuditAction::User, None, &format!("revoked {}", user.name));
    Ok(UserInfo::from(&*user))
}

/// Shuts out every copy of `admin.toml`, and lets the new one act alone.
pub(super) fn reset_admin(
    state: &mut Subsystems,
    cx: &mut Context,
    key_pem: String,
    public_key: Key,
) {
    const DONE: &str = "made a new admin.toml, shut out the old, and turned approve_changes off";
    state.cluster.set_admin_key(cx, key_pem);
    state.access.rules.stop_approving_changes(cx);
    state.access.users.forget_bearers_of(cx, ADMIN_ID);
    state.access.users.save(cx, UserRecord::admin(public_key));
    state.proposals.remove_all_of(cx, ADMIN_NAME);
    cx.audit(THE_MASTER, AuditAction::User, None, DONE);
    tracing::warn!("{DONE}");
}

pub(super) fn create_bearer(
    state: &mut Subsystems,
    cx: &mut Context,
    request: CreateBearer,
) -> Result<IssuedToken, ApiError> {
    let CreateBearer { caller, user, request, token } = request;
    check_has_profile(&caller)?;
    if !caller.name().eq_ignore_ascii_case(&user) {
        if !caller.user.can(Ability::Admin) {
            return Err(ApiError::forbidden("only an admin can make another user's token"));
        }
        let rules = state.access.rules.get();
        let needs_approvals = rules.approve_changes || rules.approve_above.is_some();
        if needs_approvals && state.access.users.active(&user)?.can(Ability::Approve) {
            return Err(ApiError::forbidden(
                "this fleet needs a second person, so that user must make their own token",
            ));
        }
    }
    let to_ms = |seconds| seconds_to_ms("a token's lifetime (ttl_seconds)", seconds, 0.001);
    let lifetime_ms = request.ttl_seconds.map_or(Ok(DEFAULT_BEARER_MS), to_ms)?;
    state.access.users.issue_bearer(
        cx,
        &caller,
        &user,
        NewBearer { hash: token, purpose: BearerPurpose::Api, lifetime_ms },
    )
}

pub(super) fn create_login(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    token: blake3::Hash,
) -> Result<IssuedToken, ApiError> {
    check_has_profile(caller)?;
    let login = NewBearer { hash: token, purpose: BearerPurpose::Login, lifetime_ms: LOGIN_MS };
    state.access.users.issue_bearer(cx, caller, caller.name(), login)
}

pub(super) fn open_session(
    state: &mut Subsystems,
    cx: &mut Context,
    request: OpenSession,
) -> Result<IssuedToken, ApiError> {
    let OpenSession { caller, login, token } = request;
    if !state.access.users.spend_bearer(cx, login, BearerPurpose::Login) {
        return Err(ApiError::unauthenticated("the link has been used"));
    }
    let session =
        NewBearer { hash: token, purpose: BearerPurpose::Session, lifetime_ms: SESSION_MS };
    state.access.users.issue_bearer(cx, &caller, caller.name(), session)
}

pub(super) fn close_session(
    state: &mut Subsystems,
    cx: &mut Context,
    session: blake3::Hash,
) -> Result<(), ApiError> {
    if !state.access.users.spend_bearer(cx, session, BearerPurpose::Session) {
        return Err(ApiError::forbidden("this is no session of the console"));
    }
    Ok(())
}

/// If a bearer token could make another, one that had leaked could be renewed for ever.
fn check_has_profile(caller: &Caller) -> Result<(), ApiError> {
    match caller.key {
        Some(_) => Ok(()),
        None => Err(ApiError::forbidden("a bearer token cannot make another; use a profile")),
    }
}
