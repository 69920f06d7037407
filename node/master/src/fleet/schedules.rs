//! Flows that start by the clock. A run is committed together with the schedule's next time, so that it
//! starts once whichever master leads.

use std::collections::BTreeMap;

use covey_api::{RunStatus, ScheduleInfo, ScheduleRequest, ScheduledRun, Submitted};
use covey_base::{steady_ms, unix_ms, wall_time};
use covey_flow::{CronSchedule, Flow};
use covey_hosts::check_name;
use covey_report::{FlowOutcome, StepStatus};
use covey_spec::{JobRequest, shorten};
use covey_types::{JobId, Timestamp, UnixMs, format_duration};
use jiff::tz::TimeZone;

use super::alerts::Trouble;
use super::{Caller, Failure, Fleet, flows, timestamp, to_ms};
use crate::store::{SCHEDULES, ScheduleRecord};

const ALERT: Trouble = Trouble::Schedule;
const DEFAULT_GRACE_MS: u64 = 300_000;
const MAX_SCHEDULES_EACH: usize = 200;
const RUNS_KEPT: usize = 20;
/// Times are the wall clock's, which may be set while the master sleeps.
const MAX_REST_MS: u64 = 1000;

#[derive(Default)]
pub(super) struct Schedules {
    pub(super) all: BTreeMap<String, ScheduleRecord>,
    /// By the steady clock.
    pub(super) look_at: Option<UnixMs>,
    /// The wall clock's last reading under this leader.
    last_ms: Option<UnixMs>,
}

impl Fleet {
    pub(super) fn load_schedules(&mut self) -> anyhow::Result<()> {
        let all = self.state.all(SCHEDULES).map(|it| it.map(|it| (it.name.clone(), it)));
        self.schedules =
            Schedules { all: all.collect::<anyhow::Result<_>>()?, look_at: Some(0), last_ms: None };
        Ok(())
    }

    pub(crate) fn add_schedule(
        &mut self,
        caller: &Caller,
        request: ScheduleRequest,
    ) -> Result<ScheduleInfo, Failure> {
        let ScheduleRequest { name, cron, tz, grace_seconds, replace, mut job } = request;
        check_name("schedule name", &name).map_err(Failure::invalid)?;
        let is_plain = job.take_secrets().is_ok() && job.sealed.is_none();
        let flow = job.as_flow().filter(|flow| !flow.attended && flow.resume.is_none());
        let Some(flow) = flow.filter(|_| !job.dry_run && is_plain) else {
            return Err(Failure::Invalid(
                "a schedule's job must be a flow, with no client, secret, dry run or resume".into(),
            ));
        };
        let tz = tz.unwrap_or("UTC".into());
        let next_ms = cron_schedule(&cron, &tz)
            .map_err(Failure::Invalid)?
            .after(wall_time())
            .map(Timestamp::as_ms);
        next_ms.ok_or_else(|| Failure::Invalid(format!("the time {cron:?} never comes")))?;
        let grace_ms = to_ms("grace_seconds", grace_seconds, 1.0)?.unwrap_or(DEFAULT_GRACE_MS);
        self.submit_flow(caller, &JobRequest { dry_run: true, ..job.clone() }, None, None)?;
        let old = self.schedules.all.get(&name);
        if old.is_some_and(|old| !replace || !caller.owns(&old.user)) {
            return Err(Failure::Conflict(format!(
                "there is already a schedule named {name}; its owner can give --replace"
            )));
        }
        if old.is_none()
            && self.schedules.all.values().filter(|it| it.user == caller.name()).count()
                >= MAX_SCHEDULES_EACH
        {
            return Err(Failure::OverQuota(format!(
                "a user can have {MAX_SCHEDULES_EACH} schedules"
            )));
        }
        // A run may outlive the schedule that started it.
        let is_its_run = |it: &&flows::LiveFlow| {
            it.plan.schedule.as_ref() == Some(&name)
                && caller.owns(&it.record.user)
                && it.record.summary.is_none()
        };
        let running = self.flows.values().find(is_its_run).map(|it| it.record.id);
        let (is_paused, runs) =
            old.map_or((false, Vec::new()), |it| (it.is_paused, it.runs.clone()));
        let text = blake3::hash(flow.text().as_bytes());
        let detail = format!(
            "set the schedule {name} to {cron:?} in {tz}, text {text}: {}",
            flows::describe(&job, None)
        );
        self.audit(caller.name(), "change", None, &detail);
        let user = caller.name().into();
        Ok(self.save_schedule(ScheduleRecord {
            name,
            user,
            cron,
            tz,
            grace_ms,
            job: (&job).into(),
            has_rsync_patterns: true,
            is_paused,
            next_ms,
            running,
            runs,
        }))
    }

