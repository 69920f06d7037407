//! The commit: finish the staging, make it durable, and only then rename it into place.

use std::io::{self, ErrorKind};

use anyhow::Context;
use covey_chunking::{EntryId, FileHash, Kind, Skip};
use covey_report::Outcome;
use covey_spec::WriteOptions;
use covey_swarm::HashBook;

use super::errors::MOUNTED_FILE;
use super::history::Committing;
use super::notices::Notices;
use super::remove::{Removal, Report, is_gone, is_not_empty, remove_all};
use super::staging::{CommitLock, random_name};
use super::written_paths::{Superseded, WrittenPaths, path_names};
use super::{
    BLOCKED, Destination, EXISTS, LATER_MODE, LATER_OWNER, LEFT_OUT, LINKS, OTHER_DEVICE, STAGED,
    VANISHED, WRONG_RIGHTS,
};
use crate::cursor::Cursor;
use crate::error::TransferError;
use crate::hash_index::Renames;
use crate::os::{self, Folder, Type};
use crate::trailer::{FileProblem, LiveChanges, Trailer};

impl Destination {
    pub(crate) fn commit(&self, trailer: &Trailer, book: &HashBook) -> anyhow::Result<Outcome> {
        let mut notices = Notices::default();
        let mut failures = Notices::default();
        self.write_behind.finish().map_err(|error| self.cannot_write(0, error))?;
        let committing = self.history.commit();
        self.check_not_superseded()?;
        let lock = if self.needs_commit_lock() { self.staging.lock_commit() } else { None };

        self.leave_out_superseded(&mut failures)?;
        let is_superseded = failures.count() > 0;
        self.leave_out_bad_files(trailer, &mut notices, &mut failures)?;
        self.recheck_destination(book)?;
        // A root that is staged in a temporary folder would be given its mode there, for anyone to read.
        anyhow::ensure!(
            !self.staging.is_elsewhere()
                || self.is_in_place(0)
                || (self.is(0, EXISTS) && !self.manifest().is_one_file()),
            "cannot write {}: it was removed or replaced during the transfer",
            self.display_path(0)
        );
        for id in self.manifest().ids().filter(|&id| !self.may_stay(id)) {
            self.hash_index.distrust(id);
        }
        self.name_blockers(Report::Notices(&mut notices))?;
        let mut changed = self.manifest().ids().any(|id| self.changes(id));
        if let Some(everything) = self.removal_filter() {
            changed |=
                self.remove_extras(&everything, Removal::ListOnly, Report::Notices(&mut notices))?;
        }
        self.note_what_is_missing(&mut notices);
        let switches = self.write_options.atomic && (changed || self.staging.made().is_some());
        self.finish_staging(switches, &mut notices)?;
        self.record_and_sync(&committing, changed, book)?;
        let committed = if switches {
            self.switch(lock, &mut notices)
        } else {
            self.merge(&committing, lock, &mut notices)
        };
        committed.inspect_err(|_| committing.withdraw(self.job))?;
        self.hash_index.save(&self.payload, book);

        let outcome = match failures.into_lines() {
            lines if lines.is_empty() => Outcome {
                blake3: trailer.blake3.map(|hash| FileHash(*hash).to_string()),
                ..Outcome::ok()
            },
            lines if is_superseded => TransferError::Superseded(lines.join("; ")).into(),
            lines => TransferError::SourceFailed(lines.join("; ")).into(),
        };
        let path = Some(self.display_path(0));
        let changed = Some(self.history.has_changed());
        Ok(Outcome { path, changed, grew: trailer.grew, notices: notices.into_lines(), ..outcome })
    }

    /// Adds a notice for a missing basis, snapshot, user or group.
    fn note_what_is_missing(&self, notices: &mut Notices) {
        let WriteOptions { basis, link_dest, .. } = &self.write_options;
        for (verb, glob) in
            [("found no basis like", basis), ("found no readable folder to link to in", link_dest)]
        {
            if let Some(glob) = glob.as_ref().filter(|_| self.location.basis.is_none()) {
                notices.add(verb, glob.as_bytes(), "");
            }
        }
        for (account, number) in self.archive.iter().flat_map(|archive| &archive.unknown) {
            notices.add("found no", account.as_bytes(), &format!(", and kept the number {number}"));
        }
    }

