//! What a source sends: files, or a stream.

use std::sync::Arc;

use covey_chunking::{PayloadDescriptor, PieceIndex};
use covey_swarm::HashBook;
use tokio::sync::mpsc;

use super::window::HeldWindow;
use crate::piece_cache::PieceCache;

/// Reads and hashes a payload, on threads of its own, and signs its pages in the book.
pub(crate) trait Feed: Send + Sync {
    fn descriptor(&self) -> PayloadDescriptor;
    fn book(&self) -> Arc<HashBook>;
    fn cache(&self) -> Arc<PieceCache>;
    /// Present if each piece is read only once.
    fn window(&self) -> Option<&HeldWindow> {
        None
    }
    fn start(self: Arc<Self>, events: mpsc::UnboundedSender<anyhow::Result<FeedEvent>>);
    /// Hashes are needed up to this piece.
    fn set_horizon(&self, horizon: PieceIndex);
    /// Every piece must have been hashed.
    fn sign_trailer(&self) -> anyhow::Result<()>;
    fn stop(&self);
}

pub(crate) enum FeedEvent {
    /// The book may have gained a page or a summary.
    Signed,
    StreamEnded,
}
