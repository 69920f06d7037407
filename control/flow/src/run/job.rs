//! A step that is a job, and its further tries.

use covey_report::{Status, StepStatus};
use covey_types::{HostId, JobId, Timestamp, format_duration};

use super::record::{Key, Record, RunState, StopLevel};
use super::walk::Walk;
use super::{StartResult, StepStart};
use crate::ends::StepResults;
use crate::options::Command;
use crate::tree::{Again, Flow};

const BUSY_REST_MS: u64 = 200;
pub(super) const NO_HOSTS: &str = "no host is in its set";
const LAST_TRY_MS: u64 = 1000;
const REVOKED: &str = "the hosts that were not ok have been revoked";
const LOST: &str =
    "it may have run on the hosts that were lost; `job retry --include-lost` runs it there again";

impl Walk<'_> {
    pub(super) fn begin_job(&mut self, key: Key, command: &Command, mut record: Record) {
        if !record.ends.is_empty() {
            record.ends.retain(|host| !self.world.is_revoked(host));
            if record.ends.are_ok() {
                return self.write(key, record.ended(StepStatus::Ok, None), |step| {
                    step.note = Some(REVOKED.into())
                });
            }
        }
        let is_probe = matches!(self.node(key).again, Again::Until { .. });
        let takes_lost = is_probe || (record.attempt == 1 && self.flow.source().include_lost);
        let only = (!record.ends.is_empty()).then(|| to_retry(&record.ends, takes_lost));
        let (started, values) = match self.values(key).start(command) {
            Ok(_) if only.as_ref().is_some_and(Vec::is_empty) => {
                (StartResult::Refused(LOST.into()), None)
            }
            Ok((mut start, values)) => {
                // To leave out the hosts that are awaited would defeat the wait.
                start.request.options.skip_offline &=
                    only.is_none() && (!is_probe || command.has("skip_offline"));
                (self.world.start(StepStart { only, ..start }), Some(values))
            }
            Err(error) => (StartResult::Refused(error), None),
        };
        match started {
            StartResult::Job { id, hosts, note } => {
                self.write(key, Record { job: Some(id), ..record }, |step| {
                    (step.hosts, step.note, step.values) =
                        (Some(hosts), note, values.unwrap_or_default());
                })
            }
            StartResult::NoHosts => {
                self.write(key, record.ended(StepStatus::Skipped, None), |step| {
                    step.note = Some(NO_HOSTS.into())
                })
            }
            StartResult::Busy => self.wake_at(self.now.plus_ms(BUSY_REST_MS)),
            StartResult::Refused(error) => {
                self.write(key, record.ended(StepStatus::Failed, Some(error)), |_| ())
            }
        }
    }

    pub(super) fn tend_job(&mut self, key: Key) {
        let (node, &Record { job: Some(job), began, .. }) =
            (self.node(key), &self.book.records[&key])
        else {
            return;
        };
        if let Some(reason) = self.book.stop_for(node, StopLevel::Cancel) {
            self.world.cancel(job, reason);
        } else if let Again::Until { within_ms, .. } = node.again
            && self.has_come(began.plus_ms(within_ms))
        {
            self.world.cancel(job, "the time of its `wait` was up");
        } else if self.book.stop_for(node, StopLevel::Hold).is_some() {
            self.world.hold(job);
        }
    }
}

pub(super) fn handle_ended(
    flow: &Flow,
    book: &mut RunState,
    now: Timestamp,
    job: JobId,
    ends: StepResults,
    cause: Option<String>,
) {
    let Some(&key) = book.jobs.get(&job) else { return };
    let (node, counts, mut record) =
        (&flow.steps[key.step], ends.counts(), book.records[&key].clone());
    record.ends = std::mem::take(&mut record.ends).merged(ends);
    let error = cause.or_else(|| (!record.ends.are_ok()).then(|| LOST.into()));
    let is_stopped = book.stop_for(node, StopLevel::Hold).is_some();
    let was_cut = is_stopped
        && counts.cancelled + counts.skipped > 0
        && counts.ok + counts.cancelled + counts.skipped == counts.total();
    let last_try =
        |within_ms: u64| record.began.plus_ms(within_ms).minus_ms(LAST_TRY_MS.min(within_ms / 4));
    let (status, due, error) = match (error, node.again) {
        (None, _) => (StepStatus::Ok, None, None),
        (error, _) if was_cut => (StepStatus::Cancelled, None, error),
        (error, Again::Times { retries, every_ms })
            if !is_stopped
                && record.attempt <= retries
                && !to_retry(&record.ends, false).is_empty() =>
        {
            (StepStatus::Retrying, Some(now.plus_ms(every_ms)), error)
        }
        (error, Again::Until { within_ms, every_ms }) if now < last_try(within_ms) => {
            (StepStatus::Retrying, Some(last_try(within_ms).min(now.plus_ms(every_ms))), error)
        }
        (Some(error), Again::Until { within_ms, .. }) => (
            StepStatus::Failed,
            None,
            Some(format!("it was not ok within {}: {error}", format_duration(within_ms))),
        ),
        (error, _) => (StepStatus::Failed, None, error),
    };
    if status == StepStatus::Ok && !node.is_labelled {
        record.ends = StepResults::default();
    }
    book.write(flow, now, key, Record { status, due, error, ..record }, |step| {
        step.counts = Some(counts)
    });
}

fn to_retry(ends: &StepResults, takes_lost: bool) -> Vec<HostId> {
    ends.hosts(|status| status != Status::Ok && (takes_lost || status != Status::Lost)).collect()
}
