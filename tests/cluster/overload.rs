//! The master stays up: through a disk that hangs or fills, a clock that jumps, huge requests, too many
//! connections, and peers and name servers that fall silent.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

/// A file system on which every write can be made to hang. Dropping it thaws it, which must come
/// before any process that is stuck in it is killed.
struct Freezable(Mount);

impl Freezable {
    fn at(folder: PathBuf) -> Option<Self> {
        let image = folder.with_extension("img");
        fs::create_dir_all(&folder).unwrap();
        fs::File::create(&image).unwrap().set_len(1 << 30).unwrap();
        let script = r#"mkfs.ext4 -q "$0" && mount -o loop "$0" "$1""#;
        let mounted = Command::new("sh").args(["-c", script]).arg(image).arg(&folder).output();
        needs("the right to mount an image", mounted.unwrap().status.success())
            .then(|| Self(Mount(folder)))
    }

    fn fsfreeze(&self, flag: &str) -> bool {
        Command::new("fsfreeze").arg(flag).arg(&self.0.0).output().unwrap().status.success()
    }
}

impl Drop for Freezable {
    fn drop(&mut self) {
        self.fsfreeze("--unfreeze");
    }
}

/// The first master, whose data folder may be a mount, and one host.
fn start(fleet: &mut Fleet, master: &mut Command) -> Process {
    let master = Process::spawn(master);
    master.wait_until_it_says("agents join at");
    add_host(fleet);
    master
}

fn add_host(fleet: &mut Fleet) {
    let token = fleet.token(&[]);
    fleet.add_agent(1, vec![covey(&[]).get_program().into()], &token);
    fleet.wait_until_online(1);
}

fn health(fleet: &Fleet) -> (u16, String) {
    Api { fleet, token: String::new() }.ask("/healthz", &[])
}

#[test]
fn a_leader_whose_disk_hangs_gives_way_and_says_so() {
    let mut fleet = Fleet::empty(&[]);
    let Some(disk) = Freezable::at(fleet.master_folder(1)).filter(|_| has_curl()) else { return };
    fleet.start_master();
    add_host(&mut fleet);
    for number in [2, 3] {
        fleet.add_master(number, &[]);
    }
    fleet.wait_for_roles("m1 leader, m2 follower, m3 follower");
    // The usual profile is on the frozen disk, and a client writes to it when it learns of masters.
    fs::copy(fleet.path("master/admin.toml"), fleet.path("copy.toml")).unwrap();

    assert!(disk.fsfreeze("--freeze"));
    let began = Instant::now();
    fleet.run_as("copy", &["exec", "-a", "echo $$ >>runs"]).exits(0);
    assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
    let (status, body) = health(&fleet);
    assert_eq!(status, 503);
    assert_says(&body, "look at its disk");

    assert!(disk.fsfreeze("--unfreeze"));
    fleet.wait_for_voters(3);
    assert_eq!((health(&fleet).0, fleet.written(1, "runs").lines().count()), (200, 1));
}

#[test]
fn a_lone_master_is_unhealthy_while_its_disk_hangs() {
    let mut fleet = Fleet::empty(&[]);
    let Some(disk) = Freezable::at(fleet.master_folder(1)).filter(|_| has_curl()) else { return };
    fleet.start_master();
    assert!(disk.fsfreeze("--freeze"));
    assert_eq!(health(&fleet).0, 503);
    assert!(disk.fsfreeze("--unfreeze"));
    assert_eq!(health(&fleet), (200, "ok\n".into()));
}

/// Gives the command the clock that the file `clock` sets.
fn with_clock<'a>(fleet: &Fleet, library: &Path, command: &'a mut Command) -> &'a mut Command {
    command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", fleet.path("clock"));
    command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
}

fn set_clock(fleet: &Fleet, offset: &str) {
    fs::write(fleet.path("clock.new"), offset).unwrap();
    fs::rename(fleet.path("clock.new"), fleet.path("clock")).unwrap();
}

