//! The master, wired as `covey-master` wires it. Its store is a map, which a commit takes time to reach.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use covey_report::Status;
use covey_rollout::{Rollout, RolloutAction, Timeouts};
use covey_spec::{JobSpec, Operation, Pace};
use covey_swarm::Time;
use covey_tree::{Inbound, RoutingAction, RoutingTable};
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId, Key, UnixMs};
use covey_wire::{Down, Grant, Up};

use super::Defect;
use super::world::{Event, MASTER, World};

/// A slow disk's sync.
const COMMIT_TAKES: Duration = Duration::from_millis(10);
const WAIT_MS: u64 = 15_000;
const LOST_AFTER_MS: u64 = 60_000;
const RECONNECT_MS: u64 = 10_000;
const DELIVERY_MS: u64 = 3000;

#[derive(Default)]
pub(super) struct Master {
    pub(super) routing_table: RoutingTable,
    pub(super) last_result_at: Time,
    rollouts: BTreeMap<JobId, Rollout>,
    staged: Vec<(JobId, Decision)>,
    store: BTreeMap<JobId, Stored>,
    timer: Option<UnixMs>,
}

struct Stored {
    spec: JobSpec,
    targets: Vec<HostId>,
    started: Vec<(HostId, UnixMs)>,
    ended: BTreeMap<HostId, Vec<Status>>,
}

/// Nothing follows from one until it has been committed.
enum Decision {
    Start(Vec<HostId>),
    Grant(HostId),
    End(HostId, Status),
    Tell(HostId, Down),
}

