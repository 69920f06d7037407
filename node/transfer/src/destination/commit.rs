//! The commit: finish the staging, make it durable, and only then rename it into place.

use covey_chunking::FileHash;
use covey_report::Outcome;
use covey_spec::WriteOptions;
use covey_swarm::HashBook;

use super::Destination;
use super::errors::cannot_write;
use super::extras::{name_blockers, remove_extras};
use super::finish::finish_staging;
use super::history::Committing;
use super::left_out::{leave_out_bad_files, leave_out_superseded};
use super::notices::Notices;
use super::plan::Plan;
use super::recheck::{recheck_destination, recheck_staging};
use super::remove::{Removal, Report};
use super::rename::{merge, switch};
use super::state::EXISTS;
use super::sync::sync_staging;
use crate::error::TransferError;
use crate::trailer::Trailer;

pub(crate) fn commit(
    destination: &Destination,
    trailer: &Trailer,
    book: &HashBook,
) -> anyhow::Result<Outcome> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let mut notices = Notices::default();
    let mut failures = Notices::default();
    destination.write_behind.finish().map_err(|error| cannot_write(tree, 0, error))?;
    let committing = destination.history.commit();
    destination.check_not_superseded()?;
    let lock = if needs_commit_lock(destination) { tree.staging.lock_commit() } else { None };

    leave_out_superseded(destination, &mut failures)?;
    let is_superseded = failures.count() > 0;
    leave_out_bad_files(tree, trailer, &mut notices, &mut failures)?;
    recheck_destination(destination, book)?;
    // A root that is staged in a temporary folder would be given its mode there, for anyone to read.
    anyhow::ensure!(
        !tree.staging.is_elsewhere()
            || plan.is_in_place(0)
            || (plan.is(0, EXISTS) && !plan.manifest().is_one_file()),
        "cannot write {}: it was removed or replaced during the transfer",
        plan.display_path(0)
    );
    for id in plan.manifest().ids().filter(|&id| !plan.may_stay(id)) {
        destination.hash_index.distrust(id);
    }
    name_blockers(tree, Report::Notices(&mut notices))?;
    let mut changed = plan.manifest().ids().any(|id| plan.changes(id));
    if let Some(everything) = plan.removal_filter() {
        changed |=
            remove_extras(plan, &everything, Removal::ListOnly, Report::Notices(&mut notices))?;
    }
    note_what_is_missing(plan, &mut notices);
    let switches = plan.write_options.atomic && (changed || tree.staging.made().is_some());
    finish_staging(tree, switches, &mut notices)?;
    record_and_sync(destination, &committing, changed, book)?;
    let committed = if switches {
        switch(tree, lock, &mut notices)
    } else {
        merge(destination, &committing, lock, &mut notices)
    };
    committed.inspect_err(|_| committing.withdraw(destination.job))?;
    destination.hash_index.save(&plan.payload, book);

    let outcome = match failures.into_lines() {
        lines if lines.is_empty() => Outcome {
            blake3: trailer.blake3.map(|hash| FileHash(*hash).to_string()),
            ..Outcome::ok()
        },
        lines if is_superseded => TransferError::Superseded(lines.join("; ")).into(),
        lines => TransferError::SourceFailed(lines.join("; ")).into(),
    };
    let path = Some(plan.display_path(0));
    let changed = Some(destination.history.has_changed());
    Ok(Outcome { path, changed, grew: trailer.grew, notices: notices.into_lines(), ..outcome })
}

/// Adds a notice for a missing basis, snapshot, user or group.
fn note_what_is_missing(plan: &Plan, notices: &mut Notices) {
    let WriteOptions { basis, link_dest, .. } = &plan.write_options;
    for (verb, glob) in
        [("found no basis like", basis), ("found no readable folder to link to in", link_dest)]
    {
        if let Some(glob) = glob.as_ref().filter(|_| plan.location.basis.is_none()) {
            notices.add(verb, glob.as_bytes(), "");
        }
    }
    for (account, number) in plan.archive.iter().flat_map(|archive| &archive.unknown) {
        notices.add("found no", account.as_bytes(), &format!(", and kept the number {number}"));
    }
}

/// A commit that is one rename needs no lock. A resumed transfer takes the lock in order to
/// clear the one that its last run left.
fn needs_commit_lock(destination: &Destination) -> bool {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let has_work = tree.staging.made().is_some() || destination.history.has_changed();
    has_work
        && !plan.manifest().is_one_file()
        && plan.at_dest().stat(0).is_ok_and(|root| root.is_some())
}

/// The last steps before the destination changes. The record and the staging go to different
/// disks, or share a flush, so they are synced at the same time.
fn record_and_sync(
    destination: &Destination,
    committing: &Committing,
    changed: bool,
    book: &HashBook,
) -> anyhow::Result<()> {
    let tree = destination.staged_tree();
    let record = || committing.record(destination.written(), changed);
    let (written, synced) = std::thread::scope(|scope| {
        let recording = std::thread::Builder::new().spawn_scoped(scope, record);
        let synced = sync_staging(tree);
        let recorded = recording.map(|it| it.join().expect("recording does not panic"));
        (recorded.unwrap_or_else(|_| record()), synced)
    });
    match synced.and_then(|()| recheck_staging(destination, book)) {
        Ok(()) => committing.announce(written, changed),
        Err(error) => {
            committing.retract();
            return Err(error);
        }
    }
    Ok(())
}
