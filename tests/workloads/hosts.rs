//! Hosts that come and go.

use super::*;

#[test]
fn a_lost_hosts_instance_is_replaced_and_stops_when_the_host_returns() {
    let mut fleet = Fleet::start(2);
    let task = format!("{SLEEP}\nhealth.command = '[ ! -e $FLEET/hold$COVEY_HOST ]'");
    fleet.deploy("w", "lost_after = '1s'", &task).exits(0);
    let (host, old) = (fleet.host_of("w"), fleet.pids(1).remove(0));
    fs::write(fleet.path(&format!("holdh{}", 3 - host)), "").unwrap();
    fleet.kill_agent(host);
    let new = fleet.pids(2).remove(1);
    wait_for("the old instance to be given up", || {
        fleet.shown("w", "reason").contains("host_lost").then_some(())
    });
    // A host that returns before the replacement has proved itself keeps its instance.
    fs::remove_file(fleet.path(&format!("holdh{}", 3 - host))).unwrap();
    fleet.wait_to_show("w", "host healthy", &format!("h{} true", 3 - host));
    assert!(is_alive(&old));
    fleet.start_agent(host);
    wait_until_dead(&old);
    fleet.wait_to_show("w", "host healthy", &format!("h{} true", 3 - host));
    assert!(is_alive(&new));
}

#[test]
fn an_exclusive_instance_has_ended_before_the_next_starts_across_a_partition() {
    let Some(mut network) = Network::start(&[("master", &[1]), ("h1", &[1]), ("h2", &[1])]) else {
        return;
    };
    let join = network.address("master", 1);
    ["h1", "h2"].iter().for_each(|host| network.start_agent(host, &["--join", &join]));
    network.wait_until_online();
    let folder = network.folder.path().display();
    let file = format!(
        "name = 'db'\nhosts = 'h*'\nexclusive = true\nlost_after = '4s'\nupdate.healthy_for = '0s'\n[task.main]\n\
         volumes = ['{folder}']\ncommand = 'cd {folder}; trap \"\" TERM; flock -n lock sh -c \"echo $COVEY_HOST >>hosts; sleep 1000\"; touch clash'"
    );
    fs::write(network.folder.path().join("db.toml"), file).unwrap();
    network.run(&["deploy", "db.toml"]).exits(0);
    let hosts = || fs::read_to_string(network.folder.path().join("hosts")).unwrap_or_default();
    let first = wait_for("the task", || hosts().lines().next().map(String::from));
    network.set_plugged(&first, 1, false);
    wait_for("the other host", || hosts().lines().any(|it| it != first).then_some(()));
    network.set_plugged(&first, 1, true);
    network.wait_until_online();
    network.run(&["workload", "stop", "db"]).exits(0);
    assert!(!network.folder.path().join("clash").exists());
}

#[test]
fn a_drain_starts_the_new_instance_before_it_stops_the_old() {
    let fleet = Fleet::start(2);
    fleet.deploy("w", "", &format!("{SLEEP}\nhealth = {{ command = '[ ! -e $FLEET/hold$COVEY_HOST ]', every = '50ms' }}")).exits(0);
    let (from, old) = (fleet.host_of("w"), fleet.pids(1).remove(0));
    let hold = fleet.path(&format!("holdh{}", 3 - from));
    fs::write(&hold, "").unwrap();
    fleet.covey(&format!("hosts drain h{from}")).exits(0);
    fleet.pids(2);
    fleet.wait_to_show("w", "state healthy", "running true, running false");
    fs::remove_file(hold).unwrap();
    wait_until_dead(&old);
    fleet.wait_to_show("w", "host healthy", &format!("h{} true", 3 - from));
}

#[test]
fn a_system_workload_follows_its_hosts() {
    let mut fleet = Fleet::start(2);
    fleet.covey("hosts label h1 role=web").exits(0);
    fleet.deploy("w", "kind = 'system'\nhosts = 'h*!@role:db'", SLEEP).exits(0);
    let token = fleet.token(&[]);
    fleet.add_agent(3, vec![covey(&[]).get_program().into()], &token);
    fleet.wait_to_show("w", "healthy", "true, true, true");
    fleet.covey("hosts label h[1-2] role=db").exits(0);
    fleet.wait_to_show("w", "host healthy", "h3 true");
    assert_eq!(fleet.pids(3).iter().filter(|pid| is_alive(pid)).count(), 1);
    fleet.covey("workload scale w 2").refuses("one instance on each host");
}

#[test]
fn a_system_workload_leaves_hosts_in_waves_and_never_all_of_them() {
    let fleet = Fleet::start(3);
    fleet.deploy("w", "kind = 'system'", SLEEP).exits(0);
    fleet.deploy("w", "kind = 'system'\nwhere = ['arch=x86-64']", SLEEP).refuses("no host is in");
    fleet.write_workload(
        "w",
        "kind = 'system'\nhosts = 'h1'",
        SLEEP,
        "batch = 1\npause = 'confirm'",
    );
    let deploy = fleet.spawn(&["deploy", "w.toml"]);
    deploy.wait_until_it_says("promote");
    assert_eq!(fleet.shown("w", "healthy"), "true, true");
    fleet.covey("workload promote w").exits(0);
    deploy.wait().exits(0);
    assert_eq!(fleet.shown("w", "host"), "h1");
    fleet.pids(3);
}

#[test]
fn a_stop_is_not_complete_while_a_host_is_offline() {
    let mut fleet = Fleet::start(1);
    fleet.deploy("w", "", SLEEP).exits(0);
    fleet.kill_agent(1);
    assert_says(&fleet.covey("workload stop w").exits(1).stdout, "h1 is offline, and may run w/0");
    fleet.covey("workload remove w").exits(0);
    fleet.start_agent(1);
    wait_until_dead(&fleet.pids(1)[0]);
}
