//! Checks a change of a workload, as a job is checked, and makes it.

use std::collections::BTreeSet;

use covey_access::{Ability, is_user_name};
use covey_api_types::{DeployRequest, Deployed, WorkloadInfo, WorkloadState};
use covey_hosts::Selection;
use covey_report::ProblemCode;
use covey_spec::{Program, shorten};
use covey_types::HostId;
use covey_workload::{
    Difference, Kind, MAX_COUNT, Mistake, ParsedFile, TaskSpec, WorkloadSpec, parse_file,
};

use crate::api::{AuditAction, Caller, WorkloadControl};
use crate::error::ApiError;
use crate::hosts::{Selector, Viewer, is_changing_fact};
use crate::store::{
    AuditedHosts, NewVersion, Reruns, VersionOutcome, VersionRecord, WorkloadChange,
};
use crate::submit::{JobEnv, check_program};
use crate::workloads::{Workload, WorkloadView};

const MAX_WORKLOADS_EACH: usize = 2000;

/// A change that may be made.
pub(crate) struct Checked {
    pub(crate) answer: Deployed,
    /// The hosts on which it may start or stop something.
    pub(crate) hosts: Vec<HostId>,
    pub(crate) needs_approval: bool,
}

/// The version that a file stands for. Each tag is resolved now.
pub(crate) fn read(
    env: &mut JobEnv,
    caller: &Caller,
    request: &DeployRequest,
) -> Result<WorkloadChange, ApiError> {
    let ParsedFile { mut spec, lines } = parse(request)?;
    let viewer = Viewer::new(caller, &env.hosts.registry);
    let mut errors = Vec::new();
    let mut refuse = |key: &str, error: ApiError| {
        errors.push(error.at(format_args!(
            "{}:{}: {key}",
            name_of(request),
            lines.get(key).unwrap_or(&1)
        )))
    };
    if let Err(error) = select(env, &viewer, &spec) {
        refuse("hosts", error);
    }
    if let Some(filter) = spec.constraints.filters.iter().find(|it| is_changing_fact(it)) {
        refuse(
            "where",
            ApiError::invalid(format!(
                "{filter} keeps changing, and so cannot say where a workload runs; ask for `cpus` or `memory`"
            )),
        );
    }
    if let Some(user) = spec.instance.user.as_ref().filter(|user| !is_user_name(user)) {
        refuse("user", ApiError::invalid(format!("{user:?} is not a user name")));
    }
    for (name, task) in &mut spec.instance.tasks {
        let root = task.sandbox.as_mut().and_then(|it| it.root.as_mut());
        for (key, reference) in [("artifact", task.artifact.as_mut()), ("root", root)] {
            let Some(reference) = reference else { continue };
            match env.artifacts.catalog.find(&caller.user, reference) {
                Ok(record) if key == "root" && !record.is_folder() => {
                    refuse(
                        &format!("task.{name}.root"),
                        ApiError::invalid(format!(
                            "{reference} is a file, and a root is a folder or an image"
                        )),
                    );
                }
                Ok(record) => *reference = record.reference(),
                Err(error) => refuse(&format!("task.{name}.{key}"), error),
            }
        }
        if let Err(error) = env.access.secrets.check(caller.name(), &task.secrets) {
            refuse(&format!("task.{name}.secrets"), error);
        }
    }
    match reservation_of(env, caller, &spec) {
        Ok(Some(reservation)) => spec.instance.priority = reservation.instance.priority,
        Ok(None) => {}
        Err(error) => refuse("inside", error),
    }
    if let Some(error) = errors.into_iter().reduce(|all, next| all.followed_by(&next)) {
        return Err(error);
    }
    spec.instance.user =
        spec.instance.user.or_else(|| viewer.scope.default_user(Ability::Deploy).map(Into::into));
    let follows = env.workloads.catalog.named(&spec.name).map(|it| it.record().current);
    Ok(WorkloadChange::Version(
        NewVersion {
            spec,
            cause: "deploy".into(),
            allow_dangerous: request.allow_dangerous,
            restarts: request.restart,
            reruns: None,
            deployer: None,
            follows,
        }
        .into(),
    ))
}

pub(crate) fn parse(request: &DeployRequest) -> Result<ParsedFile, ApiError> {
    let explain = |Mistake { line, message }| format!("{}:{line}: {message}", name_of(request));
    parse_file(&request.file, &request.params).map_err(|mistakes| {
        ApiError::invalid(Vec::from_iter(mistakes.into_iter().map(explain)).join("\n"))
    })
}

