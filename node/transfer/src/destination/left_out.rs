//! Takes out of the commit what the source could not send, and what a later job has written.

use covey_chunking::{EntryId, Kind, Skip};

use super::Destination;
use super::errors::cannot_write;
use super::inherit::StagedTree;
use super::notices::Notices;
use super::remove::{is_gone, remove_all};
use super::state::{LATER_MODE, LATER_OWNER, LEFT_OUT, VANISHED};
use super::written_paths::{Superseded, path_names};
use crate::error::TransferError;
use crate::trailer::{FileProblem, LiveChanges, Trailer};

/// Leaves alone each path that a later job has written or deleted.
pub(super) fn leave_out_superseded(
    destination: &Destination,
    failures: &mut Notices,
) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let manifest = plan.manifest();
    let root = path_names(&plan.location.real);
    for later in destination.history.later() {
        for (id, superseded) in later.supersedes(&root, manifest) {
            if superseded == Superseded::SharedFolder {
                plan.set(id, LATER_MODE | if later.sets_owner { LATER_OWNER } else { 0 });
            } else if !plan.is(id, LEFT_OUT) {
                let remark = format!(": the later job {} has already written it", later.job);
                failures.add("left out", &manifest.path(id), &remark);
                leave_out(tree, id)?;
            }
        }
    }
    Ok(())
}

/// Takes an entry, and all that is in it, out of the commit and out of staging.
fn leave_out(tree: StagedTree, id: EntryId) -> anyhow::Result<()> {
    let plan = tree.plan;
    for inside in id..plan.manifest().after(id) {
        plan.set(inside, LEFT_OUT);
    }
    let Some(mut staged) = tree.in_staging().filter(|_| id > 0) else { return Ok(()) };
    match staged.locate(id).and_then(|(folder, name)| remove_all(folder, name)) {
        Err(error) if !is_gone(&error) => Err(cannot_write(tree, id, error)),
        _ => Ok(()),
    }
}

/// Names what the source could not send, and takes any bytes of it out of staging.
pub(super) fn leave_out_bad_files(
    tree: StagedTree,
    trailer: &Trailer,
    notices: &mut Notices,
    failures: &mut Notices,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let manifest = plan.manifest();
    let path = |id| if id == 0 { manifest.name(0).into() } else { manifest.path(id) };
    if trailer.unnamed > 0 {
        let count = trailer.bad_files.len() as u64 + u64::from(trailer.unnamed);
        let message = format!(
            "{count} files changed or could not be read; try again when the folder is quieter"
        );
        return Err(TransferError::SourceFailed(message).into());
    }
    for &(id, why) in trailer.bad_files.iter().filter(|(id, _)| manifest.ids().contains(id)) {
        let remark = if matches!(why, FileProblem::Changed) {
            ": it changed while it was read"
        } else {
            ": it cannot be read"
        };
        failures.add("left out", &path(id), remark);
        leave_out(tree, id)?;
    }
    if let Some(live) = &trailer.live {
        take_live_changes(tree, live, notices)?;
    }
    for id in manifest.ids() {
        match manifest.entry(id).kind {
            Kind::Skipped(Skip::Special) => {
                notices.add("skipped", &path(id), ": it is a socket, device or FIFO")
            }
            Kind::Skipped(Skip::Unreadable) => {
                failures.add("left out", &path(id), ": it cannot be read")
            }
            Kind::HardLink { to } if plan.is(to, VANISHED) => {
                notices.add("left out", &path(id), ": it is a hard link to a file that vanished");
                plan.set(id, LEFT_OUT);
            }
            Kind::HardLink { to } if plan.is(to, LEFT_OUT) => plan.set(id, LEFT_OUT),
            _ => {}
        }
    }
    Ok(())
}

/// Names the files of a live source that have changed, and leaves out those that have vanished.
fn take_live_changes(
    tree: StagedTree,
    live: &LiveChanges,
    notices: &mut Notices,
) -> anyhow::Result<()> {
    let plan = tree.plan;
    let ids = plan.manifest().ids();
    for id in
        live.vanished.iter().flat_map(|&(first, last)| first..last.saturating_add(1).min(ids.end))
    {
        notices.add("left out", &plan.notice_path(id), ": it vanished before it was read");
        plan.set(id, VANISHED);
        leave_out(tree, id)?;
    }
    for &id in live.changed.iter().filter(|id| ids.contains(id)) {
        notices.add("changed during the push:", &plan.notice_path(id), "");
    }
    notices.add_unnamed("changed during the push:", live.more_changed as usize);
    Ok(())
}
