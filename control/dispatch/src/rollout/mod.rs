//! One job's hosts, from waiting to exactly one final status each.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use covey_job::{HostId, Outcome, Status, UnixMs, format_duration};
use serde::{Deserialize, Serialize};

/// How long a host has to stop, once cancelled or over its limit. One whose disk hangs never does.
const CANCEL_PATIENCE_MS: u64 = 5000;
/// Even with `-t 0`, a ping needs time to come back.
const MIN_PING_PATIENCE_MS: u64 = 2000;

/// How long a job waits for its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patience {
    /// For an offline host, from the job's submission.
    pub wait_ms: u64,
    /// For word from a started host.
    pub lost_after_ms: u64,
    /// For the whole task. The host enforces it, and is lost if it does not.
    pub limit_ms: Option<u64>,
    /// The task changes nothing, so a silent host is `unreachable`, and never `lost`.
    pub harmless: bool,
}

/// Why a job was stopped. It becomes the result of each host that it stops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Halt {
    pub status: Status,
    pub error: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Record that these hosts may have started, and only then send their grants.
    Start(Vec<HostId>),
    /// Send this host's grant again: it may have missed it, and never runs a job twice.
    Resend(HostId),
    Cancel(HostId),
    /// Record a host's one final status. `took_ms` counts from its start.
    End {
        host: HostId,
        outcome: Outcome,
        took_ms: u64,
    },
}

pub struct Rollout {
    patience: Patience,
    wait_until: UnixMs,
    waiting: BTreeSet<HostId>,
    running: BTreeMap<HostId, Running>,
    /// No running host is due before this, though none need be due then.
    check_at: UnixMs,
    halt: Option<Halt>,
    actions: VecDeque<Action>,
}

struct Running {
    started: UnixMs,
    heard: UnixMs,
    /// Set when this host alone was stopped.
    halt: Option<Halt>,
}

impl Rollout {
    pub fn new(
        created: UnixMs,
        patience: Patience,
        hosts: impl IntoIterator<Item = HostId>,
    ) -> Self {
        Self {
            patience,
            wait_until: created + patience.wait_ms,
            waiting: hosts.into_iter().collect(),
            running: BTreeMap::new(),
            check_at: UnixMs::MAX,
            halt: None,
            actions: VecDeque::new(),
        }
    }

    /// Takes up a host that an earlier master started. Its silence counts from `now`.
    pub fn restore_started(&mut self, now: UnixMs, host: HostId, started: UnixMs) {
        if self.waiting.remove(&host) {
            self.running.insert(host, Running { started, heard: now, halt: None });
            let due = self.running[&host].deadline(self.patience, self.halt.is_some()).0;
            self.check_at = self.check_at.min(due);
        }
    }

