//! The usual target: the files and folders that a manifest lists.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use covey_chunking::{BadPiece, PieceHash, PieceIndex, Recipe, Segment, VerifiedPiece};
use covey_swarm::HashBook;

use super::scan_thread::{Scan, ScanEvent};
use super::target::{Committed, Target};
use crate::destination::{Destination, LocalScan, commit, compare_recipe, dry_run};
use crate::error::TransferError;
use crate::piece_cache::PieceSource;
use crate::trailer::Trailer;

pub(crate) struct FileTarget {
    pub(crate) destination: Destination,
    pub(crate) book: Arc<HashBook>,
}

impl FileTarget {
    fn take_summary(&self, pages: Range<u32>) -> ScanEvent {
        if self.book.fill_summary(pages.start, |piece| self.destination.remembered(piece)) {
            ScanEvent::FilledSummary
        } else {
            ScanEvent::NeedsPages(pages)
        }
    }
}

impl Target for FileTarget {
    fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        self.destination.payload().verify(piece, bytes, expected)
    }

    fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        self.destination.write(piece)
    }

    /// Looks for each piece among the host's own bytes.
    fn scan(&self, scan: &Scan) -> anyhow::Result<()> {
        let Self { destination, book } = self;
        let pieces = destination.payload().data_pieces();
        let mut local_scan = LocalScan::new(destination, book);
        let mut wanted = pieces.clone().filter(|&piece| destination.may_have(piece)).peekable();
        if wanted.peek().is_some() {
            scan.emit(ScanEvent::NeedsHashes);
        }
        let mut gate = pieces.start;
        let mut asked_for = None;
        while let Some(first) = wanted.next() {
            if first != gate {
                scan.emit(ScanEvent::Passed { gate: first, reused: 0 });
            }
            while let Some(pages) = scan.wait_for_page(book, first, asked_for.as_ref()) {
                scan.emit(self.take_summary(pages.clone()));
                asked_for = Some(pages);
            }
            if scan.is_stopped() {
                return Ok(());
            }
            gate = first + 1;
            if !local_scan.scan(first, &|| scan.is_stopped())? {
                scan.emit(ScanEvent::Passed { gate, reused: 0 });
                continue;
            }
            // Pieces that need no reading share one event, and so one message to each peer.
            while wanted.next_if(|&next| next == gate && local_scan.take_remembered(next)).is_some()
            {
                gate += 1;
            }
            scan.emit(ScanEvent::Passed { gate, reused: gate - first });
        }
        scan.emit(ScanEvent::Passed { gate: pieces.end, reused: 0 });
        Ok(())
    }

    fn commit(&self) -> anyhow::Result<Committed> {
        let Self { destination, book } = self;
        let trailer = Trailer::check(book, destination.payload())?;
        if destination.is_dry_run() {
            let (outcome, stdout) = dry_run(destination, &trailer, book)?;
            return Ok(Committed { outcome, stdout });
        }
        commit(destination, &trailer, book).map(Committed::from)
    }

    fn wants_recipe(&self, piece: PieceIndex) -> bool {
        self.destination.wants_recipe(piece)
    }

    fn rebuild(&self, piece: PieceIndex, recipe: &Recipe, bytes: &mut [u8]) -> Vec<(u32, u32)> {
        self.destination.rebuild(piece, recipe, bytes)
    }

    fn compare(&self, piece: PieceIndex, recipe: &Recipe) -> bool {
        compare_recipe(&self.destination, piece, recipe)
    }

    fn can_serve(&self, piece: PieceIndex) -> bool {
        self.destination.can_serve(piece)
    }

    fn time_for_trailer(&self) -> Duration {
        Trailer::time_allowed(self.destination.payload().manifest())
    }

    fn is_resumed(&self) -> bool {
        self.destination.is_resumed()
    }

    fn check_not_superseded(&self) -> Result<(), TransferError> {
        self.destination.check_not_superseded()
    }

    fn close(&self, keep: bool) -> bool {
        self.destination.close(keep)
    }
}

impl PieceSource for FileTarget {
    fn length(&self, piece: PieceIndex) -> usize {
        self.destination.payload().length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.destination.payload().segments(piece)
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.destination.read(piece, bytes)
    }

    fn held_recipe(&self, piece: PieceIndex) -> Option<Recipe> {
        self.destination.held_recipe(piece)
    }
}
