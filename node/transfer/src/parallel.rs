//! Shares work on a run of entries or pieces among threads that act as the same user.

use std::ops::Range;

use crate::os;

/// Does `work` on equal shares of `ids`, and returns the results in order. This thread does the first
/// share, and any for which no thread can be started.
pub(crate) fn map_shares<T: Send>(
    ids: Range<u32>,
    threads: usize,
    work: impl Fn(Range<u32>) -> T + Sync,
) -> Vec<T> {
    let share = ids.len().div_ceil(threads).max(1);
    let work_from = &|start: u32| work(start..ids.end.min(start + share as u32));
    std::thread::scope(|scope| {
        let spawn = |start| {
            let act_alike = os::pass_on_user();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                act_alike();
                work_from(start)
            })
        };
        let starts = ids.clone().step_by(share).skip(1);
        let others = Vec::from_iter(starts.map(|start| (start, spawn(start))));
        let mut results = vec![work_from(ids.start)];
        results.extend(others.into_iter().map(|(start, thread)| match thread {
            Ok(thread) => thread.join().expect("a share of work does not panic"),
            Err(_) => work_from(start),
        }));
        results
    })
}
