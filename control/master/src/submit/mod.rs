//! Turns a request into a job: chooses its hosts, checks it, audits it and starts it.

mod dangerous_commands;
mod earlier_jobs;
mod idempotency;
mod operation;
mod quota;
mod retries;
mod rights;
#[cfg(test)]
mod tests;
mod validation;

use std::collections::BTreeSet;

use covey_api_types::Submitted;
use covey_flow::StepStart;
use covey_hosts::{Selection, natural_key};
use covey_report::ProblemCode;
use covey_spec::{JobKind, JobRequest, Operation, Pace, shorten};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::InputEnd;
use covey_wire::tree::MASTER;

use crate::workloads::Workloads;

pub(crate) use self::dangerous_commands::check_program;
pub use self::earlier_jobs::retry_request;
pub(crate) use self::idempotency::Submissions;
pub(crate) use self::quota::{check_quota, room_in_quota};
use self::retries::Retried;
pub(crate) use self::rights::recheck_rights;
use self::validation::Validated;
pub(crate) use self::validation::{Candidate, validate};
use crate::access::Access;
use crate::api::{AuditAction, Caller};
use crate::artifacts::Artifacts;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector, Viewer};
use crate::jobs::{ATTACH_MS, Jobs, NewJob};
use crate::store::{
    Approval, AuditedHosts, JobRecord, LEFT_OUT, LeftOut, REQUESTS, SyncJob, SyncTask,
    UNFINISHED_FLOWS, UnfinishedFlow, UnfinishedJob, UserRecord,
};
use crate::syncs::Syncs;

/// About what the rest of a job's record, and its submission, take in the store.
pub(crate) const OTHER_BYTES_PER_JOB: u64 = 500;

/// All that is needed to start and control jobs.
pub(crate) struct JobEnv<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) hosts: &'a Hosts,
    pub(crate) access: &'a Access,
    pub(crate) jobs: &'a mut Jobs,
    pub(crate) artifacts: &'a mut Artifacts,
    pub(crate) syncs: &'a Syncs,
    pub(crate) workloads: &'a mut Workloads,
}

/// Where a job's request comes from.
pub(crate) enum Origin<'a> {
    Api {
        /// The job's key in the table of submissions.
        submission: Option<blake3::Hash>,
        /// Why this master cannot send the upload that the request names.
        upload_error: Option<String>,
    },
    Step(StepOf<'a>),
    Sync(SyncOf<'a>),
}

/// What a job has from the sync that starts it.
pub(crate) struct SyncOf<'a> {
    /// Hosts remember the sync's files under this.
    pub(crate) key: JobId,
    pub(crate) part: SyncJob,
    pub(crate) name: &'a str,
    pub(crate) hosts: &'a [HostId],
    /// One approval is for a whole release, however small its waves.
    pub(crate) needs_approval: bool,
}

/// What a job has from the flow of which it is a step.
pub(crate) struct StepOf<'a> {
    pub(crate) flow: &'a JobRecord,
    pub(crate) unfinished: &'a mut UnfinishedFlow,
    pub(crate) start: &'a StepStart,
    /// A flow's client has been there since the flow began, and not only since this step did.
    pub(crate) client_expected_until: MonoTime,
}

#[derive(Default)]
pub(crate) struct Targets {
    pub(crate) hosts: Vec<HostId>,
    /// The hosts that `skip_offline` leaves out.
    left_out: Vec<HostId>,
    /// The hosts that are left out because they are drained.
    pub(crate) drained: Vec<HostId>,
}

impl Origin<'_> {
    fn step(&self) -> Option<&StepOf<'_>> {
        if let Self::Step(step) = self { Some(step) } else { None }
    }
}

impl SyncOf<'_> {
    fn describe(&self) -> String {
        let purpose = match self.part.task {
            SyncTask::Prefetch => ", fetching for",
            SyncTask::Install | SyncTask::Command | SyncTask::Check => "",
        };
        format!("sync {}{purpose}", self.name)
    }
}

