//! What every simulated machine and user acts on.

use std::fmt;
use std::time::Duration;

use covey_swarm::Time;

use super::checker::Checker;
use super::layout::Layout;
use super::network::Network;
use super::releases::Releases;
use super::scenario::{Costs, Scenario};
use super::schedule::Schedule;
use super::services::Services;

pub(super) struct Context<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) layout: Layout,
    pub(super) schedule: Schedule,
    pub(super) network: Network,
    pub(super) checker: Checker,
    pub(super) releases: Releases,
    pub(super) services: Services,
    /// The real time that leaders' cores have taken.
    pub(super) leader_work: Duration,
    /// The scenario's costs, from the moment at which requests may begin. They are those of a job's
    /// messages, so they are not charged for hellos and facts.
    pub(super) costs: Costs,
    /// When the last message that a lying relay has kept is repeated.
    pub(super) last_replay_at: Time,
    /// When true time overtakes the latest reading of any wrong clock. Until then, a host may rightly
    /// take a new job for a forgotten one.
    pub(super) skew_passed_at: Time,
}

impl<'a> Context<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            layout: Layout::of(scenario),
            schedule: Schedule::new(scenario.seed),
            network: Network::default(),
            checker: Checker::new(scenario.approve_above),
            releases: Releases::default(),
            services: Services::default(),
            leader_work: Duration::ZERO,
            costs: Costs::default(),
            last_replay_at: Time::ZERO,
            skew_passed_at: Time::ZERO,
        }
    }

    pub(super) fn note_skew(&mut self, skew: Duration, until: Time) {
        self.skew_passed_at = self.skew_passed_at.max(until + skew);
    }

    pub(super) fn trace(&self, line: fmt::Arguments) {
        if self.scenario.is_traced {
            eprintln!("{:11.6} {line}", self.schedule.now.as_secs_f64());
        }
    }
}
