//! Jobs on a tree of zones: what to simulate, and what came of it.

mod agent;
mod master;
mod world;

use std::ops::Range;
use std::time::Duration;

use self::world::World;
use crate::Broken;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// The parent of each zone from 1 on, which is an earlier one. The root is 0.
    pub parents: Vec<usize>,
    pub relays_each: u32,
    /// Besides the relays. The zones share them.
    pub hosts: u32,
    /// How many of them the job is for.
    pub targets: u32,
    /// How long the task runs. With `None` it is a ping.
    pub task: Option<Duration>,
    pub fanout: Option<u32>,
    pub costs: Costs,
    /// One way. The borders have from a tenth of this to all of it.
    pub border_delay: Duration,
    /// The fleet first idles for twice this long, and the second half is measured.
    pub idle: Duration,
    /// A machine, and from when to when, counted from the submission. The master is 0, the relays
    /// follow, and then the hosts.
    pub faults: Vec<(u32, Fault, Range<Duration>)>,
    pub defect: Option<Defect>,
}

/// The processor time that one host of a job takes, at each of these. Each has one core.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    pub master: Duration,
    pub relay: Duration,
    pub agent: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Its daemon is killed, and started again. Its disk and its tasks live on.
    Down,
    /// Nothing passes on its link up, and neither end is told.
    Partitioned,
    /// Its link up loses packets, which holds messages up for seconds.
    Lossy,
    /// Each message takes it half a second.
    Slow,
    /// It makes up results for other hosts and, if it is a relay, repeats old grants.
    Lying,
    /// Its clock is ahead by this many seconds.
    Skewed(i64),
}

/// A flaw that is put in on purpose, to show that an invariant can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    JournalIsLost,
    MasterRecordsRepeats,
    DenialsAreForgotten,
    HostsDoNotRedial,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// From the submission until the last result is durable.
    pub job_time: Duration,
    /// On the master's links, both ways, without TLS's and TCP's headers.
    pub idle_bytes_per_second: f64,
    pub busiest_relay_links: usize,
}

impl Scenario {
    /// A ping of every host, in zones that hang from the root, with no faults.
    pub fn flat(seed: u64, zones: usize, hosts: u32) -> Self {
        Self {
            seed,
            parents: vec![0; zones],
            relays_each: 2,
            hosts,
            targets: hosts,
            task: None,
            fanout: None,
            costs: Costs::default(),
            border_delay: Duration::from_millis(100),
            idle: Duration::ZERO,
            faults: Vec::new(),
            defect: None,
        }
    }

    /// A command on a small fleet, with zones and faults that the seed decides.
    pub fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let up_to = |rng: &mut fastrand::Rng, ms| Duration::from_millis(rng.u64(..ms));
        let mut it = Self::flat(seed, 0, rng.u32(1..30));
        it.parents = (1..=rng.usize(1..5)).map(|zone| rng.usize(..zone)).collect();
        (it.relays_each, it.task) = (rng.u32(1..4), Some(up_to(&mut rng, 5000)));
        it.fanout = rng.bool().then(|| rng.u32(1..5));
        for _ in 0..rng.usize(1..12) {
            use Fault::*;
            let skewed = Skewed(rng.i64(-900..900));
            let fault = [Down, Down, Partitioned, Lossy, Slow, Lying, skewed][rng.usize(..7)];
            // The master and the relays get more than their share, and so do the first moments.
            let last = if rng.bool() { it.relays() } else { it.relays() + it.hosts };
            let (soon, long) = ([1, 500, 10_000][rng.usize(..3)], [3000, 100_000][rng.usize(..2)]);
            let from = up_to(&mut rng, soon);
            it.faults.push((rng.u32(..=last), fault, from..from + up_to(&mut rng, long)));
        }
        it
    }

    /// After any faults have healed, a second job must succeed on every target.
    pub fn run(&self) -> Result<Outcome, Broken> {
        World::new(self).run()
    }

    pub fn relays(&self) -> u32 {
        self.parents.len() as u32 * self.relays_each
    }
}