#[test]
fn a_brief_jump_of_the_clock_changes_nothing_and_a_long_one_loses_nothing() {
    let Some(library) = faketime() else { return };
    let mut fleet = Fleet::empty(&["--keep-audit", "15s"]);
    set_clock(&fleet, "+0");
    let mut master = fleet.master();
    with_clock(&fleet, &library, &mut master);
    let master = start(&mut fleet, &mut master);
    fs::write(fleet.path("hourly.flow"), "ping -a\n").unwrap();
    fleet.run(&["schedule", "add", "hourly", "--cron", "@hourly", "hourly.flow"]).exits(0);
    let time_of_next_run = |fleet: &Fleet| {
        let shown = fleet.run(&["schedule", "list", "--json"]).exits(0).json();
        shown[0]["next"].as_str().unwrap().to_owned()
    };
    let planned = time_of_next_run(&fleet);

    set_clock(&fleet, "+100d");
    master.wait_until_it_says("clock has jumped by +8");
    fleet.restart_agent(1, &[]);
    let job = fleet.run(&["exec", "-a", "--json", "true"]).exits(0).id();

    // Jobs are kept for 90 days. The pass that forgets an audit record would have taken this one.
    master.wait_until_it_says("following this machine's clock again");
    wait_for("the first audit record to be forgotten", || {
        let mut list = fleet.client(&["audit", "list", "--json"]);
        let records = Process::spawn(with_clock(&fleet, &library, &mut list)).wait().json();
        let is_first = |record: &Value| record["number"] == 1;
        (!records.is_empty() && !records.iter().any(is_first)).then_some(())
    });

    set_clock(&fleet, "+0");
    wait_for("a client to get in", || fleet.run(&["status", "--json"]).json().pop());
    fleet.restart_agent(1, &[]);
    fleet.run(&["exec", "-a", "true"]).exits(0);
    assert_eq!(fleet.run(&["job", "show", &job, "--json"]).exits(0).statuses(), "h1 ok");
    // The hour may have turned meanwhile, and the month with it only if it was the last.
    wait_for("the schedule to come back", || {
        let next = time_of_next_run(&fleet);
        (next[..7] == planned[..7] || next.ends_with("-01T00:00:00Z")).then_some(())
    });
    // The master removes the library's shared memory only if it exits by itself.
    master.signal(Signal::TERM);
    master.wait().exits(0);
}

#[test]
fn jobs_start_while_a_large_topology_is_read() {
    let fleet = Fleet::start(1);
    fs::write(fleet.path("zones.toml"), "[zone.a]\nrelays = 'r'\nhosts = 'n[1-100000]'").unwrap();
    let began = Instant::now();
    let apply = fleet.spawn(&["topology", "apply", "zones.toml"]);
    let mut slowest = Duration::ZERO;
    while apply.stdout().is_empty() && apply.stderr().is_empty() {
        let asked = Instant::now();
        fleet.run(&["ping", "-a"]).exits(0);
        slowest = slowest.max(asked.elapsed());
    }
    assert_says(&apply.wait().exits(0).stdout, "add hosts n[1-100000]");
    assert!(slowest < began.elapsed() / 2, "{slowest:?} of {:?}", began.elapsed());
}

#[test]
fn event_streams_are_refused_before_they_use_up_the_masters_files() {
    const STREAMS: usize = 280;
    if !has_curl() {
        return;
    }
    let mut fleet = Fleet::empty(&[]);
    let usual = fleet.master();
    let mut limited = clean_command(&["/usr/bin/prlimit", "--nofile=256"]);
    let _master = start(&mut fleet, limited.arg(usual.get_program()).args(usual.get_args()));
    let job = fleet.run(&["exec", "-a", "--detach", HOLD]).exits(0).stdout.trim().to_owned();
    let flags = ["--http1.1", "--parallel", "--parallel-immediate", "--parallel-max", "300"];
    let streams =
        fleet.api("admin").start(&format!("/v1/jobs/{job}/events?after=[1-{STREAMS}]"), &flags);
    let answers = |text: &str| streams.stdout().matches(text).count();
    let taken = r#""event":"job""#;
    let refused = "too many connections for its limit of 256 open files";
    wait_for("every answer", || (answers(taken) + answers(refused) == STREAMS).then_some(()));
    assert!(answers(taken) > 100 && answers(refused) > 50);

    // A rotation of the CA makes the store write new files.
    fleet.run(&["ca", "rotate"]).exits(0);
    fleet.restart_agent(1, &[]);
    fleet.release();
    streams.wait().exits(0);
    fleet.run(&["exec", "-a", "true"]).exits(0);
}

fn pipe_into_wc(fleet: &Fleet, mebibytes: usize) -> Ended {
    let input = fleet.path("input");
    fs::File::create(&input).unwrap().set_len((mebibytes * MIB) as u64).unwrap();
    let mut exec = fleet.client(&["exec", "-a", "--json", "wc -c"]);
    Process::spawn(exec.stdin(fs::File::open(input).unwrap())).wait()
}

#[test]
fn input_is_refused_before_it_fills_the_masters_disk_and_its_room_comes_back() {
    let mut fleet = Fleet::empty(&[]);
    let Some(_disk) = Mount::tmpfs(fleet.master_folder(1), "300m") else { return };
    fleet.start_master();
    add_host(&mut fleet);
    let error = pipe_into_wc(&fleet, 400).exits(1).error_of("h1");
    assert_says(&error, "the master m1 has no room for it: its disk has");
    fs::write(fleet.path("script"), "#!/bin/sh\n".to_owned() + &"#\n".repeat(30 * MIB)).unwrap();
    fleet.run(&["exec", "-a", "--script", "script"]).refuses("has no room for it");
    wait_for("room", || (pipe_into_wc(&fleet, 8).statuses() == "h1 ok").then_some(()));
}

