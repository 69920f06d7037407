//! Whether a user may have a job: rights at both ends, quotas, and the rules for dangerous commands.

use covey_access::danger::{CommandText, MAX_SCRIPT_BYTES};
use covey_access::{Ability, Scope};
use covey_api::JobKind;
use covey_base::frame;
use covey_spec::{Endpoint, Exec, JobSpec, Operation, Program, RuleAction};
use covey_types::{HostId, JobId};

use super::{Failure, Fleet};
use crate::store::UserRecord;

/// What the job's targets need. A ping needs only that they can be seen.
pub(super) fn ability_for(kind: JobKind) -> Option<Ability> {
    match kind {
        JobKind::Ping | JobKind::Flow | JobKind::Upgrade => None,
        JobKind::Exec => Some(Ability::Exec),
        JobKind::Push => Some(Ability::Push),
        JobKind::Pull => Some(Ability::Pull),
    }
}

impl Fleet {
    pub(super) fn check_rights(
        &self,
        name: &str,
        scope: &Scope,
        spec: &JobSpec,
        hosts: &[HostId],
    ) -> Result<(), Failure> {
        let require = |ability, user: &Option<String>, hosts: &[HostId]| {
            let lacking = scope.denied_hosts(ability, user.as_deref(), hosts);
            let how = match scope.allows_as_some_user(ability, &lacking) {
                true => format!(" as {}", user.as_deref().unwrap_or("the agent's own user")),
                false => String::new(),
            };
            let Some(set) = self.fold(lacking) else { return Ok(()) };
            Err(Failure::Forbidden(format!("{name} lacks the right `{ability}`{how} on {set}")))
        };
        let at_end = |ability, end: &Endpoint| require(ability, &end.user, end.host.as_slice());
        if spec.operation.is_for_upgrade() && scope.visible().is_some() {
            return Err(Failure::Forbidden(format!(
                "{name} lacks the right `admin`, which an upgrade needs"
            )));
        }
        match &spec.operation {
            Operation::Exec(exec) => {
                require(Ability::Exec, &spec.run_as, hosts)?;
                require(
                    Ability::Dangerous,
                    &spec.run_as,
                    if exec.allow_dangerous { hosts } else { &[] },
                )
            }
            Operation::Push(push) => require(Ability::Push, &spec.run_as, hosts)
                .and_then(|()| at_end(Ability::Pull, &push.from)),
            Operation::Pull(pull) => require(Ability::Pull, &spec.run_as, hosts)
                .and_then(|()| at_end(Ability::Push, &pull.to)),
            Operation::Ping | Operation::Upgrade(_) | Operation::Unknown => Ok(()),
        }
    }

    /// Starts no more hosts of a job whose submitter has lost the right to them.
    pub(super) fn hold_unpermitted(&mut self) {
        let waiting = self.jobs.iter().filter(|(_, job)| job.rollout.waiting().next().is_some());
        for id in Vec::from_iter(waiting.map(|(&id, _)| id)) {
            if let Err(Failure::Forbidden(reason)) = self.recheck(id) {
                self.hold(id);
                self.audit("the master", "steer", Some(id), &format!("held it back: {reason}"));
            }
        }
    }

    /// A job that has waited may have outlived its submitter's rights.
    pub(super) fn recheck(&self, id: JobId) -> Result<(), Failure> {
        let job = &self.jobs[&id];
        let (user, spec) = (
            self.live_user(&job.record.user)?,
            frame::decode(&job.spec).map_err(anyhow::Error::from)?,
        );
        let hosts = Vec::from_iter(job.rollout.waiting().filter(|it| self.hosts.contains_key(it)));
        self.check_rights(&user.name, &Scope::new(&user.rights, &self.inventory), &spec, &hosts)
    }

    /// Each job that has not ended counts as many tasks as it could run at once.
    pub(super) fn check_quota(&self, user: &UserRecord, at_once: u32) -> Result<(), Failure> {
        let Some(most) = user.limits.max_tasks else { return Ok(()) };
        let own = self.jobs.values().filter(|job| job.record.user == user.name);
        let taken: u32 =
            own.map(|job| job.at_once.min(job.record.hosts - job.counts.total())).sum();
        let advice = match most.saturating_sub(taken) {
            room if at_once <= room => return Ok(()),
            0 => "wait for a job to end".into(),
            room => format!("give -f {room}"),
        };
        Err(Failure::OverQuota(format!(
            "{} may run on {most} host{} at once, and this would make {}; {advice}",
            user.name,
            if most == 1 { "" } else { "s" },
            taken + at_once
        )))
    }

    /// Gives the warnings.
    pub(super) fn check_dangers(&self, exec: &Exec) -> Result<Vec<String>, Failure> {
        let script = match &exec.program {
            Program::Script(script, _) => {
                self.state.read_file((*script.blake3).into(), 0, MAX_SCRIPT_BYTES)
            }
            Program::Shell(_) | Program::Argv(_) => Ok(Vec::new()),
        };
        let findings = self.guard.check(&CommandText::of(&exec.program, &script?));
        match findings.iter().find(|it| it.action == RuleAction::Block && !exec.allow_dangerous) {
            Some(blocked) => Err(Failure::Forbidden(format!(
                "{blocked}; if it is meant, give --allow-dangerous"
            ))),
            None => Ok(findings.iter().map(ToString::to_string).collect()),
        }
    }
}
