use covey_access::Ability;
use covey_api_types::{GrantRequest, Rules};
use covey_report::{Outcome, ProblemCode, StepStatus};
use covey_types::JobId;

use crate::api::JobControl;
use crate::api::Proposal;
use crate::api::request::{ControlJob, ShowJob};
use crate::submit::retry_request;
use crate::testing::{TestFleet, admin, exec, flow, host};

const TWO_STEPS: &str = "exec -w web1 -- first\nexec -w web1 -- second\n";

/// Returns the one job that the first host has been granted.
fn granted(fleet: &mut TestFleet) -> JobId {
    let [job] = fleet.take_grants(host(1))[..] else { panic!("the host was not granted one job") };
    job
}

fn outcome(fleet: &TestFleet, flow: JobId) -> Option<StepStatus> {
    fleet.record(flow).flow_outcome.map(|outcome| outcome.flow)
}

#[test]
fn each_step_starts_once_whenever_the_leader_changes() {
    let mut fleet = TestFleet::with_hosts(1);
    let id = fleet.submit(flow(TWO_STEPS));
    let mut steps = Vec::new();
    for _ in 0..2 {
        fleet.change_leader();
        fleet.connect(host(1));
        let step = granted(&mut fleet);
        fleet.finish(host(1), step, Outcome::ok());
        steps.push(fleet.record(step).description);
    }
    assert!(steps[0].contains("first") && steps[1].contains("second"), "{steps:?}");
    assert_eq!(outcome(&fleet, id), Some(StepStatus::Ok));
    assert_eq!(fleet.master.subsystems().flows.len(), 0);
}

#[test]
fn a_step_has_the_rights_that_its_user_has_when_it_starts() {
    let mut fleet = TestFleet::with_hosts(2);
    let ann = fleet.add_user("ann", "*", [Ability::Exec]);
    let id = fleet.submit_as(&ann, flow(TWO_STEPS)).unwrap().id.unwrap();
    let first = granted(&mut fleet);
    fleet.grant("ann", "web2", [Ability::Exec]);
    fleet.finish(host(1), first, Outcome::ok());
    assert_eq!(fleet.take_grants(host(1)), []);
    assert_eq!(outcome(&fleet, id), Some(StepStatus::Failed));
}

#[test]
fn a_step_waits_for_room_in_its_users_quota() {
    let mut fleet = TestFleet::with_hosts(2);
    let ann = fleet.add_user("ann", "*", [Ability::Exec]);
    fleet.change(Proposal::Grant {
        user: "ann".into(),
        request: GrantRequest { max_tasks: Some(1), ..GrantRequest::default() },
    });
    let other = fleet.submit_as(&ann, exec("web2")).unwrap().id.unwrap();
    fleet.submit_as(&ann, flow(TWO_STEPS)).unwrap();
    fleet.advance(1000);
    assert_eq!(fleet.take_grants(host(1)), []);
    fleet.finish(host(2), other, Outcome::ok());
    fleet.advance(1000);
    granted(&mut fleet);
}

#[test]
fn small_steps_count_together_towards_an_approval() {
    let mut fleet = TestFleet::with_hosts(2);
    fleet.change(Proposal::Rules(Rules { approve_above: Some(1), ..Rules::default() }));
    let answer = fleet.submit_as(&admin(), flow("exec -w web1 -- a\nexec -w web2 -- b\n")).unwrap();
    assert!(answer.awaits_approval);
    fleet.advance(60_000);
    assert_eq!(fleet.take_grants(host(1)), []);
}

#[test]
fn a_confirm_lasts_across_leaders_until_it_is_continued() {
    let mut fleet = TestFleet::with_hosts(1);
    let id = fleet.submit(flow("confirm go\nexec -w web1 -- a\n"));
    fleet.change_leader();
    fleet.connect(host(1));
    assert!(fleet.ask(ShowJob { job: id }).unwrap().pause.is_some());
    assert_eq!(fleet.take_grants(host(1)), []);
    go_on(&mut fleet, id, None).unwrap();
    granted(&mut fleet);
}

fn go_on(fleet: &mut TestFleet, job: JobId, pause: Option<&str>) -> Result<(), ProblemCode> {
    let control = JobControl::Continue { pause: pause.map(Into::into) };
    fleet.ask(ControlJob { caller: admin(), job, control }).map(drop).map_err(|it| it.code())
}

#[test]
fn a_repeated_continue_passes_no_second_gate_even_under_a_new_leader() {
    let mut fleet = TestFleet::with_hosts(1);
    let id = fleet.submit(flow("confirm one\nconfirm two\nexec -w web1 -- a\n"));
    let pause = |fleet: &mut TestFleet| fleet.ask(ShowJob { job: id }).unwrap().pause.unwrap();
    let first = pause(&mut fleet);
    go_on(&mut fleet, id, Some(&first)).unwrap();
    let second = pause(&mut fleet);
    fleet.change_leader();
    fleet.connect(host(1));
    for repeat in [Some(&*first), None] {
        assert_eq!(go_on(&mut fleet, id, repeat), Err(ProblemCode::Conflict));
    }
    assert_eq!(fleet.take_grants(host(1)), []);
    go_on(&mut fleet, id, Some(&second)).unwrap();
    granted(&mut fleet);
}

#[test]
fn a_failed_flow_is_resumed_once_and_from_the_step_that_failed() {
    let mut fleet = TestFleet::with_hosts(1);
    let id = fleet.submit(flow(TWO_STEPS));
    for outcome in [Outcome::ok(), Outcome::failed("no")] {
        let step = granted(&mut fleet);
        fleet.finish(host(1), step, outcome);
    }
    let retry = retry_request(&fleet.store, &admin(), id, Default::default()).unwrap();
    fleet.submit(retry.clone());
    let step = granted(&mut fleet);
    assert!(fleet.record(step).description.contains("second"));
    assert_eq!(fleet.submit_as(&admin(), retry).unwrap_err().code(), ProblemCode::Conflict);
}
