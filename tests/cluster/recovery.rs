//! A fleet that comes back from a standby or a backup, and history that is forgotten.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

/// A rollout that has run on h1, and waits to be told to go on to h2, and then to h3.
fn start_rollout(fleet: &Fleet) -> String {
    let flags = ["--batch", "1", "--pause", "confirm", "--detach", "echo $COVEY_JOB >>runs"];
    let id = fleet.run(&[&["exec", "-a"], &flags[..]].concat()).exits(0).stdout.trim().to_owned();
    wait_for_results(fleet, &id, 1);
    id
}

#[track_caller]
fn wait_for_results(fleet: &Fleet, id: &str, count: usize) {
    let results = || fleet.run(&["job", "show", id, "--json"]).results().len();
    wait_for("results", || (results() == count).then_some(()));
}

/// The master's copy knows of only the first of two hosts that have run it.
#[track_caller]
fn assert_finishes_without_repeats(fleet: &Fleet, id: &str) {
    fleet.wait_until_online(3);
    fleet.run(&["ping", "-a"]).exits(0);
    let ran = || (1..=3).filter(|&host| fleet.workdir(host).join("runs").exists()).count();
    assert_eq!(ran(), 2);
    for results in [2, 3] {
        fleet.run(&["job", "continue", id]).exits(0);
        wait_for_results(fleet, id, results);
    }
    fleet.run(&["job", "watch", id]).exits(0);
    for host in 1..=3 {
        assert_eq!(fleet.written(host, "runs"), format!("{id}\n"));
    }
    fleet.run(&["audit", "verify"]).exits(0);
}

#[test]
fn a_promoted_standby_takes_over_the_hosts_and_fences_the_old_master() {
    let mut fleet = Fleet::start(3);
    fleet.add_master(2, &["--standby"]);
    let id = start_rollout(&fleet);
    fleet.wait_for_roles("m1 leader, m2 standby");
    fleet.take_master(2);
    Process::spawn(fleet.nth_master(2).arg("--promote")).wait().refuses("m1 is still running");
    // Having no vote, it is not missed.
    fleet.run(&["job", "continue", &id]).exits(0);
    wait_for_results(&fleet, &id, 2);

    fleet.kill_master();
    let promoted = fleet.start_nth_master(2, &["--promote"]);
    promoted.wait_until_it_says("agents join at");
    for part in [
        "it last heard from the leader at 20",
        "commits behind",
        &format!("these jobs are paused: {id}"),
    ] {
        assert_says(&promoted.stderr(), part);
    }
    assert_finishes_without_repeats(&fleet, &id);

    for _ in 0..2 {
        Process::spawn(&mut fleet.master())
            .wait()
            .refuses("m2 has been promoted or restored in its place");
    }
    fleet.start_nth_master(2, &["--promote"]).wait_until_it_says("--promote is ignored");
    fleet.wait_for_roles("m2 leader");

    // Later it has a follower, which is lost with the majority.
    fleet.start_nth_master(2, &[]).wait_until_it_says("agents join at");
    fleet.add_master(3, &[]);
    fleet.wait_for_voters(2);
    fleet.take_master(3);
    fleet.start_nth_master(2, &["--promote"]).wait_until_it_says("promoted m2");
    fleet.wait_for_roles("m2 leader");
    fleet.run(&["ping", "-a"]).exits(0);
}

#[test]
fn a_restored_rollout_does_not_go_on_by_itself_and_a_retry_repeats_no_host() {
    let mut fleet = Fleet::start(2);
    let exec =
        fleet.spawn(&["exec", "-a", "--json", "--batch", "1", &format!("echo $$ >>runs; {HOLD}")]);
    let id = exec.job_id();
    fleet.written(1, "runs");
    fleet.run(&["backup", "backup"]).exits(0);
    fleet.release();
    exec.wait().exits(0);
    fleet.kill_master();
    fs::remove_dir_all(fleet.path("master")).unwrap();
    fleet.start_nth_master(1, &["--restore", "backup"]).wait_until_it_says("agents join at");
    wait_for_results(&fleet, &id, 1);
    fleet.run(&["ping", "-a"]).exits(0);
    assert_says(&fleet.run(&["job", "show", &id]).stdout, "h2: waiting");

    fleet.run(&["job", "cancel", &id]).exits(0);
    assert_eq!(fleet.run(&["job", "watch", &id, "--json"]).statuses(), "h1 ok, h2 lost");
    fleet.run(&["job", "retry", &id]).refuses("--include-lost");
    wait_for("h2's word", || {
        fleet.run(&["job", "show", &id]).stderr.contains("late result: h2: ok").then_some(())
    });
    assert_eq!(fleet.written(2, "runs").lines().count(), 1);
}

