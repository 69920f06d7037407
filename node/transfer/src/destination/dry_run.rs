//! A dry run: it compares contents as a real transfer does, and writes nothing.

use std::collections::HashMap;
use std::sync::Mutex;

use covey_chunking::{EntryId, Kind, PieceIndex, VerifiedPiece};
use covey_report::Outcome;

use super::errors::MOUNTED_FILE;
use super::notices::Notices;
use super::remove::Removal;
use super::{DIFFERS, Destination, EXISTS, KEEPABLE, PLANTED, SAME_SIZE};

/// A dry run holds this much of the packs that it has fetched. Other hosts get the rest from the
/// source.
const MAX_HELD_BYTES: usize = 64 << 20;

/// The packs of small files that a dry run has fetched, to find out which of their files differ.
#[derive(Default)]
pub(super) struct HeldPacks(Mutex<Held>);

#[derive(Default)]
struct Held {
    packs: HashMap<PieceIndex, Vec<u8>>,
    bytes: usize,
}

impl HeldPacks {
    fn hold(&self, piece: &VerifiedPiece) {
        let mut held = self.0.lock().expect("no holder panics");
        if held.bytes + piece.bytes().len() <= MAX_HELD_BYTES {
            held.bytes += piece.bytes().len();
            held.packs.insert(piece.index(), piece.bytes().into());
        }
    }

    pub(super) fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> bool {
        let held = self.0.lock().expect("no holder panics");
        held.packs.get(&piece).map(|pack| bytes.copy_from_slice(pack)).is_some()
    }

    fn has(&self, piece: PieceIndex) -> bool {
        self.0.lock().expect("no holder panics").packs.contains_key(&piece)
    }
}

impl Destination {
    /// Compares a pack's files with the destination's, in place of writing them.
    pub(super) fn compare_pack(&self, piece: &VerifiedPiece) {
        let mut old = self.old_versions();
        for segment in self.payload.segments(piece.index()) {
            self.compare_small(segment.entry, &piece.bytes()[segment.within()], &mut old);
        }
        self.held_packs.hold(piece);
    }

    /// Whether a piece that counts as stored can be read. A dry run passes over those that it lacks.
    pub(crate) fn can_serve(&self, piece: PieceIndex) -> bool {
        let is_here = |id| self.is(id, SAME_SIZE) && !self.is(id, DIFFERS);
        !self.write_options.dry_run
            || self.held_packs.has(piece)
            || self.payload.segments(piece).iter().all(|it| is_here(it.entry))
    }

    /// Reports what a commit would do, and fails where a commit would be sure to fail.
    pub(crate) fn dry_run(&self) -> anyhow::Result<Outcome> {
        let manifest = self.manifest();
        let mut notices = Notices::default();
        let mut dest = self.at_dest();
        self.name_blockers(&mut notices)?;
        if self.write_options.removes() {
            let everything = self.removal_filter();
            self.remove_extras(
                everything.as_ref().unwrap_or(&self.filter),
                Removal::ListOnly,
                &mut notices,
            )?;
        }
        let gives_away = |id| {
            self.user.uid != 0
                && self.wanted().owner_of(id).uid.is_some_and(|uid| uid != self.user.uid)
        };
        if let Some(id) = manifest.ids().find(|&id| gives_away(id) && self.changes(id)) {
            let refusal = super::cannot_give_owner(
                self.wanted().owner_of(id),
                std::io::ErrorKind::PermissionDenied.into(),
            );
            return Err(self.cannot_write(id, refusal));
        }
        let mut checked_folder = None;
        for id in manifest.ids().filter(|&id| self.changes(id)) {
            let path = manifest.path(id);
            let parent = manifest.entry(id).parent;
            notices.add(
                if self.is(id, EXISTS) { "would update" } else { "would write" },
                &path,
                "",
            );
            if !self.would_stage(id) {
                continue;
            }
            if checked_folder.replace(parent) != Some(parent)
                && let Some(folder) = self.closed_folder(id)
            {
                return Err(self.folder_is_closed(id, folder));
            }
            if self.is(id, EXISTS) {
                if dest.locate(id).is_ok_and(|(folder, name)| folder.is_mounted_file(name)) {
                    return Err(self.cannot_write(id, std::io::Error::other(MOUNTED_FILE)));
                }
                if self.is(id, DIFFERS)
                    && !self.is(id, PLANTED)
                    && self.archive.is_none()
                    && self.has_capabilities(id, &mut dest)
                {
                    notices.add("would drop the capabilities of", &path, "");
                }
            }
        }
        Ok(Outcome {
            changed: Some(notices.count() > 0),
            notices: notices.into_lines(),
            path: Some(self.display_path(0)),
            ..Outcome::ok()
        })
    }

    fn would_stage(&self, id: EntryId) -> bool {
        match self.manifest().entry(id).kind {
            Kind::File { .. } => !self.is(id, KEEPABLE) || self.is(id, DIFFERS),
            _ => !self.is(id, EXISTS),
        }
    }
}
