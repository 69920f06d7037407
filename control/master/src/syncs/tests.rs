use covey_api_types::{DrainRequest, SyncRequest, SyncState};
use covey_report::Outcome;
use covey_types::JobId;
use serde_json::{Value, json};

use crate::api::request::{AddSync, DrainHosts, PauseSync, ShowSync, TagArtifact};
use crate::store::SyncTask;
use crate::testing::*;

const HOSTS: u32 = 3;

/// The sync `app` follows the tag `prod`, and every host has version 1.
fn with_sync(pace: &Value) -> TestFleet {
    let mut fleet = TestFleet::with_hosts(HOSTS);
    release(&mut fleet, 1);
    let mut job =
        json!({"kind": "push", "all": true, "source": "artifact://app:prod", "dest": "/srv/app"});
    job.as_object_mut().unwrap().extend(pace.as_object().unwrap().clone());
    let request = SyncRequest {
        name: "app".into(),
        job: request(job),
        then: None,
        allow_dangerous: false,
        every_seconds: None,
    };
    fleet.ask(AddSync { caller: admin(), request }).unwrap();
    for _ in 0..2 * HOSTS {
        run_jobs(&mut fleet, &Outcome::ok());
        resume(&mut fleet);
    }
    assert_eq!(state(&mut fleet), SyncState::Current);
    fleet
}

fn release(fleet: &mut TestFleet, version: u8) {
    fleet.put(version);
    fleet
        .ask(TagArtifact {
            caller: admin(),
            reference: format!("app:{version}"),
            tag: "prod".into(),
            from: None,
        })
        .unwrap();
}

fn resume(fleet: &mut TestFleet) {
    fleet.ask(PauseSync { caller: admin(), name: "app".into(), is_paused: false }).unwrap();
}

fn state(fleet: &mut TestFleet) -> SyncState {
    fleet.ask(ShowSync { caller: admin(), name: "app".into() }).unwrap().state
}

/// Ends the jobs that hosts have been granted, and says what they were.
fn run_jobs(fleet: &mut TestFleet, outcome: &Outcome) -> String {
    fleet.advance(100);
    let granted =
        Vec::from_iter((1..=HOSTS).map(|number| (number, fleet.take_grants(host(number)))));
    let mut done = Vec::new();
    for (number, jobs) in granted {
        for job in jobs {
            let record = fleet.record(job);
            let verb = if record.sync.unwrap().task == SyncTask::Prefetch {
                "fetches"
            } else {
                "installs"
            };
            done.push(format!("web{number} {verb} {}", record.artifact.unwrap().0));
            fleet.finish(host(number), job, outcome.clone());
        }
    }
    done.join(", ")
}

#[test]
fn all_hosts_fetch_first_and_a_confirmed_pause_holds_the_next_wave() {
    let mut fleet = with_sync(&json!({"batch": [1, 2], "pause": "confirm"}));
    let ok = Outcome::ok();
    release(&mut fleet, 2);
    assert_eq!(run_jobs(&mut fleet, &ok), "web1 fetches 2, web2 fetches 2, web3 fetches 2");
    assert_eq!(run_jobs(&mut fleet, &ok), "web1 installs 2");
    assert_eq!(run_jobs(&mut fleet, &ok), "");
    resume(&mut fleet);
    assert_eq!(run_jobs(&mut fleet, &ok), "web2 installs 2, web3 installs 2");
    assert_eq!(state(&mut fleet), SyncState::Current);
}

#[test]
fn a_halt_lifts_by_itself_once_the_failed_host_has_recovered() {
    let mut fleet = with_sync(&json!({"batch": [1]}));
    release(&mut fleet, 2);
    run_jobs(&mut fleet, &Outcome::ok());
    assert_eq!(run_jobs(&mut fleet, &Outcome::failed("the disk is full")), "web1 installs 2");
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "");
    assert_eq!(state(&mut fleet), SyncState::Halted);
    fleet.advance(1000);
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "web1 installs 2");
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "web2 installs 2");
}

#[test]
fn a_current_sync_gives_no_job_to_a_host_that_returns_nor_under_a_new_leader() {
    let mut fleet = with_sync(&json!({}));
    fleet.disconnect(host(1));
    fleet.connect(host(1));
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "");
    fleet.change_leader();
    (1..=HOSTS).for_each(|number| fleet.connect(host(number)));
    fleet.advance(60_000);
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "");
    assert_eq!(state(&mut fleet), SyncState::Current);
}

#[test]
fn a_lost_version_that_is_put_again_is_no_new_release() {
    let mut fleet = with_sync(&json!({"batch": [1], "pause": "confirm"}));
    assert_eq!(fleet.put_as(1, JobId(9)), JobId(9));
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "");
    assert_eq!(state(&mut fleet), SyncState::Current);
}

#[test]
fn to_drain_the_failed_host_does_not_lift_a_halt() {
    let mut fleet = with_sync(&json!({"batch": [1]}));
    release(&mut fleet, 2);
    run_jobs(&mut fleet, &Outcome::ok());
    run_jobs(&mut fleet, &Outcome::failed("it is broken"));
    let request = DrainRequest { hosts: "web1".into(), reason: None, for_seconds: None };
    fleet.ask(DrainHosts { caller: admin(), request }).unwrap();
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "");
    assert_eq!(state(&mut fleet), SyncState::Halted);
    resume(&mut fleet);
    assert_eq!(run_jobs(&mut fleet, &Outcome::ok()), "web2 installs 2");
}
