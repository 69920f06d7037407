//! Running jobs: carries out what each one's [`Rollout`] decides.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Context;
use covey_base::frame;
use covey_report::{Event, OutputChunk, Paused, Status, Summary};
use covey_rollout::{Rollout, RolloutAction, StopReason};
use covey_spec::{JobSpec, Operation};
use covey_types::{HostId, JobId, UnixMs};
use covey_wire::{Down, GRANT_PURPOSE, Grant, ToEndpoint};
use serde_bytes::ByteBuf;
use tokio::sync::{broadcast, watch};

use super::backlog::Position;
use super::input::Supplies;
use super::output::LiveTails;
use super::seals::Seals;
use super::transfer::Transfer;
use super::{Fleet, steady_ms};
use crate::store::{
    Approval, JOBS, JobRecord, Plan, RESULTS, RETURNED, SEALS, UNFINISHED, WAVES, WORK, Wave, Work,
};

/// An agent that has lost its link may wait this long before it tries to connect.
pub(super) const RECONNECT_MS: u64 = 10_000;

/// However short the wait for offline hosts, a grant has this long to arrive.
const DELIVERY_MS: u64 = 3000;
/// A host that starts this long after the submission may have run so many other jobs that it takes this one for a forgotten one.
const LATE_START_MS: u64 = 1000;

pub(super) struct Job {
    pub(super) record: JobRecord,
    /// By the steady clock. Absent if an earlier leader took the job in.
    pub(super) submitted_ms: Option<UnixMs>,
    pub(super) spec: ByteBuf,
    pub(super) rollout: Rollout,
    pub(super) counts: Summary,
    /// What its results take in the store.
    pub(super) result_bytes: u64,
    /// The most hosts that can be running together.
    pub(super) at_once: u32,
    /// Changes when more results are durable or a pause begins, and closes when the summary is durable.
    pub(super) recorded: watch::Sender<Option<Paused>>,
    paused: Option<Paused>,
    pub(super) news: broadcast::Sender<News>,
    pub(super) transfer: Option<Transfer>,
    pub(super) tails: Option<LiveTails>,
    pub(super) supplies: Option<Supplies>,
    pub(super) seals: Option<Seals>,
}

#[derive(Clone)]
pub(crate) enum News {
    Progress { host: HostId, event: Event },
    Output { host: HostId, name: Arc<str>, piece: OutputChunk },
}

/// A way to follow a running job. Results are read from the store; news may be missed.
pub(crate) struct Watch {
    pub(crate) recorded: watch::Receiver<Option<Paused>>,
    pub(crate) news: broadcast::Receiver<News>,
}

impl Fleet {
    pub(super) fn load_jobs(&mut self) -> anyhow::Result<()> {
        let (state, now) = (self.state.clone(), steady_ms());
        self.last_job = state
            .down_from(JOBS, JobId(u64::MAX))
            .next()
            .transpose()?
            .map(|job| job.id)
            .max(Some(JobId(self.history.horizon)));
        for plan in state.all(UNFINISHED) {
            let mut plan = plan?;
            let id = plan.job;
            let record =
                state.get(JOBS, id)?.with_context(|| format!("the store lacks job {id}"))?;
            let spec: JobSpec = frame::decode(&plan.spec)?;
            let returned =
                state.rows_of(RETURNED, id, HostId(0)).collect::<anyhow::Result<BTreeSet<_>>>()?;
            if let Some(position) = Position::of(&record) {
                for &host in plan.absent.iter().chain(&returned) {
                    self.backlog.add(host, position.id, position.user.clone(), true);
                }
            }
            plan.absent.retain(|host| !returned.contains(host));
            let waves = state.rows_of(WAVES, id, HostId(0)).collect::<anyhow::Result<Vec<_>>>()?;
            let started = waves
                .iter()
                .flat_map(|wave| wave.hosts.iter().map(|&host| (host, wave.started_ms)));
            let (mut ended, mut result_bytes) = (Vec::new(), 0);
            for row in state.rows_of(RESULTS, id, 0) {
                let row = row?;
                result_bytes += RESULTS.put((id, 0), &row).size_bytes() as u64;
                self.backlog.remove(row.id, id);
                ended.push((row.id, row.result.outcome.status));
            }

            let job = self.add_job(record.created_ms, record, &spec, plan);
            job.result_bytes = result_bytes;
            job.record.is_inherited.then(|| job.rollout.inherit(job.record.is_suspended));
            if let Some(seals) = &mut job.seals {
                state
                    .rows_of(SEALS, id, HostId(0))
                    .try_for_each(|row| row.map(|it| seals.add(it)))?;
            }
            if !job.is_ready() {
                job.rollout.await_ready();
            }
            ended.iter().for_each(|&(host, status)| job.count(host, status));
            job.rollout.restore(now, now + RECONNECT_MS, started, ended);
            job.record.halt.iter().for_each(|halt| job.rollout.handle_stop(now, halt));
            self.drive(id, |_| ());
        }
        Ok(())
    }

