//! Takes a flow in, once each step that can be judged beforehand has passed the checks of a job.

use std::collections::BTreeSet;

use covey_api::{PlannedStep, Submitted};
use covey_base::{steady_ms, unix_ms};
use covey_flow::{Flow, HostsKnown, Run, StepOutline};
use covey_report::StepStatus;
use covey_spec::{FlowRequest, JobKind, JobRequest, shorten};
use covey_types::{HostId, JobId, Key};

use super::StepSets;
use crate::Failure;
use crate::fleet::select::Viewer;
use crate::fleet::submit::OTHER_BYTES_A_JOB;
use crate::fleet::{Caller, Fleet, random_u64};
use crate::store::{Approval, ENTRIES, FLOWS, FlowPlan, JOBS, JobRecord, REQUESTS};

const MAX_FLOWS_EACH: usize = 1000;

#[derive(Default)]
struct Survey {
    /// Its sets were checked when its schedule was added, or when it first ran.
    is_stored: bool,
    targets: BTreeSet<HostId>,
    /// The sources and sinks of its transfers.
    ends: BTreeSet<HostId>,
    /// The hosts of the last `each`.
    each: Vec<HostId>,
    changes_hosts: bool,
    answer: Submitted,
}

impl Fleet {
    pub(in crate::fleet) fn submit_flow(
        &mut self,
        caller: &Caller,
        request: &JobRequest,
        key: Option<blake3::Hash>,
        schedule: Option<&str>,
    ) -> Result<Submitted, Failure> {
        let user = self.live_user(caller.name())?;
        let caller = &Caller { user: user.into(), ..caller.clone() };
        let source = request.as_flow().ok_or_else(|| Failure::invalid("the job is not a flow"))?;
        let earlier = source.resume.map(|id| self.earlier_run(caller, id, source)).transpose()?;
        let mut to_run = JobRequest { dry_run: false, ..request.clone() };
        if let Some((_, run)) = &earlier {
            to_run.options.utc_offset_seconds = run.request().options.utc_offset_seconds;
        }
        let flow = compile(&to_run)?;
        if self.flows.values().filter(|it| it.record.user == caller.name()).count()
            >= MAX_FLOWS_EACH
        {
            return Err(Failure::OverQuota(format!(
                "a user can have {MAX_FLOWS_EACH} flows running"
            )));
        }
        let id = JobId::next(self.last_job, unix_ms(), random_u64());
        let is_stored = schedule.is_some() || source.resume.is_some();
        let (mut survey, scope) = (Survey { is_stored, ..Survey::default() }, self.scope(caller));
        for sketch in flow.outline() {
            let line = sketch.line;
            self.survey((caller, &scope), id, sketch, &mut survey)
                .map_err(|it| it.at(&format!("line {line}")))?;
        }
        let Survey { targets, ends, changes_hosts, mut answer, .. } = survey;
        let named = &targets | &ends;
        let is_large = self.rules.approve_above.is_some_and(|most| named.len() > most as usize);
        answer.awaits_approval = changes_hosts && (is_large || caller.user.limits.needs_approval);
        answer.hosts = targets.len() as u32;
        let set = self.fold(targets.iter().copied());
        if request.dry_run {
            return Ok(Submitted { set, ..answer });
        }

        let (description, text) = (describe(request, schedule), source.text());
        let resumes = source.resume.map_or(String::new(), |id| format!(", resuming {id}"));
        let detail = format!(
            "on {} hosts ({}), text {}{resumes}: {description}",
            answer.hosts,
            shorten(&set.unwrap_or_default()),
            blake3::hash(text.as_bytes())
        );
        self.audit(caller.name(), "submit", Some(id), &detail);
        let (old, earlier) = earlier.unzip();
        let first = old.as_ref().map(|it| it.resumes.unwrap_or(it.id));
        self.staged
            .extend(old.map(|it| JOBS.put(it.id, &JobRecord { resumed_by: Some(id), ..it })));
        let run = match earlier {
            Some(earlier) => Run::resume(flow, earlier, covey_base::now()),
            None => Run::new(flow, covey_base::now()),
        };
        let stored = REQUESTS.put(id, &run.request().into());
        let record = JobRecord {
            size_bytes: stored.size_bytes() as u64 + OTHER_BYTES_A_JOB,
            submission: key.map(|key| (*key.as_bytes()).into()),
            approval: answer.awaits_approval.then_some(Approval::Awaited),
            resumes: first,
            ..JobRecord::new(id, JobKind::Flow, shorten(&description), caller.name(), answer.hosts)
        };
        let key = caller.key.filter(|_| source.attended).map(|key| Key::new(key.0));
        let plan = FlowPlan { job: id, key, hosts: named, schedule: schedule.map(Into::into) };
        self.staged.extend([JOBS.put(id, &record), FLOWS.put(id, &plan), stored]);
        self.last_job = Some(id);
        self.add_flow(record, Some(steady_ms()), plan, run);
        Ok(Submitted { id: Some(id), steps: Vec::new(), ..answer })
    }

