//! Zones on networks with no route between them.

use std::fs;

use crate::support::*;

/// Three borders down one branch, and one down another.
const ZONES: &str = r#"
[zone.a]
relays = "ra"
cidrs = ["10.2.0.0/24"]
transport = "quic"

[zone.dmz]
parent = "a"
relays = "bastion"
dial = "down"
transport = "quic"
addresses = { bastion = "10.2.0.3" }

[zone.core]
parent = "dmz"
relays = "rc"
cidrs = ["10.4.0.0/24"]
transport = "quic"

[zone.b]
relays = "rb"
hosts = "web"
transport = "tcp"
"#;

fn start() -> Option<Network> {
    let mut net = Network::start(&[
        ("master", &[1]),
        ("ra", &[1, 2]),
        ("bastion", &[2, 3]),
        ("rc", &[3, 4]),
        ("db1", &[4]),
        ("db2", &[4]),
        ("rb", &[1, 5]),
        ("web", &[5]),
    ])?;
    // The bastion cannot dial its parent, and no UDP crosses the last border.
    net.ip("bastion", "rule add to 10.2.0.0/24 ipproto tcp dport 7440-7442 prohibit");
    net.ip("rc", "rule add ipproto udp blackhole");
    fs::write(net.folder.path().join("zones.toml"), ZONES).unwrap();
    net.run(&["topology", "apply", "zones.toml"]).exits(0);
    net.start_agent("bastion", &[]);
    for (name, upstream, on) in [
        ("ra", "master", 1),
        ("rb", "master", 1),
        ("rc", "bastion", 3),
        ("web", "rb", 5),
        ("db1", "rc", 4),
        ("db2", "rc", 4),
    ] {
        net.start_agent(name, &["--join", &net.address(upstream, on)]);
    }
    net.wait_until_online();
    Some(net)
}

fn route(net: &Network, host: &str) -> String {
    let route = net.run(&["topology", "route", host, "--json"]).json().remove(0);
    let hop =
        |hop: &serde_json::Value| format!("{} {}", hop["transport"], hop["host"]).replace('"', "");
    Vec::from_iter(route["hops"].as_array().unwrap().iter().map(hop)).join(", ")
}

#[test]
fn a_near_border_takes_up_quic_only_once_it_loses_packets() {
    let Some(mut net) = Network::start(&[("master", &[1]), ("relay", &[1])]) else { return };
    fs::write(net.folder.path().join("zones.toml"), "[zone.a]\nrelays = 'relay'").unwrap();
    net.run(&["topology", "apply", "zones.toml"]).exits(0);
    net.start_agent("relay", &["--join", &net.address("master", 1)]);
    net.wait_until_online();
    fs::write(net.folder.path().join("file"), random_bytes(4 * MIB)).unwrap();
    net.run(&["push", "-a", "file", "first"]).exits(0);
    assert_eq!(route(&net, "relay"), "tcp relay");

    // A queue this short drops the end of every burst.
    let shaper = "qdisc add dev eth1 root tbf rate 100mbit burst 4kb limit 8kb";
    assert!(
        net.enter("master").arg("/usr/sbin/tc").args(shaper.split(' ')).status().unwrap().success()
    );
    let mut copies = 0..;
    wait_for("QUIC", || {
        net.run(&["push", "-a", "file", &format!("copy{}", copies.next().unwrap())]).exits(0);
        (route(&net, "relay") == "quic relay").then_some(())
    });
}

#[test]
fn every_kind_of_job_works_three_borders_away_and_between_branches() {
    let Some(net) = start() else { return };
    let expected = "quic ra, quic bastion, tcp rc, tcp db1";
    wait_for("QUIC where it gets through", || (route(&net, "db1") == expected).then_some(()));
    assert_eq!(route(&net, "web"), "tcp rb, tcp web");
    let path = |name: &str| net.folder.path().join(name);
    let bytes = random_bytes(3 * MIB);
    fs::write(path("file"), &bytes).unwrap();

    net.run(&["push", "-a", "file", "./"]).exits(0);
    let exec =
        net.run(&["exec", "-w", "@zone:core", "--json", "echo $COVEY_ZONE; seq 100000"]).exits(0);
    assert_eq!(
        (exec.statuses(), exec.output("db2", "stdout").len()),
        ("db1 ok, db2 ok, rc ok".into(), 588_900)
    );
    assert!(exec.output("db1", "stdout").starts_with(b"core\n"));
    net.run(&["pull", "-a", "file", "pulled"]).exits(0);
    net.run(&["push", "-w", "web,rb", "db1:file", "across"]).exits(0);
    net.run(&["pull", "-w", "web", "file", "db2:back"]).exits(0);

    let inside = |args: &[&str]| {
        Process::spawn(net.command("db1", args).args(["--via", "127.0.0.1"])).wait()
    };
    inside(&["push", "-w", "web,db2,ra", "file", "via"]).exits(0);
    inside(&["pull", "-w", "web", "via", "fetched"]).exits(0);
    for copy in [
        "bastion/file",
        "pulled/db2/file",
        "pulled/rb/file",
        "web/across",
        "db2/back/web/file",
        "ra/via",
        "db2/via",
        "fetched/web/via",
    ] {
        assert!(fs::read(path(copy)).unwrap() == bytes, "{copy}");
    }
    Process::spawn(&mut net.command("db1", &["status"])).wait().refuses("no master can be reached");

    net.ip("bastion", "rule add ipproto udp blackhole");
    net.run(&["push", "-w", "db1", "file", "again"]).exits(0);
    wait_for("TCP to take over", || route(&net, "db1").contains("tcp bastion").then_some(()));
}
