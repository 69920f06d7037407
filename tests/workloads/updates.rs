//! From one version to the next.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

impl Fleet {
    /// Writes `web.toml`, which serves a version of the artifact `app`.
    fn write_web(&self, version: &str, top: &str, update: &str) {
        self.put_version(version);
        self.write_workload("web", top, &format!("{SERVE}\nartifact = 'app:{version}'"), update);
    }
}

fn get_version(endpoint: &Value) -> std::io::Result<String> {
    let port = endpoint["ports"]["http"].as_u64().unwrap() as u16;
    let mut stream = TcpStream::connect((endpoint["ip"].as_str().unwrap(), port))?;
    stream.write_all(b"GET /version HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer.rsplit('\n').next().unwrap().into())
}

#[test]
fn no_request_through_the_endpoints_fails_during_an_update() {
    let fleet = Fleet::start(2);
    fleet.write_web("1", "count = 2", "");
    fleet.covey("deploy web.toml").exits(0);
    fleet.write_web("2", "count = 2", "");
    let (is_done, mut versions) = (AtomicBool::new(false), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let ended = fleet.covey("deploy web.toml");
            is_done.store(true, Ordering::Relaxed);
            ended.exits(0);
        });
        while !is_done.load(Ordering::Relaxed) {
            let endpoints = fleet.covey("endpoints web --json").exits(0).json();
            assert!(endpoints.len() >= 2);
            // The test's machine may stall for longer than an instance serves once it has left.
            let is_listed = |it| fleet.covey("endpoints web --json").json().contains(it);
            for endpoint in &endpoints {
                match get_version(endpoint) {
                    Ok(version) => versions.push(version),
                    Err(error) => assert!(!is_listed(endpoint), "{error}"),
                }
            }
        }
    });
    assert_eq!([versions.first().unwrap(), versions.last().unwrap()], ["1", "2"]);
    assert_eq!(fleet.shown("web", "version healthy"), "2 true, 2 true");
    fleet.covey("artifact remove app:2").refuses("web");
    fleet.covey("workload rollback web --wait").exits(0);
    assert_eq!(get_version(&fleet.covey("endpoints web --json").json()[0]).unwrap(), "1");
}

#[test]
fn a_failed_update_rolls_back_and_has_touched_no_healthy_instance() {
    let fleet = Fleet::start(2);
    fleet.deploy("w", "count = 2", SLEEP).exits(0);
    let old = fleet.pids(2);
    let failed = fleet.deploy_failing("w", "count = 2", "command = 'echo bad config; exit 3'");
    assert_says(&failed.stderr, "version 2 has failed, and was rolled back");
    assert_says(&failed.stderr, "bad config");
    fleet.write_workload(
        "w",
        "count = 2",
        "command = 'sleep 1000'\nhealth.command = 'false'",
        "within = '1s'",
    );
    assert_says(&fleet.covey("deploy w.toml").exits(1).stderr, "not healthy within 1s");
    assert_eq!(fleet.shown("w", "version healthy"), "1 true, 1 true");
    assert!(old.iter().all(|pid| is_alive(pid)));
}

#[test]
fn a_paused_update_goes_on_under_a_new_leader_and_in_place_where_there_is_no_room() {
    let mut fleet = Fleet::offering(2, &[]);
    let write = |fleet: &Fleet, mode| {
        fleet.write_workload(
            "w",
            "count = 2",
            &format!("{SLEEP}\ncpus = 3\nenv.MODE = '{mode}'"),
            "pause = 'confirm'",
        );
    };
    write(&fleet, "old");
    fleet.covey("deploy w.toml").exits(0);
    write(&fleet, "new");
    assert_says(&fleet.covey("deploy w.toml --dry-run").stdout, "once the old one has stopped");
    let deploy = fleet.spawn(&["deploy", "w.toml"]);
    deploy.wait_until_it_says("covey workload promote w");
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_to_show("w", "version healthy", "2 true, 1 true");
    fleet.covey("workload promote w").exits(0);
    deploy.wait().exits(0);
    assert_eq!(fleet.pids(4).iter().filter(|pid| is_alive(pid)).count(), 2);

    fleet.covey("workload restart w/1 --wait").exits(0);
    assert_eq!(
        fleet.pids(5).iter().map(|pid| is_alive(pid)).collect::<Vec<_>>(),
        [false, false, true, false, true]
    );
}

