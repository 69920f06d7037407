//! Takes a flow in, once each step that can be judged beforehand has passed the checks of a job.

use std::collections::BTreeSet;

use covey_access::Ability;
use covey_api_types::{DeployRequest, DryRunStep, Submitted};
use covey_flow::{Flow, HostsKnown, Run, StepAction, StepOutline, StepRequest};
use covey_report::{ProblemCode, StepStatus};
use covey_spec::{FlowRequest, JobKind, JobRequest, shorten};
use covey_types::{HostId, JobId};

use super::live_flow::LiveFlow;
use super::steps::deploy_request;
use crate::api::{AuditAction, Caller};
use crate::context::Context;
use crate::deploys;
use crate::error::ApiError;
use crate::hosts::{Selector, StepSets, Viewer};
use crate::store::{
    Approval, AuditedHosts, FLOW_LOG, JOBS, JobRecord, REQUESTS, ReadTables, UNFINISHED_FLOWS,
    UnfinishedFlow, left_out_hosts,
};
use crate::submit::{Candidate, JobEnv, OTHER_BYTES_PER_JOB, check_quota, validate};

#[derive(Clone, Copy)]
pub(crate) enum FlowOrigin<'a> {
    /// With the flow's key in the table of submissions, if it has one.
    Api(Option<blake3::Hash>),
    /// With the schedule's name.
    Schedule(&'a str),
}

/// Checks the steps of one flow in their order, and collects what they come to.
struct Preflight<'a> {
    id: JobId,
    viewer: Viewer<'a>,
    /// The flow's sets were checked when its schedule was added, or when it first ran.
    is_stored: bool,
    is_dry_run: bool,
    drained: BTreeSet<HostId>,
    targets: BTreeSet<HostId>,
    /// The sources and sinks of its transfers.
    endpoints: BTreeSet<HostId>,
    /// The hosts of the last `each`.
    each_hosts: Vec<HostId>,
    changes_hosts: bool,
    /// An earlier step puts or tags an artifact, which a later one may name before it exists.
    publishes: bool,
    steps: Vec<DryRunStep>,
    warnings: Vec<String>,
}

/// A flow that has ended, and that a new run resumes.
struct EarlierRun {
    record: JobRecord,
    run: Run,
}

