//! The runs of one schedule: starting them, and recording how each went or why it was missed.

use covey_api_types::{RunStatus, Submitted};
use covey_flow::{CronSchedule, Flow};
use covey_report::{FlowOutcome, StepStatus};
use covey_spec::shorten;
use covey_types::{JobId, Timestamp, format_duration};
use jiff::tz::TimeZone;

use crate::alerts::{AlertKind, Alerts};
use crate::api::{AuditAction, Caller};
use crate::error::ApiError;
use crate::flows::{FlowOrigin, Flows};
use crate::store::RunRecord;
use crate::store::ScheduleRecord;
use crate::submit::JobEnv;
use crate::text::rfc3339;

const RUNS_KEPT: usize = 20;

/// All that schedules act on.
pub(crate) struct ScheduleEnv<'a> {
    pub(crate) jobs: JobEnv<'a>,
    pub(crate) flows: &'a mut Flows,
    pub(crate) alerts: &'a mut Alerts,
}

/// Starts the latest run that is due, records the earlier ones as missed, and moves the next time on.
pub(super) fn start_due(env: &mut ScheduleEnv, schedule: &mut ScheduleRecord) {
    let now = env.jobs.cx.now.wall;
    let first = schedule.next.unwrap_or(now);
    let due = match cron_of(&schedule.cron, &schedule.tz) {
        Ok(cron) => cron.due(first, now, schedule.grace_ms),
        Err(error) => {
            schedule.is_paused = true;
            return record_not_started(
                env,
                schedule,
                first,
                RunStatus::Missed,
                &format!("{error}; the schedule is paused"),
            );
        }
    };
    schedule.next = due.next;
    if due.missed > 0 {
        let more = if due.missed > 1 {
            format!(" or at the next {}", due.missed - 1)
        } else {
            String::new()
        };
        let error = format!(
            "no master was leading at that time{more}; a late run starts only for the latest time, and within {}",
            format_duration(schedule.grace_ms)
        );
        record_not_started(env, schedule, first, RunStatus::Missed, &error);
    }
    // A clock that has been corrected can bring a time round again.
    let Some(time) = due.run.filter(|&time| !has_run_at(schedule, time)) else { return };
    let status = if schedule.running.is_some() { RunStatus::Missed } else { RunStatus::Failed };
    if let Err(error) = start(env, schedule, time) {
        record_not_started(env, schedule, time, status, error.message());
    }
}

/// Starts the run for `time`.
pub(super) fn start(
    env: &mut ScheduleEnv,
    schedule: &mut ScheduleRecord,
    time: Timestamp,
) -> Result<Submitted, ApiError> {
    if let Some(job) = schedule.running {
        return Err(ApiError::conflict(format!("the last run, job {job}, has not ended")));
    }
    let caller =
        Caller { user: env.jobs.access.users.active(&schedule.user)?, key: None, via: None };
    let mut request = schedule.job.parse()?;
    request.options.utc_offset_seconds =
        cron_of(&schedule.cron, &schedule.tz)?.utc_offset_seconds(env.jobs.cx.now.wall);
    let answer =
        env.flows.submit(&mut env.jobs, &caller, &request, FlowOrigin::Schedule(&schedule.name))?;
    schedule.running = answer.id;
    add_run(
        schedule,
        RunRecord { time: rfc3339(time), status: RunStatus::Running, job: answer.id, error: None },
    );
    Ok(answer)
}

pub(super) fn record_end(
    env: &mut ScheduleEnv,
    schedule: &mut ScheduleRecord,
    job: JobId,
    outcome: &FlowOutcome,
) {
    let is_ok = outcome.flow == StepStatus::Ok;
    let error = outcome.error.as_deref().map(shorten);
    if !is_ok {
        let detail = format!("job {job} failed: {}", error.as_deref().unwrap_or_default());
        fire_alert(env, schedule, &detail);
    } else if schedule.runs.first().is_none_or(|latest| latest.job == Some(job)) {
        // A run that overran has not made up for the runs that it kept out, so only the latest resolves the alert.
        env.alerts.resolve(env.jobs.cx, AlertKind::Schedule, &schedule.name);
    }
    if let Some(run) = schedule.runs.iter_mut().find(|run| run.job == Some(job)) {
        run.status = if is_ok { RunStatus::Ok } else { RunStatus::Failed };
        run.error = error;
    }
    schedule.running = None;
}

pub(super) fn cron_of(cron: &str, tz: &str) -> Result<CronSchedule, ApiError> {
    let Some(zone) = TimeZone::get(tz).ok().filter(|zone| !zone.is_unknown()) else {
        return Err(ApiError::invalid(format!(
            "there is no time zone {tz:?}; write it like Asia/Shanghai"
        )));
    };
    CronSchedule::new(cron, zone).map_err(ApiError::invalid)
}

pub(super) fn stored_flow(schedule: &ScheduleRecord) -> Option<Flow> {
    Flow::check(&schedule.job.parse().ok()?).0
}

fn record_not_started(
    env: &mut ScheduleEnv,
    schedule: &mut ScheduleRecord,
    time: Timestamp,
    status: RunStatus,
    error: &str,
) {
    let (time, error) = (rfc3339(time), shorten(error));
    let what = if status == RunStatus::Missed { "was missed" } else { "could not start" };
    let detail = format!("the run of {time} {what}: {error}");
    fire_alert(env, schedule, &detail);
    env.jobs.cx.audit_limited(
        &format!("schedule {}", schedule.name),
        AuditAction::Control,
        None,
        &detail,
    );
    add_run(schedule, RunRecord { time, status, job: None, error: Some(error) });
}

/// The schedule's owner may see the alert, besides those who may audit.
fn fire_alert(env: &mut ScheduleEnv, schedule: &ScheduleRecord, detail: &str) {
    env.alerts.fire(env.jobs.cx, AlertKind::Schedule, &schedule.name, Some(&schedule.user), detail);
}

fn has_run_at(schedule: &ScheduleRecord, time: Timestamp) -> bool {
    let time = rfc3339(time);
    schedule.runs.iter().any(|run| run.job.is_some() && run.time == time)
}

/// The oldest run makes room, unless it is still running.
fn add_run(schedule: &mut ScheduleRecord, run: RunRecord) {
    schedule.runs.insert(0, run);
    if schedule.runs.len() > RUNS_KEPT
        && let Some(oldest) = schedule.runs.iter().rposition(|run| run.status != RunStatus::Running)
    {
        schedule.runs.remove(oldest);
    }
}
