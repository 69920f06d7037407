//! The target that stores an arriving artifact. Only the bytes that its base lacks go into its own pack.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_chunking::{BadPiece, Payload, PieceHash, PieceIndex, Recipe, Segment, VerifiedPiece};
use covey_report::Outcome;
use covey_swarm::HashBook;
use covey_types::format_size;

use super::base::{Base, recipe_of, starts_of};
use super::content::{Content, Index, PARTIAL_FILE};
use super::lease::Arrivals;
use super::packs::{Extent, PACK_SUFFIX, Pack, Packs};
use crate::destination::RecipeHistory;
use crate::error::TransferError;
use crate::os;
use crate::piece_cache::PieceSource;
use crate::receive::{Committed, Scan, ScanEvent, Target};
use crate::trailer::Trailer;

const OWN_PACK: u16 = 0;
/// What has arrived is noted this often, so that a fetch can resume after a crash.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(5);
const CHECK_ROOM_EVERY_BYTES: u64 = 8 << 20;

/// Where an arriving artifact goes, and what is on the disk already that it may be made of.
pub(super) struct Site {
    pub(super) folder: PathBuf,
    pub(super) base: Option<Base>,
    /// An earlier attempt, or a damaged copy.
    pub(super) partial: Option<Packs>,
    /// The free space that must be left on the disk.
    pub(super) reserve_bytes: u64,
}

pub(super) struct Writer {
    pub(super) content: Arc<Content>,
    site: Site,
    starts: Vec<u64>,
    pack_bytes: AtomicU64,
    arrivals: Arc<Arrivals>,
    recipes: RecipeHistory,
    last_checkpoint: Mutex<Instant>,
}

impl Writer {
    pub(super) fn open(
        mut site: Site,
        payload: Payload,
        listing: Vec<u8>,
        book: Arc<HashBook>,
        arrivals: Arc<Arrivals>,
    ) -> anyhow::Result<Self> {
        let name = format!("{:016x}{PACK_SUFFIX}", covey_base::random_u64());
        let file = File::create_new(site.folder.join(&name))
            .with_context(|| format!("cannot write in {}", site.folder.display()))?;
        let mut packs = vec![Pack { name, file: Some(file) }];
        if let Some(base) = &mut site.base {
            base.share_packs(&site.folder, &mut packs);
        }
        let packs = Packs::new(packs, payload.descriptor().piece_count);
        let starts = starts_of(&payload);
        let content = Arc::new(Content::new(payload, listing, book, packs));
        arrivals.open(content.clone());
        let last_checkpoint = Instant::now().into();
        Ok(Self {
            content,
            site,
            starts,
            pack_bytes: 0.into(),
            arrivals,
            recipes: RecipeHistory::default(),
            last_checkpoint,
        })
    }

    /// Stores a piece from the disk's own bytes, if they have it whole. Its hash must be in the book.
    pub(super) fn reuse(
        &self,
        piece: PieceIndex,
        buffer: &mut Vec<u8>,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<bool> {
        let Content { payload, book, .. } = &*self.content;
        let hash = book.hash(piece).context("a piece has no hash")?;
        buffer.resize(payload.length(piece), 0);
        if let Some(base) = &self.site.base {
            if let Some(from) = base.find_piece(&hash).filter(|&from| base.read(buffer, from))
                && let Ok(verified) = payload.verify(piece, buffer, &hash)
            {
                let extents = base.shared_extents(from, buffer.len());
                self.finish(
                    piece,
                    extents.map_or_else(|| self.append(verified.bytes()).map(|it| vec![it]), Ok)?,
                );
                return Ok(true);
            }
            base.index_for(payload, is_stopped);
        }
        let is_read =
            self.site.partial.as_ref().is_some_and(|it| it.read_piece(piece, buffer).is_ok());
        match is_read.then(|| payload.verify(piece, buffer, &hash)) {
            Some(Ok(verified)) => self.write(&verified).map(|()| true),
            _ => Ok(false),
        }
    }

    fn start_of(&self, piece: PieceIndex) -> u64 {
        self.starts[(piece - self.content.payload.data_pieces().start) as usize]
    }

    fn append(&self, bytes: &[u8]) -> anyhow::Result<Extent> {
        let offset = self.pack_bytes.fetch_add(bytes.len() as u64, Relaxed);
        if offset.next_multiple_of(CHECK_ROOM_EVERY_BYTES) < offset + bytes.len() as u64 {
            self.check_room()?;
        }
        let file =
            self.content.packs.packs[usize::from(OWN_PACK)].file.as_ref().expect("it was created");
        os::write_at(file, bytes, offset)
            .with_context(|| format!("cannot write in {}", self.site.folder.display()))?;
        Ok(Extent(OWN_PACK, offset, bytes.len() as u32))
    }

    fn check_room(&self) -> Result<(), TransferError> {
        let Site { folder, reserve_bytes, .. } = &self.site;
        match covey_base::disk_space(folder) {
            Ok(space) if space.free_bytes < reserve_bytes + CHECK_ROOM_EVERY_BYTES => {
                Err(TransferError::NoSpace(format!(
                    "no room for the artifact in {}: its disk has {} free, and {} must stay so",
                    folder.parent().unwrap_or(folder).display(),
                    format_size(space.free_bytes),
                    format_size(*reserve_bytes)
                )))
            }
            _ => Ok(()),
        }
    }

    fn finish(&self, piece: PieceIndex, extents: Vec<Extent>) {
        self.content.packs.set(piece, extents);
        self.arrivals.add(piece);
        if let Ok(mut last) = self.last_checkpoint.try_lock()
            && last.elapsed() > CHECKPOINT_EVERY
        {
            self.checkpoint();
            *last = Instant::now();
        }
    }

    /// A checkpoint that is lost costs only time, and what one names is verified before it is used.
    fn checkpoint(&self) {
        _ = Index { packs: self.content.packs.to_index(), signed: None }
            .write(&self.site.folder.join(PARTIAL_FILE));
    }
}

impl Target for Writer {
    fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece> {
        self.content.payload.verify(piece, bytes, expected)
    }