pub(crate) fn change_for(
    workload: &Workload,
    control: WorkloadControl,
) -> Result<WorkloadChange, ApiError> {
    let (name, current) = (workload.record().name.clone(), &workload.current().record);
    let like = |old: &VersionRecord, cause: String| NewVersion {
        spec: old.spec.clone(),
        cause,
        allow_dangerous: old.allow_dangerous,
        restarts: false,
        reruns: None,
        deployer: Some(old.deployer.clone()),
        follows: Some(current.number),
    };
    let is_batch = current.spec.kind == Kind::Batch;
    let new = match control {
        WorkloadControl::Stop => return Ok(WorkloadChange::Stop { name }),
        WorkloadControl::Retry if !is_batch => {
            return Err(ApiError::invalid(format!(
                "{name} is no batch; `covey workload restart` replaces its instances"
            )));
        }
        WorkloadControl::Retry if workload.state() == WorkloadState::Finished => {
            return Err(ApiError::conflict(format!(
                "no index of {name} has failed; `covey workload restart` runs them all again"
            )));
        }
        WorkloadControl::Retry => {
            NewVersion { reruns: Some(Reruns::Failed), ..like(current, "retry".into()) }
        }
        WorkloadControl::Restart(Some(index))
            if is_batch && index < current.spec.count && !workload.record().is_stopped =>
        {
            NewVersion {
                reruns: Some(Reruns::Index(index)),
                ..like(current, format!("restart of the index {index}"))
            }
        }
        WorkloadControl::Restart(Some(index)) => {
            return Ok(WorkloadChange::RestartInstance { name, index });
        }
        WorkloadControl::Restart(None) => {
            NewVersion { restarts: true, ..like(current, "restart".into()) }
        }
        _ if workload.record().is_stopped => {
            return Err(ApiError::conflict(format!(
                "{name} is stopped; deploy or restart it first"
            )));
        }
        WorkloadControl::Scale(_) if current.spec.kind == Kind::System => {
            return Err(ApiError::invalid(format!(
                "{name} is a system workload, and has one instance on each host"
            )));
        }
        WorkloadControl::Scale(count @ 0..=MAX_COUNT) => NewVersion {
            spec: WorkloadSpec { count, ..current.spec.clone() },
            ..like(current, format!("scale to {count}"))
        },
        WorkloadControl::Scale(_) => {
            return Err(ApiError::invalid(format!("a workload can have {MAX_COUNT} instances")));
        }
        WorkloadControl::Rollback(number) => {
            let earlier = || {
                workload.versions().rev().map(|it| &it.record).filter(|it| {
                    it.number < current.number && it.outcome == VersionOutcome::Healthy
                })
            };
            let found = match number {
                Some(number) => workload.version(number).map(|it| &it.record),
                None => earlier()
                    .find(|it| it.spec.instance != current.spec.instance)
                    .or(earlier().find(|it| it.spec != current.spec)),
            };
            let which = number.map_or("earlier version that was healthy".into(), |number| {
                format!("version {number}")
            });
            let old = found.ok_or_else(|| {
                ApiError::not_found(format!(
                    "{name} has no {which}; see `covey workload history {name}`"
                ))
            })?;
            like(old, format!("rollback to {}", old.number))
        }
    };
    Ok(WorkloadChange::Version(new.into()))
}

