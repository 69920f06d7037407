//! Jobs and flows on a fleet. The real master and agent cores and the real relay aggregator make every
//! decision. This module models only what lies around them.
//!
//! | Module | Models or does |
//! |---|---|
//! | `scenario`, `work`, `random` | What to simulate, and the scenario of each seed |
//! | `world` | The phases of a run, and its one event loop |
//! | `schedule` | Time, clocks and chance |
//! | `network`, `dial`, `layout` | Links, a host's search for one, and zones |
//! | `host` | An agent's driver, with its disk, its supervisors and a relay's links |
//! | `masters` | A leader's driver, Raft's commit, and changes of leader |
//! | `users` | Clients |
//! | `releases`, `services` | Artifacts and a sync; workloads |
//! | `checker`, `invariant` | What must hold |

mod checker;
mod context;
mod dial;
mod host;
mod invariant;
mod layout;
mod masters;
mod network;
mod random;
mod releases;
mod scenario;
mod schedule;
mod services;
mod users;
mod work;
mod world;

use std::time::Duration;

pub use self::invariant::{Invariant, Violation};
pub use self::releases::ReleasePlan;
#[cfg(feature = "defects")]
pub use self::scenario::Defect;
pub use self::scenario::{Costs, Delays, Fault, HostFault, LeaderFault, Scenario, ScheduledFault};
pub use self::services::{Batch, Service, ServicePlan};
pub use self::work::{Block, Command, Interruption, Request, Review, Step, Submitter, Work};
use self::world::World;

/// The figures of a run in which every invariant held.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// From the moment at which requests may begin until the last of their results is durable.
    pub job_time: Duration,
    /// On the master's links, both ways, without TLS's and TCP's headers.
    pub idle_bytes_per_second: f64,
    pub busiest_relay_links: usize,
    /// A hash of every frame and its time. Two runs that differ in anything differ in this.
    pub digest: u64,
}

/// Runs a scenario. The same scenario always gives the same result.
pub fn run(scenario: &Scenario) -> Result<Outcome, Violation> {
    World::new(scenario).run()
}

/// What a plan of services costs the master. The times are real ones, spent in its core and its scheduler.
#[derive(Clone, Debug)]
pub struct ServiceCosts {
    pub instances: u64,
    /// Until every instance is placed and that is durable, and until every workload is healthy.
    pub placing: Duration,
    pub until_healthy: Duration,
    /// In an idle minute afterwards.
    pub idle_bytes: u64,
    pub idle_work: Duration,
    pub restarts_under_new_leader: u64,
}

/// Runs a scenario that has services and no faults, and then changes the leader.
pub fn measure_services(scenario: &Scenario) -> Result<ServiceCosts, Violation> {
    World::new(scenario).measure_services()
}
