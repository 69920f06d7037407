//! Serves a piece in the form that a downloader asks for, and caches the newest pieces as they came,
//! so that passing one on takes no reading and no compressing.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use covey_chunking::{
    Chunker, CompressionPolicy, Compressor, PayloadDescriptor, PieceIndex, Recipe, Segment, expand,
};
use covey_swarm::{Content, EncryptedAnswer, Form, ToDownloader, Window};
use covey_types::{CipherKey, cbor};

use crate::buffer_pool::BufferPool;
use crate::link_end::LinkEnd;

pub(crate) trait PieceSource: Send + Sync {
    fn length(&self, piece: PieceIndex) -> usize;
    fn segments(&self, piece: PieceIndex) -> Vec<Segment>;
    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()>;

    /// A piece that is in memory anyway.
    fn held(&self, _piece: PieceIndex) -> Option<Bytes> {
        None
    }

    /// The recipe of a piece whose bytes are not here.
    fn held_recipe(&self, _piece: PieceIndex) -> Option<Recipe> {
        None
    }
}

/// The error of reading a piece that has left a source's window. Such a piece is answered with no bytes.
#[derive(Debug, thiserror::Error)]
#[error("the piece is no longer held")]
pub(crate) struct Expired;

#[derive(Clone)]
pub(crate) enum Cached {
    Plain(Bytes),
    Compressed(Bytes),
}

pub(crate) enum Served {
    /// The bytes are in the caller's buffer.
    Plain,
    /// The uncompressed piece, straight from the cache.
    Kept(Bytes),
    Compressed(Bytes),
    Recipe(Recipe),
}

pub(crate) struct PieceCache {
    pub(crate) store: Arc<dyn PieceSource>,
    pub(crate) buffers: BufferPool,
    chunker: Chunker,
    kept: Mutex<Fifo>,
    /// The pieces that this host or one upstream has decided not to compress, each at its index modulo the length.
    stays_plain: Box<[AtomicU32]>,
    policy: Mutex<CompressionPolicy>,
    began: Instant,
}

#[derive(Default)]
struct Fifo {
    pieces: HashMap<PieceIndex, Cached>,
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
            Self::Kept(bytes) => (&bytes[..], false),
            Self::Compressed(bytes) => (&bytes[..], true),
            Self::Recipe(recipe) => {
                return (ToDownloader::Recipe { piece, recipe: recipe.clone() }, &[]);
            }
        };
        (ToDownloader::Piece { piece, length: bytes.len() as u32, is_compressed }, bytes)
    }

    /// Like [`Self::on_the_wire`], for a bridge. The bytes that follow the message are left in `buffer`.
    pub(crate) fn encrypt(
        &self,
        key: &CipherKey,
        piece: PieceIndex,
        form: &Form,
        buffer: &mut Vec<u8>,
    ) -> ToDownloader {
        match self {
            Self::Plain => {}
            Self::Kept(bytes) | Self::Compressed(bytes) => bytes[..].clone_into(buffer),
            Self::Recipe(recipe) => cbor::encode(recipe)[..].clone_into(buffer),
        }
        let content = match form {
            Form::Any | Form::Plain => Content::WholePiece,
            Form::Ranges(_) => Content::Ranges,
            Form::Recipe => Content::Recipe,
        };
        let is_compressed = matches!(self, Self::Compressed(_));
        let answer = EncryptedAnswer { piece, length: buffer.len() as u32, content, is_compressed };
        let tag = key.encrypt_with_salt(covey_base::random(), &answer.context(), buffer);
        ToDownloader::Encrypted { answer, tag }
    }
}

impl Cached {
    fn size(&self) -> isize {
        let (Self::Plain(bytes) | Self::Compressed(bytes)) = self;
        bytes.len() as isize + 128
    }
}

impl PieceCache {
    pub(crate) fn new(
        store: Arc<dyn PieceSource>,
        descriptor: &PayloadDescriptor,
        room_bytes: isize,
    ) -> Self {
        let slots = descriptor.piece_count.max(2 * Window::OF_STREAM.pieces);
        Self {
            store,
            buffers: BufferPool::default(),
            chunker: Chunker::for_pieces_of(descriptor.listing.piece_bytes()),
            kept: Mutex::new(Fifo { room_bytes, ..Fifo::default() }),
            stays_plain: (0..slots).map(|_| AtomicU32::new(PieceIndex::MAX)).collect(),
            policy: Mutex::default(),
            began: Instant::now(),
        }
    }

