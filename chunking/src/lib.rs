//! What a payload is: its manifest, its pieces and their hashes, and the ways to send less of it.

mod compress;
mod delta;
mod filter;
mod hash;
mod layout;
mod manifest;
mod payload;
mod stream;

pub use compress::{CompressionPolicy, Compressor, expand, expand_within};
pub use delta::{Anchors, Chunker, Recipe};
pub use filter::{Filter, FilterError, FilterRules, Glob, PatternError};
pub use hash::{BadPiece, FileHash, FileTree, PieceHash, VerifiedPiece};
pub use layout::{BadLayout, Layout, PieceIndex};
pub use manifest::{
    Account, Archive, ArchiveBuilder, BadManifest, Builder, Entry, EntryId, Item, Kind, Manifest,
    Meta, Rights, Skip, Special,
};
pub use payload::{Payload, PayloadDescriptor, Segment};
pub use stream::{StreamLayout, StreamTree};
