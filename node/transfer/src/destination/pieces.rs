//! Writes verified pieces into the staging, and reads them back from wherever their files are by then.

use std::fs::File;
use std::io::{self, ErrorKind};

use anyhow::{anyhow, ensure};
use covey_chunking::{EntryId, PieceIndex, Segment, VerifiedPiece};

use super::dry_run::compare_piece;
use super::errors::cannot_stage;
use super::metadata::finish_file;
use super::plan::{OldVersions, Plan};
use super::state::{DIFFERS, KEEPABLE, PREFILLED, SAME_SIZE, STAGED, VANISHED};
use super::{BLOCK_BYTES, Destination, WRITE_LOCKS};
use crate::cursor::Cursor;
use crate::os::{self, Folder};

pub(super) fn write(destination: &Destination, piece: &VerifiedPiece) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    if plan.write_options.dry_run {
        compare_piece(destination, piece);
        return Ok(());
    }
    if let Some(segment) = plan.payload.range(piece.index()) {
        return write_range(destination, segment, piece.bytes())
            .map_err(|error| cannot_stage(tree, segment.entry, error));
    }
    let mut old = plan.old_versions();
    let mut staged = None;
    for segment @ Segment { entry, .. } in plan.payload.segments(piece.index()) {
        let written = write_small(
            destination,
            entry,
            &piece.bytes()[segment.within()],
            &mut old,
            &mut staged,
        );
        written.map_err(|error| cannot_stage(tree, entry, error))?;
    }
    Ok(())
}

pub(super) fn read(
    destination: &Destination,
    piece: PieceIndex,
    bytes: &mut [u8],
) -> anyhow::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    if plan.write_options.dry_run && destination.held.read(piece, bytes) {
        return Ok(());
    }
    let mut old = plan.old_versions();
    let mut staged = tree.in_staging();
    for segment @ Segment { entry, .. } in plan.payload.segments(piece) {
        ensure!(!plan.is(entry, VANISHED), "{} was left out", plan.display_path(entry));
        let from_staging =
            staged.as_mut().filter(|_| plan.is(entry, STAGED)).and_then(|it| it.read(entry).ok());
        let cursor =
            if plan.is(entry, STAGED) { &mut old.0 } else { plan.tree_of_old(entry, &mut old) };
        let file = from_staging.map_or_else(|| cursor.read(entry), Ok);
        let read = file.and_then(|file| {
            crate::read_segment(&plan.payload, &file, segment, &mut bytes[segment.within()])
        });
        read.map_err(|error| anyhow!("cannot read back {}: {error}", plan.display_path(entry)))?;
    }
    Ok(())
}

fn write_range(
    destination: &Destination,
    Segment { entry, offset, .. }: Segment,
    bytes: &[u8],
) -> io::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    let mut staged = tree.in_staging().ok_or(ErrorKind::NotFound)?;
    let file = staged.open_file(entry, Folder::write)?;
    plan.check_unfinished(entry, &file)?;
    let turn = destination.writing[entry as usize % WRITE_LOCKS].lock();
    write_bytes(plan, entry, &file, bytes, offset)?;
    drop(turn);
    if crate::is_huge(&plan.payload, entry) {
        destination.write_behind.wrote(file, offset, bytes.len() as u64)
    } else {
        os::close(file)
    }
}

/// Opens the file that may stay, in order to compare it with the source's.
pub(super) fn open_old(
    destination: &Destination,
    id: EntryId,
    old: &mut OldVersions,
) -> Option<File> {
    let plan = &destination.plan;
    let file = plan.tree_of_old(id, old).read(id).ok()?;
    if plan.may_stay(id) {
        destination.hash_index.before_read(id, &file);
    } else {
        destination.hash_index.distrust(id);
    }
    Some(file)
}

/// Whether the old file has exactly these bytes.
pub(super) fn compare_small(
    destination: &Destination,
    id: EntryId,
    bytes: &[u8],
    old: &mut OldVersions,
) -> bool {
    let plan = &destination.plan;
    let mut before = vec![0; if plan.is(id, SAME_SIZE) { bytes.len() } else { 0 }];
    let same = before.len() == bytes.len()
        && open_old(destination, id, old)
            .is_some_and(|file| os::read_at(&file, &mut before, 0).is_ok())
        && before == bytes;
    if !same {
        plan.set(id, DIFFERS);
    }
    same
}

fn write_small<'a>(
    destination: &'a Destination,
    id: EntryId,
    bytes: &[u8],
    old: &mut OldVersions,
    staged: &mut Option<Cursor<'a>>,
) -> io::Result<()> {
    let (plan, tree) = (&destination.plan, destination.staged_tree());
    if compare_small(destination, id, bytes, old)
        && plan.is(id, KEEPABLE)
        && !plan.is(id, PREFILLED)
    {
        return Ok(());
    }
    let staged = match staged {
        Some(staged) => staged,
        None => staged.insert(tree.ensure_staging()?),
    };
    // The root is the staging itdestination, and stays private until the commit.
    if id == 0 {
        let file = staged.open_file(0, Folder::write)?;
        os::write_at(&file, bytes, 0)?;
        plan.marks.note_unfinished(0, &file)?;
        os::close(file)?;
    } else {
        let (folder, name) = tree.ensure_parent(id, staged)?;
        if plan.is(id, PREFILLED) {
            folder.remove(name)?;
        }
        // The staging is private, so a file can start with its mode, which saves changing it.
        let file = folder.create_with_mode(name, (plan.wanted().meta(id).mode & 0o777) | 0o600)?;
        write_bytes(plan, id, &file, bytes, 0)?;
        if plan.manifest().extents(id).is_some() {
            file.set_len(bytes.len() as u64)?;
        }
        let finished = finish_file(plan, id, &file, (folder, name))?;
        plan.marks.note_finished(id, finished);
        os::close(file)?;
    }
    plan.set(id, STAGED);
    Ok(())
}

/// In a sparse file, blocks of zeros are left as holes.
fn write_bytes(plan: &Plan, id: EntryId, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let is_hole = || os::data_in(file, offset..offset + bytes.len() as u64).next().is_none();
    if plan.manifest().extents(id).is_none() || (plan.is(id, PREFILLED) && !is_hole()) {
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

pub(super) fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK_BYTES).all(|block| *block == [0; BLOCK_BYTES][..block.len()])
}
