//! How much of its request an instance is expected to need. The rest can be lent to the lower bands.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

use crate::Resources;

/// Amounts of the two resources whose use is measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub millicpus: u64,
    pub memory_bytes: u64,
}

/// What a host has measured of an instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// For each task, in the order of their names: its mean CPU over a minute, and its most memory since the last report.
    pub tasks: Vec<Load>,
    /// What the lower bands must leave to it.
    pub reserved: Load,
}

#[derive(Clone, Copy, Debug)]
pub struct Reclaiming {
    /// A new instance keeps its whole request for this long. The gap to its target then halves in each such time.
    pub after_ms: u64,
    /// The target is the usage, and this share of it more.
    pub cpu_margin: f64,
    pub memory_margin: f64,
}

/// An instance's reservation. It starts at the request, decays toward the usage plus a margin, and rises with usage at once.
#[derive(Clone, Debug)]
pub struct Estimator {
    settings: Reclaiming,
    request: Load,
    reserved: Load,
    age_ms: u64,
}

impl Default for Reclaiming {
    fn default() -> Self {
        Self { after_ms: 300_000, cpu_margin: 0.1, memory_margin: 0.1 }
    }
}

impl Estimator {
    pub fn new(settings: Reclaiming, request: Load) -> Self {
        Self { settings, request, reserved: request, age_ms: 0 }
    }

    pub fn reserved(&self) -> Load {
        self.reserved
    }

    /// Takes what has been used in the time since the last call.
    pub fn note(&mut self, elapsed_ms: u64, used: Load) {
        let Reclaiming { after_ms, cpu_margin, memory_margin } = self.settings;
        self.age_ms += elapsed_ms;
        let decaying_ms = self.age_ms.saturating_sub(after_ms).min(elapsed_ms);
        let kept = 0.5_f64.powf(decaying_ms as f64 / after_ms.max(1) as f64);
        let next = |reserved: u64, used: u64, margin: f64, request: u64| {
            let target = ((used as f64 * (1.0 + margin)) as u64).min(request);
            target + (reserved.saturating_sub(target) as f64 * kept) as u64
        };
        let (reserved, request) = (self.reserved, self.request);
        self.reserved = Load {
            millicpus: next(reserved.millicpus, used.millicpus, cpu_margin, request.millicpus),
            memory_bytes: next(
                reserved.memory_bytes,
                used.memory_bytes,
                memory_margin,
                request.memory_bytes,
            ),
        };
    }
}

impl Load {
    pub fn of(resources: &Resources) -> Self {
        Self { millicpus: resources.millicpus, memory_bytes: resources.memory_bytes }
    }

    /// Applies `combine` to each resource.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            millicpus: combine(self.millicpus, other.millicpus),
            memory_bytes: combine(self.memory_bytes, other.memory_bytes),
        }
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |sum, load| sum.zip(load, u64::saturating_add))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_waits_then_decays_and_rises_at_once_but_never_past_the_request() {
        let load = |amount| Load { millicpus: amount, memory_bytes: amount };
        let settings = Reclaiming { after_ms: 10, cpu_margin: 1.0, memory_margin: 1.0 };
        let mut estimator = Estimator::new(settings, load(1000));
        let reserved = [100, 100, 100, 400, 100, 900].map(|used| {
            estimator.note(10, load(used));
            estimator.reserved()
        });
        assert_eq!(reserved, [1000, 600, 400, 800, 500, 1000].map(load));
    }
}
