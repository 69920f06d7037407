//! The scenario that a seed stands for.

use std::ops::Range;
use std::time::Duration;

use covey_spec::{Amount, JobOptions, Pause};
use covey_types::HostId;
use fastrand::Rng;

use super::scenario::{
    Delays, Fault, HostFault, LeaderFault, MAX_LEADER_SKEW, Scenario, ScheduledFault,
};
use super::work::{Block, Command, Interruption, Request, Review, Step, Submitter, Work};

/// A wall clock that is this far off makes hosts refuse grants, which are good for five minutes.
const MAX_SKEW_SECONDS: i64 = 400;

impl Scenario {
    /// A few commands and flows on a small fleet, with zones and faults that the seed decides.
    pub fn random(seed: u64) -> Self {
        let mut draw = Draw { rng: Rng::with_seed(seed), commands: 0 };
        let zones = draw.one_of([0, 1, 1, 2, 3]);
        let mut scenario = Self::flat(seed, zones, draw.rng.u32(1..6));
        scenario.parents = (1..=zones).map(|zone| draw.rng.usize(..zone)).collect();
        scenario.relays_each = draw.rng.u32(1..3);
        // Slow commits and syncs widen the moments in which a crash does most harm.
        scenario.delays = Delays {
            commit: Duration::from_millis(draw.one_of([2, 50, 400, 1500])),
            sync: Duration::from_millis(draw.one_of([2, 50, 400, 1500])),
            ..scenario.delays
        };
        scenario.remembered_jobs = draw.one_of([0, 1, 2, 1000, 1000]);
        scenario.approve_above = draw.one_of([None, None, Some(1), Some(3)]);
        scenario.requests = (0..draw.rng.usize(1..4)).map(|_| draw.request(&scenario)).collect();
        scenario.faults = draw.faults(&scenario);
        scenario
    }
}

struct Draw {
    rng: Rng,
    /// How many commands have been made. Each gets the next number as its tag.
    commands: u32,
}

impl Draw {
    fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// A time below one of these limits, each of which is as likely as the others.
    fn time_below<const N: usize>(&mut self, limits_ms: [u64; N]) -> Duration {
        let limit_ms = self.one_of(limits_ms);
        Duration::from_micros(self.rng.u64(..limit_ms * 1000))
    }

    fn hosts(&mut self, scenario: &Scenario) -> Range<u32> {
        let all = scenario.host_numbers();
        let first = self.rng.u32(all.clone());
        let count = self.rng.u32(1..5);
        first.saturating_sub(count / 2).max(all.start)..(first + count.div_ceil(2)).min(all.end)
    }

    fn request(&mut self, scenario: &Scenario) -> Request {
        let work = match self.rng.u32(..10) {
            0 => Work::Ping { hosts: self.hosts(scenario) },
            1..=5 => Work::Command(self.command(scenario)),
            _ => Work::Flow(self.flow(scenario)),
        };
        let interruption = match self.rng.u32(..10) {
            0 | 1 => Some(Interruption::Cancel),
            2 => Some(Interruption::Hold),
            _ => None,
        };
        Request {
            at: self.time_below([10, 3000, 30_000]),
            submitter: self.one_of([Submitter::Admin, Submitter::Admin, Submitter::Trainee]),
            work,
            options: self.options(),
            review: self.one_of([Review::Approve, Review::Approve, Review::Reject]),
            interruption: interruption.map(|it| (it, self.time_below([100, 3000, 30_000]))),
        }
    }

    fn command(&mut self, scenario: &Scenario) -> Command {
        self.commands += 1;
        Command {
            tag: self.commands,
            hosts: self.hosts(scenario),
            takes: self.time_below([10, 3000, 3000, 40_000]),
            fails_percent: self.one_of([0, 0, 0, 50]),
        }
    }

    fn step(&mut self, scenario: &Scenario) -> Step {
        let retries = self.one_of([0, 0, 1]);
        Step { command: self.command(scenario), is_tried: self.one_in(3), retries }
    }

    fn flow(&mut self, scenario: &Scenario) -> Vec<Block> {
        let mut blocks = Vec::from_iter((0..self.rng.usize(1..4)).map(|_| self.block(scenario)));
        if self.one_in(4) {
            blocks.push(Block::Finally(self.command(scenario)));
        }
        blocks
    }

    fn block(&mut self, scenario: &Scenario) -> Block {
        match self.rng.u32(..12) {
            0 => Block::Confirm,
            1 => Block::Wait { seconds: self.rng.u32(1..10) },
            2 | 3 => Block::Parallel([self.step(scenario), self.step(scenario)]),
            4 | 5 => Block::Each { command: self.command(scenario), fanout: self.rng.u32(1..3) },
            _ => Block::Step(self.step(scenario)),
        }
    }

