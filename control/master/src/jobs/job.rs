//! One live job. Its [`Rollout`] decides which hosts start and how each ends. The job carries that out, and
//! holds the rollout back until its approval, its secrets and its source are there.

use std::collections::{BTreeSet, VecDeque};

use covey_api_types::{InputState, Recipients, SealBatch};
use covey_report::{Outcome, Paused, Reason, Status, TransferProgress};
use covey_rollout::{Rollout, RolloutAction, StopReason};
use covey_spec::{JobSpec, Operation};
use covey_types::{HostId, MonoTime};
use covey_wire::Down;

use super::common::Common;
use super::exec::{ExecJob, ExecState, closed_input};
use super::grants::Grants;
use super::results::Results;
use super::seals::Seals;
use super::transfer::{Transfer, TransferJob};
use crate::api::{Effect, JobUpdate, REATTACH_MS};
use crate::context::{Context, Event, JobEvent, RECONNECT_MS, SyncResult, Urgency};
use crate::defect::Defect;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::{Approval, BACKLOG, JobRecord, SealRecord, UnfinishedJob, Wave};

/// How long after a submission its client may take to ask for the events.
pub(crate) const ATTACH_MS: u64 = 5000;
/// A result waits for others to share its commit: a millisecond for each so many hosts that are still running, up to a limit.
const RUNNING_PER_MS_OF_DELAY: usize = 4;
const MAX_RESULT_DELAY_MS: usize = 100;

pub(crate) struct Job {
    pub(super) common: Common,
    kind: KindState,
    /// The most hosts that may be running together.
    fanout: u32,
    /// `None` if an earlier leader took the job in.
    submitted_at: Option<MonoTime>,
    client_expected_until: MonoTime,
    /// The pause that subscribers know of.
    published_pause: Option<Paused>,
    /// For each commit that subscribers must hear of, its number and the job's pause as of that commit.
    unpublished: VecDeque<(u64, Option<Paused>)>,
}

/// What only one kind of job has.
enum KindState {
    /// A ping or an upgrade.
    Plain,
    Exec(Box<ExecState>),
    Transfer(Box<Transfer>),
}

/// A job that has passed every check.
pub(crate) struct NewJob {
    pub(crate) record: JobRecord,
    pub(crate) spec: JobSpec,
    pub(crate) unfinished: UnfinishedJob,
    /// Until when its tasks wait for a first client that may be on its way.
    pub(crate) client_expected_until: MonoTime,
}

/// All that the store has of an unfinished job.
pub(super) struct StoredJob {
    pub(super) record: JobRecord,
    pub(super) spec: JobSpec,
    pub(super) unfinished: UnfinishedJob,
    pub(super) waves: Vec<Wave>,
    pub(super) results: Vec<(HostId, Status)>,
    pub(super) result_bytes: u64,
    pub(super) seals: Vec<SealRecord>,
}

impl Job {
    pub(super) fn submitted(cx: &mut Context, new: NewJob) -> Self {
        let NewJob { record, spec, unfinished, client_expected_until } = new;
        let mut job = Self::new(cx, cx.now.steady, record, &spec, unfinished);
        job.submitted_at = Some(cx.now.steady);
        job.client_expected_until = client_expected_until;
        if !job.common.is_ready() {
            job.common.rollout.await_ready();
        }
        job
    }

    pub(super) fn restored(cx: &mut Context, stored: StoredJob) -> Self {
        let StoredJob { record, spec, unfinished, waves, results, result_bytes, seals } = stored;
        let now = cx.now.steady;
        let mut job =
            Self::new(cx, cx.now.to_steady(record.created_at).min(now), record, &spec, unfinished);
        if job.common.record.is_inherited {
            job.common.rollout.inherit(job.common.record.is_suspended);
        }
        if let Some(own) = &mut job.common.seals {
            seals.into_iter().for_each(|batch| own.add(now, batch));
        }
        if let KindState::Transfer(transfer) = &mut job.kind {
            transfer.restore(&results);
        }
        if !job.common.is_ready() {
            job.common.rollout.await_ready();
        }
        job.common.results = Results::restored(&results, result_bytes);
        let started = job.common.grants.restore(cx, waves);
        job.common.rollout.restore(now, now.plus_ms(RECONNECT_MS), started, results);
        for stopped in &job.common.record.stopped_hosts {
            job.common.rollout.handle_stop_some(now, &stopped.hosts, &stopped.reason);
        }
        if let Some(reason) = &job.common.record.stop {
            job.common.rollout.handle_stop(now, reason);
        }
        job
    }

