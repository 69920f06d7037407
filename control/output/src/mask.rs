//! Hides secrets in a stream of output, however that is cut into chunks.

use aho_corasick::AhoCorasick;

const MASK: &[u8] = b"***";
/// A shorter line of a longer secret, such as a brace, would hide much that is not secret.
const MIN_LINE_BYTES: usize = 8;

#[derive(Clone)]
pub struct SecretMask {
    patterns: Vec<String>,
    finder: AhoCorasick,
    /// The end of the stream so far, which may be the start of a secret.
    held: Vec<u8>,
    /// How much of `held` belongs to a secret that has been masked already.
    masked: usize,
}

impl SecretMask {
    /// Returns `None` if there is nothing to hide. Each line counts too, since a shell may join or split them.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let forms = |secret: &'a str| {
            let lines = secret.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE_BYTES);
            [secret, secret.trim()].into_iter().chain(lines)
        };
        let mut patterns = Vec::from_iter(
            secrets.into_iter().flat_map(forms).filter(|it| !it.is_empty()).map(String::from),
        );
        patterns.sort();
        patterns.dedup();
        if patterns.is_empty() {
            return None;
        }
        let finder = AhoCorasick::new(&patterns).expect("a job's secrets are far under its limits");
        Some(Self { patterns, finder, held: Vec::new(), masked: 0 })
    }

    /// Returns what can be shown so far. With `is_end`, nothing is held back.
    pub fn apply(&mut self, bytes: &[u8], is_end: bool) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let until = self.held.len() - if is_end { 0 } else { self.undecided_bytes() };
        let found = self.finder.find_overlapping_iter(&self.held).filter(|it| it.start() < until);
        let mut spans = Vec::from_iter(found.map(|it| (it.start(), it.end())));
        spans.sort_unstable();
        let mut shown = Vec::with_capacity(until);
        let mut at = self.masked;
        for (start, end) in spans {
            if start >= at {
                shown.extend_from_slice(&self.held[at..start]);
                shown.extend_from_slice(MASK);
            }
            at = at.max(end);
        }
        shown.extend_from_slice(&self.held[at.min(until)..until]);
        self.masked = at.saturating_sub(until);
        self.held.drain(..until);
        shown
    }

    fn undecided_bytes(&self) -> usize {
        let begun = |pattern: &String| {
            (1..pattern.len()).rfind(|&length| self.held.ends_with(&pattern.as_bytes()[..length]))
        };
        self.patterns.iter().filter_map(begun).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked<'a>(secrets: &[&str], chunks: impl Iterator<Item = &'a [u8]>) -> String {
        let mut mask = SecretMask::new(secrets.iter().copied()).unwrap();
        let shown = Vec::from_iter(chunks.flat_map(|chunk| mask.apply(chunk, false)));
        String::from_utf8([shown, mask.apply(&[], true)].concat()).unwrap()
    }

    #[test]
    fn a_secret_is_hidden_whole_by_line_and_where_it_overlaps_another() {
        let secrets = ["abcd", "cdef", "{\n  first line\n}"];
        for (text, expected) in [
            ("<abcd> abc", "<***> abc"),
            ("abcdef abcdabcd", "*** ******"),
            ("{\n  first line\n}!", "***!"),
            ("{ first line }", "{ *** }"),
        ] {
            assert_eq!(masked(&secrets, text.as_bytes().chunks(3)), expected);
        }
        assert_eq!(SecretMask::new(["abcd"]).unwrap().apply(b"a line\nab", false), b"a line\n");
    }

    #[test]
    fn how_the_stream_is_cut_makes_no_difference() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut word = |length| String::from_iter((0..length).map(|_| random.char('a'..='b')));
            let one = word(3);
            let other = word(5);
            let text = word(60);
            let whole = masked(&[&one, &other], [text.as_bytes()].into_iter());
            assert!(!whole.contains(&one) && !whole.contains(&other), "seed {seed}");
            for size in 1..7 {
                assert_eq!(
                    masked(&[&one, &other], text.as_bytes().chunks(size)),
                    whole,
                    "seed {seed}"
                );
            }
        }
    }
}