    pub fn is_over(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn is_running(&self, host: HostId) -> bool {
        self.running.contains_key(&host)
    }

    /// The host is running and has not been told to stop, so a grant may go to it.
    pub fn may_grant(&self, host: HostId) -> bool {
        self.halt.is_none() && self.running.get(&host).is_some_and(|host| host.halt.is_none())
    }

    /// These hosts are online: at submission, or since they have just connected.
    pub fn handle_online(&mut self, now: UnixMs, hosts: impl IntoIterator<Item = HostId>) {
        let mut starting = Vec::new();
        for host in hosts {
            if self.is_running(host) {
                self.handle_heard(now, host);
                let resend = self.may_grant(host);
                self.actions.push_back(if resend {
                    Action::Resend(host)
                } else {
                    Action::Cancel(host)
                });
            } else if now <= self.wait_until && self.waiting.contains(&host) {
                self.restore_started(now, host, now);
                starting.push(host);
            }
        }
        if !starting.is_empty() {
            self.actions.push_back(Action::Start(starting));
        }
    }

    pub fn handle_heard(&mut self, now: UnixMs, host: HostId) {
        if self.may_grant(host) {
            self.running.entry(host).and_modify(|host| host.heard = now);
        }
    }

    /// Takes a running host's result. Any other host's is ignored.
    pub fn handle_result(&mut self, now: UnixMs, host: HostId, mut outcome: Outcome) {
        let Some(running) = self.running.remove(&host) else { return };
        if let Some(halt) = running.halt.as_ref().or(self.halt.as_ref())
            && outcome.status == Status::Cancelled
        {
            (outcome.status, outcome.error) = (halt.status, Some(halt.error.clone()));
        }
        let took_ms = now.saturating_sub(running.started);
        self.actions.push_back(Action::End { host, outcome, took_ms });
    }

    /// Starts no more hosts, and says how many that holds back.
    pub fn handle_hold(&mut self) -> usize {
        self.end_waiting(Status::Skipped, "held back before it started")
    }

    pub fn handle_halt(&mut self, halt: Halt) {
        if self.halt.is_none() {
            let status =
                if halt.status == Status::Cancelled { Status::Skipped } else { halt.status };
            self.end_waiting(status, &halt.error);
            self.actions.extend(self.running.keys().map(|&host| Action::Cancel(host)));
            self.halt = Some(halt);
            self.check_at = 0;
        }
    }

    pub fn handle_halt_host(&mut self, host: HostId, halt: Halt) {
        if let Some(running) = self.running.get_mut(&host) {
            running.halt = Some(halt);
            self.check_at = 0;
            self.actions.push_back(Action::Cancel(host));
        }
    }

    pub fn handle_timeout(&mut self, now: UnixMs) {
        if now > self.wait_until {
            let waited = format_duration(self.patience.wait_ms);
            self.end_waiting(
                Status::Unreachable,
                &format!("offline, and not back within {waited}"),
            );
        }
        if now < self.check_at {
            return;
        }
        let (patience, halted) = (self.patience, self.halt.is_some());
        let due = |host: &Running| host.deadline(patience, halted);
        for (host, running) in self.running.extract_if(.., |_, host| now >= due(host).0) {
            let outcome = match due(&running).1 {
                Some(ms) if patience.harmless => Outcome::not_ok(
                    Status::Unreachable,
                    format!("no answer within {}", format_duration(ms)),
                ),
                Some(ms) => Outcome::not_ok(
                    Status::Lost,
                    format!("started, then out of touch for {}", format_duration(ms)),
                ),
                None => {
                    Outcome::not_ok(Status::Lost, "it should have stopped, and has not said so")
                }
            };
            let took_ms = now.saturating_sub(running.started);
            self.actions.push_back(Action::End { host, outcome, took_ms });
        }
        // The floor keeps a large job from being scanned once for each of its hosts.
        let next = self.running.values().map(|host| due(host).0).min();
        self.check_at = next.map_or(UnixMs::MAX, |next| next.max(now + 100));
    }

    pub fn poll_timeout(&self) -> Option<UnixMs> {
        let waiting = (!self.waiting.is_empty()).then_some(self.wait_until + 1);
        waiting.into_iter().chain((!self.running.is_empty()).then_some(self.check_at)).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn end_waiting(&mut self, status: Status, error: &str) -> usize {
        let waiting = std::mem::take(&mut self.waiting);
        let end = |&host| Action::End { host, outcome: Outcome::not_ok(status, error), took_ms: 0 };
        self.actions.extend(waiting.iter().map(end));
        waiting.len()
    }
}

impl Running {
    /// When to stop waiting for it and, if silence is what sets that time, how long a silence.
    fn deadline(&self, patience: Patience, halted: bool) -> (UnixMs, Option<u64>) {
        let Patience { wait_ms, lost_after_ms, limit_ms, harmless } = patience;
        let ping_ms = if harmless { wait_ms.max(MIN_PING_PATIENCE_MS) } else { u64::MAX };
        let silence_ms = lost_after_ms.min(ping_ms);
        let cancelled = (halted || self.halt.is_some()).then_some(self.heard);
        let over_limit = limit_ms.map(|limit_ms| self.started + limit_ms);
        let stops =
            cancelled.into_iter().chain(over_limit).map(|at| (at + CANCEL_PATIENCE_MS, None));
        stops.fold((self.heard + silence_ms, Some(silence_ms)), Ord::min)
    }
}
