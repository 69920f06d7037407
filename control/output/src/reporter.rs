//! What a host says unasked of a task's output.
//!
//! A little output is sent as it is written, and so costs no round trip. Of a lot, only the size is
//! sent, and readers fetch the rest at their own pace. The loudest task thus costs the master no
//! more than its [`OutputBudget`].

use bytes::Bytes;
use covey_report::{OutputChunk, Stream, Tail};
use covey_spec::OutputBudget;

/// The allowance of bytes is one tail's worth, and refills over this many reports.
const REPORTS_A_REFILL: u64 = 50;

pub struct OutputReporter {
    share: OutputBudget,
    tails: [Tail; 2],
    /// The size that the master knows, and the offset from which it has had every byte.
    told: [(u64, u64); 2],
    report_at: u64,
    /// When the allowance will be full again.
    refilled_at: u64,
}

impl OutputReporter {
    pub fn new(share: OutputBudget) -> Self {
        Self { share, tails: Default::default(), told: [(0, 0); 2], report_at: 0, refilled_at: 0 }
    }

    pub fn handle_output(&mut self, stream: Stream, bytes: &[u8]) {
        let tail = &mut self.tails[stream as usize];
        tail.absorb(tail.size(), bytes, self.share.tail_bytes);
    }

    pub fn sizes(&self) -> [u64; 2] {
        self.tails.each_ref().map(Tail::size)
    }

    /// When [`Self::poll_pieces`] will next have something.
    pub fn poll_timeout(&self) -> Option<u64> {
        if self.has_grown() {
            return Some(self.report_at);
        }
        let lacks = Stream::BOTH.into_iter().any(|stream| !self.lacking(stream).1.is_empty());
        lacks.then_some(self.refilled_at.max(self.report_at + self.refill_ms()))
    }

    pub fn poll_pieces(&mut self, now_ms: u64) -> Vec<OutputChunk> {
        if self.poll_timeout().is_none_or(|due| now_ms < due) {
            return Vec::new();
        }
        self.report_at = now_ms + self.share.report_every_ms;
        if self.has_grown() {
            return Stream::BOTH.into_iter().filter_map(|it| self.report(now_ms, it)).collect();
        }
        // A task that has gone quiet leaves its last words with the master, in case of the worst.
        self.flush()
    }

    /// All that the master lacks of the tails, whatever the allowance.
    pub fn flush(&mut self) -> Vec<OutputChunk> {
        let pieces = self.last_pieces();
        self.told = self.tails.each_ref().map(|tail| (tail.size(), tail.offset()));
        pieces
    }

    /// What the master still lacks of the tails, for when the task has ended.
    pub fn last_pieces(&self) -> Vec<OutputChunk> {
        let piece = |stream| {
            let (offset, bytes) = self.lacking(stream);
            (!bytes.is_empty()).then(|| OutputChunk {
                stream,
                offset,
                bytes: Bytes::copy_from_slice(bytes),
            })
        };
        Stream::BOTH.into_iter().filter_map(piece).collect()
    }

    /// The whole tails, for a listener that is new.
    pub fn all_pieces(&self) -> Vec<OutputChunk> {
        Stream::BOTH.into_iter().flat_map(|it| self.tails[it as usize].chunks(it)).collect()
    }

    fn has_grown(&self) -> bool {
        self.sizes() != self.told.map(|(size, _)| size)
    }

    fn refill_ms(&self) -> u64 {
        self.share.report_every_ms * REPORTS_A_REFILL
    }

    fn lacking(&self, stream: Stream) -> (u64, &[u8]) {
        let (tail, (size, from)) = (&self.tails[stream as usize], self.told[stream as usize]);
        let offset = if from <= tail.offset() { size.max(tail.offset()) } else { tail.offset() };
        (offset, tail.from(offset))
    }

    fn report(&mut self, now_ms: u64, stream: Stream) -> Option<OutputChunk> {
        let refill_ms = self.refill_ms();
        let (tail, (told, from)) = (&self.tails[stream as usize], &mut self.told[stream as usize]);
        let offset = std::mem::replace(told, tail.size());
        if offset == tail.size() {
            return None;
        }
        let bytes = tail.from(offset);
        let cost_ms =
            (bytes.len() as u64 * refill_ms).div_ceil(self.share.tail_bytes.max(1) as u64);
        let refilled_at = self.refilled_at.max(now_ms) + cost_ms;
        if bytes.is_empty() || refilled_at > now_ms + refill_ms {
            *from = tail.size();
            return Some(OutputChunk { stream, offset: tail.size(), bytes: Bytes::new() });
        }
        self.refilled_at = refilled_at;
        Some(OutputChunk { stream, offset, bytes: Bytes::copy_from_slice(bytes) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(pieces: Vec<OutputChunk>) -> Vec<(u64, usize)> {
        pieces.iter().map(|piece| (piece.offset, piece.bytes.len())).collect()
    }

    #[test]
    fn a_first_line_goes_at_once_and_the_next_ones_together() {
        let mut reporter = OutputReporter::new(OutputBudget::for_hosts(1));
        reporter.handle_output(Stream::Stdout, b"a\n");
        assert_eq!(spans(reporter.poll_pieces(0)), [(0, 2)]);
        (0..3).for_each(|_| reporter.handle_output(Stream::Stdout, b"b\n"));
        assert_eq!((spans(reporter.poll_pieces(9)), reporter.poll_timeout()), (vec![], Some(10)));
        assert_eq!(spans(reporter.poll_pieces(10)), [(2, 6)]);
        assert_eq!((reporter.poll_timeout(), spans(reporter.last_pieces())), (None, vec![]));
    }

    #[test]
    fn a_loud_task_keeps_to_its_share_and_still_leaves_the_master_its_tail() {
        let share = OutputBudget::for_hosts(1);
        for bytes_a_ms in [100, 1000, 100_000] {
            let (mut reporter, mut kept, mut sent) =
                (OutputReporter::new(share), Tail::default(), 0);
            for now in 0..1000 {
                reporter.handle_output(Stream::Stdout, &vec![1; bytes_a_ms]);
                for piece in reporter.poll_pieces(now) {
                    kept.absorb(piece.offset, &piece.bytes, share.tail_bytes);
                    sent += piece.bytes.len();
                }
            }
            assert!(sent <= 3 * share.tail_bytes, "{sent}");
            let mut at_end = kept.clone();
            for piece in reporter.last_pieces() {
                at_end.absorb(piece.offset, &piece.bytes, share.tail_bytes);
            }
            while let Some(due) = reporter.poll_timeout() {
                for piece in reporter.poll_pieces(due) {
                    kept.absorb(piece.offset, &piece.bytes, share.tail_bytes);
                }
            }
            assert!(at_end == reporter.tails[0] && kept == reporter.tails[0]);
        }
    }
}
