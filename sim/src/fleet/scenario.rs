//! What to simulate: a fleet, what its users ask of it, and what goes wrong.

use std::ops::Range;
use std::time::Duration;

use covey_types::HostId;

use super::releases::ReleasePlan;
use super::services::ServicePlan;
use super::work::{Request, Work};

/// The most that a new leader's wall clock is off, for as long as it leads.
pub(super) const MAX_LEADER_SKEW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Scenario {
    /// Decides every delay and choice that the other fields leave open.
    pub seed: u64,
    /// The parent of each zone from 1 on, which is an earlier zone. The root is 0. With no zones, every
    /// host links to the master.
    pub parents: Vec<usize>,
    pub relays_each: u32,
    /// The hosts besides the relays, which the zones share. The relays have the lowest numbers.
    pub hosts: u32,
    pub delays: Delays,
    pub costs: Costs,
    /// How many jobs an agent's journal keeps. A small number brings its horizon within reach.
    pub remembered_jobs: usize,
    /// The fleet's rule: work on more hosts than this needs a second person.
    pub approve_above: Option<u32>,
    /// The fleet first idles for twice this long, and the second half is measured.
    pub idle: Duration,
    pub requests: Vec<Request>,
    pub faults: Vec<ScheduledFault>,
    pub releases: Option<ReleasePlan>,
    pub services: Option<ServicePlan>,
    #[cfg(feature = "defects")]
    pub defect: Option<Defect>,
    /// Whether to print every event to stderr.
    pub is_traced: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Delays {
    /// One way across a border. The borders have from a tenth of this to all of it.
    pub border: Duration,
    /// From a leader's proposal until it hears that the commit is durable.
    pub commit: Duration,
    /// A sync of an agent's journal.
    pub sync: Duration,
}

/// The processor time that one host of a job takes, at each of these. Each has one core.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    pub master: Duration,
    pub relay: Duration,
    pub agent: Duration,
}

#[derive(Clone, Debug)]
pub struct ScheduledFault {
    pub fault: Fault,
    /// From when until when, counted from the moment at which requests may begin.
    pub during: Range<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Host(HostId, HostFault),
    /// A fault of whichever master leads when the fault begins.
    Leader(LeaderFault),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostFault {
    /// The agent is killed, and started again. Its commands and all that it wrote live on.
    Crash,
    /// The power fails. Commands die, writes that were not synced may be lost, and no peer is told.
    PowerLoss,
    /// Like a crash, and the journal is deleted meanwhile.
    JournalDeleted,
    /// Crashes and losses of power come again and again, each at about the time of a write to the journal.
    Flapping,
    /// The agent's process stands still, and then reads its backlog.
    Frozen,
    /// Nothing passes on the host's uplink, and neither end is told.
    Partitioned,
    /// The uplink is reset, and what is on its way is lost.
    LinkReset,
    /// The uplink loses packets, which holds messages up for seconds.
    Lossy,
    /// Each message takes the host half a second.
    Slow,
    /// Writes to the journal fail.
    DiskFull,
    /// The supervisors of the host's commands are killed.
    SupervisorsKilled,
    /// The host makes up results for other hosts. As a relay, it repeats old messages.
    Lying,
    /// The host's wall clock is ahead by this much.
    Skewed { seconds: i64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaderFault {
    /// The leader loses its majority, and another is elected when the fault ends. The old leader does
    /// not notice for `lingers`, and goes on serving hosts and users. The new leader's wall clock is
    /// ahead by `skew_ms`.
    Deposed { lingers: Duration, skew_ms: i64 },
    /// One leader after another is deposed, each at about the time of a commit.
    Flapping,
    /// The leader's process stands still, and then reads its backlog.
    Frozen,
    /// The leader's wall clock is ahead by this much.
    Skewed { seconds: i64 },
}

/// A flaw that is planted in one of the real cores, to show that an invariant can fail.
#[cfg(feature = "defects")]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    Agent(covey_agent_core::Defect),
    Master(covey_master_core::Defect),
}

impl Scenario {
    /// A ping of every host, in zones that hang from the root, with no faults.
    pub fn flat(seed: u64, zones: usize, hosts: u32) -> Self {
        let mut scenario = Self {
            seed,
            parents: vec![0; zones],
            relays_each: 2,
            hosts,
            delays: Delays {
                border: Duration::from_millis(100),
                commit: Duration::from_millis(10),
                sync: Duration::from_millis(10),
            },
            costs: Costs::default(),
            remembered_jobs: covey_wire::JournalPage::REMEMBERED,
            approve_above: None,
            idle: Duration::ZERO,
            requests: Vec::new(),
            faults: Vec::new(),
            releases: None,
            services: None,
            #[cfg(feature = "defects")]
            defect: None,
            is_traced: false,
        };
        scenario.ping(hosts);
        scenario
    }

    /// The fleet and the faults of [`Self::random`], with a sync in place of the requests.
    pub fn random_releases(seed: u64) -> Self {
        let scenario = Self::random(seed);
        let span = scenario.faults.iter().map(|it| it.during.end).max().unwrap_or_default();
        let plan = ReleasePlan::random(
            &mut fastrand::Rng::with_seed(!seed),
            scenario.host_numbers().len() as u32,
            span,
        );
        Self { releases: Some(plan), requests: Vec::new(), approve_above: None, ..scenario }
    }

    /// The fleet and the faults of [`Self::random`], with workloads in place of the requests.
    pub fn random_services(seed: u64) -> Self {
        let mut scenario = Self::random(seed);
        let span = scenario.faults.iter().map(|it| it.during.end).max().unwrap_or_default()
            + Duration::from_secs(60);
        // Only while no task is killed can it be told whether an update has taken down too many.
        let kills = |fault| {
            matches!(
                fault,
                Fault::Host(
                    _,
                    HostFault::PowerLoss | HostFault::Flapping | HostFault::SupervisorsKilled
                )
            )
        };
        scenario.faults.retain(|it| seed.is_multiple_of(2) || !kills(it.fault));
        let plan = ServicePlan::random(
            &mut fastrand::Rng::with_seed(!seed),
            scenario.host_numbers().len() as u32,
            span,
        );
        Self { services: Some(plan), requests: Vec::new(), approve_above: None, ..scenario }
    }

    /// Makes the only request a ping of this many of the hosts that are not relays.
    pub fn ping(&mut self, targets: u32) {
        let first = self.relays() + 1;
        let hosts = first..first + targets.min(self.hosts);
        self.requests = vec![Request::by_admin(Work::Ping { hosts })];
    }

    pub fn relays(&self) -> u32 {
        self.parents.len() as u32 * self.relays_each
    }

    /// The numbers of all hosts, relays too.
    pub(super) fn host_numbers(&self) -> Range<u32> {
        1..self.relays() + self.hosts + 1
    }
}
