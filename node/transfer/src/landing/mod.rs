//! Where a payload lands: what is there already, the staging beside it, and the commit.
//!
//! No file at the destination changes before the commit. A file that is already as it should be
//! is never staged, and its pieces are served from where it is. Everything here runs as the run-as
//! user, so the kernel decides access.

mod commit;
mod kept;
mod notices;
mod place;
mod plan;
mod remove;
mod reuse;
mod staging;
mod survey;
mod turn;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, RwLock};

use anyhow::{anyhow, bail, ensure};
use covey_chunking::{
    Anchors, EntryId, Filter, Kind, Manifest, Meta, Payload, PieceIndex, Segment, VerifiedPiece,
};
use covey_job::{JobId, Placing};
use indicatif::DecimalBytes;

use self::place::Place;
use self::staging::Staging;
pub use self::staging::remove_abandoned;
use self::turn::Turn;
use crate::actor::Acting;
use crate::os::{self, Folder, Owner, WriteBehind};
use crate::tree::{Cursor, shown};

/// The destination has this entry: a folder, a regular file, or the very link.
const EXISTS: u16 = 1;
/// Something else has its name, and a rename cannot replace that.
const BLOCKED: u16 = 1 << 1;
const SAME_SIZE: u16 = 1 << 2;
/// The old file may stay, if its bytes turn out to be right.
const KEEPABLE: u16 = 1 << 3;
/// Its mode, owner or time is not as it should be.
const RETOUCH: u16 = 1 << 4;
/// Its older version is the basis's, and not the destination's.
const BASIS: u16 = 1 << 5;
/// It is in staging, from where it is served and then committed.
const STAGED: u16 = 1 << 6;
/// The staged file began with bytes in it: an earlier transfer's, or a clone of the older version's.
const PRIMED: u16 = 1 << 7;
const SPOILED: u16 = 1 << 8;

const BLOCK_BYTES: usize = 4096;

pub(crate) struct Request {
    pub(crate) job: JobId,
    pub(crate) acting: Acting,
    pub(crate) dest: String,
    pub(crate) placing: Placing,
    pub(crate) filter: Filter,
    /// Hears of the staging's path, once there is one.
    pub(crate) staged_at: Box<dyn Fn(std::path::PathBuf) + Send + Sync>,
}

pub(crate) struct Landing {
    pub(crate) payload: Payload,
    placing: Placing,
    filter: Filter,
    owner: Owner,
    place: Place,
    turn: Turn,
    staging: Staging,
    states: Box<[AtomicU16]>,
    /// Of each file that may stay, a digest of how it stood before its bytes were looked at.
    marks: Box<[AtomicU64]>,
    changed: AtomicBool,
    behind: WriteBehind,
    anchors: RwLock<HashMap<EntryId, Arc<Anchors>>>,
    /// How far from their new place older bytes were last found.
    shift: AtomicI64,
    /// How many pieces in a row have gained nothing from a recipe.
    fruitless: AtomicU32,
}

