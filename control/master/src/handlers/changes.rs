//! The changes that can alter who may do what, or how jobs travel. Each is checked first, and then either
//! made or kept for a second person.

use covey_access::{Ability, Scope};
use covey_api_types::{Affected, Applied, GrantRequest, TopologyRequest, UserInfo};
use covey_report::ProblemCode;
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_spec::JobKind;
use covey_types::HostId;
use serde_json::{Value, json};

use crate::access::FleetRules;
use crate::api::request::Propose;
use crate::api::{AuditAction, ParsedTopology, Proposal};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector, check_labels};
use crate::store::AuditedHosts;
use crate::store::UserRecord;
use crate::submit::recheck_rights;
use crate::subsystems::Subsystems;
use crate::text::THE_MASTER;

/// A change that has passed its checks, and so cannot fail.
enum Checked {
    User(UserRecord),
    Quotas(UserRecord),
    Labels { hosts: Vec<HostId>, labels: std::collections::BTreeMap<String, String> },
    Group(covey_api_types::Group),
    RemoveGroup(String),
    Topology { text: String, parsed: ParsedTopology },
    Rules(Box<FleetRules>),
}

pub(super) fn propose(
    state: &mut Subsystems,
    cx: &mut Context,
    request: Propose,
) -> Result<Value, ApiError> {
    let Propose { caller, proposal, topology } = request;
    let is_dry_run = matches!(
        proposal,
        Proposal::Grant { request: GrantRequest { dry_run: true, .. }, .. }
            | Proposal::Topology(TopologyRequest { dry_run: true, .. })
    );
    if !is_dry_run && !state.access.rules.get().approve_changes {
        return make(state, cx, caller.name(), &proposal, topology);
    }
    let (_, answer) = check(state, cx, &proposal, topology)?;
    if is_dry_run {
        return Ok(answer);
    }
    let detail = json!(proposal).to_string();
    let id = state.proposals.add(cx, caller.name(), proposal)?;
    cx.audit(caller.name(), AuditAction::Propose, Some(id), &detail);
    Err(ApiError::awaiting_approval(id))
}

/// Makes a change in the name of `actor`, and returns the body that answers it.
pub(super) fn make(
    state: &mut Subsystems,
    cx: &mut Context,
    actor: &str,
    proposal: &Proposal,
    topology: Option<ParsedTopology>,
) -> Result<Value, ApiError> {
    let (checked, answer) = check(state, cx, proposal, topology)?;
    let Hosts { registry, zones, .. } = &mut state.hosts;
    let audit_proposal =
        |cx: &mut Context| cx.audit(actor, AuditAction::Change, None, &json!(proposal).to_string());
    if !matches!(checked, Checked::Labels { .. } | Checked::Rules(_)) {
        registry.note_all_changed();
    }
    match checked {
        Checked::User(user) => {
            cx.audit(actor, AuditAction::User, None, &format!("granted {answer}"));
            state.access.users.save(cx, user);
        }
        Checked::Quotas(user) => {
            audit_proposal(cx);
            state.access.users.save(cx, user);
        }
        Checked::Labels { hosts, labels } => {
            let about = Some(AuditedHosts::new(hosts.iter().copied()));
            cx.audit_about(about, actor, AuditAction::Change, None, &json!(proposal).to_string());
            hosts
                .into_iter()
                .for_each(|host| registry.set_labels(cx, host, &labels, zones.topology()));
        }
        Checked::Group(group) => {
            audit_proposal(cx);
            registry.save_group(cx, group);
        }
        Checked::RemoveGroup(name) => {
            audit_proposal(cx);
            registry.remove_group(cx, &name);
        }
        Checked::Rules(rules) => {
            audit_proposal(cx);
            state.access.rules.replace(cx, *rules);
        }
        Checked::Topology { text, .. } if text == zones.text() => {}
        Checked::Topology { text, parsed } => {
            zones.replace(cx, text, &parsed);
            registry.place_in(zones.topology());
            state.tree_config.begin_settling(cx);
            let detail = format!("topology {}: {}", zones.version(), parsed.changes.join("; "));
            cx.audit(actor, AuditAction::Change, None, &detail);
        }
    }
    hold_unpermitted_jobs(state, cx);
    let mut answer = answer;
    if matches!(proposal, Proposal::Topology(_)) {
        answer["version"] = state.hosts.zones.version().into();
    }
    Ok(answer)
}

