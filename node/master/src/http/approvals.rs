//! Routes for what waits for a second person, who is shown its scripts and its input.

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_api::{Page, Pending};
use covey_types::JobId;
use futures_util::stream;
use tokio::task::block_in_place;

use super::answers::Download;
use super::paging::Paging;
use super::{Answer, Shared, Who};
use crate::Failure;
use crate::fleet::{Awaited, Fleet};
use crate::store::State;

/// For all the files of one job together. What is past it can be downloaded.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// A page ends early once its texts come to this.
const MAX_PAGE_BYTES: usize = 16 << 20;
const DOWNLOAD_BYTES: usize = 256 << 10;

pub(super) async fn list(
    context: Shared,
    Extension(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Page<Pending>> {
    let name_of = |it: &Pending| format!("{} {}", it.id, it.user);
    let awaited = context.mailbox.read(move |fleet| fleet.pending(&caller)).await?;
    let Json(Page { items: awaited, mut next }) = paging.page(awaited, |it| name_of(&it.pending));
    let (mut items, mut page_bytes) = (Vec::new(), 0);
    for awaited in awaited {
        if page_bytes >= MAX_PAGE_BYTES {
            next = items.last().map(name_of);
            break;
        }
        let pending = with_texts(&context.state, awaited)?;
        page_bytes += pending.files.iter().map(|it| it.text.len()).sum::<usize>();
        items.push(pending);
    }
    Ok(Json(Page { items, next }))
}

pub(super) async fn download(
    context: Shared,
    Extension(caller): Who,
    Path((id, file)): Path<(JobId, String)>,
) -> Result<Download, Failure> {
    let Awaited { pending, stored } =
        context.mailbox.read(move |fleet| fleet.find_pending(&caller, id)).await?;
    let found = pending.files.iter().zip(stored).find(|(it, _)| it.file == file);
    let (size_bytes, stored) =
        found.map(|(it, stored)| (it.size_bytes, stored)).ok_or_else(|| {
            Failure::NotFound(format!(
                "job {id} has no script with the id {file:?}, or no stdin that has ended"
            ))
        })?;
    let state = context.state.clone();
    let parts = (0..size_bytes)
        .step_by(DOWNLOAD_BYTES)
        .map(move |offset| block_in_place(|| state.read_file(stored, offset, DOWNLOAD_BYTES)));
    Ok(Download(Body::from_stream(stream::iter(parts))))
}

pub(super) async fn approve(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    let topology = super::topology::prepare_proposed(&context, &caller, id).await?;
    let approve = move |fleet: &mut Fleet| fleet.approve(&caller, id);
    let approved = context.mailbox.write(|fleet| fleet.with_topology(topology, approve)).await?;
    Ok(Json(with_texts(&context.state, approved)?))
}

pub(super) async fn reject(
    context: Shared,
    Extension(caller): Who,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    context.mailbox.write(move |fleet| fleet.reject(&caller, id)).await.map(Json)
}

fn with_texts(state: &State, Awaited { mut pending, stored }: Awaited) -> anyhow::Result<Pending> {
    let mut room = MAX_TEXT_BYTES;
    for (file, stored) in pending.files.iter_mut().zip(stored) {
        let head = block_in_place(|| state.read_file(stored, 0, room))?;
        let text = text_of(&head);
        room -= text.len();
        file.omitted_bytes = file.size_bytes.saturating_sub(text.len() as u64);
        file.text = String::from_utf8_lossy(text).into();
    }
    Ok(pending)
}

/// The lines before the first that holds a NUL: all of a script, the head of one that carries an archive, and none of a program.
fn text_of(bytes: &[u8]) -> &[u8] {
    let Some(nul) = bytes.iter().position(|&byte| byte == 0) else { return bytes };
    let line_end = bytes[..nul].iter().rposition(|&byte| byte == b'\n');
    &bytes[..line_end.map_or(0, |at| at + 1)]
}

#[cfg(test)]
mod tests {
    use super::text_of;

    #[test]
    fn text_ends_where_binary_data_begins() {
        assert_eq!(text_of(b"a\n\xe9"), b"a\n\xe9");
        assert_eq!(text_of(b"a\nexit\n\x1f\x8b\0\n"), b"a\nexit\n");
        assert_eq!(text_of(b"\x7fELF\x02\0"), b"");
    }
}
