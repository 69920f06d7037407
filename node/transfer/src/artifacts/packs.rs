//! Packs are files of raw bytes, which are only ever appended to. A piece is a list of extents in them.
//!
//! Versions share a pack by each having a hard link to it, so a pack lasts for as long as any version needs it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::OnceLock;

use covey_chunking::PieceIndex;
use serde::{Deserialize, Serialize};

use crate::os;

pub(super) const PACK_SUFFIX: &str = ".pack";

/// A pack's number among an artifact's packs, an offset in it, and a length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Extent(pub(super) u16, pub(super) u64, pub(super) u32);

/// The stored form of [`Packs`].
#[derive(Serialize, Deserialize)]
pub(super) struct PackIndex {
    names: Vec<String>,
    /// A piece that is missing has no extents.
    pieces: Vec<Vec<Extent>>,
}

pub(super) struct Pack {
    pub(super) name: String,
    /// `None` if the file is not there, as when no piece needs it.
    pub(super) file: Option<File>,
}

pub(super) struct Packs {
    pub(super) packs: Vec<Pack>,
    pieces: Box<[OnceLock<Vec<Extent>>]>,
}

impl Packs {
    pub(super) fn new(packs: Vec<Pack>, piece_count: u32) -> Self {
        Self { packs, pieces: (0..piece_count).map(|_| OnceLock::new()).collect() }
    }

    pub(super) fn open(folder: &Path, PackIndex { names, pieces }: PackIndex) -> io::Result<Self> {
        let open = |name: String| match File::open(folder.join(&name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            file => Ok(Pack { name, file: file.ok() }),
        };
        let fill =
            |extents: Vec<_>| if extents.is_empty() { OnceLock::new() } else { extents.into() };
        Ok(Self {
            packs: names.into_iter().map(open).collect::<Result<_, _>>()?,
            pieces: pieces.into_iter().map(fill).collect(),
        })
    }

    pub(super) fn to_index(&self) -> PackIndex {
        PackIndex {
            names: self.packs.iter().map(|pack| pack.name.clone()).collect(),
            pieces: self.pieces.iter().map(|it| it.get().cloned().unwrap_or_default()).collect(),
        }
    }

    pub(super) fn extents(&self, piece: PieceIndex) -> Option<&[Extent]> {
        Some(self.pieces.get(piece as usize)?.get()?)
    }

    /// Extents that follow each other in a pack are joined.
    pub(super) fn set(&self, piece: PieceIndex, mut extents: Vec<Extent>) {
        extents.dedup_by(|next, Extent(pack, offset, length)| {
            let follows = next.0 == *pack && next.1 == *offset + u64::from(*length);
            *length += if follows { next.2 } else { 0 };
            follows
        });
        _ = self.pieces[piece as usize].set(extents);
    }

    /// How many bytes of each pack the pieces use.
    pub(super) fn used_bytes(&self) -> Vec<u64> {
        let mut used = vec![0; self.packs.len()];
        for &Extent(pack, _, length) in self.pieces.iter().filter_map(OnceLock::get).flatten() {
            used[usize::from(pack)] += u64::from(length);
        }
        used
    }

    /// Reads a piece, and does not verify it.
    pub(super) fn read_piece(&self, piece: PieceIndex, bytes: &mut [u8]) -> io::Result<()> {
        self.read(self.extents(piece).ok_or(ErrorKind::NotFound)?, bytes)
    }

    pub(super) fn read(&self, extents: &[Extent], mut bytes: &mut [u8]) -> io::Result<()> {
        for &Extent(pack, offset, length) in extents {
            let file = self.packs[usize::from(pack)].file.as_ref().ok_or(ErrorKind::NotFound)?;
            let part = bytes.split_off_mut(..length as usize).ok_or(ErrorKind::InvalidData)?;
            os::read_at(file, part, offset)?;
        }
        Ok(())
    }
}
