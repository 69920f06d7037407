//! Batches: their output, their retries, their queue, and their ends.

use std::collections::BTreeSet;

use super::*;

const UNTIL_GO: &str = "echo x 0 $$ >>$FLEET/starts; until [ -e $FLEET/go ]; do sleep 0.05; done";

fn sorted(mut lines: Vec<&str>) -> Vec<&str> {
    lines.sort_unstable();
    lines
}

#[test]
fn every_index_runs_once_and_all_its_output_is_shown() {
    let fleet = Fleet::for_batches(2, &[]);
    let ended = fleet
        .batch("--count 120 --name b --cpus 0.5", "printf '%03d of %s' $COVEY_INDEX $COVEY_COUNT")
        .exits(0);
    assert_eq!(
        sorted(printed(&ended)),
        Vec::from_iter((0..120).map(|index| format!("{index:03} of 120")))
    );
    assert_says(&ended.stdout, "b has finished: 120 of 120 finished");
    assert_eq!(fleet.shown("b", "state restarts"), vec!["finished 0"; 120].join(", "));
    assert_eq!(fleet.covey("workload logs b").exits(0).stdout.lines().count(), 120);
    fleet.batch("--name b", "true").refuses("already a workload named b");
    fleet.batch("--memory lots", "true").refuses("covey: memory: `lots` is not an amount");
    fleet.covey("workload remove b").exits(0);
}

#[test]
fn failures_are_retried_elsewhere_grouped_by_cause_and_can_be_run_again() {
    let fleet = Fleet::for_batches(2, &[]);
    let task = "command = 'echo $COVEY_INDEX $COVEY_HOST >>$FLEET/tries; [ -e $FLEET/mended ] && exit; case $COVEY_INDEX in [124]) echo no $COVEY_INDEX; exit 3;; 5) kill -9 $$;; esac'";
    let ended = fleet.deploy("b", "kind = 'batch'\ncount = 6\nretries = 1", task).exits(1);
    assert_says(&ended.stderr, "b has failed: 2 of 6 finished, 4 failed, 4 retries");
    assert_says(&ended.stderr, "3 indices (1-2,4): exited with code 3, and printed: no 1");
    assert_says(&ended.stderr, "index 5: killed by signal 9");
    let tries = || {
        Vec::from_iter(fs::read_to_string(fleet.path("tries")).unwrap().lines().map(String::from))
    };
    assert_eq!(BTreeSet::from_iter(tries()).len(), 10, "a retry had its failure's host");

    fs::write(fleet.path("mended"), "").unwrap();
    assert_says(&fleet.covey("deploy b.toml").exits(1).stderr, "nothing changes");
    fleet.covey("workload retry b --wait").exits(0);
    assert_eq!(tries().len(), 14);
    fleet.covey("workload restart b/0 --wait").exits(0);
    fleet.covey("workload scale b 7 --wait").exits(0);
    assert_eq!(tries().len(), 16);
    fleet.covey("deploy b.toml --restart").exits(0);
    assert_eq!(tries().len(), 22);
}

#[test]
fn a_batch_outlives_its_master_and_its_agent_with_no_second_start_and_no_line_twice() {
    let mut fleet = Fleet::for_batches(1, &[]);
    let task = format!("command = 'echo before; {UNTIL_GO}; echo after'\ncpus = 2");
    fleet.write_workload("b", "kind = 'batch'\ncount = 3", &task, "");
    let client = fleet.spawn(&["deploy", "b.toml"]);
    let first = fleet.pids(2);
    wait_for("live output", || (client.stdout().matches("before").count() == 2).then_some(()));
    fleet.kill_master();
    fleet.stop_agent_gently(1);
    fs::write(fleet.path("go"), "").unwrap();
    first.iter().for_each(|pid| wait_until_dead(pid));
    fleet.start_master();
    fleet.offer(1, &[]);
    give_own_cgroup(fleet.agent_process(1));
    let ended = client.wait().exits(0);
    assert_eq!(sorted(printed(&ended)), ["after", "after", "after", "before", "before", "before"]);
    fleet.pids(3);
}

