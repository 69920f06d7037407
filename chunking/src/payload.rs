//! The division of a manifest's files into pieces.
//!
//! The first pieces hold the manifest itself. Each of the rest is an aligned range of one large
//! file, or a pack of whole small files. Holes take no pieces.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};

use crate::layout::MAX_PIECES;
use crate::{
    BadLayout, BadManifest, BadPiece, EntryId, Layout, Manifest, PieceHash, PieceIndex,
    StreamLayout, VerifiedPiece,
};

/// A manifest this small travels in the job, and so costs no round trip.
const MAX_INLINE_BYTES: usize = 2048;
/// Bounds the time that one piece takes to write, and the size of its recipe.
const MAX_PACKED_FILES: usize = 256;

/// All that a host must know of a payload before any piece of it has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Shape")]
pub struct PayloadDescriptor {
    /// The manifest's size, and the size of every whole piece.
    pub listing: Layout,
    #[schemars(with = "[u8; 32]")]
    listing_hash: ByteArray<32>,
    #[schemars(with = "Option<Vec<u8>>")]
    inline: Option<ByteBuf>,
    pub piece_count: u32,
    /// What the pieces of files come to.
    pub data_bytes: u64,
    /// The payload is one file of unknown length. It has no manifest, and its counts are zero.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stream: bool,
}

impl PayloadDescriptor {
    /// The descriptor that all streams have.
    pub fn stream() -> Self {
        Self {
            listing: Layout::new(0, StreamLayout::PIECE_BYTES).expect("it is a valid size"),
            listing_hash: ByteArray::new([0; 32]),
            inline: Some(ByteBuf::new()),
            piece_count: 0,
            data_bytes: 0,
            is_stream: true,
        }
    }

    /// Checks a descriptor that came from another machine.
    pub fn check(&self) -> Result<(), BadManifest> {
        let inline_fits = self.inline.as_ref().is_none_or(|bytes| bytes.len() <= MAX_INLINE_BYTES);
        let counts_fit =
            (self.listing_pieces().into()..=MAX_PIECES).contains(&self.piece_count.into());
        match self.listing.size_bytes() {
            bytes if bytes > Manifest::MAX_BYTES => Err(BadManifest::TooLarge),
            _ if self.is_stream && *self != Self::stream() => {
                Err(BadManifest::Malformed("it gives a stream a size"))
            }
            _ if inline_fits && counts_fit => Ok(()),
            _ => Err(BadManifest::Malformed("its count of pieces")),
        }
    }

    /// `None` for a stream.
    pub fn known_piece_count(&self) -> Option<u32> {
        (!self.is_stream).then_some(self.piece_count)
    }

    pub fn listing_pieces(&self) -> u32 {
        if self.inline.is_some() { 0 } else { self.listing.piece_count() }
    }

    /// The hash of the manifest, which covers each entry's name, mode, size and time.
    pub fn listing_hash(&self) -> ByteArray<32> {
        self.listing_hash
    }

    pub fn inline_listing(&self) -> Option<&[u8]> {
        self.inline.as_deref().map(Vec::as_slice)
    }
}

pub struct Payload {
    manifest: Manifest,
    descriptor: PayloadDescriptor,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
enum Slot {
    Range {
        entry: EntryId,
        offset: u64,
    },
    /// The small files among these entries.
    Pack {
        first: EntryId,
        last: EntryId,
        length: u32,
    },
}

/// The part of one file that is in a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub entry: EntryId,
    pub offset: u64,
    /// Where the segment starts in the piece.
    pub at: usize,
    pub length: usize,
}

impl Segment {
    pub fn within(&self) -> Range<usize> {
        self.at..self.at + self.length
    }
}

impl Payload {
    /// Divides a manifest into pieces, at the source. Also returns the manifest's bytes.
    pub fn of(manifest: Manifest) -> Result<(Self, Vec<u8>), BadLayout> {
        let bytes = manifest.encode();
        let total = manifest.ids().map(|id| manifest.data_bytes(id)).fold(0, u64::saturating_add);
        let piece_bytes = Layout::for_size(total.max(bytes.len() as u64))?.piece_bytes();
        Ok((
            Self::divide(manifest, &bytes, piece_bytes, MAX_PIECES)
                .ok_or(BadLayout::TooManyPieces(total))?,
            bytes,
        ))
    }

