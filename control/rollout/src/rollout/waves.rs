//! How many more hosts a job's [`Pace`] lets start.
//!
//! Waves follow from the count of started hosts alone, so a restarted master finds its place again.

use covey_spec::{Pace, Pause};
use covey_types::MonoTime;

pub(super) struct Waves {
    pace: Pace,
    total: u32,
    pub(super) started: u32,
    not_ok: u32,
    /// How many waves have opened, and how many hosts they hold together.
    opened: usize,
    allowed: u32,
    /// When the present pause ends, which is never for one that waits for a person.
    pub(super) paused_until: Option<MonoTime>,
}

impl Waves {
    pub(super) fn new(pace: Pace, total: u32) -> Self {
        let mut waves =
            Self { pace, total, started: 0, not_ok: 0, opened: 0, allowed: 0, paused_until: None };
        waves.open_next();
        waves
    }

    pub(super) fn pause(&self) -> Option<Pause> {
        self.paused_until.and(self.pace.pause)
    }

    pub(super) fn count_started(&mut self, hosts: u32) {
        self.started += hosts;
        while self.started > self.allowed {
            self.open_next();
        }
    }

    /// Where waves are fixed, the hosts before the first that waits have had their turn. No host may be running.
    pub(super) fn skip_to(&mut self, first: u32) {
        if self.pace.fixed_waves {
            self.count_started(first.saturating_sub(self.started));
        }
    }

    /// The index, in the order of starting, of the first host that may not start yet.
    pub(super) fn end(&self) -> u32 {
        if self.pace.fixed_waves { self.allowed } else { u32::MAX }
    }

    pub(super) fn count_not_ok(&mut self) {
        self.not_ok += 1;
    }

    /// Why no more hosts may start, if there have been too many errors.
    pub(super) fn too_many_errors(&self) -> Option<String> {
        let Self { not_ok, started, .. } = *self;
        let limit = self.pace.max_errors.filter(|limit| f64::from(not_ok) > limit.of(started))?;
        Some(format!(
            "the rollout stopped with {not_ok} of {started} started not ok, and --max-errors is {limit}"
        ))
    }

    /// Whether every host of the last wave that was opened has ended.
    pub(super) fn has_ended(&self, running: usize) -> bool {
        running == 0 && self.started == self.allowed
    }

    /// Opens the next wave if that is due, and returns how many hosts may start now.
    pub(super) fn room(&mut self, now: MonoTime, running: usize) -> usize {
        if self.has_ended(running) {
            let until = self.paused_until.get_or_insert(match self.pace.pause {
                Some(Pause::Ms(ms)) => now.plus_ms(ms),
                Some(Pause::Confirm) => MonoTime::NEVER,
                None => now,
            });
            if now >= *until {
                self.open_next();
            }
        }
        let fanout = self.pace.fanout.map_or(usize::MAX, |fanout| fanout as usize);
        fanout.saturating_sub(running).min((self.allowed - self.started) as usize)
    }

    pub(super) fn open_next(&mut self) {
        let size = self.pace.batch.get(self.opened).or(self.pace.batch.last());
        let size = size.map_or(u32::MAX, |size| size.of(self.total).ceil() as u32);
        self.allowed = self.allowed.saturating_add(size.max(1));
        self.opened += 1;
        self.paused_until = None;
    }
}
