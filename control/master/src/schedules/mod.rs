//! Flows that start by the clock. A run is committed together with the schedule's next time, so that it
//! starts once, whichever master leads.

mod runs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{ScheduleInfo, ScheduleRequest, Submitted};
use covey_flow::CronSchedule;
use covey_hosts::check_name;
use covey_report::FlowOutcome;
use covey_spec::{JobRequest, shorten};
use covey_types::{JobId, Timestamp};

pub(crate) use self::runs::ScheduleEnv;
use self::runs::{cron_of, stored_flow};
use crate::access::Access;
use crate::alerts::AlertKind;
use crate::api::{AuditAction, Caller};
use crate::context::{Context, Timer};
use crate::error::{ApiError, seconds_to_ms};
use crate::flows::{self, FlowOrigin};
use crate::store::{ReadTables, SCHEDULES, ScheduleRecord, StoreError};
use crate::text::rfc3339;

const DEFAULT_GRACE_MS: u64 = 300_000;
const MAX_SCHEDULES_EACH: usize = 200;
/// A schedule's times are the wall clock's, which may be set while the master sleeps.
const MAX_SLEEP_MS: u64 = 1000;

pub(crate) struct Schedules {
    all: BTreeMap<String, ScheduleRecord>,
    /// The wall clock's last reading under this leader.
    last_checked: Option<Timestamp>,
}

impl Schedules {
    pub(crate) fn load(cx: &mut Context) -> Result<Self, StoreError> {
        let all = cx
            .store
            .all(SCHEDULES)
            .map(|row| row.map(|schedule| (schedule.name.clone(), schedule)));
        let all = all.collect::<Result<_, _>>()?;
        cx.timers.set(Timer::Schedules, cx.now.steady);
        Ok(Self { all, last_checked: None })
    }

    pub(crate) fn list(&self, caller: &Caller) -> Vec<ScheduleInfo> {
        self.all.values().filter(|schedule| caller.owns(&schedule.user)).map(describe).collect()
    }

    pub(crate) fn show(&self, caller: &Caller, name: &str) -> Result<ScheduleInfo, ApiError> {
        let schedule = self.find(caller, name)?;
        Ok(ScheduleInfo { job: Some(schedule.job.to_json()), ..describe(&schedule) })
    }

    /// Returns the scripts that schedules would run, and the files that show who has sent each.
    pub(crate) fn needed_files(&self, access: &Access) -> BTreeSet<[u8; 32]> {
        let mut files = BTreeSet::new();
        for schedule in self.all.values() {
            let user = access.users.named(&schedule.user).map_or(0, |user| user.id);
            files.extend(
                flows::script_files(schedule.job.flow_scripts().values(), user)
                    .map(<[u8; 32]>::from),
            );
        }
        files
    }

