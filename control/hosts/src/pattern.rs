//! One name with bracketed ranges, such as `dc[1-2]n[01-20/2]`.

use std::fmt::Write;

/// Text, then a bracket, and so on; `texts` has one more entry than `brackets`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    texts: Vec<String>,
    brackets: Vec<Vec<Range>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Range {
    first: u64,
    last: u64,
    step: u64,
    /// Numbers are padded with zeros to this many digits.
    width: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum PatternError {
    #[error("a `[` is never closed")]
    OpenBracket,
    #[error("a `]` has no `[`")]
    StrayBracket,
    #[error("two brackets need text between them")]
    AdjacentBrackets,
    #[error(
        "a range that changes its number of digits is ambiguous after a digit; \
         move that digit inside the brackets"
    )]
    AmbiguousRange,
    #[error("separate hosts with commas, not spaces")]
    Space,
    #[error("a host name cannot hold {0:?}")]
    Character(char),
    #[error("`{0}` is not a range like 1-20, 01-20 or 1-9/2")]
    NotARange(String),
    #[error("the ends of `{0}` are padded to different widths")]
    UnevenPadding(String),
    #[error("`{0}` runs backwards")]
    Backwards(String),
    #[error("`{0}` has a step of zero")]
    ZeroStep(String),
}

impl Pattern {
    pub(crate) fn parse(mut text: &str) -> Result<Self, PatternError> {
        let mut pattern = Self { texts: Vec::new(), brackets: Vec::new() };
        while let Some((before, rest)) = text.split_once('[') {
            let (inside, after) = rest.split_once(']').ok_or(PatternError::OpenBracket)?;
            if before.is_empty() && !pattern.brackets.is_empty() {
                return Err(PatternError::AdjacentBrackets);
            }
            let ranges = inside.split(',').map(Range::parse).collect::<Result<Vec<_>, _>>()?;
            // ClusterShell reads `n1[8-10]` as n18 to n110, where most people mean three hosts.
            let after_digit = before.ends_with(|c: char| c.is_ascii_digit());
            if after_digit && ranges.iter().any(Range::grows) {
                return Err(PatternError::AmbiguousRange);
            }
            pattern.texts.push(checked_text(before)?);
            pattern.brackets.push(ranges);
            text = after;
        }
        pattern.texts.push(checked_text(text)?);
        Ok(pattern)
    }

    pub(crate) fn has_wildcard(&self) -> bool {
        self.texts.iter().any(|text| text.contains(['*', '?']))
    }

    /// How many names the pattern stands for, repeats included, without listing them.
    pub(crate) fn count(&self) -> u64 {
        let in_bracket = |ranges: &Vec<Range>| {
            ranges.iter().map(|range| range.count()).fold(0, u64::saturating_add)
        };
        self.brackets.iter().map(in_bracket).fold(1, u64::saturating_mul)
    }

    /// How many ranges the pattern's brackets have in all.
    pub(crate) fn range_count(&self) -> usize {
        self.brackets.iter().map(Vec::len).sum()
    }

    /// The text before the first bracket, which may have wildcards.
    pub(crate) fn head(&self) -> &str {
        &self.texts[0]
    }

    pub(crate) fn may_spell_an_ip(&self) -> bool {
        let mut bytes = self.texts.iter().flat_map(|text| text.bytes());
        bytes.clone().any(|it| it == b':') || bytes.all(|it| it == b'.' || it.is_ascii_digit())
    }

    /// Visits the pattern's names in order, until a visit fails.
    pub(crate) fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        self.visit_from(0, &mut String::new(), &mut visit)
    }

    fn visit_from<E>(
        &self,
        at: usize,
        name: &mut String,
        visit: &mut impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        name.push_str(&self.texts[at]);
        let Some(ranges) = self.brackets.get(at) else { return visit(name) };
        let prefix = name.len();
        for range in ranges {
            for number in (0..range.count()).map(|i| range.first + i * range.step) {
                name.truncate(prefix);
                _ = write!(name, "{number:0width$}", width = range.width);
                self.visit_from(at + 1, name, visit)?;
            }
        }
        Ok(())
    }

    /// Whether the pattern stands for `name`, in any letter case. The cost does not grow with a range's length.
    pub(crate) fn matches(&self, name: &str) -> bool {
        let name = name.as_bytes();
        // The places in `name` at which the part read so far can end, in order.
        let mut ends = vec![0];
        for (at, text) in self.texts.iter().enumerate() {
            for wanted in text.bytes() {
                let Some(&first) = ends.first() else { return false };
                if wanted == b'*' {
                    ends = (first..=name.len()).collect();
                    continue;
                }
                let fits = |found: &u8| wanted == b'?' || found.eq_ignore_ascii_case(&wanted);
                ends.retain(|&end| name.get(end).is_some_and(fits));
                for end in ends.iter_mut() {
                    *end += 1;
                }
            }
            if let Some(ranges) = self.brackets.get(at) {
                ends = ends_of_numbers(name, &ends, ranges);
            }
        }
        ends.last() == Some(&name.len())
    }

    /// The length of the pattern's longest name.
    pub(crate) fn longest(&self) -> usize {
        let widest = |ranges: &Vec<Range>| {
            ranges.iter().map(|range| range.width.max(digits(range.last))).max().unwrap_or(0)
        };
        self.texts.iter().map(String::len).chain(self.brackets.iter().map(widest)).sum()
    }
}

