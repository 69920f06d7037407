//! One name with bracketed ranges, such as `dc[1-2]n[01-20/2]`.

use wildmatch::WildMatch;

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

impl Pattern {
    pub(crate) fn parse(mut text: &str) -> Result<Self, String> {
        let mut pattern = Self { texts: Vec::new(), brackets: Vec::new() };
        while let Some((before, rest)) = text.split_once('[') {
            let (inside, after) = rest.split_once(']').ok_or("a `[` is never closed")?;
            if before.is_empty() && !pattern.brackets.is_empty() {
                return Err("two brackets need text between them".into());
            }
            let ranges = inside.split(',').map(Range::parse).collect::<Result<Vec<_>, _>>()?;
            // ClusterShell reads `n1[8-10]` as n18 to n110, where most people mean three hosts.
            let after_digit = before.ends_with(|c: char| c.is_ascii_digit());
            if after_digit && ranges.iter().any(Range::grows) {
                return Err("a range that changes its number of digits is ambiguous after a \
                            digit; move that digit inside the brackets"
                    .into());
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

    /// How many names it stands for, repeats included, without listing them.
    pub(crate) fn count(&self) -> u64 {
        let in_bracket = |ranges: &Vec<Range>| {
            ranges.iter().map(|range| range.count()).fold(0, u64::saturating_add)
        };
        self.brackets.iter().map(in_bracket).fold(1, u64::saturating_mul)
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(&str)) {
        self.visit_from(0, &mut String::new(), &mut visit);
    }

    fn visit_from(&self, at: usize, name: &mut String, visit: &mut impl FnMut(&str)) {
        name.push_str(&self.texts[at]);
        let Some(ranges) = self.brackets.get(at) else { return visit(name) };
        let prefix = name.len();
        for range in ranges {
            for number in (0..range.count()).map(|i| range.first + i * range.step) {
                name.truncate(prefix);
                name.push_str(&format!("{number:0width$}", width = range.width));
                self.visit_from(at + 1, name, visit);
            }
        }
    }

    /// Whether it stands for `name`, in any letter case.
    pub(crate) fn matches(&self, name: &str) -> bool {
        // The places in `name` at which the part read so far can end.
        let mut ends = vec![0];
        for (at, text) in self.texts.iter().enumerate() {
            let glob = WildMatch::new_case_insensitive(text);
            ends = advance(name, &ends, |part| glob.matches(part));
            if let Some(ranges) = self.brackets.get(at) {
                ends = advance(name, &ends, |part| ranges.iter().any(|range| range.spells(part)));
            }
        }
        ends.contains(&name.len())
    }

    /// The length of its longest name.
    pub(crate) fn longest(&self) -> usize {
        let widest = |ranges: &Vec<Range>| {
            ranges.iter().map(|range| range.width.max(digits(range.last))).max().unwrap_or(0)
        };
        self.texts.iter().map(String::len).chain(self.brackets.iter().map(widest)).sum()
    }
}

/// Where a part of `name` that `fits` can end, if it begins at one of `starts`.
fn advance(name: &str, starts: &[usize], fits: impl Fn(&str) -> bool) -> Vec<usize> {
    let reached =
        |&end: &usize| starts.iter().any(|&start| name.get(start..end).is_some_and(&fits));
    (0..=name.len()).filter(reached).collect()
}

fn checked_text(text: &str) -> Result<String, String> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.:*?".contains(c)) {
        None => Ok(text.to_owned()),
        Some(']') => Err("a `]` has no `[`".into()),
        Some(c) if c.is_whitespace() => Err("separate hosts with commas, not spaces".into()),
        Some(c) => Err(format!("a host name cannot hold {c:?}")),
    }
}

impl Range {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let number = |part: &str| {
            let part = Some(part.trim()).filter(|part| part.bytes().all(|b| b.is_ascii_digit()));
            part.and_then(|part| part.parse::<u64>().ok())
                .ok_or_else(|| format!("`{text}` is not a range like 1-20, 01-20 or 1-9/2"))
        };
        let (span, step) = text.split_once('/').unwrap_or((text, "1"));
        let (from, to) = span.split_once('-').unwrap_or((span, span));
        let (from, to) = (from.trim(), to.trim());
        let (first, last, step) = (number(from)?, number(to)?, number(step)?);
        let padded = |part: &str| part.len() > 1 && part.starts_with('0');
        if (padded(from) || padded(to)) && from.len() != to.len() {
            return Err(format!("the ends of `{text}` are padded to different widths"));
        }
        if first > last {
            return Err(format!("`{text}` runs backwards"));
        }
        if step == 0 {
            return Err(format!("`{text}` has a step of zero"));
        }
        Ok(Self { first, last, step, width: from.len() })
    }

    fn count(&self) -> u64 {
        ((self.last - self.first) / self.step).saturating_add(1)
    }

    fn spells(&self, text: &str) -> bool {
        text.parse::<u64>().is_ok_and(|number| {
            (self.first..=self.last).contains(&number)
                && (number - self.first).is_multiple_of(self.step)
                && format!("{number:0width$}", width = self.width) == text
        })
    }

    fn grows(&self) -> bool {
        digits(self.last) > self.width
    }
}

fn digits(number: u64) -> usize {
    number.checked_ilog10().unwrap_or(0) as usize + 1
}