    /// Fails if a later job has left this one nothing to do.
    pub(crate) fn check_not_superseded(&self) -> Result<(), TransferError> {
        let later = self.history.later();
        if later.is_empty() {
            return Ok(());
        }
        let own = self.written();
        match later.iter().find(|later| own.yields_to(later, self.manifest())) {
            Some(later) => Err(TransferError::Superseded(format!(
                "left {} as it is: the later job {} has already written it",
                self.display_path(0),
                later.job
            ))),
            None => Ok(()),
        }
    }

    /// A commit that is one rename needs no lock. A resumed transfer takes the lock in order to
    /// clear the one that its last run left.
    fn needs_commit_lock(&self) -> bool {
        let has_work = self.staging.made().is_some() || self.history.has_changed();
        has_work
            && !self.manifest().is_one_file()
            && self.at_dest().stat(0).is_ok_and(|root| root.is_some())
    }

    fn written(&self) -> WrittenPaths {
        let root = path_names(&self.location.real);
        WrittenPaths::new(self.job, root, self.manifest(), &self.write_options, &self.rules)
    }

    /// The last steps before the destination changes. The record and the staging go to different
    /// disks, or share a flush, so they are synced at the same time.
    fn record_and_sync(
        &self,
        committing: &Committing,
        changed: bool,
        book: &HashBook,
    ) -> anyhow::Result<()> {
        let record = || committing.record(self.written(), changed);
        let (written, synced) = std::thread::scope(|scope| {
            let recording = std::thread::Builder::new().spawn_scoped(scope, record);
            let synced = self.sync_staging();
            let recorded = recording.map(|it| it.join().expect("recording does not panic"));
            (recorded.unwrap_or_else(|_| record()), synced)
        });
        match synced.and_then(|()| self.recheck_staging(book)) {
            Ok(()) => committing.announce(written, changed),
            Err(error) => {
                committing.retract();
                return Err(error);
            }
        }
        Ok(())
    }