    fn survey(
        &self,
        viewer: Viewer,
        id: JobId,
        sketch: StepOutline,
        survey: &mut Survey,
    ) -> Result<(), Failure> {
        let StepOutline { step, line, depth, text, job: order, is_each, hosts: when, has_late_end } =
            sketch;
        let mut planned = PlannedStep {
            step,
            line,
            depth,
            text,
            set: None,
            hosts_come_later: when == HostsKnown::Later,
        };
        if let Some(order) = order {
            let script = order.request.as_exec().and_then(|exec| exec.script.as_ref());
            if let Some(path) = &order.client.script
                && script.is_some_and(|script| script.id.is_empty())
            {
                return Err(Failure::Invalid(format!("the request's scripts lack {path:?}")));
            }
            // Who is offline, and who is picked, is decided when the step starts.
            let mut request = order.request;
            let pick = request.selection.pick.take();
            let skips_offline = std::mem::take(&mut request.options.skip_offline);
            let hosts = match when {
                HostsKnown::Now => {
                    let no_steps = survey.is_stored.then(StepSets::new);
                    self.select_with(viewer, &request.selection, no_steps.as_ref())?
                }
                HostsKnown::OfEach => survey.each.clone(),
                HostsKnown::Later if survey.is_stored => Vec::new(),
                HostsKnown::Later => {
                    self.check_label_keys(viewer, &request.selection)?;
                    Vec::new()
                }
            };
            if !is_each && !has_late_end {
                let sample =
                    if when == HostsKnown::OfEach || pick.is_some() { 1 } else { hosts.len() };
                let vetted = self.vet(viewer, &request, (&hosts, sample), id, true)?;
                let user = &viewer.0.user;
                if !skips_offline && user.limits.max_tasks.is_some_and(|most| vetted.at_once > most)
                {
                    self.check_quota(user, vetted.at_once)?;
                }
                survey.ends.extend(vetted.spec.operation.endpoint_host());
                survey
                    .answer
                    .warnings
                    .extend(vetted.warnings.iter().map(|it| format!("line {line}: {it}")));
            }
            survey.changes_hosts |= request.kind() != JobKind::Ping;
            planned.set = self.fold(hosts.iter().copied().take_while(|_| when == HostsKnown::Now));
            survey.targets.extend(&hosts);
            is_each.then(|| survey.each = hosts);
        }
        survey.answer.steps.push(planned);
        Ok(())
    }

    /// The run that is resumed, as it ended.
    fn earlier_run(
        &self,
        caller: &Caller,
        id: JobId,
        request: &FlowRequest,
    ) -> Result<(JobRecord, Run), Failure> {
        let record = self
            .state
            .get(JOBS, id)?
            .filter(|it| it.kind == JobKind::Flow && caller.owns(&it.user));
        let found = record.zip(self.state.get(REQUESTS, id)?);
        let (record, old) =
            found.ok_or_else(|| Failure::Invalid(format!("there is no flow {id}")))?;
        let old = old.parse()?;
        let live = self.flows.values().find(|it| it.run.flow().source().resume == Some(id));
        if let Some(next) = record.resumed_by.or(live.map(|it| it.record.id)) {
            return Err(Failure::Conflict(format!(
                "the flow {id} has been resumed as job {next}; retry that one"
            )));
        }
        let why = match record.verdict.as_ref().map(|it| it.flow) {
            None => "is still running; let it end, or cancel it",
            Some(StepStatus::Ok) if let steps @ [_, ..] = &self.state.left_out(id)?[..] => {
                let steps = Vec::from_iter(
                    steps.iter().map(|(job, it)| format!("{job} ({})", shorten(&it.set))),
                );
                return Err(Failure::Conflict(format!(
                    "the flow {id} reached its end, but steps left out offline hosts; run it again, or retry \
                     the jobs of those steps in turn: {}",
                    steps.join(", ")
                )));
            }
            Some(StepStatus::Ok) => "reached its end, so there is nothing to retry",
            _ if old
                .as_flow()
                .is_none_or(|old| (&old.text, &old.params) != (&request.text, &request.params)) =>
            {
                "had another text or other parameters"
            }
            _ => {
                let mut run = Run::new(compile(&old)?, covey_base::now());
                self.state
                    .rows_of(ENTRIES, id, 0)
                    .try_for_each(|entry| entry.map(|it| run.replay(it)))?;
                return Ok((record, run));
            }
        };
        Err(Failure::Conflict(format!("the flow {id} {why}")))
    }
}

fn compile(request: &JobRequest) -> Result<Flow, Failure> {
    let invalid = |error: String| Err(Failure::Invalid(error));
    request.check()?;
    let (flow, findings) = Flow::check(request);
    let Some(request) = request.as_flow() else { return invalid("the job is not a flow".into()) };
    let Some(flow) = flow else {
        return invalid(findings.render(request.file_name(), request.text()));
    };
    let mut hostfiles =
        flow.outline().into_iter().flat_map(|it| it.job).flat_map(|it| it.client.hostfiles);
    if let Some(name) = flow.missing_params().first() {
        return invalid(format!("the parameter {name} has no value; give --param {name}=VALUE"));
    }
    match (
        hostfiles.find(|path| !request.hostfiles.contains_key(&*path.to_string_lossy())),
        flow.needs_client(),
    ) {
        (Some(path), _) => invalid(format!("the request's hostfiles lack {path:?}")),
        (_, Some(why)) if !request.attended => invalid(why),
        _ => Ok(flow),
    }
}

pub(in crate::fleet) fn describe(request: &JobRequest, schedule: Option<&str>) -> String {
    let by = schedule.map_or(String::new(), |name| format!("schedule {name}: "));
    by + &request.describe()
}
