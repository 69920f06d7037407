//! The fleet's rules, and the jobs and changes that wait for a second person.

use covey_access::Ability;
use covey_access::danger::RuleSet;
use covey_api::{GrantRequest, JobRequest, Pending, PendingFile, Rules, TopologyRequest};
use covey_base::unix_ms;
use covey_report::Status;
use covey_rollout::StopReason;
use covey_types::JobId;
use serde_json::{Value, json};

use super::flows::LiveFlow;
use super::jobs::Job;
use super::{Caller, Failure, Fleet, random_u64, timestamp};
use crate::store::{
    Approval, FileId, JOBS, JobRecord, PROPOSALS, Proposal, ProposalRecord, REQUESTS, RULES,
    input_of, receipt_of,
};

const PROPOSAL_LAPSES_MS: u64 = 86_400_000;
const MAX_PROPOSALS: usize = 100;

/// What waits for approval. Its files' texts are read away from the fleet's task.
pub(crate) struct Awaited {
    pub(crate) pending: Pending,
    /// Where the store has each of `pending.files`.
    pub(crate) stored: Vec<FileId>,
}

impl Fleet {
    pub(super) fn load_rules(&mut self) -> anyhow::Result<()> {
        self.rules = self.state.get(RULES, ())?.unwrap_or_default();
        self.guard = RuleSet::new(&self.rules.dangerous).map_err(anyhow::Error::msg)?;
        let proposals = self.state.all(PROPOSALS).map(|it| it.map(|it| (it.id, it)));
        self.proposals = proposals.collect::<Result<_, _>>()?;
        Ok(())
    }

    pub(crate) fn rules(&self) -> Rules {
        self.rules.clone()
    }

    /// Makes a change now or, in a fleet that wants a second person, keeps it for their approval.
    pub(crate) fn propose(
        &mut self,
        caller: &Caller,
        proposal: Proposal,
    ) -> Result<Value, Failure> {
        let is_dry_run = matches!(
            proposal,
            Proposal::Grant { request: GrantRequest { dry_run: true, .. }, .. }
                | Proposal::Topology(TopologyRequest { dry_run: true, .. })
        );
        if is_dry_run || !self.rules.approve_changes {
            return self.carry_out(caller.name(), proposal);
        }
        self.rehearse(proposal.clone())?;
        self.forget_lapsed();
        if self.proposals.len() >= MAX_PROPOSALS {
            return Err(Failure::OverQuota(format!(
                "{MAX_PROPOSALS} changes already wait for approval"
            )));
        }
        let id = *self.last_job.insert(JobId::next(self.last_job, unix_ms(), random_u64()));
        self.audit(caller.name(), "propose", Some(id), &json!(proposal).to_string());
        let record = ProposalRecord { id, user: caller.name().into(), proposal };
        self.staged.push(PROPOSALS.put(id, &record));
        self.proposals.insert(id, record);
        Err(Failure::Pending(id))
    }

    /// What the caller has asked for, or could approve.
    pub(crate) fn pending(&mut self, caller: &Caller) -> Result<Vec<Awaited>, Failure> {
        self.forget_lapsed();
        let ids = self.jobs.keys().chain(self.flows.keys()).chain(self.proposals.keys());
        let described = ids.map(|&id| self.describe_pending(caller, id).transpose());
        described.flatten().collect()
    }

    pub(crate) fn approve(&mut self, caller: &Caller, id: JobId) -> Result<Awaited, Failure> {
        let awaited = self.find_pending(caller, id)?;
        let pending = &awaited.pending;
        if pending.user == caller.name() {
            return Err(Failure::Forbidden(format!("{id} is your own, and needs a second person")));
        }
        if pending.input.as_ref().is_some_and(|input| input.open) {
            return Err(Failure::Conflict(format!(
                "the piped input of job {id} has not ended, so no one can see all that it would do; \
                 if it has none, {} can submit it again with -n",
                pending.user
            )));
        }
        let Some(ProposalRecord { user, proposal, .. }) = self.proposals.remove(&id) else {
            // A flow's rights are checked at each step.
            self.jobs.contains_key(&id).then(|| self.recheck(id)).transpose()?;
            self.audit(caller.name(), "approve", Some(id), &format!("a job of {}", pending.user));
            self.release(id, caller.name());
            return Ok(awaited);
        };
        self.staged.push(PROPOSALS.delete(id));
        if !self.live_user(&user)?.can(Ability::Admin) {
            return Err(Failure::Conflict(format!("{user} is no longer an admin")));
        }
        self.audit(caller.name(), "approve", Some(id), &format!("a change by {user}"));
        self.carry_out(&user, proposal).map(|_| awaited).inspect_err(|error| {
            self.audit(
                &user,
                "refusal",
                Some(id),
                &format!("the change could not be made: {error}"),
            )
        })
    }

