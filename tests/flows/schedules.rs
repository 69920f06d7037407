//! Flows that start by the clock, and the alerts that they raise.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::support::*;

const EACH_SECOND: &str = "* * * * * *";

fn add(fleet: &Fleet, name: &str, cron: &str, text: &str, flags: &[&str]) -> Ended {
    fs::write(fleet.path("flow"), text).unwrap();
    fleet.run(&[&["schedule", "add", name, "--cron", cron, "flow"], flags].concat())
}

fn runs(fleet: &Fleet, name: &str) -> Vec<Value> {
    let shown = fleet.run(&["schedule", "show", name, "--json"]).json().pop().unwrap_or_default();
    shown["runs"].as_array().cloned().unwrap_or_default()
}

#[track_caller]
fn wait_for_run(fleet: &Fleet, name: &str, status: &str) -> Value {
    wait_for(status, || runs(fleet, name).into_iter().find(|it| it["status"] == status))
}

#[track_caller]
fn wait_for_alert(fleet: &Fleet, state: &str) -> String {
    wait_for(state, || Some(fleet.run(&["alerts"]).stdout).filter(|it| it.contains(state)))
}

#[test]
fn a_schedule_is_checked_when_it_is_added_and_can_be_run_paused_and_removed() {
    let fleet = Fleet::start(1);
    for (cron, text, flags, cause) in [
        ("61 * * * *", "ping -a", &[][..], "bad cron"),
        ("0 0 30 2 *", "ping -a", &[], "never comes"),
        ("@daily", "ping -a", &["--tz", "Asia/Shangai"], "no time zone"),
        ("@daily", "ping -w h9", &[], "unknown host h9"),
        ("@daily", "param p; ping -a", &[], "--param p=VALUE"),
        ("@daily", "pull -a logs here", &[], "HOST:PATH"),
    ] {
        add(&fleet, "s", cron, text, flags).refuses(cause);
    }
    fs::write(fleet.path("script"), "#!/bin/sh\necho $p").unwrap();
    let flags = ["--tz", "Asia/Shanghai", "--param", "p=1"];
    assert_says(
        &add(&fleet, "s", "30 2 1 1 *", "param p; exec -a --script script", &flags).exits(0).stdout,
        "-12-31T18:30:00Z",
    );
    fs::remove_file(fleet.path("script")).unwrap();
    add(&fleet, "s", "@daily", "ping -a", &[]).refuses("--replace");
    assert_eq!(fleet.run(&["schedule", "run", "s"]).exits(0).stdout, "h1: 1\n");
    fleet.run(&["schedule", "pause", "s"]).exits(0);
    assert_says(&fleet.run(&["schedule", "list"]).exits(0).stdout, "ok    paused");

    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec"]);
    for verb in ["run", "resume", "remove", "show"].iter() {
        fleet.run_as("ada", &["schedule", verb, "s"]).refuses("no schedule named s");
    }
    fleet.run(&["schedule", "remove", "s"]).exits(0);
    assert_eq!(fleet.run(&["schedule", "list", "--json"]).exits(0).stdout, "");
}

#[test]
fn a_failed_an_overlapping_and_a_missed_run_are_recorded_and_raise_an_alert() {
    let mut fleet = Fleet::start(1);
    add(&fleet, "s", EACH_SECOND, "exec -a test -e ../mended", &["--grace", "1"]).exits(0);
    assert_says(wait_for_run(&fleet, "s", "failed")["error"].as_str().unwrap(), "line 1: h1: ");
    assert_eq!(wait_for_alert(&fleet, "firing").lines().count(), 2);
    fs::write(fleet.path("mended"), "").unwrap();
    wait_for_alert(&fleet, "resolved");

    add(
        &fleet,
        "s",
        EACH_SECOND,
        &format!("exec -a 'echo run >>../trace; {HOLD}'"),
        &["--replace", "--grace", "1"],
    )
    .exits(0);
    wait_for("a run", || (fleet.trace() == "run").then_some(()));
    wait_for_alert(&fleet, "has not ended");
    assert_eq!(fleet.trace(), "run");

    fleet.kill_master();
    let down = std::time::Instant::now();
    wait_for("two of its times to pass", || (down.elapsed().as_secs() >= 3).then_some(()));
    fleet.start_master();
    wait_for("the miss", || {
        runs(&fleet, "s")
            .into_iter()
            .find(|it| it["error"].to_string().contains("no master was leading"))
    });
}

#[test]
fn each_time_starts_one_run_whichever_master_leads() {
    let mut fleet = Fleet::start_cluster(1);
    add(&fleet, "s", EACH_SECOND, "exec -a 'echo $COVEY_JOB >>../trace'", &[]).exits(0);
    for _ in 0..2 {
        let before = fleet.trace().len();
        wait_for("a run", || (fleet.trace().len() > before).then_some(()));
        let leader = fleet.leader();
        fleet.take_master(leader);
        fleet.start_nth_master(leader, &[]);
        fleet.leader();
    }
    let before = fleet.trace().len();
    wait_for("a run", || (fleet.trace().len() > before).then_some(()));
    fleet.run(&["schedule", "pause", "s"]).exits(0);
    let jobs = wait_for("the last run", || {
        Some(fleet.run(&["job", "list", "--json"]).json())
            .filter(|it| it.iter().all(|it| it["flow"] == "ok"))
    });
    let text = |it: &Value| it.as_str().unwrap().to_owned();
    assert_eq!(
        Vec::from_iter(jobs.iter().rev().map(|it| text(&it["id"]))).join(" "),
        fleet.trace()
    );
    let times = Vec::from_iter(runs(&fleet, "s").iter().map(|it| text(&it["time"])));
    assert_eq!(BTreeSet::from_iter(&times).len(), times.len(), "{times:?}");
}

#[test]
fn a_restored_master_pauses_schedules_and_flows() {
    let mut fleet = Fleet::start(1);
    add(&fleet, "s", "@yearly", "ping -a", &[]).exits(0);
    let text = format!("exec -a 'echo a >>../trace; {HOLD}'\nexec -a 'echo b >>../trace'");
    let id = fleet.flow(&text, &["--detach"]).exits(0).stdout.trim().to_owned();
    wait_for("the first step", || (fleet.trace() == "a").then_some(()));
    fleet.run(&["backup", "backup"]).exits(0);
    fleet.kill_master();
    fs::remove_dir_all(fleet.master_folder(1)).unwrap();
    let restored = fleet.start_nth_master(1, &["--restore", "backup"]);
    restored.wait_until_it_says("agents join at");
    assert_says(
        &restored.stderr(),
        &format!("these jobs are paused: {id}; these schedules are paused: s"),
    );
    fleet.release();
    wait_for("its end", || {
        (fleet.run(&["job", "show", &id, "--json"]).steps() == "1 ok").then_some(())
    });
    fleet.run(&["ping", "-a"]).exits(0);
    assert_eq!(fleet.trace(), "a");
    fleet.run(&["job", "continue", &id]).exits(0);
    fleet.run(&["job", "watch", &id]).exits(0);
    assert_eq!(fleet.trace(), "a b");
    assert_says(&fleet.run(&["schedule", "resume", "s"]).exits(0).stdout, "runs next at");
}
