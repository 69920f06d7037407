//! Routes that start jobs.

use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use covey_api::{JobKind, JobRequest, RetryRequest, Submitted};
use covey_master_core::request::{AwaitsFacts, Submit};
use covey_master_core::{ApiError, Caller, retry_request};
use covey_spec::EndpointPath;
use covey_types::JobId;
use serde_json::json;

use super::seals::seal_for_caller;
use crate::http::context::{Authenticated, Context, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::openapi::{HandlerInput, Operation};
use crate::http::responses::{Created, Started};

const POLL_FACTS_EVERY: Duration = Duration::from_millis(100);

pub(crate) struct IdempotencyKey(Option<Vec<u8>>);

pub(crate) async fn submit(
    context: Shared,
    Extension(caller): Authenticated,
    key: IdempotencyKey,
    JsonBody(mut request): JsonBody<JobRequest>,
) -> Result<Started, HttpError> {
    let secrets = request.take_secrets()?;
    if secrets.is_some() && request.kind() == JobKind::Flow {
        let message =
            "the master keeps no secret for later steps; a flow's client seals them step by step";
        return Err(ApiError::invalid(message).into());
    }
    wait_for_facts(&context, &request.selection.filters).await?;
    let answer = pass_to_core(&context, caller.clone(), request, key).await?;
    if let Some((id, secrets)) = answer.id.zip(secrets) {
        seal_for_caller(&context.leader, &caller, id, &secrets).await?;
    }
    Ok(Started(answer))
}

/// The retry is a new job of the caller's, with the caller's rights.
pub(crate) async fn retry(
    context: Shared,
    Extension(caller): Authenticated,
    Path(id): Path<JobId>,
    key: IdempotencyKey,
    JsonBody(retry): JsonBody<RetryRequest>,
) -> Result<Created<Submitted>, HttpError> {
    let request = retry_request(&context.store, &caller, id, retry)?;
    Ok(Created(pass_to_core(&context, caller, request, key).await?))
}

async fn pass_to_core(
    context: &Context,
    caller: Caller,
    request: JobRequest,
    IdempotencyKey(idempotency_key): IdempotencyKey,
) -> Result<Submitted, ApiError> {
    let mut upload_error = None;
    if let Some(push) = request.as_push()
        && let Ok(EndpointPath::Master(path)) = push.source_path()
        && let Err(error) = context.uploads(&caller).make_complete(path).await
    {
        upload_error = Some(error.to_string());
    }
    context.leader.ask(Submit { caller, request, idempotency_key, upload_error }).await
}

/// Keeps a filter from leaving out hosts whose facts a new leader has not heard yet.
async fn wait_for_facts(context: &Context, filters: &[String]) -> Result<(), ApiError> {
    while !filters.is_empty() && context.leader.ask(AwaitsFacts { filters: filters.into() }).await?
    {
        tokio::time::sleep(POLL_FACTS_EVERY).await;
    }
    Ok(())
}

impl<S: Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        match parts.headers.get("idempotency-key") {
            // Scripts send an empty key by way of an unset variable, and must not all share one job.
            Some(key) if key.is_empty() => {
                Err(ApiError::invalid("the idempotency key is empty").into())
            }
            key => Ok(Self(key.map(|it| it.as_bytes().into()))),
        }
    }
}

impl HandlerInput for IdempotencyKey {
    fn describe(operation: &mut Operation) {
        operation.takes(json!({
            "name": "Idempotency-Key",
            "in": "header",
            "schema": {"type": "string", "minLength": 1},
            "description": "A repeat with the same key gives the first job.",
        }));
    }
}