/// Where in `name` a number of these ranges can end, if it begins at one of `starts`. In order.
fn ends_of_numbers(name: &[u8], starts: &[usize], ranges: &[Range]) -> Vec<usize> {
    let mut ends = Vec::new();
    for &start in starts {
        let mut number = 0u64;
        for (length, digit) in (1..).zip(name[start..].iter().take_while(|it| it.is_ascii_digit()))
        {
            let longer =
                number.checked_mul(10).and_then(|it| it.checked_add((digit - b'0').into()));
            let Some(longer) = longer else { break };
            number = longer;
            if ranges.iter().any(|range| range.spells(number, length)) {
                ends.push(start + length);
            }
        }
    }
    ends.sort_unstable();
    ends.dedup();
    ends
}

fn checked_text(text: &str) -> Result<String, PatternError> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.:*?".contains(c)) {
        None => Ok(text.to_owned()),
        Some(']') => Err(PatternError::StrayBracket),
        Some(c) if c.is_whitespace() => Err(PatternError::Space),
        Some(c) => Err(PatternError::Character(c)),
    }
}

impl Range {
    fn parse(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        let number = |part: &str| {
            let part = Some(part.trim()).filter(|part| part.bytes().all(|b| b.is_ascii_digit()));
            part.and_then(|part| part.parse::<u64>().ok())
                .ok_or_else(|| PatternError::NotARange(text.into()))
        };
        let (span, step) = text.split_once('/').unwrap_or((text, "1"));
        let (from, to) = span.split_once('-').unwrap_or((span, span));
        let from = from.trim();
        let to = to.trim();
        let first = number(from)?;
        let last = number(to)?;
        let step = number(step)?;
        let padded = |part: &str| part.len() > 1 && part.starts_with('0');
        if (padded(from) || padded(to)) && from.len() != to.len() {
            return Err(PatternError::UnevenPadding(text.into()));
        }
        if first > last {
            return Err(PatternError::Backwards(text.into()));
        }
        if step == 0 {
            return Err(PatternError::ZeroStep(text.into()));
        }
        Ok(Self { first, last, step, width: from.len() })
    }

    fn count(&self) -> u64 {
        ((self.last - self.first) / self.step).saturating_add(1)
    }

    /// Whether the range has `number`, and writes it with this many digits.
    fn spells(&self, number: u64, length: usize) -> bool {
        (self.first..=self.last).contains(&number)
            && (number - self.first).is_multiple_of(self.step)
            && length == self.width.max(digits(number))
    }

    fn grows(&self) -> bool {
        digits(self.last) > self.width
    }
}

fn digits(number: u64) -> usize {
    number.checked_ilog10().unwrap_or(0) as usize + 1
}

#[cfg(test)]
mod tests {
    use wildmatch::WildMatch;

    use super::*;

    #[test]
    fn matching_agrees_with_listing() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut matched = 0;
        let parts = ["n", "N", "0", "1", "*", "?", "[0-12]", "[08-11]", "[1-9/2,100]"];
        for _ in 0..2000 {
            let text = String::from_iter((0..rng.u8(1..5)).map(|_| rng.choice(parts).unwrap()));
            let Ok(pattern) = Pattern::parse(&text) else { continue };
            let name = String::from_iter(
                (0..rng.u8(..5)).flat_map(|_| rng.choice(*b"n0118").map(char::from)),
            );
            let unless_it_fits = |glob: &str| {
                if WildMatch::new_case_insensitive(glob).matches(&name) { Err(()) } else { Ok(()) }
            };
            let is_listed = pattern.try_for_each(unless_it_fits).is_err();
            assert_eq!(pattern.matches(&name), is_listed, "{text} {name}");
            matched += usize::from(is_listed);
        }
        assert!(matched > 100);
    }
}
