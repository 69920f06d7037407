//! Routes for what waits for a second person, who is shown its scripts and its input.

use axum::extract::{Path, Query};
use axum::{Extension, Json};
use covey_access::Ability;
use covey_api::{Page, Pending};
use covey_master_core::request::{
    Approve, CurrentTopology, ListPending, Propose, Reject, ShowPending,
};
use covey_master_core::{ApiError, Caller, ParsedTopology, PendingApproval};
use covey_types::JobId;
use tokio::task::block_in_place;

use crate::http::context::{Answer, Authenticated, Context, Shared};
use crate::http::error::HttpError;
use crate::http::paging::Paging;
use crate::http::responses::{Changed, Download};
use crate::store::{ChangeRecord, Database, PROPOSALS, ReadTables, StoreError, read_file};
use covey_master_core::Proposal;

/// The most text that is shown of all the files of one job. The rest can be downloaded.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// A page ends early once its texts come to this.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// Makes a change or, in a fleet that wants a second person, keeps it for approval.
pub(super) async fn propose<T>(
    context: &Context,
    caller: Caller,
    proposal: Proposal,
) -> Result<Changed<T>, HttpError> {
    let mut topology = HeldTopology(None);
    if let Proposal::Topology(request) = &proposal {
        topology = HeldTopology::parse(context, request.text.clone()).await?;
    }
    let answer =
        context.leader.ask(Propose { caller, proposal, topology: topology.0.clone() }).await?;
    Ok(Changed::new(answer))
}

pub(crate) async fn list(
    context: Shared,
    Extension(caller): Authenticated,
    Query(paging): Query<Paging>,
) -> Answer<Page<Pending>> {
    let name_of = |it: &Pending| format!("{} {}", it.id, it.user);
    let all = context.leader.ask(ListPending { caller }).await?;
    let Json(Page { items: approvals, next }) = paging.page(all, |it| name_of(&it.pending));
    let mut page = Page { items: Vec::new(), next };
    let mut page_bytes = 0;
    for approval in approvals {
        if page_bytes >= MAX_PAGE_BYTES {
            page.next = page.items.last().map(name_of);
            break;
        }
        let pending = with_texts(&context.store, approval)?;
        page_bytes += pending.files.iter().map(|it| it.text.len()).sum::<usize>();
        page.items.push(pending);
    }
    Ok(Json(page))
}

pub(crate) async fn download(
    context: Shared,
    Extension(caller): Authenticated,
    Path((id, file)): Path<(JobId, String)>,
) -> Result<Download, HttpError> {
    let PendingApproval { pending, stored } =
        context.leader.ask(ShowPending { caller, id }).await?;
    let Some((found, stored)) = pending.files.iter().zip(stored).find(|(it, _)| it.file == file)
    else {
        let message =
            format!("job {id} has no script with the id {file:?}, or no stdin that has ended");
        return Err(ApiError::not_found(message).into());
    };
    Ok(Download::of_stored(context.store.clone(), stored, found.size_bytes))
}

pub(crate) async fn approve(
    context: Shared,
    Extension(caller): Authenticated,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    let mut topology = HeldTopology(None);
    if caller.user.can(Ability::Approve)
        && let Some(ChangeRecord::Topology { text }) = context.store.get(PROPOSALS, id)?.map(|it| it.change)
        // An error in the file is for the core to report, and only to a user who may know of it.
        && let Ok(parsed) = HeldTopology::parse(&context, text).await
    {
        topology = parsed;
    }
    let approved = context.leader.ask(Approve { caller, id, topology: topology.0.clone() }).await?;
    Ok(Json(with_texts(&context.store, approved)?))
}

pub(crate) async fn reject(
    context: Shared,
    Extension(caller): Authenticated,
    Path(id): Path<JobId>,
) -> Answer<Pending> {
    context.answer(Reject { caller, id }).await
}

/// Holds a topology while the core uses a clone of it. Parsing millions of names takes seconds, and so
/// does freeing them, so both happen on a blocking thread.
struct HeldTopology(Option<ParsedTopology>);

impl HeldTopology {
    async fn parse(context: &Context, text: String) -> Result<Self, ApiError> {
        let base = context.leader.ask(CurrentTopology {}).await?;
        let parsed = tokio::task::spawn_blocking(move || ParsedTopology::new(&text, base)).await;
        Ok(Self(Some(parsed.map_err(ApiError::internal)??)))
    }
}

impl Drop for HeldTopology {
    fn drop(&mut self) {
        if let Some(topology) = self.0.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(topology));
        }
    }
}

fn with_texts(
    store: &Database,
    PendingApproval { mut pending, stored }: PendingApproval,
) -> Result<Pending, StoreError> {
    let mut room = MAX_TEXT_BYTES;
    for (file, stored) in pending.files.iter_mut().zip(stored) {
        let head = block_in_place(|| read_file(store, stored, 0, room))?;
        let text = text_of(&head);
        room -= text.len();
        file.omitted_bytes = file.size_bytes.saturating_sub(text.len() as u64);
        file.text = String::from_utf8_lossy(text).into();
    }
    Ok(pending)
}

/// Returns the lines before the first that holds a NUL: all of a script, the head of one that carries an
/// archive, and none of a program.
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
