use covey_api_types::{RunStatus, ScheduleRequest};
use covey_report::Outcome;

use crate::api::request::{AddSchedule, ListAlerts, PauseSchedule, ShowSchedule};
use crate::testing::{TestFleet, admin, flow, host};

const HOUR_MS: u64 = 3_600_000;

/// The fleet's clock starts at a full hour, so the first run is an hour away.
fn with_hourly_schedule() -> TestFleet {
    let mut fleet = TestFleet::with_hosts(1);
    let job = flow("exec -w web1 --lost-after 9h -- a\n");
    let request = ScheduleRequest {
        name: "s".into(),
        cron: "0 * * * *".into(),
        tz: None,
        grace_seconds: None,
        replace: false,
        job,
    };
    fleet.ask(AddSchedule { caller: admin(), request }).unwrap();
    fleet
}

/// Returns the statuses of the runs, newest first.
fn runs(fleet: &mut TestFleet) -> Vec<RunStatus> {
    fleet
        .ask(ShowSchedule { caller: admin(), name: "s".into() })
        .unwrap()
        .runs
        .iter()
        .map(|run| run.status)
        .collect()
}

#[test]
fn a_time_runs_once_even_if_the_leader_changes_or_the_clock_goes_back() {
    let mut fleet = with_hourly_schedule();
    fleet.advance(HOUR_MS);
    let [step] = fleet.take_grants(host(1))[..] else { panic!("the host was not granted one job") };
    fleet.finish(host(1), step, Outcome::ok());
    fleet.change_leader();
    fleet.connect(host(1));
    fleet.now.wall = fleet.now.wall.minus_ms(10_000);
    fleet.advance(20_000);
    assert_eq!(runs(&mut fleet), [RunStatus::Ok]);
}

#[test]
fn a_run_that_overruns_makes_the_next_a_missed_one_with_an_alert() {
    let mut fleet = with_hourly_schedule();
    fleet.advance(2 * HOUR_MS);
    assert_eq!(runs(&mut fleet), [RunStatus::Missed, RunStatus::Running]);
    assert!(fleet.ask(ListAlerts { caller: admin() }).unwrap()[0].detail.contains("has not ended"));
}

#[test]
fn a_time_without_a_leader_is_missed_and_one_during_a_pause_is_not() {
    let mut fleet = with_hourly_schedule();
    for is_paused in [true, false] {
        fleet.ask(PauseSchedule { caller: admin(), name: "s".into(), is_paused }).unwrap();
        fleet.now = fleet.now.plus_ms(HOUR_MS + HOUR_MS / 4);
    }
    fleet.change_leader();
    assert_eq!(runs(&mut fleet), [RunStatus::Missed]);
}
