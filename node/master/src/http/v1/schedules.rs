//! Routes for schedules. A user sees their own, and an admin all.

use axum::Extension;
use axum::extract::{Path, Query};
use covey_api::{Page, ScheduleInfo, ScheduleRequest, Submitted};
use covey_master_core::request::{
    AddSchedule, ListSchedules, PauseSchedule, RemoveSchedule, RunSchedule, ShowSchedule,
};

use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::paging::Paging;
use crate::http::responses::Created;

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<ScheduleInfo>> {
    Ok(paging.page(context.leader.ask(ListSchedules { caller }).await?, |it| it.name.clone()))
}

pub(crate) async fn add(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<ScheduleRequest>,
) -> Result<Created<ScheduleInfo>, HttpError> {
    Ok(Created(context.leader.ask(AddSchedule { caller, request }).await?))
}

pub(crate) async fn show(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.answer(ShowSchedule { caller, name }).await
}

pub(crate) async fn remove(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.answer(RemoveSchedule { caller, name }).await
}

pub(crate) async fn pause(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.answer(PauseSchedule { caller, name, is_paused: true }).await
}

pub(crate) async fn resume(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Answer<ScheduleInfo> {
    context.answer(PauseSchedule { caller, name, is_paused: false }).await
}

pub(crate) async fn run(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
) -> Result<Created<Submitted>, HttpError> {
    Ok(Created(context.leader.ask(RunSchedule { caller, name }).await?))
}
