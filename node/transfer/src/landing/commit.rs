//! The commit: finish the staging, make it durable, and only then rename it into place.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, anyhow, ensure};
use covey_chunking::{EntryId, FileHash, Kind, Skip};
use covey_job::{Outcome, Status};
use covey_swarm::HashBook;

use super::notices::Notices;
use super::remove::remove_all;
use super::{BLOCKED, EXISTS, KEEPABLE, Landing, RETOUCH, SPOILED, STAGED};
use crate::os::{self, Folder, Stat};
use crate::seal::{Seal, Spoil};
use crate::tree::{Cursor, Site};

/// Up to this many entries are synced one by one. More share one sync of their whole file system.
const FEW_ENTRIES: usize = 16;

impl Landing {
    pub(crate) fn commit(&self, seal: &Seal, book: &HashBook) -> anyhow::Result<Outcome> {
        let commit = || self.recheck_kept(book).and_then(|()| self.put_in_place(seal));
        self.turn.take(commit).map_err(|later| {
            anyhow!("left {} as it is: the later job {later} has already written it", self.shown(0))
        })?
    }

    fn put_in_place(&self, seal: &Seal) -> anyhow::Result<Outcome> {
        let (mut notices, mut failures) = (Notices::default(), Notices::default());
        self.behind.finish().map_err(|error| self.cannot_write(0, error))?;
        self.set_aside(seal, &mut notices, &mut failures)?;
        self.name_blockers(&mut notices)?;
        if let Some(everything) = self.removal_filter() {
            self.changed.fetch_or(self.remove_extras(&everything, true, &mut notices)?, Relaxed);
        }
        if let Some(glob) = self.placing.basis.as_ref().filter(|_| self.place.basis.is_none()) {
            notices.add("found no basis like", glob.as_bytes(), "");
        }
        if self.placing.atomic && (self.changed.load(Relaxed) || self.staging.made().is_some()) {
            self.finish_staging(true)?;
            self.switch(&mut notices)?;
        } else {
            self.finish_staging(false)?;
            self.merge(&mut notices)?;
        }
        let outcome = match failures.into_lines() {
            lines if lines.is_empty() => Outcome {
                blake3: seal.blake3.map(|hash| FileHash(*hash).to_string()),
                ..Outcome::ok()
            },
            lines => Outcome::not_ok(Status::Failed, lines.join("; ")),
        };
        let (path, changed) = (Some(self.shown(0)), Some(self.changed.load(Relaxed)));
        Ok(Outcome { path, changed, grew: seal.grew, notices: notices.into_lines(), ..outcome })
    }

