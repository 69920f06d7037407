//! Finishes the staging for the commit, and gives entries their owners, modes and times.

use std::fs::File;
use std::io::{self, ErrorKind};

use covey_chunking::{EntryId, Kind, Meta, Special};

use super::delta::OldVersions;
use super::notices::Notices;
use super::permissions::OldRights;
use super::remove::is_gone;
use super::{
    Destination, EXISTS, KEEPABLE, LATER_MODE, LATER_OWNER, LEFT_OUT, LINKS, OTHER_OWNER, PLANTED,
    STAGED, WRONG_METADATA, WRONG_RIGHTS, cannot_give_owner,
};
use crate::archive::{Holder, LocalRights};
use crate::cursor::Cursor;
use crate::os::{self, Folder, Owner, Stat, Type};

pub(super) const SET_ID_BITS: u16 = 0o6000;

impl Destination {
    /// Stages every entry that has no pieces. If the staging is to be `whole`, also stages the
    /// entries that stay as they are.
    pub(super) fn finish_staging(&self, whole: bool, notices: &mut Notices) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let mut old = self.old_versions();
        let mut staged = None;
        for id in manifest.ids().filter(|&id| !self.is(id, LEFT_OUT)) {
            let needed = match manifest.entry(id).kind {
                Kind::Skipped(_) => false,
                Kind::File { .. } => whole || self.is(id, STAGED | LINKS) || !self.is(id, KEEPABLE),
                Kind::HardLink { to } if self.is(to, STAGED) && !self.is_in_place(to) => true,
                _ => whole || !self.is(id, EXISTS),
            };
            self.note_lost_rights(id, whole, notices);
            if needed {
                let failed = |error| self.cannot_stage(id, error);
                let staged = match &mut staged {
                    Some(staged) => staged,
                    None => staged.insert(self.ensure_staging().map_err(failed)?),
                };
                self.stage(id, staged, &mut old, notices).map_err(failed)?;
                self.set(id, STAGED);
            }
        }
        match staged {
            Some(staged) if whole => self.apply_metadata(staged, notices),
            _ => Ok(()),
        }
    }

    /// Adds a notice if an entry will lack rights that the source's entry, or the one that it
    /// replaces, has.
    fn note_lost_rights(&self, id: EntryId, whole: bool, notices: &mut Notices) {
        let entry = self.manifest().entry(id);
        let is_folder = matches!(entry.kind, Kind::Folder { .. });
        if self.is(id, PLANTED) && self.archive.is_none() && (whole || !is_folder) {
            let remark = ": anyone could have put it there; --owner gives it one";
            notices.add("did not keep the owner of", &self.notice_path(id), remark);
        }
        if matches!(entry.kind, Kind::File { .. })
            && entry.meta.mode & SET_ID_BITS & !self.wanted().meta(id).mode != 0
            && self.write_options.mode.is_none()
            && (self.changes(id) || self.is(id, STAGED))
        {
            notices.add("dropped the set-id bits of", &self.notice_path(id), "");
        }
    }

    fn stage(
        &self,
        id: EntryId,
        staged: &mut Cursor,
        old: &mut OldVersions,
        notices: &mut Notices,
    ) -> io::Result<()> {
        let dest = &mut old.0;
        match self.manifest().entry(id).kind {
            Kind::Folder { .. } => self.make_folder(id, staged),
            Kind::File { .. } => {
                self.check_not_mounted(id, dest)?;
                if self.is(id, KEEPABLE) && !self.is(id, STAGED) {
                    self.link_kept(id, self.ensure_parent(id, staged)?, old)
                } else {
                    self.finish_staged_file(id, staged, dest, notices)
                }
            }
            Kind::HardLink { to } => {
                let mut first = self
                    .in_staging()
                    .filter(|_| self.is(to, STAGED) && !self.is_in_place(to))
                    .unwrap_or_else(|| self.at_dest());
                let (folder, name) = first.locate(to)?;
                folder.link(name, self.ensure_parent(id, staged)?)?;
                self.note_lost_owner(id, staged, dest, notices)
            }
            Kind::Special(special) => {
                self.make_special(id, special, self.ensure_parent(id, staged)?)
            }
            _ => self.make_symlink(id, self.ensure_parent(id, staged)?, notices),
        }
    }

    /// A hard link has its first name's owner and group, whatever those of the file that it replaces.
    fn note_lost_owner(
        &self,
        id: EntryId,
        staged: &mut Cursor,
        dest: &mut Cursor,
        notices: &mut Notices,
    ) -> io::Result<()> {
        let may_replace = self.is(self.manifest().entry(id).parent, EXISTS);
        if may_replace
            && self.wanted().owner_of(id) == Owner::default()
            && let Some(old) = dest.stat(id)?.filter(|old| old.kind == Type::File)
            && staged.stat(id)?.is_some_and(|new| (new.uid, new.gid) != (old.uid, old.gid))
        {
            notices.add(
                "could not keep the owner of",
                &self.notice_path(id),
                ": it is now a hard link to another file",
            );
        }
        Ok(())
    }

    fn link_kept(
        &self,
        id: EntryId,
        to: (&Folder, &[u8]),
        old: &mut OldVersions,
    ) -> io::Result<()> {
        let link = |old: &mut OldVersions| {
            self.tree_of_old(id, old).locate(id).and_then(|(at, name)| at.link(name, to))
        };
        match link(old) {
            // A host that shares the file system has swapped the folder that the cursor has open.
            Err(error) if is_gone(&error) => link(&mut self.old_versions()),
            linked => linked,
        }
    }

    /// A small file was finished when it was written, and is opened again only to get old rights.
    fn finish_staged_file(
        &self,
        id: EntryId,
        staged: &mut Cursor,
        dest: &mut Cursor,
        notices: &mut Notices,
    ) -> io::Result<()> {
        let old = if self.is_in_place(id) { None } else { self.old_rights(id, dest)? };
        let is_finished = self.is(id, STAGED) && id > 0 && !self.payload.is_large(id);
        if is_finished {
            if let Some(old) = old {
                let file = self.reopen_finished(id, staged)?;
                self.keep_rights(id, &file, &old, notices)?;
                os::set_mode(&file, self.meta_for(id, &file)?.mode)?;
                self.keep_capabilities(id, &file, &old, notices);
            }
            return Ok(());
        }
        let file = if self.is(id, STAGED) {
            let file = staged.open_file(id, Folder::write)?;
            self.check_unfinished(id, &file)?;
            file
        } else {
            self.create_staged(id, staged)?
        };
        // A file that is only to be copied from stays private.
        if !self.is_in_place(id) {
            self.finish_replacement(id, &file, staged.locate(id)?, old, notices)?;
        }
        self.mark_finished(id, Stat::of(&file)?);
        // The root is in no private folder, so its mode cannot be lifted later to sync it.
        if id == 0 && self.wanted().meta(0).mode & 0o400 == 0 {
            os::sync(&file)?;
        }
        os::close(file)
    }

    pub(super) fn reopen_finished(&self, id: EntryId, staged: &mut Cursor) -> io::Result<File> {
        staged.open_file(id, if id == 0 { Folder::read } else { Folder::read_own })
    }

    pub(super) fn finish_replacement(
        &self,
        id: EntryId,
        file: &File,
        location: (&Folder, &[u8]),
        old: Option<OldRights>,
        notices: &mut Notices,
    ) -> io::Result<()> {
        let Some(old) = old else {
            // A lone file is staged beside its destination, and has inherited from that folder.
            if id == 0 && self.is_in_planted_folder()? {
                os::set_attribute(file, os::acl::ACCESS, None)?;
            }
            return self.finish_file(id, file, location).map(drop);
        };
        self.keep_rights(id, file, &old, notices)?;
        self.finish_file(id, file, location)?;
        self.keep_capabilities(id, file, &old, notices);
        Ok(())
    }

    pub(super) fn make_symlink(
        &self,
        id: EntryId,
        (folder, name): (&Folder, &[u8]),
        notices: &mut Notices,
    ) -> io::Result<()> {
        folder.symlink(name, self.manifest().target(id))?;
        if let Some(rights) = self.wanted().archived(id) {
            return self.finish_unopened(id, rights, (folder, name));
        }
        if self.is(id, EXISTS | OTHER_OWNER)
            && !self.is(id, PLANTED)
            && let Some(old) = self.at_dest().stat(id)?.filter(|old| old.kind == Type::Symlink)
        {
            self.keep_owner(id, &old, |owner| folder.set_owner(name, owner), notices)?;
        }
        folder.set_owner(name, self.owner)?;
        folder.set_modified(name, self.wanted().meta(id))
    }

    pub(super) fn make_special(
        &self,
        id: EntryId,
        special: Special,
        (folder, name): (&Folder, &[u8]),
    ) -> io::Result<()> {
        let rights = self.wanted().archived(id).expect("only an archive has special files");
        os::create_special(folder, name, special).map_err(|error| {
            io::Error::other(format!("cannot make a device, socket or FIFO: {error}"))
        })?;
        self.finish_unopened(id, rights, (folder, name))
    }

    /// Gives a new symlink or special file all that an archive has of it.
    fn finish_unopened(
        &self,
        id: EntryId,
        rights: LocalRights,
        (folder, name): (&Folder, &[u8]),
    ) -> io::Result<()> {
        let meta = self.wanted().meta(id);
        folder
            .set_owner(name, rights.owner)
            .map_err(|error| cannot_give_owner(rights.owner, error))?;
        rights.give_attributes(Holder::Named(folder, name), meta.mode)?;
        if let Kind::Special(_) = self.manifest().entry(id).kind {
            os::set_mode_at(folder, name, meta.mode)?;
        }
        folder.set_modified(name, meta)?;
        rights.check_given(&folder.stat(name)?.ok_or(ErrorKind::NotFound)?, meta.mode)
    }

    /// Sets the modes, owners and times of folders, and of what has stayed in place. It goes
    /// backwards, since a folder's mode may shut out what is in it.
    pub(super) fn apply_metadata(
        &self,
        mut at: Cursor,
        notices: &mut Notices,
    ) -> anyhow::Result<()> {
        let mut dest = self.at_dest();
        for id in self
            .manifest()
            .ids()
            .rev()
            .filter(|&id| self.wanted().is_sent(id) && !self.is(id, LEFT_OUT))
        {
            let stayed = self.is(id, EXISTS) && !self.is(id, STAGED);
            let retouched = match self.manifest().entry(id).kind {
                Kind::Folder { .. } => at.enter(id).and_then(|folder| {
                    // Only an atomic switch replaces a folder that is there.
                    if !stayed && let Some(old) = self.old_rights(id, &mut dest)? {
                        self.keep_rights(id, folder.file(), &old, notices)?;
                    }
                    self.apply_folder_metadata(id, folder)
                }),
                Kind::File { .. } if stayed && self.is(id, WRONG_METADATA) => {
                    self.apply_file_metadata(id, &mut at, notices)
                }
                Kind::Symlink { .. } | Kind::Special(_) if stayed => {
                    at.locate(id).and_then(|(folder, name)| {
                        let meta = self.wanted().meta(id);
                        let stale = folder.stat(name)?.is_some_and(|it| !same_time(it, meta));
                        if stale { folder.set_modified(name, meta) } else { Ok(()) }
                    })
                }
                _ => Ok(()),
            };
            match retouched {
                // Anyone who may write in a folder may push to it, and need not own it.
                Err(error)
                    if stayed
                        && self.archive.is_none()
                        && error.kind() == ErrorKind::PermissionDenied
                        && (self.write_options.owner.is_none() || !self.is(id, WRONG_RIGHTS)) =>
                {
                    if self.is(id, WRONG_METADATA) {
                        let path = self.manifest().path(id);
                        notices.add("could not set the mode and time of", &path, "");
                    }
                }
                retouched => retouched.map_err(|error| self.cannot_write(id, error))?,
            }
        }
        Ok(())
    }

    fn apply_file_metadata(
        &self,
        id: EntryId,
        at: &mut Cursor,
        notices: &mut Notices,
    ) -> io::Result<()> {
        if !self.is(id, WRONG_RIGHTS) {
            return at
                .locate(id)
                .and_then(|(at, name)| at.set_modified(name, self.wanted().meta(id)));
        }
        // Setting an owner, even the same one, drops the file's capabilities.
        let old = if self.owner == Owner::default() { None } else { self.old_rights(id, at)? };
        let (folder, name) = at.locate(id)?;
        let file = folder.read(name)?;
        if self.owner != Owner::default() {
            // The new owner and group must not have the old mode, even for a moment.
            os::set_mode(&file, Stat::of(&file)?.meta.mode & self.meta_for(id, &file)?.mode)?;
        }
        self.finish_file(id, &file, (folder, name))?;
        if let Some(old) = old {
            self.keep_capabilities(id, &file, &old, notices);
        }
        Ok(())
    }

    /// What a later job has given the folder stays.
    fn apply_archived_to_folder(
        &self,
        id: EntryId,
        rights: LocalRights,
        folder: &Folder,
    ) -> io::Result<()> {
        let now = Stat::of(folder.file())?;
        let meta = if self.is(id, LATER_MODE) && !self.is(id, STAGED) {
            now.meta
        } else {
            self.wanted().meta(id)
        };
        let holder = Holder::Open(folder.file());
        let is_owned = rights.owner == Owner { uid: Some(now.uid), gid: Some(now.gid) };
        let has_rights =
            self.is(id, LATER_OWNER) || (is_owned && rights.match_attributes(holder, meta.mode));
        if !has_rights {
            // No mix of the old and the new owner, group, ACL and mode may open the folder to anyone.
            folder.set_own_mode(0o700)?;
            let given = folder
                .set_owner(b".", rights.owner)
                .map_err(|error| cannot_give_owner(rights.owner, error));
            given.inspect_err(|_| _ = folder.set_own_mode(now.meta.mode))?;
            rights.give_attributes(holder, meta.mode)?;
        }
        if !same_time(now, meta) {
            folder.set_modified(b".", meta)?;
        }
        if !has_rights || now.meta.mode != meta.mode {
            folder.set_own_mode(meta.mode)?;
        }
        if self.is(id, LATER_OWNER) {
            Ok(())
        } else {
            rights.check_given(&Stat::of(folder.file())?, meta.mode)
        }
    }

    fn apply_folder_metadata(&self, id: EntryId, folder: &Folder) -> io::Result<()> {
        if let Some(rights) = self.wanted().archived(id) {
            return self.apply_archived_to_folder(id, rights, folder);
        }
        let now = Stat::of(folder.file())?;
        let meta = self.meta_for(id, folder.file())?;
        let owner @ Owner { uid, gid } = self.wanted().owner_of(id);
        let is_owned = uid.is_none_or(|uid| uid == now.uid) && gid.is_none_or(|gid| gid == now.gid);
        if !is_owned && !self.is(id, LATER_OWNER) {
            folder.set_owner(b".", owner).map_err(|error| cannot_give_owner(owner, error))?;
        }
        if self.is(id, LATER_MODE) && !self.is(id, STAGED) {
            return Ok(());
        }
        if !same_time(now, meta) {
            folder.set_modified(b".", meta)?;
        }
        if !self.wanted().keeps_mode(id) && now.meta.mode != meta.mode {
            folder.set_own_mode(meta.mode)?;
        }
        Ok(())
    }
}

pub(super) fn same_time(stat: Stat, meta: Meta) -> bool {
    Meta { mode: meta.mode, ..stat.meta } == meta
}
