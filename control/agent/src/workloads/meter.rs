//! Turns the samples of one instance into its usage and its reservation, and says when the master should hear of them.

use covey_types::MonoTime;
use covey_workload::{Estimator, Load, Reclaiming, Usage};

use super::protocol::TaskSample;

/// Over a shorter time, the use of a CPU is mostly noise.
const MIN_INTERVAL_MS: u64 = 1000;
const CPU_MEAN_MS: u64 = 60_000;
/// An instance is reported at most this often, and first at this age, unless its reservation of memory has risen.
const REPORT_EVERY_MS: u64 = 5000;
/// A change is reported if it is more than this fraction, and more than these amounts.
const NOTABLE_FRACTION: u64 = 10;
const NOTABLE: Load = Load { millicpus: 20, memory_bytes: 4_000_000 };

pub(super) struct Meter {
    estimator: Estimator,
    /// Nothing is lent of a preemptible instance's request.
    is_lending: bool,
    request: Load,
    began_at: MonoTime,
    sampled_at: MonoTime,
    tasks: Vec<TaskMeter>,
    /// What the master was last told, and when.
    reported: Option<Usage>,
    reported_at: MonoTime,
}

#[derive(Clone, Default)]
struct TaskMeter {
    cpu_us: u64,
    mean_millicpus: f64,
    memory_bytes: u64,
    /// Since the last report.
    peak_bytes: u64,
}

impl Meter {
    pub(super) fn new(
        settings: Reclaiming,
        request: Load,
        is_lending: bool,
        now: MonoTime,
        first: &[TaskSample],
    ) -> Self {
        Self {
            estimator: Estimator::new(settings, request),
            is_lending,
            request,
            began_at: now,
            sampled_at: now,
            tasks: first
                .iter()
                .map(|it| TaskMeter { cpu_us: it.cpu_us, ..TaskMeter::default() })
                .collect(),
            reported: None,
            reported_at: now,
        }
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.tasks.iter().map(|it| it.memory_bytes).sum()
    }

    /// `samples` has one for each task.
    pub(super) fn note(&mut self, now: MonoTime, samples: &[TaskSample]) {
        let elapsed_ms = Some(now.ms_since(self.sampled_at)).filter(|&ms| ms >= MIN_INTERVAL_MS);
        let mut millicpus = 0;
        for (task, sample) in self.tasks.iter_mut().zip(samples) {
            (task.memory_bytes, task.peak_bytes) =
                (sample.memory_bytes, task.peak_bytes.max(sample.memory_bytes));
            let Some(elapsed_ms) = elapsed_ms else { continue };
            // A task that has restarted counts from zero again.
            let used = sample.cpu_us.checked_sub(task.cpu_us).unwrap_or(sample.cpu_us) / elapsed_ms;
            let weight = elapsed_ms as f64
                / now.ms_since(self.began_at).min(CPU_MEAN_MS).max(elapsed_ms) as f64;
            task.mean_millicpus += weight * (used as f64 - task.mean_millicpus);
            task.cpu_us = sample.cpu_us;
            millicpus += used;
        }
        self.estimator
            .note(elapsed_ms.unwrap_or(0), Load { millicpus, memory_bytes: self.memory_bytes() });
        if elapsed_ms.is_some() {
            self.sampled_at = now;
        }
    }

    /// The master has lost what it was told.
    pub(super) fn forget_report(&mut self) {
        self.reported = None;
    }

    /// Returns the usage if the master should hear of it now.
    pub(super) fn take_report(&mut self, now: MonoTime) -> Option<Usage> {
        let load = |it: &TaskMeter| Load {
            millicpus: it.mean_millicpus as u64,
            memory_bytes: it.peak_bytes,
        };
        let tasks = Vec::from_iter(self.tasks.iter().map(load));
        let reserved = if self.is_lending {
            self.estimator.reserved()
        } else {
            Load {
                memory_bytes: self.request.memory_bytes.max(self.memory_bytes()),
                ..self.request
            }
        };
        let last_reserved = self.reported.as_ref().map_or(self.request, |it| it.reserved);
        let has_risen = reserved.memory_bytes > last_reserved.memory_bytes
            && differs(last_reserved, Load { millicpus: last_reserved.millicpus, ..reserved });
        let has_changed = self.reported.as_ref().is_none_or(|last| {
            differs(last.reserved, reserved)
                || last.tasks.iter().zip(&tasks).any(|(&old, &new)| differs(old, new))
        });
        let is_due = has_changed && now >= self.reported_at.plus_ms(REPORT_EVERY_MS);
        if !has_risen && !is_due {
            return None;
        }
        self.tasks.iter_mut().for_each(|it| it.peak_bytes = it.memory_bytes);
        self.reported_at = now;
        Some(self.reported.insert(Usage { tasks, reserved }).clone())
    }
}

fn differs(old: Load, new: Load) -> bool {
    let least = old.zip(NOTABLE, |old, notable| (old / NOTABLE_FRACTION).max(notable));
    old.zip(new, u64::abs_diff).zip(least, u64::saturating_sub) != Load::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_instance_falls_silent_and_a_rise_in_its_memory_is_reported_at_once() {
        let request = Load { millicpus: 2000, memory_bytes: 1_000_000_000 };
        let mut meter = Meter::new(
            Reclaiming::default(),
            request,
            true,
            MonoTime::ZERO,
            &[TaskSample::default()],
        );
        let mut sample = |ms: u64, memory_bytes| {
            meter
                .note(MonoTime::ZERO.plus_ms(ms), &[TaskSample { cpu_us: ms * 500, memory_bytes }]);
            meter.take_report(MonoTime::ZERO.plus_ms(ms))
        };
        let reports = Vec::from_iter(
            (1..7200).filter_map(|second| Some((second, sample(second * 1000, 100_000_000)?))),
        );
        let (last_second, last) = reports.last().unwrap();
        assert!(*last_second < 3600 && reports.len() < 40);
        assert_eq!(last.tasks, [Load { millicpus: 500, memory_bytes: 100_000_000 }]);
        assert!(
            (550..700).contains(&last.reserved.millicpus)
                && last.reserved.memory_bytes < 150_000_000
        );
        assert!(sample(7_199_050, 400_000_000).unwrap().reserved.memory_bytes > 400_000_000);
        assert_eq!(
            sample(7_199_100, 990_000_000).unwrap().reserved.memory_bytes,
            request.memory_bytes
        );
    }
}