    fn new(
        cx: &mut Context,
        created: MonoTime,
        record: JobRecord,
        spec: &JobSpec,
        unfinished: UnfinishedJob,
    ) -> Self {
        let UnfinishedJob { spec: spec_bytes, pace, hosts, absent, .. } = unfinished;
        let kind = match &spec.operation {
            Operation::Exec(exec) => KindState::Exec(ExecState::new(cx, &record, exec).into()),
            Operation::Push(push) => KindState::Transfer(Transfer::push(cx, &record, push).into()),
            Operation::Pull(pull) => KindState::Transfer(Transfer::pull(cx, &record, pull).into()),
            Operation::Ping | Operation::Upgrade(_) | Operation::Unknown => KindState::Plain,
        };
        if record.is_on_master {
            cx.effect_after_commit(Effect::ServeTransfer(record.id));
        }
        let recipients = hosts.iter().copied().chain(spec.operation.endpoint_host());
        let seals = spec.sealed.as_ref().map(|_| Seals::new(cx.now.steady, recipients));
        let absent = BTreeSet::from_iter(absent);
        let fanout = pace.fanout.unwrap_or(u32::MAX);
        let presence = hosts.into_iter().map(|host| (host, !absent.contains(&host)));
        let common = Common {
            rollout: Rollout::new(created, record.timeouts, pace, presence),
            grants: Grants::new(cx, spec, spec_bytes),
            results: Results::default(),
            awaits_listing: matches!(&spec.operation, Operation::Push(push) if push.shape.is_none()),
            record,
            seals,
        };
        Self {
            common,
            kind,
            fanout,
            submitted_at: None,
            client_expected_until: cx.lead_began.plus_ms(REATTACH_MS),
            published_pause: None,
            unpublished: VecDeque::new(),
        }
    }

    /// Tells a new job which of its hosts are online: those that are free, and those that have earlier jobs to run.
    pub(super) fn begin(&mut self, cx: &mut Context, free: Vec<HostId>, queued: &[HostId]) {
        for &host in queued {
            self.common.rollout.handle_queued(cx.now.steady, host);
        }
        self.common.rollout.handle_online(cx.now.steady, free);
        self.start_endpoint_after_commit(cx);
    }

    pub(crate) fn record(&self) -> &JobRecord {
        &self.common.record
    }

    pub(crate) fn rollout(&self) -> &Rollout {
        &self.common.rollout
    }

    /// The encoded spec that grants name.
    pub(crate) fn spec(&self) -> &[u8] {
        self.common.grants.spec()
    }

    pub(crate) fn open_hosts(&self) -> u32 {
        self.common.open_hosts()
    }

    pub(crate) fn input_state(&self) -> InputState {
        self.exec()
            .map_or_else(|| closed_input(self.record()), |exec| exec.input_state(self.record()))
    }

    /// Returns all that is known of the running hosts' output.
    pub(crate) fn live_output(&self, hosts: &Hosts) -> Vec<JobUpdate> {
        let tails = match &self.kind {
            KindState::Plain => None,
            KindState::Exec(exec) => Some(&exec.tails),
            KindState::Transfer(transfer) => transfer.stderr.as_ref(),
        };
        tails.map(|tails| tails.replay(hosts)).unwrap_or_default()
    }

    /// `None` unless the job is a transfer.
    pub(crate) fn progress(&self) -> Option<TransferProgress> {
        self.transfer().map(|transfer| transfer.progress(self.open_hosts()))
    }

    /// A running task's spool is full, so the driver must say how far the job's clients have read.
    pub(crate) fn report_stalled(&self, cx: &mut Context, host: HostId) {
        let JobRecord { id: job, step_of: flow, .. } = self.common.record;
        cx.effect(Effect::TaskStalled {
            job,
            flow,
            host,
            client_expected_until: self.client_expected_until,
        });
    }

    pub(super) fn exec(&self) -> Option<&ExecState> {
        if let KindState::Exec(exec) = &self.kind { Some(exec) } else { None }
    }

    pub(super) fn transfer(&self) -> Option<&Transfer> {
        if let KindState::Transfer(transfer) = &self.kind { Some(transfer) } else { None }
    }

