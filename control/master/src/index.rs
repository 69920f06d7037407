//! A many-to-many index, which lets a turn visit only the jobs that it concerns.

use std::collections::BTreeSet;

use covey_types::JobId;

pub(crate) struct JobsBy<K>(BTreeSet<(K, JobId)>);

impl<K> Default for JobsBy<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone> JobsBy<K> {
    pub(crate) fn insert(&mut self, key: K, job: JobId) {
        self.0.insert((key, job));
    }

    pub(crate) fn remove(&mut self, key: K, job: JobId) {
        self.0.remove(&(key, job));
    }

    /// Returns the jobs under a key, oldest first.
    pub(crate) fn get(&self, key: K) -> impl Iterator<Item = JobId> {
        self.0.range((key.clone(), JobId(0))..=(key, JobId(u64::MAX))).map(|&(_, job)| job)
    }

    pub(crate) fn has(&self, key: K) -> bool {
        self.get(key).next().is_some()
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
