//! A source whose hashes come from the index where they can, so that it reads only what has changed
//! or is asked for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use anyhow::bail;
use covey_chunking::{PieceHash, PieceIndex, Segment};
use covey_swarm::HashBook;

use crate::hash_index::TreeIndex;
use crate::piece_cache::PieceSource;
use crate::source::Purpose;
use crate::{HashIndex, Source};

/// A host that lacks one remembered piece is taken to lack the rest of its file, and at least this much.
const READ_AHEAD_BYTES: u32 = 64 << 20;

pub(super) struct IndexedSource {
    pub(super) source: Source,
    index: TreeIndex,
    /// For each piece, whether its hash was taken from the index.
    is_unread: Box<[AtomicBool]>,
    /// Pieces below this are likely to be asked for. Hashing reads them, so that sending need not wait
    /// for the disk.
    read_until: AtomicU32,
}

pub(super) struct Hashed {
    pub(super) hash: PieceHash,
    /// The piece's bytes are in the buffer, and reading them a second time would be costly or unsafe.
    pub(super) is_worth_keeping: bool,
}

impl IndexedSource {
    pub(super) fn new(source: Source, index: &HashIndex) -> Self {
        Self {
            index: source.look_up(index),
            is_unread: (0..source.descriptor().piece_count).map(|_| false.into()).collect(),
            read_until: 0.into(),
            source,
        }
    }

    pub(super) fn hash(&self, piece: PieceIndex, buffer: &mut Vec<u8>) -> anyhow::Result<Hashed> {
        let payload = self.source.payload();
        if piece >= self.read_until.load(Relaxed)
            && let Some(hash) = self.index.remembered(piece)
        {
            self.index.note_used(payload, piece);
            self.is_unread[piece as usize].store(true, Relaxed);
            return Ok(Hashed { hash, is_worth_keeping: false });
        }
        buffer.resize(payload.length(piece), 0);
        let before_read = |id, file: &_| self.index.before_read(id, file);
        let is_worth_keeping = self.source.read(piece, buffer, &before_read)?;
        let hash = payload.hash(piece, buffer);
        self.check_remembered(piece, hash)?;
        Ok(Hashed { hash, is_worth_keeping })
    }

    /// Every piece must have been hashed.
    pub(super) fn save(&self, book: &HashBook) {
        for id in self.source.bad_files() {
            self.index.distrust(id);
        }
        self.index.save(self.source.payload(), book);
    }

    /// Forgets the tree if a piece does not have its remembered hash. That fails a push.
    fn check_remembered(&self, piece: PieceIndex, hash: PieceHash) -> anyhow::Result<()> {
        if self.index.remembered(piece).is_none_or(|remembered| remembered == hash) {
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
        self.source.read(piece, bytes, &|_, _| ())?;
        if !self.is_unread[piece as usize].load(Relaxed) {
            return Ok(());
        }
        let ahead = piece + READ_AHEAD_BYTES / self.source.descriptor().listing.piece_bytes();
        self.read_until.fetch_max(ahead.max(self.index.end_of_run(piece).unwrap_or(0)), Relaxed);
        self.check_remembered(piece, self.source.payload().hash(piece, bytes))
    }
}
