//! Keys, and the changes that go through Raft.

use std::marker::PhantomData;

use covey_types::{HostId, JobId, cbor};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Most rows are results, which fit these without growing.
const USUAL_KEY_BYTES: usize = 24;
const USUAL_VALUE_BYTES: usize = 120;

/// One write. The leader makes every decision and logs only its effect, so a replica can apply a
/// change that it does not understand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Put(ByteBuf, ByteBuf),
    Delete(ByteBuf),
    /// Deletes the keys from the first up to, and without, the second.
    Clear(ByteBuf, ByteBuf),
}

impl Change {
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Put(one, other) | Self::Clear(one, other) => one.len() + other.len(),
            Self::Delete(key) => key.len(),
        }
    }
}

/// The rows whose keys start with one byte. Values are CBOR.
pub struct Table<K, V>(u8, PhantomData<fn(K) -> V>);

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Table<K, V> {}

impl<K, V> Table<K, V> {
    pub const fn new(prefix: u8) -> Self {
        Self(prefix, PhantomData)
    }

    pub fn key(self, key: impl RowKey) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(USUAL_KEY_BYTES);
        bytes.push(self.0);
        key.write(&mut bytes);
        bytes
    }

    /// Deletes the rows from `from` up to, and without, `until`. Each may be only the start of a key.
    pub fn clear<B: RowKey>(self, from: B, until: B) -> Change {
        Change::Clear(self.key(from).into(), self.key(until).into())
    }

    /// Whether `change` is to this table.
    pub fn has(self, change: &Change) -> bool {
        let (Change::Put(key, _) | Change::Delete(key) | Change::Clear(key, _)) = change;
        key.first() == Some(&self.0)
    }
}

impl<K: RowKey, V: Serialize> Table<K, V> {
    pub fn put(self, key: K, value: &V) -> Change {
        let mut bytes = Vec::with_capacity(USUAL_VALUE_BYTES);
        cbor::append(&mut bytes, value);
        Change::Put(self.key(key).into(), bytes.into())
    }

    pub fn delete(self, key: K) -> Change {
        Change::Delete(self.key(key).into())
    }
}

/// A key has a fixed length, and sorts as its bytes do.
pub trait RowKey: Copy {
    fn write(self, bytes: &mut Vec<u8>);
}

impl RowKey for () {
    fn write(self, _: &mut Vec<u8>) {}
}

impl RowKey for u32 {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_be_bytes());
    }
}

impl RowKey for u64 {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_be_bytes());
    }
}

impl RowKey for HostId {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }
}

impl RowKey for JobId {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }
}

/// A hash stands for a name or a secret.
impl RowKey for blake3::Hash {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.as_bytes());
    }
}

impl<A: RowKey, B: RowKey> RowKey for (A, B) {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
        self.1.write(bytes);
    }
}
