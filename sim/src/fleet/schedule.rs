//! Simulated time, the events that are to come, and the one source of chance.

use std::time::Duration;

use covey_swarm::Time;
use covey_types::{HostId, MonoTime, Now, Timestamp};

use super::host::HostEvent;
use super::masters::{LeaderEvent, Term};
use super::network::Arrival;
use super::scenario::LeaderFault;
use super::users::UserEvent;
use crate::queue::Queue;

/// The true wall time at which a simulation starts.
const EPOCH_MS: u64 = 1 << 40;

#[derive(Debug)]
pub(super) enum Event {
    Arrival(Arrival),
    /// A host looks for an upstream, or for a better one.
    Dial(HostId),
    Host(HostId, HostEvent),
    Leader(Term, LeaderEvent),
    LeaderFault {
        fault: LeaderFault,
        until: Time,
    },
    /// A master wins an election, if none leads. Its wall clock is ahead by `skew_ms`.
    Election {
        skew_ms: i64,
    },
    User(UserEvent),
    /// The publisher acts, and fetches and installs go on. The time is that at which requests could begin.
    Release(Time),
    CopiesLost(HostId),
    /// The deployer acts. The time is that at which requests could begin.
    Deploy(Time),
}

pub(super) struct Schedule {
    pub(super) now: Time,
    pub(super) rng: fastrand::Rng,
    queue: Queue<Event>,
}

impl Schedule {
    pub(super) fn new(seed: u64) -> Self {
        Self { now: Time::ZERO, rng: fastrand::Rng::with_seed(seed), queue: Queue::new() }
    }

    pub(super) fn at(&mut self, time: Time, event: Event) {
        self.queue.push(time.max(self.now), event);
    }

    pub(super) fn after(&mut self, delay: Duration, event: Event) {
        self.queue.push(self.now + delay, event);
    }

    /// Moves time on to the next event and returns that, or else moves it on to `limit`.
    pub(super) fn next_until(&mut self, limit: Time) -> Option<Event> {
        let next = self.queue.pop_until(limit);
        self.now = next.as_ref().map_or(limit, |(time, _)| *time);
        next.map(|(_, event)| event)
    }

    pub(super) fn up_to(&mut self, limit: Duration) -> Duration {
        limit.mul_f64(self.rng.f64())
    }

    /// From half of `mean` to one and a half times it.
    pub(super) fn around(&mut self, mean: Duration) -> Duration {
        mean / 2 + self.up_to(mean)
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }
}

/// The two clocks of one process.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Clock {
    /// How far the machine's wall clock is ahead.
    pub(super) skew_ms: i64,
    steady_skew_ms: i64,
}

impl Clock {
    /// A process's steady clock starts at its machine's wall time, and ignores later changes of that.
    pub(super) fn start(skew_ms: i64) -> Self {
        Self { skew_ms, steady_skew_ms: skew_ms }
    }

    pub(super) fn read(self, now: Time) -> Now {
        let true_ms = EPOCH_MS + now.as_millis() as u64;
        Now {
            wall: Timestamp::from_ms(true_ms.saturating_add_signed(self.skew_ms)),
            steady: MonoTime::from_ms(true_ms.saturating_add_signed(self.steady_skew_ms)),
        }
    }

    /// When the steady clock reads `deadline`.
    pub(super) fn when(self, deadline: MonoTime) -> Time {
        let true_ms = deadline.as_ms().saturating_add_signed(-self.steady_skew_ms);
        Time::from_millis(true_ms.saturating_sub(EPOCH_MS))
    }
}

/// A driver's one timer. Like the real drivers', it is only ever brought forward.
#[derive(Default)]
pub(super) struct Alarm {
    set_for: Option<Time>,
}

impl Alarm {
    /// Returns whether an event must be scheduled for `time`.
    pub(super) fn set(&mut self, time: Time) -> bool {
        let is_sooner = self.set_for.is_none_or(|set_for| time < set_for);
        if is_sooner {
            self.set_for = Some(time);
        }
        is_sooner
    }

    /// Returns whether the timer is due, and then clears it.
    pub(super) fn take_due(&mut self, now: Time) -> bool {
        self.set_for.take_if(|set_for| *set_for <= now).is_some()
    }
}