    fn write(&self, verified: &VerifiedPiece) -> anyhow::Result<()> {
        let (piece, bytes) = (verified.index(), verified.bytes());
        let mut extents = Vec::new();
        let mut stored = 0;
        if let Some(base) = &self.site.base {
            let mut old = vec![0; bytes.len()];
            for (at, from) in base.locate(
                &recipe_of(&self.content.payload, piece, bytes),
                &mut old,
                self.start_of(piece),
            ) {
                // A chunk's hash is weak, so the bytes themselves decide.
                let Some(shared) = base
                    .shared_extents(from, at.len())
                    .filter(|_| old[at.clone()] == bytes[at.clone()])
                else {
                    continue;
                };
                if stored < at.start {
                    extents.push(self.append(&bytes[stored..at.start])?);
                }
                extents.extend(shared);
                stored = at.end;
            }
        }
        if stored < bytes.len() {
            extents.push(self.append(&bytes[stored..])?);
        }
        self.finish(piece, extents);
        Ok(())
    }

    fn scan(&self, scan: &Scan) -> anyhow::Result<()> {
        let Content { payload, book, .. } = &*self.content;
        // An installer needs the hashes early, to compare its destination while the pieces arrive.
        scan.emit(ScanEvent::NeedsHashes);
        let (mut buffer, mut asked_for) = (Vec::new(), None);
        let has_own_bytes = self.site.base.is_some() || self.site.partial.is_some();
        for piece in payload.data_pieces().filter(|_| has_own_bytes) {
            while let Some(pages) = scan.wait_for_page(book, piece, asked_for.as_ref()) {
                scan.emit(ScanEvent::NeedsPages(asked_for.insert(pages).clone()));
            }
            if scan.is_stopped() {
                return Ok(());
            }
            let is_reused = self.reuse(piece, &mut buffer, &|| scan.is_stopped())?;
            scan.emit(ScanEvent::Passed { gate: piece + 1, reused: is_reused.into() });
        }
        scan.emit(ScanEvent::Passed { gate: payload.data_pieces().end, reused: 0 });
        Ok(())
    }

    fn commit(&self) -> anyhow::Result<Committed> {
        Trailer::check(&self.content.book, &self.content.payload)?;
        Ok(Outcome::ok().into())
    }

    fn wants_recipe(&self, piece: PieceIndex) -> bool {
        self.site.base.is_some() && self.recipes.is_worth_asking(piece, self.length(piece) as u64)
    }

    fn rebuild(&self, piece: PieceIndex, recipe: &Recipe, bytes: &mut [u8]) -> Vec<(u32, u32)> {
        let found =
            self.site.base.iter().flat_map(|base| base.locate(recipe, bytes, self.start_of(piece)));
        let filled = Vec::from_iter(found.map(|(at, _)| at));
        self.recipes.note(&filled);
        Recipe::missing(bytes.len(), &filled)
    }

    fn time_for_trailer(&self) -> Duration {
        Trailer::time_allowed(self.content.payload.manifest())
    }

    fn close(&self, keep: bool) -> bool {
        if keep {
            self.checkpoint();
        }
        keep
    }
}

impl PieceSource for Writer {
    fn length(&self, piece: PieceIndex) -> usize {
        self.content.length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.content.segments(piece)
    }

    /// The piece has only just been verified, and its downloader verifies it again.
    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.content.packs.read_piece(piece, bytes).context("cannot read the artifact back")
    }
}
