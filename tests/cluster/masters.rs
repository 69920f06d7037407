//! Several masters: growing and shrinking, and the loss of the leader or of them all.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn one_master_grows_to_five_and_shrinks_while_a_job_runs() {
    let mut fleet = Fleet::start(1);
    fleet.add_user("ada", &["--hosts", "*", "--as", "*", "--can", "exec"]);
    let exec = fleet.spawn(&["exec", "-a", &format!("echo before; {HOLD}; echo after")]);
    exec.wait_until_it_says("before");
    for number in 2..=5 {
        fleet.add_master(number, &[]);
    }
    fleet.wait_for_roles("m1 leader, m2 follower, m3 follower, m4 follower, m5 follower");
    assert_eq!(fleet.agent_process(1).stderr().matches("lost the link").count(), 0);
    // Her profile names only m1, until this.
    fleet.run_as("ada", &["ping", "-a"]).exits(0);

    for number in [5, 1] {
        let name = format!("m{number}");
        let removed = fleet.run(&["cluster", "remove", &name]).exits(0);
        assert_eq!(removed.stdout, format!("removed {name}\n"));
        fleet.take_master(number).wait().refuses("it has been removed from the cluster");
    }
    Process::spawn(&mut fleet.nth_master(1)).wait().refuses("join with an empty data folder");
    fleet.wait_for_voters(3);
    fleet.run_as("ada", &["ping", "-a"]).exits(0);
    fleet.release();
    assert_eq!(exec.wait().exits(0).stdout, "h1: before\nh1: after\n");
    fleet.run(&["cluster", "remove", "m1"]).refuses("there is no master named m1");
}

#[test]
fn any_master_takes_any_request() {
    let fleet = Fleet::start_cluster(0);
    let token = fleet.token(&[]);
    let agent = Process::spawn(fleet.agent(1).args([
        "--token",
        &token,
        "--join",
        &fleet.master_address(2, 7440),
    ]));
    agent.wait_until_it_says("connected to the master");

    let mut profile: toml::Table =
        fs::read_to_string(fleet.path("master3/admin.toml")).unwrap().parse().unwrap();
    profile.remove("learned").unwrap();
    assert_eq!(profile["masters"][0].as_str().unwrap(), fleet.master_address(3, 7441));
    fs::write(fleet.path("third.toml"), profile.to_string()).unwrap();
    assert_eq!(fleet.run_as("third", &["exec", "-a", "echo hello"]).exits(0).stdout, "h1: hello\n");

    if has_curl() {
        let bearer = fleet.run(&["user", "token", "admin"]).exits(0).stdout;
        let mut curl = std::process::Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--oauth2-bearer", bearer.trim(), "--cacert"])
            .arg(fleet.path("master2/ca.pem"));
        curl.arg(format!("https://{}/v1/status", fleet.master_address(2, 7441)));
        assert_eq!(Process::spawn(&mut curl).wait().exits(0).json()[0]["leader"], "m1");
    }
}

#[test]
fn only_a_masters_token_makes_a_master_and_no_removal_breaks_the_majority() {
    let mut fleet = Fleet::start(1);
    let join = |fleet: &Fleet, token: &str, flags: &[&str]| {
        let mut master = fleet.nth_master(4);
        Process::spawn(master.args(["--join", &fleet.join_address(), "--token", token]).args(flags))
            .wait()
    };
    let for_master = fleet.token(&["--role", "master"]);
    join(&fleet, &fleet.token(&[]), &[]).refuses("create one with --role master");
    join(&fleet, &for_master, &["--name", "M1"]).refuses("is a master already");
    Process::spawn(fleet.agent(2).args(["--token", &for_master]))
        .wait()
        .refuses("the token is for a master");
    fleet.run(&["cluster", "remove", "m1"]).refuses("m1 is the only master with a vote");

    for number in [2, 3] {
        fleet.add_master(number, &[]);
    }
    fleet.wait_for_voters(3);
    fleet.take_master(3);
    fleet.wait_for_voters(2);
    fleet.run(&["cluster", "remove", "m2"]).refuses("that would leave no majority");

    // Every P-256 key in PKCS #8 begins with these bytes, and only the CA's key is ever stored.
    let key = b"\x02\x01\x00\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01";
    assert!(file_containing(&fleet.master_folder(2), key, &[]).is_some());
    assert_eq!(
        file_containing(&fleet.path(""), key, &[1, 2, 3].map(|it| fleet.master_folder(it))),
        None
    );
}

