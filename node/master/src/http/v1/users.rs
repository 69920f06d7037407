//! Routes for users, their rights, and the fleet's rules.

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{GrantRequest, NewUser, Page, Rules, UserInfo};
use covey_master_core::ApiError;
use covey_master_core::request::{AddUser, RevokeUser, ShowRules};
use covey_pki::PublicKey;
use data_encoding::HEXLOWER_PERMISSIVE;

use super::approvals::propose;
use crate::credentials;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::paging::Paging;
use crate::http::responses::{Changed, Created};
use covey_master_core::Proposal;

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Json<Page<UserInfo>> {
    let directory = context.leader.directory.borrow().clone();
    let visible = directory
        .users
        .values()
        .filter(|it| it.id == caller.user.id || caller.user.can(Ability::Audit));
    paging.page(visible.map(|user| UserInfo::from(&**user)).collect(), |it| it.name.clone())
}

pub(crate) async fn add(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(NewUser { name, key }): JsonBody<NewUser>,
) -> Result<Created<UserInfo>, HttpError> {
    let key = key.as_deref().map(parse_key).transpose()?;
    let (mut user, order) =
        context.leader.ask(AddUser { caller, name, key: key.map(|it| it.0.into()) }).await?;
    if let Some((order, key)) = order.zip(key) {
        let credentials = credentials::issue(&order, key, context.node.certificates.lifetime)?;
        user.certificate = Some(credentials.certificate().into());
    }
    Ok(Created(user))
}

pub(crate) async fn grant(
    context: Shared,
    Extension(caller): Authenticated,
    Path(user): Path<String>,
    JsonBody(request): JsonBody<GrantRequest>,
) -> Result<Changed<UserInfo>, HttpError> {
    propose(&context, caller, Proposal::Grant { user, request }).await
}

pub(crate) async fn revoke(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<UserInfo> {
    context.answer(RevokeUser { caller, name }).await
}

pub(crate) async fn rules(context: Shared) -> Answer<Rules> {
    context.answer(ShowRules {}).await
}

pub(crate) async fn set_rules(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(rules): JsonBody<Rules>,
) -> Result<Changed<Rules>, HttpError> {
    propose(&context, caller, Proposal::Rules(rules)).await
}

fn parse_key(hex: &str) -> Result<PublicKey, ApiError> {
    let bytes = HEXLOWER_PERMISSIVE.decode(hex.as_bytes()).ok();
    let key = bytes.and_then(|bytes| bytes.try_into().ok()).map(PublicKey);
    key.filter(|key| key.verifier().is_some())
        .ok_or_else(|| ApiError::invalid("key must be an Ed25519 public key, in 64 hex digits"))
}
