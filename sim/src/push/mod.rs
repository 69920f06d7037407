//! One push: what to simulate, and what came of it.

mod bridges;
mod hosts;
mod network;
mod world;

use std::time::Duration;

use covey_chunking::Layout;

use self::world::World;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub layout: Layout,
    pub hosts: u32,
    /// Each host's link, in each direction.
    pub bytes_per_second: f64,
    /// The link of the source and of each relay, in each direction.
    pub source_bytes_per_second: f64,
    /// One way, between any two machines of a zone.
    pub delay: Duration,
    /// How many hosts share a rack, if racks are labelled.
    pub rack_size: Option<u32>,
    /// The hosts begin at random within this time.
    pub begin_within: Duration,
    /// The border of each zone from 1 on. Those zones share the hosts; with none, all hosts are in the source's.
    pub borders: Vec<Border>,
    /// How many pieces a bridge keeps.
    pub cache_slots: usize,
    /// One fault for each of the first hosts.
    pub faults: Vec<Fault>,
    /// A zone, and when its relay is down or cut off.
    pub outages: Vec<(usize, std::ops::Range<Duration>)>,
    pub defect: Option<Defect>,
}

#[derive(Clone, Copy, Debug)]
pub struct Border {
    /// An earlier zone. The source's is 0.
    pub parent: usize,
    pub bytes_per_second: f64,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The host's link has this share of the usual rate.
    Slow(f64),
    /// The host dies at this time, and its links are reset.
    Killed(Duration),
    /// The host dies at this time, and is back a second later, with nothing.
    Restarted(Duration),
    /// The host goes silent at this time, with its links open and no one told.
    Stalled(Duration),
    /// The host alters every piece that it sends.
    Lying,
    /// The host joins only at this time.
    Late(Duration),
}

/// A flaw that is put in on purpose, to show that an invariant can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    HostsDoNotVerify,
    BridgesAreNotReplaced,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// When each host had the whole file and the seal.
    pub finished: Vec<Option<Duration>>,
    pub source_sent_bytes: u64,
    pub received_bytes: u64,
    /// For each border.
    pub crossed_bytes: Vec<u64>,
}

/// An invariant that a push has broken, and the host that shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("no unverified byte: host {0} committed one")]
    NoUnverifiedByte(u32),
    #[error("completion: host {0} did not finish, though every fault had healed")]
    Completion(u32),
}

impl Scenario {
    /// A single zone, with no faults.
    pub fn flat(seed: u64, layout: Layout, hosts: u32, bytes_per_second: f64) -> Self {
        Self {
            seed,
            layout,
            hosts,
            bytes_per_second,
            source_bytes_per_second: bytes_per_second,
            delay: Duration::from_micros(100),
            rack_size: None,
            begin_within: Duration::ZERO,
            borders: Vec::new(),
            cache_slots: (1 << 30) / layout.piece_bytes() as usize,
            faults: Vec::new(),
            outages: Vec::new(),
            defect: None,
        }
    }

    /// A small fleet, with zones and faults that the seed decides.
    pub fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size_bytes = [0, 1, 100_000, 4 << 20, 6 << 20][rng.usize(..5)];
        let layout = Layout::for_size(size_bytes).expect("the sizes are small");
        let mut it = Self::flat(seed, layout, rng.u32(1..40), 6.25e6);
        let moment = |rng: &mut fastrand::Rng| Duration::from_millis(rng.u64(1..1500));
        for _ in 0..rng.u32(..it.hosts) {
            use Fault::*;
            let at = moment(&mut rng);
            let all = [Slow(0.05), Killed(at), Restarted(at), Stalled(at), Lying, Late(at)];
            it.faults.extend(rng.choice(all));
        }
        for zone in 1..=rng.usize(..5) {
            let (parent, bytes_per_second) = (rng.usize(..zone), 1e6 + 9e6 * rng.f64());
            it.borders.push(Border { parent, bytes_per_second, delay: moment(&mut rng) / 20 });
            let (from, lasts) = (moment(&mut rng), moment(&mut rng));
            it.outages.extend(rng.bool().then(|| (rng.usize(..=zone), from..from + lasts)));
        }
        Self { cache_slots: rng.usize(8..200), ..it }
    }

    /// Runs until every host that is not slow, killed or stalled has finished, which may take 100
    /// times one copy and a minute.
    pub fn run(&self) -> Result<Outcome, Broken> {
        World::new(self).run(self.one_copy() * 100 + self.begin_within + Duration::from_secs(60))
    }

    /// The time of one copy over the slowest link, which nothing can beat.
    pub fn one_copy(&self) -> Duration {
        let rates = self.borders.iter().map(|border| border.bytes_per_second);
        let slowest = rates.fold(self.bytes_per_second, f64::min);
        Duration::from_secs_f64(self.layout.size_bytes() as f64 / slowest)
    }

    /// When this share of the hosts without a fault had finished.
    pub fn percentile(&self, outcome: &Outcome, share: f64) -> Option<Duration> {
        let mut times = Vec::from_iter(outcome.finished.iter().skip(self.faults.len()).flatten());
        times.sort_unstable();
        let rank = (times.len() as f64 * share).ceil() as usize;
        times.get(rank.saturating_sub(1)).map(|&&time| time)
    }

    fn zone_of(&self, host: usize) -> usize {
        host.checked_rem(self.borders.len()).map_or(0, |rest| rest + 1)
    }

    /// Whether the run goes on until this host has finished.
    fn awaits(&self, host: usize) -> bool {
        use Fault::*;
        matches!(self.faults.get(host), None | Some(Lying | Late(_) | Restarted(_)))
    }
}
