//! What a host holds of a payload: first the manifest's bytes, and then its files.

use std::sync::{Arc, Mutex, OnceLock, RwLock};

use anyhow::Context;
use covey_chunking::{Payload, PayloadDescriptor, PieceIndex, Recipe, Segment, VerifiedPiece};
use covey_swarm::{HashBook, PieceSet, Violation};

use super::file_target::FileTarget;
use super::stdout_target::StdoutTarget;
use super::stream_target::StreamTarget;
use super::target::{Opener, Target};
use crate::destination::{Destination, DestinationOptions};
use crate::error::TransferError;
use crate::piece_cache::PieceSource;

pub(crate) struct PieceStore {
    pub(crate) book: Arc<HashBook>,
    pub(crate) descriptor: PayloadDescriptor,
    listing: RwLock<Vec<u8>>,
    is_for_stdout: bool,
    opener: Option<Opener>,
    target: OnceLock<Box<dyn Target>>,
    /// The pieces that a link has written, or is writing.
    claimed: Mutex<PieceSet>,
    /// Each write holds this lock for reading, so that closing waits for the writes that are under
    /// way.
    is_open: RwLock<bool>,
}

impl PieceStore {
    pub(super) fn new(
        book: Arc<HashBook>,
        descriptor: PayloadDescriptor,
        is_for_stdout: bool,
        opener: Option<Opener>,
    ) -> Self {
        let unfilled = || vec![0; descriptor.listing.size_bytes() as usize];
        Self {
            book,
            listing: descriptor.inline_listing().map_or_else(unfilled, Vec::from).into(),
            is_for_stdout,
            opener,
            target: OnceLock::new(),
            claimed: PieceSet::new(descriptor.known_piece_count()).into(),
            is_open: true.into(),
            descriptor,
        }
    }

    /// The whole manifest must have arrived.
    pub(super) fn open_target(&self, options: DestinationOptions) -> anyhow::Result<&dyn Target> {
        let book = self.book.clone();
        let payload = || {
            let listing = self.listing.read().expect("no holder panics");
            let payload = Payload::from_listing(&self.descriptor, &listing);
            payload.context("the source is at fault").map_err(TransferError::source_failed)
        };
        let target: Box<dyn Target> = if let Some(open) = &self.opener {
            open(payload()?, self.listing.read().expect("no holder panics").clone(), book)?
        } else if self.is_for_stdout {
            Box::new(StdoutTarget::open(payload()?, book)?)
        } else if self.descriptor.is_stream && !options.is_pull {
            Box::new(StreamTarget::open(book, options)?)
        } else {
            Box::new(FileTarget { destination: Destination::open(payload()?, options)?, book })
        };
        Ok(&**self.target.get_or_init(|| target))
    }

    pub(super) fn target(&self) -> Option<&dyn Target> {
        self.target.get().map(Box::as_ref)
    }

    /// `None` for a piece of the manifest.
    pub(crate) fn target_of(&self, piece: PieceIndex) -> Option<&dyn Target> {
        self.target().filter(|_| self.is_data(piece))
    }

    /// Whether some link has brought the piece.
    pub(crate) fn has(&self, piece: PieceIndex) -> bool {
        let claimed = self.claimed.lock().expect("no holder panics");
        claimed.contains(piece) || piece < claimed.range().start
    }

    /// Returns false if another link got there first.
    pub(crate) fn claim(&self, piece: PieceIndex) -> bool {
        self.claimed.lock().expect("no holder panics").insert(piece)
    }

    /// Every piece below `stored_prefix` is stored, so a stream's earliest can be forgotten.
    pub(super) fn slide_to(&self, stored_prefix: PieceIndex) {
        self.claimed.lock().expect("no holder panics").slide_to(stored_prefix);
    }

    pub(crate) fn is_data(&self, piece: PieceIndex) -> bool {
        piece >= self.descriptor.listing_pieces()
    }

    pub(crate) fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
    ) -> Result<VerifiedPiece<'a>, Violation> {
        let expected = self.book.hash(piece).ok_or(Violation::NoHash(piece))?;
        Ok(match self.target_of(piece) {
            Some(target) => target.verify(piece, bytes, &expected),
            None => self.descriptor.verify(piece, bytes, &expected),
        }?)
    }

    /// Writes a piece. Returns false if another link got there first, or the store is closed.
    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<bool> {
        let index = piece.index();
        let is_open = self.is_open.read().expect("no holder panics");
        if !*is_open || !self.claim(index) {
            return Ok(false);
        }
        match self.target_of(index) {
            Some(target) => target.write(piece)?,
            None => {
                let mut listing = self.listing.write().expect("no holder panics");
                listing[self.descriptor.listing.offset(index) as usize..][..piece.bytes().len()]
                    .copy_from_slice(piece.bytes());
            }
        }
        Ok(true)
    }

    /// No piece is written after this.
    pub(super) fn close(&self) {
        *self.is_open.write().expect("no holder panics") = false;
    }
}

impl PieceSource for PieceStore {
    fn length(&self, piece: PieceIndex) -> usize {
        self.target_of(piece)
            .map_or_else(|| self.descriptor.listing.length(piece), |it| it.length(piece))
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.target_of(piece).map_or_else(Vec::new, |target| target.segments(piece))
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        if let Some(target) = self.target_of(piece) {
            return target.read(piece, bytes);
        }
        let listing = self.listing.read().expect("no holder panics");
        bytes.copy_from_slice(
            &listing[self.descriptor.listing.offset(piece) as usize..][..bytes.len()],
        );
        Ok(())
    }

    fn held_recipe(&self, piece: PieceIndex) -> Option<Recipe> {
        self.target_of(piece)?.held_recipe(piece)
    }
}
