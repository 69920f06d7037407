//! One job's hosts, from waiting to exactly one final status each.

mod queue;
mod running;
#[cfg(test)]
mod tests;
mod waves;

use std::collections::{BTreeMap, VecDeque};

use covey_report::{Outcome, Paused, Status};
use covey_spec::{Pace, Pause};
use covey_types::{HostId, UnixMs, format_duration};
use serde::{Deserialize, Serialize};

use self::queue::{Presence, Queue};
use self::running::Running;
use self::waves::Waves;

/// How long a job waits for its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    /// For an offline host: from the submission or, if it has been online since, from its turn.
    pub wait_ms: u64,
    /// For word from a started host.
    pub lost_after_ms: u64,
    /// For the whole task. The host enforces it, and is lost if it does not.
    pub limit_ms: Option<u64>,
    /// The task changes nothing, so a silent host is `unreachable`, and never `lost`.
    #[serde(rename = "harmless")]
    pub read_only: bool,
}

/// Why a job was stopped. It becomes the result of each host that it stops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StopReason {
    pub status: Status,
    pub error: String,
    /// What a transfer has staged is of no use to a later one.
    #[serde(default)]
    pub discard: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RolloutAction {
    /// Record that these hosts may have started, and only then send their grants.
    Start(Vec<HostId>),
    /// Send this host's grant again: it may have missed it, and never runs a job twice.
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
    patience: Timeouts,
    waiting: Queue,
    waves: Waves,
    ready: bool,
    /// Hosts may have done more than it knows of.
    is_inherited: bool,
    is_suspended: bool,
    absent_until: UnixMs,
    /// Set once it is the turn of the hosts that have gone away.
    away_until: Option<UnixMs>,
    /// Before this, hosts may still be finding a master that has restarted.
    settled_at: UnixMs,
    running: BTreeMap<HostId, Running>,
    /// No running host is due before this, though none need be due then.
    check_at: UnixMs,
    actions: VecDeque<RolloutAction>,
}

impl Rollout {
    /// `hosts` are in the order in which to start them, each with whether it has been online since
    /// `created`. None starts before [`Self::handle_online`] names it.
    pub fn new(
        created: UnixMs,
        patience: Timeouts,
        pace: Pace,
        hosts: impl IntoIterator<Item = (HostId, bool)>,
    ) -> Self {
        let presence = |seen| if seen { Presence::Away } else { Presence::Absent };
        let waiting = Queue::new(hosts.into_iter().map(|(host, seen)| (host, presence(seen))));
        Self {
            patience,
            waves: Waves::new(pace, waiting.len() as u32),
            waiting,
            ready: true,
            is_inherited: false,
            is_suspended: false,
            absent_until: created + patience.wait_ms,
            away_until: None,
            settled_at: 0,
            running: BTreeMap::new(),
            check_at: UnixMs::MAX,
            actions: VecDeque::new(),
        }
    }

    /// Starts no host until [`Self::handle_ready`].
    pub fn await_ready(&mut self) {
        self.ready = false;
    }

    /// For a master whose record may be out of date. While it is suspended, which lasts until it is continued, it
    /// starts no host, repeats no grant, and gives no host up for its silence.
    pub fn inherit(&mut self, is_suspended: bool) {
        (self.is_inherited, self.is_suspended) = (true, is_suspended);
    }

    pub fn handle_ready(&mut self, now: UnixMs) {
        self.ready = true;
        self.start_more(now);
    }

