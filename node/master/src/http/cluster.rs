//! Routes for the masters themselves.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{MasterInfo, Page};
use futures_util::{StreamExt, stream};

use super::answers::Download;
use super::paging::Paging;
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::Fleet;
use crate::store::stream_of;

pub(super) async fn list(
    context: Shared,
    Query(paging): Query<Paging>,
) -> Answer<Page<MasterInfo>> {
    Ok(paging.page(context.master.describe_masters()?, |it| it.name.clone()))
}

pub(super) async fn remove(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<MasterInfo> {
    let all = context.master.probe_masters().await?;
    context.mailbox.write(move |fleet| fleet.remove_master(&caller, &name, all)).await.map(Json)
}

/// It has all that was acknowledged before it was asked for.
pub(super) async fn backup(context: Shared, Extension(caller): Who) -> Result<Download, Failure> {
    let record = move |fleet: &mut Fleet| {
        fleet
            .check_disclosure(&caller)
            .map(|()| fleet.audit(caller.name(), "change", None, "took a backup"))
    };
    context.mailbox.write(record).await?;
    let mut blocks = stream_of(context.state.clone());
    let body = stream::poll_fn(move |task| blocks.poll_recv(task)).map(Ok::<_, Infallible>);
    Ok(Download(Body::from_stream(body)))
}