    fn options(&mut self) -> JobOptions {
        let mut options = JobOptions {
            wait_seconds: self.one_of([None, None, Some(1.0), Some(120.0)]),
            lost_after_seconds: self.one_of([None, None, Some(8.0)]),
            limit_seconds: self.one_of([None, None, None, Some(2.0)]),
            fanout: self.one_of([None, None, Some(1), Some(2)]),
            ..JobOptions::default()
        };
        if self.one_in(4) {
            options.batch = vec![amount(self.rng.u32(1..3))];
            options.pause = self.one_of([None, Some(Pause::Ms(2000)), Some(Pause::Confirm)]);
        }
        if self.one_in(6) {
            options.max_errors = Some(amount(0));
        }
        options
    }

    /// Faults gather on one host, and soon after a request or another fault, since most harm needs
    /// several of them at once.
    fn faults(&mut self, scenario: &Scenario) -> Vec<ScheduledFault> {
        let victim = self.rng.u32(scenario.requests[0].work.some_hosts().unwrap_or(1..2));
        // A deleted journal is made up for by the host's clock, so it is no match for a wrong clock.
        let has_skew = self.rng.bool();
        let mut moments = Vec::from_iter(scenario.requests.iter().map(|request| request.at));
        let mut faults = self.standing_faults(scenario, HostId(victim), has_skew);
        for _ in 0..self.rng.usize(1..10) {
            let fault = match self.rng.u32(..8) {
                0 | 1 => Fault::Leader(self.leader_fault(has_skew)),
                2 | 3 if scenario.relays() > 0 => {
                    let relay = HostId(self.rng.u32(1..=scenario.relays()));
                    let fault = self.host_fault(has_skew);
                    Fault::Host(relay, self.one_of([fault, HostFault::Lying]))
                }
                4 => {
                    let host = HostId(self.rng.u32(scenario.host_numbers()));
                    Fault::Host(host, self.host_fault(has_skew))
                }
                _ => Fault::Host(HostId(victim), self.host_fault(has_skew)),
            };
            let after = moments[self.rng.usize(..moments.len())];
            let start = after + self.time_below([1, 300, 3000, 3000, 15_000]);
            let end = start + self.time_below([300, 3000, 20_000, 100_000]);
            moments.push(end);
            faults.push(ScheduledFault { fault, during: start..end });
        }
        faults
    }

    /// Some faults matter only if they are there when a grant passes, so these last from the start.
    fn standing_faults(
        &mut self,
        scenario: &Scenario,
        victim: HostId,
        has_skew: bool,
    ) -> Vec<ScheduledFault> {
        let mut faults = Vec::new();
        if self.one_in(2) {
            let relays = (1..=scenario.relays()).map(HostId);
            faults.extend(relays.map(|relay| Fault::Host(relay, HostFault::Lying)));
        }
        if has_skew && self.one_in(3) {
            faults.push(Fault::Host(victim, HostFault::Skewed { seconds: MAX_SKEW_SECONDS }));
        }
        if self.one_in(3) {
            faults.push(Fault::Host(victim, HostFault::Flapping));
        }
        if self.one_in(4) {
            faults.push(Fault::Leader(LeaderFault::Flapping));
        }
        let first_request = scenario.requests[0].at;
        let schedule = |fault| {
            let end = first_request + self.time_below([10_000, 40_000]);
            ScheduledFault { fault, during: Duration::ZERO..end }
        };
        faults.into_iter().map(schedule).collect()
    }

    fn host_fault(&mut self, has_skew: bool) -> HostFault {
        use HostFault::*;
        let seconds = self.rng.i64(-MAX_SKEW_SECONDS..MAX_SKEW_SECONDS);
        let rare = if has_skew { Skewed { seconds } } else { JournalDeleted };
        let rare = self.one_of([rare, rare, Slow, DiskFull, SupervisorsKilled]);
        self.one_of([
            Crash,
            Crash,
            PowerLoss,
            PowerLoss,
            Frozen,
            Partitioned,
            LinkReset,
            Lossy,
            Lying,
            rare,
            rare,
            rare,
        ])
    }

    fn leader_fault(&mut self, has_skew: bool) -> LeaderFault {
        let max_skew_ms = MAX_LEADER_SKEW.as_millis() as i64;
        match self.rng.u32(..8) {
            0 => LeaderFault::Frozen,
            1 if has_skew => {
                LeaderFault::Skewed { seconds: self.rng.i64(-MAX_SKEW_SECONDS..MAX_SKEW_SECONDS) }
            }
            _ => LeaderFault::Deposed {
                lingers: self.time_below([1, 1, 3000, 30_000]),
                skew_ms: if has_skew { self.rng.i64(-max_skew_ms..max_skew_ms) } else { 0 },
            },
        }
    }
}

fn amount(hosts: u32) -> Amount {
    hosts.to_string().parse().expect("a count is an amount")
}