    /// Its author may withdraw it, and whoever could approve it may turn it down.
    pub(crate) fn reject(&mut self, caller: &Caller, id: JobId) -> Result<Pending, Failure> {
        let pending = self.find_pending(caller, id)?.pending;
        self.audit(caller.name(), "reject", Some(id), &format!("what {} asked for", pending.user));
        self.staged.extend(self.proposals.remove(&id).map(|_| PROPOSALS.delete(id)));
        let error = format!("rejected by {}", caller.name());
        self.cancel_flow(id, &error, true);
        self.halt(id, StopReason { status: Status::Cancelled, error, discard: true });
        Ok(pending)
    }

    pub(super) fn drop_proposals_of(&mut self, user: &str) {
        let dropped = self.proposals.extract_if(.., |_, it| it.user == user);
        self.staged.extend(dropped.map(|(id, _)| PROPOSALS.delete(id)));
    }

    pub(super) fn awaits_approval(&self, id: JobId) -> bool {
        self.proposals.contains_key(&id)
            || self.jobs.get(&id).is_some_and(Job::awaits_approval)
            || self.flows.get(&id).is_some_and(LiveFlow::awaits_approval)
    }

    pub(crate) fn find_pending(&mut self, caller: &Caller, id: JobId) -> Result<Awaited, Failure> {
        self.forget_lapsed();
        let missing =
            Failure::NotFound(format!("nothing with the id {id} waits for your approval"));
        self.describe_pending(caller, id)?.ok_or(if self.awaits_approval(id) {
            missing.veiling("no right to approve it")
        } else {
            missing
        })
    }

    fn release(&mut self, id: JobId, approver: &str) {
        let flow = self.flows.get_mut(&id).map(|flow| {
            flow.stir();
            &mut flow.record
        });
        let Some(record) = flow.or(self.jobs.get_mut(&id).map(|job| &mut job.record)) else {
            return;
        };
        record.approval = Some(Approval::By(approver.into()));
        self.staged.push(JOBS.put(id, record));
        self.let_go(id);
    }

    fn describe_pending(&self, caller: &Caller, id: JobId) -> Result<Option<Awaited>, Failure> {
        let created = timestamp(id.created_ms());
        let may_see = |user: &str, hosts: &[_]| {
            user == caller.name()
                || (caller.user.can(Ability::Approve)
                    && self.scope(caller).denied_hosts(Ability::Approve, None, hosts).is_empty())
        };
        if let Some(ProposalRecord { user, proposal, .. }) = self.proposals.get(&id) {
            let is_seen = may_see(user, &Vec::from_iter(self.hosts.keys().copied()));
            let pending = Pending {
                id,
                user: user.clone(),
                created,
                hosts: None,
                request: json!(proposal),
                files: Vec::new(),
                input: None,
            };
            return Ok(is_seen.then_some(Awaited { pending, stored: Vec::new() }));
        }
        let is_waiting = |job: &&Job| job.awaits_approval() && job.record.summary.is_none();
        let (JobRecord { user, end, input_of: first, .. }, hosts) =
            match (self.jobs.get(&id).filter(is_waiting), self.flows.get(&id)) {
                (Some(job), _) => (job.record.clone(), Vec::from_iter(job.rollout.waiting())),
                (_, Some(flow)) if flow.awaits_approval() => {
                    (flow.record.clone(), flow.plan.hosts.iter().copied().collect())
                }
                _ => return Ok(None),
            };
        // A host that has been revoked meanwhile is in no one's rights.
        let enrolled = hosts.iter().copied().chain(end).filter(|it| self.hosts.contains_key(it));
        let is_seen = may_see(&user, &Vec::from_iter(enrolled));
        let Some(request) = self.state.get(REQUESTS, id)?.filter(|_| is_seen) else {
            return Ok(None);
        };
        let request = request.parse()?;
        let mut files = self.scripts_of(&user, &request)?;
        let input =
            request.as_exec().is_some_and(|exec| exec.has_input()).then(|| self.input_state(id));
        // Shown any earlier, it could grow between an approver's look and her approval.
        if let Some(input) = input.as_ref().filter(|it| !it.open) {
            let stdin = unread_file(PendingFile::STDIN, PendingFile::STDIN, input.bytes);
            files.push((stdin, input_of(first.unwrap_or(id))));
        }
        let (files, stored) = files.into_iter().unzip();
        let pending = Pending {
            id,
            user,
            created,
            hosts: self.fold(hosts),
            request: request.to_json(),
            files,
            input,
        };
        Ok(Some(Awaited { pending, stored }))
    }