    /// Gives the online hosts on which it has to wait for earlier jobs.
    pub(super) fn start_job(
        &mut self,
        record: JobRecord,
        spec: &JobSpec,
        plan: Plan,
    ) -> Vec<HostId> {
        let (id, now) = (record.id, steady_ms());
        let mut online =
            Vec::from_iter(plan.hosts.iter().copied().filter(|&host| self.tree.is_online(host)));
        let absent = plan.absent.clone();
        let job = self.add_job(now, record, spec, plan);
        job.submitted_ms = Some(now);
        if !job.is_ready() {
            job.rollout.await_ready();
        }
        if let Some(host) = job.record.end {
            self.staged.push(WORK.put((host, id), &Work { job: id, result: None, is_pull: false }));
        }
        let queued = self.queue_new_job(id, &absent, &mut online);
        self.drive(id, |rollout| {
            queued.iter().for_each(|&host| rollout.handle_queued(now, host));
            rollout.handle_online(now, online);
        });
        self.after_commit(move |fleet| fleet.summon_end(id));
        queued
    }

    /// `None` for a job that has ended, or never was.
    pub(crate) fn watch(&self, id: JobId) -> Option<Watch> {
        let job = self.jobs.get(&id)?;
        Some(Watch { recorded: job.recorded.subscribe(), news: job.news.subscribe() })
    }

    /// Call it when something that held the job has come.
    pub(super) fn let_go(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.transfer.iter_mut().for_each(|transfer| transfer.start_waiting());
        if job.is_ready() {
            self.drive(id, |rollout| rollout.handle_ready(steady_ms()));
        }
        self.after_commit(move |fleet| fleet.summon_end(id));
    }

    /// Says how many hosts it held back.
    pub(crate) fn hold(&mut self, id: JobId) -> usize {
        self.drive(id, Rollout::handle_hold).unwrap_or_else(|| self.hold_flow(id))
    }

    /// Ends a pause, and says how many hosts were waiting for that.
    pub(crate) fn resume(&mut self, id: JobId) -> Option<usize> {
        if self.flows.contains_key(&id) {
            return self.continue_flow(id);
        }
        let waiting = self.drive(id, |rollout| rollout.handle_continue(steady_ms()))??;
        let record = &mut self.jobs.get_mut(&id)?.record;
        if std::mem::take(&mut record.is_suspended) {
            self.staged.push(JOBS.put(id, record));
            self.let_go(id);
        }
        Some(waiting)
    }

    /// A job's running hosts and its waiting ones, as sets.
    pub(crate) fn open_hosts(&self, id: JobId) -> [Option<String>; 2] {
        let Some(Job { rollout, .. }) = self.jobs.get(&id) else { return [None, None] };
        let (queued, running): (Vec<_>, Vec<_>) =
            rollout.running().partition(|&host| rollout.is_queued(host));
        [self.fold(running), self.fold(rollout.waiting().chain(queued))]
    }

    pub(crate) fn paused_jobs(&self) -> BTreeSet<JobId> {
        let jobs = self.jobs.values().filter(|job| job.paused.is_some());
        let flows = self.flows.values().filter(|flow| flow.is_paused()).map(|flow| flow.record.id);
        jobs.flat_map(|job| job.record.step_of.into_iter().chain([job.record.id]))
            .chain(flows)
            .collect()
    }

    /// Says how many hosts had not ended.
    pub(crate) fn halt(&mut self, id: JobId, halt: StopReason) -> usize {
        let Some(job) = self.jobs.get_mut(&id) else { return 0 };
        let open = job.record.hosts - job.counts.total();
        if job.record.halt.is_none() && open > 0 {
            job.record.halt = Some(halt.clone());
            self.staged.push(JOBS.put(id, &job.record));
            self.drive(id, |rollout| rollout.handle_stop(steady_ms(), &halt));
        }
        open as usize
    }

