//! Routes for the files that the master holds: a user's uploads, and what their pulls have brought.

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{FileInfo, Page};
use covey_master_core::ApiError;
use covey_master_core::request::{ForgetUploads, RecordUpload};
use covey_report::ProblemCode;
use covey_types::{JobId, parse_mode};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;
use tokio_util::io::ReaderStream;

use crate::blob_store;
use crate::http::context::{Answer, Authenticated, Context, Shared};
use crate::http::error::HttpError;
use crate::http::paging::Paging;
use crate::http::responses::{Created, Download};

const READ_BYTES: usize = 256 << 10;
const DEFAULT_MODE: u16 = 0o644;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UploadQuery {
    /// The file's mode in octal, up to 777. The default is 644.
    mode: Option<String>,
    /// The body is an archive of this kind, and the path names the folder that it fills.
    unpack: Option<ArchiveKind>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ArchiveKind {
    Tar,
}

impl UploadQuery {
    fn mode(&self) -> Result<u32, ApiError> {
        match self.mode.as_deref().map(parse_mode).transpose().map_err(ApiError::invalid)? {
            Some(_) if self.unpack.is_some() => {
                Err(ApiError::invalid("a tar has its own modes, and takes no mode"))
            }
            Some(mode) if mode & !0o377 != 0o400 => Err(ApiError::invalid(
                "an upload's mode must be from 400 to 777; for any other, give the push a mode",
            )),
            mode => Ok(mode.unwrap_or(DEFAULT_MODE).into()),
        }
    }
}

pub(crate) async fn upload(
    context: Shared,
    Extension(caller): Authenticated,
    Path(path): Path<String>,
    Query(query): Query<UploadQuery>,
    body: Body,
) -> Result<Created<FileInfo>, HttpError> {
    blob_store::check_path(&path)?;
    let mode = query.mode()?;
    let blob_store = &context.node.blob_store;
    let mut upload = blob_store.begin_upload()?;
    let mut body = body.into_data_stream();
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| ApiError::invalid(format!("the upload broke off: {error}")))?;
        block_in_place(|| upload.write(&bytes))?;
    }
    let user = caller.user.id;
    let file = match query.unpack {
        None => block_in_place(|| blob_store.end_upload(user, &path, mode, upload))?,
        Some(ArchiveKind::Tar) => {
            let folder = block_in_place(|| blob_store.end_tar_upload(user, &path, upload))?;
            let replaced = context.node.upload_ledger().records_at(user, &path)?;
            let uploads = replaced.into_iter().map(|it| (it.user, it.path)).collect();
            context.leader.ask(ForgetUploads { uploads }).await?;
            folder
        }
    };
    let hash = file.blake3.as_deref().unwrap_or_default();
    let detail = format!("uploaded {} bytes, {hash}: {path}", file.size_bytes);
    context.leader.ask(RecordUpload { caller, path, detail }).await?;
    Ok(Created(file))
}

pub(crate) async fn uploads(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Json<Page<FileInfo>> {
    let files = block_in_place(|| context.node.blob_store.uploads(caller.user.id));
    paging.page(files, |it| it.path.clone())
}

pub(crate) async fn remove_upload(
    context: Shared,
    Extension(caller): Authenticated,
    Path(path): Path<String>,
) -> Answer<FileInfo> {
    let records = context.node.upload_ledger().records_at(caller.user.id, &path)?;
    let removed =
        match block_in_place(|| context.node.blob_store.remove_upload(caller.user.id, &path)) {
            // The upload's files are all on a master that no longer leads.
            Err(error) if error.code() == ProblemCode::NotFound && !records.is_empty() => {
                FileInfo { path, size_bytes: 0, blake3: None }
            }
            removed => removed?,
        };
    let uploads = records.into_iter().map(|it| (it.user, it.path)).collect();
    context.leader.ask(ForgetUploads { uploads }).await?;
    Ok(Json(removed))
}

pub(crate) async fn pulled(
    context: Shared,
    Path(id): Path<JobId>,
    Query(paging): Query<Paging>,
) -> Answer<Page<FileInfo>> {
    check_ended(&context, id)?;
    let files = block_in_place(|| context.node.blob_store.pulled(id))?;
    Ok(paging.page(files, |it| it.path.clone()))
}

pub(crate) async fn download(
    context: Shared,
    Path((id, path)): Path<(JobId, String)>,
) -> Result<Download, HttpError> {
    let file = tokio::fs::File::from_std(context.node.blob_store.open_pulled(id, &path)?);
    Ok(Download(Body::from_stream(ReaderStream::with_capacity(file, READ_BYTES))))
}

pub(crate) async fn remove_pulled(context: Shared, Path(id): Path<JobId>) -> Answer<()> {
    check_ended(&context, id)?;
    block_in_place(|| context.node.blob_store.remove_pulled(id))?;
    Ok(Json(()))
}

/// Until a pull has ended, its folder also holds files that are on their way.
fn check_ended(context: &Context, id: JobId) -> Result<(), ApiError> {
    if !context.store.job(id)?.has_ended() {
        return Err(ApiError::conflict(format!("job {id} is still running")));
    }
    Ok(())
}