    /// The scripts that a job or the steps of a flow would run.
    fn scripts_of(
        &self,
        user: &str,
        request: &JobRequest,
    ) -> Result<Vec<(PendingFile, FileId)>, Failure> {
        let script = request.as_exec().and_then(|exec| exec.script.as_ref());
        let mut named = Vec::from_iter(script.map(|it| (&it.name, &it.id)));
        // A flow may list scripts that no step runs. Those were never checked, and must not show its author another user's.
        let user = self.live_user(user).unwrap_or_default();
        for (path, id) in request.as_flow().iter().flat_map(|flow| &flow.scripts) {
            if let Ok(hash) = FileId::from_hex(id)
                && (user.can(Ability::Admin)
                    || self.state.usable_file(receipt_of(hash, user.id))?.is_some())
            {
                named.push((path, id));
            }
        }
        let mut scripts = Vec::new();
        for (name, id) in named {
            if let Ok(hash) = FileId::from_hex(id)
                && let Some(stored) = self.state.usable_file(hash)?
            {
                scripts.push((unread_file(id, name, stored.size_bytes), hash));
            }
        }
        Ok(scripts)
    }

    /// Finds what faults it can in a change, before anyone is asked to approve it.
    fn rehearse(&mut self, proposal: Proposal) -> Result<(), Failure> {
        match proposal {
            Proposal::Grant { user, request } => {
                self.live_user(&user)?;
                self.grant("", &user, GrantRequest { dry_run: true, ..request }).map(drop)
            }
            Proposal::Topology(it) => {
                self.apply_topology("", TopologyRequest { dry_run: true, ..it }).map(drop)
            }
            Proposal::Rules(rules) => self.check_rules(&rules).map(drop),
            Proposal::Labels(request) => self.check_labelling(&request).map(drop),
            Proposal::Group(group) => self.check_group(&group).map(drop),
            Proposal::RemoveGroup(name) => self.find_group(&name).map(drop),
        }
    }

    fn carry_out(&mut self, actor: &str, proposal: Proposal) -> Result<Value, Failure> {
        let detail = json!(proposal).to_string();
        let answer = match proposal {
            // These two tell the audit log what came of them.
            Proposal::Grant { user, request } => {
                let granted = self.grant(actor, &user, request)?;
                self.hold_unpermitted();
                return Ok(json!(granted));
            }
            Proposal::Topology(request) => return Ok(json!(self.apply_topology(actor, request)?)),
            Proposal::Labels(request) => json!(self.label(request)?),
            Proposal::Group(group) => json!(self.set_group(group)?),
            Proposal::RemoveGroup(name) => json!(self.remove_group(name)?),
            Proposal::Rules(rules) => {
                (self.guard, self.rules) = (self.check_rules(&rules)?, rules);
                self.staged.push(RULES.put((), &self.rules));
                json!(self.rules)
            }
        };
        self.audit(actor, "change", None, &detail);
        self.hold_unpermitted();
        Ok(answer)
    }

    fn check_rules(&self, rules: &Rules) -> Result<RuleSet, Failure> {
        let approvers =
            self.directory.borrow().users.values().filter(|it| it.can(Ability::Approve)).count();
        if rules.approve_changes && approvers < 2 {
            return Err(Failure::Conflict(
                "approve_changes needs a second user who can approve; add one first".into(),
            ));
        }
        RuleSet::new(&rules.dangerous).map_err(|error| Failure::Invalid(error.to_string()))
    }

    fn forget_lapsed(&mut self) {
        let lapsed =
            self.proposals.extract_if(.., |id, _| id.created_ms() + PROPOSAL_LAPSES_MS < unix_ms());
        self.staged.extend(lapsed.map(|(id, _)| PROPOSALS.delete(id)));
    }
}

fn unread_file(file: &str, name: &str, size_bytes: u64) -> PendingFile {
    PendingFile {
        file: file.into(),
        name: name.into(),
        size_bytes,
        text: String::new(),
        omitted_bytes: size_bytes,
    }
}