    /// A host has connected, and has the `live` jobs.
    pub(super) fn handle_online(&mut self, host: HostId, live: &[JobId]) {
        for &job in live {
            match self.jobs.get_mut(&job) {
                Some(known) if known.rollout.is_running(host) => {
                    known.rollout.handle_heard(steady_ms(), host)
                }
                Some(Job { transfer: Some(transfer), .. }) if transfer.complete.contains(&host) => {
                    self.tree.join_swarm(job, &[host], true);
                }
                // It may have been started since the copy was made.
                Some(known) if known.record.is_suspended && known.record.halt.is_none() => {}
                known => {
                    let is_over = known.is_none();
                    if let Some(halt) =
                        self.state.get(JOBS, job).ok().flatten().and_then(|it| it.halt)
                    {
                        self.tree.send(host, Down::Cancel { job, discard: halt.discard });
                    }
                    self.tree.send(host, Down::Release { job });
                    if is_over {
                        self.tree.send(host, Down::Endpoint { job, message: ToEndpoint::Stop });
                    }
                }
            }
        }
        for job in self.jobs_in_order() {
            self.offer_host(job, host);
            if self.jobs[&job].transfer.as_ref().is_some_and(|it| it.has_end_at(host)) {
                self.after_commit(move |fleet| fleet.summon_end(job));
            }
        }
    }

    pub(super) fn handle_offline(&mut self, host: HostId) {
        tracing::info!("{} is offline", self.host_name(host));
        self.offline_since.insert(host, steady_ms());
        self.zones.duties.remove(&host);
        self.reads.handle_offline(host);
        for job in Vec::from_iter(self.jobs.keys().copied()) {
            self.drive(job, |rollout| rollout.handle_offline(steady_ms(), host));
        }
    }

    fn add_job(
        &mut self,
        created_ms: UnixMs,
        record: JobRecord,
        JobSpec { operation: task, sealed, .. }: &JobSpec,
        plan: Plan,
    ) -> &mut Job {
        // A job from before a restart counts as having met its end.
        let transfer = Transfer::of(task, created_ms < self.started_ms);
        let end = transfer.as_ref().and_then(Transfer::endpoint_host);
        let seals = sealed.as_ref().map(|_| Seals::new(plan.hosts.iter().copied().chain(end)));
        let (id, absent) = (record.id, BTreeSet::from_iter(plan.absent));
        let hosts = plan.hosts.into_iter().map(|host| (host, !absent.contains(&host)));
        let mut job = Job {
            at_once: plan.pace.fanout.unwrap_or(u32::MAX),
            rollout: Rollout::new(created_ms, record.patience, plan.pace, hosts),
            submitted_ms: None,
            spec: plan.spec,
            counts: Summary::default(),
            result_bytes: 0,
            recorded: watch::Sender::new(None),
            paused: None,
            news: broadcast::Sender::new((2 * record.hosts as usize).clamp(64, 8192)),
            transfer,
            seals,
            tails: None,
            supplies: None,
            record,
        };
        match task {
            Operation::Push(push) => {
                self.tree.open_swarm(id, job.record.hosts);
                push.shape.iter().for_each(|it| self.tree.describe_swarm(id, push.from.key, it));
            }
            Operation::Exec(exec) => {
                let patience_ms =
                    job.record.input_end.is_none().then_some(job.record.patience.lost_after_ms);
                job.supplies = Some(Supplies::new(&self.state, &job.record, exec, patience_ms));
                job.tails = Some(LiveTails {
                    tail_bytes: exec.output_budget.tail_bytes,
                    hosts: HashMap::new(),
                    stalled_ms: HashMap::new(),
                });
            }
            Operation::Ping | Operation::Pull(_) | Operation::Upgrade(_) | Operation::Unknown => {}
        }
        if job.record.is_on_master {
            self.after_commit(move |fleet| _ = fleet.helpers.serve.send(id));
        }
        self.jobs.entry(id).or_insert(job)
    }

