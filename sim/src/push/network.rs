//! Links with bandwidth and delay.
//!
//! Each machine has an uplink and a downlink, both first come, first served. A connection sends a
//! segment at a time, so connections take turns, and its window keeps a slow receiver from holding
//! up the sender's others. There are no headers, no loss and no slow start.

use std::collections::VecDeque;
use std::time::Duration;

use covey_swarm::Time;

pub(super) struct Network {
    ports: Vec<Port>,
    pub(super) segment_bytes: usize,
}

struct Port {
    bytes_per_second: f64,
    up_free: Time,
    down_free: Time,
}

/// One direction of one connection, from one port to another.
pub(super) struct Flow {
    from: usize,
    to: usize,
    pub(super) delay: Duration,
    window_segments: usize,
    /// When each segment in flight will be acknowledged.
    acks: VecDeque<Time>,
    last_arrival: Time,
}

impl Flow {
    /// When its window next has room, if it has none now.
    pub(super) fn blocked_until(&mut self, now: Time) -> Option<Time> {
        while self.acks.pop_front_if(|ack| *ack <= now).is_some() {}
        self.acks.front().copied().filter(|_| self.acks.len() >= self.window_segments)
    }

    /// When a small message arrives, behind whatever has already been sent.
    pub(super) fn signal(&self, now: Time) -> Time {
        self.last_arrival.max(now + self.delay)
    }
}

impl Network {
    pub(super) fn new(rates: Vec<f64>, segment_bytes: usize) -> Self {
        let port = |bytes_per_second| Port {
            bytes_per_second,
            up_free: Time::ZERO,
            down_free: Time::ZERO,
        };
        Self { ports: rates.into_iter().map(port).collect(), segment_bytes }
    }

    pub(super) fn flow(&self, from: usize, to: usize, delay: Duration) -> Flow {
        let rate = self.ports[from].bytes_per_second.min(self.ports[to].bytes_per_second);
        let in_flight = rate * 2.0 * delay.as_secs_f64() / self.segment_bytes as f64;
        let (window_segments, acks) = (2 + in_flight.ceil() as usize, VecDeque::new());
        Flow { from, to, delay, window_segments, acks, last_arrival: Time::ZERO }
    }

    /// Queues a segment at the sender, and says when it will have left.
    pub(super) fn send(&mut self, now: Time, flow: &Flow, bytes: usize) -> Time {
        let port = &mut self.ports[flow.from];
        port.up_free = port.up_free.max(now) + port.time_for(bytes);
        port.up_free
    }

    /// Queues a segment that has just left its sender, and says when it will have arrived.
    pub(super) fn carry(&mut self, now: Time, flow: &mut Flow, bytes: usize) -> Time {
        // Packets are smaller than segments, so the first reached the downlink as sending began.
        let began = now.saturating_sub(self.ports[flow.from].time_for(bytes));
        let port = &mut self.ports[flow.to];
        port.down_free = port.down_free.max(began) + port.time_for(bytes);
        flow.last_arrival = flow.last_arrival.max(port.down_free.max(now) + flow.delay);
        flow.acks.push_back(flow.last_arrival + flow.delay);
        flow.last_arrival
    }
}

impl Port {
    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((bytes as f64 * 1e9 / self.bytes_per_second) as u64)
    }
}
