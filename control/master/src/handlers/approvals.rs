//! A second person approves or rejects a job, a flow or a change.

use covey_access::{Ability, Scope};
use covey_api_types::Pending;
use covey_report::Reason;
use covey_rollout::StopReason;
use covey_types::JobId;

use super::changes;
use crate::api::Proposal;
use crate::api::request::Approve;
use crate::api::{AuditAction, Caller, PendingApproval};
use crate::context::Context;
use crate::error::ApiError;
use crate::queries::find_pending;
use crate::store::ProposalRecord;
use crate::submit::recheck_rights;
use crate::subsystems::Subsystems;

pub(super) fn approve(
    state: &mut Subsystems,
    cx: &mut Context,
    request: Approve,
) -> Result<PendingApproval, ApiError> {
    let Approve { caller, id, topology } = request;
    let caller = state.access.users.refreshed(&caller)?;
    let found = find_pending(state, cx, &caller, id)?;
    let author = &found.pending.user;
    if author == caller.name() {
        return Err(ApiError::forbidden(format!("{id} is your own, and needs a second person")));
    }
    if found.pending.input.as_ref().is_some_and(|input| input.open) {
        return Err(ApiError::conflict(format!(
            "the piped input of job {id} has not ended, so no one can see all that it would do; \
             if it has none, {author} can submit it again with -n"
        )));
    }

    if let Some(ProposalRecord { change, .. }) = state.proposals.remove(cx, id) {
        let proposal = Proposal::from(change);
        if !matches!(proposal, Proposal::Workload(_))
            && !state.access.users.active(author)?.can(Ability::Admin)
        {
            return Err(ApiError::conflict(format!("{author} is no longer an admin")));
        }
        cx.audit(caller.name(), AuditAction::Approve, Some(id), &format!("a change by {author}"));
        let made = match &proposal {
            Proposal::Workload(change) => {
                super::workloads::make_approved(state, cx, author, change)
            }
            _ => changes::make(state, cx, author, &proposal, topology).map(drop),
        };
        if let Err(error) = made {
            cx.audit(
                author,
                AuditAction::Refusal,
                Some(id),
                &format!("the change could not be made: {error}"),
            );
            return Err(error);
        }
        return Ok(found);
    }

    // A job that has waited may have outlived its submitter's rights. A flow's are checked at each step.
    if let Some(job) = state.jobs.get(id) {
        let user = state.access.users.active(author)?;
        recheck_rights(
            &state.hosts,
            &Scope::new(&user.rights, state.hosts.registry.inventory()),
            job,
        )?;
    }
    cx.audit(caller.name(), AuditAction::Approve, Some(id), &format!("a job of {author}"));
    state.jobs.approve(cx, &state.hosts, id, caller.name());
    state.flows.approve(cx, id, caller.name());
    Ok(found)
}

/// Its author may withdraw a request, and whoever could approve it may turn it down.
pub(super) fn reject(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    id: JobId,
) -> Result<Pending, ApiError> {
    let pending = find_pending(state, cx, caller, id)?.pending;
    cx.audit(
        caller.name(),
        AuditAction::Reject,
        Some(id),
        &format!("what {} asked for", pending.user),
    );
    let error = format!("rejected by {}", caller.name());
    state.proposals.remove(cx, id);
    let reason = StopReason { discard: true, ..StopReason::cancelled(Reason::Rejected, error) };
    state.flows.reject(cx, id, reason.clone());
    state.jobs.stop(cx, &state.hosts, id, reason);
    Ok(pending)
}

#[cfg(test)]
mod tests {
    use covey_access::Ability;
    use covey_api_types::{GrantRequest, Group, Rules};
    use covey_report::{ProblemCode, Status};

    use super::*;
    use crate::api::Proposal;
    use crate::api::request::{ListGroups, Propose, Reject};
    use crate::testing::{TestFleet, admin, exec, host};

    fn approve(fleet: &mut TestFleet, caller: &Caller, id: JobId) -> Result<(), ProblemCode> {
        fleet
            .ask(Approve { caller: caller.clone(), id, topology: None })
            .map(drop)
            .map_err(|error| error.code())
    }

    #[test]
    fn a_large_job_waits_for_another_user_also_across_leaders() {
        let mut fleet = TestFleet::with_hosts(2);
        let ann = fleet.add_user("ann", "web[1-2]", [Ability::Approve]);
        fleet.change(Proposal::Rules(Rules { approve_above: Some(1), ..Rules::default() }));
        let id = fleet.submit(exec("web[1-2]"));
        fleet.change_leader();
        fleet.connect(host(1));
        assert_eq!(approve(&mut fleet, &admin(), id), Err(ProblemCode::Forbidden));
        assert_eq!(fleet.take_grants(host(1)), []);
        assert_eq!(approve(&mut fleet, &ann, id), Ok(()));
        assert_eq!(fleet.take_grants(host(1)), [id]);
        assert_eq!(approve(&mut fleet, &ann, id), Err(ProblemCode::NotFound));
    }

    #[test]
    fn an_approver_needs_every_host_and_a_rejected_job_runs_nowhere() {
        let mut fleet = TestFleet::with_hosts(2);
        let ann = fleet.add_user("ann", "web1", [Ability::Approve]);
        fleet.change(Proposal::Rules(Rules { approve_above: Some(1), ..Rules::default() }));
        let id = fleet.submit(exec("web[1-2]"));
        assert_eq!(approve(&mut fleet, &ann, id), Err(ProblemCode::NotFound));
        fleet.ask(Reject { caller: admin(), id }).unwrap();
        assert_eq!(fleet.results(id), [(Status::Skipped, Some(Reason::Rejected)); 2]);
        assert_eq!(fleet.take_grants(host(1)), []);
    }

    #[test]
    fn a_change_is_checked_at_once_and_made_only_when_approved() {
        let mut fleet = TestFleet::with_hosts(1);
        let ann = fleet.add_user("ann", "*", [Ability::Approve]);
        fleet.change(Proposal::Rules(Rules { approve_changes: true, ..Rules::default() }));
        let mut propose = |proposal| {
            fleet.ask(Propose { caller: admin(), proposal, topology: None }).unwrap_err()
        };
        let to_no_one = Proposal::Grant { user: "bob".into(), request: GrantRequest::default() };
        assert_eq!(propose(to_no_one).code(), ProblemCode::NotFound);
        let id = propose(Proposal::Group(Group { name: "g".into(), hosts: "web1".into() }))
            .pending()
            .unwrap();
        assert_eq!(fleet.ask(ListGroups { caller: admin() }).unwrap().len(), 0);
        assert_eq!(approve(&mut fleet, &ann, id), Ok(()));
        assert_eq!(fleet.ask(ListGroups { caller: admin() }).unwrap().len(), 1);
    }
}