/// A step that comes to no hosts gets no id. One that must wait for its user's quota fails as busy.
pub(crate) fn submit_job(
    env: &mut JobEnv,
    caller: &Caller,
    request: &JobRequest,
    mut origin: Origin,
) -> Result<Submitted, ApiError> {
    let caller = &env.access.users.refreshed(caller)?;
    let viewer = Viewer::new(caller, &env.hosts.registry);
    let directed = direct_to_instance(env, caller, request)?;
    let request = directed.as_ref().unwrap_or(request);
    let mut targets = match &origin {
        Origin::Sync(sync) => Targets { hosts: sync.hosts.into(), ..Targets::default() },
        _ if request.is_put() => Targets { hosts: vec![MASTER], ..Targets::default() },
        _ => select_targets(env, &viewer, request, origin.step().map(|step| step.start))?,
    };
    if targets.hosts.is_empty() {
        return Ok(Submitted::default());
    }

    let store = &*env.cx.store;
    let retry_of = request.options.retry_of.filter(|_| matches!(origin, Origin::Api { .. }));
    let retried = retry_of.map(|id| Retried::find(store, env.jobs, caller, id)).transpose()?;
    if let Some(retried) = &retried {
        retried.leave_out_mended(store, &mut targets.hosts, request.retries_lost_hosts())?;
    }

    let id = env.cx.next_job_id();
    let is_step = origin.step().is_some();
    let candidate = Candidate {
        id,
        request,
        hosts: &targets.hosts,
        hosts_in_one_job: targets.hosts.len(),
        is_step,
    };
    let mut validated = validate(env, &viewer, candidate)?;
    if let (Origin::Sync(sync), Operation::Push(push)) = (&origin, &mut validated.spec.operation)
        && let Some(artifact) = &mut push.artifact
    {
        artifact.is_prefetch = sync.part.task == SyncTask::Prefetch;
        artifact.sync = Some(sync.key);
        let others = env
            .syncs
            .iter()
            .filter(|it| it.record().id != sync.part.sync && it.occupies_any(sync.hosts));
        artifact.other_syncs =
            others.map(|it| (it.record().key(), it.record().name.clone())).collect();
    }
    if let Origin::Api { upload_error: Some(error), .. } = &origin {
        return Err(ApiError::invalid(error));
    }
    if let Err(error) = check_quota(env.jobs, &caller.user, validated.max_tasks) {
        let fits_later =
            is_step && caller.user.limits.max_tasks.is_some_and(|most| validated.max_tasks <= most);
        return Err(if fits_later { ApiError::busy(error) } else { error });
    }

    let mut record = new_record(env.cx, caller, &validated, &origin)?;
    record.hosts = targets.hosts.len() as u32;
    if needs_approval(env, &caller.user, &validated, &targets.hosts, &mut origin) {
        record.approval = Some(Approval::Awaited);
    }
    let absent =
        Vec::from_iter(targets.hosts.iter().copied().filter(|&host| !env.hosts.is_online(host)));
    let set = env.hosts.fold(targets.hosts.iter().copied());
    let answer = Submitted {
        hosts: record.hosts,
        offline: env.hosts.fold(targets.left_out.iter().copied()),
        drained: env.hosts.fold(targets.drained.iter().copied()),
        absent: env.hosts.fold(absent.iter().copied()),
        awaits_approval: record.awaits_approval(),
        warnings: validated.warnings.clone(),
        ..Submitted::default()
    };
    if request.dry_run {
        return Ok(Submitted { set, ..answer });
    }

    let detail = audit_detail(&validated.request, &answer, &set.unwrap_or_default(), &origin);
    let about = AuditedHosts::new(targets.hosts.iter().copied().chain(record.endpoint));
    env.cx.audit_about(Some(about), caller.name(), AuditAction::Submit, Some(id), &detail);
    tracing::info!(job = %id, "{} submitted {:?} on {} hosts", caller.name(), record.description, record.hosts);
    if let Some(set) = answer.offline.clone() {
        let row = LEFT_OUT.put(id, &LeftOut { hosts: targets.left_out, set });
        record.size_bytes += row.size_bytes() as u64;
        env.cx.stage(row);
    }
    if let Some(retried) = retried {
        record.retry_of = retry_of;
        retried.link_to(env.cx, id);
    }
    let queued = start(env, record, validated, targets.hosts, absent, origin.step());
    Ok(Submitted { id: Some(id), queued: env.hosts.fold(queued), ..answer })
}

/// Gives a shell in an instance that instance's host and user. `None` for any other request.
fn direct_to_instance(
    env: &JobEnv,
    caller: &Caller,
    request: &JobRequest,
) -> Result<Option<JobRequest>, ApiError> {
    let Some(instance) = request.instance_to_enter() else { return Ok(None) };
    if request.selection != Selection::default() || request.options.run_as.is_some() {
        return Err(ApiError::invalid(
            "a shell in an instance has that instance's host and user, and takes no others",
        ));
    }
    let found = env.workloads.find_task(caller, instance)?;
    let mut request = request.clone().with_selection(Selection::of(env.hosts.name(found.host)));
    request.options.run_as = found.user;
    Ok(Some(request))
}

