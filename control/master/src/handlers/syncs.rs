//! Requests about syncs, and the submitting of the jobs that a sync needs.

use std::collections::BTreeMap;

use covey_access::{Ability, Scope};
use covey_api_types::{SyncInfo, SyncRequest};
use covey_hosts::check_name;
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_spec::{ARTIFACT_SCHEME, ExecRequest, JobOptions, JobRequest, shorten};
use covey_types::JobId;

use crate::alerts::AlertKind;
use crate::api::{AuditAction, Caller};
use crate::context::{Context, Timer};
use crate::error::{ApiError, seconds_to_ms};
use crate::hosts::{Selector, Viewer, is_changing_fact};
use crate::store::{
    Approval, JOBS, JobRecord, Prefetch, ReadTables, Release, SyncJob, SyncRecord, SyncTask,
};
use crate::submit::{Origin, SyncOf, room_in_quota, submit_job};
use crate::subsystems::Subsystems;
use crate::syncs::{JobOrder, Place, Sync};

const MAX_SYNCS_EACH: usize = 2000;
/// How soon a sync looks again for room in its owner's quota.
const QUOTA_RETRY_MS: u64 = 500;
/// A lost install is simply repeated, so it is given up soon.
const INSTALL_LOST_AFTER_SECONDS: f64 = 60.0;
/// A command must not be repeated, so its job waits for a host that is out of touch to come back and say how it ended.
const COMMAND_LOST_AFTER_SECONDS: f64 = 7.0 * 86_400.0;

pub(super) fn add(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    request: SyncRequest,
) -> Result<SyncInfo, ApiError> {
    let SyncRequest { name, mut job, then, allow_dangerous, every_seconds } = request;
    check_name("sync name", &name).map_err(ApiError::invalid)?;
    if state.syncs.named(&name).is_some() {
        return Err(ApiError::conflict(format!(
            "there is already a sync named {name}; to change it, remove it and add it again"
        )));
    }
    if state.syncs.iter().filter(|it| it.record().user == caller.name()).count() >= MAX_SYNCS_EACH {
        return Err(ApiError::over_quota(format!("a user can have {MAX_SYNCS_EACH} syncs")));
    }
    let reference = check_job(&mut job)?;
    let every_ms = every_seconds
        .map(|seconds| seconds_to_ms("--every (every_seconds)", seconds, 1.0))
        .transpose()?;
    let named = state.artifacts.catalog.find(&caller.user, &reference)?;
    let place = Place::of(&job, (!named.is_folder()).then_some(&named.name));
    let record = SyncRecord {
        target: Release { number: 1, artifact: named.id(), version: named.version.clone() },
        id: cx.next_job_id(),
        name: name.clone(),
        user: caller.name().into(),
        job: (&job).into(),
        then,
        allow_dangerous,
        every_ms,
        epoch: cx.epoch,
        pause: None,
        passed: None,
        rollout: None,
    };
    let command = command_request(&record, &job, &reference, &record.target)
        .map(|it| it.with_selection(job.selection.clone()));
    for request in [job.clone()].into_iter().chain(command) {
        let checked = JobRequest {
            dry_run: true,
            options: JobOptions { fanout: Some(1), ..request.options.clone() },
            ..request
        };
        submit_job(
            &mut state.job_env(cx),
            caller,
            &checked,
            Origin::Api { submission: None, upload_error: None },
        )?;
    }
    check_is_alone(state, cx, caller, &job, &place)?;

    let then =
        record.then.as_ref().map(|command| format!(", and then {command}")).unwrap_or_default();
    let detail = format!(
        "added the sync {name}, on {}: {}{then}",
        shorten(&serde_json::json!(job.selection).to_string()),
        job.describe()
    );
    cx.audit(caller.name(), AuditAction::Change, None, &detail);
    let (syncs, view) = state.syncs();
    syncs.add(cx, view, record)?;
    Ok(syncs.find_own(view.catalog, caller, &name)?.describe(cx, view))
}

