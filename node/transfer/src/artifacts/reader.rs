//! Reads an artifact's files, from pieces that it verifies.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use covey_chunking::{EntryId, Kind, Manifest, PieceIndex, Segment};

use super::content::Content;
use super::lease::Arrivals;

pub struct ArtifactReader<'a> {
    content: Arc<Content>,
    arrivals: &'a Arrivals,
    /// By entry, and then by offset.
    segments: Vec<(Segment, PieceIndex)>,
    /// The piece that `bytes` holds.
    held: Option<PieceIndex>,
    bytes: Vec<u8>,
}

struct FileRange<'a, 'b> {
    reader: &'a mut ArtifactReader<'b>,
    entry: EntryId,
    left: Range<u64>,
}

impl<'a> ArtifactReader<'a> {
    pub(super) fn new(content: Arc<Content>, arrivals: &'a Arrivals) -> Self {
        let payload = &content.payload;
        let of_piece =
            |piece| payload.segments(piece).into_iter().map(move |segment| (segment, piece));
        let mut segments = Vec::from_iter(payload.data_pieces().flat_map(of_piece));
        segments.sort_by_key(|(it, _)| (it.entry, it.offset));
        Self { content, arrivals, segments, held: None, bytes: Vec::new() }
    }

    pub fn manifest(&self) -> &Manifest {
        self.content.payload.manifest()
    }

    /// The entry that holds the bytes of the file at this path in a folder.
    pub fn find_file(&self, path: &str) -> Option<EntryId> {
        let manifest = self.manifest();
        let find = |folder, name: &str| {
            manifest.children(folder).find(|&id| manifest.name(id) == name.as_bytes())
        };
        let entry = path.split('/').try_fold(0, find)?;
        match manifest.entry(entry).kind {
            Kind::File { .. } => Some(entry),
            Kind::HardLink { to } => Some(to),
            _ => None,
        }
    }

    pub fn file(&mut self, entry: EntryId) -> impl Read {
        let size_bytes = self.manifest().size(entry);
        self.file_range(entry, 0..size_bytes)
    }

    /// `range` must lie within the file.
    pub fn file_range(&mut self, entry: EntryId, range: Range<u64>) -> impl Read {
        FileRange { reader: self, entry, left: range }
    }

    /// Fills the start of `to`, and returns how much of it. A hole reads as zeros.
    fn read_at(&mut self, entry: EntryId, offset: u64, to: &mut [u8]) -> anyhow::Result<usize> {
        let next = self
            .segments
            .partition_point(|(it, _)| (it.entry, it.offset + it.length as u64) <= (entry, offset));
        let next = self.segments.get(next).copied().filter(|(it, _)| it.entry == entry);
        let Some((segment, piece)) = next.filter(|(it, _)| it.offset <= offset) else {
            let length =
                next.map_or(u64::MAX, |(it, _)| it.offset - offset).min(to.len() as u64) as usize;
            to[..length].fill(0);
            return Ok(length);
        };
        if self.held.take() != Some(piece) {
            self.arrivals.wait(&|| false, |_| self.content.packs.extents(piece).map(drop))?;
            self.bytes.resize(self.content.payload.length(piece), 0);
            self.content.read_verified(piece, &mut self.bytes)?;
        }
        self.held = Some(piece);
        Ok((&self.bytes[segment.within()][(offset - segment.offset) as usize..]).read(to)?)
    }
}

impl Read for FileRange<'_, '_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let most = (self.left.end - self.left.start).min(to.len() as u64) as usize;
        if most == 0 {
            return Ok(0);
        }
        let count = self
            .reader
            .read_at(self.entry, self.left.start, &mut to[..most])
            .map_err(io::Error::other)?;
        self.left.start += count as u64;
        Ok(count)
    }
}
