//! Whether a user may have a job: rights at both ends, quotas, and the rules for dangerous commands.

use covey_access::danger::{CommandText, MAX_SCRIPT_BYTES};
use covey_access::{Ability, Scope};
use covey_report::ProblemCode;
use covey_spec::{Endpoint, JobSpec, Operation, Program, RuleAction};
use covey_types::{HostId, cbor};

use super::JobEnv;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::jobs::{Job, Jobs};
use crate::store::{UserRecord, read_file};

/// `scope` is that of the user `name`.
pub(super) fn check_rights(
    hosts: &Hosts,
    name: &str,
    scope: &Scope,
    spec: &JobSpec,
    targets: &[HostId],
) -> Result<(), ApiError> {
    let require = |ability, run_as: &Option<String>, on: &[HostId]| {
        let denied = scope.denied_hosts(ability, run_as.as_deref(), on);
        let Some(set) = hosts.fold(denied.iter().copied()) else { return Ok(()) };
        let as_whom = if scope.allows_as_some_user(ability, &denied) {
            format!(" as {}", run_as.as_deref().unwrap_or("the agent's own user"))
        } else {
            String::new()
        };
        Err(ApiError::forbidden(format!("{name} lacks the right `{ability}`{as_whom} on {set}")))
    };
    let on_targets = |ability| require(ability, &spec.run_as, targets);
    let on_endpoint =
        |ability, endpoint: &Endpoint| require(ability, &endpoint.user, endpoint.host.as_slice());

    if spec.operation.is_for_upgrade() && scope.visible().is_some() {
        return Err(ApiError::forbidden(format!(
            "{name} lacks the right `admin`, which an upgrade needs"
        )));
    }
    match &spec.operation {
        Operation::Exec(exec) if exec.allow_dangerous => {
            on_targets(Ability::Exec).and(on_targets(Ability::Dangerous))
        }
        Operation::Exec(_) => on_targets(Ability::Exec),
        Operation::Push(push) => {
            on_targets(Ability::Push).and(on_endpoint(Ability::Pull, &push.from))
        }
        Operation::Pull(pull) => {
            on_targets(Ability::Pull).and(on_endpoint(Ability::Push, &pull.to))
        }
        // A ping needs only that its hosts can be seen.
        Operation::Ping | Operation::Upgrade(_) | Operation::Unknown => Ok(()),
    }
}

/// Checks a job's waiting hosts against the rights that its submitter has now, which `scope` has.
pub(crate) fn recheck_rights(hosts: &Hosts, scope: &Scope, job: &Job) -> Result<(), ApiError> {
    let spec = cbor::try_decode(job.spec()).map_err(ApiError::internal)?;
    let waiting =
        Vec::from_iter(job.rollout().waiting().filter(|&host| hosts.registry.is_enrolled(host)));
    check_rights(hosts, &job.record().user, scope, &spec, &waiting)
}

/// Each job that has not ended counts as many tasks as it could run at once.
pub(crate) fn check_quota(jobs: &Jobs, user: &UserRecord, new_tasks: u32) -> Result<(), ApiError> {
    let Some(most) = user.limits.max_tasks else { return Ok(()) };
    let taken: u32 = jobs.of_user(&user.name).map(Job::max_tasks).sum();
    let advice = match most.saturating_sub(taken) {
        room if new_tasks <= room => return Ok(()),
        0 => "wait for a job to end".into(),
        room => format!("give -f {room}"),
    };
    let unit = if most == 1 { "host" } else { "hosts" };
    Err(ApiError::over_quota(format!(
        "{} may run on {most} {unit} at once, and this would make {}; {advice}",
        user.name,
        taken + new_tasks
    )))
}

/// Returns the warnings of the rules that match and do not block.
pub(super) fn check_dangers(env: &JobEnv, operation: &Operation) -> Result<Vec<String>, ApiError> {
    let Operation::Exec(exec) = operation else { return Ok(Vec::new()) };
    let script = match &exec.program {
        Program::Script(script, _) => {
            read_file(&*env.cx.store, (*script.blake3).into(), 0, MAX_SCRIPT_BYTES)?
        }
        Program::Shell(_) | Program::Argv(_) => Vec::new(),
    };
    let matches = env.access.rules.dangerous().check(&CommandText::of(&exec.program, &script));
    match matches.iter().find(|it| it.action == RuleAction::Block && !exec.allow_dangerous) {
        Some(blocked) => Err(ApiError::new(
            ProblemCode::DangerousCommand,
            format!("{blocked}; if it is meant, give --allow-dangerous"),
        )),
        None => Ok(matches.iter().map(ToString::to_string).collect()),
    }
}
