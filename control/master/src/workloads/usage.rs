//! What users are told of use: hosts' capacity, and what a task might ask for.

use covey_api_types::{Amounts, Capacity, Suggestion};
use covey_scheduler::{Ledger, Totals};
use covey_types::{HostId, Timestamp};
use covey_workload::{InstanceSpec, Load};

use super::instances::Instances;
use crate::store::UsageDay;
use crate::text::rfc3339;

const DAY_MS: u64 = 86_400_000;
/// A week has each weekday's load.
const DAYS_KEPT: usize = 7;
/// A peak is stored anew once it has grown by this fraction.
const GROWTH_TO_STORE: u64 = 20;
/// A suggestion is this fraction more than the peak. The measure of memory leaves out the page cache, which needs room too.
const HEADROOM: u64 = 4;
const CACHE_BYTES: u64 = 16_000_000;
const CPU_STEP_MILLIS: u64 = 10;
const MEMORY_STEP_BYTES: u64 = 1_000_000;

/// Returns whether the history should be stored again.
pub(super) fn record(days: &mut Vec<UsageDay>, now: Timestamp, task: &str, used: Load) -> bool {
    if days.last().is_none_or(|day| now >= day.began_at.plus_ms(DAY_MS)) {
        days.push(UsageDay { began_at: now, peaks: Default::default() });
        days.drain(..days.len().saturating_sub(DAYS_KEPT));
    }
    let Some(today) = days.last_mut() else { return false };
    let peak = today.peaks.entry(task.into()).or_default();
    let grown = peak.zip(used, |peak, used| {
        if used.saturating_sub(peak) > peak / GROWTH_TO_STORE { used } else { peak }
    });
    std::mem::replace(peak, grown) != grown
}

pub(super) fn suggest(days: &[UsageDay], spec: &InstanceSpec) -> Vec<Suggestion> {
    let with_headroom = |amount: u64, step: u64| {
        amount.saturating_add(amount / HEADROOM).div_ceil(step).max(1).saturating_mul(step)
    };
    let suggestions = spec.tasks.iter().filter_map(|(name, task)| {
        let measured = || days.iter().filter_map(|day| Some((day.began_at, *day.peaks.get(name)?)));
        let peak =
            measured().map(|(_, peak)| peak).reduce(|one, other| one.zip(other, u64::max))?;
        Some(Suggestion {
            task: name.clone(),
            requested: amounts(Load::of(&task.resources)),
            peak: amounts(peak),
            since: rfc3339(measured().next()?.0),
            suggested: amounts(Load {
                millicpus: with_headroom(peak.millicpus, CPU_STEP_MILLIS),
                memory_bytes: with_headroom(
                    peak.memory_bytes.saturating_add(CACHE_BYTES),
                    MEMORY_STEP_BYTES,
                ),
            }),
        })
    });
    suggestions.collect()
}

/// `None` if there are no hosts.
pub(super) fn capacity<'a>(
    instances: &Instances,
    hosts: impl Iterator<Item = (HostId, &'a Ledger)>,
) -> Option<Capacity> {
    let figures = hosts.map(|(host, ledger)| {
        let Totals { requested, reclaimed, lent } = ledger.totals();
        let used = instances.on(host).map(|it| it.used).sum();
        [Load::of(&ledger.offer().resources), requested, used, reclaimed, lent]
    });
    let sums = figures.reduce(|sums, more| {
        std::array::from_fn(|at| sums[at].zip(more[at], u64::saturating_add))
    })?;
    let [offered, requested, used, reclaimed, lent] = sums.map(amounts);
    Some(Capacity { offered, requested, used, reclaimed, lent })
}

pub(super) fn amounts(load: Load) -> Amounts {
    Amounts { cpus: load.millicpus as f64 / 1000.0, memory_bytes: load.memory_bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggestion_is_the_last_weeks_peak_with_headroom() {
        let file = "name = 'w'\nhosts = 'h'\ntask.a.command = 'x'";
        let spec = covey_workload::parse_file(file, &Default::default()).unwrap().spec.instance;
        let mut days = Vec::new();
        let suggested =
            [4000, 800, 0, 0, 0, 0, 0, 0].into_iter().zip(0..).map(|(millicpus, day)| {
                let used = Load { millicpus, memory_bytes: 64_000_000 };
                assert!(record(&mut days, Timestamp::default().plus_ms(day * DAY_MS), "a", used));
                assert!(!record(&mut days, Timestamp::default().plus_ms(day * DAY_MS), "a", used));
                suggest(&days, &spec)[0].suggested
            });
        let expected = [5.0, 1.0].map(|cpus| Amounts { cpus, memory_bytes: 100_000_000 });
        assert_eq!(Vec::from_iter(suggested.skip(6)), expected);
    }
}
