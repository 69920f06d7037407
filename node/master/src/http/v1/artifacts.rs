//! Routes for artifacts and their keepers. In a path, a `/` of a name is written `%2F`.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::header::CONTENT_RANGE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use covey_api::{
    ArtifactInfo, ArtifactTicket, KeeperInfo, KeepersRequest, Page, PartialUpload, Sharing,
    TagRequest,
};
use covey_master_core::request::{
    IssueArtifactTicket, ListArtifacts, ListKeepers, RemoveArtifact, SetKeepers, ShareArtifact,
    ShowArtifact, ShowSharing, TagArtifact,
};
use covey_master_core::{ApiError, PutTarget};
use covey_spec::ArtifactReference;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::task::block_in_place;

use super::files::{ArchiveKind, contents_of, receive};
use crate::artifacts::{Publisher, export, fetch};
use crate::blob_store::{self, Resumable};
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::openapi::{HandlerInput, HandlerOutput, Operation};
use crate::http::paging::Paging;
use crate::http::responses::{Created, Download, JSON};

/// The holder of a ticket has this long to begin, after which its download itself holds the artifact in the cache.
const HOLD_FOR_TICKET: Duration = Duration::from_secs(30);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PutQuery {
    /// How many keepers must have it. The default is two, or one where there is one keeper.
    copies: Option<u32>,
    /// The name that the file has when it is pushed into a folder. The default is the last part of the artifact's name.
    file_name: Option<String>,
    /// The file's mode in octal, up to 777. The default is 644.
    mode: Option<String>,
    /// The body is an archive of this kind, and the artifact is the folder that it holds.
    unpack: Option<ArchiveKind>,
    /// The upload is refused unless all its bytes together have this hash.
    blake3: Option<String>,
}

/// The part of an upload that a request has, if it is not the whole.
pub(crate) struct ContentRange(Option<Part>);

#[derive(Clone, Copy)]
struct Part {
    first: u64,
    total_bytes: u64,
}

pub(crate) enum Uploaded {
    Whole(Box<ArtifactInfo>),
    Part(PartialUpload),
}

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<ArtifactInfo>> {
    Ok(page_of(paging, context.leader.ask(ListArtifacts { caller, name: None }).await?))
}

pub(crate) async fn versions(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(paging): Query<Paging>,
) -> Answer<Page<ArtifactInfo>> {
    Ok(page_of(paging, context.leader.ask(ListArtifacts { caller, name: Some(name) }).await?))
}

pub(crate) async fn show(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Answer<ArtifactInfo> {
    Ok(Json(context.leader.ask(ShowArtifact { caller, reference }).await?.0))
}

pub(crate) async fn put(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
    Query(query): Query<PutQuery>,
    ContentRange(part): ContentRange,
    body: Body,
) -> Result<Uploaded, HttpError> {
    let (name, _) = ArtifactReference::split(&reference).map_err(ApiError::invalid)?;
    let file_name = query.file_name.as_deref().or(name.rsplit('/').next()).unwrap_or_default();
    if blob_store::check_path(file_name).is_err() || file_name.contains('/') {
        return Err(ApiError::invalid(format!("{file_name:?} is not a file's name")).into());
    }
    let contents = contents_of(file_name, query.mode.as_deref(), query.unpack)?;
    let resumable = Resumable {
        blob_store: &context.node.blob_store,
        user: caller.user.id,
        reference: &reference,
    };
    let target = PutTarget::Version { reference: reference.clone(), copies: query.copies };
    let publisher = Publisher::begin(&context.node, &context.leader, caller, target).await?;
    let offset = part.map_or(0, |it| it.first);
    let mut upload = block_in_place(|| resumable.open_at(offset))?;
    let declared = block_in_place(|| resumable.declared_hash(offset, query.blake3))?;
    receive(&mut upload, body).await?;
    match part.map(|it| it.total_bytes) {
        Some(total_bytes) if upload.size_bytes() < total_bytes => {
            return Ok(Uploaded::Part(PartialUpload { received_bytes: upload.size_bytes() }));
        }
        Some(total_bytes) if upload.size_bytes() > total_bytes => {
            return Err(ApiError::invalid("more has come than Content-Range says").into());
        }
        _ => {}
    }
    let (staged, _, hash) = block_in_place(|| upload.end(contents))?;
    if declared.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&hash.to_hex())) {
        return Err(ApiError::invalid(format!("the bytes that came have the BLAKE3 {hash}, and not the one given; upload them again from the start")).into());
    }
    Ok(Uploaded::Whole(publisher.replicate_local(staged.path()).await?.publish().await?.into()))
}