    pub(crate) fn schedules(&self, caller: &Caller) -> Vec<ScheduleInfo> {
        self.schedules.all.values().filter(|it| caller.owns(&it.user)).map(describe).collect()
    }

    pub(crate) fn show_schedule(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<ScheduleInfo, Failure> {
        self.schedule(caller, name)
            .map(|it| ScheduleInfo { job: Some(it.job.to_json()), ..describe(&it) })
    }

    /// A run that has begun goes on.
    pub(crate) fn remove_schedule(
        &mut self,
        caller: &Caller,
        name: &str,
    ) -> Result<ScheduleInfo, Failure> {
        let schedule = self.schedule(caller, name)?;
        self.schedules.all.remove(name);
        self.staged.push(SCHEDULES.delete(schedule.key()));
        self.resolve_alert(ALERT, name);
        self.audit(caller.name(), "change", None, &format!("removed the schedule {name}"));
        Ok(describe(&schedule))
    }

    /// The times that pass during a pause are not missed runs.
    pub(crate) fn pause_schedule(
        &mut self,
        caller: &Caller,
        name: &str,
        is_paused: bool,
    ) -> Result<ScheduleInfo, Failure> {
        let mut schedule = self.schedule(caller, name)?;
        if schedule.is_paused && !is_paused {
            self.live_user(&schedule.user)?;
            let table = cron_schedule(&schedule.cron, &schedule.tz).map_err(Failure::Invalid)?;
            // A clock that is behind must not bring a time round again.
            let planned = schedule.next_ms.and_then(|at| {
                table.replan(Timestamp::from_ms(at), wall_time()).map(Timestamp::as_ms)
            });
            schedule.next_ms = table.after(wall_time()).map(Timestamp::as_ms).max(planned);
        }
        schedule.is_paused = is_paused;
        self.audit(
            caller.name(),
            "change",
            None,
            &format!("{} the schedule {name}", if is_paused { "paused" } else { "resumed" }),
        );
        Ok(self.save_schedule(schedule))
    }

    pub(super) fn pause_schedules_of(&mut self, user: &str) {
        for schedule in self.schedules.all.values_mut().filter(|it| it.user == user) {
            schedule.is_paused = true;
            self.staged.push(SCHEDULES.put(schedule.key(), schedule));
        }
    }

    /// It runs with its owner's rights, also while it is paused.
    pub(crate) fn run_schedule(
        &mut self,
        caller: &Caller,
        name: &str,
    ) -> Result<Submitted, Failure> {
        let mut schedule = self.schedule(caller, name)?;
        let answer = self.start_run(&mut schedule, unix_ms())?;
        self.audit(
            caller.name(),
            "steer",
            answer.id,
            &format!("started the schedule {name} by hand"),
        );
        self.save_schedule(schedule);
        Ok(answer)
    }

    pub(super) fn end_scheduled(&mut self, name: &str, job: JobId, verdict: &FlowOutcome) {
        let Some(mut schedule) =
            self.schedules.all.get(name).filter(|it| it.running == Some(job)).cloned()
        else {
            return;
        };
        let (is_ok, error) =
            (verdict.flow == StepStatus::Ok, verdict.error.as_deref().map(shorten));
        match is_ok {
            // One that overran has not made up for the runs that it kept out.
            true if schedule.runs.first().is_none_or(|it| it.job == Some(job)) => {
                self.resolve_alert(ALERT, name)
            }
            true => {}
            false => self.fire_alert(
                ALERT,
                name,
                Some(&schedule.user),
                &format!("job {job} failed: {}", error.as_deref().unwrap_or_default()),
            ),
        }
        if let Some(run) = schedule.runs.iter_mut().find(|it| it.job == Some(job)) {
            (run.status, run.error) =
                (if is_ok { RunStatus::Ok } else { RunStatus::Failed }, error);
        }
        self.save_schedule(ScheduleRecord { running: None, ..schedule });
    }

    pub(super) fn tend_schedules(&mut self, steady_now: UnixMs) {
        if self.schedules.look_at.is_none_or(|at| at > steady_now) {
            return;
        }
        let (now, next) = (unix_ms(), |it: &ScheduleRecord| it.next_ms.filter(|_| !it.is_paused));
        if self.schedules.last_ms.replace(now).is_none_or(|last| now < last) {
            self.replan_schedules(now);
        }
        let due = self.schedules.all.values().filter(|it| next(it).is_some_and(|at| at <= now));
        let must_wait = |it: &ScheduleRecord| {
            self.is_new_leader(steady_now)
                && stored_flow(it).is_some_and(|flow| flows::heeds_absence(&flow))
        };
        let (waiting, due): (Vec<_>, Vec<_>) = due.cloned().partition(must_wait);
        let least_ms = if waiting.is_empty() { 0 } else { flows::LOOK_EVERY_MS };
        for mut schedule in due {
            self.fire(&mut schedule, now);
            self.save_schedule(schedule);
        }
        let soonest = self.schedules.all.values().filter_map(next).min();
        self.schedules.look_at = soonest
            .map(|at| steady_ms() + at.saturating_sub(unix_ms()).clamp(least_ms, MAX_REST_MS));
    }

    /// The clock has gone back, or may have since another leader planned the next times.
    fn replan_schedules(&mut self, now: UnixMs) {
        for schedule in self.schedules.all.values_mut() {
            let Ok(table) = cron_schedule(&schedule.cron, &schedule.tz) else { continue };
            let next_ms = schedule.next_ms.and_then(|at| {
                table.replan(Timestamp::from_ms(at), Timestamp::from_ms(now)).map(Timestamp::as_ms)
            });
            if next_ms != schedule.next_ms {
                schedule.next_ms = next_ms;
                self.staged.push(SCHEDULES.put(schedule.key(), schedule));
            }
        }
    }

    fn fire(&mut self, schedule: &mut ScheduleRecord, now: UnixMs) {
        let first = schedule.next_ms.unwrap_or(now);
        let due = match cron_schedule(&schedule.cron, &schedule.tz) {
            Ok(table) => {
                table.due(Timestamp::from_ms(first), Timestamp::from_ms(now), schedule.grace_ms)
            }
            Err(error) => {
                schedule.is_paused = true;
                return self.note_trouble(
                    schedule,
                    first,
                    RunStatus::Missed,
                    format!("{error}; the schedule is paused"),
                );
            }
        };
        schedule.next_ms = due.next.map(Timestamp::as_ms);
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
            self.note_trouble(schedule, first, RunStatus::Missed, error);
        }
        let Some(time) = due.run.map(Timestamp::as_ms) else { return };
        // A corrected clock can bring a time round again.
        if has_run_at(schedule, time) {
            return;
        }
        let status = if schedule.running.is_some() { RunStatus::Missed } else { RunStatus::Failed };
        if let Err(failure) = self.start_run(schedule, time) {
            self.note_trouble(schedule, time, status, failure.to_string());
        }
    }

