//! Routes that take bytes: scripts, and the input of a command.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use anyhow::Context;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{InputState, StoredScript};
use covey_base::unix_ms;
use covey_spec::{Runner, clean_script, script_needs_cleaning};
use covey_types::JobId;
use covey_wire::InputEnd;
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::answers::Created;
use super::{Answer, Shared};
use crate::Failure;
use crate::fleet::{Caller, Fleet};
use crate::store::{FileId, expire_file, input_of, note_file, receipt_of, write_file};

const CANNOT: &str = "the master cannot store the script";
/// Cleaning is done in memory.
const MAX_CLEANED_BYTES: u64 = 16 << 20;
const BYTES_A_COMMIT: usize = 1 << 20;
/// A script that was stored this recently cannot be about to be forgotten.
const FRESH_MS: u64 = 300_000;
const MAX_INPUT_BYTES: u64 = 4 << 30;
/// How far input may run ahead of the fastest host, and how long a request waits for that.
const INPUT_AHEAD_BYTES: u64 = 4 << 20;
const INPUT_WAIT: Duration = Duration::from_secs(2);

pub(super) async fn script(
    context: Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Created<StoredScript>, Failure> {
    let mut upload = tempfile::tempfile_in(&context.master.config.data).context(CANNOT)?;
    let (mut body, mut size_bytes) = (body.into_data_stream(), 0);
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| Failure::Invalid(format!("the upload broke off: {error}")))?;
        size_bytes += bytes.len() as u64;
        if size_bytes > StoredScript::MAX_BYTES {
            return Err(Failure::Invalid(StoredScript::TOO_LARGE.into()));
        }
        context.master.disk_budget.admit(bytes.len() as u64, size_bytes).await?;
        block_in_place(|| upload.write_all(&bytes)).context(CANNOT)?;
    }
    let (id, size_bytes) = block_in_place(|| clean(&mut upload, size_bytes))?;
    let commit = async |changes: Vec<_>| context.mailbox.change(|fleet| fleet.stage(changes)).await;
    let (receipt, known) = (receipt_of(id, caller.user.id), |id| context.state.usable_file(id));
    let is_fresh = |id| anyhow::Ok(known(id)?.is_some_and(|it| it.used_ms + FRESH_MS > unix_ms()));
    if !is_fresh(id)? || !is_fresh(receipt)? {
        // All of it is written again, in case an old copy is being forgotten at this moment.
        let mut changes = vec![note_file(id, size_bytes, known(id)?.is_some())];
        for offset in (0..size_bytes).step_by(BYTES_A_COMMIT) {
            if offset > 0 {
                commit(std::mem::take(&mut changes)).await?;
            }
            let part = block_in_place(|| read(&mut upload, offset, BYTES_A_COMMIT as u64))
                .context(CANNOT)?;
            context.master.disk_budget.admit(part.len() as u64, size_bytes).await?;
            changes.extend(write_file(id, offset, &part));
        }
        changes.extend([note_file(id, size_bytes, true), note_file(receipt, 0, true)]);
        commit(changes).await?;
    }
    Ok(Created(StoredScript { id: id.to_string(), size_bytes }))
}

/// Gives its hash and size afterwards.
fn clean(upload: &mut File, size_bytes: u64) -> Result<(FileId, u64), Failure> {
    let is_untidy =
        script_needs_cleaning(&read(upload, 0, Runner::HEAD_BYTES as u64).context(CANNOT)?);
    if is_untidy && size_bytes > MAX_CLEANED_BYTES {
        return Err(Failure::Invalid(
            "a script saved with CRLF or a byte order mark can have at most 16 MiB".into(),
        ));
    }
    let mut settle = || {
        if is_untidy {
            let clean = clean_script(&read(upload, 0, size_bytes)?);
            upload
                .set_len(0)
                .and_then(|()| upload.rewind())
                .and_then(|()| upload.write_all(&clean))?;
        }
        let mut hasher = blake3::Hasher::new();
        upload.rewind()?;
        io::Result::Ok((hasher.update_reader(&*upload)?.finalize(), hasher.count()))
    };
    Ok(settle().context(CANNOT)?)
}