/// Returns the answer and, unless the request is a dry run, the flow, which has been staged.
pub(super) fn admit(
    env: &mut JobEnv,
    caller: &Caller,
    request: &JobRequest,
    origin: FlowOrigin,
) -> Result<(Submitted, Option<LiveFlow>), ApiError> {
    let caller = &env.access.users.refreshed(caller)?;
    let source = request.as_flow().ok_or_else(|| ApiError::invalid("the job is not a flow"))?;
    let earlier = source.resume.map(|id| earlier_run(env.cx, caller, id, source)).transpose()?;
    let mut to_run = JobRequest { dry_run: false, ..request.clone() };
    if let Some(earlier) = &earlier {
        to_run.options.utc_offset_seconds = earlier.run.request().options.utc_offset_seconds;
    }
    let flow = compile(&to_run, source)?;
    let (submission, schedule) = match origin {
        FlowOrigin::Api(submission) => (submission, None),
        FlowOrigin::Schedule(name) => (None, Some(name)),
    };

    let id = env.cx.next_job_id();
    let mut preflight = Preflight::new(
        id,
        Viewer::new(caller, &env.hosts.registry),
        schedule.is_some() || earlier.is_some(),
    );
    preflight.is_dry_run = request.dry_run;
    for step in flow.outline() {
        let line = step.line;
        preflight
            .check_step(env, step, source)
            .map_err(|error| error.at(format_args!("line {line}")))?;
    }
    let Preflight { targets, drained, endpoints, changes_hosts, steps, warnings, .. } = preflight;
    let named = &targets | &endpoints;
    let awaits_approval = changes_hosts
        && (env.access.rules.is_large(named.len()) || caller.user.limits.needs_approval);
    let answer = Submitted {
        hosts: targets.len() as u32,
        drained: env.hosts.fold(drained),
        awaits_approval,
        warnings,
        ..Submitted::default()
    };
    let set = env.hosts.fold(targets);
    if request.dry_run {
        return Ok((Submitted { set, steps, ..answer }, None));
    }

    let cx = &mut *env.cx;
    let description = describe(request, schedule);
    let resuming = source.resume.map_or(String::new(), |id| format!(", resuming {id}"));
    let text_hash = blake3::hash(source.text().as_bytes());
    let set = shorten(&set.unwrap_or_default());
    let detail =
        format!("on {} hosts ({set}), text {text_hash}{resuming}: {description}", answer.hosts);
    let about = AuditedHosts::new(named.iter().copied());
    cx.audit_about(Some(about), caller.name(), AuditAction::Submit, Some(id), &detail);

    let mut record = JobRecord {
        description: shorten(&description),
        hosts: answer.hosts,
        submission: submission.map(|key| (*key.as_bytes()).into()),
        approval: awaits_approval.then_some(Approval::Awaited),
        ..JobRecord::new(id, JobKind::Flow, caller.name(), cx.now.wall)
    };
    let run = match earlier {
        Some(EarlierRun { record: earlier, run }) => {
            record.resumes = Some(earlier.resumes.unwrap_or(earlier.id));
            record.retry_of = Some(earlier.id);
            cx.stage(JOBS.put(earlier.id, &JobRecord { resumed_by: Some(id), ..earlier }));
            Run::resume(flow, run, cx.now)
        }
        None => Run::new(flow, cx.now),
    };
    let stored_request = REQUESTS.put(id, &run.request().into());
    record.size_bytes = stored_request.size_bytes() as u64 + OTHER_BYTES_PER_JOB;
    let key = caller.key.filter(|_| source.attended);
    let unfinished =
        UnfinishedFlow { job: id, key, hosts: named, schedule: schedule.map(Into::into) };
    cx.stage_all([JOBS.put(id, &record), UNFINISHED_FLOWS.put(id, &unfinished), stored_request]);
    Ok((
        Submitted { id: Some(id), ..answer },
        Some(LiveFlow::submitted(cx, record, unfinished, run)),
    ))
}

pub(crate) fn describe(request: &JobRequest, schedule: Option<&str>) -> String {
    match schedule {
        Some(name) => format!("schedule {name}: {}", request.describe()),
        None => request.describe(),
    }
}

/// A flow is resumed only once, since a second run would repeat steps. `live` is a run that resumes it, and
/// that the store may not know of yet.
pub(super) fn check_not_resumed(
    cx: &Context,
    caller: &Caller,
    id: JobId,
    live: Option<JobId>,
) -> Result<(), ApiError> {
    match own_flow(cx, caller, id)?.resumed_by.or(live) {
        Some(next) => Err(ApiError::conflict(format!(
            "the flow {id} has been resumed as job {next}; retry that one"
        ))),
        None => Ok(()),
    }
}

impl<'a> Preflight<'a> {
    fn new(id: JobId, viewer: Viewer<'a>, is_stored: bool) -> Self {
        Self {
            id,
            viewer,
            is_stored,
            is_dry_run: false,
            drained: BTreeSet::new(),
            targets: BTreeSet::new(),
            endpoints: BTreeSet::new(),
            each_hosts: Vec::new(),
            changes_hosts: false,
            publishes: false,
            steps: Vec::new(),
            warnings: Vec::new(),
        }
    }

    fn check_step(
        &mut self,
        env: &mut JobEnv,
        mut outline: StepOutline,
        source: &FlowRequest,
    ) -> Result<(), ApiError> {
        let mut set = None;
        if let Some(job) = outline.job.take() {
            let deploy = job
                .action
                .as_ref()
                .map(|action| deploy_request(&source.workloads, action))
                .transpose()?
                .flatten();
            let hosts = match deploy {
                Some(request) => self.check_deploy(env, &outline, &request)?,
                None => self.check_job(env, &outline, job)?,
            };
            if outline.hosts == HostsKnown::Now {
                set = env.hosts.fold(hosts.iter().copied());
            }
            self.targets.extend(&hosts);
            if outline.is_each {
                self.each_hosts = hosts;
            }
        }
        let StepOutline { step, line, depth, text, hosts, .. } = outline;
        self.steps.push(DryRunStep {
            step,
            line,
            depth,
            text,
            set,
            hosts_come_later: hosts == HostsKnown::Later,
        });
        Ok(())
    }

