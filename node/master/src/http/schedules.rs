//! Routes for schedules and alerts. A user sees their own, and an admin all.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Extension, Json};
use covey_api::{Alert, Page, ScheduleInfo, ScheduleRequest, Submitted};

use super::{Answer, Shared, Who};
use crate::fleet::Failure;

pub(super) async fn list(context: Shared, Extension(caller): Who) -> Answer<Page<ScheduleInfo>> {
    context
        .mailbox
        .read(move |fleet| Ok(Json(Page { items: fleet.schedules(&caller), next: None })))
        .await
}

pub(super) async fn add(
    context: Shared,
    Extension(caller): Who,
    Json(request): Json<ScheduleRequest>,
) -> Result<(StatusCode, Json<ScheduleInfo>), Failure> {
    let added = context.mailbox.write(move |fleet| fleet.add_schedule(&caller, request)).await?;
    Ok((StatusCode::CREATED, Json(added)))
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
) -> Result<(StatusCode, Json<Submitted>), Failure> {
    let started = context.mailbox.write(move |fleet| fleet.run_schedule(&caller, &name)).await?;
    Ok((StatusCode::CREATED, Json(started)))
}

pub(super) async fn alerts(context: Shared, Extension(caller): Who) -> Answer<Page<Alert>> {
    context
        .mailbox
        .read(move |fleet| Ok(Json(Page { items: fleet.alerts(&caller), next: None })))
        .await
}
