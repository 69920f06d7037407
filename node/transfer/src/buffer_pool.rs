//! Buffers for pieces, which the links of one transfer share. The one that was used last is lent next,
//! so it is likely to be in the core's cache still, and an idle link holds none.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Vec<u8>>>>);

/// Goes back to its pool when it is dropped.
pub(crate) struct PooledBuffer {
    pool: BufferPool,
    bytes: Vec<u8>,
}

impl BufferPool {
    /// The buffer still has the length and the bytes of its last use.
    pub(crate) fn take(&self) -> PooledBuffer {
        let bytes = self.0.lock().expect("no holder panics").pop().unwrap_or_default();
        PooledBuffer { pool: self.clone(), bytes }
    }

    /// Frees the buffers that are not lent.
    pub(crate) fn clear(&self) {
        self.0.lock().expect("no holder panics").clear();
    }
}

impl Deref for PooledBuffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.pool.0.lock().expect("no holder panics").push(std::mem::take(&mut self.bytes));
    }
}
