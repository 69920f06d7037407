//! `covey upgrade`.

use std::fs;
use std::process::Command;

use crate::support::*;

/// A program that says it is a later covey, and does this as an agent.
fn write_broken(fleet: &Fleet, name: &str, statement: &str) {
    write_stand_in(fleet, name, "9.0.0", statement);
}

fn write_stand_in(fleet: &Fleet, name: &str, version: &str, statement: &str) {
    let text = format!(
        r#"#include <stdio.h>
        #include <unistd.h>
        int main(int count, char **words) {{ if (count == 2) return puts("covey {version}") < 0; {statement}; }}"#
    );
    fs::write(fleet.path("broken.c"), text).unwrap();
    let built =
        Command::new("cc").current_dir(fleet.path("")).args(["broken.c", "-o", name]).status();
    assert!(built.unwrap().success());
}

/// The events of the job that restarts the agents, which follow the summary of the job that sends
/// the program.
fn restarts(mut ended: Ended) -> Ended {
    let from = ended.stdout.rfind(r#"{"event":"job""#).unwrap();
    ended.stdout.drain(..from);
    ended
}

#[test]
fn agents_restart_in_waves_with_relays_last_and_their_tasks_go_on() {
    let mut fleet = Fleet::start(2);
    fleet.apply_zones("[zone.a]\nrelays = 'h1'\nhosts = 'h2'");
    let task = fleet.spawn(&["exec", "-a", "--json", &format!("echo >begun; {HOLD}; echo done")]);
    for host in 1..=2 {
        _ = fleet.written(host, "begun");
    }
    write_stripped_covey(&fleet.path("new"));
    let upgrade = |fleet: &Fleet| restarts(fleet.run(&["upgrade", "-a", "--json", "new"]).exits(0));
    let ended = upgrade(&fleet);
    let results = ended.json().into_iter().filter(|it| it["event"] == "result");
    assert_eq!(
        Vec::from_iter(results.map(|it| format!("{} {}", it["host"], it["changed"]))),
        [r#""h2" true"#, r#""h1" true"#]
    );
    fleet.release();
    let task = task.wait().exits(0);
    assert_eq!([task.output("h1", "stdout"), task.output("h2", "stdout")], [b"done\n"; 2]);

    // The installed program hands over to the new one.
    fleet.restart_agent(2, &[]);
    let again = fleet.run(&["upgrade", "-a", "--json", "new"]).exits(0);
    assert!(again.json().iter().all(|it| it["received_bytes"].as_u64() < Some(MIB as u64)));
    assert!(restarts(again).results().values().all(|it| it["changed"] == false));
    fleet.run(&["audit", "reconcile"]).exits(0);

    // One that keeps dying gives way to it again.
    let current = fleet.path("data2/upgrade/current/covey");
    wait_for("the rollback", || {
        fleet.restart_agent_alone(2);
        let said = || fleet.agent_process(2).stderr();
        wait_for("a start", || {
            (said().contains("connected to") || said().contains("rolls it back")).then_some(())
        });
        (!current.exists()).then_some(())
    });
    fleet.restart_agent(2, &[]);
}

#[test]
fn an_agent_that_does_not_come_back_rolls_itself_back_and_the_rollout_stops() {
    let fleet = Fleet::start(3);
    for (statement, cause) in [
        ("return 7", "ended with exit status: 7"),
        ("pause()", "not back with the master within 5s"),
    ] {
        write_broken(&fleet, "broken", statement);
        let ended = restarts(
            fleet.run(&["upgrade", "-a", "--json", "--healthy-within", "5s", "broken"]).exits(1),
        );
        assert_eq!(ended.statuses(), "h1 failed, h2 skipped, h3 skipped");
        assert_says(&ended.error_of("h1"), "rolled back to covey");
        assert_says(&ended.error_of("h1"), cause);
        fleet.run(&["exec", "-a", "true"]).exits(0);
    }
}

#[test]
fn a_program_for_another_platform_or_from_a_user_without_the_right_is_refused() {
    let fleet = Fleet::start(1);
    write_broken(&fleet, "arm", "return 0");
    let mut arm = fs::read(fleet.path("arm")).unwrap();
    arm[18] = 183;
    for (bytes, cause) in [
        (&arm[..], "program for 64-bit Arm, and this agent is"),
        (b"MZ", "for Windows"),
        (b"#!/bin/sh\n", "not a compiled program"),
    ] {
        fs::write(fleet.path("other"), bytes).unwrap();
        assert_says(
            &restarts(fleet.run(&["upgrade", "-a", "--json", "other"]).exits(1)).error_of("h1"),
            cause,
        );
    }
    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec,push"]);
    fleet.run_as("ada", &["upgrade", "-a", "other"]).refuses("admin");
    fleet.run(&["upgrade", "-a", "missing"]).refuses("cannot read missing");
}

fn minisign(fleet: &Fleet, words: &str) {
    let mut minisign = tool("minisign").unwrap();
    Process::spawn(minisign.current_dir(fleet.path("")).args(words.split(' '))).wait().exits(0);
}

/// Writes `NAME.key`, and gives the public key as a policy has it.
fn make_key(fleet: &Fleet, name: &str) -> String {
    minisign(fleet, &format!("-G -W -p {name}.pub -s {name}.key"));
    let public = fs::read_to_string(fleet.path(&format!("{name}.pub"))).unwrap();
    public.lines().last().unwrap().into()
}

#[test]
fn a_hosts_policy_can_need_the_publishers_signature() {
    if tool("minisign").is_none() {
        return;
    }
    let mut fleet = Fleet::start(1);
    let [key, _] = ["publisher", "other"].map(|name| make_key(&fleet, name));
    write_broken(&fleet, "new", "return 7");
    let policy = fleet.path("policy.toml");
    let error = |fleet: &Fleet| {
        restarts(fleet.run(&["upgrade", "-a", "--json", "new"]).exits(1)).error_of("h1")
    };

    fs::write(&policy, "run_as = ['nobody']").unwrap();
    fleet.restart_agent(1, &["--policy", policy.to_str().unwrap()]);
    assert_says(&error(&fleet), "policy");
    fs::write(&policy, format!("run_as = ['nobody']\nupgrade_keys = ['{key}']")).unwrap();
    fleet.restart_agent(1, &[]);
    assert_says(&error(&fleet), "none was given");
    minisign(&fleet, "-S -s other.key -m new");
    assert_says(&error(&fleet), "by none of its upgrade_keys");
    minisign(&fleet, "-S -s publisher.key -m broken.c -x new.minisig");
    assert_says(&error(&fleet), "not for this program");
    minisign(&fleet, "-S -s publisher.key -m new");
    assert_says(&error(&fleet), "rolled back");
}

#[test]
fn a_signed_program_that_is_not_newer_needs_the_policys_leave() {
    if tool("minisign").is_none() {
        return;
    }
    let mut fleet = Fleet::start(1);
    let policy = fleet.path("policy.toml");
    let key = make_key(&fleet, "publisher");
    fs::write(&policy, format!("upgrade_keys = ['{key}']")).unwrap();
    fleet.restart_agent(1, &["--policy", policy.to_str().unwrap()]);
    let upgrade = |fleet: &Fleet, signed_at: u64| {
        minisign(fleet, &format!("-S -s publisher.key -m new -t timestamp:{signed_at}"));
        restarts(fleet.run(&["upgrade", "-a", "--json", "new"]))
    };
    // Later than the program under test was built.
    let soon = 60 + std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();

    write_stand_in(&fleet, "new", "0.0.1", "return 7");
    let older = upgrade(&fleet, soon);
    assert_eq!(older.statuses(), "h1 denied");
    assert_says(&older.error_of("h1"), "the older 0.0.1; going back needs downgrade = true");

    // Among builds of one version, the signature's time decides.
    write_stripped_covey(&fleet.path("new"));
    assert_says(&upgrade(&fleet, 1000).error_of("h1"), "with no later signature");
    assert_eq!(upgrade(&fleet, soon).statuses(), "h1 ok");
    write_stand_in(&fleet, "new", env!("CARGO_PKG_VERSION"), "return 7");
    assert_says(&upgrade(&fleet, soon - 1).error_of("h1"), "with no later signature");
    let signature = fs::read_to_string(fleet.path("new.minisig")).unwrap();
    fs::write(fleet.path("new.minisig"), signature.replace("timestamp:", "timestamp:9")).unwrap();
    let edited = restarts(fleet.run(&["upgrade", "-a", "--json", "new"]));
    assert_says(&edited.error_of("h1"), "not for this program");
    // The agent's own way back from a failed trial needs no leave.
    assert_says(&upgrade(&fleet, soon + 1).error_of("h1"), "rolled back");

    fs::write(&policy, format!("upgrade_keys = ['{key}']\ndowngrade = true")).unwrap();
    fleet.restart_agent(1, &[]);
    write_stand_in(&fleet, "new", "0.0.1", "return 7");
    assert_says(&upgrade(&fleet, 1000).error_of("h1"), "ended with exit status: 7");
}