    /// Returns the hosts that the workload may use. Its artifacts may be put by an earlier step, so they are checked when this one starts.
    fn check_deploy(
        &mut self,
        env: &mut JobEnv,
        outline: &StepOutline,
        request: &DeployRequest,
    ) -> Result<Vec<HostId>, ApiError> {
        self.changes_hosts = true;
        if !self.viewer.caller.user.can(Ability::Deploy) {
            return Err(ApiError::forbidden(format!(
                "{} lacks the right `deploy`",
                self.viewer.caller.name()
            )));
        }
        match deploys::parse(request) {
            Ok(parsed) => {
                env.access
                    .secrets
                    .check(self.viewer.caller.name(), parsed.spec.instance.secrets())?;
                deploys::select(env, &self.viewer, &parsed.spec)
            }
            Err(_) if outline.has_late_values => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// Returns the hosts that the step is known to reach.
    fn check_job(
        &mut self,
        env: &mut JobEnv,
        outline: &StepOutline,
        job: StepRequest,
    ) -> Result<Vec<HostId>, ApiError> {
        let StepRequest { mut request, client, action } = job;
        let is_tag = matches!(action, Some(StepAction::Tag { .. }));
        if (is_tag || request.is_put()) && !self.viewer.caller.user.can(Ability::Publish) {
            return Err(ApiError::forbidden(format!(
                "{} lacks the right `publish`",
                self.viewer.caller.name()
            )));
        }
        self.publishes |= is_tag || request.is_put();
        let script = request.as_exec().and_then(|exec| exec.script.as_ref());
        if let Some(path) = &client.script
            && script.is_some_and(|script| script.id.is_empty())
        {
            return Err(ApiError::invalid(format!("the request's scripts lack {path:?}")));
        }
        self.changes_hosts |= request.kind() != JobKind::Ping;

        // Who is offline, and who is picked, is decided when the step starts.
        let picks = request.selection.pick.take().is_some();
        let skips_offline = std::mem::take(&mut request.options.skip_offline);
        let now = env.cx.now.wall;
        let selector = Selector::new(env.cx, &env.hosts.registry);
        let hosts = match outline.hosts {
            HostsKnown::Now => {
                let steps = self.is_stored.then(StepSets::new);
                let mut hosts =
                    selector.select_with(&self.viewer, &request.selection, steps.as_ref())?;
                // A drain may end before the step starts, so only a dry run leaves such hosts out.
                if self.is_dry_run {
                    self.drained.extend(selector.take_drained(
                        &mut hosts,
                        &request.selection,
                        steps.as_ref(),
                        now,
                    ));
                }
                hosts
            }
            HostsKnown::OfEach => self.each_hosts.clone(),
            HostsKnown::None => Vec::new(),
            HostsKnown::Later if self.is_stored => Vec::new(),
            HostsKnown::Later => {
                selector.check_label_keys(&self.viewer, &request.selection)?;
                Vec::new()
            }
        };
        let artifact = request.as_push().and_then(|push| push.artifact());
        let is_yet_to_come = artifact.is_some_and(|it| {
            self.publishes && env.artifacts.catalog.find(&self.viewer.caller.user, it).is_err()
        });
        if outline.is_each || outline.has_late_end || action.is_some() || is_yet_to_come {
            return Ok(hosts);
        }

        let hosts_in_one_job =
            if outline.hosts == HostsKnown::OfEach || picks { 1 } else { hosts.len() };
        let candidate = Candidate {
            id: self.id,
            request: &request,
            hosts: &hosts,
            hosts_in_one_job,
            is_step: true,
        };
        let validated = validate(env, &self.viewer, candidate)?;
        // A step that fits the quota at all waits for room when its turn comes.
        let user = &self.viewer.caller.user;
        if !skips_offline && user.limits.max_tasks.is_some_and(|most| validated.max_tasks > most) {
            check_quota(env.jobs, user, validated.max_tasks)?;
        }
        self.endpoints.extend(validated.spec.operation.endpoint_host());
        self.warnings.extend(
            validated.warnings.iter().map(|warning| format!("line {}: {warning}", outline.line)),
        );
        Ok(hosts)
    }
}

fn own_flow(cx: &Context, caller: &Caller, id: JobId) -> Result<JobRecord, ApiError> {
    let record = cx
        .store
        .get(JOBS, id)?
        .filter(|record| record.kind == JobKind::Flow && caller.owns(&record.user));
    record.ok_or_else(|| no_such_flow(id))
}

fn no_such_flow(id: JobId) -> ApiError {
    ApiError::invalid(format!("there is no flow {id}"))
}

/// Returns the run that `source` resumes, as it ended.
fn earlier_run(
    cx: &Context,
    caller: &Caller,
    id: JobId,
    source: &FlowRequest,
) -> Result<EarlierRun, ApiError> {
    let refuse = |why: &str| Err(ApiError::conflict(format!("the flow {id} {why}")));
    let record = own_flow(cx, caller, id)?;
    let request = cx.store.get(REQUESTS, id)?.ok_or_else(|| no_such_flow(id))?.parse()?;
    match record.flow_outcome.as_ref().map(|outcome| outcome.flow) {
        None => return refuse("is still running; let it end, or cancel it"),
        Some(StepStatus::Ok) => {
            let left_out = left_out_hosts(&*cx.store, id)?;
            if left_out.is_empty() {
                return refuse("reached its end, so there is nothing to retry");
            }
            let steps = Vec::from_iter(
                left_out.iter().map(|(job, hosts)| format!("{job} ({})", shorten(&hosts.set))),
            );
            return refuse(&format!(
                "reached its end, but steps left out offline hosts; run it again, or retry the jobs of those steps in turn: {}",
                steps.join(", ")
            ));
        }
        Some(_) => {}
    }
    let Some(earlier) =
        request.as_flow().filter(|it| it.text == source.text && it.params == source.params)
    else {
        return refuse("had another text or other parameters");
    };
    let mut run = Run::new(compile(&request, earlier)?, cx.now);
    for entry in cx.store.rows_of(FLOW_LOG, id, 0) {
        run.replay(entry?);
    }
    Ok(EarlierRun { record, run })
}

/// `source` is the flow in `request`.
fn compile(request: &JobRequest, source: &FlowRequest) -> Result<Flow, ApiError> {
    request.check()?;
    let (flow, diagnostics) = Flow::check(request);
    let Some(flow) = flow else {
        return Err(ApiError::new(
            ProblemCode::InvalidFlow,
            diagnostics.render(source.file_name(), source.text()),
        ));
    };
    if let Some(name) = flow.missing_params().first() {
        return Err(ApiError::invalid(format!(
            "the parameter {name} has no value; give --param {name}=VALUE"
        )));
    }
    let mut hostfiles =
        flow.outline().into_iter().flat_map(|step| step.job).flat_map(|job| job.client.hostfiles);
    if let Some(path) =
        hostfiles.find(|path| !source.hostfiles.contains_key(&*path.to_string_lossy()))
    {
        return Err(ApiError::invalid(format!("the request's hostfiles lack {path:?}")));
    }
    let mut exclude_files = flow
        .outline()
        .into_iter()
        .flat_map(|step| step.job)
        .flat_map(|job| job.client.exclude_files);
    if let Some(path) = exclude_files.find(|path| !source.exclude_files.contains_key(path)) {
        return Err(ApiError::invalid(format!("the request's exclude_files lack {path:?}")));
    }
    match flow.needs_client() {
        Some(why) if !source.attended => Err(ApiError::invalid(why)),
        _ => Ok(flow),
    }
}