/// The hosts' files stay as they are.
pub(super) fn remove(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
) -> Result<SyncInfo, ApiError> {
    let (syncs, view) = state.syncs();
    let sync = syncs.find_own(view.catalog, caller, name)?;
    let (id, info) = (sync.record().id, sync.describe(cx, view));
    stop_jobs(state, cx, id, "its sync was removed", |_, job| {
        job.sync.is_some_and(|it| it.task != SyncTask::Command)
    });
    state.syncs.remove(cx, id);
    state.alerts.resolve(cx, AlertKind::Sync, name);
    cx.audit(caller.name(), AuditAction::Change, None, &format!("removed the sync {name}"));
    Ok(info)
}

pub(super) fn set_paused(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
    is_paused: bool,
) -> Result<SyncInfo, ApiError> {
    let (syncs, view) = state.syncs();
    let SyncRecord { id, user, .. } = syncs.find_own(view.catalog, caller, name)?.record();
    if is_paused {
        syncs.update(cx, *id, |sync, cx| sync.pause(cx, format!("by {}", caller.name())));
    } else {
        view.access.users.active(user)?;
        syncs.update(cx, *id, Sync::resume);
    }
    let verb = if is_paused { "paused" } else { "resumed" };
    cx.audit(caller.name(), AuditAction::Change, None, &format!("{verb} the sync {name}"));
    Ok(syncs.find_own(view.catalog, caller, name)?.describe(cx, view))
}

/// Stops the jobs that a sync no longer wants, and starts those that it needs.
pub(super) fn reconcile(state: &mut Subsystems, cx: &mut Context, id: JobId) {
    stop_jobs(state, cx, id, "its sync has moved on to another version", Sync::is_obsolete);
    let Some(sync) = state.syncs.get(id) else { return };
    let is_checking =
        live_jobs(state, sync).any(|job| job.sync.is_some_and(|it| it.task == SyncTask::Check));
    if let Some(job) = sync.running_prefetch().filter(|&job| state.jobs.get(job).is_none()) {
        let prefetch = match cx.store.get(JOBS, job) {
            Ok(Some(JobRecord { approval: None | Some(Approval::By(_)), .. })) => Prefetch::Done,
            Ok(Some(JobRecord { stop: Some(stop), .. })) => {
                Prefetch::Refused(format!("job {job} was not approved: {}", stop.error))
            }
            _ => Prefetch::Refused(format!("job {job} has ended without an approval")),
        };
        state.syncs.update(cx, id, |sync, cx| sync.set_prefetch(cx, prefetch));
    }
    let orders = state.syncs.update(cx, id, |sync, cx| sync.plan(cx, &state.hosts, is_checking));
    for mut order in orders.into_iter().flatten() {
        if order.task == SyncTask::Install {
            leave_out_clashes(state, cx, id, &mut order);
            if order.hosts.is_empty() {
                continue;
            }
        }
        match submit(state, cx, id, &mut order) {
            Ok(Some(job)) => {
                _ = state.syncs.update(cx, id, |sync, cx| sync.handle_started(cx, &order, job))
            }
            Ok(None) => cx.wake_within(Timer::Sync(id), QUOTA_RETRY_MS),
            Err(error) => refuse(state, cx, id, &order, &error),
        }
    }
}

