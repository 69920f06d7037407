//! A host's processor and clock, and the faults that it has at present.

use std::time::Duration;

use covey_swarm::Time;
use covey_types::{HostId, Now};

use crate::fleet::context::Context;
use crate::fleet::scenario::HostFault;
use crate::fleet::schedule::Clock;

/// What each message costs a host that is [`HostFault::Slow`].
const SLOW_MESSAGE: Duration = Duration::from_millis(500);

pub(super) struct Machine {
    pub(super) host: HostId,
    pub(super) clock: Clock,
    /// What the host sends leaves only when its one core is free.
    pub(super) busy_until: Time,
    /// Counts the losses of power.
    pub(super) boots: u32,
    /// Each fault that has begun, with its end.
    faults: Vec<(HostFault, Time)>,
}

impl Machine {
    pub(super) fn new(host: HostId) -> Self {
        Self { host, clock: Clock::default(), busy_until: Time::ZERO, boots: 0, faults: Vec::new() }
    }

    pub(super) fn now(&self, cx: &Context) -> Now {
        self.clock.read(cx.schedule.now)
    }

    pub(super) fn spend(&mut self, cx: &Context, cost: Duration) {
        let cost = if self.suffers(cx, HostFault::Slow) { SLOW_MESSAGE } else { cost };
        self.busy_until = self.busy_until.max(cx.schedule.now) + cost;
    }

    pub(super) fn add_fault(&mut self, fault: HostFault, until: Time) {
        self.faults.push((fault, until));
    }

    pub(super) fn suffers(&self, cx: &Context, fault: HostFault) -> bool {
        cx.schedule.now < self.end_of(fault)
    }

    /// When the last fault of this kind ends, or has ended.
    pub(super) fn end_of(&self, fault: HostFault) -> Time {
        let ends = self.faults.iter().filter(|(kind, _)| *kind == fault).map(|&(_, until)| until);
        ends.max().unwrap_or_default()
    }
}