fn read(file: &mut File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(length).read_to_end(&mut bytes).map(|_| bytes)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InputQuery {
    #[serde(default)]
    offset: u64,
    /// These are the last bytes.
    #[serde(default)]
    end: bool,
    /// The producer has failed, so the rest will never come. No task sees the input end.
    #[serde(default)]
    abort: bool,
}

/// The answer says how much the master has. The client sends the rest again.
pub(super) async fn input(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
    Query(InputQuery { offset, end, abort }): Query<InputQuery>,
    bytes: Bytes,
) -> Answer<InputState> {
    let cut = async |reason: &'static str| {
        context.mailbox.write(move |fleet| Ok(Json(fleet.cut_input(id, reason.into())))).await
    };
    loop {
        let caller = caller.clone();
        let Some(open) = context.mailbox.read(move |fleet| fleet.hear_input(id, &caller)).await?
        else {
            return context.mailbox.read(move |fleet| Ok(Json(fleet.input_state(id)))).await;
        };
        if abort {
            return cut("the client was interrupted or detached, or could not read its stdin")
                .await;
        }
        let end_offset = offset.saturating_add(bytes.len() as u64);
        if end_offset > MAX_INPUT_BYTES {
            return cut("it is over the limit of 4 GiB; push a file instead").await;
        }

        // A repeat of the command sends its own input from the start, and may go on only with the same bytes.
        let known = open.stored_bytes.saturating_sub(offset).min(bytes.len() as u64) as usize;
        let is_same = known == 0
            || block_in_place(|| context.state.read_file(open.file, offset, known))?
                == bytes[..known];
        if !is_same || (end && end_offset < open.stored_bytes) {
            return Err(Failure::Conflict(format!(
                "job {id} already has {} bytes of other input; cancel it, and use a new idempotency key",
                open.stored_bytes
            )));
        }
        if end_offset < open.stored_bytes {
            return Ok(Json(InputState::open(open.stored_bytes)));
        }

        let (offset, mut new) = (offset + known as u64, bytes.slice(known..));
        let has_room = new.is_empty() || wait_for_room(open.asked, offset).await;
        new.truncate(if has_room { INPUT_AHEAD_BYTES as usize } else { 0 });
        let end = (end && offset + new.len() as u64 == end_offset).then_some(InputEnd::Complete);
        let length = new.len() as u64;
        if let Err(refusal) = context.master.disk_budget.admit(length, offset + length).await {
            return discard_input(&context, id, refusal.to_string()).await;
        }
        let appended =
            context.mailbox.write(move |fleet| Ok(fleet.append_input(id, offset, &new, end)));
        if let Some(state) = appended.await? {
            return Ok(Json(state));
        }
    }
}

/// Says whether the fastest host has come near enough to `offset`.
async fn wait_for_room(asked: Option<watch::Receiver<u64>>, offset: u64) -> bool {
    let Some(mut asked) = asked else { return true };
    let room = asked.wait_for(|asked| offset <= asked.saturating_add(INPUT_AHEAD_BYTES));
    tokio::time::timeout(INPUT_WAIT, room).await.is_ok_and(|room| room.is_ok())
}

/// What the master has of it can never be used again, and so goes with its job.
async fn discard_input(context: &Shared, id: JobId, reason: String) -> Answer<InputState> {
    let cut = move |fleet: &mut Fleet| {
        let was_open = fleet.input_state(id).open;
        let state = fleet.cut_input(id, reason);
        if was_open {
            fleet.stage([expire_file(input_of(id), state.bytes)]);
        }
        Ok(Json(state))
    };
    context.mailbox.write(cut).await
}
