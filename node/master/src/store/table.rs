//! Keys, and the changes that go through Raft.

use std::marker::PhantomData;

use covey_base::frame;
use covey_types::{HostId, JobId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// One write. The leader makes every decision and logs only its effect, so a replica can apply a
/// change that it does not understand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Change {
    Put(ByteBuf, ByteBuf),
    Delete(ByteBuf),
    /// The keys from the first up to, and without, the second.
    Clear(ByteBuf, ByteBuf),
}

impl Change {
    pub(crate) fn size_bytes(&self) -> usize {
        match self {
            Self::Put(one, other) | Self::Clear(one, other) => one.len() + other.len(),
            Self::Delete(key) => key.len(),
        }
    }
}

/// The rows whose keys start with one byte. Values are CBOR.
pub(crate) struct Table<K, V>(u8, PhantomData<fn(K) -> V>);

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Table<K, V> {}

impl<K, V> Table<K, V> {
    pub(crate) const fn new(prefix: u8) -> Self {
        Self(prefix, PhantomData)
    }

    pub(crate) fn key(self, key: impl Key) -> Vec<u8> {
        let mut bytes = vec![self.0];
        key.write(&mut bytes);
        bytes
    }

    /// Each may be only the start of a key.
    pub(crate) fn clear<B: Key>(self, from: B, until: B) -> Change {
        Change::Clear(self.key(from).into(), self.key(until).into())
    }

    pub(crate) fn has(self, change: &Change) -> bool {
        let (Change::Put(key, _) | Change::Delete(key) | Change::Clear(key, _)) = change;
        key.first() == Some(&self.0)
    }
}

impl<K: Key, V: Serialize> Table<K, V> {
    pub(crate) fn put(self, key: K, value: &V) -> Change {
        Change::Put(self.key(key).into(), frame::encode(value).into())
    }

    pub(crate) fn delete(self, key: K) -> Change {
        Change::Delete(self.key(key).into())
    }
}

/// Has a fixed length, and sorts as its bytes do.
pub(crate) trait Key: Copy {
    fn write(self, bytes: &mut Vec<u8>);
}

impl Key for () {
    fn write(self, _: &mut Vec<u8>) {}
}

impl Key for u32 {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_be_bytes());
    }
}

impl Key for u64 {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.to_be_bytes());
    }
}

impl Key for HostId {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }
}

impl Key for JobId {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }
}

/// Stands for a name or a secret.
impl Key for blake3::Hash {
    fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.as_bytes());
    }
}

impl<A: Key, B: Key> Key for (A, B) {
    fn write(self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
        self.1.write(bytes);
    }
}