/// A dry run's answer also says where the instances would go.
pub(crate) fn check(
    env: &mut JobEnv,
    caller: &Caller,
    change: &WorkloadChange,
    is_dry_run: bool,
) -> Result<Checked, ApiError> {
    let name = change.name();
    if !caller.user.can(Ability::Deploy) {
        return Err(ApiError::forbidden(format!("{} lacks the right `deploy`", caller.name())));
    }
    let known =
        env.workloads.catalog.named(name).map(|it| (it.record().clone(), it.spec().clone()));
    if let Some((record, _)) = known.as_ref().filter(|(record, _)| !caller.owns(&record.owner)) {
        return Err(ApiError::forbidden(format!(
            "the name {name} belongs to {}, who deployed it first",
            record.owner
        )));
    }
    let view = WorkloadView { hosts: env.hosts, access: env.access, artifacts: env.artifacts };
    let running_on = known
        .as_ref()
        .map(|(record, _)| env.workloads.described(view, record.id).hosts())
        .unwrap_or_default();
    let (answer, hosts, count) = match (change, known) {
        (WorkloadChange::Version(new), known) => {
            if new.follows != known.as_ref().map(|(record, _)| record.current) {
                return Err(ApiError::conflict(format!(
                    "{name} has changed since this was asked for; ask again"
                )));
            }
            if let Some((_, old)) = known.as_ref().filter(|(_, old)| old.kind != new.spec.kind) {
                return Err(ApiError::conflict(format!(
                    "{name} is of the kind {}; to change that, stop it and remove it first",
                    old.kind
                )));
            }
            if known.as_ref().is_some_and(|(_, old)| gives_up_room(old, &new.spec)) {
                check_is_unused(env, name, "shrink or change its priority")?;
            }
            let (answer, hosts) = check_version(env, caller, new, is_dry_run)?;
            let has_other_hosts = known.is_some_and(|(_, old)| {
                old.constraints.selection() != new.spec.constraints.selection()
            });
            if hosts.is_empty() && has_other_hosts && !running_on.is_empty() {
                return Err(ApiError::invalid(format!(
                    "no host is in `hosts` and passes `where`, and {name} is running; to end it, use `covey workload stop {name}`"
                )));
            }
            // Hosts may come later, so a service counts as having one for each instance.
            let count =
                if new.spec.kind == Kind::System { hosts.len() } else { new.spec.count as usize };
            (answer, hosts, count.max(running_on.len()))
        }
        (_, None) => return Err(ApiError::not_found(format!("there is no workload named {name}"))),
        (WorkloadChange::Stop { .. }, Some((record, spec))) => {
            check_is_unused(env, name, "be stopped")?;
            let changed = !record.is_stopped && record.ended_at.is_none();
            (
                Deployed {
                    name: name.into(),
                    kind: spec.kind,
                    version: record.current,
                    changed,
                    ..Deployed::default()
                },
                Vec::new(),
                running_on.len(),
            )
        }
        (&WorkloadChange::RestartInstance { index, .. }, Some((record, spec))) => {
            if !env.workloads.described(view, record.id).has_instance(index) {
                return Err(ApiError::not_found(format!(
                    "{name} has no instance {index} on any host; see `covey workload show {name}`"
                )));
            }
            (
                Deployed {
                    name: name.into(),
                    kind: spec.kind,
                    version: record.current,
                    changed: true,
                    restarts: true,
                    ..Deployed::default()
                },
                Vec::new(),
                1,
            )
        }
    };
    let needs_approval =
        answer.changed && (caller.user.limits.needs_approval || env.access.rules.is_large(count));
    Ok(Checked {
        answer,
        hosts: BTreeSet::from_iter(hosts.into_iter().chain(running_on)).into_iter().collect(),
        needs_approval,
    })
}

pub(crate) fn apply(
    env: &mut JobEnv,
    caller: &Caller,
    change: &WorkloadChange,
    Checked { answer, hosts, .. }: Checked,
) -> Deployed {
    let view = WorkloadView { hosts: env.hosts, access: env.access, artifacts: env.artifacts };
    let (name, id) =
        (change.name(), env.workloads.catalog.named(change.name()).map(|it| it.record().id));
    let detail = match (change, id) {
        (WorkloadChange::Version(new), _) if answer.changed => {
            env.workloads.deploy(env.cx, view, caller.name(), new);
            let differences = audited_differences(&answer);
            format!("{}: version {} of the workload {name}{differences}", new.cause, answer.version)
        }
        (&WorkloadChange::RestartInstance { index, .. }, Some(id)) => {
            env.workloads.restart_instance(env.cx, view, id, index);
            format!("restarted the instance {name}/{index}")
        }
        (WorkloadChange::Stop { .. }, Some(_)) if answer.changed => {
            stop(env, caller.name(), name);
            return answer;
        }
        _ => {
            id.into_iter().for_each(|id| env.workloads.expect_health(env.cx, view, id));
            return answer;
        }
    };
    env.cx.audit_about(
        Some(AuditedHosts::new(hosts)),
        caller.name(),
        AuditAction::Change,
        None,
        &detail,
    );
    answer
}