    /// Tells a job's rollout something, and carries out what follows.
    pub(super) fn drive<T>(
        &mut self,
        id: JobId,
        tell: impl FnOnce(&mut Rollout) -> T,
    ) -> Option<T> {
        let rollout = &mut self.jobs.get_mut(&id)?.rollout;
        let answer = tell(rollout);
        for action in Vec::from_iter(std::iter::from_fn(|| rollout.poll_action())) {
            match action {
                RolloutAction::Start(hosts) => {
                    let started_ms = self.jobs[&id].rollout.started_at(hosts[0]);
                    let wave = Wave { started_ms: started_ms.unwrap_or_else(steady_ms), hosts };
                    self.staged.push(WAVES.put((id, wave.hosts[0]), &wave));
                    self.after_commit(move |fleet| fleet.send_grants(id, wave.hosts));
                }
                RolloutAction::Resend(host) => {
                    self.after_commit(move |fleet| fleet.send_grants(id, vec![host]))
                }
                RolloutAction::Returned(host) => self.staged.push(RETURNED.put((id, host), &host)),
                RolloutAction::Cancel(host) => {
                    let discard =
                        self.jobs[&id].record.halt.as_ref().is_some_and(|halt| halt.discard);
                    self.after_commit(move |fleet| {
                        fleet.tree.send(host, Down::Cancel { job: id, discard })
                    })
                }
                RolloutAction::End { host, outcome, took_ms } => {
                    self.record_result(id, host, outcome, took_ms)
                }
            }
        }
        let job = self.jobs.get_mut(&id)?;
        let paused = job.rollout.paused();
        if std::mem::replace(&mut job.paused, paused) != paused {
            self.after_commit(move |fleet| {
                _ = fleet.jobs.get(&id).map(|job| job.recorded.send_replace(paused))
            });
        }
        Some(answer)
    }

    /// The hosts were all started together.
    fn send_grants(&mut self, id: JobId, mut hosts: Vec<HostId>) {
        let Some(job) = self.jobs.get(&id) else { return };
        hosts.retain(|&host| job.rollout.may_grant(host));
        // Hosts that hang from one relay share their grants, and so the messages that carry them.
        hosts.sort_by_cached_key(|&host| self.tree.routing_table().parent(host));
        self.send_seals(id, &hosts);
        let job = &self.jobs[&id];
        let (spec, soonest) = (&job.spec, steady_ms() + DELIVERY_MS);
        let by_ms = |host| job.rollout.start_by(host).map(|by| by.max(soonest));
        for hosts in hosts.chunks(Grant::MAX_HOSTS) {
            let grant = Grant::new(covey_base::wall_time(), self.cluster_meta.epoch, spec, hosts)
                .with_first_granted_at(
                    job.late_start(hosts[0]).map(covey_types::Timestamp::from_ms),
                );
            let grant = self.identity.sign(GRANT_PURPOSE, &grant);
            for hosts in hosts.chunk_by(|&one, &other| by_ms(one) == by_ms(other)) {
                let (spec, grant) = (spec.clone(), grant.clone().into());
                self.tree
                    .send_all(hosts, &Down::Start { job: id, spec, grant, by_ms: by_ms(hosts[0]) });
            }
        }
        match job.transfer.as_ref().is_some_and(|transfer| transfer.is_pull) {
            true => self.admit_to_pull(id, &hosts),
            false => self.tree.join_swarm(id, &hosts, false),
        }
    }
}

impl Job {
    pub(super) fn awaits_approval(&self) -> bool {
        self.record.approval == Some(Approval::Awaited)
    }

    /// No host may hear of it yet.
    pub(super) fn is_held(&self) -> bool {
        self.awaits_approval()
            || self.record.is_suspended
            || self.seals.as_ref().is_some_and(Seals::are_awaited)
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.is_held() && !self.transfer.as_ref().is_some_and(Transfer::awaits_shape)
    }

    /// When a host was first granted the job, if that was well after the submission.
    /// A restored master cannot know this, since the lost one may have granted it too.
    fn late_start(&self, host: HostId) -> Option<UnixMs> {
        let started_ms = self.rollout.started_at(host).filter(|_| !self.record.is_inherited)?;
        (started_ms.abs_diff(self.record.created_ms) > LATE_START_MS).then_some(started_ms)
    }

    pub(super) fn count(&mut self, host: HostId, status: Status) {
        self.counts.add(status);
        if let Some(push) = self.transfer.as_mut().filter(|it| !it.is_pull && status == Status::Ok)
        {
            push.complete.insert(host);
        }
    }

    pub(super) fn deadline(&self) -> Option<UnixMs> {
        let source = self.transfer.as_ref().map(|transfer| transfer.check_at);
        let input = self.supplies.as_ref().and_then(Supplies::deadline);
        self.rollout
            .poll_timeout()
            .into_iter()
            .chain(source)
            .chain(input)
            .chain(self.seals.as_ref().and_then(|it| it.due))
            .min()
    }
}
