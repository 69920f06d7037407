//! Routes for stored secrets. Each user has their own, and no route gives a value back.

use axum::Extension;
use axum::extract::Path;
use covey_api::{SecretInfo, SecretRequest, SecretSet};
use covey_master_core::request::{ListSecrets, RemoveSecret, SetSecret};

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::json_body::JsonBody;

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
) -> Answer<Vec<SecretInfo>> {
    context.answer(ListSecrets { caller }).await
}

pub(crate) async fn set(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<SecretRequest>,
) -> Answer<SecretSet> {
    context.answer(SetSecret { caller, name, value: request.value }).await
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<SecretInfo> {
    context.answer(RemoveSecret { caller, name }).await
}