    pub(super) fn as_exec(&mut self) -> Option<ExecJob<'_>> {
        let KindState::Exec(exec) = &mut self.kind else { return None };
        Some(ExecJob { job: &mut self.common, exec })
    }

    pub(super) fn as_transfer(&mut self) -> Option<TransferJob<'_>> {
        let KindState::Transfer(transfer) = &mut self.kind else { return None };
        Some(TransferJob { job: &mut self.common, transfer })
    }

    /// The most tasks that the job can still run at once.
    pub(crate) fn max_tasks(&self) -> u32 {
        self.fanout.min(self.common.open_hosts())
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.common.rollout.paused().is_some()
    }

    pub(crate) fn published_pause(&self) -> Option<Paused> {
        self.published_pause
    }

    pub(crate) fn is_running_on(&self, host: HostId) -> bool {
        self.common.rollout.is_running(host)
    }

    pub(super) fn urgency_of_results(&self) -> Urgency {
        let delay_ms = self.common.rollout.running().len() / RUNNING_PER_MS_OF_DELAY;
        Urgency { within_ms: delay_ms.min(MAX_RESULT_DELAY_MS) as u64 }
    }

    /// Whether the job is so new that its client may not have attached yet.
    pub(super) fn is_fresh(&self, now: MonoTime) -> bool {
        self.submitted_at.is_some_and(|at| now < at.plus_ms(ATTACH_MS))
    }

    /// Returns the hosts whose connections matter to the job.
    pub(super) fn concerned_hosts(&self) -> impl Iterator<Item = HostId> {
        let serving = self.transfer().into_iter().flat_map(Transfer::serving_hosts);
        self.common.rollout.waiting().chain(self.common.rollout.running()).chain(serving)
    }

    pub(super) fn deadline(&self) -> Option<MonoTime> {
        let of_kind = match &self.kind {
            KindState::Plain => None,
            KindState::Exec(exec) => exec.inputs.deadline(),
            KindState::Transfer(transfer) => Some(transfer.next_check()),
        };
        let seals = self.common.seals.as_ref().and_then(Seals::deadline);
        [self.common.rollout.poll_timeout(), of_kind, seals].into_iter().flatten().min()
    }

    pub(super) fn hold(&mut self) -> usize {
        self.common.rollout.handle_hold()
    }

    pub(super) fn resume(&mut self, cx: &mut Context) -> Option<usize> {
        let waiting = self.common.rollout.handle_continue(cx.now.steady)?;
        let was_suspended = std::mem::take(&mut self.common.record.is_suspended);
        self.common.record.was_continued = true;
        self.common.save(cx);
        if was_suspended {
            self.unblock(cx);
        }
        Some(waiting)
    }

    pub(super) fn approve(&mut self, cx: &mut Context, approver: &str) {
        self.common.record.approval = Some(Approval::By(approver.into()));
        if !cx.defect.is(Defect::DoesNotStoreApprovals) {
            self.common.save(cx);
        }
        self.unblock(cx);
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context, hosts: &Hosts) {
        let now = cx.now.steady;
        self.common.rollout.handle_timeout(now);
        if let Some(mut exec) = self.as_exec() {
            exec.handle_timeout(cx);
        }
        if let Some(mut transfer) = self.as_transfer() {
            transfer.handle_timeout(cx, hosts);
        }
        if self.common.seals.as_mut().is_some_and(|seals| seals.give_up_if_overdue(now)) {
            let error = "its submitter never sent its password or secrets";
            self.common.stop(cx, StopReason::failed(Reason::SecretsMissing, error));
        }
    }

    /// Takes a batch of seals, if there is one, and names the hosts for the next. There are none when all is done.
    pub(crate) fn exchange_seals(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        batch: Option<SealBatch>,
    ) -> Result<Recipients, ApiError> {
        let Some(seals) = self.common.seals.as_mut().filter(|it| it.are_awaited()) else {
            return Ok(Recipients::default());
        };
        if let Some(batch) = batch {
            seals.store(cx, self.common.record.id, batch)?;
        }
        let recipients = seals.next_recipients(hosts, self.common.grants.spec());
        if !seals.are_awaited() {
            self.unblock(cx);
        }
        Ok(recipients)
    }

    /// A host that has connected says that it has this job. Returns whether it should keep it.
    pub(super) fn handle_claimed(&mut self, cx: &mut Context, hosts: &Hosts, host: HostId) -> bool {
        if let Some(transfer) = self.as_transfer() {
            transfer.send_rate(cx, vec![host]);
        }
        if self.common.hear_from(cx, host) {
            return true;
        }
        if self.transfer_mut().is_some_and(|transfer| transfer.rejoin_complete(cx, hosts, host)) {
            return true;
        }
        // The host may have been started since the copy of the store was made.
        self.common.record.is_suspended && self.common.record.stop.is_none()
    }

    /// With `is_queued`, the host has earlier jobs to run first.
    pub(super) fn handle_online(&mut self, cx: &mut Context, host: HostId, is_queued: bool) {
        if is_queued {
            self.common.rollout.handle_queued(cx.now.steady, host);
        } else {
            self.common.rollout.handle_online(cx.now.steady, [host]);
        }
        if self.common.record.endpoint == Some(host) {
            self.start_endpoint_after_commit(cx);
        }
    }

    /// The earlier jobs on a host have ended.
    pub(super) fn handle_unblocked(&mut self, cx: &Context, host: HostId) {
        self.common.rollout.handle_online(cx.now.steady, [host]);
    }

    pub(super) fn handle_offline(&mut self, cx: &mut Context, hosts: &Hosts, host: HostId) {
        self.common.rollout.handle_offline(cx.now.steady, host);
        if let Some(transfer) = self.transfer_mut() {
            transfer.handle_offline(cx, hosts, host);
        }
    }

    pub(super) fn handle_revoked(&mut self, cx: &mut Context, host: HostId, error: &str) {
        if self.is_running_on(host) {
            cx.send(host, Down::Cancel { job: self.common.record.id, discard: false });
            self.common.end_host(
                cx,
                host,
                Outcome::not_ok(Status::Lost, error).with_code(Reason::Revoked),
            );
        }
        if self.common.record.endpoint == Some(host) {
            self.common.stop(
                cx,
                StopReason { discard: true, ..StopReason::failed(Reason::Revoked, error) },
            );
        }
    }

    /// A running host of any kind of job sends its progress as its heartbeat.
    pub(crate) fn handle_progress(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        done_bytes: u64,
        total_bytes: u64,
    ) {
        if self.common.hear_from(cx, host)
            && let Some(transfer) = self.transfer_mut()
        {
            transfer.handle_progress(cx, hosts, host, done_bytes, total_bytes);
        }
    }

    /// Carries out all that the rollout and the swarm have decided. Returns the hosts that have got their results.
    pub(super) fn carry_out_decisions(&mut self, cx: &mut Context, hosts: &Hosts) -> Vec<HostId> {
        let mut ended = Vec::new();
        loop {
            if let Some((host, reason)) =
                self.transfer_mut().and_then(|transfer| transfer.poll_cut_off(cx))
            {
                self.common.rollout.handle_stop_host(cx.now.steady, host, reason);
                continue;
            }
            let Some(action) = self.common.rollout.poll_action() else { break };
            match action {
                RolloutAction::Start(targets) => {
                    cx.with_urgency(Urgency::AT_ONCE, |cx| self.start_wave(cx, hosts, targets))
                }
                RolloutAction::Resend(host) => {
                    self.common.after_commit(cx, JobEvent::Grant(vec![host]))
                }
                RolloutAction::Returned(host) => {
                    cx.stage(BACKLOG.put((self.common.record.id, host), &host))
                }
                RolloutAction::Cancel(host) => {
                    let discard = self.common.record.stop.as_ref().is_some_and(|stop| stop.discard);
                    self.common.after_commit(cx, JobEvent::Cancel { host, discard });
                }
                RolloutAction::End { host, outcome, took_ms } => {
                    self.record_result(cx, hosts, host, outcome, took_ms);
                    ended.push(host);
                }
            }
        }
        let known_pause = self.unpublished.back().map_or(self.published_pause, |&(_, pause)| pause);
        if !ended.is_empty() || self.common.rollout.paused() != known_pause {
            self.publish_after_commit(cx);
        }
        ended
    }

    /// Sends the grants of hosts that were all started together.
    pub(super) fn grant(&mut self, cx: &mut Context, hosts: &Hosts, mut targets: Vec<HostId>) {
        targets.retain(|&host| {
            let common = &mut self.common;
            let Some(error) = common.grants.missing_capability(hosts, host) else {
                return common.rollout.may_grant(host);
            };
            // The host had the capability when it was started, so an earlier grant may have run the job.
            if common.rollout.start_by(host).is_some() {
                common.end_host(
                    cx,
                    host,
                    Outcome::not_ok(Status::Lost, error).with_code(Reason::Unsupported),
                );
            }
            false
        });
        // Hosts below one relay share their grants, and so the messages that carry them.
        targets.sort_by_cached_key(|&host| hosts.network.parent(host));
        self.common.send_seals(cx, &targets);
        self.common.grants.send(cx, hosts, &self.common.record, &self.common.rollout, &targets);
        if let Some(job) = self.as_transfer() {
            job.send_rate(cx, targets.clone());
            job.transfer.add_targets(cx, hosts, &targets);
        }
    }

    pub(super) fn record_result(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        mut outcome: Outcome,
        took_ms: u64,
    ) {
        match &mut self.kind {
            KindState::Plain => {}
            KindState::Exec(exec) => {
                outcome = exec.tails.save(cx, self.common.record.id, host, outcome)
            }
            KindState::Transfer(transfer) => {
                transfer.handle_result(cx, hosts, host, outcome.status)
            }
        }
        if let JobRecord { id, sync: Some(part), artifact, .. } = self.common.record {
            cx.emit(Event::SyncResult(
                SyncResult { job: id, part, artifact, host, outcome: outcome.clone() }.into(),
            ));
        }
        self.common.results.record(cx, hosts, &self.common.record, host, outcome, took_ms);
        if self.common.results.count() == self.common.record.hosts {
            if let KindState::Transfer(transfer) = &mut self.kind {
                transfer.close_stderr(cx, &mut self.common.record);
            }
            self.common.results.end_job(cx, &mut self.common.record);
            if let Some(seals) = &self.common.seals {
                seals.delete(cx, self.common.record.id);
            }
            self.common.after_commit(cx, JobEvent::Ended);
        }
    }

    pub(super) fn publish_recorded(&mut self, cx: &mut Context) {
        if let Some((_, paused)) = self.unpublished.pop_front() {
            self.published_pause = paused;
            cx.effect(Effect::JobUpdate(self.common.record.id, JobUpdate::Recorded { paused }));
        }
    }

    /// Call it once the summary is durable.
    pub(super) fn close(self, cx: &mut Context, hosts: &Hosts) {
        match self.kind {
            KindState::Plain => {}
            KindState::Exec(exec) => exec.inputs.close(cx),
            KindState::Transfer(transfer) => transfer.close(cx, hosts),
        }
    }

    fn start_wave(&mut self, cx: &mut Context, hosts: &Hosts, targets: Vec<HostId>) {
        self.common.grants.store_wave(cx, &targets);
        for &host in &targets {
            if let Some(error) = self.common.grants.missing_capability(hosts, host) {
                self.common.end_host(
                    cx,
                    host,
                    Outcome::failed(error).with_code(Reason::Unsupported),
                );
            }
        }
        if cx.defect.is(Defect::GrantsBeforeCommit) {
            self.grant(cx, hosts, targets);
        } else {
            self.common.after_commit(cx, JobEvent::Grant(targets));
        }
    }

    /// Subscribers hear once of each commit, however many results it has.
    fn publish_after_commit(&mut self, cx: &mut Context) {
        let entry = (cx.next_commit(), self.common.rollout.paused());
        match self.unpublished.back_mut() {
            Some(last) if last.0 == entry.0 => *last = entry,
            _ => {
                self.unpublished.push_back(entry);
                self.common.after_commit(cx, JobEvent::Recorded);
            }
        }
    }

    /// Call it when something that held the job has come.
    fn unblock(&mut self, cx: &mut Context) {
        if let Some(transfer) = self.transfer_mut() {
            transfer.expect_endpoint_from(cx.now.steady);
        }
        self.common.start_if_ready(cx);
        self.start_endpoint_after_commit(cx);
    }

    fn start_endpoint_after_commit(&self, cx: &mut Context) {
        if self.common.record.endpoint.is_some() {
            self.common.after_commit(cx, JobEvent::StartEndpoint);
        }
    }

    pub(super) fn transfer_mut(&mut self) -> Option<&mut Transfer> {
        self.as_transfer().map(|job| job.transfer)
    }
}
