//! zstd for pieces, and the judgement of when it pays.

use std::time::Duration;

const LEVEL: i32 = 1;
const SAMPLE_BYTES: usize = 8 << 10;
/// Compression must save one part in this many, or it is not worth each host's time to decompress.
const MIN_SAVING: usize = 10;
/// The most pieces that are passed over after one that would not shrink.
const MAX_SKIP: u32 = 32;
/// How long each way, compressed and plain, is tried.
const TRIAL: Duration = Duration::from_millis(200);
/// How long a decision to compress stands.
const SETTLED_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Compressor(Option<zstd::bulk::Compressor<'static>>);

impl Compressor {
    /// `None` if the bytes would not shrink by much, which samples of them mostly show.
    pub fn compress(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.0 = self.0.take().or_else(|| zstd::bulk::Compressor::new(LEVEL).ok());
        let compressor = self.0.as_mut()?;
        let mut shrunk = |bytes: &[u8]| {
            compressor
                .compress(bytes)
                .ok()
                .filter(|it| it.len() < bytes.len() - bytes.len() / MIN_SAVING)
        };
        let promising = bytes.len() < 4 * SAMPLE_BYTES
            || [1, 3]
                .into_iter()
                .any(|at| shrunk(&bytes[at * bytes.len() / 4..][..SAMPLE_BYTES]).is_some());
        let mut compressed = promising.then(|| shrunk(bytes))??;
        compressed.shrink_to_fit();
        Some(compressed)
    }
}

/// Decompresses into `bytes`. Returns whether the result filled it exactly.
pub fn expand(compressed: &[u8], bytes: &mut [u8]) -> bool {
    expand_within(compressed, bytes) == Some(bytes.len())
}

/// Decompresses into `bytes`, and returns how much of it was filled.
pub fn expand_within(compressed: &[u8], bytes: &mut [u8]) -> Option<usize> {
    zstd::bulk::decompress_to_buffer(compressed, bytes).ok()
}

/// Decides whether one sender should compress. While compressing takes a small part of the time,
/// the link is the limit, so the sender compresses. Otherwise it also tries without, and keeps to
/// whichever is faster.
#[derive(Default)]
pub struct CompressionPolicy {
    /// While the sender is not compressing: the bytes a second that compressing gave.
    to_beat: Option<f64>,
    since: Duration,
    sent_bytes: u64,
    spent: Duration,
    settled_until: Duration,
    failures: u32,
    skip: u32,
}

impl CompressionPolicy {
    /// Whether to try a piece of this size that is about to be sent.
    pub fn should_try(&mut self, now: Duration, bytes: usize) -> bool {
        let elapsed = now.saturating_sub(self.since);
        if elapsed >= TRIAL {
            let rate = self.sent_bytes as f64 / elapsed.as_secs_f64();
            match self.to_beat {
                Some(compressed) if rate < compressed => {
                    (self.to_beat, self.settled_until) = (None, now + SETTLED_FOR)
                }
                None if self.spent > elapsed / 3 && now >= self.settled_until => {
                    self.to_beat = Some(rate)
                }
                _ => {}
            }
            self.since = now;
            self.sent_bytes = 0;
            self.spent = Duration::ZERO;
        }
        self.sent_bytes += bytes as u64;
        let skipped = self.skip > 0;
        self.skip = self.skip.saturating_sub(1);
        self.to_beat.is_none() && !skipped
    }

    pub fn handle_tried(&mut self, took: Duration, shrank: bool) {
        self.spent += took;
        self.failures = if shrank { 0 } else { self.failures.saturating_add(1) };
        self.skip = (self.failures / 4).min(MAX_SKIP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_shrinks_and_comes_back_at_its_exact_size_only() {
        let mut compressor = Compressor::default();
        let text = b"some text ".repeat(10_000);
        let compressed = compressor.compress(&text).unwrap();
        let mut back = vec![0; text.len() + 1];
        assert!(!expand(&compressed, &mut back) && !expand(&compressed, &mut back[2..]));
        assert!(expand(&compressed, &mut back[1..]) && back[1..] == text);
        fastrand::Rng::with_seed(1).fill(&mut back);
        assert_eq!(compressor.compress(&back), None);
    }

    /// The share of 1 MB pieces that are tried, where one takes 3 ms to shrink to a quarter.
    fn tried(link_us_a_piece: u64, shrinks: bool) -> f64 {
        let mut policy = CompressionPolicy::default();
        let mut now = Duration::ZERO;
        let mut tried = 0;
        for _ in 0..10_000 {
            let tries = policy.should_try(now, 1_000_000);
            let cost = if shrinks { 3000 } else { 20 };
            if tries {
                policy.handle_tried(Duration::from_micros(cost), shrinks);
                tried += 1;
            }
            let link_us = link_us_a_piece / if tries && shrinks { 4 } else { 1 };
            now += Duration::from_micros(link_us.max(if tries { cost } else { 0 }));
        }
        f64::from(tried) / 10_000.0
    }

    #[test]
    fn it_compresses_for_a_slow_link_but_not_for_a_fast_one_or_for_noise() {
        assert_eq!(tried(100_000, true), 1.0);
        assert!(
            tried(8000, true) > 0.95 && tried(1000, true) < 0.02 && tried(100_000, false) < 0.05
        );
    }
}
