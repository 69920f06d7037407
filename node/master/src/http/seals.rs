//! Routes by which a submitter seals a job's secrets; and the sealing for one who has sent them plain.

use axum::extract::Path;
use axum::{Extension, Json};
use covey_api::{Recipients, SealBatch};
use covey_spec::JobSecrets;
use covey_types::JobId;

use super::body::Given;
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::{Caller, Mailbox};

pub(super) async fn recipients(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Recipients> {
    exchange(&context.mailbox, caller, id, None).await.map(Json)
}

pub(super) async fn deliver(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
    Given(batch): Given<SealBatch>,
) -> Answer<Recipients> {
    exchange(&context.mailbox, caller, id, Some(batch)).await.map(Json)
}

pub(super) async fn seal_for(
    mailbox: &Mailbox,
    caller: &Caller,
    id: JobId,
    secrets: &JobSecrets,
) -> Result<(), Failure> {
    let mut batch = None;
    loop {
        let recipients = exchange(mailbox, caller.clone(), id, batch).await?;
        batch = tokio::task::block_in_place(|| covey_api::seal_secrets(secrets, &recipients));
        if batch.is_none() {
            return Ok(());
        }
    }
}

async fn exchange(
    mailbox: &Mailbox,
    caller: Caller,
    id: JobId,
    batch: Option<SealBatch>,
) -> Result<Recipients, Failure> {
    mailbox.write(move |fleet| fleet.exchange_seals(&caller, id, batch)).await
}
