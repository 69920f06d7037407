//! Starts a flow's steps for the interpreter, each with the rights that the submitter has at that moment.

use std::collections::BTreeMap;

use covey_access::danger::MAX_SCRIPT_BYTES;
use covey_api_types::{DeployRequest, Deployed, WorkloadState};
use covey_api_types::{Submitted, SyncState};
use covey_flow::{ChosenHosts, FlowContext, StartResult, StepAction, StepStart};
use covey_hosts::natural_key;
use covey_report::{ProblemCode, Reason};
use covey_rollout::StopReason;
use covey_spec::shorten;
use covey_types::{HostId, JobId, MonoTime};

use crate::api::{AuditAction, Caller};
use crate::deploys;
use crate::error::ApiError;
use crate::hosts::Viewer;
use crate::store::{Approval, FileId, JobRecord, UnfinishedFlow, read_file};
use crate::submit::{JobEnv, Origin, StepOf, Targets, select_targets, submit_job};
use crate::syncs::SyncView;
use crate::workloads::Workload;

pub(super) struct StepStarter<'a, 'env> {
    pub(super) env: &'a mut JobEnv<'env>,
    pub(super) flow: &'a JobRecord,
    pub(super) unfinished: &'a mut UnfinishedFlow,
    /// The text of each file that a `deploy` step names.
    pub(super) workloads: &'a BTreeMap<String, String>,
    pub(super) client_expected_until: MonoTime,
}

impl StepStarter<'_, '_> {
    fn caller(&self) -> Result<Caller, ApiError> {
        Ok(Caller {
            user: self.env.access.users.active(&self.flow.user)?,
            key: self.unfinished.key,
            via: None,
        })
    }

    fn submit(&mut self, start: &StepStart) -> Result<Submitted, ApiError> {
        if !start.unset.is_empty() {
            let script = start
                .request
                .as_exec()
                .and_then(|exec| FileId::from_hex(&exec.script.as_ref()?.id).ok());
            let text = script
                .map(|id| read_file(&*self.env.cx.store, id, 0, MAX_SCRIPT_BYTES))
                .transpose()?;
            start.check_variables(&text.unwrap_or_default()).map_err(ApiError::invalid)?;
        }
        let caller = self.caller()?;
        let step = StepOf {
            flow: self.flow,
            unfinished: self.unfinished,
            start,
            client_expected_until: self.client_expected_until,
        };
        submit_job(self.env, &caller, &start.request, Origin::Step(step))
    }

    fn act(
        &mut self,
        action: &StepAction,
        awaited: Option<&String>,
    ) -> Result<StartResult, ApiError> {
        let caller = self.caller()?;
        let JobEnv { cx, hosts, access, artifacts, syncs, .. } = self.env;
        match action {
            StepAction::Tag { reference, tag, from } => {
                artifacts.catalog.tag(cx, &caller.user, reference, tag, from.as_deref())?;
                Ok(StartResult::Done { note: format!("{reference} has the tag {tag}") })
            }
            StepAction::Deploy { .. } => {
                let (name, version) = match awaited.and_then(|it| split_awaited(it)) {
                    Some(awaited) => awaited,
                    None => self.deploy(&caller, action)?,
                };
                let info = self.env.workloads.catalog.find_own(&caller, &name)?.describe();
                Ok(match info.verdict(version) {
                    Some(Ok(())) => StartResult::Done { note: info.summary() },
                    Some(Err(error)) => StartResult::Refused(
                        Vec::from_iter(error.lines().map(str::trim)).join("; "),
                    ),
                    None => StartResult::Waiting {
                        note: info.summary(),
                        version: format!("{name}:{version}"),
                    },
                })
            }
            StepAction::WaitForSync { name, version, .. } => {
                let view = SyncView { hosts, access, catalog: &artifacts.catalog };
                let info = syncs.find_visible(view.catalog, &caller, name)?.describe(cx, view);
                let has_moved = version.as_ref().or(awaited).is_some_and(|it| *it != info.version);
                Ok(match info.state {
                    _ if has_moved => StartResult::Refused(info.tag_has_moved()),
                    SyncState::Current => StartResult::Done { note: info.summary() },
                    SyncState::Rolling => {
                        StartResult::Waiting { note: info.summary(), version: info.version }
                    }
                    SyncState::Failed | SyncState::Halted | SyncState::Paused => {
                        StartResult::Refused(info.summary())
                    }
                })
            }
        }
    }

    /// Returns the workload's name, and the version to wait for.
    fn deploy(&mut self, caller: &Caller, action: &StepAction) -> Result<(String, u32), ApiError> {
        let request = deploy_request(self.workloads, action)?
            .ok_or_else(|| ApiError::internal("the step is no deploy"))?;
        let change = deploys::read(self.env, caller, &request)?;
        let checked = deploys::check(self.env, caller, &change, false)?;
        if checked.needs_approval && !matches!(self.flow.approval, Some(Approval::By(_))) {
            return Err(ApiError::forbidden(
                "this deploy needs a second person, which was not known when the flow began; run `covey deploy`",
            ));
        }
        let Deployed { name, version, .. } = deploys::apply(self.env, caller, &change, checked);
        Ok((name, version))
    }

