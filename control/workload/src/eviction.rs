//! Which instances a host evicts when it runs short of memory.

use std::cmp::Reverse;

use crate::{InstanceId, Priority};

/// A running instance of a preemptible band.
#[derive(Clone, Copy, Debug)]
pub struct Evictable {
    pub id: InstanceId,
    pub priority: Priority,
    pub requested_bytes: u64,
    pub used_bytes: u64,
}

/// The lowest band goes first. Within a band, those that use more than they asked for go first, and then the newest,
/// which lose the least work. One whose memory is not needed after all is spared.
pub fn choose_evictions(mut candidates: Vec<Evictable>, short_bytes: u64) -> Vec<Evictable> {
    candidates.sort_by_key(|it| Reverse((it.priority, it.used_bytes > it.requested_bytes, it.id)));
    let mut freed_bytes = 0;
    let mut chosen = Vec::new();
    for candidate in candidates.into_iter().filter(|it| it.used_bytes > 0) {
        if freed_bytes < short_bytes {
            freed_bytes += candidate.used_bytes;
            chosen.push(candidate);
        }
    }
    chosen.reverse();
    chosen.retain(|it| {
        let is_needed = freed_bytes - it.used_bytes < short_bytes;
        if !is_needed {
            freed_bytes -= it.used_bytes;
        }
        is_needed
    });
    chosen
}

#[cfg(test)]
mod tests {
    use covey_types::JobId;

    use super::*;

    #[test]
    fn the_lowest_band_and_the_newest_go_and_no_more_than_is_needed() {
        let all = [(Priority::BestEffort, 10), (Priority::Batch, 100), (Priority::Batch, 100)];
        let evicted = |short_bytes| {
            let candidate = |(id, (priority, used_bytes))| Evictable {
                id: JobId(id),
                priority,
                requested_bytes: 100,
                used_bytes,
            };
            let chosen = choose_evictions((1..).zip(all).map(candidate).collect(), short_bytes);
            Vec::from_iter(chosen.iter().map(|it| it.id.0))
        };
        assert_eq!([0, 10, 11, 105, 999].map(evicted), [&[][..], &[1], &[3], &[3, 1], &[2, 3, 1]]);
    }
}
