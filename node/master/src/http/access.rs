//! Routes for users, rules, approvals, the CA and the audit log.

use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::{Extension, Json};
use covey_api::{
    AuditHead, AuditRecord, Bearer, BearerRequest, CaState, GrantRequest, NewUser, Page, Pending,
    RetireRequest, Rules, UserInfo,
};
use covey_job::{Ability, JobId};
use serde::Deserialize;
use serde_json::Value;

use super::{Answer, Shared, Who, propose};
use crate::fleet::Failure;
use crate::store::{AUDIT, AUDIT_HEAD, HISTORY, Proposal};

const MAX_PAGE: usize = 1000;

pub(super) async fn users(context: Shared, Extension(caller): Who) -> Json<Page<UserInfo>> {
    let directory = context.directory.borrow();
    let seen = directory
        .users
        .values()
        .filter(|it| it.id == caller.user.id || caller.user.can(Ability::Audit));
    Json(Page { items: seen.map(|user| user.describe()).collect(), next: None })
}

pub(super) async fn add_user(
    context: Shared,
    Extension(caller): Who,
    Json(user): Json<NewUser>,
) -> Result<(StatusCode, Json<UserInfo>), Failure> {
    let user = context.mailbox.write(move |fleet| fleet.add_user(&caller, user)).await?;
    Ok((StatusCode::CREATED, Json(user)))
}

pub(super) async fn grant(
    context: Shared,
    caller: Who,
    Path(user): Path<String>,
    Json(request): Json<GrantRequest>,
) -> Answer<Value> {
    propose(context, caller, Proposal::Grant { user, request }).await
}

pub(super) async fn revoke(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<UserInfo> {
    context.mailbox.write(move |fleet| fleet.revoke_user(&caller, &name)).await.map(Json)
}

pub(super) async fn create_bearer(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
    Json(request): Json<BearerRequest>,
) -> Result<(StatusCode, Json<Bearer>), Failure> {
    let bearer =
        context.mailbox.write(move |fleet| fleet.create_bearer(&caller, &name, request)).await?;
    Ok((StatusCode::CREATED, Json(bearer)))
}

pub(super) async fn rules(context: Shared) -> Answer<Rules> {
    context.mailbox.read(|fleet| Ok(fleet.rules())).await.map(Json)
}

pub(super) async fn set_rules(
    context: Shared,
    caller: Who,
    Json(rules): Json<Rules>,
) -> Answer<Value> {
    propose(context, caller, Proposal::Rules(rules)).await
}

pub(super) async fn pending(context: Shared, Extension(caller): Who) -> Answer<Page<Pending>> {
    let items = context.mailbox.read(move |fleet| fleet.pending(&caller)).await?;
    Ok(Json(Page { items, next: None }))
}

pub(super) async fn approve(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    context.mailbox.write(move |fleet| fleet.approve(&caller, id)).await.map(Json)
}

pub(super) async fn reject(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    context.mailbox.write(move |fleet| fleet.reject(&caller, id)).await.map(Json)
}

pub(super) async fn ca(context: Shared) -> Answer<CaState> {
    context.mailbox.read(|fleet| Ok(fleet.describe_ca())).await.map(Json)
}

pub(super) async fn rotate_ca(context: Shared, Extension(caller): Who) -> Answer<CaState> {
    context.mailbox.write(move |fleet| fleet.rotate_ca(&caller)).await.map(Json)
}

pub(super) async fn retire_ca(
    context: Shared,
    Extension(caller): Who,
    Json(request): Json<RetireRequest>,
) -> Answer<CaState> {
    let laggard = context.master.find_laggard().await?;
    context.mailbox.write(move |fleet| fleet.retire_ca(&caller, request, laggard)).await.map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditQuery {
    #[serde(default)]
    after: u64,
    limit: Option<usize>,
}

/// Oldest first.
pub(super) async fn audit(
    context: Shared,
    Query(query): Query<AuditQuery>,
) -> Answer<Page<AuditRecord>> {
    let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    // Waits for the records of all that was asked before this.
    context.mailbox.write(|_| Ok(())).await?;
    // Past the forgotten rows, whose tombstones a scan would walk.
    let base = context.state.get(HISTORY, ())?.unwrap_or_default().audit_base;
    let records =
        context.state.up_from(AUDIT, query.after.max(base.records).saturating_add(1)).take(limit);
    let mut items = records.collect::<anyhow::Result<Vec<_>>>()?;
    if let Some(first) =
        items.first_mut().filter(|it| base.records > 0 && it.number == base.records + 1)
    {
        first.previous = Some(base.hash);
    }
    let next = items.get(limit - 1).map(|last| last.number.to_string());
    Ok(Json(Page { items, next }))
}

pub(super) async fn audit_head(context: Shared) -> Answer<AuditHead> {
    context.mailbox.write(|_| Ok(())).await?;
    Ok(Json(context.state.get(AUDIT_HEAD, ())?.unwrap_or_default()))
}
