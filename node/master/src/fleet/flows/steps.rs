//! Starts a flow's steps, each with the rights that its submitter has at that moment.

use std::collections::{BTreeMap, BTreeSet};

use covey_access::danger::MAX_SCRIPT_BYTES;
use covey_flow::{FlowContext, StartResult, StepStart};
use covey_hosts::natural_key;
use covey_pki::PublicKey;
use covey_report::Status;
use covey_rollout::StopReason;
use covey_types::{HostId, JobId};

use crate::Failure;
use crate::fleet::{Caller, Fleet};
use crate::store::{Approval, FLOWS, FileId, FlowPlan, JobRecord};

/// The hosts of each `@step:LABEL:STATUS`, by label and status.
pub(in crate::fleet) type StepSets = BTreeMap<(String, String), BTreeSet<HostId>>;

/// What a job has from the flow of which it is a step.
pub(in crate::fleet) struct StepOf<'a> {
    pub(in crate::fleet) flow: &'a JobRecord,
    pub(in crate::fleet) plan: &'a mut FlowPlan,
    pub(in crate::fleet) start: &'a StepStart,
}

pub(super) struct Steps<'a> {
    pub(super) fleet: &'a mut Fleet,
    pub(super) flow: &'a JobRecord,
    pub(super) plan: &'a mut FlowPlan,
}

impl Steps<'_> {
    fn caller(&self) -> Result<Caller, Failure> {
        let user = self.fleet.live_user(&self.flow.user)?.into();
        Ok(Caller { user, key: self.plan.key.map(|key| PublicKey(*key)), via: None })
    }

    fn check_variables(&self, start: &StepStart) -> Result<(), String> {
        if start.unset.is_empty() {
            return Ok(());
        }
        let script = match start
            .request
            .as_exec()
            .and_then(|exec| exec.script.as_ref())
            .map(|it| FileId::from_hex(&it.id))
        {
            Some(Ok(id)) => self.fleet.state.read_file(id, 0, MAX_SCRIPT_BYTES),
            _ => Ok(Vec::new()),
        };
        start
            .check_variables(&script.map_err(|error| format!("cannot read its script: {error:#}"))?)
            .map_err(|error| error.to_string())
    }

    fn refusal(&mut self, step: &str, failure: Failure) -> String {
        if let Failure::Forbidden(reason)
        | Failure::OverQuota(reason)
        | Failure::Veiled(_, reason) = &failure
        {
            self.fleet.audit_noise(
                &self.flow.user,
                "refusal",
                Some(self.flow.id),
                &format!("step {step}: {reason}"),
            );
        }
        failure.to_string()
    }
}

impl FlowContext for Steps<'_> {
    fn start(&mut self, start: StepStart) -> StartResult {
        if let Err(error) = self.check_variables(&start) {
            return StartResult::Refused(error);
        }
        let caller = self.caller();
        let step = StepOf { flow: self.flow, plan: self.plan, start: &start };
        match caller
            .and_then(|caller| self.fleet.submit_job(&caller, &start.request, None, Some(step)))
        {
            Ok(answer) => answer.id.map_or(StartResult::NoHosts, |id| {
                let approval = answer
                    .awaits_approval
                    .then(|| format!("waiting for a second person: covey job approve {id}"));
                let offline = answer.offline.map(|set| format!("leaving out offline hosts: {set}"));
                let absent = answer.absent.map(|set| format!("offline, and waited for: {set}"));
                let queued = answer.queued.map(|set| format!("earlier jobs run first on {set}"));
                let notes = Vec::from_iter(
                    approval
                        .into_iter()
                        .chain(offline)
                        .chain(absent)
                        .chain(queued)
                        .map(|it| covey_spec::shorten(&it)),
                );
                StartResult::Job {
                    id,
                    hosts: answer.hosts,
                    note: (!notes.is_empty()).then(|| notes.join("; ")),
                }
            }),
            Err(Failure::Busy(_)) => StartResult::Busy,
            Err(failure) => StartResult::Refused(self.refusal(&start.step, failure)),
        }
    }

    fn select_hosts(&mut self, start: StepStart) -> Result<Vec<(HostId, String)>, String> {
        let fleet = &*self.fleet;
        let chosen = self.caller().and_then(|caller| {
            fleet.targets((&caller, &fleet.scope(&caller)), &start.request, Some(&start))
        });
        let (hosts, _) = chosen.map_err(|failure| self.refusal(&start.step, failure))?;
        let mut hosts = Vec::from_iter(
            hosts.into_iter().map(|host| (host, self.fleet.host_name(host).to_owned())),
        );
        hosts.sort_by_cached_key(|(_, name)| natural_key(name));
        Ok(hosts)
    }

    fn is_revoked(&self, host: HostId) -> bool {
        !self.fleet.hosts.contains_key(&host)
    }

    fn hold(&mut self, job: JobId) {
        self.fleet.hold(job);
    }

    fn cancel(&mut self, job: JobId, reason: &str) {
        if self.fleet.jobs.get(&job).is_some_and(|it| it.record.halt.is_none()) {
            _ = self.fleet.cancel(
                job,
                StopReason { status: Status::Cancelled, error: reason.into(), discard: false },
                false,
            );
        }
    }
}

impl Fleet {
    /// The flow was judged by the hosts that it named. A step that reaches others counts with those, so that
    /// no run of small steps gets round the limit.
    pub(in crate::fleet) fn step_needs_approval(
        &mut self,
        StepOf { flow, plan, .. }: &mut StepOf,
        hosts: impl Iterator<Item = HostId>,
        is_marked: bool,
    ) -> bool {
        let new = BTreeSet::from_iter(hosts.filter(|host| !plan.hosts.contains(host)));
        match self.rules.approve_above {
            _ if new.is_empty() && matches!(flow.approval, Some(Approval::By(_))) => false,
            most if is_marked
                || most.is_some_and(|most| plan.hosts.len() + new.len() > most as usize) =>
            {
                true
            }
            most => {
                if most.is_some() && !new.is_empty() {
                    plan.hosts.extend(new);
                    self.staged.push(FLOWS.put(plan.job, plan));
                }
                false
            }
        }
    }
}