pub(crate) async fn show_upload(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Answer<PartialUpload> {
    let resumable = Resumable {
        blob_store: &context.node.blob_store,
        user: caller.user.id,
        reference: &reference,
    };
    Ok(Json(PartialUpload { received_bytes: resumable.received_bytes()? }))
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Answer<Vec<ArtifactInfo>> {
    context.answer(RemoveArtifact { caller, reference }).await
}

pub(crate) async fn content(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Result<Download, HttpError> {
    let (_, content) = context.leader.ask(ShowArtifact { caller, reference }).await?;
    Ok(Download(Body::from_stream(export(fetch(&context.node.artifacts, content).await?))))
}

pub(crate) async fn ticket(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
) -> Answer<ArtifactTicket> {
    let ticket = context.leader.ask(IssueArtifactTicket { caller, reference }).await?;
    let lease = fetch(&context.node.artifacts, ticket.content.clone()).await?;
    tokio::spawn(async move {
        tokio::time::sleep(HOLD_FOR_TICKET).await;
        drop(lease);
    });
    Ok(Json(ticket))
}

pub(crate) async fn tag(
    context: Shared,
    Extension(caller): Authenticated,
    Path(reference): Path<String>,
    JsonBody(TagRequest { tag, from }): JsonBody<TagRequest>,
) -> Answer<ArtifactInfo> {
    context.answer(TagArtifact { caller, reference, tag, from }).await
}

pub(crate) async fn sharing(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<Sharing> {
    context.answer(ShowSharing { caller, name }).await
}

pub(crate) async fn share(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    JsonBody(sharing): JsonBody<Sharing>,
) -> Answer<Sharing> {
    context.answer(ShareArtifact { caller, name, sharing }).await
}

pub(crate) async fn keepers(
    context: Shared,
    Query(paging): Query<Paging>,
) -> Answer<Page<KeeperInfo>> {
    Ok(paging.page(context.leader.ask(ListKeepers {}).await?, |it| it.name.clone()))
}

pub(crate) async fn set_keepers(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<KeepersRequest>,
) -> Answer<Vec<KeeperInfo>> {
    context.answer(SetKeepers { caller, set: request.hosts }).await
}

fn page_of(paging: Paging, keyed: Vec<(String, ArtifactInfo)>) -> Json<Page<ArtifactInfo>> {
    let Json(Page { items, next }) = paging.page(keyed, |(key, _)| key.clone());
    Json(Page { items: items.into_iter().map(|(_, info)| info).collect(), next })
}

impl<S: Sync> FromRequestParts<S> for ContentRange {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        let parse = |text: &str| {
            let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
            Some(Part {
                first: range.split_once('-')?.0.parse().ok()?,
                total_bytes: total.parse().ok()?,
            })
        };
        let part =
            parts.headers.get(CONTENT_RANGE).map(|header| header.to_str().ok().and_then(parse));
        Ok(Self(
            part.map(|it| {
                it.ok_or_else(|| ApiError::invalid("write Content-Range like `bytes 100-199/200`"))
            })
            .transpose()?,
        ))
    }
}

impl HandlerInput for ContentRange {
    fn describe(operation: &mut Operation) {
        operation.takes(json!({
            "name": "Content-Range", "in": "header", "schema": {"type": "string", "pattern": "^bytes [0-9]+-[0-9]+/[0-9]+$"},
            "description": "The body is this part of the upload. It must start within what has come so far.",
        }));
    }
}

impl IntoResponse for Uploaded {
    fn into_response(self) -> Response {
        match self {
            Self::Whole(info) => Created(info).into_response(),
            Self::Part(part) => Json(part).into_response(),
        }
    }
}

impl HandlerOutput for Uploaded {
    fn describe(operation: &mut Operation) {
        operation.gives::<PartialUpload>(
            "200",
            JSON,
            "This part has been taken, and more must come.",
        );
        operation.gives::<ArtifactInfo>("201", JSON, "The keepers have the version.");
    }
}
