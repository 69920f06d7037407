//! Amounts of what hosts offer and tasks ask for.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use covey_types::{format_size, parse_size};
use serde::{Deserialize, Serialize};

/// With these limits, an offer fits one fact.
const MAX_CPUS: f64 = 100_000.0;
const MAX_MEMORY_BYTES: u64 = 1 << 50;
const MAX_UNITS: u32 = 4096;
const MAX_NAMED: usize = 8;
const MAX_NAME_BYTES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub millicpus: u64,
    pub memory_bytes: u64,
    /// Whole units of anything else, such as `gpu`.
    pub named: BTreeMap<String, u32>,
}

/// What a host says that workloads may have. It is sent as the fact [`Offer::FACT`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub resources: Resources,
    /// The host has no cgroups that its agent may use.
    pub cannot_limit_memory: bool,
    pub cannot_sandbox: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResourceError {
    #[error("`{0}` is not like cpus=4, memory=8GB or gpu=2")]
    Syntax(String),
    #[error("`{0}` is not a number of CPUs, like 2 or 0.5")]
    Cpus(String),
    #[error("`{0}` is not an amount of memory, like 512MB")]
    Memory(String),
    #[error("`{0}` is not a whole number up to {MAX_UNITS}")]
    Units(String),
    #[error(
        "`{0}` is not a resource's name: use up to {MAX_NAME_BYTES} small letters, digits and `_`"
    )]
    Name(String),
    #[error("there can be {MAX_NAMED} named resources")]
    TooMany,
}

impl Resources {
    /// `name` is `cpus`, `memory`, or that of a named resource.
    pub fn set(&mut self, name: &str, amount: &str) -> Result<(), ResourceError> {
        match name {
            "cpus" => {
                let cpus = amount.parse().ok().filter(|cpus| (0.0..=MAX_CPUS).contains(cpus));
                let cpus: f64 = cpus.ok_or_else(|| ResourceError::Cpus(amount.into()))?;
                self.millicpus = (cpus * 1000.0).round() as u64;
            }
            "memory" => {
                let bytes = parse_size(amount).ok().filter(|&bytes| bytes <= MAX_MEMORY_BYTES);
                self.memory_bytes = bytes.ok_or_else(|| ResourceError::Memory(amount.into()))?;
            }
            _ => {
                let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
                if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_plain) {
                    return Err(ResourceError::Name(name.into()));
                }
                let units = amount.parse().ok().filter(|&units| units <= MAX_UNITS);
                self.named
                    .insert(name.into(), units.ok_or_else(|| ResourceError::Units(amount.into()))?);
            }
        }
        if self.named.len() > MAX_NAMED { Err(ResourceError::TooMany) } else { Ok(()) }
    }

    /// Like [`Self::set`], for `NAME=AMOUNT`.
    pub fn assign(&mut self, text: &str) -> Result<(), ResourceError> {
        let (name, amount) =
            text.split_once('=').ok_or_else(|| ResourceError::Syntax(text.into()))?;
        self.set(name, amount)
    }

    pub fn units(&self, name: &str) -> u32 {
        self.named.get(name).copied().unwrap_or(0)
    }

    pub fn cpus(&self) -> f64 {
        self.millicpus as f64 / 1000.0
    }

    pub fn add(&mut self, other: &Self) {
        self.millicpus += other.millicpus;
        self.memory_bytes = self.memory_bytes.saturating_add(other.memory_bytes);
        for (name, units) in &other.named {
            let own = self.named.entry(name.clone()).or_default();
            *own = own.saturating_add(*units);
        }
    }

    /// What this has beyond `other`, and none where it has less.
    pub fn beyond(&self, other: &Self) -> Self {
        let named = self
            .named
            .iter()
            .map(|(name, units)| (name.clone(), units.saturating_sub(other.units(name))));
        Self {
            millicpus: self.millicpus.saturating_sub(other.millicpus),
            memory_bytes: self.memory_bytes.saturating_sub(other.memory_bytes),
            named: named.collect(),
        }
    }

    /// The largest share that this is of any one resource of `whole`.
    pub fn dominant_share(&self, whole: &Self) -> f64 {
        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let named =
            self.named.iter().map(|(name, &units)| share(units.into(), whole.units(name).into()));
        named.fold(
            share(self.millicpus, whole.millicpus)
                .max(share(self.memory_bytes, whole.memory_bytes)),
            f64::max,
        )
    }

    pub fn times(&self, count: u32) -> Self {
        Self {
            millicpus: self.millicpus * u64::from(count),
            memory_bytes: self.memory_bytes.saturating_mul(count.into()),
            named: self
                .named
                .iter()
                .map(|(name, units)| (name.clone(), units.saturating_mul(count)))
                .collect(),
        }
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.millicpus <= other.millicpus
            && self.memory_bytes <= other.memory_bytes
            && self.named.iter().all(|(name, &units)| units <= other.units(name))
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} CPUs, {} of memory", self.cpus(), format_size(self.memory_bytes))?;
        self.named.iter().try_for_each(|(name, units)| write!(f, ", {units} {name}"))
    }
}

impl Offer {
    pub const FACT: &str = "offers";
    /// The fact that says why a host cannot make a sandbox.
    pub const NO_SANDBOX_FACT: &str = "no_sandbox";
    const NO_LIMITS: &str = "no-cgroups";
    const NO_SANDBOX: &str = "no-sandbox";
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cpus={} memory={}", self.resources.cpus(), self.resources.memory_bytes)?;
        self.resources.named.iter().try_for_each(|(name, units)| write!(f, " {name}={units}"))?;
        let lacks =
            [(self.cannot_limit_memory, Self::NO_LIMITS), (self.cannot_sandbox, Self::NO_SANDBOX)];
        lacks.iter().filter(|it| it.0).try_for_each(|(_, word)| write!(f, " {word}"))
    }
}

impl FromStr for Offer {
    type Err = ResourceError;

    /// A word with no `=` that is not known is from a newer version, and is ignored.
    fn from_str(text: &str) -> Result<Self, ResourceError> {
        let mut resources = Resources::default();
        text.split(' ')
            .filter(|word| word.contains('='))
            .try_for_each(|word| resources.assign(word))?;
        Ok(Self {
            resources,
            cannot_limit_memory: text.split(' ').any(|word| word == Self::NO_LIMITS),
            cannot_sandbox: text.split(' ').any(|word| word == Self::NO_SANDBOX),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_read_as_it_was_written() {
        let text = "cpus=2.5 memory=8000000001 gpu=2 no-cgroups no-sandbox";
        assert_eq!(text.parse::<Offer>().unwrap().to_string(), text);
        for bad in ["cpus=-1", "cpus=NaN", "memory=lots", "gpu=0.5", "GPU=1"] {
            assert!(bad.parse::<Offer>().is_err(), "{bad}");
        }
    }
}