#[test]
fn a_lost_hosts_index_runs_elsewhere_and_is_recorded_once() {
    let mut fleet = Fleet::for_batches(2, &[]);
    fleet.write_workload(
        "b",
        "kind = 'batch'\nlost_after = '1s'\nretries = 0",
        &format!("command = '{UNTIL_GO}'"),
        "",
    );
    fleet.covey("deploy b.toml --detach").exits(0);
    fleet.pids(1);
    let lost = fleet.host_of("b");
    fleet.stop_agent_gently(lost);
    fleet.pids(2);
    fs::write(fleet.path("go"), "").unwrap();
    let finished = format!("finished h{}", 3 - lost);
    fleet.wait_to_show("b", "state host", &finished);
    fleet.start_agent(lost);
    let folders = fleet.path(&format!("data{lost}/workloads/instances"));
    wait_for("its folder to go", || fs::read_dir(&folders).unwrap().next().is_none().then_some(()));
    assert_eq!(fleet.shown("b", "state host"), finished);
}

#[test]
fn an_exit_with_0_after_term_is_no_finish_and_ctrl_c_stops_a_batch() {
    let fleet = Fleet::for_batches(1, &[]);
    let client = fleet.spawn(&batch_words(
        "--name b --count 2 --cpus 4",
        "trap 'exit 0' TERM; echo began; sleep 1000 & wait",
    ));
    wait_for("its start", || client.stdout().contains("began").then_some(()));
    client.signal(rustix::process::Signal::INT);
    client.wait().exits(130);
    fleet.wait_to_show("b", "state", "stopped, stopped");
    assert_says(&fleet.covey("workload show b").stdout, "b is stopped: 0 of 2 finished");
}

#[test]
fn flows_and_other_workloads_wait_for_a_batch() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet.write_workload(
        "first",
        "kind = 'batch'\nretries = 0",
        "command = 'sleep 0.3; echo first >>$FLEET/order; exit {code}'",
        "",
    );
    fleet.write_workload(
        "second",
        "kind = 'batch'\nafter = ['first']",
        "command = 'echo second >>$FLEET/order'",
        "",
    );
    fleet.covey("deploy first.toml --param code=1 --detach").exits(0);
    assert_says(
        &fleet.covey("deploy second.toml").exits(1).stderr,
        "it comes after first, which has not finished",
    );

    let order = fleet.path("order").display().to_string();
    for code in [1, 0] {
        let flow = format!(
            "deploy first.toml --param code={code} --restart\nexec -a 'echo step >>{order}'\n"
        );
        fs::write(fleet.path("f.flow"), flow).unwrap();
        fleet.covey("run f.flow").exits(code);
    }
    fleet.covey("workload retry second --wait").exits(0);
    assert_eq!(fs::read_to_string(order).unwrap(), "first\nfirst\nfirst\nstep\nsecond\n");
}

#[test]
fn small_instances_do_not_starve_a_large_one() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet
        .batch("--name small --count 10000 --cpus 1 --detach", "sleep 0.$((COVEY_INDEX % 3 + 1))")
        .exits(0);
    fleet.batch("--cpus 4", "true").exits(0);
    assert_says(&fleet.covey("workload stop small").exits(0).stdout, "small is stopped");
}

#[test]
fn a_retry_returns_to_its_host_if_no_other_has_room_and_shows_only_its_own_output() {
    let fleet = Fleet::for_batches(2, &[]);
    fleet.deploy("full", "hosts = 'h2'", "command = 'exec sleep 1000'\ncpus = 4").exits(0);
    let task = "command = 'cat $FLEET/input'\ncpus = 1";
    fleet.deploy("b", "kind = 'batch'\nretries = 1", task).exits(1);
    fs::write(fleet.path("input"), "mended\n").unwrap();
    assert_eq!(printed(&fleet.covey("workload retry b --wait").exits(0)), ["mended"]);
}

#[test]
fn a_cancelled_flow_has_stopped_its_batch_before_it_cleans_up() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet.write_workload("b", "kind = 'batch'", SLEEP, "");
    fs::write(fleet.path("f.flow"), "deploy b.toml\n").unwrap();
    let id = fleet.covey("run f.flow --detach").exits(0).stdout;
    let pid = fleet.pids(1).remove(0);
    fleet.run(&["job", "cancel", id.trim()]).exits(0);
    fleet.run(&["job", "watch", id.trim()]).exits(1);
    assert!(!is_alive(&pid));
}
