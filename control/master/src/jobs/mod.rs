//! The jobs whose end is not yet durable. This module routes each input to the jobs that it concerns, and
//! keeps the order between jobs on one host. What happens inside a job is [`Job`]'s affair.

mod common;
mod exec;
mod grants;
mod host_order;
mod job;
mod lost;
mod results;
mod seals;
mod stored;

mod table;
mod tails;
#[cfg(test)]
mod tests;
mod transfer;
mod waiting;

use covey_report::{Outcome, Reason, Status, Waiting};
use covey_rollout::StopReason;
use covey_spec::JobKind;
use covey_types::{HostId, JobId};
use covey_wire::tree::MASTER;
use covey_wire::{Down, InputRequest, ToEndpoint};

use self::exec::ExecJob;
pub(crate) use self::exec::closed_input;
use self::host_order::HostOrder;
pub(crate) use self::job::{ATTACH_MS, Job, NewJob};
pub(crate) use self::results::store_summary;

use self::table::JobTable;
use self::transfer::{Transfer, TransferJob};
use crate::api::{Effect, JobUpdate};
use crate::context::{Context, Event, JobEvent, Timer};
use crate::defect::Defect;
use crate::hosts::Hosts;
use crate::store::{
    FileId, HOST_JOBS, HostJob, JOBS, JobRecord, ReadTables, StoreError, UNFINISHED_JOBS,
};

#[derive(Default)]
pub(crate) struct Jobs {
    table: JobTable,
    order: HostOrder,
}

impl Jobs {
    pub(crate) fn load(cx: &mut Context, hosts: &Hosts) -> Result<Self, StoreError> {
        let mut jobs = Self::default();
        if cx.defect.is(Defect::ForgetsUnfinishedJobs) {
            return Ok(jobs);
        }
        let store = cx.store.clone();
        for unfinished in store.all(UNFINISHED_JOBS) {
            let job = stored::load(cx, &mut jobs.order, unfinished?)?;
            let id = job.record().id;
            jobs.table.insert(job);
            jobs.update(cx, hosts, id, |job, cx| {
                // A put begins again on each new leader.
                if job.concerned_hosts().any(|host| host == MASTER) {
                    job.common.hear_from(cx, MASTER);
                    job.handle_online(cx, MASTER, false);
                }
            });
        }
        Ok(jobs)
    }

    /// Stores a job and starts it. Returns the online hosts on which it must wait for earlier jobs.
    pub(crate) fn start(&mut self, cx: &mut Context, hosts: &Hosts, new: NewJob) -> Vec<HostId> {
        let id = new.record.id;
        cx.stage_all([JOBS.put(id, &new.record), UNFINISHED_JOBS.put(id, &new.unfinished)]);
        if let Some(host) = new.record.endpoint {
            cx.stage(HOST_JOBS.put((host, id), &HostJob { job: id, result: None, is_pull: false }));
        }
        let mut online = Vec::from_iter(
            new.unfinished.hosts.iter().copied().filter(|&host| hosts.is_online(host)),
        );
        let absent = new.unfinished.absent.clone();
        self.table.insert(Job::submitted(cx, new));
        let queued = self.order.add_job(cx, &self.table, id, &absent, &mut online);
        self.update(cx, hosts, id, |job, cx| job.begin(cx, online, &queued));
        queued
    }

