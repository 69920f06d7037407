//! Pulls, and transfers whose other end is a host.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::support::*;

#[test]
fn each_hosts_matching_files_land_in_a_place_of_its_own() {
    let fleet = Fleet::start(3);
    for host in 1..=2 {
        make_folder(
            &fleet.workdir(host),
            &[("log/svr1.log", &host.to_string()), ("log/svr1.log.gz", ""), ("log/old/", "")],
        );
    }
    let pull = fleet
        .run(&["pull", "-a", "-f", "2", "--json", "log/", "logs", "--match", r"svr[0-9]{1,3}\.log"])
        .exits(1);
    assert_eq!(
        (pull.statuses(), paths_in(&fleet.path("logs"))),
        ("h1 ok, h2 ok, h3 failed".into(), "h1 h1/svr1.log h2 h2/svr1.log".into())
    );
    assert_says(&pull.error_of("h3"), "h3/log/: No such file or directory");
    make_folder(&fleet.workdir(3), &[("log/svr2.log", "")]);
    fleet.run(&["job", "retry", &pull.id()]).exits(0);
    assert_eq!(names_in(&fleet.path("logs/h3")), ["svr2.log"]);

    let one =
        fleet.run(&["pull", "-w", "h2", "--json", "log/svr1.log", "{zone}/{ip}.txt"]).exits(0);
    assert_eq!(
        fs::read(fleet.path(&format!("root/{}.txt", fleet.address(2, 0).ip()))).unwrap(),
        b"2"
    );
    assert_eq!(one.results()["h2"]["blake3"], blake3::hash(b"2").to_string());
    assert_says(
        &fleet.run(&["pull", "-w", "h1", "log", "x", "--match", "none"]).exits(1).stdout,
        "the filter matches nothing",
    );
    fleet.run(&["pull", "-a", "--detach", "log", "x"]).refuses("cannot be detached");
    fleet.run(&["pull", "-a", "h1:log", "x"]).refuses("choose hosts with -w");
    let unwritable = fleet.run(&["pull", "-w", "h1", "log", "h2:log/svr1.log"]).exits(1);
    assert_says(&unwritable.stdout, "h1: failed: h2: cannot write");
    fleet.run(&["pull", "-a", "log", "h9:x"]).refuses("unknown host h9");
}

#[test]
fn a_log_that_grows_arrives_as_it_was_and_a_rewritten_file_fails_alone() {
    let fleet = Fleet::start(1);
    let bytes = random_bytes(3 * MIB);
    let log = |name: &str| fleet.workdir(1).join("log").join(name);
    make_folder(&log(""), &[("a", "small"), ("b", "small"), ("c", "still")]);
    ["grows", "rewritten", "both"]
        .into_iter()
        .for_each(|name| fs::write(log(name), &bytes).unwrap());
    fleet.gate(1).allow(MIB);
    let pull = fleet.spawn(&["pull", "-a", "--json", "log/", "out"]);
    fleet.gate(1).wait_until_shut();
    for name in ["a", "grows", "both"] {
        File::options().append(true).open(log(name)).unwrap().write_all(b"more").unwrap();
    }
    for name in ["b", "rewritten", "both"] {
        File::options().write(true).open(log(name)).unwrap().write_all_at(b"other", 0).unwrap();
    }
    fleet.open_gates();
    let pull = pull.wait().exits(1);
    let left_out = ["b", "both", "rewritten"]
        .map(|name| format!("left out {name}: it changed while it was read"));
    assert_eq!(
        (pull.error_of("h1"), &pull.results()["h1"]["grew"]),
        (left_out.join("; "), &true.into())
    );
    assert_eq!(paths_in(&fleet.path("out")), "h1 h1/a h1/c h1/grows");
    assert!(
        fs::read(fleet.path("out/h1/grows")).unwrap() == bytes
            && fs::read(fleet.path("out/h1/a")).unwrap() == b"small"
    );
}

#[test]
fn hosts_at_both_ends_need_no_client() {
    let mut fleet = Fleet::start(3);
    let bytes = random_bytes(2 * MIB);
    make_folder(&fleet.workdir(1), &[("out/small", "x")]);
    fs::write(fleet.workdir(1).join("out/big"), &bytes).unwrap();
    fleet.kill_agent(1);
    let missed = fleet.run(&["push", "-w", "h2", "--json", "-t", "0", "h1:out", "x"]).exits(1);
    assert_says(&missed.error_of("h2"), "the source h1 is offline");

    let push = fleet.run(&["push", "-a", "-t", "5m", "--detach", "h1:out/", "in"]).exits(0).stdout;
    fleet.kill_master();
    fleet.start_master();
    fleet.start_agent(1);
    fleet.run(&["job", "watch", push.trim()]).exits(0);
    let pull = fleet.run(&["pull", "-a", "--detach", "in/", "h3:back/{host}"]).exits(0).stdout;
    fleet.run(&["job", "watch", pull.trim()]).exits(0);
    for host in ["h1", "h2", "h3"] {
        assert_eq!(
            describe_folder(&fleet.workdir(3).join("back").join(host)),
            describe_folder(&fleet.workdir(1).join("out"))
        );
    }
    assert_says(
        &fleet.run(&["push", "-w", "h2", "h1:none", "x"]).exits(1).stdout,
        "h1: cannot read ",
    );
}

