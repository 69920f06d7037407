//! Gives a piece in the form that a downloader asks for. It keeps the newest pieces that were dear to
//! make: compressed ones, which are thus passed on as they came, and packs of small files.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use covey_chunking::{
    Chunker, CompressionPolicy, Compressor, PayloadDescriptor, PieceIndex, Recipe, Segment, expand,
};
use covey_swarm::{Form, ToDownloader};

use crate::link_end::LinkEnd;

pub(crate) trait Store: Send + Sync {
    fn length(&self, piece: PieceIndex) -> usize;
    fn segments(&self, piece: PieceIndex) -> Vec<Segment>;
    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()>;
}

#[derive(Clone)]
pub(crate) enum Kept {
    Plain(Bytes),
    Compressed(Bytes),
}

pub(crate) enum Served {
    /// In the caller's buffer.
    Plain,
    Compressed(Bytes),
    Recipe(Recipe),
}

pub(crate) struct PieceCache {
    pub(crate) store: Arc<dyn Store>,
    chunker: Chunker,
    kept: Mutex<Stack>,
    /// It has been decided, here or upstream, not to compress this piece.
    stays_plain: Box<[AtomicBool]>,
    thrift: Mutex<CompressionPolicy>,
    began: Instant,
}

#[derive(Default)]
struct Stack {
    pieces: HashMap<PieceIndex, Kept>,
    order: VecDeque<PieceIndex>,
    room_bytes: isize,
}

impl Served {
    /// The message that answers, and the bytes that follow it. `plain` is the caller's buffer.
    pub(crate) fn on_the_wire<'a>(
        &'a self,
        piece: PieceIndex,
        plain: &'a [u8],
    ) -> (ToDownloader, &'a [u8]) {
        let (bytes, is_compressed) = match self {
            Self::Plain => (plain, false),
            Self::Compressed(bytes) => (&bytes[..], true),
            Self::Recipe(recipe) => {
                return (ToDownloader::Recipe { piece, recipe: recipe.clone() }, &[]);
            }
        };
        (ToDownloader::Piece { piece, length: bytes.len() as u32, is_compressed }, bytes)
    }
}

impl Kept {
    fn size(&self) -> isize {
        let (Self::Plain(bytes) | Self::Compressed(bytes)) = self;
        bytes.len() as isize + 128
    }
}

impl PieceCache {
    pub(crate) fn new(
        store: Arc<dyn Store>,
        descriptor: &PayloadDescriptor,
        room_bytes: isize,
    ) -> Self {
        Self {
            store,
            chunker: Chunker::for_pieces_of(descriptor.listing.piece_bytes()),
            kept: Mutex::new(Stack { room_bytes, ..Stack::default() }),
            stays_plain: (0..descriptor.piece_count).map(|_| AtomicBool::new(false)).collect(),
            thrift: Mutex::default(),
            began: Instant::now(),
        }
    }

    pub(crate) fn keep(&self, piece: PieceIndex, kept: Kept) {
        let stack = &mut *self.kept.lock().expect("no holder panics");
        stack.room_bytes -= kept.size();
        match stack.pieces.insert(piece, kept) {
            Some(old) => stack.room_bytes += old.size(),
            None => stack.order.push_back(piece),
        }
        while stack.room_bytes < 0
            && let Some(oldest) = stack.order.pop_front()
        {
            stack.room_bytes += stack.pieces.remove(&oldest).map_or(0, |kept| kept.size());
        }
    }

    pub(crate) fn note_plain(&self, piece: PieceIndex) {
        self.stays_plain[piece as usize].store(true, Ordering::Relaxed);
    }

    pub(crate) fn serve(
        &self,
        piece: PieceIndex,
        form: &Form,
        buffer: &mut Vec<u8>,
        compressor: &mut Compressor,
    ) -> Result<Served, LinkEnd> {
        let kept = self.kept.lock().expect("no holder panics").pieces.get(&piece).cloned();
        if let (Form::Any, Some(Kept::Compressed(bytes))) = (form, &kept) {
            return Ok(Served::Compressed(bytes.clone()));
        }
        self.fill(piece, kept, buffer).map_err(LinkEnd::File)?;
        let compressed = match form {
            Form::Plain => None,
            Form::Any if self.stays_plain[piece as usize].load(Ordering::Relaxed) => None,
            Form::Any => {
                let compressed = self.compress(buffer, compressor);
                compressed.clone().map_or_else(
                    || self.note_plain(piece),
                    |it| self.keep(piece, Kept::Compressed(it)),
                );
                compressed
            }
            Form::Recipe => {
                let segments = self.store.segments(piece);
                return Ok(Served::Recipe(
                    self.chunker.describe(segments.iter().map(|it| &buffer[it.within()])),
                ));
            }
            Form::Ranges(ranges) => {
                cut(buffer, ranges);
                self.compress(buffer, compressor)
            }
        };
        Ok(compressed.map_or(Served::Plain, Served::Compressed))
    }

    fn fill(
        &self,
        piece: PieceIndex,
        kept: Option<Kept>,
        buffer: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        buffer.resize(self.store.length(piece), 0);
        match kept {
            Some(Kept::Plain(bytes)) => buffer.copy_from_slice(&bytes),
            Some(Kept::Compressed(bytes)) => {
                ensure!(expand(&bytes, buffer), "a kept piece is damaged")
            }
            None => self.store.read(piece, buffer)?,
        }
        Ok(())
    }

    fn compress(&self, bytes: &[u8], compressor: &mut Compressor) -> Option<Bytes> {
        let (thrift, start) =
            (|| self.thrift.lock().expect("no holder panics"), self.began.elapsed());
        thrift().should_try(start, bytes.len()).then_some(())?;
        let compressed = compressor.compress(bytes);
        thrift().handle_tried(self.began.elapsed() - start, compressed.is_some());
        compressed.map(Bytes::from)
    }
}

/// Leaves only these ranges in the buffer. Bad ones leave nothing, and end no link: a bridge may have
/// passed them on.
pub(crate) fn cut(buffer: &mut Vec<u8>, ranges: &[(u32, u32)]) {
    gather(buffer, ranges).unwrap_or_else(|| buffer.clear());
}

/// `None` unless they are in order and inside it.
fn gather(buffer: &mut Vec<u8>, ranges: &[(u32, u32)]) -> Option<()> {
    let (mut filled, mut passed) = (0, 0);
    for &(start, length) in ranges {
        let range = start as usize..start.checked_add(length)? as usize;
        (passed <= range.start && range.end <= buffer.len()).then_some(())?;
        buffer.copy_within(range.clone(), filled);
        (filled, passed) = (filled + range.len(), range.end);
    }
    buffer.truncate(filled);
    Some(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_ranges_that_are_in_order_and_inside_the_piece_are_served() {
        let gathered = |ranges: &[_]| {
            let mut buffer = b"abcdef".to_vec();
            super::gather(&mut buffer, ranges).map(|()| buffer)
        };
        assert_eq!(gathered(&[(1, 2), (5, 1)]).unwrap(), b"bcf");
        for bad in [&[(5, 2)][..], &[(0, 6), (0, 6)], &[(u32::MAX, 2)]] {
            assert_eq!(gathered(bad), None);
        }
    }
}
