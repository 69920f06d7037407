//! The hash index, which remembers the hashes of pieces so that files that have not changed are not read.
//!
//! A hash is remembered under the [`Version`] of each file in its piece. The index is right as long as
//! a file's bytes cannot change while its version stays, so [`TreeIndex`] trusts a version only where
//! the kernel is sure to move the file's ctime at its next write. It is a cache: losing it costs only time.

mod ctime;
mod renames;
mod store;
mod table;
mod tree;

use std::path::PathBuf;

pub(crate) use self::renames::Renames;
use self::store::Store;
pub(crate) use self::table::Version;
pub(crate) use self::tree::TreeIndex;

/// A machine's index, as one job uses it. The default remembers nothing.
#[derive(Clone, Default)]
pub struct HashIndex {
    store: Option<Store>,
    rehash: bool,
}

impl HashIndex {
    /// The index in `folder`, which is made when it is first needed. It is read and written as the
    /// calling thread's user, whoever a transfer runs as.
    pub fn open(folder: PathBuf) -> Self {
        let store = Store::open(folder);
        let store = store.inspect_err(|error| tracing::warn!("cannot use the hash index: {error}"));
        Self { store: store.ok(), rehash: false }
    }

    /// With `rehash`, the job trusts nothing that is remembered, and replaces it with what it reads.
    pub fn for_job(&self, rehash: bool) -> Self {
        Self { store: self.store.clone(), rehash }
    }
}
