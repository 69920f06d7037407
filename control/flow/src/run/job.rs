//! A step that is a job, and its further tries.

use std::collections::BTreeMap;

use covey_report::{Status, StepStatus};
use covey_types::{HostId, JobId, Timestamp, format_duration};

use super::record::{Key, Record, RunState, StopLevel};
use super::values::PreparedStep;
use super::walk::Walk;
use super::{StartResult, StepStart};
use crate::StepAction;
use crate::ast::{Flow, Retry};
use crate::options::Command;
use crate::results::StepResults;

/// How long a step waits before it asks again for a job that its user's quota has no room for.
const BUSY_RETRY_MS: u64 = 200;
pub(super) const NO_HOSTS: &str = "no host is in its set";
/// The last try of a `wait … until` begins this long before its time is up.
const LAST_TRY_MS: u64 = 1000;
const REVOKED: &str = "the hosts that were not ok have been revoked";
const LOST: &str =
    "it may have run on the hosts that were lost; `job retry --include-lost` runs it there again";

impl Walk<'_> {
    pub(super) fn begin_job(&mut self, key: Key, command: &Command, mut record: Record) {
        if !record.results.is_empty() {
            record.results.retain(|host| !self.context.is_revoked(host));
            if record.results.are_ok() {
                return self.write(key, record.ended(StepStatus::Ok, None), |step| {
                    step.note = Some(REVOKED.into())
                });
            }
        }
        let is_probe = matches!(self.node(key).retry, Retry::Until { .. });
        let takes_lost = is_probe || (record.attempt == 1 && self.flow.source().include_lost);
        let only = (!record.results.is_empty()).then(|| to_retry(&record.results, takes_lost));
        let mut values = BTreeMap::new();
        let started = match self.values(key).prepare(command) {
            Ok(_) if only.as_ref().is_some_and(Vec::is_empty) => StartResult::Refused(LOST.into()),
            Ok(PreparedStep { mut start, client_values }) => {
                values = client_values;
                // A retry or a `wait … until` is for the very hosts that may be offline, so it does not skip them by default.
                start.request.options.skip_offline &=
                    only.is_none() && (!is_probe || command.has("skip_offline"));
                self.context.start(StepStart { only, ..start })
            }
            Err(error) => StartResult::Refused(error),
        };
        match started {
            StartResult::Job { id, hosts, note } => {
                self.write(key, Record { job: Some(id), ..record }, |step| {
                    step.hosts = Some(hosts);
                    step.note = note;
                    step.values = values;
                })
            }
            StartResult::NoHosts => {
                self.write(key, record.ended(StepStatus::Skipped, None), |step| {
                    step.note = Some(NO_HOSTS.into())
                })
            }
            StartResult::Done { note } => {
                self.write(key, record.ended(StepStatus::Ok, None), |step| step.note = Some(note))
            }
            StartResult::Waiting { note, version } => {
                self.write(key, Record { awaited: Some(version), ..record }, |step| {
                    step.note = Some(note)
                })
            }
            StartResult::Busy => self.wake_at(self.now.plus_ms(BUSY_RETRY_MS)),
            StartResult::Refused(error) => {
                self.write(key, record.ended(StepStatus::Failed, Some(error)), |_| ())
            }
        }
    }

    /// Cancels or holds a step's running job, if the run is stopped or the step's time is up.
    pub(super) fn drive_job(&mut self, key: Key) {
        let Record { job: Some(job), began, .. } = self.state.records[&key] else {
            return self.drive_action(key);
        };
        let node = self.node(key);
        if let Some(reason) = self.state.stop_for(node, StopLevel::Cancel) {
            self.context.cancel(job, reason);
        } else if let Retry::Until { within_ms, .. } = node.retry
            && self.is_due_or_wake(began.plus_ms(within_ms))
        {
            self.context.cancel(job, "the time of its `wait` was up");
        } else if self.state.stop_for(node, StopLevel::Hold).is_some() {
            self.context.hold(job);
        }
    }

    /// Asks again whether what a step waits for has come about.
    fn drive_action(&mut self, key: Key) {
        let record = self.state.records[&key].clone();
        let Some(command) = self.node(key).command() else { return };
        let Ok(PreparedStep { start, .. }) = self.values(key).prepare(command) else { return };
        let limit_ms = match start.action {
            Some(StepAction::WaitForSync { limit_ms, .. }) => limit_ms,
            Some(StepAction::Deploy { .. }) => None,
            Some(StepAction::Tag { .. }) | None => return,
        };
        if self.is_stopped(key) {
            let deployed = record
                .awaited
                .as_ref()
                .filter(|_| matches!(start.action, Some(StepAction::Deploy { .. })));
            if deployed.is_some_and(|it| !self.context.stop_deploy(it)) {
                return self.wake_at(self.now.plus_ms(BUSY_RETRY_MS));
            }
            return self.write(key, record.ended(StepStatus::Cancelled, None), |_| ());
        }
        let error = match (
            self.context.start(StepStart { awaited: record.awaited.clone(), ..start }),
            limit_ms,
        ) {
            (StartResult::Done { note }, _) => {
                return self
                    .write(key, record.ended(StepStatus::Ok, None), |step| step.note = Some(note));
            }
            (StartResult::Refused(error), _) => error,
            (StartResult::Waiting { note, .. }, Some(limit_ms))
                if self.now >= record.began.plus_ms(limit_ms) =>
            {
                format!("it was not current within {}: {note}", format_duration(limit_ms))
            }
            _ => return self.wake_at(self.now.plus_ms(BUSY_RETRY_MS)),
        };
        self.write(key, record.ended(StepStatus::Failed, Some(error)), |_| ());
    }
}

