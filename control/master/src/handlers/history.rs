//! The writes of the leader's workers, which read history away from the core: retention and the rollup.

use covey_types::JobId;

use crate::api::RetentionStep;
use crate::api::request::SaveRollup;
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{
    AUDIT, AUDIT_HOSTS, BACKLOG, FILES, FLOW_LOG, FileId, FileRecord, HOST_JOBS, INDEX, JOBS,
    LEFT_OUT, LOST, MISMATCHES, PENDING_ROLLUP, PERIODS, REQUESTS, RESULTS, ReadTables,
    SUBMISSIONS, WAVES,
};
use crate::subsystems::Subsystems;

pub(super) fn forget(
    state: &Subsystems,
    cx: &mut Context,
    step: RetentionStep,
) -> Result<(), ApiError> {
    match step {
        RetentionStep::AgedUntil(time) => cx.history_mut().aged_until = time,
        RetentionStep::PassOver(job) => {
            let history = cx.history_mut();
            history.stragglers.push(job);
            history.swept = job.0;
        }
        RetentionStep::RaiseHorizon(job) => {
            let history = cx.history_mut();
            history.horizon = history.horizon.max(job.0);
        }
        RetentionStep::ForgetHostJobs(rows) => {
            cx.stage_all(rows.into_iter().map(|key| HOST_JOBS.delete(key)))
        }
        RetentionStep::ForgetJobs { first, last, submissions, index_keys, size_bytes } => {
            cx.stage_all(index_keys.into_iter().map(|key| INDEX.delete(key)));
            cx.stage_all(submissions.into_iter().map(|key| SUBMISSIONS.delete(key)));
            clear_jobs(cx, first, JobId(last.0 + 1));
            let history = cx.history_mut();
            history.job_bytes = history.job_bytes.saturating_sub(size_bytes);
            history.swept = history.swept.max(last.0);
            history.stragglers.retain(|job| !(first..=last).contains(job));
        }
        RetentionStep::ForgetAudit { base, index_keys, size_bytes } => {
            cx.stage_all(index_keys.into_iter().map(|key| INDEX.delete(key)));
            let history = cx.history_mut();
            let (from, until) = (history.audit_base.records + 1, base.records + 1);
            history.audit_bytes = history.audit_bytes.saturating_sub(size_bytes);
            history.audit_base = base;
            cx.stage_all([AUDIT.clear(from, until), AUDIT_HOSTS.clear(from, until)]);
        }
        RetentionStep::ForgetFiles(files) => forget_files(state, cx, &files)?,
    }
    Ok(())
}

pub(super) fn save_rollup(cx: &mut Context, SaveRollup { jobs, periods, oldest_kept }: SaveRollup) {
    cx.stage_all(
        oldest_kept.into_iter().map(|(length, start)| PERIODS.clear((length, 0), (length, start))),
    );
    cx.stage_all(jobs.into_iter().map(|job| PENDING_ROLLUP.delete(job)));
    cx.stage_all(periods.iter().map(|(key, period)| PERIODS.put(*key, period)));
}

/// Deletes the rows of the jobs from `first` up to, and without, `until`.
fn clear_jobs(cx: &mut Context, first: JobId, until: JobId) {
    cx.stage_all([
        JOBS.clear(first, until),
        REQUESTS.clear(first, until),
        RESULTS.clear(first, until),
        WAVES.clear(first, until),
        FLOW_LOG.clear(first, until),
        LEFT_OUT.clear(first, until),
        LOST.clear(first, until),
        BACKLOG.clear(first, until),
        MISMATCHES.clear(first, until),
    ]);
}

fn forget_files(
    state: &Subsystems,
    cx: &mut Context,
    files: &[FileRecord],
) -> Result<(), ApiError> {
    let scheduled = state.schedules.needed_files(&state.access);
    for file in files {
        let id = FileId::from(*file.id);
        let is_needed = state.scripts.is_being_stored(cx, id)
            || state.jobs.needs_file(id)
            || state.flows.needs_file(id)
            || scheduled.contains(id.as_bytes());
        if !is_needed
            && cx.store.get(FILES, id)?.is_some_and(|stored| stored.last_used == file.last_used)
        {
            cx.stage_all(file.delete());
        }
    }
    Ok(())
}