/// Leaves in `order` only the hosts on which the owner has the right for it. `None` if the owner's quota has no room.
fn submit(
    state: &mut Subsystems,
    cx: &mut Context,
    id: JobId,
    order: &mut JobOrder,
) -> Result<Option<JobId>, ApiError> {
    let (syncs, view) = state.syncs();
    let sync = syncs.get(id).ok_or_else(|| ApiError::internal("the sync is gone"))?;
    let caller =
        Caller { user: view.access.users.active(&sync.record().user)?, key: None, via: None };
    let (mut request, name, key) =
        (request_for(sync, order), sync.record().name.clone(), sync.record().key());
    let needs_approval = order.task == SyncTask::Prefetch && sync.needs_approval(view);

    let ability = if order.task == SyncTask::Command { Ability::Exec } else { Ability::Push };
    let scope = Scope::new(&caller.user.rights, state.hosts.registry.inventory());
    let run_as = request.options.run_as.as_deref().or(scope.default_user(ability));
    let denied = scope.denied_hosts(ability, run_as, &order.hosts);
    if !denied.is_empty() && denied.len() < order.hosts.len() {
        order.hosts.retain(|host| denied.binary_search(host).is_err());
        let error = format!("{} lacks the right `{ability}` on this host", caller.name());
        state.syncs.update(cx, id, |sync, cx| sync.handle_refused(cx, order.task, &denied, &error));
    }
    request.options.fanout = match room_in_quota(&state.jobs, &caller.user) {
        Some(0) => return Ok(None),
        room => room,
    };
    let origin = SyncOf {
        part: SyncJob { sync: id, task: order.task },
        name: &name,
        key,
        hosts: &order.hosts,
        needs_approval,
    };
    Ok(submit_job(&mut state.job_env(cx), &caller, &request, Origin::Sync(origin))?.id)
}

fn refuse(state: &mut Subsystems, cx: &mut Context, id: JobId, order: &JobOrder, error: &ApiError) {
    state.syncs.update(cx, id, |sync, cx| {
        if let Some(reason) = error.refusal_reason() {
            cx.audit_limited(
                &sync.record().user,
                AuditAction::Refusal,
                None,
                &format!("sync {}: {reason}", sync.record().name),
            );
        }
        if order.task == SyncTask::Prefetch {
            sync.set_prefetch(cx, Prefetch::Refused(shorten(error.message())));
        }
        sync.handle_refused(cx, order.task, &order.hosts, &shorten(error.message()));
    });
}

fn request_for(sync: &Sync, order: &JobOrder) -> JobRequest {
    let (job, name) = (sync.request(), sync.artifact_name());
    if let Some(command) = command_request(sync.record(), job, name, &order.release)
        .filter(|_| order.task == SyncTask::Command)
    {
        return command;
    }
    let lost_after_seconds = job.options.lost_after_seconds.or(Some(INSTALL_LOST_AFTER_SECONDS));
    let mut request = JobRequest {
        options: JobOptions { lost_after_seconds, ..without_pace(&job.options) },
        ..JobRequest::new(job.action.clone())
    };
    if let Some(push) = request.as_push_mut() {
        push.source = Some(format!("{ARTIFACT_SCHEME}{name}:{}", order.release.version));
        push.dry_run_on_hosts = order.task == SyncTask::Check;
    }
    request
}

/// `reference` starts with the artifact's name.
fn command_request(
    record: &SyncRecord,
    job: &JobRequest,
    reference: &str,
    release: &Release,
) -> Option<JobRequest> {
    let name = reference.trim_start_matches(ARTIFACT_SCHEME).split(':').next().unwrap_or_default();
    let variables = [
        ("COVEY_SYNC", &*record.name),
        ("COVEY_ARTIFACT", name),
        ("COVEY_VERSION", &release.version),
    ];
    let exec = ExecRequest {
        command: Some(record.then.clone()?),
        env: BTreeMap::from(variables.map(|(key, value)| (key.into(), value.into()))),
        allow_dangerous: record.allow_dangerous,
        ..ExecRequest::default()
    };
    let options = JobOptions {
        lost_after_seconds: Some(COMMAND_LOST_AFTER_SECONDS),
        rsync_patterns: false,
        ..without_pace(&job.options)
    };
    Some(JobRequest { options, ..JobRequest::new(exec) })
}

/// A sync makes its own waves.
fn without_pace(options: &JobOptions) -> JobOptions {
    JobOptions { fanout: None, batch: Vec::new(), pause: None, max_errors: None, ..options.clone() }
}

