//! Routes for users, rules, approvals, the CA and the audit log.

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{
    AuditHead, AuditRecord, Bearer, BearerRequest, CaState, GrantRequest, NewUser, Page,
    RetireRequest, Rules, UserInfo,
};
use covey_types::JobId;
use schemars::JsonSchema;
use serde::Deserialize;

use super::answers::{Changed, Created};
use super::body::Given;
use super::paging::Paging;
use super::{Answer, Shared, Who, propose};
use crate::Failure;
use crate::store::{AUDIT, AUDIT_HEAD, HISTORY, Proposal};

const MAX_PAGE: usize = 1000;
/// A page ends after this many records, however few of them are wanted.
const MAX_LOOKED_AT: usize = 20_000;

pub(super) async fn users(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Json<Page<UserInfo>> {
    let directory = context.directory.borrow();
    let seen = directory
        .users
        .values()
        .filter(|it| it.id == caller.user.id || caller.user.can(Ability::Audit));
    paging.page(seen.map(|user| user.describe()).collect(), |it| it.name.clone())
}

pub(super) async fn add_user(
    context: Shared,
    Extension(caller): Who,
    Given(user): Given<NewUser>,
) -> Result<Created<UserInfo>, Failure> {
    let user = context.mailbox.write(move |fleet| fleet.add_user(&caller, user)).await?;
    Ok(Created(user))
}

pub(super) async fn grant(
    context: Shared,
    caller: Who,
    Path(user): Path<String>,
    Given(request): Given<GrantRequest>,
) -> Result<Changed<UserInfo>, Failure> {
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
    Given(request): Given<BearerRequest>,
) -> Result<Created<Bearer>, Failure> {
    let bearer =
        context.mailbox.write(move |fleet| fleet.create_bearer(&caller, &name, request)).await?;
    Ok(Created(bearer))
}

pub(super) async fn rules(context: Shared) -> Answer<Rules> {
    context.mailbox.read(|fleet| Ok(fleet.rules())).await.map(Json)
}

pub(super) async fn set_rules(
    context: Shared,
    caller: Who,
    Given(rules): Given<Rules>,
) -> Result<Changed<Rules>, Failure> {
    propose(context, caller, Proposal::Rules(rules)).await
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
    Given(request): Given<RetireRequest>,
) -> Answer<CaState> {
    let laggard = context.master.find_laggard().await?;
    context.mailbox.write(move |fleet| fleet.retire_ca(&caller, request, laggard)).await.map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditQuery {
    /// Only the records that come after the one with this number, in the page's order.
    after: Option<u64>,
    /// At most 1,000, which is the default.
    limit: Option<usize>,
    #[serde(default)]
    newest_first: bool,
    /// A user or a host. `host web1` is only the host.
    actor: Option<String>,
    action: Option<String>,
    job: Option<JobId>,
    /// Only those with this text in their actor or detail.
    search: Option<String>,
}

impl AuditQuery {
    fn wants(&self, record: &AuditRecord) -> bool {
        let name = record.actor.strip_prefix("host ").unwrap_or(&record.actor);
        self.actor.as_ref().is_none_or(|it| *it == record.actor || it == name)
            && self.action.as_ref().is_none_or(|it| *it == record.action)
            && self.job.is_none_or(|it| Some(it) == record.job)
            && self
                .search
                .as_ref()
                .is_none_or(|it| record.actor.contains(it) || record.detail.contains(it))
    }
}

pub(super) async fn audit(
    context: Shared,
    Query(query): Query<AuditQuery>,
) -> Answer<Page<AuditRecord>> {
    let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    // Waits for the records of all that was asked before this.
    context.mailbox.write(|_| Ok(())).await?;
    // Past the forgotten rows, whose tombstones a scan would walk.
    let base = context.state.get(HISTORY, ())?.unwrap_or_default().audit_base;
    let records: Box<dyn Iterator<Item = _>> = match query.newest_first {
        true => Box::new(
            context.state.down_from(AUDIT, query.after.map_or(u64::MAX, |it| it.saturating_sub(1))),
        ),
        false => Box::new(
            context
                .state
                .up_from(AUDIT, query.after.unwrap_or(0).max(base.records).saturating_add(1)),
        ),
    };
    let (mut items, mut next) = (Vec::new(), None);
    for (looked_at, record) in (1..).zip(records) {
        let record = record?;
        let number = record.number;
        items.extend(query.wants(&record).then_some(record));
        if items.len() == limit || looked_at == MAX_LOOKED_AT {
            next = Some(number.to_string());
            break;
        }
    }
    if let Some(first) =
        items.first_mut().filter(|it| base.records > 0 && it.number == base.records + 1)
    {
        first.previous = Some(base.hash);
    }

    Ok(Json(Page { items, next }))
}

pub(super) async fn audit_head(context: Shared) -> Answer<AuditHead> {
    context.mailbox.write(|_| Ok(())).await?;
    Ok(Json(context.state.get(AUDIT_HEAD, ())?.unwrap_or_default()))
}
