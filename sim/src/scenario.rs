//! What to simulate, and what came of it.

use std::time::Duration;

use covey_chunking::Layout;

use crate::world::World;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub layout: Layout,
    pub hosts: u32,
    /// Each host's link and the source's, in each direction.
    pub bytes_per_second: f64,
    /// One way, between any two machines.
    pub delay: Duration,
    /// How many hosts share a rack, if racks are labelled.
    pub rack_size: Option<u32>,
    /// The first hosts get one of these each.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Its link has this share of the usual rate.
    Slow(f64),
    /// It dies then, and its links are reset.
    Killed(Duration),
    /// It goes silent then, with its links open and no one told.
    Stalled(Duration),
    /// Every piece that it sends fails its hash.
    Lying,
    /// It joins only then.
    Late(Duration),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// When each host had the whole file and the seal.
    pub finished: Vec<Option<Duration>>,
    pub source_sent_bytes: u64,
    pub received_bytes: u64,
}

impl Scenario {
    /// Runs until every host that is not slow, killed or stalled has finished, or gives up
    /// after 100 times one copy and a minute.
    pub fn run(&self) -> Outcome {
        World::new(self).run(self.one_copy() * 100 + Duration::from_secs(60))
    }

    /// The time of one copy over one link, which nothing can beat.
    pub fn one_copy(&self) -> Duration {
        Duration::from_secs_f64(self.layout.size_bytes() as f64 / self.bytes_per_second)
    }

    /// When this share of the hosts without a fault had finished.
    pub fn percentile(&self, outcome: &Outcome, share: f64) -> Option<Duration> {
        let healthy = outcome.finished.iter().skip(self.faults.len());
        let mut times: Vec<_> = healthy.map(|time| time.unwrap_or(Duration::MAX)).collect();
        times.sort_unstable();
        let rank = (times.len() as f64 * share).ceil() as usize;
        times.get(rank.saturating_sub(1)).copied().filter(|&time| time != Duration::MAX)
    }
}
