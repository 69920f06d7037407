//! What a host sends of a task's output without being asked.
//!
//! A little output is sent as it is written, and so costs no round trip. Of a lot, only the size is
//! sent, and readers fetch the rest at their own pace. The loudest task thus costs the master no
//! more than its [`OutputBudget`].

use bytes::Bytes;
use covey_report::{OutputChunk, Stream, Tail};
use covey_spec::OutputBudget;

/// The allowance of bytes is one tail's worth, and refills over this many reports.
const REPORTS_PER_REFILL: u64 = 50;

/// Times are in milliseconds since the task's start.
pub struct OutputReporter {
    budget: OutputBudget,
    tails: [Tail; 2],
    sent: [Sent; 2],
    report_at: u64,
    /// When the allowance will be full again.
    refilled_at: u64,
}

/// What the master has been sent of one stream.
#[derive(Clone, Copy, Default)]
struct Sent {
    /// The stream's size, as far as the master knows.
    size: u64,
    /// The master has had every byte from this offset up to `size`.
    complete_from: u64,
}

impl OutputReporter {
    pub fn new(budget: OutputBudget) -> Self {
        Self {
            budget,
            tails: Default::default(),
            sent: Default::default(),
            report_at: 0,
            refilled_at: 0,
        }
    }

    pub fn handle_output(&mut self, stream: Stream, bytes: &[u8]) {
        let tail = &mut self.tails[stream as usize];
        tail.absorb(tail.size(), bytes, self.budget.tail_bytes);
    }

    pub fn sizes(&self) -> [u64; 2] {
        self.tails.each_ref().map(Tail::size)
    }

    /// When [`Self::poll_chunks`] will next have something.
    pub fn poll_timeout(&self) -> Option<u64> {
        if self.has_grown() {
            return Some(self.report_at);
        }
        let has_unsent = Stream::BOTH.into_iter().any(|stream| !self.unsent(stream).1.is_empty());
        has_unsent.then_some(self.refilled_at.max(self.report_at + self.refill_ms()))
    }

    pub fn poll_chunks(&mut self, now_ms: u64) -> Vec<OutputChunk> {
        if self.poll_timeout().is_none_or(|due| now_ms < due) {
            return Vec::new();
        }
        self.report_at = now_ms + self.budget.report_every_ms;
        if self.has_grown() {
            return Stream::BOTH.into_iter().filter_map(|it| self.report(now_ms, it)).collect();
        }
        // A task that has gone quiet leaves its last lines with the master, in case the host then dies.
        self.flush()
    }

    /// All that the master lacks of the tails, whatever the allowance.
    pub fn flush(&mut self) -> Vec<OutputChunk> {
        let chunks = self.unsent_chunks();
        self.sent = self
            .tails
            .each_ref()
            .map(|tail| Sent { size: tail.size(), complete_from: tail.offset() });
        chunks
    }

    /// What the master still lacks of the tails, for when the task has ended.
    pub fn unsent_chunks(&self) -> Vec<OutputChunk> {
        let chunk = |stream| {
            let (offset, bytes) = self.unsent(stream);
            (!bytes.is_empty()).then(|| OutputChunk {
                stream,
                offset,
                bytes: Bytes::copy_from_slice(bytes),
            })
        };
        Stream::BOTH.into_iter().filter_map(chunk).collect()
    }

    /// The whole tails, for a listener that is new.
    pub fn all_chunks(&self) -> Vec<OutputChunk> {
        Stream::BOTH.into_iter().flat_map(|it| self.tails[it as usize].chunks(it)).collect()
    }

    fn has_grown(&self) -> bool {
        self.sizes() != self.sent.map(|sent| sent.size)
    }

    fn refill_ms(&self) -> u64 {
        self.budget.report_every_ms * REPORTS_PER_REFILL
    }

    /// The bytes of a tail that the master lacks, and their offset.
    fn unsent(&self, stream: Stream) -> (u64, &[u8]) {
        let tail = &self.tails[stream as usize];
        let sent = self.sent[stream as usize];
        let offset = if sent.complete_from <= tail.offset() {
            sent.size.max(tail.offset())
        } else {
            tail.offset()
        };
        (offset, tail.from(offset))
    }

    fn report(&mut self, now_ms: u64, stream: Stream) -> Option<OutputChunk> {
        let refill_ms = self.refill_ms();
        let tail = &self.tails[stream as usize];
        let sent = &mut self.sent[stream as usize];
        let offset = std::mem::replace(&mut sent.size, tail.size());
        if offset == tail.size() {
            return None;
        }
        let bytes = tail.from(offset);
        let cost_ms =
            (bytes.len() as u64 * refill_ms).div_ceil(self.budget.tail_bytes.max(1) as u64);
        let refilled_at = self.refilled_at.max(now_ms) + cost_ms;
        if bytes.is_empty() || refilled_at > now_ms + refill_ms {
            sent.complete_from = tail.size();
            return Some(OutputChunk { stream, offset: tail.size(), bytes: Bytes::new() });
        }
        self.refilled_at = refilled_at;
        Some(OutputChunk { stream, offset, bytes: Bytes::copy_from_slice(bytes) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(chunks: Vec<OutputChunk>) -> Vec<(u64, usize)> {
        chunks.iter().map(|chunk| (chunk.offset, chunk.bytes.len())).collect()
    }

    #[test]
    fn a_first_line_goes_at_once_and_the_next_ones_together() {
        let mut reporter = OutputReporter::new(OutputBudget::for_hosts(1));
        reporter.handle_output(Stream::Stdout, b"a\n");
        assert_eq!(spans(reporter.poll_chunks(0)), [(0, 2)]);
        for _ in 0..3 {
            reporter.handle_output(Stream::Stdout, b"b\n");
        }
        assert_eq!((spans(reporter.poll_chunks(9)), reporter.poll_timeout()), (vec![], Some(10)));
        assert_eq!(spans(reporter.poll_chunks(10)), [(2, 6)]);
        assert_eq!((reporter.poll_timeout(), spans(reporter.unsent_chunks())), (None, vec![]));
    }

    #[test]
    fn a_loud_task_keeps_to_its_budget_and_still_leaves_the_master_its_tail() {
        let budget = OutputBudget::for_hosts(1);
        for bytes_a_ms in [100, 1000, 100_000] {
            let mut reporter = OutputReporter::new(budget);
            let mut kept = Tail::default();
            let mut sent = 0;
            for now in 0..1000 {
                reporter.handle_output(Stream::Stdout, &vec![1; bytes_a_ms]);
                for chunk in reporter.poll_chunks(now) {
                    kept.absorb(chunk.offset, &chunk.bytes, budget.tail_bytes);
                    sent += chunk.bytes.len();
                }
            }
            assert!(sent <= 3 * budget.tail_bytes, "{sent}");
            let mut at_end = kept.clone();
            for chunk in reporter.unsent_chunks() {
                at_end.absorb(chunk.offset, &chunk.bytes, budget.tail_bytes);
            }
            while let Some(due) = reporter.poll_timeout() {
                for chunk in reporter.poll_chunks(due) {
                    kept.absorb(chunk.offset, &chunk.bytes, budget.tail_bytes);
                }
            }
            assert!(at_end == reporter.tails[0] && kept == reporter.tails[0]);
        }
    }
}