    pub(crate) fn add(
        &mut self,
        env: &mut ScheduleEnv,
        caller: &Caller,
        request: ScheduleRequest,
    ) -> Result<ScheduleInfo, ApiError> {
        let ScheduleRequest { name, cron, tz, grace_seconds, replace, mut job } = request;
        check_name("schedule name", &name).map_err(ApiError::invalid)?;
        let has_secrets = job.take_secrets().is_err() || job.sealed.is_some();
        let flow = job
            .as_flow()
            .filter(|flow| !flow.attended && flow.resume.is_none() && !job.dry_run && !has_secrets);
        let flow = flow.ok_or_else(|| {
            ApiError::invalid(
                "a schedule's job must be a flow, with no client, dry run or resume, and no secrets but stored ones",
            )
        })?;
        let tz = tz.unwrap_or("UTC".into());
        let next = cron_of(&cron, &tz)?.after(env.jobs.cx.now.wall);
        if next.is_none() {
            return Err(ApiError::invalid(format!("the time {cron:?} never comes")));
        }
        let grace_ms = grace_seconds
            .map_or(Ok(DEFAULT_GRACE_MS), |seconds| seconds_to_ms("grace_seconds", seconds, 1.0))?;
        env.flows.submit(
            &mut env.jobs,
            caller,
            &JobRequest { dry_run: true, ..job.clone() },
            FlowOrigin::Api(None),
        )?;

        let old = self.all.get(&name);
        if old.is_some_and(|old| !replace || !caller.owns(&old.user)) {
            return Err(ApiError::conflict(format!(
                "there is already a schedule named {name}; its owner can give --replace"
            )));
        }
        if old.is_none()
            && self.all.values().filter(|it| it.user == caller.name()).count() >= MAX_SCHEDULES_EACH
        {
            return Err(ApiError::over_quota(format!(
                "a user can have {MAX_SCHEDULES_EACH} schedules"
            )));
        }
        // A run may outlive the schedule that started it.
        let mut earlier_runs = env.flows.of_schedule(&name).map(|flow| flow.record());
        let running =
            earlier_runs.find(|run| caller.owns(&run.user) && !run.has_ended()).map(|run| run.id);

        let text_hash = blake3::hash(flow.text().as_bytes());
        let detail = format!(
            "set the schedule {name} to {cron:?} in {tz}, text {text_hash}: {}",
            flows::describe(&job, None)
        );
        env.jobs.cx.audit(caller.name(), AuditAction::Change, None, &detail);
        let schedule = ScheduleRecord {
            name: name.clone(),
            user: caller.name().into(),
            cron,
            tz,
            grace_ms,
            job: (&job).into(),
            is_paused: old.is_some_and(|old| old.is_paused),
            next,
            running,
            runs: old.map(|old| old.runs.clone()).unwrap_or_default(),
        };
        Ok(self.save(env.jobs.cx, schedule))
    }

    /// A run that has begun goes on.
    pub(crate) fn remove(
        &mut self,
        env: &mut ScheduleEnv,
        caller: &Caller,
        name: &str,
    ) -> Result<ScheduleInfo, ApiError> {
        let schedule = self.find(caller, name)?;
        let cx = &mut *env.jobs.cx;
        self.all.remove(name);
        cx.stage(SCHEDULES.delete(schedule.key()));
        env.alerts.resolve(cx, AlertKind::Schedule, name);
        cx.audit(caller.name(), AuditAction::Change, None, &format!("removed the schedule {name}"));
        Ok(describe(&schedule))
    }

    /// The times that pass during a pause are not missed runs.
    pub(crate) fn set_paused(
        &mut self,
        env: &mut ScheduleEnv,
        caller: &Caller,
        name: &str,
        is_paused: bool,
    ) -> Result<ScheduleInfo, ApiError> {
        let mut schedule = self.find(caller, name)?;
        let cx = &mut *env.jobs.cx;
        if schedule.is_paused && !is_paused {
            env.jobs.access.users.active(&schedule.user)?;
            let cron = cron_of(&schedule.cron, &schedule.tz)?;
            // A clock that is behind must not bring a time round again.
            schedule.next =
                cron.after(cx.now.wall).max(corrected_next(&cron, &schedule, cx.now.wall));
        }
        schedule.is_paused = is_paused;
        let verb = if is_paused { "paused" } else { "resumed" };
        cx.audit(caller.name(), AuditAction::Change, None, &format!("{verb} the schedule {name}"));
        Ok(self.save(cx, schedule))
    }

    pub(crate) fn pause_all_of(&mut self, cx: &mut Context, user: &str) {
        for schedule in self.all.values_mut().filter(|schedule| schedule.user == user) {
            schedule.is_paused = true;
            cx.stage(SCHEDULES.put(schedule.key(), schedule));
        }
    }

    /// Starts a run now, with the rights of the schedule's owner, also while the schedule is paused.
    pub(crate) fn run_now(
        &mut self,
        env: &mut ScheduleEnv,
        caller: &Caller,
        name: &str,
    ) -> Result<Submitted, ApiError> {
        let mut schedule = self.find(caller, name)?;
        let answer = runs::start(env, &mut schedule, env.jobs.cx.now.wall)?;
        let detail = format!("started the schedule {name} by hand");
        env.jobs.cx.audit(caller.name(), AuditAction::Control, answer.id, &detail);
        self.save(env.jobs.cx, schedule);
        Ok(answer)
    }