pub(super) fn handle_ended(
    flow: &Flow,
    state: &mut RunState,
    now: Timestamp,
    job: JobId,
    results: StepResults,
    cause: Option<String>,
) {
    let Some(&key) = state.jobs.get(&job) else { return };
    let node = &flow.steps[key.step];
    let counts = results.counts();
    let mut record = state.records[&key].clone();
    record.results = std::mem::take(&mut record.results).merged(results);
    let error = cause.or_else(|| (!record.results.are_ok()).then(|| LOST.into()));
    let is_stopped = state.stop_for(node, StopLevel::Hold).is_some();
    let was_cut = is_stopped
        && counts.cancelled + counts.skipped > 0
        && counts.ok + counts.cancelled + counts.skipped == counts.total();
    let last_try =
        |within_ms: u64| record.began.plus_ms(within_ms).minus_ms(LAST_TRY_MS.min(within_ms / 4));
    let (status, due, error) = match (error, node.retry) {
        (None, _) => (StepStatus::Ok, None, None),
        (error, _) if was_cut => (StepStatus::Cancelled, None, error),
        (error, Retry::Times { retries, every_ms })
            if !is_stopped
                && record.attempt <= retries
                && !to_retry(&record.results, false).is_empty() =>
        {
            (StepStatus::Retrying, Some(now.plus_ms(every_ms)), error)
        }
        (error, Retry::Until { within_ms, every_ms }) if now < last_try(within_ms) => {
            (StepStatus::Retrying, Some(last_try(within_ms).min(now.plus_ms(every_ms))), error)
        }
        (Some(error), Retry::Until { within_ms, .. }) => (
            StepStatus::Failed,
            None,
            Some(format!("it was not ok within {}: {error}", format_duration(within_ms))),
        ),
        (error, _) => (StepStatus::Failed, None, error),
    };
    if status == StepStatus::Ok && !node.is_labelled {
        record.results = StepResults::default();
    }
    state.write(flow, now, key, Record { status, due, error, ..record }, |step| {
        step.counts = Some(counts)
    });
}

fn to_retry(results: &StepResults, takes_lost: bool) -> Vec<HostId> {
    results.hosts(|status| status != Status::Ok && (takes_lost || status != Status::Lost)).collect()
}
