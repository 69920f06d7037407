//! How a file divides into pieces, and how the pieces' hashes fold into the file's.

mod hash;
mod layout;

pub use hash::{BadPiece, FileHash, PieceHash, VerifiedPiece};
pub use layout::{BadLayout, Layout, PieceIndex};
