//! A source whose hashes come from the index where they can, so that it reads only what has changed
//! or is asked for.

use std::ops::Range;

use anyhow::bail;
use bytes::Bytes;
use covey_chunking::{PieceHash, PieceIndex, Segment};
use covey_swarm::{HashBook, Window};

use super::window::HeldWindow;
use crate::hash_index::TreeIndex;
use crate::piece_cache::{Expired, PieceSource};
use crate::source::Purpose;
use crate::{HashIndex, Source};

pub(super) struct IndexedSource {
    pub(super) source: Source,
    index: TreeIndex,
    /// Present for a live source, whose files may not have the same bytes at a second reading.
    pub(super) window: Option<HeldWindow>,
}

pub(super) struct Hashed {
    pub(super) hash: PieceHash,
    /// The piece's bytes are in the buffer, and reading them a second time would be costly or unsafe.
    pub(super) is_worth_keeping: bool,
}

impl IndexedSource {
    pub(super) fn new(source: Source, index: &HashIndex) -> Self {
        if source.purpose() != Purpose::LivePush {
            return Self { index: source.look_up(index), source, window: None };
        }
        // A remembered piece would be read only when a host asks for it, and might have changed by then.
        let size = Window::for_pieces_of(source.descriptor().listing.piece_bytes());
        Self {
            index: source.look_up(&HashIndex::default()),
            source,
            window: Some(HeldWindow::new(size)),
        }
    }

    /// The hash that the index has for a piece, which the source then relies on.
    pub(super) fn take_remembered(&self, piece: PieceIndex) -> Option<PieceHash> {
        self.index.remembered(piece).inspect(|_| self.index.note_used(self.source.payload(), piece))
    }

    /// The pieces of the remembered file, or pack, that a piece belongs to.
    pub(super) fn remembered_run(&self, piece: PieceIndex) -> Option<Range<PieceIndex>> {
        self.index.run(piece)
    }

    pub(super) fn hash(&self, piece: PieceIndex, buffer: &mut Vec<u8>) -> anyhow::Result<Hashed> {
        if let Some(hash) = self.take_remembered(piece) {
            return Ok(Hashed { hash, is_worth_keeping: false });
        }
        let payload = self.source.payload();
        buffer.resize(payload.length(piece), 0);
        let before_read = |id, file: &_| self.index.before_read(id, file);
        let is_worth_keeping = self.source.read(piece, buffer, &before_read)?;
        Ok(Hashed { hash: payload.hash(piece, buffer), is_worth_keeping })
    }

    /// Every piece must have been hashed.
    pub(super) fn save(&self, book: &HashBook) {
        for id in self.source.bad_files() {
            self.index.distrust(id);
        }
        self.index.save(self.source.payload(), book);
    }

    /// Forgets the tree if a piece does not have its remembered hash. That fails a push.
    fn check_remembered(&self, piece: PieceIndex, bytes: &[u8]) -> anyhow::Result<()> {
        if self
            .index
            .remembered(piece)
            .is_none_or(|hash| hash == self.source.payload().hash(piece, bytes))
        {
            return Ok(());
        }
        self.index.forget();
        // A pull's files may change. A sink that gets a piece with another hash asks for a new listing.
        if self.source.purpose() == Purpose::Pull {
            return Ok(());
        }
        let segments = self.segments(piece);
        let or_near = if segments.len() > 1 { ", or a small file after it," } else { "" };
        bail!(
            "the source {}{or_near} has other bytes than when it was last sent, though nothing has written \
             to it; check its disk, or run the job again to send it as it is",
            self.source.display_path(segments[0].entry).display()
        )
    }
}

impl PieceSource for IndexedSource {
    fn length(&self, piece: PieceIndex) -> usize {
        self.source.payload().length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.source.payload().segments(piece)
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        if self.window.is_some() && self.source.payload().data_pieces().contains(&piece) {
            return Err(Expired.into());
        }
        self.source.read(piece, bytes, &|_, _| ())?;
        self.check_remembered(piece, bytes)
    }

    fn held(&self, piece: PieceIndex) -> Option<Bytes> {
        self.window.as_ref()?.get(piece)
    }
}
