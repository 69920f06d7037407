//! A dry run and a `verify`: they compare contents as a real transfer does, and write nothing.

use std::io::{self, ErrorKind};

use covey_chunking::{EntryId, Kind, PieceIndex, Recipe, VerifiedPiece};
use covey_report::{Change, ChangeKind, Outcome, Reason};
use covey_swarm::HashBook;

use super::errors::MOUNTED_FILE;
use super::notices::Notices;
use super::old_file::OldFile;
use super::remove::{Removal, Report};
use super::{BLOCKED, DIFFERS, Destination, EXISTS, KEEPABLE, PLANTED, SAME_SIZE};
use crate::cursor::Cursor;
use crate::trailer::Trailer;

impl Destination {
    pub(crate) fn is_dry_run(&self) -> bool {
        self.write_options.dry_run
    }

    /// Compares a fetched piece's small files with the destination's, in place of writing them.
    pub(super) fn compare_piece(&self, piece: &VerifiedPiece) {
        let mut old = self.old_versions();
        for segment in self.payload.segments(piece.index()) {
            if !self.payload.is_large(segment.entry) {
                self.compare_small(segment.entry, &piece.bytes()[segment.within()], &mut old);
            }
        }
        self.held.hold(piece);
    }

    /// Finds out which files of a pack differ from the hashes of their chunks. Returns false unless this is a dry run.
    pub(crate) fn compare_recipe(&self, piece: PieceIndex, recipe: &Recipe) -> bool {
        if !self.is_dry_run() {
            return false;
        }
        let mut old = self.old_versions();
        let mut bytes = vec![0; self.payload.length(piece)];
        let segments = self.payload.segments(piece);
        for segment in segments.iter().filter(|it| self.may_match(it.entry)) {
            let filled =
                self.tree_of_old(segment.entry, &mut old).read(segment.entry).map(|file| {
                    let mut file = OldFile::new(&file, false);
                    recipe.rebuild(&mut bytes, segment.within(), 0, None, &mut 0, |to, from| {
                        file.read(to, from)
                    })
                });
            if !filled.is_ok_and(|it| it.iter().map(|at| at.len()).sum::<usize>() == segment.length)
            {
                self.set(segment.entry, DIFFERS);
            }
        }
        // A recipe is not signed, and its hashes are weak. It never clears a pack whose own hash has differed.
        if segments.iter().all(|it| self.may_match(it.entry)) {
            segments.iter().for_each(|it| self.set(it.entry, DIFFERS));
        }
        self.held.hold_recipe(piece, recipe);
        true
    }

    pub(crate) fn held_recipe(&self, piece: PieceIndex) -> Option<Recipe> {
        self.held.recipe(piece)
    }

    /// Whether the host has a file of this size, in which no difference has been found so far.
    pub(super) fn may_match(&self, id: EntryId) -> bool {
        self.is(id, SAME_SIZE) && !self.is(id, DIFFERS)
    }

    /// Whether a piece that counts as stored can be served. A dry run passes over those that it lacks.
    pub(crate) fn can_serve(&self, piece: PieceIndex) -> bool {
        !self.is_dry_run()
            || self.held.has(piece)
            || self.payload.segments(piece).iter().all(|it| self.may_match(it.entry))
    }

    /// Reports what a commit would do. Also returns the whole list of changes as lines of JSON, if the outcome lacks any of it.
    pub(crate) fn dry_run(
        &self,
        trailer: &Trailer,
        book: &HashBook,
    ) -> anyhow::Result<(Outcome, Vec<u8>)> {
        let mut notices = Notices::default();
        self.leave_out_bad_files(trailer, &mut notices, &mut Notices::default())?;
        let mut changes = self.deletions()?;
        if self.write_options.verify {
            self.check_readable()?;
        } else {
            self.check_writable(&mut notices)?;
        }
        let mut diffs = if self.write_options.diff { self.diffs(book) } else { Default::default() };
        let mut dest = self.at_dest();
        for id in self.manifest().ids().filter(|&id| self.wanted().is_sent(id)) {
            let Some(change) = self.change_of(id, &mut dest) else { continue };
            let diff = diffs.remove(&id).transpose().unwrap_or_else(|why| {
                why.remark().inspect(|it| notices.add("no diff of", &self.notice_path(id), it));
                None
            });
            changes.push(Change { path: self.change_path(id), change, diff });
        }

        let inline = Change::inline(&changes);
        let mut lines = Vec::new();
        if inline != changes {
            for change in &changes {
                serde_json::to_writer(&mut lines, change)?;
                lines.push(b'\n');
            }
        }
        let verdict = match changes.len() {
            count @ 1.. if self.write_options.verify => {
                let entries = if count == 1 { "entry differs" } else { "entries differ" };
                Outcome::failed(format!("{count} {entries}")).with_code(Reason::Differs)
            }
            _ => Outcome::ok(),
        };
        let outcome = Outcome {
            changed: Some(!changes.is_empty()),
            more_changes: Some((changes.len() - inline.len()) as u64).filter(|&count| count > 0),
            changes: Some(inline),
            stdout_bytes: Some(lines.len() as u64).filter(|&bytes| bytes > 0),
            notices: notices.into_lines(),
            path: Some(self.display_path(0)),
            ..verdict
        };
        Ok((outcome, lines))
    }

