//! Where instances go, and what a change of the file does.

use super::*;

#[test]
fn a_files_mistakes_are_named_with_their_lines_and_nothing_changes() {
    let fleet = Fleet::start(1);
    fs::write(
        fleet.path("w.toml"),
        "name = 'w'\ncuont = 2\nhosts = 'h1'\n[task.a]\ncommand = 'x'\nmemory = 'lots'",
    )
    .unwrap();
    let refused = fleet.covey("deploy w.toml").exits(2);
    assert_says(&refused.stderr, "w.toml:2: cuont: this key is unknown");
    assert_says(&refused.stderr, "w.toml:6: task.a.memory: ");
    fleet
        .deploy("w", "", "command = 'x'\nartifact = 'none:1'")
        .refuses("w.toml:8: task.main.artifact");
    fleet.deploy("w", "hosts = 'h9'", SLEEP).refuses("h9");
    assert_eq!(fleet.covey("workload list --json").exits(0).stdout, "");
}

#[test]
fn a_change_that_needs_no_restart_causes_none_and_a_dry_run_changes_nothing() {
    let fleet = Fleet::start(2);
    fleet.deploy("w", "count = 2", SLEEP).exits(0);
    let first = fleet.pids(2);
    assert_says(&fleet.covey("deploy w.toml").exits(0).stderr, "nothing changes");

    fleet.write_workload("w", "count = 3\nlost_after = '2m'", SLEEP, "");
    let plan = fleet.covey("deploy w.toml --dry-run").exits(0).stdout;
    for part in ["version 2, and would restart nothing", "count = 2 -> 3", "keep running", "start"]
    {
        assert_says(&plan, part);
    }
    assert_eq!(fleet.shown("w", "version"), "1, 1");
    fleet.covey("deploy w.toml").exits(0);
    let third = fleet.pids(3).remove(2);
    fleet.covey("workload scale w 2 --wait").exits(0);
    assert!(!is_alive(&third) && first.iter().all(|pid| is_alive(pid)));
    assert_eq!(fleet.covey("workload history w --json").json().len(), 3);

    fleet.covey("workload remove w").refuses("first run `covey workload stop w`");
    fleet.covey("workload stop w").exits(0);
    assert!(!first.iter().any(|pid| is_alive(pid)));
    assert_eq!(fleet.shown("w", "state"), "stopped, stopped");
    fleet.covey("workload remove w").exits(0);
    wait_for("the folders to go", || {
        names_in(&fleet.path("data1/workloads/instances")).is_empty().then_some(())
    });
}

#[test]
fn an_instance_that_fits_nowhere_waits_and_says_why() {
    let mut fleet = Fleet::offering(3, &[]);
    fleet.covey("hosts label h[1-2] disk=ssd").exits(0);
    fleet.write_workload("w", "count = 3\nwhere = ['disk=ssd']", &format!("{SLEEP}\ncpus = 3"), "");
    fleet.covey("deploy w.toml --detach").exits(0);
    fleet.wait_to_show("w", "state reason", "running null, running null, pending no_fit");
    let why = fleet.covey("workload why w").exits(0).stdout;
    for part in [
        "1 instance is pending",
        "2 hosts: ",
        "CPU",
        "1 host: ",
        "disk=ssd",
        "What would fit: 1 CPU",
    ] {
        assert_says(&why, part);
    }
    wait_for("an alert", || {
        fleet.covey("alerts").stdout.contains("2 of 3 instances").then_some(())
    });
    fleet.restart_agent(2, &["--resource", "cpus=6"]);
    fleet.wait_to_show("w", "healthy", "true, true, true");
    assert_eq!(fleet.instances("w")[2]["host"], "h2");
}

#[test]
fn each_task_has_its_own_gpus_and_a_fixed_port_is_given_once_on_a_host() {
    let fleet = Fleet::offering(1, &["--resource", "gpu=3"]);
    let task = "command = 'echo $CUDA_VISIBLE_DEVICES $COVEY_RESOURCE_GPU of $COVEY_COUNT; exec sleep 1000'";
    fleet.deploy("one", "", &format!("{task}\nresources.gpu = 1\nports.x = 7777")).exits(0);
    fleet.deploy("two", "", &format!("{task}\nresources.gpu = 2")).exits(0);
    assert_eq!(fleet.covey("workload logs one").exits(0).stdout, "one/0 h1 main: 0 0 of 1\n");
    assert_eq!(fleet.covey("workload logs two").exits(0).stdout, "two/0 h1 main: 1,2 1,2 of 1\n");
    for (wish, cause) in [("resources.gpu = 1", "gpu"), ("ports.y = 7777", "7777")] {
        fleet.write_workload("more", "", &format!("{task}\n{wish}"), "");
        let plan = fleet.covey("deploy more.toml --dry-run").exits(0).stdout;
        assert_says(&plan, "wait for room");
        assert_says(plan.split_once("1 host: ").unwrap().1, cause);
    }
}

#[test]
fn instances_spread_over_a_label_and_wait_for_those_that_they_come_after() {
    let fleet = Fleet::start(3);
    fleet.covey("hosts label h[1-2] rack=a").exits(0);
    fleet.covey("hosts label h3 rack=b").exits(0);
    fleet.write_workload("web", "count = 4\nspread = ['rack']\nafter = ['db']", SLEEP, "");
    let web = fleet.spawn(&["deploy", "web.toml"]);
    web.wait_until_it_says("db to be healthy");
    fleet.deploy("db", "", "command = 'sleep 1000'\nhealth.command = '[ ! -e $FLEET/starts ]'\nhealth.every = '1h'").exits(0);
    web.wait().exits(0);
    let hosts = fleet.shown("web", "host");
    assert_eq!(["h1", "h2", "h3"].map(|host| hosts.matches(host).count()), [1, 1, 2]);
}
