//! Routes for the masters themselves, and for backups.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use covey_api::{MasterInfo, Page};
use covey_master_core::request::{AuthorizeBackup, RemoveMaster};
use futures_util::{StreamExt, stream};

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::paging::Paging;
use crate::http::responses::Download;
use crate::raft::membership;
use crate::store::stream_dump;

pub(crate) async fn list(
    context: Shared,
    Query(paging): Query<Paging>,
) -> Answer<Page<MasterInfo>> {
    Ok(paging.page(membership::describe(&context.node.replica)?, |it| it.name.clone()))
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<MasterInfo> {
    let masters = membership::probe(&context.node.replica).await?;
    context.answer(RemoveMaster { caller, name, masters }).await
}

/// The backup has all that was acknowledged before it was asked for.
pub(crate) async fn backup(
    context: Shared,
    Extension(caller): Authenticated,
) -> Result<Download, HttpError> {
    context.leader.ask(AuthorizeBackup { caller }).await?;
    let mut blocks = stream_dump(context.store.clone());
    let body = stream::poll_fn(move |task| blocks.poll_recv(task)).map(Ok::<_, Infallible>);
    Ok(Download(Body::from_stream(body)))
}
