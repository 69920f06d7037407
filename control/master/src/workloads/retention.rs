//! Which of the batches that have ended are removed.

use std::collections::BTreeMap;

use covey_types::Timestamp;

use super::catalog::Catalog;
use crate::store::WorkloadId;

/// Each user keeps at most this many ended batches that have a `keep_for`. Older ones are removed early.
const ENDED_BATCHES_KEPT: usize = 1000;

pub(super) fn expired_batches(catalog: &Catalog, now: Timestamp) -> Vec<WorkloadId> {
    let ended = catalog
        .iter()
        .filter_map(|it| Some((it.record.ended_at?, it.spec().keep_for_ms?, &it.record)));
    let mut ended = Vec::from_iter(ended);
    ended.sort_by_key(|it| std::cmp::Reverse(it.0));
    let mut kept = BTreeMap::<&str, usize>::new();
    let expired = ended.into_iter().filter(|&(ended_at, keep_for_ms, record)| {
        let count = kept.entry(&record.owner).or_default();
        *count += 1;
        *count > ENDED_BATCHES_KEPT || now >= ended_at.plus_ms(keep_for_ms)
    });
    expired.map(|(.., record)| record.id).collect()
}
