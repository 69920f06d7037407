//! A job's life: waiting, signals, exit codes, and a master that restarts.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn an_offline_host_is_waited_for_and_then_unreachable() {
    let mut fleet = Fleet::start(2);
    fleet.kill_agent(2);
    let ping = fleet.run(&["ping", "-a", "-t", "0.2"]).exits(1);
    assert_says(&ping.stdout, "h2: unreachable: offline, and not back within 0.2s");
    assert_says(&ping.stderr, "1 ok, 1 unreachable\n  unreachable: h2");
    assert_says(
        &fleet.run(&["ping", "-a", "--skip-offline"]).exits(0).stderr,
        "leaving out offline hosts: h2",
    );
    fleet.run(&["ping", "-w", "h2", "--skip-offline"]).refuses("every selected host is offline");

    let waiting = fleet.spawn(&["ping", "-a", "-t", "5m", "--json"]);
    waiting.job_id();
    fleet.start_agent(2);
    assert_eq!(waiting.wait().exits(0).statuses(), "h1 ok, h2 ok");
}

#[test]
fn a_restarted_master_knows_its_hosts_and_jobs_and_agents_return_by_themselves() {
    let mut fleet = Fleet::start(3);
    fleet.run(&["hosts", "label", "h1", "role=db"]).exits(0);
    fleet.run(&["group", "set", "pair", "h[1-2]"]).exits(0);
    let token = fleet.token(&[]);
    fleet.kill_agent(3);
    let ended = fleet.run(&["ping", "-a", "-t", "0", "--json"]).exits(1);
    let waiting = fleet.run(&["ping", "-w", "h3", "-t", "5m", "--detach"]).exits(0).stdout;
    let hosts = fleet.run(&["hosts", "--json"]).stdout;

    fleet.kill_master();
    fleet.run(&["hosts"]).refuses("no master can be reached");
    fleet.start_master();
    fleet.wait_until_online(2);
    let without_facts = |hosts: &str| {
        Vec::from_iter(hosts.lines().map(|host| host.split("\"facts\"").next().unwrap().to_owned()))
    };
    assert_eq!(without_facts(&fleet.run(&["hosts", "--json"]).stdout), without_facts(&hosts));
    assert_eq!(fleet.run(&["hosts", "--expand", "@pair!@role:db"]).stdout, "h2\n");
    let id = ended.json()[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(fleet.run(&["job", "show", &id, "--json"]).exits(0).stdout, ended.stdout);
    assert_eq!(fleet.run(&["job", "list", "--json"]).json().len(), 2);

    fleet.start_agent(3);
    fleet.run(&["job", "watch", waiting.trim()]).exits(0);
    Process::spawn(fleet.agent(4).args(["--token", &token]))
        .wait_until_it_says("connected to the master");
}

#[test]
fn a_push_goes_on_through_a_master_restart() {
    let mut fleet = Fleet::start(4);
    fleet.kill_agent(4);
    let (push, bytes) = fleet.push_and_hold(&["-t", "5m"]);
    push.wait_until_it_says(r#""event":"progress""#);
    fleet.kill_master();
    fleet.open_gates();
    // The commands finish with no master at all, and report when there is one again.
    for host in 1..=3 {
        fleet.agent_process(host).wait_until_it_says("INFO ok");
    }
    fleet.start_master();
    fleet.start_agent(4);
    let push = push.wait().exits(0);
    assert_eq!(push.statuses(), "h1 ok, h2 ok, h3 ok, h4 ok");
    assert_eq!(push.stdout.matches(r#""event":"job""#).count(), 1);
    for host in 1..=4 {
        fleet.assert_holds(host, &bytes);
    }
    assert_eq!(fleet.agent_process(1).stderr().matches("receiving").count(), 1, "it ran twice");
}

#[test]
fn a_client_that_loses_the_master_exits_3_with_the_id() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let ping = fleet.spawn(&["ping", "-a", "-t", "5m", "--json", "--reconnect-for", "0.5"]);
    let id = ping.job_id();
    fleet.kill_master();
    assert_says(&ping.wait().exits(3).stderr, &id);
}

#[test]
fn ctrl_c_first_holds_back_waiting_hosts_and_then_cancels() {
    let mut fleet = Fleet::start(2);
    fleet.kill_agent(2);
    let (push, _) = fleet.push_and_hold(&["-t", "5m"]);
    push.signal(Signal::INT);
    push.wait_until_it_says("held back 1 host");
    assert_eq!(fleet.run(&["status", "--json"]).json()[0]["running_jobs"], 1);
    push.signal(Signal::INT);
    let push = push.wait().exits(130);
    assert_eq!(push.statuses(), "h1 cancelled, h2 skipped");
    assert_eq!(push.error_of("h1"), "cancelled by admin");
    fleet.assert_holds(1, b"old");
}

#[test]
fn sigterm_a_cancel_and_a_time_limit_each_stop_a_push() {
    let fleet = Fleet::start(1);
    let (push, _) = fleet.push_and_hold(&[]);
    push.signal(Signal::TERM);
    assert_eq!(push.wait().exits(130).statuses(), "h1 cancelled");

    let (push, _) = fleet.push_and_hold(&[]);
    fleet.run(&["job", "cancel", &push.job_id()]).exits(0);
    assert_eq!(push.wait().exits(1).statuses(), "h1 cancelled");

    let push = fleet.push(&["-u", "0.5"]).wait().exits(1);
    assert_eq!(
        (push.statuses(), push.error_of("h1")),
        ("h1 timeout".into(), "not done within 0.5s".into())
    );
    fleet.assert_holds(1, b"old");
}

#[test]
fn a_closed_stdout_cancels_quietly() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut ping = fleet.client(&["ping", "-a", "-t", "5m", "--json"]);
    let ended = ping.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((ended.status.code(), ended.stderr), (Some(130), Vec::new()));
    assert_eq!(fleet.run(&["job", "list", "--json"]).json()[0]["summary"]["skipped"], 1);
}

#[test]
fn a_repeat_of_a_running_push_stands_by_and_takes_over_as_its_source() {
    let fleet = Fleet::start(2);
    let (first, bytes) = fleet.push_and_hold(&["--idempotency-key", "k"]);
    let second = fleet.push(&["--idempotency-key", "k"]);
    assert_eq!(second.job_id(), first.job_id());
    drop(first);
    fleet.open_gates();
    second.wait().exits(0);
    for host in 1..=2 {
        fleet.assert_holds(host, &bytes);
    }
}

#[test]
fn a_repeat_with_the_same_key_attaches_to_the_first_job() {
    let fleet = Fleet::start(2);
    fleet.write_source(100);
    let first = fleet.push(&["--idempotency-key", "release-1"]).wait().exits(0);
    std::fs::remove_file(fleet.workdir(1).join("copy")).unwrap();
    let second = fleet.push(&["--idempotency-key", "release-1"]).wait().exits(0);
    assert_eq!((&second.json()[0], second.results()), (&first.json()[0], first.results()));
    assert!(!fleet.workdir(1).join("copy").exists());
    fleet
        .push(&["--idempotency-key", "release-1", "-x", "h2"])
        .wait()
        .refuses("used for a different job");
    fleet.push(&["--idempotency-key", ""]).wait().refuses("the idempotency key is empty");
}
