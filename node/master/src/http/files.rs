//! Routes for the files that the master holds: a user's uploads, and what their pulls have brought.

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{FileInfo, Page};
use covey_types::JobId;
use futures_util::StreamExt;
use tokio::task::block_in_place;
use tokio_util::io::ReaderStream;

use super::answers::{Created, Download};
use super::paging::Paging;
use super::{Answer, Shared, Who};
use crate::fleet::Fleet;
use crate::{Failure, blob_store};

const READ_BYTES: usize = 256 << 10;

pub(super) async fn upload(
    context: Shared,
    Extension(caller): Who,
    Path(path): Path<String>,
    body: Body,
) -> Result<Created<FileInfo>, Failure> {
    blob_store::checked(&path)?;
    let (mut upload, mut body) =
        (context.master.blob_store.begin_upload()?, body.into_data_stream());
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| Failure::Invalid(format!("the upload broke off: {error}")))?;
        block_in_place(|| upload.write(&bytes))?;
    }
    let file =
        block_in_place(|| context.master.blob_store.end_upload(caller.user.id, &path, upload))?;
    let detail = format!(
        "uploaded {} bytes, {}: {path}",
        file.size_bytes,
        file.blake3.as_deref().unwrap_or_default()
    );
    let record = context.master.record_upload(caller.user.id, &path);
    let commit = move |fleet: &mut Fleet| {
        fleet.stage([record]);
        fleet.audit(caller.name(), "submit", None, &detail);
    };
    context.mailbox.change(commit).await?;
    Ok(Created(file))
}

pub(super) async fn uploads(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Json<Page<FileInfo>> {
    paging.page(block_in_place(|| context.master.blob_store.uploads(caller.user.id)), |it| {
        it.path.clone()
    })
}

pub(super) async fn remove_upload(
    context: Shared,
    Extension(caller): Who,
    Path(path): Path<String>,
) -> Answer<FileInfo> {
    let records = context.master.forget_uploads(caller.user.id, &path)?;
    let removed =
        match block_in_place(|| context.master.blob_store.remove_upload(caller.user.id, &path)) {
            // Its files are all on a master that no longer leads.
            Err(Failure::NotFound(_)) if !records.is_empty() => {
                FileInfo { path, size_bytes: 0, blake3: None }
            }
            removed => removed?,
        };
    context.mailbox.change(|fleet| fleet.stage(records)).await?;
    Ok(Json(removed))
}

pub(super) async fn pulled(
    context: Shared,
    Path(id): Path<JobId>,
    Query(paging): Query<Paging>,
) -> Answer<Page<FileInfo>> {
    check_ended(&context, id)?;
    Ok(paging.page(block_in_place(|| context.master.blob_store.pulled(id))?, |it| it.path.clone()))
}

pub(super) async fn download(
    context: Shared,
    Path((id, path)): Path<(JobId, String)>,
) -> Result<Download, Failure> {
    let file = context.master.blob_store.open_pulled(id, &path)?;
    Ok(Download(Body::from_stream(ReaderStream::with_capacity(
        tokio::fs::File::from_std(file),
        READ_BYTES,
    ))))
}

pub(super) async fn remove_pulled(context: Shared, Path(id): Path<JobId>) -> Answer<()> {
    check_ended(&context, id)?;
    block_in_place(|| context.master.blob_store.remove_pulled(id)).map(Json)
}

/// Until then, its folder also holds files that are on their way.
fn check_ended(context: &Shared, id: JobId) -> Result<(), Failure> {
    context
        .state
        .job(id)?
        .summary
        .map(drop)
        .ok_or_else(|| Failure::Conflict(format!("job {id} is still running")))
}
