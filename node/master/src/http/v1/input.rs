//! The route that takes a command's stdin.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::InputState;
use covey_master_core::request::{AppendInput, CutInput, ShowInput, TouchInput};
use covey_master_core::{ApiError, OpenInput};
use covey_types::JobId;
use covey_wire::InputEnd;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use crate::http::context::{Answer, Authenticated, Shared};
use crate::leader::JobSubscription;
use crate::store::read_file;

const MAX_INPUT_BYTES: u64 = 4 << 30;
/// How far the input may run ahead of the fastest host.
const MAX_AHEAD_BYTES: u64 = 4 << 20;
/// How long a request waits for the fastest host to catch up.
const MAX_WAIT: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct InputQuery {
    #[serde(default)]
    offset: u64,
    /// The input ends with this request's body.
    #[serde(default)]
    end: bool,
    /// The producer has failed, so the rest will never come. No task sees the input end.
    #[serde(default)]
    abort: bool,
}

/// The answer says how much the master has. The client sends the rest again.
pub(crate) async fn append(
    context: Shared,
    Extension(caller): Authenticated,
    Path(job): Path<JobId>,
    Query(query): Query<InputQuery>,
    bytes: Bytes,
) -> Answer<InputState> {
    let cut = |reason: &str| CutInput { job, reason: reason.into(), discard: false };
    let hosts = context.store.job(job)?.hosts;
    let end_offset = query.offset.saturating_add(bytes.len() as u64);
    // The loop repeats only if another request has added to the input meanwhile.
    loop {
        let touch = TouchInput { caller: caller.clone(), job };
        let (open, subscription) = context.leader.ask_and_subscribe(touch, job, hosts).await?;
        let Some(open) = open else { return context.answer(ShowInput { job }).await };
        if query.abort {
            return context
                .answer(cut("the client was interrupted or detached, or could not read its stdin"))
                .await;
        }
        if end_offset > MAX_INPUT_BYTES {
            return context.answer(cut("it is over the limit of 4 GiB; push a file instead")).await;
        }

        // A repeat of the command sends its own input from the start, and may go on only with the same bytes.
        let known = open.stored_bytes.saturating_sub(query.offset).min(bytes.len() as u64) as usize;
        let is_same = known == 0
            || block_in_place(|| read_file(&context.store, open.file, query.offset, known))?
                == bytes[..known];
        if !is_same || (query.end && end_offset < open.stored_bytes) {
            let message = format!(
                "job {job} already has {} bytes of other input; cancel it, and use a new idempotency key",
                open.stored_bytes
            );
            return Err(ApiError::conflict(message).into());
        }
        if end_offset < open.stored_bytes {
            return Ok(Json(InputState::open(open.stored_bytes)));
        }

        let offset = query.offset + known as u64;
        let mut new = bytes.slice(known..);
        let has_room = new.is_empty() || wait_for_room(&open, subscription, offset).await;
        new.truncate(if has_room { MAX_AHEAD_BYTES as usize } else { 0 });
        let size_bytes = offset + new.len() as u64;
        if let Err(refusal) = context.node.disk_budget.admit(new.len() as u64, size_bytes).await {
            // What the master has of the input can never be used again, and so goes with its job.
            return context
                .answer(CutInput { job, reason: refusal.to_string(), discard: true })
                .await;
        }
        let end = (query.end && size_bytes == end_offset).then_some(InputEnd::Complete);
        if let Some(state) =
            context.leader.ask(AppendInput { job, offset, bytes: new, end }).await?
        {
            return Ok(Json(state));
        }
    }
}

/// Returns whether the fastest host has come near enough to `offset`.
async fn wait_for_room(
    input: &OpenInput,
    subscription: Option<JobSubscription>,
    offset: u64,
) -> bool {
    let has_room = |requested: &u64| offset <= requested.saturating_add(MAX_AHEAD_BYTES);
    if input.requested.as_ref().is_none_or(has_room) {
        return true;
    }
    let Some(JobSubscription { mut input_requested, .. }) = subscription else { return false };
    tokio::time::timeout(MAX_WAIT, input_requested.wait_for(has_room))
        .await
        .is_ok_and(|room| room.is_ok())
}