#[test]
fn files_are_read_as_the_user_of_the_job() {
    if !needs("root", is_root()) {
        return;
    }
    let fleet = Fleet::start(2);
    make_folder(&fleet.workdir(1), &[("d/open", "a"), ("d/secret", "b")]);
    fs::set_permissions(fleet.workdir(1).join("d/secret"), fs::Permissions::from_mode(0o600))
        .unwrap();
    let pull = fleet.run(&["pull", "-w", "h1", "-l", "nobody", "--json", "d/", "out"]).exits(1);
    assert_eq!(
        (pull.error_of("h1"), paths_in(&fleet.path("out"))),
        ("left out secret: it cannot be read".into(), "h1 h1/open".into())
    );
    assert_eq!(pull.code_of("h1"), "source_failed");
    let push = fleet.run(&["push", "-w", "h2", "--source-user", "nobody", "h1:d", "x"]).exits(1);
    assert_says(&push.stdout, "d/secret: Permission denied");
    fleet.run(&["push", "-w", "h2", "h1:d", "x"]).exits(0);
}

#[test]
fn a_pull_stops_at_its_limit_or_a_cancel_and_leaves_nothing() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.workdir(1), &[("d/", "")]);
    fs::write(fleet.workdir(1).join("d/big"), random_bytes(2 * MIB)).unwrap();
    let slow = ["pull", "-a", "--json", "--limit-rate", "20kB/s", "d", "out"];
    assert_eq!(fleet.run(&[&slow[..], &["-u", "0.5"]].concat()).exits(1).statuses(), "h1 timeout");
    let pull = fleet.spawn(&slow);
    pull.wait_until_it_says(r#""total_bytes":2097152"#);
    pull.signal(rustix::process::Signal::TERM);
    assert_eq!(pull.wait().exits(130).statuses(), "h1 cancelled");
    assert_eq!(paths_in(&fleet.path("out/h1")), "");
}

/// Pulls `log/`, whose first file is large, and does something before the source has read the rest.
fn pull_while(fleet: &Fleet, meanwhile: impl FnOnce()) -> Ended {
    fs::write(fleet.workdir(1).join("log/0"), random_bytes(48 * MIB)).unwrap();
    fleet.gate(1).allow(MIB);
    let pull = fleet.spawn(&["pull", "-a", "--json", "log/", "out"]);
    fleet.gate(1).wait_until_shut();
    meanwhile();
    fleet.open_gates();
    pull.wait()
}

#[test]
fn a_file_written_anew_and_longer_is_not_taken_for_one_that_grew() {
    let fleet = Fleet::start(1);
    let log = fleet.workdir(1).join("log");
    make_folder(&log, &[("z", "old")]);
    fs::write(log.join("y"), random_bytes(MIB)).unwrap();
    let pull = pull_while(&fleet, || {
        make_folder(&log, &[("z", "new and longer")]);
        fs::write(log.join("y"), vec![7; 2 * MIB]).unwrap();
    });
    assert_eq!(
        pull.exits(1).error_of("h1"),
        ["y", "z"].map(|it| format!("left out {it}: it changed while it was read")).join("; ")
    );
    assert_eq!(names_in(&fleet.path("out/h1")), ["0"]);
}

#[test]
fn a_pull_in_which_too_many_files_change_says_so() {
    let fleet = Fleet::start(1);
    let write = |text| {
        (0..900).for_each(|at| make_folder(&fleet.workdir(1), &[(&format!("log/a{at}"), text)]))
    };
    write("old");
    let error = pull_while(&fleet, || write("")).exits(1).error_of("h1");
    assert_says(&error, "900 files changed or could not be read");
}

#[test]
fn hosts_that_share_an_ip_may_not_share_a_destination() {
    let mut fleet = Fleet::start(2);
    fleet.restart_agent(2, &["--advertise", &fleet.address(1, 9).to_string()]);
    fleet.run(&["pull", "-a", "log", "{ip}/"]).refuses("both have the IP");
}