    pub(super) fn change_path(&self, id: EntryId) -> String {
        match id {
            0 if !self.manifest().is_one_file() => ".".into(),
            _ => spell_path(&self.notice_path(id)),
        }
    }

    fn deletions(&self) -> anyhow::Result<Vec<Change>> {
        let mut paths = Vec::new();
        self.name_blockers(Report::Paths(&mut paths))?;
        if self.write_options.removes() {
            let everything = self.removal_filter();
            let filter = everything.as_ref().unwrap_or(&self.filter);
            self.remove_extras(filter, Removal::ListOnly, Report::Paths(&mut paths))?;
        }
        paths.sort_unstable();
        let deletion = |path: Vec<u8>| Change {
            path: spell_path(&path),
            change: ChangeKind::Delete,
            diff: None,
        };
        Ok(paths.into_iter().map(deletion).collect())
    }

    fn change_of(&self, id: EntryId, dest: &mut Cursor) -> Option<ChangeKind> {
        let manifest = self.manifest();
        let entry = manifest.entry(id);
        match entry.kind {
            // A further name gets whatever its first does.
            Kind::HardLink { to } if self.is(id, EXISTS) => return self.change_of(to, dest),
            _ if !self.changes(id) => return None,
            _ if self.is(id, EXISTS) && self.is(id, DIFFERS) => return Some(ChangeKind::Content),
            _ if self.is(id, EXISTS) => return Some(ChangeKind::Metadata),
            _ => {}
        }
        let may_be_there =
            if id == 0 { !self.location.is_missing } else { self.is(entry.parent, EXISTS) };
        if !may_be_there || self.is(id, BLOCKED) || !dest.stat(id).is_ok_and(|old| old.is_some()) {
            return Some(ChangeKind::Create);
        }
        let is_same = match entry.kind {
            Kind::Symlink { .. } => dest
                .locate(id)
                .and_then(|(at, name)| at.read_link(name))
                .is_ok_and(|it| it == manifest.target(id)),
            Kind::Special(special) => dest.stat(id).is_ok_and(|old| {
                old.is_some_and(|it| it.kind == crate::os::Type::Special(special))
            }),
            _ => false,
        };
        Some(if is_same { ChangeKind::Metadata } else { ChangeKind::Content })
    }

    /// A push replaces a file that it cannot read, but a `verify` must not say that such a file differs.
    fn check_readable(&self) -> anyhow::Result<()> {
        let mut dest = self.at_dest();
        for id in self.manifest().ids().filter(|&id| self.is(id, SAME_SIZE) && self.is(id, DIFFERS))
        {
            dest.read(id).map_err(|error| self.cannot_write(id, error))?;
        }
        Ok(())
    }

    /// Fails where a commit would be sure to fail.
    fn check_writable(&self, notices: &mut Notices) -> anyhow::Result<()> {
        let manifest = self.manifest();
        let mut dest = self.at_dest();
        let mut checked_folder = None;
        for id in manifest.ids().filter(|&id| self.changes(id)) {
            let owner = self.wanted().owner_of(id);
            if self.user.uid != 0 && owner.uid.is_some_and(|uid| uid != self.user.uid) {
                let refusal = super::cannot_give_owner(owner, ErrorKind::PermissionDenied.into());
                return Err(self.cannot_write(id, refusal));
            }
            if !self.would_stage(id) {
                continue;
            }
            let parent = manifest.entry(id).parent;
            if !self.is_in_place(id) {
                if checked_folder.replace(parent) != Some(parent)
                    && let Some(folder) = self.closed_folder(id)
                {
                    return Err(self.folder_is_closed(id, folder));
                }
                if self.is(id, EXISTS)
                    && dest.locate(id).is_ok_and(|(at, name)| at.is_mounted_file(name))
                {
                    return Err(self.cannot_write(id, io::Error::other(MOUNTED_FILE)));
                }
            }
            if self.is(id, EXISTS)
                && self.is(id, DIFFERS)
                && !self.is(id, PLANTED)
                && self.archive.is_none()
                && self.has_capabilities(id, &mut dest)
            {
                notices.add("would drop the capabilities of", &self.notice_path(id), "");
            }
        }
        Ok(())
    }

    fn would_stage(&self, id: EntryId) -> bool {
        match self.manifest().entry(id).kind {
            Kind::File { .. } => !self.is(id, KEEPABLE) || self.is(id, DIFFERS),
            _ => !self.is(id, EXISTS),
        }
    }
}

/// Writes a byte that is not UTF-8 as DEST takes it, so that no two such names look alike.
fn spell_path(path: &[u8]) -> String {
    let mut text = String::new();
    for chunk in path.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().map(|byte| format!("{{byte:{byte:02X}}}")));
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn bytes_that_are_not_utf8_are_spelled_out() {
        assert_eq!(super::spell_path(b"caf\xe9/caf\xc3\xa9"), "caf{byte:E9}/café");
    }
}
