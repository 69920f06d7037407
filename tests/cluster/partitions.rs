//! Three masters in network namespaces, which are killed and cut off.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::support::*;

const MASTERS: [&str; 3] = ["master", "second", "third"];
const HOSTS: [&str; 2] = ["h1", "h2"];

fn start() -> Option<Network> {
    let machines = MASTERS.iter().chain(&HOSTS).chain(&["client"]).map(|&name| (name, &[1][..]));
    let mut network = Network::start(&Vec::from_iter(machines))?;
    let join = network.address("master", 1);
    for host in HOSTS.iter() {
        network.start_agent(host, &["--join", &join]);
    }
    network.wait_until_online();
    let token =
        network.run(&["token", "create", "--role", "master", "--uses", "2"]).exits(0).stdout;
    for name in &MASTERS[1..] {
        network.start_master(name, &["--join", &join, "--token", token.trim()]);
    }
    wait_for_all(&network);
    Some(network)
}

fn run(network: &Network, args: &[&str]) -> Ended {
    Process::spawn(&mut network.command("client", args)).wait()
}

fn wait_for_all(network: &Network) {
    wait_for("three voters", || {
        let masters = run(network, &["cluster", "list", "--json"]).json();
        let is_ready = |it: &&serde_json::Value| {
            it["online"] == true && it["behind"] == 0 && it["role"] != "joining"
        };
        (masters.iter().filter(is_ready).count() == 3).then_some(())
    });
}

#[test]
fn a_minority_takes_nothing_and_says_why() {
    let Some(network) = start() else { return };
    network.set_plugged("master", 1, false);
    // At first it still believes that it leads.
    let unsure =
        Process::spawn(&mut network.command("master", &["group", "set", "minority", "h1"]));
    run(&network, &["exec", "-a", "true"]).exits(0);
    unsure.wait().exits(2);
    network
        .run(&["exec", "-a", "touch ran"])
        .refuses("it is in a minority, with 1 of 3 voting masters; it cannot reach");

    let leader = || run(&network, &["status", "--json"]).exits(0).json()[0]["leader"].clone();
    let elected = leader();
    network.set_plugged("master", 1, true);
    wait_for_all(&network);
    assert_eq!(leader(), elected);
    assert_eq!(run(&network, &["group", "list", "--json"]).exits(0).stdout, "");
    assert_eq!(run(&network, &["job", "list", "--json"]).exits(0).json().len(), 1);
}

#[test]
fn no_acknowledged_job_is_lost_in_a_hundred_kills_and_partitions() {
    let Some(mut network) = start() else { return };
    let submit =
        ["exec", "-a", "-t", "10m", "--lost-after", "10m", "--detach", "echo $COVEY_JOB >>runs"];
    let clients = [(); 3].map(|()| network.command("client", &submit));
    let is_over = &AtomicBool::new(false);
    let acknowledged = std::thread::scope(|scope| {
        let load = clients.map(|mut client| {
            scope.spawn(move || {
                let mut ids = String::new();
                while !is_over.load(Relaxed) {
                    // The client prints the id only once a master has acknowledged the job.
                    ids += str::from_utf8(&client.output().unwrap().stdout).unwrap();
                    std::thread::sleep(Duration::from_millis(100));
                }
                ids
            })
        });
        let faults = scope.spawn(|| inject_faults(&mut network)).join();
        is_over.store(true, Relaxed);
        faults.unwrap();
        load.map(|it| it.join().unwrap()).concat()
    });

    wait_for_all(&network);
    let is_idle = || {
        run(&network, &["status", "--json"]).json().pop().is_some_and(|it| it["running_jobs"] == 0)
    };
    wait_for("every job to end", || is_idle().then_some(()));
    let jobs = run(&network, &["job", "list", "--json", "--limit", "100000"]).exits(0).json();
    assert_eq!(jobs.iter().find(|job| job["summary"]["ok"] != 2), None);
    let known = BTreeSet::from_iter(jobs.iter().map(|job| job["id"].as_str().unwrap()));
    assert_eq!(acknowledged.lines().find(|id| !known.contains(id)), None);
    assert!(acknowledged.lines().count() >= 100, "there was next to no load");
    for host in HOSTS {
        let runs = fs::read_to_string(network.folder.path().join(host).join("runs")).unwrap();
        let mut runs = Vec::from_iter(runs.lines());
        runs.sort_unstable();
        assert!(runs.iter().eq(&known), "{host}");
    }
    run(&network, &["audit", "verify"]).exits(0);
}

/// Some outlast an election. One in four strikes two masters, and so leaves no majority.
fn inject_faults(network: &mut Network) {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..100 {
        let mut faults = MASTERS.map(|master| (master, random.bool()));
        random.shuffle(&mut faults);
        let faults = &faults[..if random.u8(..4) == 0 { 2 } else { 1 }];
        for &(master, is_kill) in faults {
            if is_kill { network.kill(master) } else { network.set_plugged(master, 1, false) }
        }
        std::thread::sleep(Duration::from_millis([0, 100, 300, 4000][random.usize(..4)]));
        for &(master, is_kill) in faults {
            if is_kill {
                network.start_master(master, &[])
            } else {
                network.set_plugged(master, 1, true)
            }
        }
        std::thread::sleep(Duration::from_millis(random.u64(..500)));
    }
}