/// Also returns the body that answers the change.
fn check(
    state: &mut Subsystems,
    cx: &mut Context,
    proposal: &Proposal,
    topology: Option<ParsedTopology>,
) -> Result<(Checked, Value), ApiError> {
    let registry = &mut state.hosts.registry;
    Ok(match proposal {
        Proposal::Grant { user, request } => {
            let user = state.access.users.with_grant(user, request, registry.inventory())?;
            let answer = json!(UserInfo::from(&user));
            (Checked::User(user), answer)
        }
        Proposal::Quota(request) => {
            let user = state.access.users.with_quota(request)?;
            let answer = json!(state.workloads.describe_quota(&user, request.priority));
            (Checked::Quotas(user), answer)
        }
        Proposal::RemoveQuota { user, priority } => {
            let answer = json!(
                state.workloads.describe_quota(&*state.access.users.active(user)?, *priority)
            );
            (Checked::Quotas(state.access.users.without_quota(user, *priority)?), answer)
        }
        Proposal::Labels(request) => {
            check_labels(&request.labels)?;
            let hosts = Selector::new(cx, registry).select_any(&request.hosts)?;
            let answer = json!(Affected { hosts: hosts.len() });
            (Checked::Labels { hosts, labels: request.labels.clone() }, answer)
        }
        Proposal::Group(group) => {
            let hosts = Selector::try_group(cx, registry, group)?;
            (Checked::Group(group.clone()), json!(Affected { hosts }))
        }
        Proposal::RemoveGroup(name) => {
            (Checked::RemoveGroup(name.clone()), json!(registry.find_group(name)?))
        }
        Proposal::Workload(_) => {
            return Err(ApiError::invalid("a workload is changed by a deploy"));
        }
        Proposal::Rules(rules) => {
            let checked = FleetRules::new(rules.clone(), state.access.users.count_approvers())?;
            (Checked::Rules(checked.into()), json!(rules))
        }
        Proposal::Topology(TopologyRequest { text, .. }) => {
            let current = state.hosts.zones.topology();
            // Another change may have come between the driver's parsing and this one.
            let parsed = match topology.filter(|parsed| parsed.fits(text, current)) {
                Some(parsed) => parsed,
                None => ParsedTopology::new(text, current.clone())?,
            };
            let answer = json!(describe_topology_change(&state.hosts, &parsed));
            (Checked::Topology { text: text.clone(), parsed }, answer)
        }
    })
}

/// The answer has the version that is in force before the change.
fn describe_topology_change(hosts: &Hosts, parsed: &ParsedTopology) -> Applied {
    let zones = parsed.topology.zones();
    let relays = zones.iter().flat_map(|zone| &zone.relays).map(|relay| relay.name.as_str());
    let not_enrolled =
        covey_hosts::fold(relays.filter(|name| hosts.registry.named(name).is_none()));
    let is_moved = |&host: &HostId| {
        let known = hosts.registry.inventory().get(host);
        known.is_some_and(|host| {
            zones[parsed.topology.position_of(&host.name, &host.ips).zone].name != host.zone
        })
    };
    Applied {
        version: hosts.zones.version(),
        changes: parsed.changes.clone(),
        moved: hosts.fold(hosts.network.online().filter(is_moved)),
        not_enrolled: Some(not_enrolled).filter(|set| !set.is_empty()),
    }
}

/// Starts no more hosts of a job whose submitter has lost the right to them, and ends such a shell. An admin loses none.
fn hold_unpermitted_jobs(state: &mut Subsystems, cx: &mut Context) {
    let Subsystems { access, hosts, jobs, .. } = state;
    for user in access
        .users
        .directory()
        .users
        .values()
        .filter(|user| !user.revoked && !user.can(Ability::Admin))
    {
        let mut unstarted = jobs
            .of_user(&user.name)
            .filter(|job| {
                job.record().kind == JobKind::Shell || job.rollout().waiting().next().is_some()
            })
            .peekable();
        if unstarted.peek().is_none() {
            continue;
        }
        let scope = Scope::new(&user.rights, hosts.registry.inventory());
        let refused =
            Vec::from_iter(unstarted.filter_map(|job| {
                Some((job.record().id, recheck_rights(hosts, &scope, job).err()?))
            }));
        for (id, refusal) in
            refused.into_iter().filter(|(_, error)| error.code() == ProblemCode::Forbidden)
        {
            let done = if jobs.get(id).is_some_and(|job| job.record().kind == JobKind::Shell) {
                jobs.stop(cx, hosts, id, StopReason::cancelled(Reason::Revoked, refusal.message()));
                "ended it"
            } else {
                jobs.hold(cx, hosts, id);
                "held it back"
            };
            cx.audit(THE_MASTER, AuditAction::Control, Some(id), &format!("{done}: {refusal}"));
        }
    }
}