#[test]
fn a_rollout_goes_on_through_the_death_of_its_leader() {
    let mut fleet = Fleet::start_cluster(4);
    fs::write(fleet.path("zones.toml"), "[zone.a]\nrelays = 'h3'\nhosts = 'h4'").unwrap();
    fleet.run(&["topology", "apply", "zones.toml"]).exits(0);
    fleet.agent_process(4).wait_until_it_says("through h3");
    let script = format!("#!/bin/sh\necho $$ >>runs\nseq 20000\n{HOLD}\nseq 20001 40000\ncat\n");
    fs::write(fleet.path("script"), script).unwrap();
    fs::write(fleet.path("input"), "input\n").unwrap();
    let mut exec = fleet.client(&["exec", "-a", "--json", "--batch", "1,2", "--script", "script"]);
    let exec = Process::spawn(exec.stdin(fs::File::open(fleet.path("input")).unwrap()));
    exec.wait_until_it_says("20000");

    fleet.take_master(1);
    fleet.run(&["ping", "-a"]).exits(0);
    fleet.release();
    let ended = exec.wait().exits(0);
    let expected = String::from_iter((1..=40_000).map(|it| format!("{it}\n"))) + "input\n";
    for host in 1..=4 {
        assert!(ended.output(&format!("h{host}"), "stdout") == expected.as_bytes(), "h{host}");
        assert_eq!(fleet.written(host, "runs").lines().count(), 1);
    }
    fleet.start_nth_master(1, &[]);
    fleet.wait_for_voters(3);
    fleet.run(&["audit", "verify"]).exits(0);
    fleet.run(&["audit", "reconcile"]).exits(0);
}

#[test]
fn a_frozen_leader_is_left_and_steps_down_when_it_wakes() {
    let mut fleet = Fleet::start_cluster(1);
    let frozen = fleet.take_master(1);
    frozen.signal(Signal::STOP);
    fleet.run(&["exec", "-a", "-t", "1m", "echo $$ >>runs"]).exits(0);
    // The agent moved without waiting for its link to time out.
    assert!(!fleet.agent_process(1).stderr().contains("lost the link"));
    let leader = fleet.leader();
    frozen.signal(Signal::CONT);
    frozen.wait_until_it_says("this master no longer leads");
    fleet.wait_for_voters(3);
    assert_eq!((fleet.leader(), fleet.written(1, "runs").lines().count()), (leader, 1));
}

#[test]
fn with_every_master_down_tasks_and_swarms_go_on() {
    let mut fleet = Fleet::start_cluster(2);
    let exec = fleet.spawn(&[
        "exec",
        "-w",
        "h1",
        &format!("echo before; {HOLD}; echo after | tee ../ended"),
    ]);
    exec.wait_until_it_says("before");
    let (push, bytes) = fleet.push_and_hold(&[]);
    for number in 1..=3 {
        drop(fleet.take_master(number));
    }
    fleet.release();
    fleet.open_gates();
    let has_copy = |host| fs::read(fleet.workdir(host).join("copy")).is_ok_and(|it| it == bytes);
    wait_for("the work to end", || {
        (fleet.path("ended").exists() && has_copy(1) && has_copy(2)).then_some(())
    });

    for number in [2, 3] {
        _ = fleet.start_nth_master(number, &[]);
    }
    assert_eq!(exec.wait().exits(0).stdout, "h1: before\nh1: after\n");
    assert_eq!(push.wait().exits(0).statuses(), "h1 ok, h2 ok");
}

#[test]
fn a_master_with_a_full_disk_stops_and_goes_on_once_there_is_room() {
    let mut fleet = Fleet::empty(&[]);
    let Some(disk) = Mount::tmpfs(fleet.master_folder(1), "256m") else { return };
    fleet.start_master();
    fleet.run(&["group", "set", "kept", "h*"]).exits(0);
    assert!(fs::write(disk.0.join("filler"), vec![1; 256 * MIB]).is_err());
    // The log has room set aside, which these use up.
    let mut count = 0;
    let wide = vec!["h".repeat(200) + "*"; 600].join(",");
    let mut is_refused = || {
        count += 1;
        let ended = fleet.run(&["group", "set", &format!("g{count}"), &wide]);
        !ended.stderr.is_empty()
    };
    // The tries are bounded by their number, since on a busy machine they take longer than a wait may.
    assert!((0..1000).any(|_| is_refused()), "every change was taken");
    let stopped = fleet.take_master(1).wait().exits(2);
    assert_says(&stopped.stderr, "No space left on device; make room, and start the master again");

    fs::remove_file(disk.0.join("filler")).unwrap();
    fleet.start_master();
    let groups = fleet.run(&["group", "list", "--json"]).exits(0).json();
    let has = |name: String| groups.iter().any(|it| it["name"] == name);
    assert!((1..count).map(|it| format!("g{it}")).chain(["kept".into()]).all(has));
}

