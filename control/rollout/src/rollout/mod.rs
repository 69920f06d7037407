//! Takes one job's hosts from waiting to exactly one final status each.

mod queue;
mod running;
#[cfg(test)]
mod tests;
mod waves;

use std::collections::{BTreeMap, VecDeque};

use covey_report::{Outcome, Paused, Reason, Status};
use covey_spec::{Pace, Pause};
use covey_types::{HostId, MonoTime, format_duration};

use self::queue::{Presence, Queue};
use self::running::Running;
use self::waves::Waves;
use crate::{StopReason, Timeouts};

/// The least time between two scans of the running hosts. It keeps a large job from being scanned
/// once for each of its hosts.
const MIN_SCAN_INTERVAL_MS: u64 = 100;

#[derive(Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly every action is an `End`")]
pub enum RolloutAction {
    /// Record that these hosts may have started, and only then send their grants.
    Start(Vec<HostId>),
    /// Send this host's grant again. It may have missed the first, and never runs a job twice.
    Resend(HostId),
    /// Record that this host, which was offline at the submission, came back in time for its turn.
    Returned(HostId),
    Cancel(HostId),
    /// Record a host's one final status. `took_ms` counts from its start.
    End {
        host: HostId,
        outcome: Outcome,
        took_ms: u64,
    },
}

pub struct Rollout {
    timeouts: Timeouts,
    waiting: Queue,
    waves: Waves,
    is_ready: bool,
    /// The job comes from a restored copy of the store, so hosts may have done more than the rollout knows.
    is_inherited: bool,
    is_suspended: bool,
    /// When to give up on the hosts that have been offline since the submission.
    absent_until: MonoTime,
    /// When to give up on the hosts that have gone offline since. It is set once it is their turn.
    away_until: Option<MonoTime>,
    /// Before this, hosts may still be finding a new leader.
    settled_at: MonoTime,
    running: BTreeMap<HostId, Running>,
    /// No running host's deadline is before this, though none need be at it.
    next_scan: MonoTime,
    actions: VecDeque<RolloutAction>,
}

impl Rollout {
    /// `hosts` are in the order in which to start them, each with whether it has been online since
    /// `created`. None starts before [`Self::handle_online`] names it.
    pub fn new(
        created: MonoTime,
        timeouts: Timeouts,
        pace: Pace,
        hosts: impl IntoIterator<Item = (HostId, bool)>,
    ) -> Self {
        let presence = |was_seen| if was_seen { Presence::Away } else { Presence::Absent };
        let waiting =
            Queue::new(hosts.into_iter().map(|(host, was_seen)| (host, presence(was_seen))));
        Self {
            timeouts,
            waves: Waves::new(pace, waiting.len() as u32),
            waiting,
            is_ready: true,
            is_inherited: false,
            is_suspended: false,
            absent_until: created.plus_ms(timeouts.wait_ms),
            away_until: None,
            settled_at: MonoTime::ZERO,
            running: BTreeMap::new(),
            next_scan: MonoTime::NEVER,
            actions: VecDeque::new(),
        }
    }

    /// Starts no host until [`Self::handle_ready`].
    pub fn await_ready(&mut self) {
        self.is_ready = false;
    }

    /// For a master whose store may be out of date. While the rollout is suspended, which lasts until
    /// it is continued, it starts no host, repeats no grant, and gives no host up for its silence.
    pub fn inherit(&mut self, is_suspended: bool) {
        self.is_inherited = true;
        self.is_suspended = is_suspended;
    }

    pub fn handle_ready(&mut self, now: MonoTime) {
        self.is_ready = true;
        self.start_more(now);
    }