    /// Leaves alone each path that a later job has written or deleted.
    fn leave_out_superseded(&self, failures: &mut Notices) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let root = path_names(&self.location.real);
        for later in self.history.later() {
            for (id, superseded) in later.supersedes(&root, manifest) {
                if superseded == Superseded::SharedFolder {
                    self.set(id, LATER_MODE | if later.sets_owner { LATER_OWNER } else { 0 });
                } else if !self.is(id, LEFT_OUT) {
                    let remark = format!(": the later job {} has already written it", later.job);
                    failures.add("left out", &manifest.path(id), &remark);
                    self.leave_out(id)?;
                }
            }
        }
        Ok(())
    }

    /// Takes an entry, and all that is in it, out of the commit and out of staging.
    fn leave_out(&self, id: EntryId) -> anyhow::Result<()> {
        for inside in id..self.manifest().after(id) {
            self.set(inside, LEFT_OUT);
        }
        let Some(mut staged) = self.in_staging().filter(|_| id > 0) else { return Ok(()) };
        match staged.locate(id).and_then(|(folder, name)| remove_all(folder, name)) {
            Err(error) if !is_gone(&error) => Err(self.cannot_write(id, error)),
            _ => Ok(()),
        }
    }

    /// Names what the source could not send, and takes any bytes of it out of staging.
    pub(super) fn leave_out_bad_files(
        &self,
        trailer: &Trailer,
        notices: &mut Notices,
        failures: &mut Notices,
    ) -> anyhow::Result<()> {
        let manifest = self.manifest();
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
            self.leave_out(id)?;
        }
        if let Some(live) = &trailer.live {
            self.take_live_changes(live, notices)?;
        }
        for id in manifest.ids() {
            match manifest.entry(id).kind {
                Kind::Skipped(Skip::Special) => {
                    notices.add("skipped", &path(id), ": it is a socket, device or FIFO")
                }
                Kind::Skipped(Skip::Unreadable) => {
                    failures.add("left out", &path(id), ": it cannot be read")
                }
                Kind::HardLink { to } if self.is(to, VANISHED) => {
                    notices.add(
                        "left out",
                        &path(id),
                        ": it is a hard link to a file that vanished",
                    );
                    self.set(id, LEFT_OUT);
                }
                Kind::HardLink { to } if self.is(to, LEFT_OUT) => self.set(id, LEFT_OUT),
                _ => {}
            }
        }
        Ok(())
    }

    /// Names the files of a live source that have changed, and leaves out those that have vanished.
    fn take_live_changes(&self, live: &LiveChanges, notices: &mut Notices) -> anyhow::Result<()> {
        let ids = self.manifest().ids();
        for id in live
            .vanished
            .iter()
            .flat_map(|&(first, last)| first..last.saturating_add(1).min(ids.end))
        {
            notices.add("left out", &self.notice_path(id), ": it vanished before it was read");
            self.set(id, VANISHED);
            self.leave_out(id)?;
        }
        for &id in live.changed.iter().filter(|id| ids.contains(id)) {
            notices.add("changed during the push:", &self.notice_path(id), "");
        }
        notices.add_unnamed("changed during the push:", live.more_changed as usize);
        Ok(())
    }

    /// Puts the whole staged folder in the old one's place, in one step.
    fn switch(&self, lock: Option<CommitLock>, notices: &mut Notices) -> anyhow::Result<()> {
        let staging = self.staging.made().context("nothing was staged")?;
        let dest = &self.location.root_entry;
        let exchange = || {
            dest.folder.exchange(&staging.name, &dest.name).map_err(|error| {
                match error.kind() {
                    ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                        io::Error::other("its file system cannot swap two folders")
                    }
                    ErrorKind::ResourceBusy | ErrorKind::CrossesDevices => {
                        io::Error::other("it is a mount point, or cannot be moved")
                    }
                    _ => error,
                }
            })?;
            self.staging.note_swapped();
            Ok(())
        };
        let switch = || {
            if dest.folder.stat(&dest.name)?.is_some() {
                return exchange();
            }
            match staging.folder.rename(&staging.name, (&dest.folder, &dest.name)) {
                Ok(()) => self.staging.release(),
                Err(error) if is_not_empty(&error) => exchange()?,
                Err(error) => return Err(error),
            }
            Ok(())
        };
        switch().map_err(|error| self.cannot_write(0, error))?;
        // From here on pieces are served from the destination: the staging's name is the old folder's.
        for id in self.manifest().ids() {
            self.clear(id, STAGED | LINKS);
        }
        drop(lock);
        self.sync_folder(&dest.folder).map_err(|error| self.cannot_write(0, error))?;
        self.remove_staging(notices);
        Ok(())
    }

    /// The new files are in place by now, so a failure is only a notice.
    fn remove_staging(&self, notices: &mut Notices) {
        if let Err(error) = self.staging.remove() {
            notices.warn(format!("{error:#}"));
        }
    }

    /// Moves each staged file, and each folder that is wholly new, into the destination.
    fn merge(
        &self,
        committing: &Committing,
        lock: Option<CommitLock>,
        notices: &mut Notices,
    ) -> anyhow::Result<()> {
        let manifest = self.manifest();
        if let Some(mut staged) = self.in_staging() {
            let mut dest = self.at_dest();
            let mut renames = Renames::new(&self.hash_index);
            let mut id = 0;
            while manifest.ids().contains(&id) {
                let moved = self.is_to_move(id)
                    && self
                        .move_in(id, &mut staged, &mut dest, &mut renames, notices)
                        .map_err(|error| self.cannot_write(id, error))?;
                // Once the root has been renamed, the staging's name is free for another transfer.
                if moved && id == 0 {
                    self.staging.release();
                }
                id = if moved { manifest.after(id) } else { id + 1 };
            }
            drop(renames);
            // Before Windows 10, a folder stays for as long as it is open.
            drop(staged);
            self.remove_staging(notices);
        }
        let mut deleted = self.remove_stale_files(notices)?;
        if self.write_options.delete {
            // A first deletion is recorded before it is made, like any other change.
            let is_recorded = self.history.has_changed();
            if is_recorded
                || self.remove_extras(&self.filter, Removal::ListOnly, Report::Nothing)?
            {
                if !is_recorded {
                    committing.announce(committing.record(self.written(), true), true);
                }
                deleted =
                    self.remove_extras(&self.filter, Removal::Delete, Report::Notices(notices))?;
            }
        }
        // The lock may be inside the root, whose time its removal would move.
        drop(lock);
        self.apply_metadata(self.at_dest(), notices)?;

        // A run that was cut short may have left any of its changes unsynced.
        let has_changed_rights =
            manifest.ids().any(|id| self.is(id, WRONG_RIGHTS) && !self.is(id, STAGED | LEFT_OUT));
        let only_moved = !deleted && !has_changed_rights && !self.history.is_resumed();
        let moved = if only_moved { self.few_staged(0) } else { None };
        self.sync_destination(moved).map_err(|error| self.cannot_write(0, error))
    }

    /// Moves one entry into the destination. Returns true if everything in it has moved with it.
    fn move_in(
        &self,
        id: EntryId,
        staged: &mut Cursor,
        dest: &mut Cursor,
        renames: &mut Renames,
        notices: &mut Notices,
    ) -> io::Result<bool> {
        if self.is_in_place(id) {
            renames.release_all();
            self.hash_index.distrust(id);
            return self
                .write_in_place(id, &self.reopen_finished(id, staged)?, dest, notices)
                .map(|()| false);
        }
        let from = staged.locate(id)?;
        if self.is(id, BLOCKED) || self.is(self.manifest().entry(id).parent, OTHER_DEVICE) {
            renames.release_all();
        } else {
            renames.before(id, self.manifest().size(id), from);
        }
        let (folder, name) = dest.locate(id)?;
        let is_folder = matches!(self.manifest().entry(id).kind, Kind::Folder { .. });
        let mut put = || {
            // A folder that another host has made meanwhile is merged into, even if it is empty.
            if is_folder && folder.stat(name)?.is_some_and(|it| it.kind == Type::Folder) {
                return Ok(false);
            }
            if self.is(id, BLOCKED) {
                remove_all(folder, name)?;
            }
            match from.0.rename(from.1, (folder, name)) {
                Ok(()) => Ok(true),
                Err(error) if is_folder && is_not_empty(&error) => Ok(false),
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                    self.copy_in(id, from, (folder, name), notices).map(|()| false)
                }
                Err(error) => Err(error),
            }
        };
        let moved = if id == 0 { put() } else { folder.unlocked(put) };
        moved.map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy if !is_folder => io::Error::other(MOUNTED_FILE),
            _ => error,
        })
    }

    /// Copies an entry whose folder is on another file system than the staging.
    fn copy_in(
        &self,
        id: EntryId,
        from: (&Folder, &[u8]),
        (folder, name): (&Folder, &[u8]),
        notices: &mut Notices,
    ) -> io::Result<()> {
        let temporary = &random_name()[..];
        let made = match self.manifest().entry(id).kind {
            Kind::Folder { .. } => {
                let mode = self.wanted().mode_while_open(id);
                folder.create_folder(name, mode)?;
                folder.enter(name)?.set_own_mode(mode)?;
                return self.sync_folder(folder);
            }
            Kind::Symlink { .. } => self.make_symlink(id, (folder, temporary), notices),
            Kind::Special(special) => self.make_special(id, special, (folder, temporary)),
            Kind::HardLink { to } => self
                .at_dest()
                .locate(to)
                .and_then(|first| first.0.link(first.1, (folder, temporary))),
            _ => folder.create(temporary).and_then(|mut file| {
                io::copy(&mut from.0.read_own(from.1)?, &mut file)?;
                let old = self.old_rights(id, &mut self.at_dest())?;
                self.finish_replacement(id, &file, (folder, temporary), old, notices)?;
                file.sync_all()?;
                os::close(file)
            }),
        };
        made.and_then(|()| folder.rename(temporary, (folder, name)))
            .inspect_err(|_| _ = folder.remove(temporary))
    }
}
