//! The target of a pull to stdout: it puts one file's pieces in order, and touches no disk.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};
use covey_chunking::{
    BadPiece, FileHash, Kind, Payload, PieceHash, PieceIndex, Segment, VerifiedPiece,
};
use covey_report::Outcome;
use covey_swarm::{HashBook, Window};

use super::scan_thread::{Scan, ScanEvent};
use super::target::{Committed, Target};
use crate::error::TransferError;
use crate::piece_cache::PieceSource;
use crate::trailer::Trailer;

/// How often the writer looks whether the transfer has been stopped, while it waits for a piece.
const POLL_EVERY: Duration = Duration::from_millis(50);

pub(super) struct StdoutTarget {
    payload: Payload,
    book: Arc<HashBook>,
    /// The pieces that have come, and have not been written.
    waiting: Mutex<BTreeMap<PieceIndex, Vec<u8>>>,
    piece_came: Condvar,
}

impl StdoutTarget {
    pub(super) fn open(payload: Payload, book: Arc<HashBook>) -> Result<Self, TransferError> {
        let manifest = payload.manifest();
        // The root of a wildcard's matches only holds them together.
        let first = u32::from(manifest.has_several_sources());
        let mut kinds = (first..manifest.ids().end).map(|id| manifest.entry(id).kind);
        let why = match (kinds.next(), kinds.next()) {
            (Some(Kind::File { .. }), None) => {
                return Ok(Self {
                    payload,
                    book,
                    waiting: Mutex::default(),
                    piece_came: Condvar::new(),
                });
            }
            (Some(Kind::Folder { .. }), _) => "the source is a folder",
            (_, Some(_)) => "the source matches several",
            _ => "the source's one match is not a file that can be read",
        };
        Err(TransferError::SourceFailed(format!("only one file can go to stdout, and {why}")))
    }

    /// `None` if the transfer is stopped first.
    fn wait_for(&self, piece: PieceIndex, scan: &Scan) -> Option<Vec<u8>> {
        let mut waiting = self.waiting.lock().expect("no holder panics");
        while !scan.is_stopped() {
            if let Some(bytes) = waiting.remove(&piece) {
                return Some(bytes);
            }
            waiting =
                self.piece_came.wait_timeout(waiting, POLL_EVERY).expect("no holder panics").0;
        }
        None
    }

    /// A reader that is slow holds the source back, since no piece is asked for more than half a window ahead.
    fn write_in_order(&self, scan: &Scan, out: &mut impl Write) -> io::Result<()> {
        let pieces = self.payload.data_pieces();
        let ahead =
            Window::for_pieces_of(self.payload.descriptor().listing.piece_bytes()).pieces / 2;
        let mut written_bytes = 0;
        for piece in pieces.clone() {
            scan.emit(ScanEvent::Passed { gate: pieces.end.min(piece + ahead), reused: 0 });
            let Some(bytes) = self.wait_for(piece, scan) else { return Ok(()) };
            let offset = self.payload.range(piece).map_or(0, |range| range.offset);
            write_hole(out, offset - written_bytes)?;
            out.write_all(&bytes)?;
            written_bytes = offset + bytes.len() as u64;
        }
        let manifest = self.payload.manifest();
        write_hole(out, manifest.size(manifest.ids().end - 1) - written_bytes)
    }
}

impl Target for StdoutTarget {
    fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        self.payload.verify(piece, bytes, expected)
    }

    fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        let bytes = piece.bytes().to_vec();
        self.waiting.lock().expect("no holder panics").insert(piece.index(), bytes);
        self.piece_came.notify_one();
        Ok(())
    }

    fn scan(&self, scan: &Scan) -> anyhow::Result<()> {
        let written = crate::os::unbuffered(io::stdout())
            .and_then(|mut stdout| self.write_in_order(scan, &mut stdout));
        written.context("the client cannot write to its stdout")
    }

    fn commit(&self) -> anyhow::Result<Committed> {
        let Trailer { blake3, grew, bad_files, .. } = Trailer::check(&self.book, &self.payload)?;
        if !bad_files.is_empty() {
            let message = "the file changed while it was read, so the output cannot be trusted";
            return Err(TransferError::SourceFailed(message.into()).into());
        }
        let blake3 = blake3.map(|hash| FileHash(*hash).to_string());
        Ok(Outcome { blake3, grew, ..Outcome::ok() }.into())
    }

    fn can_serve(&self, _piece: PieceIndex) -> bool {
        false
    }
}

impl PieceSource for StdoutTarget {
    fn length(&self, piece: PieceIndex) -> usize {
        self.payload.length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.payload.segments(piece)
    }

    fn read(&self, _piece: PieceIndex, _bytes: &mut [u8]) -> anyhow::Result<()> {
        bail!("what has gone to stdout cannot be read back")
    }
}

fn write_hole(out: &mut impl Write, size_bytes: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(size_bytes), out).map(drop)
}