    pub(crate) fn handle_run_ended(
        &mut self,
        env: &mut ScheduleEnv,
        name: &str,
        run: JobId,
        outcome: &FlowOutcome,
    ) {
        if let Some(mut schedule) =
            self.all.get(name).filter(|schedule| schedule.running == Some(run)).cloned()
        {
            runs::record_end(env, &mut schedule, run, outcome);
            self.save(env.jobs.cx, schedule);
        }
    }

    /// Starts the runs that are due.
    pub(crate) fn handle_timeout(&mut self, env: &mut ScheduleEnv) {
        let now = env.jobs.cx.now;
        if self.last_checked.replace(now.wall).is_none_or(|last| now.wall < last) {
            self.correct_next_times(env.jobs.cx);
        }
        let may_be_reconnecting = env.jobs.hosts.may_be_reconnecting(env.jobs.cx);
        let must_wait = |schedule: &ScheduleRecord| {
            may_be_reconnecting
                && stored_flow(schedule).is_some_and(|flow| flows::skips_offline_hosts(&flow))
        };
        let due = self
            .all
            .values()
            .filter(|schedule| next_time(schedule).is_some_and(|next| next <= now.wall));
        let (waiting, due): (Vec<_>, Vec<_>) = due.cloned().partition(must_wait);
        for mut schedule in due {
            runs::start_due(env, &mut schedule);
            self.save(env.jobs.cx, schedule);
        }
        let min_sleep_ms = if waiting.is_empty() { 0 } else { flows::RECHECK_MS };
        let soonest = self.all.values().filter_map(next_time).min();
        let sleep_ms =
            soonest.map(|next| next.ms_since(now.wall).clamp(min_sleep_ms, MAX_SLEEP_MS));
        env.jobs
            .cx
            .timers
            .set_or_cancel(Timer::Schedules, sleep_ms.map(|ms| now.steady.plus_ms(ms)));
    }

    /// The clock has gone back, or may have since another leader chose the next times.
    fn correct_next_times(&mut self, cx: &mut Context) {
        for schedule in self.all.values_mut() {
            let Ok(cron) = cron_of(&schedule.cron, &schedule.tz) else { continue };
            let next = corrected_next(&cron, schedule, cx.now.wall);
            if next != schedule.next {
                schedule.next = next;
                cx.stage(SCHEDULES.put(schedule.key(), schedule));
            }
        }
    }

    fn find(&self, caller: &Caller, name: &str) -> Result<ScheduleRecord, ApiError> {
        let missing = ApiError::not_found(format!("there is no schedule named {name}"));
        match self.all.get(name) {
            Some(schedule) if caller.owns(&schedule.user) => Ok(schedule.clone()),
            Some(_) => Err(missing.masking("it is another user's")),
            None => Err(missing),
        }
    }

    fn save(&mut self, cx: &mut Context, schedule: ScheduleRecord) -> ScheduleInfo {
        let info = describe(&schedule);
        cx.stage(SCHEDULES.put(schedule.key(), &schedule));
        cx.timers.set(Timer::Schedules, cx.now.steady);
        self.all.insert(schedule.name.clone(), schedule);
        info
    }
}

fn next_time(schedule: &ScheduleRecord) -> Option<Timestamp> {
    schedule.next.filter(|_| !schedule.is_paused)
}

fn corrected_next(
    cron: &CronSchedule,
    schedule: &ScheduleRecord,
    now: Timestamp,
) -> Option<Timestamp> {
    cron.corrected_next(schedule.next?, now)
}

fn describe(schedule: &ScheduleRecord) -> ScheduleInfo {
    let description =
        schedule.job.parse().map_or_else(|error| error.to_string(), |job| job.describe());
    ScheduleInfo {
        name: schedule.name.clone(),
        user: schedule.user.clone(),
        cron: schedule.cron.clone(),
        tz: schedule.tz.clone(),
        grace_seconds: schedule.grace_ms as f64 / 1000.0,
        description: shorten(&description),
        paused: schedule.is_paused,
        next: next_time(schedule).map(rfc3339),
        runs: schedule.runs.iter().cloned().map(Into::into).collect(),
        job: None,
    }
}