    /// The file that a stream has become. It has no pieces, since the stream has brought its bytes.
    pub fn of_stream(manifest: Manifest) -> Self {
        let descriptor =
            PayloadDescriptor { data_bytes: manifest.size(0), ..PayloadDescriptor::stream() };
        Self { manifest, descriptor, slots: Vec::new() }
    }

    /// Rebuilds the source's division from the manifest's bytes, at a host.
    pub fn from_listing(descriptor: &PayloadDescriptor, bytes: &[u8]) -> Result<Self, BadManifest> {
        let other = || BadManifest::Malformed("it is not the one that the job names");
        if blake3::hash(bytes) != *descriptor.listing_hash {
            return Err(other());
        }
        let most = descriptor.piece_count.into();
        let payload =
            Self::divide(Manifest::decode(bytes)?, bytes, descriptor.listing.piece_bytes(), most);
        payload.filter(|it| it.descriptor == *descriptor).ok_or_else(|| {
            match descriptor.data_bytes {
                0 => BadManifest::Malformed(
                    "it lacks its files' data, as in a dry run by covey 0.1; upgrade the client, or the host that is the source",
                ),
                _ => other(),
            }
        })
    }

    /// `None` if that would take more than `most` pieces.
    fn divide(manifest: Manifest, bytes: &[u8], piece_bytes: u32, most: u64) -> Option<Self> {
        let mut descriptor = PayloadDescriptor {
            listing: Layout::new(bytes.len() as u64, piece_bytes).ok()?,
            listing_hash: ByteArray::new(blake3::hash(bytes).into()),
            inline: (bytes.len() <= MAX_INLINE_BYTES).then(|| bytes.to_vec().into()),
            piece_count: 0,
            data_bytes: 0,
            is_stream: false,
        };
        let room = most.checked_sub(descriptor.listing_pieces().into())? as usize;
        let mut slots = Vec::new();
        let mut pack = None;
        let mut packed = 0;
        let step = u64::from(piece_bytes);
        for entry in manifest.ids() {
            let size = manifest.size(entry);
            if size > step {
                let whole = 0..size;
                let mut next = 0;
                for extent in manifest.extents(entry).unwrap_or(std::slice::from_ref(&whole)) {
                    for offset in
                        ((extent.start / step * step).max(next)..extent.end).step_by(step as usize)
                    {
                        (slots.len() < room).then(|| slots.push(Slot::Range { entry, offset }))?;
                        descriptor.data_bytes += step.min(size - offset);
                        next = offset + step;
                    }
                }
            } else if size > 0 {
                descriptor.data_bytes += size;
                match &mut pack {
                    Some(Slot::Pack { last, length, .. })
                        if u64::from(*length) + size <= step && packed < MAX_PACKED_FILES =>
                    {
                        *last = entry;
                        *length += size as u32;
                        packed += 1;
                    }
                    _ => {
                        slots.extend(pack.replace(Slot::Pack {
                            first: entry,
                            last: entry,
                            length: size as u32,
                        }));
                        packed = 1;
                    }
                }
            }
        }
        slots.extend(pack);
        descriptor.piece_count = descriptor.listing_pieces() + slots.len() as u32;
        (slots.len() <= room).then_some(Self { manifest, descriptor, slots })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn descriptor(&self) -> &PayloadDescriptor {
        &self.descriptor
    }

    /// The pieces that hold files' bytes. A large file's are all together, and in order.
    pub fn data_pieces(&self) -> Range<PieceIndex> {
        self.descriptor.listing_pieces()..self.descriptor.piece_count
    }

    /// A large file has pieces of its own.
    pub fn is_large(&self, entry: EntryId) -> bool {
        self.manifest.size(entry) > self.descriptor.listing.piece_bytes().into()
    }

    pub fn length(&self, piece: PieceIndex) -> usize {
        match self.slot(piece) {
            Some(Slot::Range { entry, offset }) => (self.manifest.size(entry) - offset)
                .min(self.descriptor.listing.piece_bytes().into())
                as usize,
            Some(Slot::Pack { length, .. }) => length as usize,
            None => self.descriptor.listing.length(piece),
        }
    }

    /// The parts of files that a piece holds. A piece of the manifest has none.
    pub fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        match self.slot(piece) {
            Some(Slot::Range { entry, offset }) => {
                vec![Segment { entry, offset, at: 0, length: self.length(piece) }]
            }
            Some(Slot::Pack { first, last, .. }) => {
                let small =
                    (first..=last).filter(|&id| self.manifest.size(id) > 0 && !self.is_large(id));
                let place = |at: &mut usize, entry| {
                    let length = self.manifest.size(entry) as usize;
                    Some(Segment {
                        entry,
                        offset: 0,
                        at: std::mem::replace(at, *at + length),
                        length,
                    })
                };
                small.scan(0, place).collect()
            }
            None => Vec::new(),
        }
    }

