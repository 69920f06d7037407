//! Whether a user has the rights for a job, on its targets and on a transfer's endpoint.

use covey_access::{Ability, Scope};
use covey_spec::{Endpoint, JobKind, JobSpec, Operation, WriteOptions};
use covey_types::{HostId, cbor};

use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::jobs::Job;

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
        Operation::Exec(exec) => {
            on_targets(if exec.terminal.is_some() { Ability::Shell } else { Ability::Exec })?;
            if exec.allow_dangerous { on_targets(Ability::Dangerous) } else { Ok(()) }
        }
        Operation::Push(push) => {
            match &push.write_options {
                // The diff shows what the hosts' files hold.
                WriteOptions { diff: true, verify: true, .. } => on_targets(Ability::Pull)?,
                WriteOptions { diff: true, .. } => {
                    on_targets(Ability::Push).and(on_targets(Ability::Pull))?
                }
                WriteOptions { verify: true, .. } => {
                    on_targets(Ability::Push).or(on_targets(Ability::Pull))?
                }
                _ => on_targets(Ability::Push)?,
            }
            let on_source = |ability| on_endpoint(ability, &push.from);
            match &push.producer {
                Some(exec) if exec.allow_dangerous => {
                    on_source(Ability::Exec).and(on_source(Ability::Dangerous))
                }
                Some(_) => on_source(Ability::Exec),
                None => on_source(Ability::Pull),
            }
        }
        Operation::Pull(pull) => {
            on_targets(Ability::Pull).and(on_endpoint(Ability::Push, &pull.to))
        }
        // A ping needs only that its hosts can be seen.
        Operation::Ping | Operation::Upgrade(_) | Operation::Unknown => Ok(()),
    }
}

/// Checks a job's waiting hosts, and that of a shell which is open, against the rights that its submitter has now, which `scope` has.
pub(crate) fn recheck_rights(hosts: &Hosts, scope: &Scope, job: &Job) -> Result<(), ApiError> {
    let spec = cbor::try_decode(job.spec()).map_err(ApiError::internal)?;
    let open_shells = job.rollout().running().filter(|_| job.record().kind == JobKind::Shell);
    let waiting = Vec::from_iter(
        job.rollout().waiting().chain(open_shells).filter(|&host| hosts.registry.is_enrolled(host)),
    );
    check_rights(hosts, &job.record().user, scope, &spec, &waiting)
}