    /// Takes up what an earlier leader did: the hosts that it started, with when, and those that
    /// ended. No host is given up for its silence before `settled_at`.
    pub fn restore(
        &mut self,
        now: MonoTime,
        settled_at: MonoTime,
        started: impl IntoIterator<Item = (HostId, MonoTime)>,
        ended: impl IntoIterator<Item = (HostId, Status)>,
    ) {
        self.settled_at = settled_at;
        self.next_scan = MonoTime::ZERO;
        for (host, started) in started {
            if self.waiting.remove(host) {
                self.running.insert(host, Running::new(started, settled_at, self.timeouts));
            }
        }
        self.waves.count_started(self.running.len() as u32);
        for (host, status) in ended {
            self.waiting.remove(host);
            if self.running.remove(&host).is_some() && status != Status::Ok {
                self.waves.count_not_ok();
            }
        }
        self.start_more(now);
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = HostId> {
        self.running.keys().copied()
    }

    pub fn waiting(&self) -> impl Iterator<Item = HostId> {
        self.waiting.hosts()
    }

    /// Whether the host is online, and waits only for its wave, or for the job to be ready.
    pub fn awaits_turn(&self, host: HostId) -> bool {
        self.waiting.presence(host) == Some(Presence::Online)
    }

    /// Whether the host is online, and has earlier jobs to run first.
    pub fn is_queued(&self, host: HostId) -> bool {
        self.waiting.presence(host) == Some(Presence::Queued)
            || self.running.get(&host).is_some_and(|running| running.is_queued)
    }

    /// Whether the job has been waiting for this host, which has just connected: it was offline at
    /// the submission or at its turn, or it never got its grant.
    pub fn has_waited_for(&self, host: HostId) -> bool {
        match self.waiting.presence(host) {
            Some(Presence::Absent) => true,
            Some(Presence::Away) => self.away_until.is_some(),
            Some(Presence::Online | Presence::Queued) => false,
            None => self.start_by(host).is_some(),
        }
    }

    pub fn started_at(&self, host: HostId) -> Option<MonoTime> {
        self.running.get(&host).map(|running| running.started)
    }

    pub fn is_running(&self, host: HostId) -> bool {
        self.running.contains_key(&host)
    }

    /// Whether the host is running, is not queued and has not been told to stop, so that a grant may go to it.
    pub fn may_grant(&self, host: HostId) -> bool {
        self.running.get(&host).is_some_and(|running| running.stop.is_none() && !running.is_queued)
    }

    /// When it becomes too late for a host to start. `None` once it has shown that it has the job.
    pub fn start_by(&self, host: HostId) -> Option<MonoTime> {
        self.running.get(&host)?.grant_until
    }

    pub fn paused(&self) -> Option<Paused> {
        let waiting = self.waiting.len() as u32;
        let pause = if self.is_suspended {
            Pause::Confirm
        } else {
            self.waves.pause().filter(|_| waiting > 0)?
        };
        let seconds = match pause {
            Pause::Ms(ms) => Some(ms as f64 / 1000.0),
            Pause::Confirm => None,
        };
        Some(Paused { started: self.waves.started, waiting, seconds })
    }

    /// Notes that `hosts` are online and free to start: at the submission, because they have just connected,
    /// or because they are no longer queued.
    pub fn handle_online(&mut self, now: MonoTime, hosts: impl IntoIterator<Item = HostId>) {
        self.end_overdue_waiting(now);
        let mut returned = Vec::new();
        for host in hosts {
            if self.waiting.presence(host) == Some(Presence::Absent) {
                returned.push(host);
            }
            self.waiting.set(host, Presence::Online);
            self.reconnect(now, host);
        }
        self.start_more(now);
        returned.retain(|&host| self.waiting.presence(host).is_some());
        self.actions.extend(returned.into_iter().map(RolloutAction::Returned));
    }

    /// This host is online, but is not to start before [`Self::handle_online`] names it. No time limit applies meanwhile.
    pub fn handle_queued(&mut self, now: MonoTime, host: HostId) {
        self.end_overdue_waiting(now);
        if self.waiting.presence(host) == Some(Presence::Absent) {
            self.actions.push_back(RolloutAction::Returned(host));
        }
        self.waiting.set(host, Presence::Queued);
        if let Some(running) = self.running.get_mut(&host)
            && running.stop.is_none()
            && running.grant_until.is_some_and(|until| now <= until)
            && !self.is_suspended
        {
            running.is_queued = true;
        } else {
            self.reconnect(now, host);
        }
    }

    pub fn handle_offline(&mut self, now: MonoTime, host: HostId) {
        if let Some(running) = self.running.get_mut(&host) {
            running.unqueue(now, self.timeouts);
            running.limit_at = None;
            self.next_scan = self.next_scan.min(running.deadline(self.timeouts));
        }
        if matches!(self.waiting.presence(host), Some(Presence::Online | Presence::Queued)) {
            self.waiting.set(host, Presence::Away);
            self.away_until = None;
            self.start_more(now);
        }
    }

    /// The host has shown that it has the job.
    pub fn handle_heard(&mut self, now: MonoTime, host: HostId) {
        if let Some(running) = self.running.get_mut(&host) {
            if running.is_queued {
                running.unqueue(now, self.timeouts);
                self.next_scan = MonoTime::ZERO;
            }
            running.last_heard = now;
            running.grant_until = None;
        }
    }

    /// Takes a running host's result. Any other host's is ignored.
    pub fn handle_result(&mut self, now: MonoTime, host: HostId, mut outcome: Outcome) {
        let Some(running) = self.running.remove(&host) else { return };
        // A host knows only that it was cancelled, and not why.
        if let Some((reason, _)) = running.stop.filter(|_| outcome.status == Status::Cancelled) {
            // A grant can still be on its way when the host is taken for one that never got it. Only a
            // command that has started has output to count.
            let has_started = outcome.stdout_bytes.is_some();
            if has_started && matches!(reason.status, Status::Unreachable | Status::Skipped) {
                outcome.error =
                    Some("its grant came late, and it was stopped after it had started".into());
            } else {
                outcome.status = reason.status;
                outcome.code = reason.code;
                outcome.error = Some(reason.error);
            }
        }
        self.end_running(host, outcome, now.ms_since(running.started));
        self.start_more(now);
    }

    /// Ends a pause, and returns how many hosts were waiting for that.
    pub fn handle_continue(&mut self, now: MonoTime) -> Option<usize> {
        let waiting = self.paused()?.waiting;
        if std::mem::take(&mut self.is_suspended) {
            for running in self.running.values_mut() {
                running.last_heard = now;
            }
            self.next_scan = MonoTime::ZERO;
        }
        if self.waves.has_ended(self.running.len()) {
            self.waves.open_next();
        }
        self.start_more(now);
        Some(waiting as usize)
    }

    /// Starts no more hosts, and returns how many that holds back.
    pub fn handle_hold(&mut self) -> usize {
        self.end_all_waiting(&StopReason::new(
            Status::Skipped,
            Reason::NotStarted,
            "held back before it started",
        ))
    }

    pub fn handle_stop(&mut self, now: MonoTime, reason: &StopReason) {
        self.end_all_waiting(&reason.before_start());
        for host in Vec::from_iter(self.running()) {
            self.handle_stop_host(now, host, reason.clone());
        }
    }

    /// Stops the job on those of these hosts that have not ended, and returns them.
    pub fn handle_stop_some(
        &mut self,
        now: MonoTime,
        hosts: &[HostId],
        reason: &StopReason,
    ) -> Vec<HostId> {
        let outcome = self.outcome_of_waiting(&reason.before_start());
        let mut stopped = Vec::new();
        for &host in hosts {
            if self.waiting.remove(host) {
                self.actions.push_back(RolloutAction::End {
                    host,
                    outcome: outcome.clone(),
                    took_ms: 0,
                });
            } else if self.is_running(host) {
                self.handle_stop_host(now, host, reason.clone());
            } else {
                continue;
            }
            stopped.push(host);
        }
        self.start_more(now);
        stopped
    }

    pub fn handle_stop_host(&mut self, now: MonoTime, host: HostId, reason: StopReason) {
        if let Some(running) = self.running.get_mut(&host).filter(|running| running.stop.is_none())
        {
            running.unqueue(now, self.timeouts);
            running.stop = Some((reason, now.max(self.settled_at)));
            self.next_scan = MonoTime::ZERO;
            self.actions.push_back(RolloutAction::Cancel(host));
        }
    }

    pub fn handle_timeout(&mut self, now: MonoTime) {
        self.end_overdue_waiting(now);
        if now >= self.next_scan {
            self.give_up_overdue(now);
        }
        self.start_more(now);
    }

    /// `None` once the job is over, and while it waits for nothing but a person.
    pub fn poll_timeout(&self) -> Option<MonoTime> {
        // A host may still come back at the very moment of its limit.
        let absent = self.waiting.has(Presence::Absent).then(|| self.absent_until.plus_ms(1));
        let away = self
            .away_until
            .filter(|_| self.waiting.has(Presence::Away))
            .map(|until| until.plus_ms(1));
        let pause = self.waves.paused_until.filter(|_| self.waiting.len() > 0);
        let scan = (!self.running.is_empty()).then_some(self.next_scan);
        [absent, away, pause, scan].into_iter().flatten().min().filter(|&at| at < MonoTime::NEVER)
    }

    pub fn poll_action(&mut self) -> Option<RolloutAction> {
        self.actions.pop_front()
    }

    fn start_more(&mut self, now: MonoTime) {
        let Some(first) = self.waiting.first_index() else { return };
        if let Some(error) = self.waves.too_many_errors() {
            self.end_all_waiting(&StopReason::new(Status::Skipped, Reason::TooManyErrors, error));
            return;
        }
        if self.running.is_empty() {
            self.waves.skip_to(first);
        }
        let room = if self.is_ready && !self.is_suspended {
            self.waves.room(now, self.running.len())
        } else {
            0
        };
        let hosts =
            self.waiting.take(Presence::Online, self.waiting.online_before(self.waves.end(), room));
        let is_turn_of_away = hosts.len() < room && self.waiting.has(Presence::Away);
        let wait_until = now.plus_ms(self.timeouts.wait_ms).max(self.settled_at);
        self.away_until = is_turn_of_away.then(|| self.away_until.unwrap_or(wait_until));
        if hosts.is_empty() {
            return;
        }
        for &host in &hosts {
            let limit_at = self.timeouts.limit_ms.map(|ms| now.plus_ms(ms));
            let running = Running { limit_at, ..Running::new(now, now, self.timeouts) };
            self.next_scan = self.next_scan.min(running.deadline(self.timeouts));
            self.running.insert(host, running);
        }
        self.waves.count_started(hosts.len() as u32);
        self.actions.push_back(RolloutAction::Start(hosts));
    }

    /// Tells a running host what it may have missed.
    fn reconnect(&mut self, now: MonoTime, host: HostId) {
        let timeouts = self.timeouts;
        let Some(running) = self.running.get_mut(&host) else { return };
        running.unqueue(now, timeouts);
        // A host that has already run the job answers a cancel with its result.
        if self.is_suspended && running.grant_until.is_some() {
            let error = "the master was restored or promoted before it started";
            running.stop = Some((StopReason::new(Status::Skipped, Reason::NotStarted, error), now));
        } else if running.stop.is_none()
            && !timeouts.read_only
            && running.grant_until.is_some_and(|at| now > at)
        {
            running.stop = Some((too_late(timeouts), now));
        }
        running.last_heard = now;
        // The task may begin only now, and its limit with it.
        running.limit_at = timeouts.limit_ms.map(|ms| now.plus_ms(ms));
        self.next_scan = self.next_scan.min(running.deadline(timeouts));
        self.actions.push_back(match running.stop {
            Some(_) => RolloutAction::Cancel(host),
            None => RolloutAction::Resend(host),
        });
    }

    fn give_up_overdue(&mut self, now: MonoTime) {
        let Self { timeouts, is_suspended, .. } = *self;
        let deadline = |running: &Running| {
            if is_suspended && running.stop.is_none() {
                MonoTime::NEVER
            } else {
                running.deadline(timeouts)
            }
        };
        for (host, running) in
            Vec::from_iter(self.running.extract_if(.., |_, running| now >= deadline(running)))
        {
            self.end_running(host, running.given_up(timeouts), now.ms_since(running.started));
        }
        let next = self.running.values().map(deadline).min().unwrap_or(MonoTime::NEVER);
        self.next_scan = next.max(now.plus_ms(MIN_SCAN_INTERVAL_MS));
    }

    fn end_running(&mut self, host: HostId, outcome: Outcome, took_ms: u64) {
        if outcome.status != Status::Ok {
            self.waves.count_not_ok();
        }
        self.actions.push_back(RolloutAction::End { host, outcome, took_ms });
    }

    fn end_overdue_waiting(&mut self, now: MonoTime) {
        for (presence, until) in
            [(Presence::Absent, Some(self.absent_until)), (Presence::Away, self.away_until)]
        {
            if until.is_some_and(|until| now > until) && self.waiting.has(presence) {
                self.end_waiting(presence, &too_late(self.timeouts));
            }
        }
    }

    /// Returns how many hosts were waiting.
    fn end_all_waiting(&mut self, reason: &StopReason) -> usize {
        let count = self.waiting.len();
        for presence in [Presence::Online, Presence::Queued, Presence::Away, Presence::Absent] {
            self.end_waiting(presence, reason);
        }
        count
    }

    fn end_waiting(&mut self, presence: Presence, reason: &StopReason) {
        let outcome = self.outcome_of_waiting(reason);
        let end = |host| RolloutAction::End { host, outcome: outcome.clone(), took_ms: 0 };
        self.actions.extend(self.waiting.take(presence, usize::MAX).into_iter().map(end));
    }

    fn outcome_of_waiting(&self, reason: &StopReason) -> Outcome {
        if self.is_inherited && !self.timeouts.read_only {
            let error = format!(
                "{}, but it may have run before the master was restored or promoted",
                reason.error
            );
            Outcome::not_ok(Status::Lost, error).with_code(Reason::HostLost)
        } else {
            reason.to_outcome()
        }
    }
}

fn too_late(timeouts: Timeouts) -> StopReason {
    let error = format!("offline, and not back within {}", format_duration(timeouts.wait_ms));
    StopReason::new(Status::Unreachable, Reason::HostOffline, error)
}
