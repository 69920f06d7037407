//! The route that stores a script.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use anyhow::Context as _;
use axum::Extension;
use axum::body::Body;
use covey_api::StoredScript;
use covey_master_core::ApiError;
use covey_master_core::request::StoreScript;
use covey_spec::{Runner, clean_script, script_needs_cleaning};
use futures_util::StreamExt;
use tokio::task::block_in_place;

use crate::http::context::{Authenticated, Context, Shared};
use crate::http::error::HttpError;
use crate::http::responses::Created;
use crate::store::{Database, FileId, StoreError, receipt_of, usable_file};

const CANNOT_STORE: &str = "the master cannot store the script";
/// A script is cleaned in memory.
const MAX_CLEANED_BYTES: u64 = 16 << 20;
const BYTES_PER_COMMIT: u64 = 1 << 20;
/// A script that was stored this recently cannot be about to be forgotten.
const FRESH_FOR: Duration = Duration::from_secs(300);

pub(crate) async fn store(
    context: Shared,
    Extension(caller): Authenticated,
    body: Body,
) -> Result<Created<StoredScript>, HttpError> {
    let mut upload = receive(&context, body).await?;
    block_in_place(|| clean(&mut upload))?;
    let (file, size_bytes) = block_in_place(|| hash(&mut upload)).context(CANNOT_STORE)?;
    let user = caller.user.id;
    // Otherwise all of the script is written again, in case an old copy is being forgotten at this moment.
    let is_stored =
        is_fresh(&context.store, file)? && is_fresh(&context.store, receipt_of(file, user))?;
    if !is_stored {
        // An empty script has one empty part.
        for offset in (0..size_bytes.max(1)).step_by(BYTES_PER_COMMIT as usize) {
            let bytes = block_in_place(|| read(&mut upload, offset, BYTES_PER_COMMIT))
                .context(CANNOT_STORE)?;
            context.node.disk_budget.admit(bytes.len() as u64, size_bytes).await?;
            context.leader.ask(StoreScript { user, file, size_bytes, offset, bytes }).await?;
        }
    }
    Ok(Created(StoredScript { id: file.to_string(), size_bytes }))
}

async fn receive(context: &Context, body: Body) -> Result<File, HttpError> {
    let mut upload = tempfile::tempfile_in(&context.node.config.data).context(CANNOT_STORE)?;
    let mut body = body.into_data_stream();
    let mut size_bytes = 0;
    while let Some(bytes) = body.next().await {
        let bytes =
            bytes.map_err(|error| ApiError::invalid(format!("the upload broke off: {error}")))?;
        size_bytes += bytes.len() as u64;
        if size_bytes > StoredScript::MAX_BYTES {
            return Err(ApiError::invalid(StoredScript::TOO_LARGE).into());
        }
        context.node.disk_budget.admit(bytes.len() as u64, size_bytes).await?;
        block_in_place(|| upload.write_all(&bytes)).context(CANNOT_STORE)?;
    }
    Ok(upload)
}

/// Rewrites a script that was saved with CRLF or a byte order mark.
fn clean(upload: &mut File) -> Result<(), HttpError> {
    if !script_needs_cleaning(&read(upload, 0, Runner::HEAD_BYTES as u64).context(CANNOT_STORE)?) {
        return Ok(());
    }
    let saved = read(upload, 0, MAX_CLEANED_BYTES + 1).context(CANNOT_STORE)?;
    if saved.len() as u64 > MAX_CLEANED_BYTES {
        let message = "a script saved with CRLF or a byte order mark can have at most 16 MiB";
        return Err(ApiError::invalid(message).into());
    }
    upload.set_len(0).context(CANNOT_STORE)?;
    upload.rewind().context(CANNOT_STORE)?;
    Ok(upload.write_all(&clean_script(&saved)).context(CANNOT_STORE)?)
}

/// Returns the file's hash and its size.
fn hash(file: &mut File) -> io::Result<(FileId, u64)> {
    let mut hasher = blake3::Hasher::new();
    file.rewind()?;
    hasher.update_reader(file)?;
    Ok((hasher.finalize(), hasher.count()))
}

fn read(file: &mut File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_fresh(store: &Database, file: FileId) -> Result<bool, StoreError> {
    Ok(usable_file(store, file)?
        .is_some_and(|it| it.last_used + FRESH_FOR > covey_base::wall_time()))
}
