//! The destination of a stream. The stream grows in the staging of an empty file, and is committed as any file is,
//! once its size is known.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::is_separator;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, RwLock, RwLockReadGuard};

use anyhow::{Context, ensure};
use covey_chunking::{
    Anchors, Builder, Chunker, FileHash, Item, Meta, Payload, PieceIndex, Recipe, StreamLayout,
    VerifiedPiece,
};
use covey_report::Outcome;
use covey_swarm::HashBook;

use super::commit::commit;
use super::compare::compare;
use super::delta::RecipeHistory;
use super::errors::{cannot_stage, cannot_write};
use super::old_file::{self, OldFile, have_same_bytes};
use super::plan::Plan;
use super::state::{COMPARED, DIFFERS, EXISTS, PLANTED, SAME_SIZE, STAGED};
use super::{Destination, DestinationOptions};
use crate::error::TransferError;
use crate::os::{self, Folder, Stat};
use crate::trailer::Trailer;
use crate::{HUGE_BYTES, HashIndex};

/// A stream is as likely as not a database's dump, so a new file is its owner's alone.
const NEW_FILE_MODE: u16 = 0o600;

pub(crate) struct StreamFile {
    /// Its manifest has an empty file until the commit.
    destination: RwLock<Destination>,
    /// `None` from the commit on, since a program that is open to write cannot be run.
    writer: Mutex<Option<Writer>>,
    /// Peers are served through this, before and after the commit.
    reader: File,
}

struct Writer {
    file: File,
    /// Where the furthest piece ends.
    size_bytes: u64,
}

/// An older version of a stream, and where its chunks are.
pub(crate) struct StreamBasis {
    file: File,
    size_bytes: u64,
    anchors: Anchors,
    history: RecipeHistory,
}

impl StreamFile {
    pub(crate) fn open(options: DestinationOptions) -> anyhow::Result<Self> {
        let path = options.user_paths.resolve(&options.dest)?;
        ensure!(
            !path.is_dir()
                && !matches!(options.dest.rsplit(is_separator).next(), Some("" | "." | "..")),
            "cannot write {}: it is a folder, and a stream has no name; give a file's name as DEST",
            path.display()
        );
        let options = DestinationOptions { hash_index: HashIndex::default(), ..options };
        let destination = Destination::open(payload_of(0, NEW_FILE_MODE), options)?;
        let open = |mut staged: crate::cursor::Cursor| {
            Ok((staged.open_file(0, Folder::write)?, staged.read(0)?))
        };
        let (file, reader) =
            destination.staged_tree().ensure_staging().and_then(open).map_err(|error| {
                destination.close(false);
                cannot_write(destination.staged_tree(), 0, error)
            })?;
        let writer = Some(Writer { file, size_bytes: 0 }).into();
        Ok(Self { destination: destination.into(), writer, reader })
    }

    /// Reads the match of `--basis`, or else the file that is to be replaced, if there is one.
    pub(crate) fn index_basis(&self, is_stopped: &dyn Fn() -> bool) -> Option<StreamBasis> {
        let destination = self.destination();
        let (mut dest, basis) = destination.plan.old_versions();
        let replaced = || destination.plan.is(0, EXISTS).then(|| dest.read(0).ok())?;
        let file = basis.and_then(|mut basis| basis.read(0).ok()).or_else(replaced)?;
        let size_bytes = Stat::of(&file).ok()?.size_bytes;
        let chunker = Chunker::for_pieces_of(StreamLayout::PIECE_BYTES);
        let anchors =
            OldFile::new(&file, size_bytes > HUGE_BYTES).index(chunker, size_bytes, is_stopped);
        Some(StreamBasis { file, size_bytes, anchors, history: RecipeHistory::default() })
    }

    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        let destination = self.destination();
        let offset = StreamLayout::offset(piece.index());
        let length = piece.bytes().len() as u64;
        let write = || {
            let mut guard = self.writer.lock().expect("no holder panics");
            let writer = guard.as_mut().ok_or(ErrorKind::NotFound)?;
            writer.check_untouched()?;
            os::write_at(&writer.file, piece.bytes(), offset)?;
            writer.size_bytes = writer.size_bytes.max(offset + length);
            if offset < HUGE_BYTES {
                return Ok(());
            }
            let file = writer.file.try_clone()?;
            drop(guard);
            destination.write_behind.wrote(file, offset, length)
        };
        write().map_err(|error| cannot_stage(destination.staged_tree(), 0, error))
    }

    pub(crate) fn read(&self, bytes: &mut [u8], offset: u64) -> anyhow::Result<()> {
        old_file::read_at(&self.reader, offset >= HUGE_BYTES, bytes, offset)
            .context("cannot read back the stream")
    }

    pub(crate) fn commit(
        &self,
        hash: FileHash,
        size_bytes: u64,
        book: &HashBook,
    ) -> anyhow::Result<Outcome> {
        let writer = self.writer.lock().expect("no holder panics").take();
        let writer = writer.context("the stream has been closed")?;
        let mut destination = self.destination.write().expect("no holder panics");
        ensure!(
            size_bytes > 0
                || !destination.plan.write_options.is_from_stdin
                || !has_old_bytes(&destination.plan,),
            "stdin was empty, as after a command that has failed, so {} stays as it is",
            destination.plan.display_path(0)
        );
        take_size(&mut destination.plan, writer, &self.reader, size_bytes)
            .map_err(|error| cannot_stage(destination.staged_tree(), 0, error))?;
        commit(&destination, &Trailer { blake3: Some(hash.0.into()), ..Trailer::default() }, book)
    }

    pub(crate) fn check_not_superseded(&self) -> Result<(), TransferError> {
        self.destination().check_not_superseded()
    }

    pub(crate) fn close(&self) {
        self.writer.lock().expect("no holder panics").take();
        self.destination().close(false);
    }

    fn destination(&self) -> RwLockReadGuard<'_, Destination> {
        self.destination.read().expect("no holder panics")
    }
}

