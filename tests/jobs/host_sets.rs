//! Host sets, against ClusterShell's `nodeset` and against a real fleet.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use fastrand::Rng;

use crate::support::*;

/// ClusterShell's `nodeset`, in one process for all the questions of a test.
struct Nodeset {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Nodeset {
    /// `None` if the test must be skipped.
    fn start() -> Option<Self> {
        // Only the Python that runs `nodeset` is sure to have its library.
        let script = std::fs::read_to_string(tool("nodeset")?.get_program()).unwrap();
        let mut python = script.lines().next().unwrap().trim_start_matches("#!").split_whitespace();
        let mut command = Command::new(python.next().unwrap());
        command.args(python).arg(in_repository("tests/jobs/nodeset.py"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        Some(Self { process, answers })
    }

    /// `None` if it refuses the set.
    fn ask(&mut self, flag: &str, set: &str) -> Option<String> {
        writeln!(self.process.stdin.as_ref().unwrap(), "{flag}\t{set}").unwrap();
        let answer = self.answers.next().unwrap().unwrap();
        answer.strip_prefix("0\t").map(String::from)
    }
}

impl Drop for Nodeset {
    /// Waiting closes its input, which ends it.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}

fn ours(verb: &str, set: &str) -> Option<String> {
    let output = covey(&["hosts", verb, set]).output().unwrap();
    output
        .status
        .success()
        .then(|| String::from_utf8(output.stdout).unwrap().trim().replace('\n', " "))
}

fn range(rng: &mut Rng) -> String {
    let first = rng.u32(..14) + rng.choice([0, 0, 0, 90]).unwrap();
    let width = rng.choice([1, 1, 2, 3]).unwrap();
    let last = first + rng.u32(..12);
    match rng.u8(..4) {
        0 => format!("{first:0width$}"),
        1 => format!("{first:0width$}-{last:0width$}/{}", rng.u8(1..4)),
        _ => format!("{first:0width$}-{last:0width$}"),
    }
}

fn set(rng: &mut Rng, shapes: &[&str]) -> String {
    let mut set = String::new();
    for term in 0..rng.u8(1..5) {
        set.extend(rng.choice([',', ',', ',', '!', '&', '^']).filter(|_| term > 0));
        for c in rng.choice(shapes).unwrap().chars() {
            match (c, rng.u8(..4)) {
                ('#', 0) => set += &rng.u8(..12).to_string(),
                ('#', count) => {
                    set +=
                        &format!("[{}]", Vec::from_iter((0..count).map(|_| range(rng))).join(","))
                }
                _ => set.push(c),
            }
        }
    }
    set
}

#[test]
fn sets_of_one_dimension_expand_and_fold_as_nodeset_does() {
    let Some(mut nodeset) = Nodeset::start() else { return };
    let mut rng = Rng::with_seed(1);
    let fixed = [
        "n1[0-2]5",
        "n[1-2]0",
        "n[3-1]",
        "n[01-3]",
        "n1,,n2",
        "n[1-2][3-4]",
        "n[ 1 - 3, 5]",
        "n[1",
        "n[]",
    ];
    let random = std::iter::repeat_with(|| set(&mut rng, &["n#", "n#", "n#", "web-#.dc", "lb"]));
    for set in fixed.map(String::from).into_iter().chain(random.take(150)) {
        assert_eq!(ours("--expand", &set), nodeset.ask("-e", &set), "{set}");
        let folded = ours("--fold", &set);
        let theirs = nodeset.ask("-f", &set);
        // After a padded number, `nodeset` may split a run at 100. Ours must then be the shorter.
        if folded != theirs {
            let folded = folded.unwrap();
            let theirs = theirs.unwrap();
            assert!(
                theirs.contains("99,100") && folded.len() <= theirs.len(),
                "{folded} is not {theirs}"
            );
            assert_eq!(nodeset.ask("-e", &folded), nodeset.ask("-e", &set), "{set}");
        }
    }
}

/// Such a set has many equally short foldings, so ours need only mean the same to `nodeset`.
#[test]
fn sets_of_several_dimensions_hold_the_same_hosts_as_nodesets() {
    let Some(mut nodeset) = Nodeset::start() else { return };
    let hosts = |list: Option<String>| {
        list.map(|list| BTreeSet::from_iter(list.split_whitespace().map(String::from)))
    };
    let mut rng = Rng::with_seed(2);
    for set in std::iter::repeat_with(|| set(&mut rng, &["dc#n#", "dc#n#", "10.0.#.#"])).take(60) {
        let expected = hosts(nodeset.ask("-e", &set));
        assert_eq!(hosts(ours("--expand", &set)), expected, "{set}");
        if let Some(folded) = ours("--fold", &set).filter(|folded| !folded.is_empty()) {
            assert_eq!(hosts(nodeset.ask("-e", &folded)), expected, "{set} folded to {folded}");
        }
    }
}

#[test]
fn a_set_too_large_to_be_meant_is_refused_without_a_fleet() {
    for args in
        [&["hosts", "--expand"][..], &["hosts", "--fold"], &["ping", "-w"], &["ping", "-a", "-x"]]
    {
        Process::spawn(covey(args).arg("n[1-99999999999]"))
            .wait()
            .refuses("more than 4000000 names");
    }
}

#[test]
fn every_way_of_choosing_hosts_reaches_the_fleet() {
    let mut fleet = Fleet::start(4);
    fleet.run(&["hosts", "label", "h[1-2]", "role=web", "gone=soon"]).exits(0);
    fleet.run(&["hosts", "label", "h*", "gone="]).exits(0);
    fleet.run(&["group", "set", "odd", "h[1-4/2]"]).exits(0);
    let utf16 = "\u{feff}# two\r\nH1, h4\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(fleet.path("hosts.txt"), Vec::from_iter(utf16)).unwrap();
    fleet.kill_agent(4);
    let job = fleet.run(&["ping", "-a", "-t", "0", "--detach"]).stdout.trim().to_owned();
    fleet.run(&["job", "watch", &job]).exits(1);
    let ip = |host| fleet.address(host, 0).ip().to_string();

    for (flags, expected) in [
        (&["-w", "H1", "-w", &ip(3)][..], "h[1,3]"),
        (&["-w", &format!("{}/31", ip(2))], "h[2-3]"),
        (&["-g", "odd", "-x", "@role:web"], "h3"),
        (&["--hostfile", "hosts.txt"], "h[1,4]"),
        (&["--where", "os=linux", "--where", "role=web"], "h[1-2]"),
        (&["-w", "@zone:root!h?&h1"], ""),
        (&["-w", &format!("@job:{job}:unreachable")], "h4"),
        (&["-w", &format!("@job:{job}:started")], "h[1-3]"),
    ] {
        let plan = fleet.run(&[&["ping", "--dry-run", "--json"], flags].concat());
        match expected {
            "" => plan.refuses("matches no hosts"),
            _ => assert_eq!(plan.exits(0).json()[0]["set"], expected, "{flags:?}"),
        }
    }
    assert_eq!(fleet.run(&["hosts", "--pick", "3", "--json"]).json().len(), 3);
    fleet.run(&["hosts", "-w", "@gone:soon"]).refuses("there is no label named gone");
    fleet.run(&["group", "set", "odd", "@odd"]).refuses("contains itself");
    assert_eq!(fleet.run(&["hosts", "--fold", "@odd"]).stdout, "h[1,3]\n");

    let host = &fleet.run(&["hosts", "-w", "h4", "--json"]).json()[0];
    let expected = serde_json::json!({"host": "h4", "ip": ip(4), "zone": "root", "online": false,
        "version": env!("CARGO_PKG_VERSION"), "drained": false, "labels": {}, "facts": host["facts"],
        "capacity": host["capacity"]});
    assert_eq!(*host, expected);
}

#[test]
fn a_group_stands_for_a_users_own_hosts() {
    let fleet = Fleet::start(3);
    fleet.run(&["group", "set", "web", "h[1-3]"]).exits(0);
    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec"]);
    assert_eq!(
        fleet.run_as("ada", &["exec", "-g", "web", "--json", "true"]).exits(0).statuses(),
        "h1 ok"
    );
    assert_eq!(fleet.run_as("ada", &["group", "list", "--json"]).exits(0).json()[0]["hosts"], "h1");
    fleet.run_as("ada", &["ping", "-w", "h[1-3]"]).refuses("unknown host h[2-3]");
}

#[test]
fn stored_sets_outlive_a_label_and_a_revoked_host_and_typos_are_still_refused() {
    let mut fleet = Fleet::start(3);
    let spared = "h*!@maint:yes";
    let ip = fleet.address(3, 0).ip();
    fleet.run(&["hosts", "label", "h1", "maint=yes"]).exits(0);
    fleet.run(&["group", "set", "live", spared]).exits(0);
    fleet.run(&["group", "set", "named", &format!("h[1-3],{ip}")]).exits(0);
    fleet.add_user("ada", &["--hosts", "@live", "--as", "*", "--can", "exec"]);
    let add = |fleet: &Fleet, flow: &str| {
        std::fs::write(fleet.path("a.flow"), flow).unwrap();
        fleet.run(&["schedule", "add", "a", "--cron", "@yearly", "a.flow"])
    };
    fleet.run(&["group", "set", "typo", "h*!@mant:yes"]).refuses("there is no label named mant");
    add(&fleet, "ping -w h[1-4]\n").refuses("unknown host h4");
    add(&fleet, "first: ping -a\nping -w @step:first:ok -x @mant:yes\n")
        .refuses("no label named mant");
    add(&fleet, "exec -w h[1-3] -x @maint:yes 'echo ran >>runs'\n").exits(0);

    fleet.run(&["hosts", "label", "h1", "maint="]).exits(0);
    fleet.run(&["hosts", "revoke", "h3", "--yes"]).exits(0);
    fleet.start_master();
    for (user, group) in [("master/admin", "@live"), ("master/admin", "@named"), ("ada", "*")] {
        assert_eq!(fleet.run_as(user, &["hosts", "--fold", group]).exits(0).stdout, "h[1-2]\n");
    }
    fleet.run(&["schedule", "run", "a"]).exits(0);
    assert_eq!([1, 2].map(|host| fleet.written(host, "runs")), ["ran\n"; 2]);
    fleet.run(&["ping", "-w", spared]).refuses("there is no label named maint");
    fleet.run(&["ping", "-w", "h3"]).refuses("unknown host h3");
}

#[test]
fn a_filter_leaves_out_no_host_that_a_restarted_master_has_not_heard_from() {
    let mut fleet = Fleet::start(2);
    let chosen =
        |fleet: &Fleet, filter| fleet.spawn(&["ping", "--where", filter, "--dry-run", "--json"]);
    fleet.run(&["ping", "-a"]).exits(0);
    fleet.kill_agent(2);
    fleet.start_master();
    fleet.wait_until_online(1);
    let by_load = chosen(&fleet, "load>=0");
    assert_eq!(chosen(&fleet, "os=linux").wait().exits(0).json()[0]["set"], "h[1-2]");
    fleet.start_agent(2);
    assert_eq!(by_load.wait().exits(0).json()[0]["set"], "h[1-2]");
}
