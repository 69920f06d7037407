//! An earlier version, as the base of a delta. Its pieces are read as one long file, so that bytes are found
//! whichever file they have moved to.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use covey_chunking::{Anchors, Chunker, Payload, PieceHash, PieceIndex, Recipe};

use super::content::Content;
use super::packs::{Extent, Pack};

/// A pack is not shared if the base uses less than this share of it, so that old versions' bytes are freed in the end.
const LEAST_USED_SHARE: u64 = 4;
/// Each pack takes a file descriptor.
const MAX_SHARED_PACKS: usize = 64;

pub(super) struct Base {
    content: Arc<Content>,
    folder: PathBuf,
    /// Where each piece of the files starts, and then where the last ends.
    starts: Vec<u64>,
    by_hash: HashMap<PieceHash, PieceIndex>,
    /// For each of the base's packs that the new version has a link to, its number there.
    shared: Vec<Option<u16>>,
    anchors: OnceLock<Anchors>,
    /// How far from their new place the last bytes were found.
    shift: AtomicI64,
}

/// Where each piece of a payload's files would start in one long file, and then that file's size.
pub(super) fn starts_of(payload: &Payload) -> Vec<u64> {
    let ends = payload.data_pieces().scan(0, |end, piece| {
        *end += payload.length(piece) as u64;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// A piece's content-defined chunks, cut as an uploader would cut them.
pub(super) fn recipe_of(payload: &Payload, piece: PieceIndex, bytes: &[u8]) -> Recipe {
    chunker_of(payload).describe(payload.segments(piece).iter().map(|it| &bytes[it.within()]))
}

fn chunker_of(payload: &Payload) -> Chunker {
    Chunker::for_pieces_of(payload.descriptor().listing.piece_bytes())
}

impl Base {
    pub(super) fn new(content: Arc<Content>, folder: PathBuf) -> Self {
        let hashed = |piece| Some((content.book.hash(piece)?, piece));
        Self {
            by_hash: content.payload.data_pieces().filter_map(hashed).collect(),
            starts: starts_of(&content.payload),
            shared: vec![None; content.packs.packs.len()],
            anchors: OnceLock::new(),
            shift: 0.into(),
            content,
            folder,
        }
    }

    /// Links the packs that are worth sharing into a new version's folder, and adds them to its `packs`.
    pub(super) fn share_packs(&mut self, folder: &Path, packs: &mut Vec<Pack>) {
        let own = &self.content.packs;
        let mut by_use =
            Vec::from_iter(own.used_bytes().into_iter().enumerate().filter(|&(_, used)| used > 0));
        by_use.sort_by_key(|&(_, used)| std::cmp::Reverse(used));
        for (number, used_bytes) in by_use.into_iter().take(MAX_SHARED_PACKS) {
            let Pack { name, file: Some(file) } = &own.packs[number] else { continue };
            if file.metadata().is_ok_and(|it| used_bytes * LEAST_USED_SHARE >= it.len())
                && let Ok(file) = file.try_clone()
                && std::fs::hard_link(self.folder.join(name), folder.join(name)).is_ok()
            {
                self.shared[number] = Some(packs.len() as u16);
                packs.push(Pack { name: name.clone(), file: Some(file) });
            }
        }
    }

    /// Where the base has a piece with this hash, in its one long file.
    pub(super) fn find_piece(&self, hash: &PieceHash) -> Option<u64> {
        Some(
            self.starts
                [(self.by_hash.get(hash)? - self.content.payload.data_pieces().start) as usize],
        )
    }

    /// Reads the whole base, once, so that its chunks can be found wherever the `new` payload has them.
    pub(super) fn index_for(&self, new: &Payload, is_stopped: &dyn Fn() -> bool) {
        self.anchors.get_or_init(|| {
            let (payload, chunker) = (&self.content.payload, chunker_of(new));
            let mut anchors = Anchors::new(chunker, payload.descriptor().data_bytes);
            let mut bytes = Vec::new();
            for (piece, &start) in
                payload.data_pieces().zip(&self.starts).take_while(|_| !is_stopped())
            {
                bytes.resize(payload.length(piece), 0);
                for segment in self
                    .read(&mut bytes, start)
                    .then(|| payload.segments(piece))
                    .into_iter()
                    .flatten()
                {
                    for (at, hash) in chunker.chunks(&bytes[segment.within()]) {
                        anchors.add(hash, start + (segment.at + at.start) as u64);
                    }
                }
            }
            anchors.sorted()
        });
    }

    /// Fills what it can of the new version's piece that starts at `offset`. Gives each range that it has filled, and where it was.
    pub(super) fn locate(
        &self,
        recipe: &Recipe,
        bytes: &mut [u8],
        offset: u64,
    ) -> Vec<(Range<usize>, u64)> {
        let mut shift = self.shift.load(Relaxed);
        let found = recipe.locate(
            bytes,
            0..bytes.len(),
            offset,
            self.anchors.get(),
            &mut shift,
            |to, from| self.read(to, from),
        );
        self.shift.store(shift, Relaxed);
        found
    }

    /// Returns false if the base does not have these bytes, or cannot be read. They are not verified.
    pub(super) fn read(&self, to: &mut [u8], from: u64) -> bool {
        self.extents(from, to.len())
            .is_some_and(|extents| self.content.packs.read(&extents, to).is_ok())
    }

    /// The extents by which the new version can name these bytes, unless any is in a pack that it does not share.
    pub(super) fn shared_extents(&self, from: u64, length: usize) -> Option<Vec<Extent>> {
        let renumber = |Extent(pack, offset, length)| {
            Some(Extent(self.shared[usize::from(pack)]?, offset, length))
        };
        self.extents(from, length)?.into_iter().map(renumber).collect()
    }

    fn extents(&self, from: u64, length: usize) -> Option<Vec<Extent>> {
        let end = from.checked_add(length as u64).filter(|end| Some(end) <= self.starts.last())?;
        let first = self.starts.partition_point(|&start| start <= from) - 1;
        let mut at = self.starts[first];
        let mut extents = Vec::new();
        for piece in self.content.payload.data_pieces().skip(first) {
            for &Extent(pack, offset, length) in self.content.packs.extents(piece)? {
                let wanted = from.max(at)..end.min(at + u64::from(length));
                if !wanted.is_empty() {
                    extents.push(Extent(
                        pack,
                        offset + (wanted.start - at),
                        (wanted.end - wanted.start) as u32,
                    ));
                }
                at += u64::from(length);
            }
            if at >= end {
                break;
            }
        }
        Some(extents)
    }
}