impl Landing {
    /// Looks at the destination, takes up any earlier staging, and checks for space.
    pub(crate) fn open(payload: Payload, request: Request) -> anyhow::Result<Self> {
        let Request { job, acting, dest, mut placing, filter, staged_at } = request;
        placing.atomic &= !payload.manifest().is_one_file();
        let owner = placing.owner.as_deref().map(Owner::find).transpose()?.unwrap_or_default();
        ensure!(
            os::HAS_MODES || placing.mode.is_none(),
            "--mode does not apply on Windows, where a file takes its folder's access rules"
        );
        if let Some((id, error)) = os::find_unfit(payload.manifest()) {
            let path = payload.manifest().path(id);
            bail!("cannot write {}: {error}", String::from_utf8_lossy(&path));
        }
        let place = Place::find(&acting, &dest, payload.manifest(), &placing)?;
        let is_whole = placing.removes() || payload.manifest().is_one_file();
        let landing = Self {
            turn: Turn::new(place.real.clone(), job, is_whole),
            staging: Staging::for_place(&place, payload.manifest(), placing.atomic, staged_at)?,
            states: payload.manifest().ids().map(|_| AtomicU16::new(0)).collect(),
            marks: payload.manifest().ids().map(|_| AtomicU64::new(0)).collect(),
            payload,
            placing,
            filter,
            owner,
            place,
            changed: false.into(),
            behind: WriteBehind::default(),
            anchors: RwLock::default(),
            shift: 0.into(),
            fruitless: 0.into(),
        };
        landing.plan().inspect_err(|_| _ = landing.close(landing.is_resumed())).map(|()| landing)
    }

    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        if let Some(segment) = self.payload.range(piece.index()) {
            return self
                .write_range(segment, piece.bytes())
                .map_err(|error| self.cannot_write(segment.entry, error));
        }
        let (mut old, mut staged) = (self.at_dest(), None);
        for segment @ Segment { entry, .. } in self.payload.segments(piece.index()) {
            let written =
                self.write_small(entry, &piece.bytes()[segment.within()], &mut old, &mut staged);
            written.map_err(|error| self.cannot_write(entry, error))?;
        }
        Ok(())
    }

    /// Reads a piece that has been written or kept, before, during or after the commit.
    pub(crate) fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        let (mut dest, mut staged) = (self.at_dest(), self.in_staging());
        for segment @ Segment { entry, .. } in self.payload.segments(piece) {
            let from_staging = staged
                .as_mut()
                .filter(|_| self.is(entry, STAGED))
                .and_then(|it| it.read(entry).ok());
            let file = from_staging.map_or_else(|| dest.read(entry), Ok);
            let read = file.and_then(|file| {
                crate::read_segment(&self.payload, &file, segment, &mut bytes[segment.within()])
            });
            read.map_err(|error| anyhow!("cannot read back {}: {error}", self.shown(entry)))?;
        }
        Ok(())
    }

    /// Removes whatever is still staged or, with `keep`, leaves it for a later transfer if one could
    /// find it. Says whether it was left.
    pub(crate) fn close(&self, keep: bool) -> bool {
        let keep = self.behind.finish().is_ok() && keep && self.staging.is_resumable();
        if keep {
            self.staging.let_go();
        } else if let Err(error) = self.staging.remove() {
            tracing::warn!("{error:#}");
        }
        keep
    }

    /// It has taken up an earlier transfer's staging, which may hold far more than it has yet found.
    pub(crate) fn is_resumed(&self) -> bool {
        self.staging.is_adopted()
    }

    fn write_range(&self, Segment { entry, offset, .. }: Segment, bytes: &[u8]) -> io::Result<()> {
        let file = self.open_staged(entry)?;
        self.write_bytes(entry, &file, bytes, offset)?;
        if crate::is_huge(&self.payload, entry) {
            self.behind.wrote(file, offset, bytes.len() as u64)
        } else {
            Ok(())
        }
    }

    fn write_small<'a>(
        &'a self,
        id: EntryId,
        bytes: &[u8],
        old: &mut Cursor,
        staged: &mut Option<Cursor<'a>>,
    ) -> io::Result<()> {
        let mut before = vec![0; if self.is(id, SAME_SIZE) { bytes.len() } else { 0 }];
        let same = before.len() == bytes.len()
            && old.read(id).is_ok_and(|file| os::read_at(&file, &mut before, 0).is_ok())
            && before == bytes;
        if same && self.is(id, KEEPABLE) && !self.is(id, PRIMED) {
            return Ok(());
        }
        self.changed.fetch_or(!same, Relaxed);
        let staged = match staged {
            Some(staged) => staged,
            None => staged.insert(self.making_staging()?),
        };
        let (folder, name) = staged.locate(id)?;
        // The root is the staging itself, and stays private until the commit.
        if id == 0 {
            os::write_at(&folder.write(name)?, bytes, 0)?;
        } else {
            if self.is(id, PRIMED) {
                folder.remove(name)?;
            }
            let file = folder.create(name)?;
            self.write_bytes(id, &file, bytes, 0)?;
            if self.manifest().extents(id).is_some() {
                file.set_len(bytes.len() as u64)?;
            }
            self.finish_file(id, &file, (folder, name))?;
        }
        self.set(id, STAGED);
        Ok(())
    }

    /// In a sparse file, blocks of zeros are left as holes.
    fn write_bytes(&self, id: EntryId, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        let is_hole = || os::data_in(file, offset..offset + bytes.len() as u64).next().is_none();
        if self.manifest().extents(id).is_none() || (self.is(id, PRIMED) && !is_hole()) {
            return os::write_at(file, bytes, offset);
        }
        let blank = Vec::from_iter(bytes.chunks(BLOCK_BYTES).map(is_zeros));
        let mut at = 0;
        for run in blank.chunk_by(|a, b| a == b) {
            let end = bytes.len().min(at + run.len() * BLOCK_BYTES);
            if !run[0] {
                os::write_at(file, &bytes[at..end], offset + at as u64)?;
            }
            at = end;
        }
        Ok(())
    }

    /// The owner comes first, since a change of owner clears set-id bits.
    fn finish_file(
        &self,
        id: EntryId,
        file: &File,
        (folder, name): (&Folder, &[u8]),
    ) -> io::Result<()> {
        let meta = self.meta(id);
        let refused =
            |error: io::Error| io::Error::other(format!("cannot give it that owner: {error}"));
        os::set_owner(file, self.owner).map_err(refused)?;
        os::finish(file, (folder, name), meta)
    }

    /// A file's set-id bits are dropped unless `--mode` gives them, since its owner is not kept.
    fn meta(&self, id: EntryId) -> Meta {
        let entry = self.manifest().entry(id);
        let mode = match (entry.kind, self.placing.mode) {
            (Kind::Folder { .. }, Some(mode)) => (mode & 0o777) | (mode & 0o444) >> 2,
            (Kind::Folder { .. }, None) => entry.meta.mode,
            (_, given) => given.unwrap_or(entry.meta.mode & 0o777),
        };
        os::as_kept(Meta { mode, ..entry.meta }, matches!(entry.kind, Kind::Folder { .. }))
    }

    fn manifest(&self) -> &Manifest {
        self.payload.manifest()
    }

    fn is(&self, id: EntryId, any_of: u16) -> bool {
        self.states[id as usize].load(Relaxed) & any_of != 0
    }

    fn set(&self, id: EntryId, flags: u16) {
        self.states[id as usize].fetch_or(flags, Relaxed);
    }

    fn at_dest(&self) -> Cursor<'_> {
        Cursor::new(&self.place.site, self.manifest())
    }

    fn in_staging(&self) -> Option<Cursor<'_>> {
        self.staging.made().map(|site| Cursor::new(site, self.manifest()))
    }

    fn making_staging(&self) -> io::Result<Cursor<'_>> {
        Ok(Cursor::new(self.staging.make()?, self.manifest()).creating())
    }

    fn open_staged(&self, id: EntryId) -> io::Result<File> {
        let mut staged = self.in_staging().ok_or(ErrorKind::NotFound)?;
        staged.locate(id).and_then(|(folder, name)| folder.write(name))
    }

    fn shown(&self, id: EntryId) -> String {
        shown(&self.place.path, self.manifest(), id).display().to_string()
    }

    fn cannot_write(&self, id: EntryId, error: io::Error) -> anyhow::Error {
        let cause = match error.kind() {
            ErrorKind::StorageFull => {
                let what = if self.manifest().is_one_file() { "file" } else { "folder" };
                format!(
                    "the disk filled up; the {what} needs {}",
                    DecimalBytes(self.payload.shape().data_bytes)
                )
            }
            _ => error.to_string(),
        };
        anyhow!("cannot write {}: {cause}", self.shown(id))
    }
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK_BYTES).all(|block| *block == [0; BLOCK_BYTES][..block.len()])
}
