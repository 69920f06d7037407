//! The masters, as far as Raft shows them to a leader: a commit becomes durable, and later the leader
//! hears of that; and a leader can be deposed at any moment, without knowing.

mod leader;
mod rows;

use std::collections::BTreeMap;
use std::time::Duration;

use covey_master_core::store::{Change, MemoryStore};
use covey_swarm::Time;
use covey_types::JobId;
use covey_wire::FromStore;

use self::leader::Leader;
use super::checker::Committed;
use super::context::Context;
use super::network::{Arrival, End, LinkId};
use super::scenario::LeaderFault;
use super::schedule::Event;
use super::users::Call;

/// While leaders are [`LeaderFault::Flapping`], an election takes up to this long.
const MAX_ELECTION: Duration = Duration::from_secs(2);
/// While leaders are [`LeaderFault::Flapping`], half of them linger, for up to this long.
const MAX_LINGERING: Duration = Duration::from_secs(15);

/// Counts the leaders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Term(u32);

#[derive(Debug)]
pub(super) enum LeaderEvent {
    Arrival(Arrival),
    Call(Call),
    /// The publisher looks at what is left to do, this long after requests could begin.
    Publish(Duration),
    /// The deployer does the same.
    Deploy(Duration),
    FromStore(FromStore),
    /// Inputs or a deadline call for the end of a turn.
    EndTurn,
    /// The commit in flight reaches a majority, unless the leader has been deposed.
    Replicated,
    /// The leader hears that its changes are durable.
    Committed,
    /// A worker has read the results of this step's job.
    StepRead(JobId),
    ClockCorrected,
    Thaw,
    /// A deposed leader finds out, or its machine dies.
    Stops,
}

pub(super) struct Masters {
    /// All that is durable. The rightful leader reads these very rows.
    store: MemoryStore,
    /// The rightful leader, and the deposed ones that linger.
    leaders: BTreeMap<Term, Leader>,
    rightful: Option<Term>,
    last_term: Term,
    last_result_at: Time,
    flapping_until: Time,
}

impl Masters {
    /// Founds a fleet in which every host and user is enrolled, and elects its first leader.
    pub(super) fn found(cx: &mut Context) -> Self {
        let mut masters = Self {
            store: rows::founded_store(cx),
            leaders: BTreeMap::new(),
            rightful: None,
            last_term: Term(0),
            last_result_at: Time::ZERO,
            flapping_until: Time::ZERO,
        };
        masters.elect(cx, 0);
        masters
    }

    pub(super) fn elect(&mut self, cx: &mut Context, skew_ms: i64) {
        self.last_term.0 += 1;
        let term = *self.rightful.insert(self.last_term);
        self.leaders.insert(term, Leader::load(cx, term, self.store.clone(), skew_ms));
    }

    /// The leaders that would now answer a host or a user, rightly or not.
    pub(super) fn answering(&self, cx: &Context) -> Vec<Term> {
        let awake = self.leaders.iter().filter(|(_, leader)| !leader.is_frozen(cx));
        awake.map(|(&term, _)| term).collect()
    }

    /// Whether one master leads, and no other thinks that it does.
    pub(super) fn is_stable(&self) -> bool {
        self.rightful.is_some() && self.leaders.len() == 1
    }

    pub(super) fn committed(&self) -> &MemoryStore {
        &self.store
    }

    /// The leader that has a majority.
    pub(super) fn rightful(&self) -> Option<Term> {
        self.rightful
    }

    pub(super) fn last_result_at(&self) -> Time {
        self.last_result_at
    }

    pub(super) fn accept(&mut self, term: Term, link: LinkId) {
        self.leaders.get_mut(&term).expect("the leader has just answered").links.accept(link);
    }

    pub(super) fn handle(&mut self, cx: &mut Context, term: Term, event: LeaderEvent) {
        let Some(leader) = self.leaders.get_mut(&term) else { return };
        match event {
            LeaderEvent::Replicated if self.rightful == Some(term) => {
                let changes = leader.take_proposal().expect("a commit is in flight");
                let delay = cx.schedule.around(cx.scenario.delays.commit / 2);
                cx.schedule.after(delay, Event::Leader(term, LeaderEvent::Committed));
                self.make_durable(cx, changes);
                if cx.schedule.now < self.flapping_until && cx.schedule.one_in(3) {
                    depose_soon(cx);
                }
            }
            LeaderEvent::Stops => self.stop(cx, term),
            event => leader.handle(cx, event),
        }
    }

    pub(super) fn begin_fault(&mut self, cx: &mut Context, fault: LeaderFault, until: Time) {
        let Some(term) = self.rightful else { return };
        let leader = self.leaders.get_mut(&term).expect("the rightful leader is running");
        match fault {
            LeaderFault::Flapping => self.flapping_until = until,
            LeaderFault::Frozen => leader.freeze(cx, until),
            LeaderFault::Skewed { seconds } => leader.skew_clock(cx, seconds * 1000, until),
            LeaderFault::Deposed { lingers, skew_ms } => {
                // The old leader keeps the rows that it had, and sees no later commit.
                self.store = self.store.snapshot();
                self.rightful = None;
                // The next leader may have the commit that was in flight, of which the old one never hears.
                if let Some(changes) = leader.take_proposal()
                    && cx.schedule.one_in(2)
                {
                    self.make_durable(cx, changes);
                }
                cx.schedule.after(lingers, Event::Leader(term, LeaderEvent::Stops));
                cx.schedule.at(until, Event::Election { skew_ms });
            }
        }
    }

    fn make_durable(&mut self, cx: &mut Context, changes: Vec<Change>) {
        for committed in changes.iter().filter_map(rows::read_change) {
            cx.trace(format_args!("durable: {committed:?}"));
            if let Committed::Result { .. } = committed {
                self.last_result_at = cx.schedule.now;
            }
            cx.checker.note_commit(committed);
        }
        self.store.apply(changes);
        if cx.scenario.releases.is_some() {
            cx.releases.note_commit(&self.store);
        }
    }

    fn stop(&mut self, cx: &mut Context, term: Term) {
        let Some(leader) = self.leaders.remove(&term) else { return };
        let has_lost_power = cx.schedule.one_in(3);
        for link in leader.links.all() {
            if has_lost_power {
                cx.network.vanish(&mut cx.schedule, link, End::Upstream);
            } else {
                cx.network.abort(&mut cx.schedule, link, End::Upstream);
            }
        }
    }
}

/// Deposes the leader before it hears of its last commit, or during its next.
fn depose_soon(cx: &mut Context) {
    let lingers =
        if cx.schedule.one_in(2) { cx.schedule.up_to(MAX_LINGERING) } else { Duration::ZERO };
    let at = cx.schedule.now + cx.schedule.up_to(cx.scenario.delays.commit * 2);
    let until = at + cx.schedule.up_to(MAX_ELECTION);
    let fault = LeaderFault::Deposed { lingers, skew_ms: 0 };
    cx.schedule.at(at, Event::LeaderFault { fault, until });
}
