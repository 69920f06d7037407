//! Routes by which a submitter seals a job's secrets to its hosts.

use axum::Extension;
use axum::extract::Path;
use covey_api::{Recipients, SealBatch};
use covey_master_core::request::ExchangeSeals;
use covey_master_core::{ApiError, Caller};
use covey_pki::Sealer;
use covey_spec::JobSecrets;
use covey_types::JobId;
use tokio::task::block_in_place;

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::json_body::JsonBody;
use crate::leader::Leader;

pub(crate) async fn recipients(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
) -> Answer<Recipients> {
    context.answer(ExchangeSeals { caller, job, batch: None }).await
}

pub(crate) async fn deliver(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
    JsonBody(batch): JsonBody<SealBatch>,
) -> Answer<Recipients> {
    if batch.seals.iter().any(|it| it.seal.0.len() != Sealer::SEAL_BYTES) {
        return Err(ApiError::invalid("a seal has the wrong length").into());
    }
    context.answer(ExchangeSeals { caller, job, batch: Some(batch) }).await
}

/// Does the sealing for a submitter who has sent the secrets plain.
pub(super) async fn seal_for_caller(
    leader: &Leader,
    caller: &Caller,
    job: JobId,
    secrets: &JobSecrets,
) -> Result<(), ApiError> {
    let mut batch = None;
    loop {
        let recipients = leader.ask(ExchangeSeals { caller: caller.clone(), job, batch }).await?;
        batch = block_in_place(|| covey_api::seal_secrets(secrets, &recipients));
        if batch.is_none() {
            return Ok(());
        }
    }
}