/// Stops a workload in a user's name, with no check of that user's rights.
pub(crate) fn stop(env: &mut JobEnv, user: &str, name: &str) {
    let view = WorkloadView { hosts: env.hosts, access: env.access, artifacts: env.artifacts };
    let Some(id) = env.workloads.catalog.named(name).map(|it| it.record().id) else { return };
    let hosts = AuditedHosts::new(env.workloads.described(view, id).hosts());
    env.workloads.stop(env.cx, view, id);
    let detail = format!("stopped the workload {name}");
    env.cx.audit_about(Some(hosts), user, AuditAction::Change, None, &detail);
}

/// The audit log is kept for good, so it has only the names of variables.
pub(crate) fn audited_differences(answer: &Deployed) -> String {
    let describe = |it: &Difference| match it.key.split('.').nth(2) {
        Some("env") => format!("; ~ {}", it.key),
        _ => format!("; {it}"),
    };
    answer.differences.iter().map(describe).collect()
}

pub(crate) fn check_is_removable(workload: &Workload) -> Result<(), ApiError> {
    let WorkloadInfo { name, kind, state, unconfirmed, .. } = workload.describe();
    match state {
        WorkloadState::Stopped | WorkloadState::Finished => Ok(()),
        WorkloadState::Failed if kind == Kind::Batch => Ok(()),
        WorkloadState::Stopping if unconfirmed > 0 => Ok(()),
        state => Err(ApiError::conflict(format!(
            "{name} is {state}; first run `covey workload stop {name}`"
        ))),
    }
}

/// The hosts of the spec's set that the viewer can see. A name that no host has is a mistake, and a set that has no hosts yet is none.
pub(crate) fn select(
    env: &mut JobEnv,
    viewer: &Viewer,
    spec: &WorkloadSpec,
) -> Result<Vec<HostId>, ApiError> {
    let mut hosts = match Selector::new(env.cx, &env.hosts.registry)
        .select(viewer, &Selection::of(&spec.constraints.hosts))
    {
        Err(error) if error.code() == ProblemCode::NoHosts => Vec::new(),
        selected => selected?,
    };
    let members = env.hosts.registry.inventory().members(&spec.constraints.selection())?;
    hosts.retain(|host| members.contains(host));
    Ok(hosts)
}

fn check_version(
    env: &mut JobEnv,
    caller: &Caller,
    new: &NewVersion,
    is_dry_run: bool,
) -> Result<(Deployed, Vec<HostId>), ApiError> {
    let (spec, viewer) = (&new.spec, Viewer::new(caller, &env.hosts.registry));
    let is_new = env.workloads.catalog.named(&spec.name).is_none();
    if is_new
        && env.workloads.catalog.iter().filter(|it| it.record().owner == caller.name()).count()
            >= MAX_WORKLOADS_EACH
    {
        return Err(ApiError::over_quota(format!(
            "a user can have {MAX_WORKLOADS_EACH} workloads"
        )));
    }
    let mut hosts =
        Vec::from_iter(env.hosts.registry.inventory().members(&spec.constraints.selection())?);
    hosts.retain(|host| viewer.scope.visible().is_none_or(|it| it.contains(host)));
    let user = spec.instance.user.as_deref();
    for ability in
        [Ability::Deploy].into_iter().chain(new.allow_dangerous.then_some(Ability::Dangerous))
    {
        let denied = env.hosts.fold(viewer.scope.denied_hosts(ability, user, &hosts));
        if denied.is_some() || !caller.user.can(ability) {
            let place = denied.map(|set| format!(" on {}", shorten(&set))).unwrap_or_default();
            return Err(ApiError::forbidden(format!(
                "{} lacks the right `{ability}` as {}{place}",
                caller.name(),
                user.unwrap_or("the agent's own user")
            )));
        }
    }
    spec.instance
        .artifacts()
        .try_for_each(|it| env.artifacts.catalog.find(&caller.user, it).map(drop))?;
    let mut warnings = Vec::new();
    for program in spec.instance.programs() {
        warnings.extend(check_program(env, &program, &[], new.allow_dangerous)?);
    }
    check_order(env, spec)?;
    if reservation_of(env, caller, spec)?
        .is_some_and(|it| it.instance.priority != spec.instance.priority)
    {
        return Err(ApiError::conflict(
            "its reservation has another priority by now; deploy its file again",
        ));
    }
    let has_command = |it: &TaskSpec| it.program != Program::Shell(String::new());
    if spec.kind == Kind::Reservation && spec.instance.tasks.values().any(has_command) {
        warnings.push("a reservation only holds room, so its command is not run".into());
    }
    warnings.extend(warn_of_typos(env, spec, hosts.is_empty()));
    let view = WorkloadView { hosts: env.hosts, access: env.access, artifacts: env.artifacts };
    let is_shown = |host| viewer.scope.visible().is_none_or(|it| it.contains(&host));
    let answer = env.workloads.admission(view, caller.name()).preview(
        env.cx,
        new,
        hosts.len(),
        is_dry_run.then_some(&is_shown),
    )?;
    Ok((Deployed { warnings, ..answer }, hosts))
}

