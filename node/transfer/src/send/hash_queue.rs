//! Shares the source's hashing among threads, and keeps it from reading far ahead of the sending.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use covey_chunking::{PieceHash, PieceIndex};
use covey_swarm::HashBook;

/// A summary of a single page would save next to nothing.
const MIN_SUMMARY_PAGES: usize = 2;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Work {
    Hash(PieceIndex),
    /// Sign one summary for a run of pages that lies inside one remembered file.
    Summarize(Range<u32>),
}

pub(super) struct HashQueue {
    book: Arc<HashBook>,
    piece_count: u32,
    state: Mutex<State>,
    moved: Condvar,
}

#[derive(Default)]
struct State {
    next: PieceIndex,
    /// The last page whose pieces may be read.
    last_page: u32,
    is_stopped: bool,
    /// The pages that have some of their hashes.
    begun: BTreeMap<u32, BTreeMap<PieceIndex, PieceHash>>,
}

impl HashQueue {
    pub(super) fn new(book: Arc<HashBook>, piece_count: u32) -> Self {
        Self { book, piece_count, state: Mutex::default(), moved: Condvar::new() }
    }

    /// Hashes are needed up to `horizon`. A page is of use only once it is whole, so one more is begun.
    pub(super) fn set_horizon(&self, horizon: PieceIndex) {
        let last_page = self.book.page_number(horizon) + 1;
        if std::mem::replace(&mut self.state().last_page, last_page) < last_page {
            self.moved.notify_all();
        }
    }

    pub(super) fn stop(&self) {
        self.state().is_stopped = true;
        self.moved.notify_all();
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.state().is_stopped
    }

    /// Waits for work. What is remembered needs no reading, and so is not held back.
    pub(super) fn take(
        &self,
        remembered_run: impl Fn(PieceIndex) -> Option<Range<PieceIndex>>,
    ) -> Option<Work> {
        let mut state = self.state();
        while state.next < self.piece_count && !state.is_stopped {
            let piece = state.next;
            let run = remembered_run(piece);
            if let Some(pages) = run.as_ref().and_then(|run| self.whole_pages(piece..run.end)) {
                state.next = self.book.pieces_in(pages.end);
                return Some(Work::Summarize(pages));
            }
            if run.is_some() || self.book.page_number(piece) <= state.last_page {
                state.next += 1;
                return Some(Work::Hash(piece));
            }
            state = self.moved.wait(state).expect("no holder panics");
        }
        None
    }

    /// Keeps a piece's hash. Returns all the hashes of its page, if this was the last of them.
    pub(super) fn finish(&self, piece: PieceIndex, hash: PieceHash) -> Option<Vec<PieceHash>> {
        let page = self.book.page_number(piece);
        let mut state = self.state();
        let hashes = state.begun.entry(page).or_default();
        hashes.insert(piece, hash);
        if hashes.len() < self.book.pieces_of(page).len() {
            return None;
        }
        Some(state.begun.remove(&page)?.into_values().collect())
    }

    /// The pages that these pieces fill, if a page starts with the first and they are worth a summary.
    fn whole_pages(&self, pieces: Range<PieceIndex>) -> Option<Range<u32>> {
        let pages = self.book.page_number(pieces.start)..self.book.page_number(pieces.end);
        let is_aligned = self.book.pieces_in(pages.start) == pieces.start;
        (is_aligned && pages.len() >= MIN_SUMMARY_PAGES).then_some(pages)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

#[cfg(test)]
mod tests {
    use covey_pki::SecretKey;

    use super::*;

    #[test]
    fn only_whole_pages_inside_one_remembered_file_are_summarized() {
        // A page has 8 pieces.
        let book = HashBook::for_source(Some(100), 1 << 20, b"job", SecretKey::generate().signer());
        let queue = HashQueue::new(book.into(), 100);
        queue.set_horizon(0);
        let run = |piece| [6..81, 81..100].into_iter().find(|run| run.contains(&piece));
        let mut expected = Vec::from_iter((0..8).chain(80..100).map(Work::Hash));
        expected.insert(8, Work::Summarize(1..10));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.take(run))), expected);

        let pages = [99, 97, 96, 98].map(|piece| queue.finish(piece, [piece as u8; 32]));
        assert_eq!(pages, [None, None, None, Some([96, 97, 98, 99].map(|it| [it; 32]).into())]);
    }
}
