//! A store in memory, for the simulator and for tests.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{Change, Direction, RawRows, Store, StoreError};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

/// Clones share their rows.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Rows>>);

impl MemoryStore {
    pub fn apply(&self, changes: impl IntoIterator<Item = Change>) {
        let mut rows = self.rows();
        for change in changes {
            match change {
                Change::Put(key, value) => drop(rows.insert(key.into_vec(), value.into_vec())),
                Change::Delete(key) => drop(rows.remove(key.as_slice())),
                Change::Clear(from, until) => {
                    rows.extract_if(from.into_vec()..until.into_vec(), |_, _| true).for_each(drop)
                }
            }
        }
    }

    /// Returns a store with the same rows, which shares no later change.
    pub fn snapshot(&self) -> Self {
        Self(Arc::new(Mutex::new(self.rows().clone())))
    }

    fn rows(&self) -> MutexGuard<'_, Rows> {
        self.0.lock().expect("no holder panics")
    }
}

impl Store for MemoryStore {
    fn read_row(&self, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.rows().get(key).cloned())
    }

    fn scan_rows(&self, prefix: Vec<u8>, from: Vec<u8>, direction: Direction) -> RawRows<'_> {
        let mut bound = Bound::Included(from);
        Box::new(std::iter::from_fn(move || {
            let rows = self.rows();
            let next = match direction {
                Direction::Up => {
                    rows.range::<Vec<u8>, _>((bound.as_ref(), Bound::Unbounded)).next()
                }
                Direction::Down => {
                    rows.range::<Vec<u8>, _>((Bound::Unbounded, bound.as_ref())).next_back()
                }
            };
            let (key, value) = next.filter(|(key, _)| key.starts_with(&prefix))?;
            bound = Bound::Excluded(key.clone());
            Some(Ok(value.as_slice().into()))
        }))
    }

    fn note_failure(&self, error: &StoreError) {
        panic!("the core stored what it cannot read: {error}");
    }
}