    fn select(&mut self, start: &StepStart) -> Result<Targets, ApiError> {
        let caller = self.caller()?;
        let viewer = Viewer::new(&caller, &self.env.hosts.registry);
        select_targets(self.env, &viewer, &start.request, Some(start))
    }

    /// Returns the step's error, and audits it if it is a refusal.
    fn report(&mut self, step: &str, error: &ApiError) -> String {
        if let Some(reason) = error.refusal_reason() {
            let detail = format!("step {step}: {reason}");
            self.env.cx.audit_limited(
                &self.flow.user,
                AuditAction::Refusal,
                Some(self.flow.id),
                &detail,
            );
        }
        error.to_string()
    }
}

impl FlowContext for StepStarter<'_, '_> {
    fn start(&mut self, start: StepStart) -> StartResult {
        if let Some(action) = &start.action {
            return self
                .act(action, start.awaited.as_ref())
                .unwrap_or_else(|error| StartResult::Refused(self.report(&start.step, &error)));
        }
        match self.submit(&start) {
            Ok(answer) => match answer.id {
                Some(id) => StartResult::Job { id, hosts: answer.hosts, note: note_of(id, answer) },
                None => StartResult::NoHosts,
            },
            Err(error) if error.code() == ProblemCode::Busy => StartResult::Busy,
            Err(error) => StartResult::Refused(self.report(&start.step, &error)),
        }
    }

    fn select_hosts(&mut self, start: StepStart) -> Result<ChosenHosts, String> {
        let Targets { hosts, drained, .. } =
            self.select(&start).map_err(|error| self.report(&start.step, &error))?;
        let mut named = Vec::from_iter(
            hosts.into_iter().map(|host| (host, self.env.hosts.name(host).to_owned())),
        );
        named.sort_by_cached_key(|(_, name)| natural_key(name));
        Ok(ChosenHosts { hosts: named, note: self.env.hosts.fold(drained).map(drained_note) })
    }

    fn is_revoked(&self, host: HostId) -> bool {
        !self.env.hosts.registry.is_enrolled(host)
    }

    fn stop_deploy(&mut self, awaited: &str) -> bool {
        let Some((name, version)) = split_awaited(awaited) else { return true };
        let is_running_batch =
            |it: &Workload| it.record().current == version && it.state() == WorkloadState::Running;
        // The flow has started the batch, and so stops it even if its user has since lost the right to.
        if self.env.workloads.catalog.named(&name).is_some_and(is_running_batch) {
            deploys::stop(self.env, &self.flow.user, &name);
        }
        self.env
            .workloads
            .catalog
            .named(&name)
            .is_none_or(|it| !it.record().is_stopped || !it.has_stopping_instances())
    }

    fn hold(&mut self, job: JobId) {
        self.env.jobs.hold(self.env.cx, self.env.hosts, job);
    }

    fn cancel(&mut self, job: JobId, reason: &str) {
        let JobEnv { cx, hosts, jobs, .. } = self.env;
        if jobs.get(job).is_some_and(|job| job.record().stop.is_none()) {
            // A failed read stops the master, and the next leader cancels the job again.
            _ = jobs.cancel(cx, hosts, job, StopReason::cancelled(Reason::Cancelled, reason));
        }
    }
}

/// Reads a workload's name and version, as a `deploy` step that waits has them.
fn split_awaited(awaited: &str) -> Option<(String, u32)> {
    let (name, version) = awaited.split_once(':')?;
    Some((name.into(), version.parse().ok()?))
}

/// What a step's first event tells of the way in which its job was taken in.
fn note_of(id: JobId, answer: Submitted) -> Option<String> {
    let notes = [
        answer
            .awaits_approval
            .then(|| format!("waiting for a second person: covey job approve {id}")),
        answer.offline.map(|set| format!("leaving out offline hosts: {set}")),
        answer.drained.map(drained_note),
        answer.absent.map(|set| format!("waiting for offline hosts: {set}")),
        answer.queued.map(|set| format!("earlier jobs run first on {set}")),
    ];
    let notes = Vec::from_iter(notes.into_iter().flatten().map(|note| shorten(&note)));
    (!notes.is_empty()).then(|| notes.join("; "))
}

fn drained_note(set: String) -> String {
    format!("leaving out drained hosts: {set}")
}

/// `None` unless the action is a deploy.
pub(super) fn deploy_request(
    files: &BTreeMap<String, String>,
    action: &StepAction,
) -> Result<Option<DeployRequest>, ApiError> {
    let StepAction::Deploy { file, params, allow_dangerous, restart } = action else {
        return Ok(None);
    };
    let text = files
        .get(file)
        .ok_or_else(|| ApiError::invalid(format!("the request's workloads lack {file:?}")))?;
    Ok(Some(DeployRequest {
        file: text.clone(),
        file_name: Some(file.clone()),
        params: params.clone(),
        dry_run: false,
        allow_dangerous: *allow_dangerous,
        restart: *restart,
    }))
}
