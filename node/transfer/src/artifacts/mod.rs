//! A daemon's store of artifacts: those that it keeps for the fleet, and its cache.
//!
//! An artifact is a payload whose hashes were signed once, when it was put, so any daemon that holds it can serve it.
//! It is fetched as a push is received, into packs, and installed from there.
//!
//! | Module | Does |
//! |---|---|
//! | `packs`, `content` | One artifact on disk, and the reading of its pieces |
//! | `base`, `writer` | Stores a new one, sharing what it can with an earlier version |
//! | `catalog` | Which artifacts the disk has, how much room they take, and which to evict |
//! | `lease`, `reader` | Holds one in place, while it may still be arriving, and reads its files |
//! | `store`, `fetch`, `serve`, `keep` | Carries out the leader's orders |
//! | `put` | Makes an artifact of a push's payload, or of local files |
//! | `install`, `subset`, `installed` | Writes one to a destination, as a push would |

mod base;
mod catalog;
mod claims;
mod content;
mod fetch;
mod install;
mod installed;
mod keep;
mod lease;
mod packs;
mod put;
mod reader;
mod serve;
mod store;
mod subset;
#[cfg(test)]
mod tests;
mod writer;

pub use self::catalog::StoreLimits;
pub use self::claims::SyncOnHost;
pub use self::install::{InstallJob, install};
pub use self::lease::Lease;
pub use self::put::{NewArtifact, Put, Sealed, put_local};
pub use self::reader::ArtifactReader;
pub use self::store::ArtifactStore;