impl Writer {
    /// Fails if the staging has been removed or resized, which a later write would hide.
    fn check_untouched(&self) -> io::Result<()> {
        let now = Stat::of(&self.file)?;
        let is_untouched = now.links > 0 && now.size_bytes == self.size_bytes;
        if is_untouched { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
    }
}

fn has_old_bytes(plan: &Plan) -> bool {
    plan.at_dest().stat(0).is_ok_and(|old| old.is_some_and(|it| it.size_bytes > 0))
}

/// Puts the stream that is in staging in place of the manifest's empty file. It keeps the mode of a file that it replaces.
fn take_size(plan: &mut Plan, writer: Writer, staged: &File, size_bytes: u64) -> io::Result<()> {
    writer.check_untouched()?;
    let old = plan.at_dest().stat(0)?;
    let state = compare(plan, 0, old, &mut plan.at_dest())?;
    let replaced = old.filter(|_| state & EXISTS != 0 && state & PLANTED == 0);
    plan.payload =
        payload_of(size_bytes, replaced.map_or(NEW_FILE_MODE, |it| it.meta.mode & 0o777));
    plan.clear(0, COMPARED | DIFFERS);
    plan.set(0, compare(plan, 0, old, &mut plan.at_dest())? | STAGED);
    if plan.is(0, SAME_SIZE)
        && !plan.at_dest().read(0).is_ok_and(|old| have_same_bytes([&old, staged], size_bytes))
    {
        plan.set(0, DIFFERS);
    }
    plan.marks.note_unfinished(0, &writer.file)?;
    os::close(writer.file)
}

impl StreamBasis {
    pub(crate) fn wants_recipe(&self, piece: PieceIndex) -> bool {
        self.history.is_worth_asking(piece, self.size_bytes)
    }

    /// Fills what it can of a piece, and gives the ranges that it has filled.
    pub(crate) fn rebuild(
        &self,
        piece: PieceIndex,
        recipe: &Recipe,
        bytes: &mut [u8],
    ) -> Vec<Range<usize>> {
        let mut old = OldFile::new(&self.file, self.size_bytes > HUGE_BYTES);
        let mut shift = self.history.shift.load(Relaxed);
        let (whole, offset) = (0..bytes.len(), StreamLayout::offset(piece));
        let read = |to: &mut [u8], from| old.read(to, from);
        let filled = recipe.rebuild(bytes, whole, offset, Some(&self.anchors), &mut shift, read);
        self.history.shift.store(shift, Relaxed);
        self.history.note(&filled);
        filled
    }
}

/// One file, which is modified now.
fn payload_of(size_bytes: u64, mode: u16) -> Payload {
    let now_ms = covey_base::wall_time().as_ms();
    let meta = Meta {
        mode,
        modified_seconds: (now_ms / 1000) as i64,
        modified_nanos: (now_ms % 1000) as u32 * 1_000_000,
    };
    let mut builder = Builder::default();
    let pushed = builder.push(0, b"stream", meta, Item::File { size_bytes, extents: None });
    Payload::of_stream(pushed.and_then(|_| builder.finish()).expect("one file is a valid manifest"))
}
