//! The syntax of a set: terms joined by `,` `!` `&` `^`, applied left to right.

use std::collections::BTreeSet;
use std::str::FromStr;

use ipnet::IpNet;

use crate::inventory::MAX_NAME_BYTES;
use crate::pattern::{Pattern, PatternError};

/// The most names in a set: four times the largest fleet that Covey is built for. More must be a typo.
const MAX_NAMES: u64 = 4_000_000;

/// A parsed host set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostSet {
    terms: Vec<(Operator, Term)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operator {
    Union,
    Difference,
    Intersection,
    EitherButNotBoth,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Term {
    Names(Pattern),
    Wildcard(Pattern),
    Network(IpNet),
    Group(Pattern),
    Label { key: String, value: String },
    Zone(String),
    Job { id: String, status: String },
    Step { label: String, status: String },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad host set `{set}`: {reason}")]
pub struct SetError {
    set: String,
    reason: SyntaxError,
}

/// What is wrong with a set, or with one term of it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SyntaxError {
    #[error("it is empty")]
    Empty,
    #[error("an operator has no host beside it")]
    LoneOperator,
    #[error("it stands for more than {MAX_NAMES} names")]
    TooManyNames,
    #[error("a name can have at most {MAX_NAME_BYTES} characters")]
    NameTooLong,
    #[error("it is not a network like 10.1.0.0/16")]
    Network,
    #[error("after `@` comes a group, KEY:VALUE, zone:NAME or job:ID:STATUS")]
    Reference,
    #[error("write it as @job:ID:STATUS")]
    JobReference,
    #[error("write it as @step:LABEL:STATUS")]
    StepReference,
    #[error(transparent)]
    Pattern(#[from] PatternError),
}

impl FromStr for HostSet {
    type Err = SetError;

    fn from_str(text: &str) -> Result<Self, SetError> {
        let error = |at: &str, reason| SetError { set: at.chars().take(100).collect(), reason };
        let mut terms = Vec::new();
        for (operator, term) in split(text) {
            if term.is_empty() {
                let reason = if text.trim().is_empty() {
                    SyntaxError::Empty
                } else {
                    SyntaxError::LoneOperator
                };
                return Err(error(text, reason));
            }
            terms.push((operator, Term::parse(term).map_err(|reason| error(term, reason))?));
        }
        let set = Self { terms };
        if set.name_count() > MAX_NAMES {
            return Err(error(text, SyntaxError::TooManyNames));
        }
        Ok(set)
    }
}

impl HostSet {
    /// The names, if they can be listed without a fleet.
    pub fn plain_names(&self) -> Option<BTreeSet<String>> {
        let names = |term: &Term| {
            let Term::Names(pattern) = term else { return Err(()) };
            let mut names = Vec::new();
            pattern.try_for_each(|name| {
                names.push(name.to_owned());
                Ok(())
            })?;
            Ok(BTreeSet::from_iter(names))
        };
        self.evaluate(names).ok()
    }

    /// Whether a host of this name would be in the set. `None` if only a fleet could say.
    pub fn allows_name(&self, name: &str) -> Option<bool> {
        let member = |term: &Term| match term {
            Term::Names(pattern) | Term::Wildcard(pattern) => {
                Ok(BTreeSet::from_iter(pattern.matches(name).then_some(())))
            }
            _ => Err(()),
        };
        self.evaluate(member).ok().map(|members| !members.is_empty())
    }

    /// The label and the status of each `@step:` term.
    pub fn steps(&self) -> impl Iterator<Item = (&str, &str)> {
        self.terms.iter().filter_map(|(_, term)| match term {
            Term::Step { label, status } => Some((label.as_str(), status.as_str())),
            _ => None,
        })
    }

    /// The key of each `@KEY:VALUE` term.
    pub(crate) fn label_keys(&self) -> impl Iterator<Item = &str> {
        self.terms.iter().filter_map(|(_, term)| match term {
            Term::Label { key, .. } => Some(key.as_str()),
            _ => None,
        })
    }

    fn name_count(&self) -> u64 {
        let count = |(_, term): &(Operator, Term)| match term {
            Term::Names(pattern) | Term::Wildcard(pattern) | Term::Group(pattern) => {
                pattern.count()
            }
            _ => 1,
        };
        self.terms.iter().map(count).fold(0, u64::saturating_add)
    }

    pub(crate) fn terms(&self) -> impl Iterator<Item = &Term> {
        self.terms.iter().map(|(_, term)| term)
    }

    pub(crate) fn evaluate<T: Ord, E>(
        &self,
        mut members: impl FnMut(&Term) -> Result<BTreeSet<T>, E>,
    ) -> Result<BTreeSet<T>, E> {
        let mut set = BTreeSet::new();
        for (operator, term) in &self.terms {
            let other = members(term)?;
            match operator {
                Operator::Union if set.is_empty() => set = other,
                Operator::Union => set.extend(other),
                Operator::Difference => {
                    for member in &other {
                        set.remove(member);
                    }
                }
                Operator::Intersection => set.retain(|member| other.contains(member)),
                Operator::EitherButNotBoth => {
                    for member in other {
                        if !set.remove(&member) {
                            set.insert(member);
                        }
                    }
                }
            }
        }
        Ok(set)
    }
}

/// Splits at the operators that stand outside brackets.
fn split(text: &str) -> Vec<(Operator, &str)> {
    let mut terms = Vec::new();
    let mut operator = Operator::Union;
    let mut start = 0;
    let mut inside = false;
    for (at, c) in text.char_indices() {
        inside = c == '[' || (inside && c != ']');
        let next = match c {
            _ if inside => continue,
            ',' => Operator::Union,
            '!' => Operator::Difference,
            '&' => Operator::Intersection,
            '^' => Operator::EitherButNotBoth,
            _ => continue,
        };
        terms.push((operator, text[start..at].trim()));
        operator = next;
        start = at + 1;
    }
    terms.push((operator, text[start..].trim()));
    terms
}

impl Term {
    fn parse(text: &str) -> Result<Self, SyntaxError> {
        if let Some(reference) = text.strip_prefix('@') {
            return Self::parse_reference(reference);
        }
        if text.contains('/') && !text.contains('[') {
            let network = text.parse().map_err(|_| SyntaxError::Network)?;
            return Ok(Self::Network(network));
        }
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let ip = bracketed.filter(|inside| inside.parse::<std::net::Ipv6Addr>().is_ok());
        let pattern = bounded_pattern(ip.unwrap_or(text))?;
        Ok(if pattern.has_wildcard() { Self::Wildcard(pattern) } else { Self::Names(pattern) })
    }

    fn parse_reference(text: &str) -> Result<Self, SyntaxError> {
        match text.split_once(':') {
            None if !text.is_empty() => Ok(Self::Group(bounded_pattern(text)?)),
            None | Some(("", _) | (_, "")) => Err(SyntaxError::Reference),
            Some(("zone", name)) => Ok(Self::Zone(name.into())),
            Some(("job", rest)) => {
                let (id, status) = rest.split_once(':').ok_or(SyntaxError::JobReference)?;
                Ok(Self::Job { id: id.into(), status: status.into() })
            }
            Some(("step", rest)) => {
                let (label, status) = rest.split_once(':').ok_or(SyntaxError::StepReference)?;
                Ok(Self::Step { label: label.into(), status: status.into() })
            }
            Some((key, value)) => Ok(Self::Label { key: key.into(), value: value.into() }),
        }
    }
}

fn bounded_pattern(text: &str) -> Result<Pattern, SyntaxError> {
    let pattern = Pattern::parse(text)?;
    if pattern.longest() > MAX_NAME_BYTES {
        return Err(SyntaxError::NameTooLong);
    }
    Ok(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str) -> String {
        match text.parse::<HostSet>().map(|set| set.plain_names()) {
            Ok(Some(names)) => Vec::from_iter(names).join(" "),
            Ok(None) => "needs a fleet".into(),
            Err(error) => error.reason.to_string(),
        }
    }

    #[test]
    fn a_name_is_tested_without_listing_the_set() {
        let set: HostSet = "web[01-20/2]x[8-12]!web03*,db?".parse().unwrap();
        for name in ["web01x8", "WEB19x12", "db1"] {
            assert_eq!(set.allows_name(name), Some(true), "{name}");
        }
        for name in ["web02x8", "web1x8", "web01x08", "web01x13", "web03x8", "web01x8a", "db", ""] {
            assert_eq!(set.allows_name(name), Some(false), "{name}");
        }
        assert_eq!("@web".parse::<HostSet>().unwrap().allows_name("web"), None);
    }

    #[test]
    fn sets_expand_or_say_what_is_wrong() {
        for (text, expected) in [
            ("web[08-10]", "web08 web09 web10"),
            ("dc[1-2]n[1-3/2]", "dc1n1 dc1n3 dc2n1 dc2n3"),
            ("10.0.0.[1-2], db", "10.0.0.1 10.0.0.2 db"),
            ("n[1-4]!n2&n[1-3]^n[3,5]", "n1 n5"),
            ("web*", "needs a fleet"),
            ("n1,10.0.0.0/8", "needs a fleet"),
            ("@role:db", "needs a fleet"),
            (" ", "it is empty"),
            ("n1,", "an operator has no host beside it"),
            ("n1 n2", "separate hosts with commas, not spaces"),
            ("n[1-3", "a `[` is never closed"),
            ("n1]", "a `]` has no `[`"),
            ("n[3-1]", "`3-1` runs backwards"),
            ("n[1-3/0]", "`1-3/0` has a step of zero"),
            ("n[01-3]", "the ends of `01-3` are padded to different widths"),
            ("n[+1]", "`+1` is not a range like 1-20, 01-20 or 1-9/2"),
            ("10.0.0.0/33", "it is not a network like 10.1.0.0/16"),
            ("@job:12", "write it as @job:ID:STATUS"),
            ("n[1-99999999999]", "it stands for more than 4000000 names"),
            ("n[0-18446744073709551615]", "it stands for more than 4000000 names"),
            ("a[1-9999]b[1-9999]", "it stands for more than 4000000 names"),
            ("a[1-3000000],b[1-3000000]", "it stands for more than 4000000 names"),
        ] {
            assert_eq!(check(text), expected, "{text}");
        }
    }
}