impl Master {
    pub(super) fn statuses(&self, job: JobId, host: u32) -> &[Status] {
        self.store[&job].ended.get(&HostId(host)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn crash(&mut self) {
        (self.routing_table, self.rollouts, self.staged, self.timer) = Default::default();
    }
}

impl World<'_> {
    pub(super) fn submit(&mut self, targets: &[u32]) -> JobId {
        let (now, targets) = (self.now_ms(), Vec::from_iter(targets.iter().copied().map(HostId)));
        let spec = JobSpec {
            sealed: None,
            flow: None,
            id: JobId::next(None, now, 0),
            created_at: covey_types::Timestamp::from_ms(now),
            utc_offset_seconds: 0,
            run_as: None,
            limit_ms: None,
            lost_after_ms: LOST_AFTER_MS,
            requires: Default::default(),
            operation: Operation::Ping,
        };
        let (id, routing_table) = (spec.id, &self.master.routing_table);
        let online = Vec::from_iter(
            targets.iter().copied().filter(|&it| routing_table.parent(it).is_some()),
        );
        self.master
            .store
            .insert(id, Stored { spec, targets, started: Vec::new(), ended: BTreeMap::new() });
        self.master.rollouts.insert(id, self.rollout_of(id));
        self.drive(id, |rollout| rollout.handle_online(now, online));
        self.finish_turn();
        id
    }

    pub(super) fn restore_master(&mut self) {
        for id in Vec::from_iter(self.master.store.keys().copied()) {
            let (mut rollout, now) = (self.rollout_of(id), self.now_ms());
            let Stored { started, ended, .. } = &self.master.store[&id];
            let ended = ended.iter().map(|(&host, statuses)| (host, statuses[0]));
            rollout.restore(now, now + RECONNECT_MS, started.iter().copied(), ended);
            self.master.rollouts.insert(id, rollout);
            self.drive(id, |_| ());
        }
        self.finish_turn();
    }

    /// With no frame, the host's link has closed.
    pub(super) fn master_hears(&mut self, host: u32, frame: Option<Bytes>) {
        let now_ms = self.now_ms();
        match frame.and_then(|frame| decode(&frame)) {
            Some(Up::Heartbeat) => {
                self.master.routing_table.send(&[HostId(host)], &Down::Heartbeat { now_ms })
            }
            Some(message) => {
                self.master.routing_table.handle_message(HostId(host), Key::default(), message)
            }
            None => self.master.routing_table.handle_closed(HostId(host)),
        }
        self.finish_turn();
    }

    pub(super) fn wake_master(&mut self) {
        let now = self.now_ms();
        if self.master.timer.take_if(|due| *due <= now).is_some() {
            self.drive_all(|rollout| rollout.handle_timeout(now));
            self.finish_turn();
        }
    }

    pub(super) fn commit(&mut self) {
        let now = self.now_ms();
        for (job, decision) in std::mem::take(&mut self.master.staged) {
            let stored = self.master.store.get_mut(&job).expect("only stored jobs are decided");
            match decision {
                Decision::Start(hosts) => {
                    stored.started.extend(hosts.iter().map(|&host| (host, now)));
                    self.send_grants(job, hosts);
                }
                Decision::Grant(host) => self.send_grants(job, vec![host]),
                Decision::End(host, status) => {
                    stored.ended.entry(host).or_default().push(status);
                    self.master.last_result_at = self.free_at(MASTER);
                }
                Decision::Tell(host, message) => self.master.routing_table.send(&[host], &message),
            }
        }
        self.finish_turn();
    }

    fn rollout_of(&self, job: JobId) -> Rollout {
        let (Stored { spec, targets, .. }, read_only) =
            (&self.master.store[&job], self.scenario.task.is_none());
        // A ping of a million hosts is given longer, as its user would give it with `-t`.
        let wait_ms = if read_only { LOST_AFTER_MS } else { WAIT_MS };
        let patience =
            Timeouts { wait_ms, lost_after_ms: LOST_AFTER_MS, limit_ms: None, read_only };
        let pace = Pace { fanout: self.scenario.fanout, ..Pace::default() };
        Rollout::new(
            spec.created_at.as_ms(),
            patience,
            pace,
            targets.iter().map(|&host| (host, true)),
        )
    }

    fn send_grants(&mut self, job: JobId, mut hosts: Vec<HostId>) {
        let (now, spec) = (self.now_ms(), self.master.store[&job].spec.encode());
        hosts.retain(|&host| self.master.rollouts[&job].may_grant(host));
        hosts.sort_by_cached_key(|&host| self.master.routing_table.parent(host));
        for hosts in hosts.chunks(Grant::MAX_HOSTS) {
            let by_ms =
                self.master.rollouts[&job].start_by(hosts[0]).map(|by| by.max(now + DELIVERY_MS));
            let grant = encode(&Grant::new(covey_types::Timestamp::from_ms(now), 0, &spec, hosts))
                .to_vec()
                .into();
            self.master
                .routing_table
                .send(hosts, &Down::Start { job, spec: spec.clone().into(), grant, by_ms });
            self.spend(MASTER, self.scenario.costs.master / 2 * hosts.len() as u32);
        }
    }

    fn finish_turn(&mut self) {
        loop {
            if let Some(heard) = self.master.routing_table.poll_inbound() {
                self.hear(heard);
                continue;
            }
            match self.master.routing_table.poll_action() {
                Some(RoutingAction::Send(host, frame)) => {
                    self.send_down(MASTER, host.0, Some(frame), Duration::ZERO)
                }
                Some(RoutingAction::Close(host)) => {
                    self.close_door(MASTER, host.0);
                    self.master.routing_table.handle_closed(host);
                }
                None => break,
            }
        }
        let due = self.master.rollouts.values().filter_map(Rollout::poll_timeout).min();
        if let Some(due) = due.filter(|&due| self.master.timer.is_none_or(|set| due < set)) {
            self.master.timer = Some(due);
            self.queue.push(
                self.now + Duration::from_millis(due.saturating_sub(self.now_ms())),
                Event::Timer,
            );
        }
    }

    fn hear(&mut self, heard: Inbound) {
        let now = self.now_ms();
        match heard {
            Inbound::Hello { host, parent, hello, .. } => {
                let has_way = self.master.routing_table.admit(host, parent);
                while let Some(heard) = self.master.routing_table.poll_inbound() {
                    self.hear(heard);
                }
                if has_way {
                    self.master.routing_table.send(&[host], &Down::Welcome { now_ms: now });
                    hello
                        .jobs
                        .iter()
                        .for_each(|&job| self.drive(job, |it| it.handle_heard(now, host)));
                    self.drive_all(|rollout| rollout.handle_online(now, [host]));
                }
            }
            Inbound::Offline { host } => {
                self.drive_all(|rollout| rollout.handle_offline(now, host))
            }
            Inbound::Message { host, message: message @ Up::Authenticated { .. } } => {
                let opened = covey_wire::HostSecrets::new(super::agent::secret_of(host.0))
                    .verify_up(message);
                let Some(Up::Result { job, outcome }) = opened else { return };
                self.spend(MASTER, self.scenario.costs.master / 2);
                let is_repeat = !self.master.rollouts[&job].is_running(host);
                if is_repeat && self.scenario.defect == Some(Defect::MasterRecordsRepeats) {
                    self.stage(job, Decision::End(host, outcome.status));
                }
                self.drive(job, |rollout| rollout.handle_result(now, host, outcome));
                if self.scenario.task.is_some() {
                    self.stage(job, Decision::Tell(host, Down::Recorded { job }));
                }
            }
            Inbound::Message { .. } => {}
        }
    }

    fn drive_all(&mut self, tell: impl Fn(&mut Rollout)) {
        Vec::from_iter(self.master.rollouts.keys().copied())
            .into_iter()
            .for_each(|job| self.drive(job, &tell));
    }

    fn drive(&mut self, job: JobId, tell: impl FnOnce(&mut Rollout)) {
        let Some(rollout) = self.master.rollouts.get_mut(&job) else { return };
        tell(rollout);
        for action in Vec::from_iter(std::iter::from_fn(|| rollout.poll_action())) {
            let decision = match action {
                RolloutAction::Start(hosts) => Decision::Start(hosts),
                RolloutAction::Resend(host) => Decision::Grant(host),
                RolloutAction::Cancel(host) => {
                    Decision::Tell(host, Down::Cancel { job, discard: false })
                }
                RolloutAction::End { host, outcome, .. } => Decision::End(host, outcome.status),
                RolloutAction::Returned(_) => continue,
            };
            self.stage(job, decision);
        }
    }

    fn stage(&mut self, job: JobId, decision: Decision) {
        if self.master.staged.is_empty() {
            self.queue.push(self.free_at(MASTER) + COMMIT_TAKES, Event::Commit);
        }
        self.master.staged.push((job, decision));
    }
}
