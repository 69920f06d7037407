//! Routes for schedules. A user sees their own, and an admin all.

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{Page, ScheduleInfo, ScheduleRequest, Submitted};

use super::answers::Created;
use super::body::Given;
use super::paging::Paging;
use super::{Answer, Shared, Who};
use crate::Failure;

pub(super) async fn list(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Page<ScheduleInfo>> {
    Ok(paging.page(context.mailbox.read(move |fleet| Ok(fleet.schedules(&caller))).await?, |it| {
        it.name.clone()
    }))
}

pub(super) async fn add(
    context: Shared,
    Extension(caller): Who,
    Given(request): Given<ScheduleRequest>,
) -> Result<Created<ScheduleInfo>, Failure> {
    let added = context.mailbox.write(move |fleet| fleet.add_schedule(&caller, request)).await?;
    Ok(Created(added))
}

pub(super) async fn show(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.mailbox.read(move |fleet| fleet.show_schedule(&caller, &name)).await.map(Json)
}

pub(super) async fn remove(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.mailbox.write(move |fleet| fleet.remove_schedule(&caller, &name)).await.map(Json)
}

pub(super) async fn pause(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.mailbox.write(move |fleet| fleet.pause_schedule(&caller, &name, true)).await.map(Json)
}

pub(super) async fn resume(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.mailbox.write(move |fleet| fleet.pause_schedule(&caller, &name, false)).await.map(Json)
}

pub(super) async fn run(
    context: Shared,
    Extension(caller): Who,
    Path(name): Path<String>,
) -> Result<Created<Submitted>, Failure> {
    let started = context.mailbox.write(move |fleet| fleet.run_schedule(&caller, &name)).await?;
    Ok(Created(started))
}
