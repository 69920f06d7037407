//! Events in order of time, and of scheduling where times are equal.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use covey_swarm::Time;

pub(crate) struct Queue<E> {
    /// Nanoseconds, a serial number, and a place in `events`. Small keys keep the heap quick.
    order: BinaryHeap<Reverse<(u64, u64, usize)>>,
    events: Vec<Option<E>>,
    vacant: Vec<usize>,
    serial: u64,
}

impl<E> Queue<E> {
    pub(crate) fn new() -> Self {
        Self { order: BinaryHeap::new(), events: Vec::new(), vacant: Vec::new(), serial: 0 }
    }

    pub(crate) fn push(&mut self, at: Time, event: E) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.events.push(None);
            self.events.len() - 1
        });
        self.events[place] = Some(event);
        self.serial += 1;
        self.order.push(Reverse((at.as_nanos() as u64, self.serial, place)));
    }

    pub(crate) fn pop_until(&mut self, limit: Time) -> Option<(Time, E)> {
        self.order.peek().filter(|Reverse((nanos, ..))| Time::from_nanos(*nanos) <= limit)?;
        let Reverse((nanos, _, place)) = self.order.pop()?;
        self.vacant.push(place);
        Some((Time::from_nanos(nanos), self.events[place].take()?))
    }
}