/// Fails unless the job means the same whenever it runs. Returns the artifact's reference.
fn check_job(job: &mut JobRequest) -> Result<String, ApiError> {
    let has_secrets = job.take_secrets().is_err() || job.sealed.is_some();
    job.pace()?;
    let Some((push, reference)) = job.as_push().and_then(|push| Some((push, push.artifact()?)))
    else {
        return Err(ApiError::invalid(
            "a sync's source is an artifact, written like artifact://NAME:TAG",
        ));
    };
    let sets = || job.selection.hosts.iter().chain(&job.selection.exclude);
    let dest = push.dest.as_deref().unwrap_or_default();
    let unfit = [
        ("password or secret", has_secrets),
        ("dry run", job.dry_run || push.only_compares()),
        ("--pick", job.selection.pick.is_some()),
        ("--skip-offline", job.options.skip_offline),
        ("set with @job:", sets().any(|set| set.contains("@job:"))),
        (
            "--where on a fact that keeps changing",
            job.selection.filters.iter().any(|it| is_changing_fact(it)),
        ),
        (
            "{job}, {random} or {date} in its destination",
            ["{job", "{random", "{date"].iter().any(|it| dest.contains(it)),
        ),
    ];
    match unfit.into_iter().find(|&(_, is_given)| is_given) {
        Some((what, _)) => Err(ApiError::invalid(format!(
            "a sync runs by itself, again and again, so it takes no {what}"
        ))),
        None => Ok(reference.into()),
    }
}

/// Two syncs of one destination would undo each other's work.
fn check_is_alone(
    state: &Subsystems,
    cx: &mut Context,
    caller: &Caller,
    job: &JobRequest,
    place: &Place,
) -> Result<(), ApiError> {
    let registry = &state.hosts.registry;
    let hosts =
        Selector::new(cx, registry).select(&Viewer::new(caller, registry), &job.selection)?;
    for other in state.syncs.clashing_with(place) {
        if let Some(&host) = hosts.iter().find(|&&host| other.has_member(host)) {
            return Err(ApiError::conflict(format!(
                "{} on {}",
                describe_clash(other),
                registry.name(host)
            )));
        }
    }
    Ok(())
}

/// A host may have come into the selections of two syncs of one destination. The first to write there keeps it.
fn leave_out_clashes(state: &mut Subsystems, cx: &mut Context, id: JobId, order: &mut JobOrder) {
    let Some(sync) = state.syncs.get(id) else { return };
    let mut clashes = Vec::new();
    for other in state.syncs.clashing_with(sync.place()).filter(|it| it.record().id != id) {
        let taken = Vec::from_iter(order.hosts.extract_if(.., |&mut host| other.occupies(host)));
        clashes.extend((!taken.is_empty()).then(|| (taken, describe_clash(other))));
    }
    for (hosts, error) in clashes {
        state.syncs.update(cx, id, |sync, cx| sync.handle_refused(cx, order.task, &hosts, &error));
    }
}

fn describe_clash(other: &Sync) -> String {
    let dest = other.request().as_push().and_then(|push| push.dest.as_deref()).unwrap_or_default();
    format!("the sync {} already keeps that destination, at {dest}", other.record().name)
}

fn live_jobs<'a>(state: &'a Subsystems, sync: &'a Sync) -> impl Iterator<Item = &'a JobRecord> {
    let records = state.jobs.of_user(&sync.record().user).map(|job| job.record());
    records.filter(|job| job.sync.is_some_and(|it| it.sync == sync.record().id) && !job.has_ended())
}

fn stop_jobs(
    state: &mut Subsystems,
    cx: &mut Context,
    id: JobId,
    why: &str,
    is_chosen: impl Fn(&Sync, &JobRecord) -> bool,
) {
    let Some(sync) = state.syncs.get(id) else { return };
    for job in
        Vec::from_iter(live_jobs(state, sync).filter(|job| is_chosen(sync, job)).map(|job| job.id))
    {
        state.jobs.stop(cx, &state.hosts, job, StopReason::cancelled(Reason::Superseded, why));
    }
}
