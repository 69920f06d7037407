//! What a host holds of a payload: first the manifest's bytes, and then its files.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, RwLock};

use anyhow::Context;
use covey_chunking::{Payload, PayloadDescriptor, PieceIndex, Segment, VerifiedPiece};
use covey_swarm::{HashBook, Violation};

use crate::destination::{Destination, DestinationOptions};
use crate::error::TransferError;
use crate::piece_cache::PieceSource;

pub(crate) struct PieceStore {
    pub(crate) book: Arc<HashBook>,
    pub(crate) descriptor: PayloadDescriptor,
    listing: RwLock<Vec<u8>>,
    destination: OnceLock<Destination>,
    claimed: Box<[AtomicBool]>,
    /// Each write holds this lock for reading, so that closing waits for the writes that are under
    /// way.
    is_open: RwLock<bool>,
}

impl PieceStore {
    pub(super) fn new(book: Arc<HashBook>, descriptor: PayloadDescriptor) -> Self {
        let unfilled = || vec![0; descriptor.listing.size_bytes() as usize];
        Self {
            book,
            listing: descriptor.inline_listing().map_or_else(unfilled, Vec::from).into(),
            destination: OnceLock::new(),
            claimed: (0..descriptor.piece_count).map(|_| AtomicBool::new(false)).collect(),
            is_open: true.into(),
            descriptor,
        }
    }

    /// Opens the destination. The whole manifest must have arrived.
    pub(super) fn open_destination(
        &self,
        options: DestinationOptions,
    ) -> anyhow::Result<&Destination> {
        let payload = Payload::from_listing(
            &self.descriptor,
            &self.listing.read().expect("no holder panics"),
        );
        let payload =
            payload.context("the source is at fault").map_err(TransferError::source_failed)?;
        let destination = Destination::open(payload, options)?;
        Ok(self.destination.get_or_init(|| destination))
    }

    pub(crate) fn destination(&self) -> Option<&Destination> {
        self.destination.get()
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
        Ok(match self.destination() {
            Some(destination) => destination.payload.verify(piece, bytes, &expected),
            None => self.descriptor.verify(piece, bytes, &expected),
        }?)
    }

    /// Writes a piece. Returns false if another link got there first, or the store is closed.
    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<bool> {
        let index = piece.index();
        let is_open = self.is_open.read().expect("no holder panics");
        if !*is_open || self.claimed[index as usize].swap(true, Ordering::Relaxed) {
            return Ok(false);
        }
        match self.destination().filter(|_| self.is_data(index)) {
            Some(destination) => destination.write(piece)?,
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
        self.destination()
            .map_or_else(|| self.descriptor.listing.length(piece), |it| it.payload.length(piece))
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.destination().map_or_else(Vec::new, |destination| destination.payload.segments(piece))
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        if let Some(destination) = self.destination().filter(|_| self.is_data(piece)) {
            return destination.read(piece, bytes);
        }
        let listing = self.listing.read().expect("no holder panics");
        bytes.copy_from_slice(
            &listing[self.descriptor.listing.offset(piece) as usize..][..bytes.len()],
        );
        Ok(())
    }
}