#[test]
fn a_flow_deploys_and_fails_with_its_deploy() {
    let fleet = Fleet::start(1);
    fleet.write_workload("w", "", "command = '{program} 1000'", "");
    let flow =
        fleet.flow("deploy w.toml --param program=sleep\nexec -w h1 true", &["--json"]).exits(0);
    assert_eq!(flow.steps(), "1 ok, 2 ok");
    fleet.write_workload("w", "", "command = '{program} 1000'", LONG_GATE);
    let flow =
        fleet.flow("deploy w.toml --param program=false\nexec -w h1 true", &["--json"]).exits(1);
    assert_says(&flow.flow_outcome(), "rolled back");
    fleet
        .flow("deploy w.toml --param program=a?b", &["--check"])
        .refuses("w.toml:7: task.main.command");
    assert_eq!(fleet.shown("w", "version healthy"), "1 true");
}

#[test]
fn a_version_that_was_never_whole_is_replaced_in_waves_and_comes_back_with_its_last_count() {
    let fleet = Fleet::offering(2, &[]);
    let deploy = |count: u32, task: &str| {
        fleet.write_workload(
            "w",
            &format!("count = {count}"),
            &format!("{task}\ncpus = 3"),
            "within = '1s'\nbatch = 1",
        );
        fleet.covey("deploy w.toml")
    };
    let broken = "command = 'sleep 1000'\nhealth.command = 'false'";
    deploy(3, SLEEP).exits(1);
    assert_says(&deploy(2, broken).exits(1).stderr, "was rolled back");
    fleet.wait_to_show("w", "healthy", "true, true, false");
    assert!(fleet.pids(3)[..2].iter().any(|pid| is_alive(pid)));

    // Tasks that have had no instance are not ones to go back to.
    deploy(1, SLEEP).exits(0);
    deploy(0, broken).exits(0);
    assert_says(&fleet.covey("workload scale w 2 --wait").exits(1).stderr, "was rolled back");
    assert_eq!(fleet.shown("w", "healthy"), "true, true");
}

#[test]
fn a_deploy_during_an_update_leaves_each_index_its_version_until_its_turn() {
    let fleet = Fleet::start(1);
    for (mode, shown) in [(1, "1, 1, 1"), (2, "2, 1, 1"), (0, "2, 2, 1"), (3, "3, 2, 1")] {
        fleet.write_workload(
            "w",
            "count = 3",
            &format!("{SLEEP}\nenv.MODE = {mode}"),
            "batch = 1\npause = 'confirm'",
        );
        fleet
            .covey(if mode == 0 { "workload promote w" } else { "deploy w.toml --detach" })
            .exits(0);
        fleet.wait_to_show("w", "version", shown);
        wait_for("the wave to end", || {
            (!fleet.covey("workload list").stdout.contains("updating")).then_some(())
        });
    }
    fleet.pids(6);
}

#[test]
fn the_running_version_heals_while_the_next_waits_for_another_workload() {
    let fleet = Fleet::start(2);
    fleet.deploy("w", "", SLEEP).exits(0);
    fleet.write_workload("w", "after = ['db']", "command = 'false'", "");
    fleet.covey("deploy w.toml --detach").exits(0);
    let host = fleet.host_of("w");
    fleet.covey(&format!("hosts drain h{host}")).exits(0);
    fleet.wait_to_show("w", "host version healthy", &format!("h{} 1 true", 3 - host));
}

#[test]
fn after_holds_a_deploy_only_for_its_time_and_never_a_rollback() {
    let fleet = Fleet::start(1);
    let deploy = |mode: u32| {
        fleet.write_workload(
            "w",
            "after = ['db']",
            &format!("{SLEEP}\nenv.MODE = {mode}"),
            "within = '3s'",
        );
        fleet.covey("deploy w.toml")
    };
    assert_says(&deploy(1).exits(1).stderr, "it waits for db to be healthy");
    assert_eq!(fleet.shown("w", "state reason"), "pending waiting");
    fleet.deploy("db", "", "command = 'sleep 1000'").exits(0);
    deploy(1).exits(0);
    deploy(2).exits(0);
    fleet.covey("workload stop db").exits(0);
    fleet.covey("workload scale db 2").refuses("is stopped");
    fleet.covey("workload rollback w --wait").exits(0);
    assert_says(&deploy(3).exits(1).stderr, "was rolled back");
    fleet.pids(3);
}