    fn start_run(
        &mut self,
        schedule: &mut ScheduleRecord,
        time: UnixMs,
    ) -> Result<Submitted, Failure> {
        if let Some(job) = schedule.running {
            return Err(Failure::Conflict(format!("the last run, job {job}, has not ended")));
        }
        check_patterns(schedule)?;
        let caller = Caller { user: self.live_user(&schedule.user)?.into(), key: None, via: None };
        let utc_offset_seconds = cron_schedule(&schedule.cron, &schedule.tz)
            .map_err(Failure::Invalid)?
            .utc_offset_seconds(wall_time());
        let mut request = schedule.job.parse()?;
        request.options.utc_offset_seconds = utc_offset_seconds;
        let answer = self.submit_flow(&caller, &request, None, Some(&schedule.name))?;
        schedule.running = answer.id;
        add_run(
            schedule,
            ScheduledRun {
                time: timestamp(time),
                status: RunStatus::Running,
                job: answer.id,
                error: None,
            },
        );
        Ok(answer)
    }

    fn note_trouble(
        &mut self,
        schedule: &mut ScheduleRecord,
        time: UnixMs,
        status: RunStatus,
        error: String,
    ) {
        let (time, error) = (timestamp(time), shorten(&error));
        let detail = format!(
            "the run of {time} {}: {error}",
            if status == RunStatus::Missed { "was missed" } else { "could not start" }
        );
        self.fire_alert(ALERT, &schedule.name, Some(&schedule.user), &detail);
        self.audit_noise(&format!("schedule {}", schedule.name), "steer", None, &detail);
        add_run(schedule, ScheduledRun { time, status, job: None, error: Some(error) });
    }

