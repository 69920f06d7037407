//! A stream's target: one file, which grows in staging and lands once the trailer has come.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use covey_chunking::{
    BadPiece, PieceHash, PieceIndex, Recipe, Segment, StreamLayout, StreamTree, VerifiedPiece,
};
use covey_swarm::HashBook;

use super::scan_thread::{Scan, ScanEvent};
use super::target::{Committed, Target};
use crate::destination::{DestinationOptions, StreamBasis, StreamFile};
use crate::error::TransferError;
use crate::piece_cache::PieceSource;

pub(super) struct StreamTarget {
    file: StreamFile,
    book: Arc<HashBook>,
    /// Present once an older version has been indexed.
    basis: OnceLock<StreamBasis>,
    tree: Mutex<StreamTree>,
}

impl StreamTarget {
    pub(super) fn open(book: Arc<HashBook>, options: DestinationOptions) -> anyhow::Result<Self> {
        Ok(Self {
            file: StreamFile::open(options)?,
            book,
            basis: OnceLock::new(),
            tree: Mutex::default(),
        })
    }

    /// Adds the hashes that have come to the tree, before the book forgets them.
    fn fold(&self) -> MutexGuard<'_, StreamTree> {
        let mut tree = self.tree.lock().expect("no holder panics");
        while let Some(hash) = self.book.hash(tree.piece_count()) {
            tree.push(hash);
        }
        tree
    }
}

impl Target for StreamTarget {
    fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        self.book.stream_layout().verify(piece, bytes, expected)
    }

    fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        drop(self.fold());
        self.file.write(piece)
    }

    fn scan(&self, scan: &Scan) -> anyhow::Result<()> {
        if let Some(basis) = self.file.index_basis(&|| scan.is_stopped()) {
            _ = self.basis.set(basis);
        }
        scan.emit(ScanEvent::Passed { gate: PieceIndex::MAX, reused: 0 });
        Ok(())
    }

    fn commit(&self) -> anyhow::Result<Committed> {
        let root = self.fold().root();
        // Two clients that share an idempotency key can both sign for one job.
        let Some((hash, size_bytes)) = self.book.stream_trailer().filter(|&(it, _)| it == root)
        else {
            let message = "the stream's pieces are not those that its trailer names";
            return Err(TransferError::SourceFailed(message.into()).into());
        };
        self.file.commit(hash, size_bytes, &self.book).map(Committed::from)
    }

    fn wants_recipe(&self, piece: PieceIndex) -> bool {
        self.basis.get().is_some_and(|basis| basis.wants_recipe(piece))
    }

    fn rebuild(&self, piece: PieceIndex, recipe: &Recipe, bytes: &mut [u8]) -> Vec<(u32, u32)> {
        let filled = self.basis.get().map(|basis| basis.rebuild(piece, recipe, bytes));
        Recipe::missing(bytes.len(), &filled.unwrap_or_default())
    }

    fn check_not_superseded(&self) -> Result<(), TransferError> {
        self.file.check_not_superseded()
    }

    /// No later transfer can use a part of a stream.
    fn close(&self, _keep: bool) -> bool {
        self.file.close();
        false
    }
}

impl PieceSource for StreamTarget {
    /// Zero for a piece whose page is still to come, since that may be the last.
    fn length(&self, piece: PieceIndex) -> usize {
        let page = self.book.page_number(piece);
        let is_known = self.book.has_page(page) || page < self.book.first_page();
        if is_known { self.book.stream_layout().length(piece) } else { 0 }
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        vec![self.book.stream_layout().segment(piece)]
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.file.read(bytes, StreamLayout::offset(piece))
    }
}
