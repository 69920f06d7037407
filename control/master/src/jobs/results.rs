//! Records how each host of a job ended, and the job's summary.

use covey_hosts::ROOT_ZONE;
use covey_report::{HostResult, Outcome, Status, Summary};
use covey_spec::JobKind;
use covey_types::HostId;
use covey_wire::Down;

use crate::api::AuditAction;
use crate::context::{Context, Event, JobEvent};
use crate::hosts::Hosts;
use crate::store::{
    HOST_JOBS, HostJob, JOBS, JobRecord, LOST, LostHost, PENDING_ROLLUP, RESULTS, ResultRecord,
    UNFINISHED_JOBS, index_rows, job_keys,
};
use crate::text::host_actor;

/// About what a host takes in the store besides its result: in its wave, and in the index of its jobs.
const OTHER_BYTES_PER_HOST: u64 = 50;

#[derive(Default)]
pub(super) struct Results {
    counts: Summary,
    stored_bytes: u64,
    /// The hosts that this leader has given up as lost. The store may not have their rows yet.
    lost: Vec<HostId>,
}

impl Results {
    pub(super) fn restored(results: &[(HostId, Status)], stored_bytes: u64) -> Self {
        let mut counts = Summary::default();
        results.iter().for_each(|&(_, status)| counts.add(status));
        Self { counts, stored_bytes, lost: Vec::new() }
    }

    pub(super) fn newly_lost(&self) -> &[HostId] {
        &self.lost
    }

    pub(super) fn count(&self) -> u32 {
        self.counts.total()
    }

    pub(super) fn record(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        job: &JobRecord,
        host: HostId,
        mut outcome: Outcome,
        took_ms: u64,
    ) {
        let status = outcome.status;
        if matches!(status, Status::Unreachable | Status::Lost)
            && let Some(error) = &mut outcome.error
            && let Some(hop) = hosts.broken_hop(host)
        {
            *error = format!("{error}; {hop}");
        }
        if status == Status::Denied {
            let reason = outcome.error.as_deref().unwrap_or_default();
            cx.audit_limited(
                &host_actor(hosts.name(host)),
                AuditAction::Refusal,
                Some(job.id),
                reason,
            );
        }

        let result = host_result(hosts, host, outcome, took_ms);
        cx.counters.totals.entry(job.kind).or_default().add_result(&result);
        let zone = &hosts.topology().zones()[hosts.position(host).zone].name;
        let number = self.count();
        let record =
            ResultRecord { id: host, result, zone: (zone != ROOT_ZONE).then(|| zone.clone()) };
        let row = RESULTS.put((job.id, number), &record);
        self.counts.add(status);
        self.stored_bytes += row.size_bytes() as u64;
        cx.stage(row);

        if job.kind != JobKind::Ping {
            let is_pull = job.kind == JobKind::Pull;
            cx.stage(
                HOST_JOBS
                    .put((host, job.id), &HostJob { job: job.id, result: Some(number), is_pull }),
            );
        }
        if status == Status::Lost {
            self.lost.push(host);
            note_lost(cx, job, host, took_ms);
        }
    }

    /// Call it with the last result, so that the two are committed together.
    pub(super) fn end_job(&self, cx: &mut Context, job: &mut JobRecord) {
        tracing::info!(job = %job.id, "ended: {}", self.counts);
        job.size_bytes += self.stored_bytes + u64::from(job.hosts) * OTHER_BYTES_PER_HOST;
        job.stopped_hosts.clear();
        cx.stage(UNFINISHED_JOBS.delete(job.id));
        store_summary(cx, job, self.counts);
    }
}

/// Ends a job or a flow in the store, and counts it in the history and the metrics.
pub(crate) fn store_summary(cx: &mut Context, record: &mut JobRecord, counts: Summary) {
    record.summary = Some(counts);
    record.ended_at = Some(cx.now.wall);
    cx.history_mut().job_bytes += record.size_bytes;
    cx.stage_all([JOBS.put(record.id, record), PENDING_ROLLUP.put(record.id, &record.id)]);
    cx.stage_all(index_rows(job_keys(record)));
    cx.counters.totals.entry(record.kind).or_default().add_job(record.is_ok());
}

pub(super) fn host_result(
    hosts: &Hosts,
    host: HostId,
    outcome: Outcome,
    took_ms: u64,
) -> HostResult {
    HostResult {
        host: hosts.name(host).into(),
        outcome: outcome.with_implied_code(),
        seconds: took_ms as f64 / 1000.0,
    }
}

fn note_lost(cx: &mut Context, job: &JobRecord, host: HostId, took_ms: u64) {
    let lost = LostHost { host, started_at: cx.now.wall.minus_ms(took_ms), late: None };
    cx.stage(LOST.put((job.id, host), &lost));
    cx.send(host, Down::Release { job: job.id });
    // The lost master may have started this host. If so, a cancel makes it stop and say what it has done.
    // A shell is cancelled, since nothing could end it once its job has ended.
    if (job.is_inherited && job.stop.is_some()) || job.kind == JobKind::Shell {
        cx.emit_after_commit(Event::Job(job.id, JobEvent::Cancel { host, discard: false }));
    }
}
