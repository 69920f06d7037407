//! Waves, fanout, error limits and retries, which the master carries out for every kind of job.

use std::fs;

use crate::support::*;

#[test]
fn one_failed_canary_stops_a_rollout_and_a_retry_takes_up_the_rest() {
    let fleet = Fleet::start(4);
    let command = "echo run >>runs; [ $COVEY_HOST != h1 -o -e ../go ]";
    let args = ["exec", "-a", "--json", "--batch", "1,100%", "--max-errors", "50%", command];
    let stopped = fleet.run(&args).exits(1);
    assert_eq!(stopped.statuses(), "h1 failed, h2 skipped, h3 skipped, h4 skipped");
    assert_says(&stopped.error_of("h2"), "1 of 1 started not ok");

    let tolerant =
        fleet.run(&["job", "retry", &stopped.id(), "--json", "--max-errors", "1"]).exits(1);
    assert_eq!(tolerant.statuses(), "h1 failed, h2 ok, h3 ok, h4 ok");
    fleet.release();
    let last = fleet.run(&["job", "retry", &tolerant.id(), "--json"]).exits(0);
    assert_eq!(last.statuses(), "h1 ok");
    assert_eq!([1, 2].map(|host| fleet.written(host, "runs").lines().count()), [3, 1]);
    fleet.run(&["job", "retry", &last.id()]).refuses("nothing to retry");
}

#[test]
fn a_detached_rollout_keeps_to_its_fanout_through_a_master_restart() {
    let mut fleet = Fleet::start(4);
    let command = format!("echo + >>../log; echo >started; {HOLD}; sleep 0.1; echo - >>../log");
    let id = fleet.run(&["exec", "-a", "-f", "2", "--detach", &command]).exits(0).stdout;
    for host in 1..=2 {
        _ = fleet.written(host, "started");
    }
    fleet.run(&["job", "retry", id.trim()]).refuses("is still running");
    assert_says(
        &fleet.run(&["job", "show", id.trim()]).stdout,
        "h[1-2]: running\nh[3-4]: waiting\n",
    );
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(4);
    fleet.release();
    fleet.run(&["job", "watch", id.trim()]).exits(0);
    let log = fs::read_to_string(fleet.path("log")).unwrap();
    let running = log.lines().scan(0, |running, line| {
        *running += if line == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!((log.lines().count(), running.max()), (8, Some(2)));
}

#[test]
fn a_push_pauses_between_waves_until_it_is_continued() {
    let mut fleet = Fleet::start(3);
    let bytes = fleet.write_source(MIB);
    let push = fleet.push(&["--batch", "1,100%", "--pause", "confirm"]);
    push.wait_until_it_says(r#"{"event":"paused","started":1,"waiting":2}"#);
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(3);
    assert_eq!(fleet.run(&["job", "list", "--json"]).json()[0]["paused"], true);
    assert_eq!(
        [1, 2, 3].map(|host| fleet.workdir(host).join("copy").exists()),
        [true, false, false]
    );
    fleet.run(&["job", "continue", &push.job_id()]).exits(0);
    let id = push.wait().exits(0).id();
    for host in 1..=3 {
        fleet.assert_holds(host, &bytes);
    }
    fleet.run(&["job", "continue", &id]).refuses("is not paused");
}

#[test]
fn a_push_is_retried_from_its_source_only_if_that_is_unchanged() {
    let mut fleet = Fleet::start(2);
    let bytes = fleet.write_source(1000);
    fleet.kill_agent(2);
    let id = fleet.push(&["-t", "0"]).wait().exits(1).id();
    fleet.start_agent(2);
    assert_eq!(
        fleet.run(&["job", "retry", &id, "--json", "-t", "5m"]).exits(0).statuses(),
        "h2 ok"
    );
    fleet.assert_holds(2, &bytes);
    fleet.write_source(999);
    fleet.run(&["job", "retry", &id]).refuses("has changed since");
}

#[test]
fn a_pace_that_makes_no_sense_is_refused() {
    let fleet = Fleet::start(2);
    for (flags, cause) in [
        (["-f", "0"], "at least 1"),
        (["--batch", "1,0%"], "a batch cannot be of no hosts"),
        (["--batch", "1,,2"], "is not a number of hosts"),
        (["--max-errors", "200%"], "a share up to 100%"),
        (["--pause", "5s"], "it needs batch sizes"),
    ] {
        fleet.run(&[&["ping", "-a"], &flags[..]].concat()).refuses(cause);
    }
    let paused = fleet.run(&["ping", "-a", "--batch", "1", "--pause", "1"]).exits(0);
    assert_says(&paused.stderr, "pausing for 1s, with 1 host done and 1 waiting");
}