    /// Names what the source could not send, and takes any bytes of it out of staging.
    fn set_aside(
        &self,
        seal: &Seal,
        notices: &mut Notices,
        failures: &mut Notices,
    ) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let path = |id| if id == 0 { manifest.name(0).into() } else { manifest.path(id) };
        ensure!(
            seal.unnamed == 0,
            "{} files changed or could not be read; try again when the folder is quieter",
            seal.spoiled.len() as u64 + u64::from(seal.unnamed)
        );
        for &(id, why) in seal.spoiled.iter().filter(|(id, _)| manifest.ids().contains(id)) {
            let remark = if matches!(why, Spoil::Changed) {
                ": it changed while it was read"
            } else {
                ": it cannot be read"
            };
            failures.add("left out", &path(id), remark);
            self.set(id, SPOILED);
            if let Some(mut staged) = self.in_staging().filter(|_| id > 0 && self.is(id, STAGED)) {
                staged
                    .locate(id)
                    .and_then(|(folder, name)| folder.remove(name))
                    .map_err(|error| self.cannot_write(id, error))?;
            }
        }
        for id in manifest.ids() {
            match manifest.entry(id).kind {
                Kind::Skipped(Skip::Special) => {
                    notices.add("skipped", &path(id), ": it is a socket, device or FIFO")
                }
                Kind::Skipped(Skip::Unreadable) => {
                    failures.add("left out", &path(id), ": it cannot be read")
                }
                Kind::HardLink { to } if self.is(to, SPOILED) => self.set(id, SPOILED),
                _ => {}
            }
        }
        Ok(())
    }

    /// Stages all that has no pieces and, if the staging is to be `whole`, all that stays as it is.
    fn finish_staging(&self, whole: bool) -> anyhow::Result<()> {
        let (manifest, mut dest, mut staged) = (self.manifest(), self.at_dest(), None);
        for id in manifest.ids().filter(|&id| !self.is(id, SPOILED)) {
            let needed = match manifest.entry(id).kind {
                Kind::Skipped(_) => false,
                Kind::File { .. } if self.is(id, STAGED) => id == 0 || self.payload.is_large(id),
                Kind::File { .. } => whole || !self.is(id, KEEPABLE),
                Kind::HardLink { to } if self.is(to, STAGED) => true,
                _ => whole || !self.is(id, EXISTS),
            };
            if needed {
                let cannot = |error| self.cannot_write(id, error);
                let staged = match &mut staged {
                    Some(staged) => staged,
                    None => staged.insert(self.making_staging().map_err(cannot)?),
                };
                self.stage(id, staged, &mut dest).map_err(cannot)?;
                self.set(id, STAGED);
            }
        }
        Ok(())
    }

    fn stage(&self, id: EntryId, staged: &mut Cursor, dest: &mut Cursor) -> io::Result<()> {
        match self.manifest().entry(id).kind {
            Kind::Folder { .. } if id == 0 => Ok(()),
            Kind::Folder { .. } => staged.enter(id)?.set_own_mode(self.meta(id).mode | 0o700),
            Kind::File { .. } if self.is(id, KEEPABLE) && !self.is(id, STAGED) => {
                dest.locate(id).and_then(|(folder, name)| folder.link(name, staged.locate(id)?))
            }
            Kind::File { .. } => {
                let (folder, name) = staged.locate(id)?;
                self.finish_file(id, &folder.write(name)?, (folder, name))
            }
            Kind::HardLink { to } => {
                let mut first = self
                    .in_staging()
                    .filter(|_| self.is(to, STAGED))
                    .unwrap_or_else(|| self.at_dest());
                first.locate(to).and_then(|(folder, name)| folder.link(name, staged.locate(id)?))
            }
            _ => self.make_symlink(id, staged.locate(id)?),
        }
    }

    fn make_symlink(&self, id: EntryId, (folder, name): (&Folder, &[u8])) -> io::Result<()> {
        folder.symlink(name, self.manifest().target(id))?;
        folder.set_owner(name, self.owner)?;
        folder.set_modified(name, self.meta(id))
    }

    /// Puts the whole staged folder in the old one's place, in one step.
    fn switch(&self, notices: &mut Notices) -> anyhow::Result<()> {
        let (staging, dest) =
            (self.staging.made().context("nothing was staged")?, &self.place.site);
        self.retouch(Cursor::new(staging, self.manifest()), notices)?;
        let is_there = || dest.folder.stat(&dest.name).map(|it| it.is_some());
        let switched = staging.folder.sync_everything().and_then(|()| match is_there()? {
            true => dest.folder.exchange(&staging.name, &dest.name).map_err(|error| {
                match error.kind() {
                    ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                        io::Error::other("its file system cannot swap two folders")
                    }
                    ErrorKind::ResourceBusy | ErrorKind::CrossesDevices => {
                        io::Error::other("it is a mount point, or cannot be moved")
                    }
                    _ => error,
                }
            }),
            false => staging.folder.rename(&staging.name, (&dest.folder, &dest.name)),
        });
        switched.and_then(|()| dest.folder.sync()).map_err(|error| self.cannot_write(0, error))?;
        // From here on pieces are served from the destination: the staging's name is the old folder's.
        self.states.iter().for_each(|state| _ = state.fetch_and(!STAGED, Relaxed));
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
    fn merge(&self, notices: &mut Notices) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let moves = |&id: &EntryId| self.is(id, STAGED) && !self.is(id, SPOILED);
        let few = Some(Vec::from_iter(manifest.ids().filter(moves).take(FEW_ENTRIES + 1)))
            .filter(|it| it.len() <= FEW_ENTRIES);
        if let Some(staging) = self.staging.made() {
            self.barrier(staging, few.as_deref()).map_err(|error| self.cannot_write(0, error))?;
            let (mut staged, mut dest, mut id) =
                (Cursor::new(staging, manifest), self.at_dest(), 0);
            while manifest.ids().contains(&id) {
                let moved = moves(&id)
                    && self
                        .move_in(id, &mut staged, &mut dest)
                        .map_err(|error| self.cannot_write(id, error))?;
                // Once the root has been renamed, the staging's name is free for another transfer.
                (moved && id == 0).then(|| self.staging.let_go());
                id = if moved { manifest.after(id) } else { id + 1 };
            }
            // Before Windows 10, a folder stays for as long as it is open.
            drop(staged);
            self.remove_staging(notices);
        }
        let deleted = self.placing.delete && self.remove_extras(&self.filter, false, notices)?;
        self.changed.fetch_or(deleted, Relaxed);
        self.retouch(self.at_dest(), notices)?;
        let mut dest = self.at_dest();
        let synced = match few.filter(|_| !deleted) {
            Some(few) => few.into_iter().try_for_each(|id| dest.locate(id)?.0.sync()),
            None => dest.enter(0).and_then(Folder::sync_everything),
        };
        synced.map_err(|error| self.cannot_write(0, error))
    }

    fn barrier(&self, staging: &Site, few: Option<&[EntryId]>) -> io::Result<()> {
        let mut staged = Cursor::new(staging, self.manifest());
        let has_own_inode = |&&id: &&EntryId| {
            matches!(self.manifest().entry(id).kind, Kind::File { .. } | Kind::Folder { .. })
        };
        let opened = few.map(|few| {
            few.iter()
                .filter(has_own_inode)
                .map(|&id| staged.read(id))
                .collect::<io::Result<Vec<_>>>()
        });
        match opened {
            Some(Ok(files)) => files.iter().try_for_each(os::sync),
            _ => staging.folder.sync_everything(),
        }
    }

    /// Says whether all that is in it has gone with it.
    fn move_in(&self, id: EntryId, staged: &mut Cursor, dest: &mut Cursor) -> io::Result<bool> {
        let (from, (folder, name)) = (staged.locate(id)?, dest.locate(id)?);
        let put = || {
            if self.is(id, BLOCKED) {
                remove_all(folder, name)?;
            }
            match from.0.rename(from.1, (folder, name)) {
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                    self.copy_in(id, from, (folder, name)).map(|()| false)
                }
                // Another transfer has made this folder meanwhile.
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
                moved => moved.map(|()| true),
            }
        };
        if id == 0 { put() } else { folder.unlocked(put) }
    }

    /// For an entry whose folder is another file system than the staging's.
    fn copy_in(
        &self,
        id: EntryId,
        from: (&Folder, &[u8]),
        (folder, name): (&Folder, &[u8]),
    ) -> io::Result<()> {
        let temporary = &super::staging::name_for(&covey_link::random())[..];
        let made = match self.manifest().entry(id).kind {
            Kind::Folder { .. } => return folder.create_folder(name),
            Kind::Symlink { .. } => self.make_symlink(id, (folder, temporary)),
            Kind::HardLink { to } => self
                .at_dest()
                .locate(to)
                .and_then(|first| first.0.link(first.1, (folder, temporary))),
            _ => folder.create(temporary).and_then(|mut file| {
                io::copy(&mut from.0.read(from.1)?, &mut file)?;
                self.finish_file(id, &file, (folder, temporary)).and_then(|()| file.sync_all())
            }),
        };
        made.and_then(|()| folder.rename(temporary, (folder, name)))
            .inspect_err(|_| _ = folder.remove(temporary))
    }

    /// Sets the modes, owners and times of folders, and of what has stayed in place. It goes
    /// backwards, since a folder's mode may shut out what is in it.
    fn retouch(&self, mut at: Cursor, notices: &mut Notices) -> anyhow::Result<()> {
        for id in self.manifest().ids().rev().filter(|&id| !self.is(id, SPOILED)) {
            let stayed = self.is(id, EXISTS) && !self.is(id, STAGED);
            let retouched = match self.manifest().entry(id).kind {
                Kind::Folder { .. } => {
                    at.enter(id).and_then(|folder| self.retouch_folder(id, folder))
                }
                Kind::File { .. } if stayed && self.is(id, RETOUCH) => at
                    .locate(id)
                    .and_then(|place| self.finish_file(id, &place.0.read(place.1)?, place)),
                Kind::Symlink { .. } if stayed => at.locate(id).and_then(|(folder, name)| {
                    let meta = self.meta(id);
                    let stale = folder.stat(name)?.is_some_and(|it| !same_time(it, meta));
                    if stale { folder.set_modified(name, meta) } else { Ok(()) }
                }),
                _ => Ok(()),
            };
            match retouched {
                // Anyone who may write in a folder may push to it, and need not own it.
                Err(error)
                    if stayed
                        && error.kind() == ErrorKind::PermissionDenied
                        && self.placing.owner.is_none() =>
                {
                    if self.is(id, RETOUCH) {
                        notices.add(
                            "could not set the mode and time of",
                            &self.manifest().path(id),
                            "",
                        );
                    }
                }
                retouched => retouched.map_err(|error| self.cannot_write(id, error))?,
            }
        }
        Ok(())
    }

    fn retouch_folder(&self, id: EntryId, folder: &Folder) -> io::Result<()> {
        let (now, meta, os::Owner { uid, gid }) =
            (Stat::of(folder.file())?, self.meta(id), self.owner);
        let is_given = id == 0 && self.place.is_given;
        if !same_time(now, meta) {
            folder.set_modified(b".", meta)?;
        }
        if !is_given
            && (uid.is_some_and(|uid| uid != now.uid) || gid.is_some_and(|gid| gid != now.gid))
        {
            folder.set_owner(b".", self.owner)?;
        }
        if !is_given && now.meta.mode != meta.mode {
            folder.set_own_mode(meta.mode)
        } else {
            Ok(())
        }
    }
}

fn same_time(stat: Stat, meta: covey_chunking::Meta) -> bool {
    covey_chunking::Meta { mode: meta.mode, ..stat.meta } == meta
}
