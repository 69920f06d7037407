//! How fast a job may go through its hosts.

use std::fmt;
use std::str::FromStr;

use covey_types::{UnitError, format_duration, parse_duration};
use serde::{Deserialize, Serialize};

const MAX_BATCHES: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    /// At most this many hosts run at once.
    pub fanout: Option<u32>,
    /// The sizes of successive waves. The last repeats.
    pub batch: Vec<Amount>,
    pub pause: Option<Pause>,
    /// No more hosts start once more than this many of the started ones are not `ok`.
    pub max_errors: Option<Amount>,
    /// No host takes the place of an offline one in an earlier wave.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fixed_waves: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PaceError {
    #[error("the fanout must be at least 1")]
    ZeroFanout,
    #[error("a batch cannot be of no hosts")]
    EmptyBatch,
    #[error("give at most {MAX_BATCHES} batch sizes; the last repeats")]
    TooManyBatches,
    #[error("a pause comes between batches, so it needs batch sizes")]
    PauseWithoutBatches,
    #[error("`{0}` is not a number of hosts, or a share up to 100%")]
    BadAmount(String),
    #[error("{0}; or write `confirm`")]
    BadPause(UnitError),
}

impl Pace {
    /// Checks what a user gave, and fills in what that implies.
    pub fn validated(mut self) -> Result<Self, PaceError> {
        if self.fanout == Some(0) {
            return Err(PaceError::ZeroFanout);
        }
        if self.batch.iter().any(|size| size.of(1) == 0.0) {
            return Err(PaceError::EmptyBatch);
        }
        if self.batch.len() > MAX_BATCHES {
            return Err(PaceError::TooManyBatches);
        }
        if self.batch.is_empty() && self.pause.is_some() {
            return Err(PaceError::PauseWithoutBatches);
        }
        if !self.batch.is_empty() {
            self.max_errors.get_or_insert(Amount::Hosts(0));
        }
        Ok(self)
    }

    /// Whether some hosts may have to wait for others.
    pub fn takes_turns(&self) -> bool {
        self.fanout.is_some() || !self.batch.is_empty()
    }
}

/// A number of hosts, or a share of them. In JSON it is `3`, `"3"` or `"10%"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Scalar", into = "String")]
pub enum Amount {
    Hosts(u32),
    Percent(f64),
}

impl Amount {
    /// The number of hosts that this stands for, out of `hosts`.
    pub fn of(self, hosts: u32) -> f64 {
        match self {
            Self::Hosts(count) => count.into(),
            // Rounded, so that 1.1% of 1,000 is 11 and not a hair more.
            Self::Percent(percent) => (percent * f64::from(hosts) * 1e4).round() / 1e6,
        }
    }
}

impl FromStr for Amount {
    type Err = PaceError;

    fn from_str(text: &str) -> Result<Self, PaceError> {
        let amount = match text.trim().strip_suffix('%') {
            Some(share) => {
                share.parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent)
            }
            None => text.trim().parse().ok().map(Self::Hosts),
        };
        amount.ok_or_else(|| PaceError::BadAmount(text.into()))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosts(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// What comes between two waves. In JSON it is seconds, a time like `"5m"`, or `"confirm"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Scalar", into = "String")]
pub enum Pause {
    Ms(u64),
    Confirm,
}

impl FromStr for Pause {
    type Err = PaceError;

    fn from_str(text: &str) -> Result<Self, PaceError> {
        if text == "confirm" {
            return Ok(Self::Confirm);
        }
        let time = parse_duration(text).map_err(PaceError::BadPause)?;
        Ok(Self::Ms((time.as_secs_f64() * 1000.0).round() as u64))
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ms(ms) => f.write_str(&format_duration(*ms)),
            Self::Confirm => f.write_str("confirm"),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
enum Scalar {
    Number(f64),
    Text(String),
}

macro_rules! as_text {
    ($($kind:ty),*) => {$(
        impl TryFrom<Scalar> for $kind {
            type Error = PaceError;

            fn try_from(scalar: Scalar) -> Result<Self, PaceError> {
                match scalar {
                    Scalar::Number(number) => number.to_string().parse(),
                    Scalar::Text(text) => text.parse(),
                }
            }
        }

        impl From<$kind> for String {
            fn from(value: $kind) -> Self {
                value.to_string()
            }
        }
    )*};
}

as_text!(Amount, Pause);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pace_reads_as_people_write_it_and_as_it_is_stored() {
        let pace: Pace = serde_json::from_str(r#"{"batch":[1,"1.1%"],"pause":1.001}"#).unwrap();
        let pace = pace.validated().unwrap();
        assert_eq!((pace.batch[1].of(1000), pace.pause), (11.0, Some(Pause::Ms(1001))));
        assert_eq!(pace.max_errors, Some(Amount::Hosts(0)));
        assert_eq!(serde_json::from_value::<Pace>(serde_json::json!(pace)).unwrap(), pace);
        for bad in ["", "-1", "1.5", "101%", "NaN%", "%"] {
            assert!(bad.parse::<Amount>().is_err(), "{bad}");
        }
    }
}
