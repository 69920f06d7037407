//! What a payload is: its manifest, its pieces and their hashes, and the ways to send less of it.

mod delta;
mod filter;
mod hash;
mod layout;
mod manifest;
mod payload;
mod squeeze;

pub use delta::{Anchors, Chunker, Recipe};
pub use filter::{Filter, FilterRules, Glob};
pub use hash::{BadPiece, FileHash, FileTree, PieceHash, VerifiedPiece};
pub use layout::{BadLayout, Layout, PieceIndex};
pub use manifest::{BadManifest, Builder, Entry, EntryId, Item, Kind, Manifest, Meta, Skip};
pub use payload::{Payload, Segment, Shape};
pub use squeeze::{Squeezer, Thrift, expand, expand_within};
