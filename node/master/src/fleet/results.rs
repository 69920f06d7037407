//! Records how each host ended, also when the word comes late.

use covey_api::JobKind;
use covey_hosts::ROOT_ZONE;
use covey_report::{HostResult, Outcome, Status};
use covey_rollout::StopReason;
use covey_types::{HostId, JobId};
use covey_wire::{Down, ToEndpoint};

use super::{Fleet, steady_ms};
use crate::store::{
    JOBS, LOST, Lost, RESULTS, ResultRecord, SEALS, UNFINISHED, UNROLLED, WORK, Work,
};

/// About what a host takes in its wave, and in the index of its work.
const OTHER_BYTES_A_HOST: u64 = 50;

impl Fleet {
    pub(super) fn handle_result(&mut self, job: JobId, host: HostId, outcome: Outcome) {
        let outcome = outcome.sanitized();
        if let Some(known) = self.jobs.get(&job).filter(|job| job.rollout.is_running(host)) {
            // A host keeps no record of a ping that it has answered.
            let is_kept = known.record.kind != JobKind::Ping || outcome.status != Status::Ok;
            self.drive(job, |rollout| rollout.handle_result(steady_ms(), host, outcome));
            is_kept.then(|| self.acknowledge(job, host));
            return;
        }
        // The record that it was lost may itself still be on its way to the store.
        self.after_commit(move |fleet| match fleet.state.get(LOST, (job, host)) {
            Ok(Some(Lost { started_ms, late: None, .. })) => {
                let late =
                    Some(fleet.result_of(host, outcome, steady_ms().saturating_sub(started_ms)));
                fleet.staged.push(LOST.put((job, host), &Lost { host, started_ms, late }));
                fleet.acknowledge(job, host);
            }
            Ok(_) => fleet.acknowledge(job, host),
            Err(error) => tracing::error!(%job, "cannot record a late result: {error:#}"),
        });
    }

    pub(super) fn record_result(
        &mut self,
        id: JobId,
        host: HostId,
        outcome: Outcome,
        took_ms: u64,
    ) {
        self.leave_backlog(id, host);
        let mut outcome = self.keep_tails(id, host, outcome);
        if matches!(outcome.status, Status::Unreachable | Status::Lost)
            && let Some((error, hop)) = outcome.error.as_mut().zip(self.broken_hop(host))
        {
            *error = format!("{error}; {hop}");
        }
        if outcome.status == Status::Denied {
            self.note_denial(host, id, outcome.error.as_deref().unwrap_or_default());
        }
        let (status, result) = (outcome.status, self.result_of(host, outcome, took_ms));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (number, is_pull) = (job.counts.total(), job.record.kind == JobKind::Pull);
        let totals = self.vigil.totals.entry(job.record.kind).or_default();
        totals.add_result(&result);
        let zone =
            self.inventory.get(host).map(|it| &it.zone).filter(|it| *it != ROOT_ZONE).cloned();
        let row = RESULTS.put((id, number), &ResultRecord { id: host, result, zone });
        job.result_bytes += row.size_bytes() as u64;
        self.staged.push(row);
        if job.record.kind != JobKind::Ping {
            self.staged
                .push(WORK.put((host, id), &Work { job: id, result: Some(number), is_pull }));
        }
        job.count(host, status);
        let is_unasked = job.record.is_inherited && job.record.halt.is_some();
        let over = job.counts.total() == job.record.hosts;
        if over {
            (job.record.summary, job.record.ended_ms) =
                (Some(job.counts), Some(covey_base::unix_ms()));
            job.record.size_bytes +=
                job.result_bytes + u64::from(job.record.hosts) * OTHER_BYTES_A_HOST;
            (self.history.job_bytes, self.has_history_changed) =
                (self.history.job_bytes + job.record.size_bytes, true);
            self.staged.extend([
                JOBS.put(id, &job.record),
                UNFINISHED.delete(id),
                UNROLLED.put(id, &id),
            ]);
            totals.add_job(job.record.is_ok());
            let batches = job.seals.iter().flat_map(|seals| seals.batches());
            self.staged.extend(batches.map(|first| SEALS.delete((id, first))));
            tracing::info!(job = %id, "ended: {}", job.counts);
        }
        match status {
            Status::Ok => self.tree.join_swarm(id, &[host], true),
            _ => self.tree.leave_swarm(id, host),
        }
        if status == Status::Lost {
            let started_ms = steady_ms().saturating_sub(took_ms);
            self.staged.push(LOST.put((id, host), &Lost { host, started_ms, late: None }));
            self.tree.send(host, Down::Release { job: id });
            // It stops the job if it has it, and says what it has done.
            is_unasked.then(|| {
                self.after_commit(move |fleet| {
                    fleet.tree.send(host, Down::Cancel { job: id, discard: false })
                })
            });
        }
        self.after_commit(move |fleet| {
            fleet.jobs.get(&id).inspect(|job| job.recorded.send_modify(|_| ()));
            if is_pull {
                fleet.order_end(id, ToEndpoint::Forget { host });
                fleet.tree.send(host, Down::Release { job: id });
            }
            if over {
                fleet.order_end(id, ToEndpoint::Stop);
                if let Some(flow) = fleet.jobs.get(&id).and_then(|job| job.record.step_of) {
                    fleet.gather_step(flow, id);
                }
                let supplies = fleet.jobs.remove(&id).and_then(|job| job.supplies);
                supplies.into_iter().for_each(|supplies| fleet.close_input(id, supplies));
                fleet.tree.close_swarm(id);
            }
        });
    }

    /// Stops a job, and the commands that its lost hosts may still be running. Says on how many hosts.
    pub(crate) fn cancel(
        &mut self,
        id: JobId,
        halt: StopReason,
        is_forced: bool,
    ) -> anyhow::Result<usize> {
        if self.flows.contains_key(&id) {
            return Ok(self.cancel_flow(id, &halt.error, is_forced));
        }
        let open = self.halt(id, halt.clone());
        let known = self.jobs.get(&id).map(|job| Ok(Some(job.record.clone())));
        let record = known.unwrap_or_else(|| self.state.get(JOBS, id))?;
        let Some(mut record) = record.filter(|record| record.kind == JobKind::Exec) else {
            return Ok(open);
        };
        let mut lost =
            self.state.rows_of(LOST, id, HostId(0)).collect::<anyhow::Result<Vec<_>>>()?;
        lost.retain(|lost| lost.late.is_none());
        if record.halt.is_none() && !lost.is_empty() {
            record.halt = Some(halt);
            self.staged.push(JOBS.put(id, &record));
        }
        lost.iter()
            .for_each(|lost| self.tree.send(lost.host, Down::Cancel { job: id, discard: false }));
        Ok(open + lost.len())
    }

    fn acknowledge(&mut self, job: JobId, host: HostId) {
        self.after_commit(move |fleet| fleet.tree.send(host, Down::Recorded { job }));
    }

    fn result_of(&self, host: HostId, outcome: Outcome, took_ms: u64) -> HostResult {
        HostResult { host: self.host_name(host).into(), outcome, seconds: took_ms as f64 / 1000.0 }
    }
}
