//! Jobs and the hosts that are offline, or whose turn comes late.

use std::fs;

use crate::support::*;

/// Detaches a command that adds `NAME-` to the trace, does `middle`, and adds `NAME`.
fn traced(fleet: &Fleet, name: &str, middle: &str) -> Ended {
    let command = format!("echo {name}- >>../trace; {middle}; echo {name} >>../trace");
    fleet.run(&["exec", "-w", "h1", "-t", "1h", "--detach", &command]).exits(0)
}

fn wait_until_shown(fleet: &Fleet, id: &str, text: &str) {
    wait_for(text, || fleet.run(&["job", "show", id]).stdout.contains(text).then_some(()));
}

#[test]
fn jobs_that_waited_for_a_host_run_there_in_order_through_a_restart() {
    let mut fleet = Fleet::start(1);
    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec"]);
    fleet.kill_agent(1);
    let ids = [("1", HOLD), ("2", "true"), ("3", "true"), ("4", "false")]
        .map(|(name, middle)| traced(&fleet, name, middle).stdout.trim().to_owned());
    let [first, second, third, _] = &ids;
    wait_until_shown(
        &fleet,
        second,
        &format!("h1: waiting up to 1h for the host, which is offline, and then for job {first}"),
    );

    fleet.start_agent(1);
    wait_until_shown(&fleet, second, &format!("h1: waiting for job {first} to end there"));
    let newest = traced(&fleet, "5", "true");
    assert_says(&newest.stderr, "your jobs that waited for h1 run there before this one");
    fleet.run(&["ping", "-a"]).exits(0);
    fleet.run_as("ada", &["exec", "-a", "true"]).exits(0);

    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(1);
    let waiting = fleet.run(&["job", "show", third, "--json"]).json().pop().unwrap();
    assert_eq!([&waiting["reason"], &waiting["earlier_job"]], ["earlier_job", second]);
    fleet.run(&["job", "cancel", third]).exits(0);
    fleet.release();
    fleet.run(&["job", "watch", newest.stdout.trim()]).exits(0);
    assert_eq!(fleet.trace(), "1- 1 2- 2 4- 4 5- 5");
}

#[test]
fn a_paused_rollout_holds_up_no_later_job_and_outlasts_the_journal() {
    let mut fleet = Fleet::start(2);
    fleet.kill_agent(2);
    let args = [
        "exec",
        "-a",
        "--detach",
        "--batch",
        "1",
        "--pause",
        "confirm",
        "echo $COVEY_HOST >>../trace",
    ];
    let id = fleet.run(&args).exits(0).stdout.trim().to_owned();
    let submitted = std::time::Instant::now();
    // The job is now behind the horizon, as it is once the host has run over 1,000 others.
    fs::remove_file(fleet.path("data2/journal")).unwrap();
    fleet.start_agent(2);
    wait_until_shown(&fleet, &id, "h2: waiting for the pause to end");
    wait_for("the turn to be a late one", || {
        fleet.run(&["exec", "-w", "h2", "true"]).exits(0);
        (submitted.elapsed().as_millis() > 1000).then_some(())
    });
    fleet.run(&["job", "continue", &id]).exits(0);
    fleet.run(&["job", "watch", &id]).exits(0);
    assert_eq!(fleet.trace(), "h1 h2");
}

#[test]
fn a_retry_reaches_the_hosts_that_were_left_out() {
    let mut fleet = Fleet::start(3);
    fleet.kill_agent(2);
    let exec = |more: &[&str]| {
        let args = [&["exec", "-a", "--json", "--skip-offline"], more, &["true"]].concat();
        fleet.run(&args).exits(0)
    };
    let (ended, picked) = (exec(&[]), exec(&["--pick", "2"]).id());
    assert_eq!(ended.statuses(), "h1 ok, h3 ok");
    assert_eq!(ended.json().last().unwrap()["left_out"], "h2");
    let id = ended.id();
    assert_says(&fleet.run(&["job", "show", &id]).stdout, "h2: skipped: offline");

    fleet.start_agent(2);
    assert_eq!(fleet.run(&["job", "retry", &id, "--json"]).exits(0).statuses(), "h2 ok");
    fleet.run(&["job", "retry", &picked]).refuses("was ok on every host");
    if has_curl() {
        let retried = fleet.api("admin").json(&format!("/v1/jobs/{id}/retry"), &["--json", "{}"]);
        assert_eq!(retried["hosts"], 1);
    }
}
