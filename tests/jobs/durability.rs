//! A command runs once, and keeps its output and exit code, whatever dies around it.

use rustix::process::Signal;

use crate::support::*;

/// Notes each run, prints more than a tail before and after it is held, and exits with 3.
fn held_command() -> String {
    format!("echo $$ $PPID >>runs; seq 20000; {HOLD}; seq 20001 40000; exit 3")
}

#[track_caller]
fn assert_whole(fleet: &Fleet, ended: &Ended) {
    let expected = String::from_iter((1..=40_000).map(|number| format!("{number}\n")));
    assert!(ended.output("h1", "stdout") == expected.as_bytes());
    assert_eq!(ended.results()["h1"]["exit_code"], 3);
    assert_eq!(fleet.written(1, "runs").lines().count(), 1);
}

fn start_held(fleet: &Fleet, flags: &[&str]) -> (Process, Vec<String>) {
    let exec = fleet.spawn(&[&["exec", "-a", "--json"], flags, &[&held_command()]].concat());
    exec.wait_until_it_says("20000");
    (exec, fleet.written(1, "runs").split_whitespace().map(String::from).collect())
}

#[test]
fn a_task_goes_on_through_the_death_of_its_master_and_its_agent() {
    let mut fleet = Fleet::start(1);
    let (exec, _) = start_held(&fleet, &[]);
    fleet.kill_agent(1);
    fleet.kill_master();
    fleet.start_agent(1);
    fleet.start_master();
    fleet.wait_until_online(1);
    fleet.release();
    assert_whole(&fleet, &exec.wait().exits(1));
}

#[test]
fn a_task_that_ends_with_no_client_master_or_agent_is_reported_later() {
    let mut fleet = Fleet::start(1);
    let (exec, pids) = start_held(&fleet, &[]);
    let id = exec.job_id();
    drop(exec);
    fleet.kill_agent(1);
    fleet.kill_master();
    fleet.release();
    wait_for("the supervisor to leave", || (!is_alive(&pids[1])).then_some(()));
    fleet.start_master();
    fleet.start_agent(1);
    assert_whole(&fleet, &fleet.run(&["job", "watch", &id, "--json", "-S"]).exits(3));
    let files = || names_in(&fleet.path("data1/supervisors"));
    wait_for("all but the idle supervisor's socket to go", || (files().len() == 1).then_some(()));
}

#[test]
fn after_a_reboot_a_task_is_lost_and_runs_again_only_if_asked_to() {
    let mut fleet = Fleet::start(1);
    let (exec, pids) = start_held(&fleet, &[]);
    fleet.kill_agent(1);
    for pid in pids.iter().rev() {
        kill(pid);
    }
    fleet.release();
    fleet.start_agent(1);
    let lost = exec.wait().exits(1);
    assert_eq!((lost.statuses(), fleet.written(1, "runs").lines().count()), ("h1 lost".into(), 1));
    assert_says(&fleet.run(&["job", "output", &lost.id()]).exits(0).stdout, "h1: 20000\n");
    fleet.run(&["job", "retry", &lost.id()]).refuses("--include-lost");
    fleet.run(&["job", "retry", &lost.id(), "--include-lost", "-S"]).exits(3);
}

#[test]
fn a_cancel_reaches_a_lost_host_when_it_returns() {
    let mut fleet = Fleet::start(1);
    let (exec, pids) = start_held(&fleet, &["--lost-after", "3"]);
    fleet.kill_agent(1);
    let id = exec.wait().exits(1).id();
    assert_says(&fleet.run(&["job", "cancel", &id]).exits(0).stdout, "on 1 host");
    fleet.start_agent(1);
    wait_for("the task to end", || (!is_alive(&pids[0])).then_some(()));
    let late = || fleet.run(&["job", "show", &id]).stderr.contains("late result: h1: cancelled");
    wait_for("the late result", || late().then_some(()));
}

#[test]
fn an_offline_host_runs_a_command_only_if_it_returns_in_time() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    let missed = fleet.run(&["exec", "-a", "-t", "0.1", "--json", "touch missed"]).exits(1);
    assert_eq!(missed.statuses(), "h1 unreachable");
    let id = fleet.run(&["exec", "-a", "-t", "5m", "--detach", "touch awaited"]).exits(0).stdout;
    fleet.start_agent(1);
    fleet.run(&["job", "watch", id.trim()]).exits(0);
    assert_eq!(names_in(&fleet.workdir(1)), ["awaited"]);
}

#[test]
fn no_job_runs_twice_or_goes_missing_while_daemons_are_killed_at_random() {
    let mut fleet = Fleet::start(2);
    let mut random = fastrand::Rng::with_seed(3);
    let mut ids = Vec::new();
    for _ in 0..12 {
        let submit = ["exec", "-a", "-t", "5m", "--detach", "echo $COVEY_JOB | tee -a runs"];
        ids.extend((0..random.u8(1..4)).map(|_| fleet.run(&submit).exits(0).stdout));
        match random.u8(..4) {
            0 => {
                fleet.kill_master();
                fleet.start_master();
                fleet.wait_until_online(2);
            }
            other => fleet.restart_agent(1 + other % 2, &[]),
        }
    }
    for id in &ids {
        let watched = fleet.run(&["job", "watch", id.trim(), "-b", "-N"]).exits(0);
        assert_eq!(&watched.stdout, id);
    }
    for runs in [1, 2].map(|host| fleet.written(host, "runs")) {
        let mut runs = Vec::from_iter(runs.split_inclusive('\n'));
        runs.sort_unstable();
        assert_eq!(runs, ids);
    }
}

#[test]
fn a_command_can_clear_a_disk_that_is_too_full_for_its_output() {
    let fleet = Fleet::start(0);
    let Some(data) = Mount::tmpfs(fleet.path("data1"), "4m") else { return };
    let first = Process::spawn(fleet.agent(1).args(["--token", &fleet.token(&[])]));
    first.wait_until_it_says("connected to the master");
    assert!(std::fs::write(data.0.join("filler"), vec![1; 4 * MIB]).is_err());
    drop(first);
    let _second = Process::spawn(&mut fleet.agent(1));

    let cleared = fleet.run(&["exec", "-a", "seq 100000; sleep 0.2; rm ../data1/filler"]).exits(0);
    assert!(cleared.stdout == String::from_iter((1..=100_000).map(|it| format!("h1: {it}\n"))));
    assert!(!data.0.join("filler").exists());
}

#[test]
fn a_host_that_was_frozen_past_the_wait_does_not_start() {
    let fleet = Fleet::start(1);
    fleet.agent_process(1).signal(Signal::STOP);
    let lost = fleet.run(&["exec", "-a", "--json", "-t", "0", "--lost-after", "4", "touch ran"]);
    fleet.agent_process(1).signal(Signal::CONT);
    let late =
        || fleet.run(&["job", "show", &lost.id()]).stderr.contains("late result: h1: unreachable");
    wait_for("the late result", || late().then_some(()));
    assert!(!fleet.workdir(1).join("ran").exists());
}

#[test]
fn a_supervisor_outlasts_sigterm_and_a_shutdown_makes_its_task_lost() {
    let fleet = Fleet::start(1);
    let run = |command| fleet.run(&["exec", "-a", "--json", "-u", "1", command]).statuses();
    assert_eq!(run("kill $PPID; sleep 100"), "h1 timeout");
    assert_eq!([run("kill $PPID $$"), run("kill $$")], ["h1 lost", "h1 failed"]);
}