    pub(crate) fn keep(&self, piece: PieceIndex, kept: Cached) {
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

    /// Frees the cached pieces. They are read from the store if they are asked for again.
    pub(crate) fn clear(&self) {
        let kept = &mut *self.kept.lock().expect("no holder panics");
        kept.room_bytes += kept.pieces.drain().map(|(_, piece)| piece.size()).sum::<isize>();
        kept.order.clear();
        self.buffers.clear();
    }

    pub(crate) fn note_plain(&self, piece: PieceIndex) {
        self.stays_plain[piece as usize % self.stays_plain.len()].store(piece, Ordering::Relaxed);
    }

    fn stays_plain(&self, piece: PieceIndex) -> bool {
        self.stays_plain[piece as usize % self.stays_plain.len()].load(Ordering::Relaxed) == piece
    }

    pub(crate) fn serve(
        &self,
        piece: PieceIndex,
        form: &Form,
        buffer: &mut Vec<u8>,
        compressor: &mut Compressor,
    ) -> Result<Served, LinkEnd> {
        let kept = self.kept.lock().expect("no holder panics").pieces.get(&piece).cloned();
        let kept = kept.or_else(|| self.store.held(piece).map(Cached::Plain));
        match (form, &kept) {
            (Form::Any, Some(Cached::Compressed(bytes))) => {
                return Ok(Served::Compressed(bytes.clone()));
            }
            (Form::Any, Some(Cached::Plain(bytes))) => {
                let compressed = self.compress_whole(piece, bytes, compressor);
                return Ok(compressed.map_or(Served::Kept(bytes.clone()), Served::Compressed));
            }
            (Form::Plain, Some(Cached::Plain(bytes))) => return Ok(Served::Kept(bytes.clone())),
            (Form::Recipe, _) if let Some(recipe) = self.store.held_recipe(piece) => {
                return Ok(Served::Recipe(recipe));
            }
            _ => {}
        }
        match self.fill(piece, kept, buffer) {
            Err(error) if error.is::<Expired>() && *form == Form::Recipe => {
                return Ok(Served::Recipe(self.chunker.describe(std::iter::empty())));
            }
            Err(error) if error.is::<Expired>() => return Ok(Served::Kept(Bytes::new())),
            filled => filled.map_err(LinkEnd::File)?,
        }
        let compressed = match form {
            Form::Plain => None,
            Form::Any => self.compress_whole(piece, buffer, compressor),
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
        kept: Option<Cached>,
        buffer: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        buffer.resize(self.store.length(piece), 0);
        match kept {
            Some(Cached::Plain(bytes)) => buffer.copy_from_slice(&bytes),
            Some(Cached::Compressed(bytes)) => {
                ensure!(expand(&bytes, buffer), "a kept piece is damaged")
            }
            None => self.store.read(piece, buffer)?,
        }
        Ok(())
    }

    /// Remembers how it went, for whoever asks for the piece next.
    fn compress_whole(
        &self,
        piece: PieceIndex,
        bytes: &[u8],
        compressor: &mut Compressor,
    ) -> Option<Bytes> {
        if self.stays_plain(piece) {
            return None;
        }
        let compressed = self.compress(bytes, compressor);
        match &compressed {
            Some(bytes) => self.keep(piece, Cached::Compressed(bytes.clone())),
            None => self.note_plain(piece),
        }
        compressed
    }

    fn compress(&self, bytes: &[u8], compressor: &mut Compressor) -> Option<Bytes> {
        let policy = || self.policy.lock().expect("no holder panics");
        let start = self.began.elapsed();
        if !policy().should_try(start, bytes.len()) {
            return None;
        }
        let compressed = compressor.compress(bytes);
        policy().handle_tried(self.began.elapsed() - start, compressed.is_some());
        compressed.map(Bytes::from)
    }
}

/// Leaves only these ranges in the buffer. Invalid ranges leave nothing, but do not end the link,
/// since a bridge may only have passed them on.
pub(crate) fn cut(buffer: &mut Vec<u8>, ranges: &[(u32, u32)]) {
    if gather(buffer, ranges).is_none() {
        buffer.clear();
    }
}

/// Moves the ranges to the start of the buffer. `None` unless they are in order and inside it.
fn gather(buffer: &mut Vec<u8>, ranges: &[(u32, u32)]) -> Option<()> {
    let mut filled = 0;
    let mut passed = 0;
    for &(start, length) in ranges {
        let range = start as usize..start.checked_add(length)? as usize;
        if range.start < passed || range.end > buffer.len() {
            return None;
        }
        buffer.copy_within(range.clone(), filled);
        filled += range.len();
        passed = range.end;
    }
    buffer.truncate(filled);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Stored;

    impl PieceSource for Stored {
        fn length(&self, _: PieceIndex) -> usize {
            4
        }

        fn segments(&self, _: PieceIndex) -> Vec<Segment> {
            Vec::new()
        }

        fn read(&self, _: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
            bytes.copy_from_slice(b"disk");
            Ok(())
        }
    }

    #[test]
    fn a_cleared_cache_serves_from_its_store_and_has_all_its_room_again() {
        let piece = Cached::Plain(Bytes::from_static(b"kept"));
        let cache = PieceCache::new(Arc::new(Stored), &PayloadDescriptor::stream(), piece.size());
        let serve = || {
            let mut buffer = Vec::new();
            let served = cache.serve(0, &Form::Plain, &mut buffer, &mut Compressor::default());
            served.ok().unwrap().on_the_wire(0, &buffer).1.to_vec()
        };
        for _ in 0..2 {
            cache.keep(0, piece.clone());
            assert_eq!(serve(), b"kept");
            cache.clear();
            assert_eq!(serve(), b"disk");
        }
    }

    #[test]
    fn only_ranges_that_are_in_order_and_inside_the_piece_are_served() {
        let gathered = |ranges: &[_]| {
            let mut buffer = b"abcdef".to_vec();
            gather(&mut buffer, ranges).map(|()| buffer)
        };
        assert_eq!(gathered(&[(1, 2), (5, 1)]).unwrap(), b"bcf");
        for bad in [&[(5, 2)][..], &[(0, 6), (0, 6)], &[(u32::MAX, 2)]] {
            assert_eq!(gathered(bad), None);
        }
    }
}
