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
fn the_two_ends_of_a_pipeline_do_not_wait_for_each_other() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let (reader, writer) = std::io::pipe().unwrap();
    let consumer = Process::spawn(
        fleet.client(&["exec", "-a", "-t", "1h", "--json", "cat >got"]).stdin(reader),
    );
    consumer.job_id();
    let mut producer = fleet
        .client(&["exec", "-a", "-t", "1h", "-N", "--quiet", "echo data"])
        .stdout(writer)
        .spawn()
        .unwrap();
    wait_for("both jobs", || {
        (fleet.run(&["job", "list", "--json"]).json().len() == 2).then_some(())
    });
    fleet.start_agent(1);
    consumer.wait().exits(0);
    assert!(producer.wait().unwrap().success());
    assert_eq!(fleet.written(1, "got"), "data\n");
}

#[test]
fn new_jobs_stop_queueing_once_all_that_waited_have_started() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let first = "until [ -e ../next ] || [ ! -e ../master ]; do sleep 0.02; done";
    let [_, second] =
        [("1", first), ("2", HOLD)].map(|(name, middle)| traced(&fleet, name, middle).stdout);
    fleet.start_agent(1);
    wait_until_shown(&fleet, second.trim(), "h1: waiting for job");
    let late = traced(&fleet, "3", "true").stdout;
    fs::write(fleet.path("next"), "").unwrap();
    wait_until_shown(&fleet, second.trim(), "h1: running");
    fleet.run(&["exec", "-a", "true"]).exits(0);
    fleet.release();
    fleet.run(&["job", "watch", late.trim()]).exits(0);
    assert_eq!(fleet.trace(), "1- 1 2- 2 3- 3");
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
    let ended = exec(&[]);
    let (picked, other) = (exec(&["--pick", "2"]).id(), exec(&[]).id());
    assert_eq!(ended.statuses(), "h1 ok, h3 ok");
    assert_eq!(ended.json().last().unwrap()["left_out"], "h2");
    let id = ended.id();
    assert_says(&fleet.run(&["job", "show", &id]).stdout, "h2: skipped: offline");

    fleet.start_agent(2);
    assert_eq!(fleet.run(&["job", "retry", &id, "--json"]).exits(0).statuses(), "h2 ok");
    fleet.run(&["job", "retry", &picked]).refuses("was ok on every host");
    fleet.run(&["job", "retry", &id]).refuses("has since been ok");
    if has_curl() {
        let retried =
            fleet.api("admin").json(&format!("/v1/jobs/{other}/retry"), &["--json", "{}"]);
        assert_eq!(retried["hosts"], 1);
    }
}

#[test]
fn a_flow_keeps_its_place_on_a_host_until_its_last_step() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let flow = "exec -w h1 'echo one >>../trace'\nconfirm\nexec -w h1 'echo two >>../trace'";
    let flow = fleet.flow(flow, &["--detach", "-t", "1h"]).exits(0).stdout.trim().to_owned();
    wait_until_shown(&fleet, &flow, "h1: waiting up to 1h for the host");
    let later = traced(&fleet, "later", "true").stdout.trim().to_owned();
    fleet.start_agent(1);
    wait_until_shown(&fleet, &flow, "paused");
    fleet.kill_master();
    fleet.start_master();
    wait_until_shown(&fleet, &later, &format!("h1: waiting for job {flow} to end there"));
    // Whoever is to confirm can look at the host first.
    fleet.run(&["exec", "-a", "echo look >>../trace"]).exits(0);
    fleet.run(&["job", "continue", &flow]).exits(0);
    fleet.run(&["job", "watch", &later]).exits(0);
    assert_eq!(fleet.trace(), "one look two later- later");
}

#[test]
fn hosts_that_a_flow_left_out_are_caught_up_a_step_at_a_time() {
    let mut fleet = Fleet::start(2);
    let bytes = fleet.write_source(10);
    fleet.kill_agent(2);
    let ended = fleet.flow("push -a source copy", &["--json", "--skip-offline"]).exits(0);
    let flow = ended.id();
    let step = ended.results()["h1"]["job"].as_str().unwrap().to_owned();
    assert_says(&fleet.run(&["job", "show", &flow]).stdout, "h2: skipped: offline");
    fleet.run(&["job", "retry", &flow]).refuses(&format!("in turn: {step} (h2)"));
    fleet.start_agent(2);
    fleet.run(&["job", "retry", &step]).exits(0);
    fleet.assert_holds(2, &bytes);
}

#[test]
fn a_retry_gives_no_host_another_version_than_the_rest_have() {
    let mut fleet = Fleet::start(2);
    fleet.write_source(10);
    fleet.kill_agent(2);
    let source = format!("h1:{}", fleet.path("source").display());
    let push = ["push", "-a", "--json", "--skip-offline", &source, "copy"];
    let id = fleet.run(&push).exits(0).id();
    fleet.start_agent(2);
    fleet.write_source(11);
    let refused = fleet.run(&["job", "retry", &id, "--json"]).exits(1);
    assert_says(&refused.error_of("h2"), &format!("the source has changed since job {id}"));
    assert!(!fleet.workdir(2).join("copy").exists());
}
