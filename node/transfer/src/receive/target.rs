//! Where a transfer's pieces go: to files, to the one file of a stream, to stdout, or into the store of artifacts.

use std::sync::Arc;
use std::time::Duration;

use covey_chunking::{BadPiece, Payload, PieceHash, PieceIndex, Recipe, VerifiedPiece};
use covey_report::Outcome;
use covey_swarm::HashBook;

use super::scan_thread::Scan;
use crate::error::TransferError;
use crate::piece_cache::PieceSource;

/// Opens a target of the caller's own, from the payload, its manifest's bytes and its hashes.
pub(crate) type Opener =
    Arc<dyn Fn(Payload, Vec<u8>, Arc<HashBook>) -> anyhow::Result<Box<dyn Target>> + Send + Sync>;

/// The defaults are those of a target with no older version and no staging.
pub(crate) trait Target: PieceSource {
    fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
        expected: &PieceHash,
    ) -> Result<VerifiedPiece<'a>, BadPiece>;

    /// Called once for each piece, from any thread and in any order.
    fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()>;

    /// Runs on a thread of its own, and says which pieces may be asked for.
    fn scan(&self, scan: &Scan) -> anyhow::Result<()>;

    /// Called once every piece and the trailer have come.
    fn commit(&self) -> anyhow::Result<Committed>;

    fn wants_recipe(&self, _piece: PieceIndex) -> bool {
        false
    }

    /// Fills what it can of a piece, and gives the ranges that are still missing.
    fn rebuild(&self, _piece: PieceIndex, _recipe: &Recipe, bytes: &mut [u8]) -> Vec<(u32, u32)> {
        Recipe::missing(bytes.len(), &[])
    }

    /// Returns true if the recipe is all that the target needs of the piece, as in a dry run.
    fn compare(&self, _piece: PieceIndex, _recipe: &Recipe) -> bool {
        false
    }

    /// Whether peers may be told of a piece that counts as stored.
    fn can_serve(&self, _piece: PieceIndex) -> bool {
        true
    }

    /// How long the source may need for its trailer, after the last piece.
    fn time_for_trailer(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether an earlier transfer's staging has been adopted.
    fn is_resumed(&self) -> bool {
        false
    }

    fn check_not_superseded(&self) -> Result<(), TransferError> {
        Ok(())
    }

    /// Removes whatever is still staged or, with `keep`, may leave it for a later transfer. Returns true if it is left.
    fn close(&self, _keep: bool) -> bool {
        false
    }
}

pub(crate) struct Committed {
    pub(crate) outcome: Outcome,
    /// A dry run's whole list of changes, if the outcome has no room for it.
    pub(crate) stdout: Vec<u8>,
}

impl From<Outcome> for Committed {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, stdout: Vec::new() }
    }
}