    pub(crate) fn get(&self, id: JobId) -> Option<&Job> {
        self.table.get(id)
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn count_steps(&self) -> usize {
        self.table.count_steps()
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &JobRecord> {
        self.table.iter().map(Job::record)
    }

    pub(crate) fn of_user(&self, user: &str) -> impl Iterator<Item = &Job> {
        self.table.of_user(user)
    }

    /// Returns the job with this id, or the live steps of the flow that has it.
    pub(crate) fn within(&self, id: JobId) -> impl Iterator<Item = &Job> {
        self.table.within(id)
    }

    /// Returns the jobs in which a host has no result yet, or whose payload it still passes on.
    pub(crate) fn on_host(&self, host: HostId) -> impl Iterator<Item = &Job> {
        self.table.on_host(host)
    }

    pub(crate) fn awaiting_approval(&self) -> impl Iterator<Item = &Job> {
        self.table.awaiting_approval()
    }

    pub(crate) fn transfers(&self) -> impl Iterator<Item = &Job> {
        self.table.transfers()
    }

    pub(crate) fn needs_file(&self, file: FileId) -> bool {
        self.table.needs_file(file)
    }

    /// Says why the hosts of a job, or of a flow's running steps, are not getting on.
    pub(crate) fn explain_waiting(&self, cx: &Context, hosts: &Hosts, id: JobId) -> Vec<Waiting> {
        let explain = |job| {
            waiting::explain(cx, hosts, job, |host| {
                self.order.predecessor(cx, &self.table, job, host)
            })
        };
        self.within(id).flat_map(explain).collect()
    }

    /// Lets `change` act on a live job, and carries out all that follows from it.
    pub(crate) fn update<T>(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        change: impl FnOnce(&mut Job, &mut Context) -> T,
    ) -> Option<T> {
        let job = self.table.get_mut(id)?;
        let answer = change(job, cx);
        let ended = job.carry_out_decisions(cx, hosts);
        cx.timers.set_or_cancel(Timer::Job(id), job.deadline());
        for host in ended {
            self.table.note_result(id, host);
            self.order.remove(cx, id, host);
        }
        Some(answer)
    }

    /// Like [`Self::update`], for a job that runs a command. Returns `None` for any other.
    pub(crate) fn update_exec<T>(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        change: impl FnOnce(&mut ExecJob, &mut Context) -> T,
    ) -> Option<T> {
        self.update(cx, hosts, id, |job, cx| job.as_exec().map(|mut exec| change(&mut exec, cx)))
            .flatten()
    }

    /// Like [`Self::update`], for a push or a pull. Returns `None` for any other job.
    pub(crate) fn update_transfer<T>(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        change: impl FnOnce(&mut TransferJob, &mut Context) -> T,
    ) -> Option<T> {
        self.update(cx, hosts, id, |job, cx| {
            job.as_transfer().map(|mut transfer| change(&mut transfer, cx))
        })
        .flatten()
    }

    /// Returns how many of the job's hosts had not ended.
    pub(crate) fn stop(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        reason: StopReason,
    ) -> usize {
        self.update(cx, hosts, id, |job, cx| job.common.stop(cx, reason)).unwrap_or(0)
    }

    /// Stops a job, and the commands that its lost hosts may still be running, even if the job has ended.
    /// Returns on how many hosts.
    pub(crate) fn cancel(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        reason: StopReason,
    ) -> Result<usize, StoreError> {
        let open = self.stop(cx, hosts, id, reason.clone());
        let (record, newly_lost) = match self.get(id) {
            Some(job) => (Some(job.record().clone()), job.common.results.newly_lost()),
            None => (cx.store.get(JOBS, id)?, &[][..]),
        };
        match record.filter(|record| matches!(record.kind, JobKind::Exec | JobKind::Shell)) {
            Some(record) => Ok(open + lost::cancel(cx, record, newly_lost, reason)?),
            None => Ok(open),
        }
    }

    /// Stops a job on some of its hosts, and returns how many of those had not ended.
    pub(crate) fn cancel_on(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        some: &[HostId],
        reason: &StopReason,
    ) -> usize {
        self.update(cx, hosts, id, |job, cx| job.common.stop_some(cx, some, reason)).unwrap_or(0)
    }

    /// Starts no more of a job's hosts, and returns how many that holds back.
    pub(crate) fn hold(&mut self, cx: &mut Context, hosts: &Hosts, id: JobId) -> usize {
        self.update(cx, hosts, id, |job, _| job.hold()).unwrap_or(0)
    }

    /// Ends a pause, and returns how many hosts were waiting for that.
    pub(crate) fn resume(&mut self, cx: &mut Context, hosts: &Hosts, id: JobId) -> Option<usize> {
        self.update(cx, hosts, id, Job::resume).flatten()
    }

    pub(crate) fn approve(&mut self, cx: &mut Context, hosts: &Hosts, id: JobId, approver: &str) {
        self.update(cx, hosts, id, |job, cx| job.approve(cx, approver));
        self.table.note_approved(id);
    }

    /// Stops the earlier runs of a transfer whose client has died, to free their staging on `targets`.
    pub(crate) fn supersede(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        hash: blake3::Hash,
        new: JobId,
        targets: &[HostId],
    ) {
        let is_in_the_way = |job: &&Job| {
            job.transfer().is_some_and(Transfer::is_abandoned)
                && targets.iter().any(|&host| job.is_running_on(host))
        };
        for id in ids(self.table.with_supersession_hash(hash).filter(is_in_the_way)) {
            let error = format!("its client died, and job {new} has taken over");
            self.stop(cx, hosts, id, StopReason::failed(Reason::Superseded, error));
        }
    }

    /// A host has connected, and says that it has the `live` jobs.
    pub(crate) fn handle_online(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        live: &[JobId],
    ) {
        for &id in live {
            let is_wanted =
                self.update(cx, hosts, id, |job, cx| job.handle_claimed(cx, hosts, host));
            if is_wanted != Some(true) {
                release_unwanted(cx, host, id, self.get(id).is_some());
            }
        }
        let mut waiting = Vec::from_iter(
            self.on_host(host).map(|job| (job.record().outermost_id(), job.record().id)),
        );
        waiting.sort_unstable();
        for (_, id) in waiting {
            let is_queued = self.order.handle_online(cx, &self.table, id, host);
            self.update(cx, hosts, id, |job, cx| job.handle_online(cx, host, is_queued));
        }
    }

    pub(crate) fn handle_offline(&mut self, cx: &mut Context, hosts: &Hosts, host: HostId) {
        let mut concerned = ids(self.on_host(host));
        // A relay can have a bridge in any push.
        if hosts.position(host).is_relay {
            concerned.extend(ids(self.transfers()));
        }
        for id in concerned {
            self.update(cx, hosts, id, |job, cx| job.handle_offline(cx, hosts, host));
        }
    }

    /// A host is being revoked. It is asked to stop, and nothing that it says from now on is believed.
    pub(crate) fn handle_revoked(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        error: &str,
    ) {
        for id in ids(self.transfers()) {
            self.update_transfer(cx, hosts, id, |job, cx| job.transfer.ban_peer(cx, hosts, host));
        }
        for id in ids(self.on_host(host)) {
            self.update(cx, hosts, id, |job, cx| job.handle_revoked(cx, host, error));
        }
    }

    pub(crate) fn handle_zones_changed(&mut self, cx: &mut Context, hosts: &Hosts) {
        for id in ids(self.transfers()) {
            self.update_transfer(cx, hosts, id, |job, cx| job.transfer.regroup(cx, hosts));
        }
    }

    pub(crate) fn handle_result(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        host: HostId,
        outcome: Outcome,
    ) {
        let outcome = outcome.sanitized();
        let Some(job) = self.get(id).filter(|job| job.is_running_on(host)) else {
            if cx.defect.is(Defect::RecordsRepeatedResults) {
                self.update(cx, hosts, id, |job, cx| {
                    job.record_result(cx, hosts, host, outcome.clone(), 0)
                });
            }
            // The record that the host was lost may itself still be on its way to the store.
            return cx
                .emit_after_commit(Event::Job(id, JobEvent::LateResult(host, outcome.into())));
        };
        // A host keeps no record of a ping that it has answered.
        let needs_acknowledging =
            job.record().kind != JobKind::Ping || outcome.status != Status::Ok;
        cx.with_urgency(job.urgency_of_results(), |cx| {
            self.update(cx, hosts, id, |job, cx| job.common.end_host(cx, host, outcome));
            if cx.defect.is(Defect::AcknowledgesBeforeCommit) {
                cx.send(host, Down::Recorded { job: id });
            } else if needs_acknowledging {
                cx.emit_after_commit(Event::Job(id, JobEvent::Acknowledge(host)));
            }
        });
    }

    pub(crate) fn handle_input_request(
        &mut self,
        cx: &mut Context,
        id: JobId,
        host: HostId,
        request: InputRequest,
    ) {
        match self.table.get_mut(id).and_then(Job::as_exec) {
            Some(mut job) => job.handle_input_request(cx, host, request),
            None => exec::refuse_given_up(cx, id, host, request),
        }
    }

    /// Whether a client that tasks should wait for has come to a job or a flow, or has left it.
    pub(crate) fn note_subscriber(&mut self, id: JobId, is_attached: bool) {
        self.order.note_subscriber(id, is_attached);
    }

    pub(crate) fn note_flow_paused(&mut self, flow: JobId, is_paused: bool) {
        self.order.note_flow_paused(flow, is_paused);
    }

    /// Puts a flow that a new leader has loaded back in the backlogs of the hosts that it waited for.
    pub(crate) fn restore_flow_backlog(
        &mut self,
        cx: &Context,
        flow: &JobRecord,
    ) -> Result<(), StoreError> {
        self.order.restore_flow(cx, flow)
    }

    pub(crate) fn handle_flow_ended(&mut self, cx: &mut Context, flow: JobId) {
        self.order.remove_flow(cx, flow);
    }

    pub(crate) fn handle_event(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        id: JobId,
        event: JobEvent,
    ) {
        match event {
            JobEvent::Grant(targets) => {
                _ = self.update(cx, hosts, id, |job, cx| job.grant(cx, hosts, targets))
            }
            JobEvent::Cancel { host, discard } => cx.send(host, Down::Cancel { job: id, discard }),
            JobEvent::StartEndpoint => {
                _ = self.update_transfer(cx, hosts, id, |job, cx| job.start_endpoint(cx, hosts))
            }
            JobEvent::FinishStream => {
                _ = self.update_transfer(cx, hosts, id, |job, cx| job.finish_stream(cx))
            }
            JobEvent::Recorded => _ = self.update(cx, hosts, id, Job::publish_recorded),
            JobEvent::Acknowledge(host) => cx.send(host, Down::Recorded { job: id }),
            JobEvent::ReleasePulled(host) => {
                _ = self
                    .update_transfer(cx, hosts, id, |job, cx| job.transfer.release_pulled(cx, host))
            }
            JobEvent::LateResult(host, outcome) => {
                lost::record_late_result(cx, hosts, id, host, *outcome)
            }
            JobEvent::InputStored { size_bytes } => {
                _ = self
                    .update_exec(cx, hosts, id, |job, cx| job.handle_input_stored(cx, size_bytes))
            }
            JobEvent::LeftBacklog(host) => {
                for next in self.order.unblocked(cx, &self.table, host) {
                    self.update(cx, hosts, next, |job, cx| job.handle_unblocked(cx, host));
                }
            }
            JobEvent::Ended => {
                let Some(job) = self.table.remove(id) else { return };
                cx.timers.cancel(Timer::Job(id));
                cx.emit(Event::JobEnded {
                    job: id,
                    flow: job.record().step_of,
                    sync: job.record().sync.map(|it| it.sync),
                });
                job.close(cx, hosts);
                cx.effect(Effect::JobUpdate(id, JobUpdate::Ended));
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty() && self.order.is_empty()
    }
}

fn ids<'a>(jobs: impl Iterator<Item = &'a Job>) -> Vec<JobId> {
    jobs.map(|job| job.record().id).collect()
}

/// A host has a job in which the master expects nothing more of it.
fn release_unwanted(cx: &mut Context, host: HostId, job: JobId, is_live: bool) {
    // A shell that went on after it was given up as lost would outlast its user's rights.
    if let Ok(Some(JobRecord { stop, kind, .. })) = cx.store.get(JOBS, job)
        && (stop.is_some() || kind == JobKind::Shell)
    {
        cx.send(host, Down::Cancel { job, discard: stop.is_some_and(|stop| stop.discard) });
    }
    cx.send(host, Down::Release { job });
    if !is_live {
        cx.send(host, Down::Endpoint { job, message: ToEndpoint::Stop });
    }
}