    /// The one segment of a piece of a large file.
    pub fn range(&self, piece: PieceIndex) -> Option<Segment> {
        let Slot::Range { entry, offset } = self.slot(piece)? else { return None };
        Some(Segment { entry, offset, at: 0, length: self.length(piece) })
    }

    /// A large file's piece hashes as a subtree of that file's BLAKE3 tree.
    pub fn hash(&self, piece: PieceIndex, bytes: &[u8]) -> PieceHash {
        crate::hash::of_piece(self.range(piece).map(|range| range.offset), bytes)
    }

    pub fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        let fits = piece < self.descriptor.piece_count && bytes.len() == self.length(piece);
        VerifiedPiece::if_true(fits && self.hash(piece, bytes) == *expected, piece, bytes)
    }

    fn slot(&self, piece: PieceIndex) -> Option<Slot> {
        self.slots.get(piece.checked_sub(self.descriptor.listing_pieces())? as usize).copied()
    }
}

impl PayloadDescriptor {
    /// Like [`Payload::verify`], for a piece of the manifest.
    pub fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        let fits = piece < self.listing_pieces() && bytes.len() == self.listing.length(piece);
        VerifiedPiece::if_true(
            fits && crate::hash::of_piece(None, bytes) == *expected,
            piece,
            bytes,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::tests::sample;

    #[test]
    fn small_files_are_packed_and_holes_take_no_pieces() {
        let (payload, bytes) = Payload::of(sample()).unwrap();
        let describe = |piece| {
            Vec::from_iter(payload.segments(piece).iter().map(|it| (it.entry, it.offset >> 15)))
        };
        let pieces = Vec::from_iter(payload.data_pieces().map(describe));
        assert_eq!(pieces[..6].concat(), [(2, 0), (2, 1), (2, 2), (2, 3), (6, 0), (6, 6)]);
        assert_eq!((pieces.len(), &pieces[9][..]), (10, &[(3, 0), (8, 0)][..]));
        assert_eq!(payload.descriptor().data_bytes, 100_000 + (5 << 15) + 12);
        assert!(Payload::from_listing(payload.descriptor(), &bytes).is_ok());
        let understated = PayloadDescriptor { piece_count: 9, ..payload.descriptor().clone() };
        assert!(Payload::from_listing(&understated, &bytes).is_err());
    }

    #[test]
    fn only_the_right_bytes_in_the_right_place_verify() {
        let payload = Payload::of(sample()).unwrap().0;
        let mut piece = vec![7; 32 << 10];
        let hash = payload.hash(1, &piece);
        assert_eq!(payload.verify(1, &piece, &hash).unwrap().bytes(), piece);
        assert_eq!(payload.verify(2, &piece, &hash).unwrap_err(), BadPiece(2));
        assert_eq!(payload.verify(99, &[], &hash).unwrap_err(), BadPiece(99));
        assert_eq!(payload.verify(1, &[7; 64 << 10], &hash).unwrap_err(), BadPiece(1));
        piece[1000] ^= 1;
        assert_eq!(payload.verify(1, &piece, &hash).unwrap_err(), BadPiece(1));
    }
}