#[test]
fn a_master_with_a_damaged_store_stops_and_joins_again_under_a_new_id() {
    let mut fleet = Fleet::start_cluster(1);
    let id = fleet.run(&["exec", "-a", "--json", "true"]).exits(0).id();
    fleet.take_master(1);
    let state = fleet.path("master/store/state");
    for name in names_in(&state).iter().filter(|name| name.ends_with(".sst")) {
        let mut bytes = fs::read(state.join(name)).unwrap();
        bytes[20] ^= 1;
        fs::write(state.join(name), bytes).unwrap();
    }
    let stopped = Process::spawn(&mut fleet.master()).wait().exits(2);
    assert_says(&stopped.stderr, "Corruption");
    assert_says(&stopped.stderr, "use `covey cluster remove` and join again");

    fleet.run(&["cluster", "remove", "m1"]).exits(0);
    fs::remove_dir_all(fleet.path("master/store")).unwrap();
    fleet.add_master(1, &[]);
    fleet.wait_for_voters(3);
    let again = fleet.run(&["cluster", "list", "--json"]).exits(0).json().remove(0);
    assert_eq!((&again["name"], &again["id"]), (&"m1".into(), &4.into()));
    for other in ["m2", "m3"] {
        fleet.run(&["cluster", "remove", other]).exits(0);
    }
    assert_eq!(fleet.leader(), 1);
    assert_eq!(fleet.run(&["job", "show", &id, "--json"]).exits(0).statuses(), "h1 ok");
}

#[test]
fn a_master_that_has_lost_its_newest_commits_does_not_start() {
    let mut fleet = Fleet::start(1);
    fleet.kill_master();
    let log = fleet.path("master/store/log");
    names_in(&log)
        .iter()
        .filter(|it| it.ends_with(".log"))
        .for_each(|it| fs::remove_file(log.join(it)).unwrap());
    Process::spawn(&mut fleet.master()).wait().refuses("a .log file is missing");
}

#[test]
fn the_ca_is_retired_only_once_every_master_has_the_new_one_and_then_another_can_join() {
    let mut fleet = Fleet::start_cluster(1);
    fleet.take_master(3);
    fleet.run(&["ca", "rotate"]).exits(0);
    let retire = |fleet: &Fleet| fleet.run(&["ca", "retire"]).stderr;
    wait_for("a refusal", || {
        retire(&fleet).contains("the master m3 must catch up first").then_some(())
    });
    assert_says(&fleet.run(&["cluster", "list"]).stderr, "m3: cannot connect to");
    fleet.start_nth_master(3, &[]);
    wait_for("the retirement", || retire(&fleet).is_empty().then_some(()));

    fleet.add_master(4, &[]);
    fleet.wait_for_voters(4);
    fleet.take_master(1);
    fleet.run(&["ping", "-a", "--profile", "master4/admin.toml"]).exits(0);
}

#[test]
fn uploads_outlive_their_leader_and_none_comes_back_once_it_is_replaced_or_deleted() {
    if !has_curl() {
        return;
    }
    let mut fleet = Fleet::start_cluster(1);
    let token = fleet.api("admin").token;
    // m1 hands each request to the leader.
    let ask = |fleet: &Fleet, path: &str, flags: &[&str]| {
        let api = Api { fleet, token: token.clone() };
        wait_for("a leader", || Some(api.ask(path, flags)).filter(|it| it.0 != 503))
    };
    let upload = |fleet: &Fleet, name: &str, text: &str| {
        assert_eq!(ask(fleet, &format!("/v1/files/site/{name}"), &["-XPUT", "-d", text]).0, 201);
    };
    let job = r#"{"kind":"push","all":true,"on_master":true,"source":"site","dest":"./"}"#;
    let push = |fleet: &Fleet| ask(fleet, "/v1/jobs", &["--json", job]);
    for name in ["a", "b"] {
        upload(&fleet, name, "old\n");
    }

    fleet.take_master(1);
    let second = fleet.leader();
    fleet.start_nth_master(1, &[]).wait_until_it_says("agents join at");
    upload(&fleet, "a", "new\n");
    assert_eq!(push(&fleet).0, 201);
    assert_eq!(["site/a", "site/b"].map(|name| fleet.written(1, name)), ["new\n", "old\n"]);
    fs::remove_dir_all(fleet.workdir(1).join("site")).unwrap();
    assert_eq!(ask(&fleet, "/v1/files/site/b", &["-XDELETE"]).0, 200);

    for other in [5 - second, second] {
        fleet.wait_for_voters(if other == second { 2 } else { 3 });
        let keeps_one =
            |keeper: &serde_json::Value| keeper["name"] == "m1" && keeper["artifacts"] == 1;
        if other == second {
            wait_for("m1's copy", || {
                fleet
                    .run(&["artifact", "keepers", "--json"])
                    .json()
                    .iter()
                    .any(keeps_one)
                    .then_some(())
            });
        }
        fleet.run(&["cluster", "remove", &format!("m{other}")]).exits(0);
    }
    fleet.wait_for_roles("m1 leader");
    assert_eq!(push(&fleet).0, 201);
    assert_eq!(fleet.written(1, "site/a"), "new\n");
    assert!(!fleet.workdir(1).join("site/b").exists());
}
