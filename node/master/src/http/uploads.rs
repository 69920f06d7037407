//! Routes that take bytes: scripts, and the input of a command.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::Context;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::{Extension, Json};
use covey_api::{InputState, StoredScript};
use covey_job::JobId;
use covey_job::wire::InputEnd;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::{Answer, Shared};
use crate::fleet::{Caller, Failure};

const MAX_INPUT_BYTES: u64 = 4 << 30;
/// How far input may run ahead of the fastest host, and how long a request waits for that.
const INPUT_AHEAD_BYTES: u64 = 4 << 20;
const INPUT_WAIT: Duration = Duration::from_secs(2);

pub(super) async fn script(
    context: Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<(StatusCode, Json<StoredScript>), Failure> {
    const CANNOT: &str = "the master cannot store the script";
    let mut upload = context.files.begin_upload().context(CANNOT)?;
    let (mut body, mut size_bytes) = (body.into_data_stream(), 0);
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| Failure::Invalid(format!("the upload broke off: {error}")))?;
        size_bytes += bytes.len() as u64;
        if size_bytes > StoredScript::MAX_BYTES {
            return Err(Failure::Invalid(StoredScript::TOO_LARGE.into()));
        }
        block_in_place(|| upload.write_all(&bytes)).context(CANNOT)?;
    }
    let (hash, size_bytes) = match block_in_place(|| context.files.keep_script(upload)) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            return Err(Failure::Invalid(error.to_string()));
        }
        kept => kept.context(CANNOT)?,
    };
    std::fs::write(context.files.receipt(hash, caller.user.id), "").context(CANNOT)?;
    context.mailbox.tell(|fleet| fleet.prune_files()).await?;
    Ok((StatusCode::CREATED, Json(StoredScript { id: hash.to_string(), size_bytes })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct InputQuery {
    #[serde(default)]
    offset: u64,
    #[serde(default)]
    end: bool,
}

/// The answer says how much the master has. The client sends the rest again.
pub(super) async fn input(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
    Query(InputQuery { offset, end }): Query<InputQuery>,
    bytes: Bytes,
) -> Answer<InputState> {
    let open = context.mailbox.read(move |fleet| fleet.hear_input(id, &caller)).await?;
    let Some((held, mut asked)) = open else {
        return Ok(Json(InputState { bytes: offset, open: false }));
    };
    let size_bytes = offset.saturating_add(bytes.len() as u64);
    let cut = |reason: String| (held, Some(InputEnd::Cut(reason)));
    let room = asked
        .wait_for(|asked| bytes.is_empty() || offset <= asked.saturating_add(INPUT_AHEAD_BYTES));
    let (size_bytes, end) = if offset > held {
        cut(format!("the master lacks the bytes from {held} to {offset}"))
    } else if size_bytes > MAX_INPUT_BYTES {
        cut("it is over the limit of 4 GiB; push a file instead".into())
    } else if !tokio::time::timeout(INPUT_WAIT, room).await.is_ok_and(|room| room.is_ok()) {
        (held, None)
    } else {
        let (new, end) =
            (bytes.get((held - offset) as usize..).unwrap_or_default(), end && size_bytes >= held);
        let write = || context.files.write_stdin(id, held, new, end);
        match if !new.is_empty() || (end && held > 0) { block_in_place(write) } else { Ok(()) } {
            Ok(()) => (size_bytes, end.then_some(InputEnd::Whole)),
            Err(error) => cut(format!("the master cannot store it: {error}")),
        }
    };
    context.mailbox.read(move |fleet| Ok(Json(fleet.grow_input(id, size_bytes, end)))).await
}