    /// Takes up what an earlier master did: the hosts that it started, with when, and those that
    /// ended. No host is given up for its silence before `settled_at`.
    pub fn restore(
        &mut self,
        now: UnixMs,
        settled_at: UnixMs,
        started: impl IntoIterator<Item = (HostId, UnixMs)>,
        ended: impl IntoIterator<Item = (HostId, Status)>,
    ) {
        (self.settled_at, self.check_at) = (settled_at, 0);
        for (host, started) in started {
            let running = Running::new(started, settled_at, self.patience);
            self.running.extend(self.waiting.remove(host).then_some((host, running)));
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

    pub fn running(&self) -> impl Iterator<Item = HostId> {
        self.running.keys().copied()
    }

    /// The host is online, and waits only for its wave, or for the job to be ready.
    pub fn awaits_turn(&self, host: HostId) -> bool {
        self.waiting.presence(host) == Some(Presence::Online)
    }

    /// The host is online, and has earlier jobs to run first.
    pub fn is_queued(&self, host: HostId) -> bool {
        self.waiting.presence(host) == Some(Presence::Queued)
            || self.running.get(&host).is_some_and(|it| it.is_queued)
    }

    /// Whether the job has been waiting for this host, which has just connected: it was offline at
    /// the submission or at its turn, or it never got its grant.
    pub fn has_waited_for(&self, host: HostId) -> bool {
        match self.waiting.presence(host) {
            Some(Presence::Absent) => true,
            Some(Presence::Away) => self.away_until.is_some(),
            Some(Presence::Online | Presence::Queued) => false,
            None => self.running.get(&host).is_some_and(|it| it.grant_until.is_some()),
        }
    }

    pub fn started_at(&self, host: HostId) -> Option<UnixMs> {
        self.running.get(&host).map(|it| it.started)
    }

    pub fn waiting(&self) -> impl Iterator<Item = HostId> {
        self.waiting.hosts()
    }

    pub fn is_running(&self, host: HostId) -> bool {
        self.running.contains_key(&host)
    }

    /// The host is running and has not been told to stop, so a grant may go to it.
    pub fn may_grant(&self, host: HostId) -> bool {
        self.running.get(&host).is_some_and(|host| host.halt.is_none() && !host.is_queued)
    }

    /// When it becomes too late for a host to start, unless it has shown that it has the job.
    pub fn start_by(&self, host: HostId) -> Option<UnixMs> {
        self.running.get(&host)?.grant_until
    }

    pub fn paused(&self) -> Option<Paused> {
        let seconds = match self
            .is_suspended
            .then_some(Pause::Confirm)
            .or(self.waves.pause())
            .filter(|_| self.is_suspended || self.waiting.len() > 0)?
        {
            Pause::Ms(ms) => Some(ms as f64 / 1000.0),
            Pause::Confirm => None,
        };
        Some(Paused { started: self.waves.started, waiting: self.waiting.len() as u32, seconds })
    }

    /// These hosts are online and free to start: at submission, since they have just connected, or since they are no longer queued.
    pub fn handle_online(&mut self, now: UnixMs, hosts: impl IntoIterator<Item = HostId>) {
        self.end_overdue_waiting(now);
        let mut returned = Vec::new();
        for host in hosts {
            returned
                .extend((self.waiting.presence(host) == Some(Presence::Absent)).then_some(host));
            self.waiting.set(host, Presence::Online);
            self.reconnect(now, host);
        }
        self.start_more(now);
        returned.retain(|&host| self.waiting.presence(host).is_some());
        self.actions.extend(returned.into_iter().map(RolloutAction::Returned));
    }

    /// This host is online, but is not to start before [`Self::handle_online`] names it. No time limit applies meanwhile.
    pub fn handle_queued(&mut self, now: UnixMs, host: HostId) {
        self.end_overdue_waiting(now);
        if self.waiting.presence(host) == Some(Presence::Absent) {
            self.actions.push_back(RolloutAction::Returned(host));
        }
        self.waiting.set(host, Presence::Queued);
        let is_suspended = self.is_suspended;
        let may_wait = |it: &&mut Running| {
            it.halt.is_none() && !is_suspended && it.grant_until.is_some_and(|until| now <= until)
        };
        match self.running.get_mut(&host).filter(may_wait) {
            Some(running) => running.is_queued = true,
            None => self.reconnect(now, host),
        }
    }

    pub fn handle_offline(&mut self, now: UnixMs, host: HostId) {
        if let Some(running) = self.running.get_mut(&host) {
            running.unqueue(now, self.patience);
            running.limit_at = None;
            self.check_at = self.check_at.min(running.deadline(self.patience).0);
        }
        if matches!(self.waiting.presence(host), Some(Presence::Online | Presence::Queued)) {
            self.waiting.set(host, Presence::Away);
            self.away_until = None;
            self.start_more(now);
        }
    }

    /// The host has shown that it has the job.
    pub fn handle_heard(&mut self, now: UnixMs, host: HostId) {
        if let Some(running) = self.running.get_mut(&host) {
            if running.is_queued {
                running.unqueue(now, self.patience);
                self.check_at = 0;
            }
            (running.heard, running.grant_until) = (now, None);
        }
    }

    /// Takes a running host's result. Any other host's is ignored.
    pub fn handle_result(&mut self, now: UnixMs, host: HostId, mut outcome: Outcome) {
        let Some(running) = self.running.remove(&host) else { return };
        if let Some((halt, _)) = running.halt.filter(|_| outcome.status == Status::Cancelled) {
            (outcome.status, outcome.error) = (halt.status, Some(halt.error));
        }
        self.end_running(host, outcome, now.saturating_sub(running.started));
        self.start_more(now);
    }

    /// Ends a pause, and says how many hosts were waiting for that.
    pub fn handle_continue(&mut self, now: UnixMs) -> Option<usize> {
        let waiting = self.paused()?.waiting;
        if std::mem::take(&mut self.is_suspended) {
            self.running.values_mut().for_each(|host| host.heard = now);
            self.check_at = 0;
        }
        if self.waves.has_ended(self.running.len()) {
            self.waves.open_next();
        }
        self.start_more(now);
        Some(waiting as usize)
    }

    /// Starts no more hosts, and says how many that holds back.
    pub fn handle_hold(&mut self) -> usize {
        self.end_all_waiting(Status::Skipped, "held back before it started")
    }

    pub fn handle_stop(&mut self, now: UnixMs, halt: &StopReason) {
        let status = if halt.status == Status::Cancelled { Status::Skipped } else { halt.status };
        self.end_all_waiting(status, &halt.error);
        for host in Vec::from_iter(self.running.keys().copied()) {
            self.handle_stop_host(now, host, halt.clone());
        }
    }

    pub fn handle_stop_host(&mut self, now: UnixMs, host: HostId, halt: StopReason) {
        if let Some(running) = self.running.get_mut(&host).filter(|host| host.halt.is_none()) {
            running.unqueue(now, self.patience);
            running.halt = Some((halt, now.max(self.settled_at)));
            self.check_at = 0;
            self.actions.push_back(RolloutAction::Cancel(host));
        }
    }

    pub fn handle_timeout(&mut self, now: UnixMs) {
        self.end_overdue_waiting(now);
        if now >= self.check_at {
            let (patience, is_suspended) = (self.patience, self.is_suspended);
            let due = |host: &Running| {
                if is_suspended && host.halt.is_none() {
                    UnixMs::MAX
                } else {
                    host.deadline(patience).0
                }
            };
            for (host, running) in
                Vec::from_iter(self.running.extract_if(.., |_, it| now >= due(it)))
            {
                let took_ms = now.saturating_sub(running.started);
                self.end_running(host, running.given_up(patience), took_ms);
            }
            // The floor keeps a large job from being scanned once for each of its hosts.
            let next = self.running.values().map(due).min();
            self.check_at = next.map_or(UnixMs::MAX, |next| next.max(now + 100));
        }
        self.start_more(now);
    }

    /// `None` once the job is over, and while it waits for nothing but a person.
    pub fn poll_timeout(&self) -> Option<UnixMs> {
        let absent = self.waiting.has(Presence::Absent).then_some(self.absent_until);
        let away = self.away_until.filter(|_| self.waiting.has(Presence::Away));
        let pause =
            self.waves.paused_until.filter(|&at| at < UnixMs::MAX && self.waiting.len() > 0);
        let running =
            Some(self.check_at).filter(|&at| at < UnixMs::MAX && !self.running.is_empty());
        absent.into_iter().chain(away).map(|until| until + 1).chain(pause).chain(running).min()
    }

    pub fn poll_action(&mut self) -> Option<RolloutAction> {
        self.actions.pop_front()
    }

    fn start_more(&mut self, now: UnixMs) {
        let Some(first) = self.waiting.first_place() else { return };
        if let Some(verdict) = self.waves.verdict() {
            self.end_all_waiting(Status::Skipped, &verdict);
            return;
        }
        if self.running.is_empty() {
            self.waves.pass_on_to(first);
        }
        let room = if self.ready && !self.is_suspended {
            self.waves.room(now, self.running.len())
        } else {
            0
        };
        let hosts =
            self.waiting.take(Presence::Online, self.waiting.online_before(self.waves.end(), room));
        let wait_until = now + self.patience.wait_ms;
        let their_turn = hosts.len() < room && self.waiting.has(Presence::Away);
        self.away_until =
            their_turn.then(|| self.away_until.unwrap_or(wait_until.max(self.settled_at)));
        for &host in &hosts {
            let limit_at = self.patience.limit_ms.map(|ms| now + ms);
            let running = Running { limit_at, ..Running::new(now, now, self.patience) };
            self.check_at = self.check_at.min(running.deadline(self.patience).0);
            self.running.insert(host, running);
        }
        if !hosts.is_empty() {
            self.waves.count_started(hosts.len() as u32);
            self.actions.push_back(RolloutAction::Start(hosts));
        }
    }

    /// Tells a running host what it may have missed.
    fn reconnect(&mut self, now: UnixMs, host: HostId) {
        let (patience, too_late) = (self.patience, self.too_late());
        let Some(running) = self.running.get_mut(&host) else { return };
        running.unqueue(now, patience);
        if running.halt.is_none()
            && !patience.read_only
            && running.grant_until.is_some_and(|at| now > at)
        {
            running.halt = Some((
                StopReason { status: Status::Unreachable, error: too_late, discard: false },
                now,
            ));
        }
        // The cancel draws out the result of a host that has already run it.
        if self.is_suspended && running.grant_until.is_some() {
            let error = "the master was restored or promoted before it started".into();
            running.halt =
                Some((StopReason { status: Status::Skipped, error, discard: false }, now));
        }
        running.heard = now;
        // The task may begin only now, and its limit with it.
        running.limit_at = patience.limit_ms.map(|limit_ms| now + limit_ms);
        self.check_at = self.check_at.min(running.deadline(patience).0);
        let action =
            if running.halt.is_some() { RolloutAction::Cancel } else { RolloutAction::Resend };
        self.actions.push_back(action(host));
    }

    fn end_running(&mut self, host: HostId, outcome: Outcome, took_ms: u64) {
        if outcome.status != Status::Ok {
            self.waves.count_not_ok();
        }
        self.actions.push_back(RolloutAction::End { host, outcome, took_ms });
    }

    fn end_overdue_waiting(&mut self, now: UnixMs) {
        let limits =
            [(Presence::Absent, Some(self.absent_until)), (Presence::Away, self.away_until)];
        for (presence, until) in limits {
            if until.is_some_and(|until| now > until) && self.waiting.has(presence) {
                self.end_waiting(presence, Status::Unreachable, &self.too_late());
            }
        }
    }

    fn end_all_waiting(&mut self, status: Status, error: &str) -> usize {
        let count = self.waiting.len();
        for presence in [Presence::Online, Presence::Queued, Presence::Away, Presence::Absent] {
            self.end_waiting(presence, status, error);
        }
        count
    }

    fn end_waiting(&mut self, presence: Presence, status: Status, error: &str) {
        let outcome = match self.is_inherited && !self.patience.read_only {
            true => Outcome::not_ok(
                Status::Lost,
                format!("{error}, but it may have run before the master was restored or promoted"),
            ),
            false => Outcome::not_ok(status, error),
        };
        let end = |host| RolloutAction::End { host, outcome: outcome.clone(), took_ms: 0 };
        self.actions.extend(self.waiting.take(presence, usize::MAX).into_iter().map(end));
    }

    fn too_late(&self) -> String {
        format!("offline, and not back within {}", format_duration(self.patience.wait_ms))
    }
}