pub(crate) fn select_targets(
    env: &mut JobEnv,
    viewer: &Viewer,
    request: &JobRequest,
    step: Option<&StepStart>,
) -> Result<Targets, ApiError> {
    let mut selection = match step.and_then(|step| step.only.as_ref()) {
        Some(only) => Selection {
            hosts: only.iter().map(|&host| env.hosts.name(host).into()).collect(),
            ..Selection::default()
        },
        None => request.selection.clone(),
    };
    let skips_offline = request.options.skip_offline;
    // The pick is made among the hosts that are not left out.
    let pick = selection.pick.take_if(|&mut count| count > 0);
    let now = env.cx.now.wall;
    let steps = step.map(|step| &step.sets);
    let selector = Selector::new(env.cx, &env.hosts.registry);
    let mut selected = selector.select_with(viewer, &selection, steps)?;
    let drained = selector.take_drained(&mut selected, &selection, steps, now);
    if let Some(set) = env.hosts.fold(drained.iter().copied()).filter(|_| selected.is_empty()) {
        let error =
            format!("every selected host is drained; to reach one, name it: {}", shorten(&set));
        return Err(ApiError::new(ProblemCode::NoHosts, error));
    }
    let (mut hosts, mut left_out): (Vec<_>, Vec<_>) =
        selected.into_iter().partition(|&host| !skips_offline || env.hosts.is_online(host));
    if let Some(count) = pick {
        // An offline host counts as left out only where it would have been needed to make up the number.
        covey_hosts::pick(&mut left_out, count.saturating_sub(hosts.len()), env.cx.random());
        covey_hosts::pick(&mut hosts, count, env.cx.random());
    }
    if hosts.is_empty() && !left_out.is_empty() {
        return Err(ApiError::new(ProblemCode::HostsOffline, "every selected host is offline"));
    }
    Ok(Targets { hosts, left_out, drained })
}

fn new_record(
    cx: &Context,
    caller: &Caller,
    validated: &Validated,
    origin: &Origin,
) -> Result<JobRecord, ApiError> {
    let Validated { request, spec, timeouts, .. } = validated;
    let mut record = JobRecord {
        description: shorten(&request.describe()),
        supersession_hash: (*request.supersession_hash(caller.name()).as_bytes()).into(),
        timeouts: *timeouts,
        endpoint: spec.operation.endpoint_host(),
        is_on_master: request.is_on_master(),
        has_producer: request.as_push().is_some_and(|push| push.from_exec.is_some()),
        ..JobRecord::new(spec.id, request.kind(), caller.name(), cx.now.wall)
    };
    match origin {
        Origin::Api { submission, .. } => {
            record.submission = submission.map(|key| (*key.as_bytes()).into())
        }
        Origin::Step(step) => record.step_of = Some(step.flow.id),
        Origin::Sync(sync) => {
            record.sync = Some(sync.part);
            record.description = shorten(&format!("{}: {}", sync.describe(), request.describe()));
        }
    }
    if let Operation::Push(push) = &spec.operation {
        record.artifact = push.artifact.as_ref().map(|it| it.id);
    }
    if let Some(earlier) = request.as_exec().and_then(|exec| exec.stdin_of) {
        let input = earlier_jobs::stored_input(&*cx.store, caller, earlier)?;
        record.input_of = Some(input.job);
        record.input_bytes = input.size_bytes;
        record.input_end = Some(InputEnd::Complete);
    }
    if let Some(earlier) = request.as_push().and_then(|push| push.same_source_as) {
        (record.listing_of, record.listing) =
            earlier_jobs::delivered_listing(&*cx.store, caller, earlier)?.unzip();
    }
    Ok(record)
}