#[test]
fn a_backup_brings_the_fleet_back_and_hosts_shun_the_master_that_it_replaced() {
    let mut fleet = Fleet::start(3);
    let id = start_rollout(&fleet);
    let token = fleet.token(&[]);
    fleet.run(&["backup", "backup"]).exits(0);
    assert_eq!(fleet.path("backup").metadata().unwrap().mode() & 0o777, 0o600);
    fleet.run(&["job", "continue", &id]).exits(0);
    wait_for_results(&fleet, &id, 2);
    fleet.kill_master();

    let restore =
        |fleet: &Fleet, file| Process::spawn(fleet.master().args(["--restore", file])).wait();
    restore(&fleet, "backup").refuses("has a store already");
    fs::rename(fleet.path("master"), fleet.path("old")).unwrap();
    let whole = fs::read(fleet.path("backup")).unwrap();
    fs::write(fleet.path("short"), &whole[..whole.len() / 2]).unwrap();
    restore(&fleet, "short").refuses("cannot restore from short: it is cut short");
    restore(&fleet, "old/ca.pem").refuses("it is not a backup");
    fleet.start_nth_master(1, &["--restore", "backup"]).wait_until_it_says("agents join at");
    assert_finishes_without_repeats(&fleet, &id);
    fleet.run(&["ping", "-a", "--profile", "old/admin.toml"]).exits(0);
    Process::spawn(fleet.agent(4).args(["--token", &token]))
        .wait()
        .refuses("not one that this master knows");

    fleet.kill_master();
    fs::remove_dir_all(fleet.path("master")).unwrap();
    fs::rename(fleet.path("old"), fleet.path("master")).unwrap();
    fleet.start_master();
    fleet.agent_process(1).wait_until_it_says("a master that has since been replaced");
    assert_eq!(fleet.run(&["ping", "-w", "h1", "-t", "0", "--json"]).statuses(), "h1 unreachable");
}

#[test]
fn history_is_forgotten_by_size_and_by_age_but_not_a_running_job() {
    let mut fleet = Fleet::start_with(1, &["--keep-size", "20kB"]);
    fs::write(fleet.path("early"), fleet.run(&["audit", "list", "--json"]).stdout).unwrap();
    let running = fleet.spawn(&["exec", "-a", "--json", HOLD]);
    let held = running.job_id();
    let long = format!(": {}", "x".repeat(1500));
    let ids = [(); 20].map(|()| fleet.run(&["exec", "-a", "--json", &long]).exits(0).id());
    let has = |fleet: &Fleet, id: &str| {
        let events = fleet.run(&["job", "show", id, "--json"]).json();
        events.iter().any(|event| event["id"] == id)
    };
    wait_for("the oldest to go", || (!has(&fleet, &ids[0])).then_some(()));
    fleet.run(&["job", "show", &ids[0]]).refuses("there is no job");
    assert!(has(&fleet, &ids[19]) && has(&fleet, &held));
    let first = || fleet.run(&["audit", "list", "--json"]).exits(0).json().remove(0);
    wait_for("the oldest records to go", || (first()["number"] != 1).then_some(()));
    fs::write(fleet.path("export"), fleet.run(&["audit", "list", "--json"]).stdout).unwrap();
    fleet.run(&["audit", "verify", "export"]).exits(0);
    assert_says(
        &fleet.run(&["audit", "verify", "early"]).exits(1).stdout,
        "the file cannot be compared",
    );
    fleet.run(&["audit", "reconcile"]).exits(0);

    fleet.release();
    running.wait().exits(0);
    fleet.start_nth_master(1, &["--keep-jobs", "10s"]).wait_until_it_says("agents join at");
    wait_for("every job to go", || {
        fleet.run(&["job", "list", "--json"]).exits(0).stdout.is_empty().then_some(())
    });
    fleet.wait_until_online(1);
    fleet.run(&["audit", "reconcile"]).exits(0);
}
