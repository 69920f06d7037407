//! Routes for the files that the master holds: a user's uploads, and what their pulls have brought.

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{FileInfo, Page};
use covey_master_core::ApiError;

use covey_types::{JobId, parse_mode};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;
use tokio_util::io::ReaderStream;

use crate::blob_store::{self, Contents, Upload};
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
pub(super) enum ArchiveKind {
    Tar,
}

/// What a body is, by the `mode` and `unpack` of its request. `name` is for a file.
pub(super) fn contents_of<'a>(
    name: &'a str,
    mode: Option<&str>,
    unpack: Option<ArchiveKind>,
) -> Result<Contents<'a>, ApiError> {
    match (mode.map(parse_mode).transpose().map_err(ApiError::invalid)?, unpack) {
        (Some(_), Some(_)) => Err(ApiError::invalid("a tar has its own modes, and takes no mode")),
        (None, Some(ArchiveKind::Tar)) => Ok(Contents::Tar),
        (Some(mode), None) if mode & !0o377 != 0o400 => Err(ApiError::invalid(
            "an upload's mode must be from 400 to 777; for any other, give the push a mode",
        )),
        (mode, None) => Ok(Contents::File { name, mode: mode.unwrap_or(DEFAULT_MODE).into() }),
    }
}

pub(super) async fn receive(upload: &mut Upload, body: Body) -> Result<(), ApiError> {
    let mut body = body.into_data_stream();
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| ApiError::invalid(format!("the upload broke off: {error}")))?;
        block_in_place(|| upload.write(&bytes))?;
    }
    Ok(())
}

pub(crate) async fn upload(
    context: Shared,
    Extension(caller): Authenticated,
    Path(path): Path<String>,
    Query(query): Query<UploadQuery>,
    body: Body,
) -> Result<Created<FileInfo>, HttpError> {
    blob_store::check_path(&path)?;
    let contents = contents_of("upload", query.mode.as_deref(), query.unpack)?;
    let mut upload = context.node.blob_store.begin_upload()?;
    receive(&mut upload, body).await?;
    let (staged, size_bytes, hash) = block_in_place(|| upload.end(contents))?;
    context
        .uploads(&caller)
        .add(&path, staged, format!("uploaded {size_bytes} bytes, {hash}: {path}"))
        .await?;
    Ok(Created(FileInfo { path, size_bytes, blake3: Some(hash.to_string()) }))
}

pub(crate) async fn uploads(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<FileInfo>> {
    Ok(paging.page(context.uploads(&caller).list().await?, |it| it.path.clone()))
}

pub(crate) async fn remove_upload(
    context: Shared,
    Extension(caller): Authenticated,
    Path(path): Path<String>,
) -> Answer<FileInfo> {
    Ok(Json(context.uploads(&caller).remove(&path).await?))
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
