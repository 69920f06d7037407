//! Links with bandwidth and delay.
//!
//! Each machine has an uplink and a downlink, both first come, first served. A connection sends a
//! segment at a time, so connections take turns, and its window keeps a slow receiver from holding
//! up the sender's others. There are no headers, no loss and no slow start.

use std::collections::VecDeque;
use std::time::Duration;

use covey_swarm::Time;

pub(crate) struct Network {
    ports: Vec<Port>,
    pub(crate) delay: Duration,
    pub(crate) segment_bytes: usize,
    window_segments: usize,
}

struct Port {
    bytes_per_second: f64,
    up_free: Time,
    down_free: Time,
}

/// One direction of one connection.
pub(crate) struct Flow {
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// When each segment in flight will be acknowledged.
    acks: VecDeque<Time>,
    last_arrival: Time,
}

impl Flow {
    pub(crate) fn new(from: usize, to: usize) -> Self {
        Self { from, to, acks: VecDeque::new(), last_arrival: Time::ZERO }
    }
}

impl Network {
    pub(crate) fn new(rates: Vec<f64>, delay: Duration, segment_bytes: usize) -> Self {
        let fastest = rates.iter().copied().fold(0.0, f64::max);
        let in_flight = fastest * 2.0 * delay.as_secs_f64() / segment_bytes as f64;
        let port = |bytes_per_second| Port {
            bytes_per_second,
            up_free: Time::ZERO,
            down_free: Time::ZERO,
        };
        let ports = rates.into_iter().map(port).collect();
        Self { ports, delay, segment_bytes, window_segments: 2 + in_flight.ceil() as usize }
    }

    /// When the flow's window next has room, if it has none now.
    pub(crate) fn blocked_until(&self, now: Time, flow: &mut Flow) -> Option<Time> {
        while flow.acks.pop_front_if(|ack| *ack <= now).is_some() {}
        flow.acks.front().copied().filter(|_| flow.acks.len() >= self.window_segments)
    }

    /// Queues a segment at the sender, and says when it will have left.
    pub(crate) fn send(&mut self, now: Time, flow: &Flow, bytes: usize) -> Time {
        let port = &mut self.ports[flow.from];
        port.up_free = port.up_free.max(now) + port.time_for(bytes);
        port.up_free
    }

    /// Queues a segment that has just left its sender, and says when it will have arrived.
    pub(crate) fn carry(&mut self, now: Time, flow: &mut Flow, bytes: usize) -> Time {
        // Packets are smaller than segments, so the first reached the downlink as sending began.
        let began = now.saturating_sub(self.ports[flow.from].time_for(bytes));
        let port = &mut self.ports[flow.to];
        port.down_free = port.down_free.max(began) + port.time_for(bytes);
        flow.last_arrival = flow.last_arrival.max(port.down_free.max(now) + self.delay);
        flow.acks.push_back(flow.last_arrival + self.delay);
        flow.last_arrival
    }

    /// When a small message arrives, behind whatever the flow has already sent.
    pub(crate) fn signal(&self, now: Time, flow: &Flow) -> Time {
        flow.last_arrival.max(now + self.delay)
    }
}

impl Port {
    fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((bytes as f64 * 1e9 / self.bytes_per_second) as u64)
    }
}