#[test]
fn input_is_refused_before_it_fills_a_standbys_disk() {
    let mut fleet = Fleet::start(1);
    let Some(_disk) = Mount::tmpfs(fleet.master_folder(2), "160m") else { return };
    fleet.add_master(2, &["--standby"]);
    let error = pipe_into_wc(&fleet, 400).exits(1).error_of("h1");
    assert_says(&error, "the master m2 has no room for it");
    fleet.wait_for_roles("m1 leader, m2 standby");
}

/// The master's open connections to a machine, a line each.
fn sockets_to(network: &Network, machine: &str) -> String {
    std::thread::sleep(Duration::from_millis(100));
    let mut sockets = network.enter("master");
    sockets.args(["/usr/bin/ss", "-Htno", "state", "established", "dst"]);
    Process::spawn(sockets.arg(network.address(machine, 1))).wait().exits(0).stdout
}

#[test]
fn a_paused_reader_keeps_its_connection_a_dead_one_loses_it_and_a_quiet_stream_is_kept_alive() {
    let machines: [(&str, &[u8]); 3] = [("master", &[1]), ("live", &[1]), ("dead", &[1])];
    let Some(mut network) = Network::start(&machines).filter(|_| has_curl()) else { return };
    network.start_agent("live", &["--join", &network.address("master", 1)]);
    network.wait_until_online();
    let output = |args: &[&str]| network.run(args).exits(0).stdout.trim().to_owned();
    let token = output(&["user", "token", "admin"]);
    let hold = "until [ -e release ]; do sleep 0.1; done";
    let loud = output(&["exec", "-a", "--detach", &format!("{hold}; printf %012000000d 0")]);
    let quiet = output(&["exec", "-a", "--detach", "while [ -e ../master ]; do sleep 1; done"]);
    let follow = |machine: &str, job: &str, version: &str| {
        let url = format!("https://{}:7441/v1/jobs/{job}/events", network.address("master", 1));
        let mut curl = network.enter(machine);
        curl.args(["/usr/bin/curl", "-sSN", version, "--cacert", "master/ca.pem"]);
        let curl = Process::spawn(curl.args(["--oauth2-bearer", &token, &url]));
        curl.wait_until_it_says(r#""event":"job""#);
        curl
    };
    let paused = ["--http1.1", "--http2"].map(|version| follow("live", &loud, version));
    for curl in paused.iter() {
        curl.signal(Signal::STOP);
    }
    fs::create_dir_all(network.folder.path().join("live")).unwrap();
    fs::write(network.folder.path().join("live/release"), "").unwrap();
    // HTTP/2 may stop at its own window first.
    wait_for("a shut window", || {
        sockets_to(&network, "live").contains("timer:(persist").then_some(())
    });
    let waiting = follow("live", &quiet, "--http2");
    let _unplugged = follow("dead", &quiet, "--http2");
    network.set_plugged("dead", 1, false);
    // With no route to it, the kernel does not back off, and always has data on its way.
    network.ip("master", &format!("neighbour flush to {}", network.address("dead", 1)));

    wait_for("the dead client to be dropped", || {
        sockets_to(&network, "dead").is_empty().then_some(())
    });
    assert_says(&waiting.stdout(), "\n{\"event\":\"keepalive\"}\n");
    output(&["job", "cancel", &quiet]);
    for curl in paused {
        curl.signal(Signal::CONT);
        assert_eq!(curl.wait().exits(0).output("live", "stdout").len(), 12_000_000);
    }
}

#[test]
fn a_silent_name_server_does_not_stop_a_dial_by_name() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(covey(&[]).get_program(), folder.path().join("covey")).unwrap();
    // The name is found in /etc/hosts, once the wait for the server has run out.
    let boot = r#"
        rm -f /etc/resolv.conf; printf 'nameserver 127.0.0.1\noptions timeout:6 attempts:1\n' >/etc/resolv.conf
        echo 'hosts: dns files' >/etc/nsswitch.conf; echo '127.0.0.1 m.test' >>/etc/hosts
        python3 -c 'import socket, signal
server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM); server.bind(("127.0.0.1", 53))
print("silent", flush=True); signal.pause()' &
        /mnt/covey master --data /run/master"#;
    let Some(machine) = Machine::alone(folder.path(), "m", boot) else { return };
    for it in ["silent", "agents join at"] {
        machine.first.wait_until_it_says(it);
    }
    let script = "export COVEY_PROFILE=/run/master/admin.toml
        /mnt/covey agent --data /run/agent --join m.test --token $(/mnt/covey token create) 2>/run/log &
        until grep -q 'connected to the master' /run/log; do ! grep cannot /run/log || exit 1; sleep 0.1; done";
    machine.run(script).exits(0);
}
