//! Makes every check of a job that does not depend on what else is running.

use covey_access::{Ability, is_user_name};
use covey_hosts::Selection;
use covey_rollout::Timeouts;
use covey_spec::{
    ARTIFACT_SCHEME, JobKind, JobRequest, JobSpec, JobTimeouts, Operation, Pace, SecretsSummary,
    shorten,
};
use covey_types::{HostId, JobId};

use super::{JobEnv, dangerous_commands, operation, rights};
use crate::error::ApiError;
use crate::hosts::{Hosts, Viewer};

/// A request, with the hosts that it would run on.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(crate) id: JobId,
    pub(crate) request: &'a JobRequest,
    pub(crate) hosts: &'a [HostId],
    /// Less than all of `hosts` for a step that runs on each alone, or that picks among them.
    pub(crate) hosts_in_one_job: usize,
    pub(crate) is_step: bool,
}

pub(crate) struct Validated {
    /// The request, with the run-as user that the caller's rights give by default.
    pub(super) request: JobRequest,
    pub(crate) spec: JobSpec,
    pub(crate) warnings: Vec<String>,
    pub(super) pace: Pace,
    pub(super) timeouts: Timeouts,
    /// The most hosts that can be running together.
    pub(crate) max_tasks: u32,
}

pub(crate) fn validate(
    env: &mut JobEnv,
    viewer: &Viewer,
    candidate: Candidate,
) -> Result<Validated, ApiError> {
    let pace = candidate.request.pace()?;
    let max_tasks = pace.fanout.unwrap_or(u32::MAX).min(candidate.hosts_in_one_job as u32);
    let mut request = candidate.request.clone();
    if request.options.run_as.is_none() {
        let default_user =
            ability_to_run_as(&request).and_then(|ability| viewer.scope.default_user(ability));
        let is_verify = request.as_push().is_some_and(|push| push.verify);
        let of_reader = || viewer.scope.default_user(Ability::Pull).filter(|_| is_verify);
        request.options.run_as = default_user.or_else(of_reader).map(Into::into);
    }
    request.check()?;
    let is_put = request.is_put();
    let has_hosts = request.selection != Selection::default();
    if let Some(push) = request.as_push_mut() {
        if let Some(reference) = &push.publish {
            if has_hosts {
                return Err(ApiError::invalid("a put goes to the keepers, and takes no hosts"));
            }
            env.artifacts.catalog.check_may_put(&viewer.caller.user, reference)?;
            env.artifacts.check_copies(env.hosts, push.copies)?;
        }
        // The stored request names the version, so that a retry sends the same whatever the tag names by then.
        if let Some(reference) = push.artifact() {
            let found = env.artifacts.catalog.find(&viewer.caller.user, reference)?;
            push.source = Some(format!("{ARTIFACT_SCHEME}{}:{}", found.name, found.version));
        }
    }
    let operation =
        operation::build(env, viewer, Candidate { request: &request, ..candidate }, max_tasks)?;

    let source_user = request.as_push().and_then(|push| push.source_user.as_ref());
    if let Some(name) =
        request.options.run_as.iter().chain(source_user).find(|name| !is_user_name(name))
    {
        return Err(ApiError::invalid(format!("{name:?} is not a user name")));
    }
    let JobTimeouts { limit_ms, wait_ms, lost_after_ms } = request.timeouts()?;
    let timeouts =
        Timeouts { limit_ms, wait_ms, lost_after_ms, read_only: request.kind() == JobKind::Ping };
    let spec = JobSpec {
        id: candidate.id,
        created_at: env.cx.now.wall,
        utc_offset_seconds: request.options.utc_offset_seconds,
        run_as: request.options.run_as.clone(),
        limit_ms,
        lost_after_ms,
        sealed: request.sealed.clone().filter(|sealed| *sealed != SecretsSummary::default()),
        requires: operation.requirements(),
        operation,
        flow: None,
    };
    rights::check_rights(
        env.hosts,
        viewer.caller.name(),
        &viewer.scope,
        &spec,
        if is_put { &[] } else { candidate.hosts },
    )?;
    let mut warnings = dangerous_commands::check_dangers(env, &spec.operation)?;
    warnings.extend(warn_of_plaintext(env.hosts, &spec.operation, candidate.hosts));
    Ok(Validated { request, spec, warnings, pace, timeouts, max_tasks })
}

/// One old agent takes the encryption from all of a push, which matters if the push passes a relay.
fn warn_of_plaintext(hosts: &Hosts, operation: &Operation, targets: &[HostId]) -> Option<String> {
    let Operation::Push(push) = operation else { return None };
    let ends = || targets.iter().chain(&push.from.host).copied();
    if push.payload_key.is_some()
        || push.for_upgrade
        || ends().all(|host| hosts.position(host).zone == 0)
    {
        return None;
    }
    let set = shorten(&hosts.fold(ends().filter(|&host| hosts.cannot_decrypt(host)))?);
    Some(format!("relays can read this push, since the agents of {set} are too old to decrypt it"))
}

/// The ability whose right gives a job its default user. `None` for a job that runs as the agent does.
fn ability_to_run_as(request: &JobRequest) -> Option<Ability> {
    match request.kind() {
        JobKind::Push if request.as_push().is_some_and(|push| push.for_upgrade) => None,
        JobKind::Ping | JobKind::Flow | JobKind::Upgrade => None,
        JobKind::Exec => Some(Ability::Exec),
        // A shell in an instance has that instance's user.
        JobKind::Shell if request.instance_to_enter().is_some() => None,
        JobKind::Shell => Some(Ability::Shell),
        JobKind::Push => Some(Ability::Push),
        JobKind::Pull => Some(Ability::Pull),
    }
}
