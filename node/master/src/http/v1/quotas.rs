//! Routes for users' quotas.

use axum::Extension;
use axum::extract::Path;
use covey_api::{QuotaInfo, QuotaRequest};
use covey_master_core::request::ListQuotas;
use covey_master_core::{ApiError, Proposal};

use super::approvals::propose;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Changed;

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
) -> Answer<Vec<QuotaInfo>> {
    context.answer(ListQuotas { caller }).await
}

pub(crate) async fn set(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<QuotaRequest>,
) -> Result<Changed<QuotaInfo>, HttpError> {
    propose(&context, caller, Proposal::Quota(request)).await
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path((user, priority)): Path<(String, String)>,
) -> Result<Changed<QuotaInfo>, HttpError> {
    let priority = priority.parse().map_err(ApiError::invalid)?;
    propose(&context, caller, Proposal::RemoveQuota { user, priority }).await
}
