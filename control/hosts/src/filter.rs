//! `--where`: a test of one label or fact.

use std::cmp::Ordering;

use crate::{Host, SelectError};

/// The one fact that is a list, separated by spaces. A filter finds it equal to each of its members.
const ADDRESSES: &str = "addresses";

pub(crate) struct Filter<'a> {
    pub(crate) key: &'a str,
    test: Test<'a>,
}

enum Test<'a> {
    Equal(&'a str),
    NotEqual(&'a str),
    Compares(f64, fn(Ordering) -> bool),
}

pub fn check_filter(text: &str) -> Result<(), SelectError> {
    Filter::parse(text).map(drop)
}

/// No host passes a text that is not a filter.
pub fn passes_filter(text: &str, host: &Host) -> bool {
    Filter::parse(text).is_ok_and(|filter| filter.passes(host))
}

impl<'a> Filter<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self, SelectError> {
        let bad = || SelectError::BadFilter(text.into());
        let (key, rest) = text.split_at(text.find(['=', '!', '<', '>']).ok_or_else(bad)?);
        let (operator, value) =
            rest.split_at(1 + usize::from(!rest.starts_with('=') && rest[1..].starts_with('=')));
        let number = || value.trim().parse().ok().filter(|it: &f64| it.is_finite()).ok_or_else(bad);
        let test = match operator {
            "=" => Test::Equal(value.trim()),
            "!=" => Test::NotEqual(value.trim()),
            "<" => Test::Compares(number()?, Ordering::is_lt),
            "<=" => Test::Compares(number()?, Ordering::is_le),
            ">" => Test::Compares(number()?, Ordering::is_gt),
            ">=" => Test::Compares(number()?, Ordering::is_ge),
            _ => return Err(bad()),
        };
        Ok(Self { key: key.trim(), test })
    }

    pub(crate) fn value_of<'h>(&self, host: &'h Host) -> Option<&'h String> {
        host.value(self.key)
    }

    /// A host that lacks the key never passes, so a mistyped one cannot choose every host.
    pub(crate) fn passes(&self, host: &Host) -> bool {
        let Some(found) = self.value_of(host) else { return false };
        let equals = |value: &str| {
            found == value || (self.key == ADDRESSES && found.split(' ').any(|it| it == value))
        };
        match self.test {
            Test::Equal(value) => equals(value),
            Test::NotEqual(value) => !equals(value),
            Test::Compares(value, holds) => {
                found.parse::<f64>().ok().and_then(|it| it.partial_cmp(&value)).is_some_and(holds)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_matched_and_numbers_are_compared() {
        let facts = [("cpus", "16"), ("os", "linux"), ("addresses", "::1 10.0.0.1"), ("a", "=b")];
        let host =
            Host { facts: facts.map(|(k, v)| (k.into(), v.into())).into(), ..Host::default() };
        let passes = |text| Filter::parse(text).map(|filter| filter.passes(&host));
        for yes in ["cpus>9", "cpus >= 16", "cpus<=16", "os!=bsd", "addresses=10.0.0.1", "a==b"] {
            assert_eq!(passes(yes), Ok(true), "{yes}");
        }
        for no in ["cpus<16", "os>1", "os!=linux", "so!=linux", "addresses!=::1", "os=lin"] {
            assert_eq!(passes(no), Ok(false), "{no}");
        }
        for bad in ["os", "os!", "os!é", "cpus>many", "cpus<NaN"] {
            assert!(passes(bad).is_err(), "{bad}");
        }
    }
}