    fn schedule(&self, caller: &Caller, name: &str) -> Result<ScheduleRecord, Failure> {
        let missing = Failure::NotFound(format!("there is no schedule named {name}"));
        match self.schedules.all.get(name) {
            Some(schedule) if caller.owns(&schedule.user) => Ok(schedule.clone()),
            Some(_) => Err(missing.veiling("it is another user's")),
            None => Err(missing),
        }
    }

    fn save_schedule(&mut self, schedule: ScheduleRecord) -> ScheduleInfo {
        let info = describe(&schedule);
        self.staged.push(SCHEDULES.put(schedule.key(), &schedule));
        self.schedules.all.insert(schedule.name.clone(), schedule);
        self.schedules.look_at = Some(0);
        info
    }
}

fn cron_schedule(cron: &str, tz: &str) -> Result<CronSchedule, String> {
    let zone = TimeZone::get(tz).ok().filter(|zone| !zone.is_unknown());
    CronSchedule::new(
        cron,
        zone.ok_or_else(|| format!("there is no time zone {tz:?}; write it like Asia/Shanghai"))?,
    )
    .map_err(|error| error.to_string())
}

fn stored_flow(schedule: &ScheduleRecord) -> Option<Flow> {
    Flow::check(&schedule.job.parse().ok()?).0
}

fn has_run_at(schedule: &ScheduleRecord, time: UnixMs) -> bool {
    let time = timestamp(time);
    schedule.runs.iter().any(|run| run.job.is_some() && run.time == time)
}

/// The one that is running always stays.
/// No one is there to see a run delete or send what its patterns were written to spare.
fn check_patterns(schedule: &ScheduleRecord) -> Result<(), Failure> {
    let flow = (!schedule.has_rsync_patterns).then(|| stored_flow(schedule)).flatten();
    for step in flow.iter().flat_map(Flow::outline) {
        if let Some(pattern) =
            step.job.as_ref().and_then(|it| it.request.filter()?.narrowed_exclusion())
        {
            return Err(Failure::Conflict(format!(
                "line {}: --exclude {pattern:?} now means what it does in rsync, and spares less than when this \
                 schedule was added; check it, and add the schedule again",
                step.line
            )));
        }
    }
    Ok(())
}

fn add_run(schedule: &mut ScheduleRecord, run: ScheduledRun) {
    schedule.runs.insert(0, run);
    if let Some(last) = schedule
        .runs
        .iter()
        .rposition(|it| it.status != RunStatus::Running)
        .filter(|_| schedule.runs.len() > RUNS_KEPT)
    {
        schedule.runs.remove(last);
    }
}

fn describe(schedule: &ScheduleRecord) -> ScheduleInfo {
    ScheduleInfo {
        name: schedule.name.clone(),
        user: schedule.user.clone(),
        cron: schedule.cron.clone(),
        tz: schedule.tz.clone(),
        grace_seconds: schedule.grace_ms as f64 / 1000.0,
        description: shorten(
            &schedule.job.parse().map_or_else(|error| error.to_string(), |job| job.describe()),
        ),
        paused: schedule.is_paused,
        next: schedule.next_ms.filter(|_| !schedule.is_paused).map(timestamp),
        runs: schedule.runs.clone(),
        job: None,
    }
}