fn needs_approval(
    env: &mut JobEnv,
    user: &UserRecord,
    validated: &Validated,
    targets: &[HostId],
    origin: &mut Origin,
) -> bool {
    if let Origin::Sync(sync) = origin {
        return sync.needs_approval;
    }
    let endpoint = validated.spec.operation.endpoint_host();
    // A program that is only staged, and is read from no host, changes nothing. The restart into it is what waits.
    // So it is with an artifact that is only put.
    let only_stages =
        validated.request.as_push().is_some_and(|push| push.for_upgrade || push.publish.is_some())
            && endpoint.is_none();
    // Without a diff, a comparison changes nothing and shows no file's content.
    let only_compares =
        validated.request.as_push().is_some_and(|push| push.only_compares() && !push.diff)
            && !user.limits.needs_approval;
    if validated.request.kind() == JobKind::Ping || only_stages || only_compares {
        return false;
    }
    let rules = &env.access.rules;
    let Origin::Step(StepOf { flow, unfinished, .. }) = origin else {
        return user.limits.needs_approval || rules.is_large(targets.len());
    };

    // The flow was judged by the hosts that it named. A step that reaches others counts together with those,
    // so that no run of small steps gets round the limit.
    let new = BTreeSet::from_iter(
        targets.iter().copied().chain(endpoint).filter(|host| !unfinished.hosts.contains(host)),
    );
    if new.is_empty() && matches!(flow.approval, Some(Approval::By(_))) {
        return false;
    }
    if user.limits.needs_approval || rules.is_large(unfinished.hosts.len() + new.len()) {
        return true;
    }
    if rules.get().approve_above.is_some() && !new.is_empty() {
        unfinished.hosts.extend(new);
        env.cx.stage(UNFINISHED_FLOWS.put(flow.id, unfinished));
    }
    false
}

/// Returns the online hosts on which the job must wait for earlier ones.
fn start(
    env: &mut JobEnv,
    mut record: JobRecord,
    validated: Validated,
    mut hosts: Vec<HostId>,
    mut absent: Vec<HostId>,
    step: Option<&StepOf>,
) -> Vec<HostId> {
    let Validated { request, mut spec, mut pace, .. } = validated;
    let id = record.id;
    spec.flow = step.map(|step| step.flow.resumes.unwrap_or(step.flow.id));
    if step.is_none() {
        env.jobs.supersede(env.cx, env.hosts, (*record.supersession_hash).into(), id, &hosts);
    }
    // The wait for an offline host begins with its turn, and so with the approval.
    if record.awaits_approval() {
        absent.clear();
    }
    put_in_order(env.hosts, record.kind, &mut hosts, &mut pace);

    let stored_request = REQUESTS.put(id, &(&request.with_selection(Selection::default())).into());
    record.size_bytes +=
        (stored_request.size_bytes() + record.description.len()) as u64 + OTHER_BYTES_PER_JOB;
    env.cx.stage(stored_request);

    let unfinished = UnfinishedJob { job: id, spec: spec.encode().into(), pace, hosts, absent };
    let client_expected_until =
        step.map_or(env.cx.now.steady.plus_ms(ATTACH_MS), |step| step.client_expected_until);
    env.jobs.start(env.cx, env.hosts, NewJob { record, spec, unfinished, client_expected_until })
}

/// Hosts that take turns start in the order of their names. An upgrade restarts relays last, in waves of their own.
fn put_in_order(fleet: &Hosts, kind: JobKind, hosts: &mut Vec<HostId>, pace: &mut Pace) {
    if pace.takes_turns() {
        hosts.sort_by_cached_key(|&host| natural_key(fleet.name(host)));
    }
    if kind == JobKind::Upgrade {
        let positions = Vec::from_iter(hosts.iter().map(|&host| (host, fleet.position(host))));
        (*hosts, pace.batch) =
            covey_rollout::order_restarts(fleet.topology(), &positions, &pace.batch);
    }
}

/// The command comes last, since a long record is cut short.
fn audit_detail(request: &JobRequest, answer: &Submitted, set: &str, origin: &Origin) -> String {
    let mut parts = Vec::from_iter(match origin {
        Origin::Api { .. } => None,
        Origin::Step(step) => {
            Some(format!("step {} of the flow {}", step.start.step, step.flow.id))
        }
        Origin::Sync(sync) => Some(sync.describe()),
    });
    parts.push(match answer.hosts {
        1 => format!("on {}", shorten(set)),
        count => format!("on {count} hosts ({})", shorten(set)),
    });
    parts.extend(answer.offline.iter().map(|set| format!("leaving out {}", shorten(set))));
    parts.extend(
        answer.drained.iter().map(|set| format!("leaving out the drained {}", shorten(set))),
    );
    parts.extend(request.audit_notes(&answer.warnings));
    format!("{}: {}", parts.join(", "), request.describe())
}
