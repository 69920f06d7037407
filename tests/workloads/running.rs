//! What a host does for its tasks.

use super::*;

#[test]
fn tasks_outlive_the_agent_and_the_master_and_restart_without_either_being_asked() {
    let mut fleet = Fleet::start(1);
    fleet.deploy("w", "", SLEEP).exits(0);
    let first = fleet.pids(1).remove(0);
    fleet.kill_master();
    fleet.stop_agent_gently(1);
    fleet.start_agent(1);
    fleet.restart_agent_alone(1);
    assert!(is_alive(&first));
    kill(&first);
    let second = fleet.pids(2).remove(1);
    fleet.start_master();
    fleet.wait_to_show("w", "state healthy restarts reason", "running true 1 exited");

    // A reboot kills the supervisor too.
    fleet.kill_master();
    fleet.stop_agent(1);
    let stat = fs::read_to_string(format!("/proc/{second}/stat")).unwrap();
    kill(stat.split(' ').nth(3).unwrap());
    fleet.start_agent(1);
    let third = fleet.pids(3).remove(2);
    assert!(is_alive(&third) && !is_alive(&second));
}

#[test]
fn an_out_of_memory_kill_is_named() {
    let fleet = Fleet::offering(1, &[]);
    let probe = fleet.covey("exec -a --memory 1GB true");
    if !needs("cgroups that it can write", !probe.stderr.contains("cannot enforce")) {
        return;
    }
    let failed = fleet.deploy_failing("w", "", "command = 'exec tail /dev/zero'\nmemory = '32MiB'");
    assert_says(&failed.stderr, "out of memory: killed at the limit of 32 MiB");
    assert_eq!(fleet.shown("w", "reason"), "out_of_memory");
    wait_for("an alert", || {
        fleet.covey("alerts --json").stdout.contains("crash_loop").then_some(())
    });
}

#[test]
fn a_task_that_stays_unhealthy_leaves_its_endpoints_and_restarts() {
    let fleet = Fleet::start(1);
    let check =
        "health = { command = '[ ! -e $FLEET/sick ] || { echo no disk; false; }', every = '50ms' }";
    fleet.deploy("w", "", &format!("{SLEEP}\n{check}")).exits(0);
    fs::write(fleet.path("sick"), "").unwrap();
    wait_until_dead(&fleet.pids(2)[0]);
    fleet.wait_to_show("w", "healthy reason", "false unhealthy");
    assert_says(&fleet.shown("w", "error"), "no disk");
    assert_eq!(fleet.covey("endpoints w --json").exits(0).stdout, "");
    fs::remove_file(fleet.path("sick")).unwrap();
    fleet.wait_to_show("w", "healthy restarts", "true 1");
}

#[test]
fn an_instance_that_keeps_failing_moves() {
    let fleet = Fleet::start(2);
    fleet.covey("hosts label h1 disk=ssd").exits(0);
    fleet
        .deploy("w", "prefer = ['disk=ssd']", "command = '[ $COVEY_HOST = h2 ] && exec sleep 1000'")
        .exits(0);
    assert_eq!(fleet.shown("w", "host healthy"), "h2 true");
}

#[test]
fn a_task_that_ignores_term_is_killed_with_all_its_processes() {
    let fleet = Fleet::start(1);
    let task = "command = 'trap \"\" TERM; setsid sleep 1000 & echo x 0 $! >$FLEET/starts; wait'\nstop_within = '200ms'";
    fleet.deploy("w", "", task).exits(0);
    let child = fleet.pids(1).remove(0);
    fleet.covey("workload stop w").exits(0);
    assert!(!is_alive(&child));
}

#[test]
fn logs_stay_within_their_cap_and_are_followed_on_all_instances() {
    let fleet = Fleet::offering(2, &["--log-size", "1MB"]);
    let task = "command = 'seq 600000; echo \"\\033[2Jend $COVEY_INDEX\" >&2; exec sleep 1000'";
    fleet.deploy("w", "", task).exits(0);
    let tail = || fleet.covey("workload logs w/0 -n 2 --json").exits(0).json();
    wait_for("the output", || (tail().first()?["line"] == "600000").then_some(()));
    let lines = fleet.covey("workload logs w --json").exits(0).json();
    let numbers =
        Vec::from_iter(lines.iter().flat_map(|it| it["line"].as_str().unwrap().parse::<u32>()));
    assert!((60_000..150_000).contains(&numbers.len()), "{} lines", numbers.len());
    assert!(numbers[1..].windows(2).all(|pair| pair[0] + 1 == pair[1]));

    let follower = fleet.spawn(&["workload", "logs", "w", "-f", "-n", "1"]);
    fleet.covey("workload scale w 2").exits(0);
    let has_all = |text: String| text.contains("end 0") && text.contains("end 1");
    wait_for("both instances' lines", || has_all(follower.stdout()).then_some(()));
    assert!(!follower.stdout().contains('\x1b'));
}

#[test]
fn a_task_and_its_children_die_with_their_supervisor_even_with_no_agent() {
    let mut fleet = Fleet::start(1);
    fleet.deploy("w", "", "command = 'sleep 1000 & echo x 0 $PPID >$FLEET/starts; echo x 0 $! >>$FLEET/starts; wait'").exits(0);
    let pids = fleet.pids(2);
    fleet.stop_agent(1);
    kill(&pids[0]);
    wait_until_dead(&pids[1]);
}

#[test]
fn a_check_may_print_more_than_a_pipe_holds() {
    let fleet = Fleet::start(1);
    fleet
        .deploy("w", "", &format!("{SLEEP}\nhealth.command = 'head -c 300000 /dev/zero'"))
        .exits(0);
}

#[test]
fn two_tasks_artifacts_share_the_folder_unless_they_differ_in_a_file() {
    let fleet = Fleet::start(1);
    for (name, own) in [("a", "a"), ("b", "b"), ("c", "a")] {
        make_folder(&fleet.path(name), &[("LICENSE", "the same"), (&format!("bin/{own}"), name)]);
        fleet.covey(&format!("artifact put {name}:1 {name}")).exits(0);
    }
    let deploy = |other: &str| {
        let task = format!(
            "artifact = 'a:1'\ncommand = 'cat bin/*; exec sleep 1000'\n[task.side]\nartifact = '{other}:1'\n{SLEEP}"
        );
        fleet.write_workload("w", "", &task.replace("$FLEET", "."), "within = '3s'");
        fleet.covey("deploy w.toml")
    };
    deploy("b").exits(0);
    assert_eq!(fleet.covey("workload logs w").stdout, "w/0 h1 main: ab\n");
    assert_says(&deploy("c").exits(1).stderr, "both have bin/a");
}