/// Returns the reservation that `inside` names, if an instance can use it.
fn reservation_of<'a>(
    env: &'a JobEnv,
    caller: &Caller,
    spec: &WorkloadSpec,
) -> Result<Option<&'a WorkloadSpec>, ApiError> {
    let Some(name) = &spec.instance.inside else { return Ok(None) };
    let catalog = &env.workloads.catalog;
    let owner = catalog.named(&spec.name).map_or(caller.name(), |it| &it.record().owner);
    let found = catalog
        .named(name)
        .filter(|it| it.spec().kind == Kind::Reservation && it.record().owner == owner);
    let reservation = found
        .ok_or_else(|| ApiError::invalid(format!("{owner} has no reservation named {name}")))?;
    let (wanted, held) = (spec.instance.resources(), reservation.spec().instance.resources());
    if reservation.record().is_stopped {
        Err(ApiError::conflict(format!("the reservation {name} is stopped")))
    } else if reservation.record().update.is_some()
        && reservation.stable().is_some_and(|it| gives_up_room(reservation.spec(), &it.record.spec))
    {
        Err(ApiError::conflict(format!(
            "the reservation {name} has yet to get its new room; see `covey workload why {name}`"
        )))
    } else if !wanted.is_within(&held) {
        Err(ApiError::invalid(format!(
            "an instance asks for {wanted}, and {name} holds {held} on each host"
        )))
    } else {
        Ok(Some(reservation.spec()))
    }
}

fn gives_up_room(old: &WorkloadSpec, new: &WorkloadSpec) -> bool {
    new.count < old.count
        || new.instance.priority != old.instance.priority
        || !old.instance.resources().is_within(&new.instance.resources())
}

/// What is inside a reservation counts against no quota, so it must not outlast the room that does.
fn check_is_unused(env: &JobEnv, name: &str, change: &str) -> Result<(), ApiError> {
    match env.workloads.catalog.inside(name).next() {
        Some(user) => Err(ApiError::conflict(format!(
            "{name} cannot {change} while {} runs inside it",
            user.record().name
        ))),
        None => Ok(()),
    }
}

fn check_order(env: &JobEnv, spec: &WorkloadSpec) -> Result<(), ApiError> {
    let (mut seen, mut unvisited) = (BTreeSet::new(), Vec::from_iter(&spec.after));
    while let Some(name) = unvisited.pop() {
        if *name == spec.name {
            return Err(ApiError::invalid(format!("by `after`, {name} would wait for itself")));
        }
        unvisited.extend(
            env.workloads
                .catalog
                .named(name)
                .filter(|_| seen.insert(name))
                .into_iter()
                .flat_map(|it| &it.spec().after),
        );
    }
    Ok(())
}

fn warn_of_typos(env: &JobEnv, spec: &WorkloadSpec, has_no_hosts: bool) -> Vec<String> {
    let registry = &env.hosts.registry;
    let is_known = |key: &str| {
        registry
            .ids()
            .any(|host| registry.inventory().get(host).is_some_and(|it| it.value(key).is_some()))
    };
    let keys = spec
        .constraints
        .prefer
        .iter()
        .chain(&spec.constraints.spread)
        .filter_map(|it| it.split(['=', '!', '<', '>']).next())
        .map(str::trim);
    let keys = keys
        .filter(|key| !is_known(key))
        .map(|key| format!("no host has a label or fact named {key}"));
    let others = spec
        .after
        .iter()
        .filter(|name| env.workloads.catalog.named(name).is_none())
        .map(|name| format!("there is no workload named {name} yet"));
    keys.chain(others)
        .chain(has_no_hosts.then(|| "no host is in `hosts` and passes `where`".into()))
        .collect()
}

fn name_of(request: &DeployRequest) -> &str {
    request.file_name.as_deref().unwrap_or("the file")
}
