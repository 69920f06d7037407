//! Pushes that nothing goes wrong with, and those that are refused.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use crate::support::*;

const NOBODY: u32 = 65534;

#[test]
fn files_of_every_size_arrive_whole_with_their_hash() {
    let fleet = Fleet::start(12);
    for size in [0, 1, 65_535, 65_536, 65_537, 5 * MIB + 3] {
        let bytes = fleet.write_source(size);
        let push = fleet.push(&[]).wait().exits(0);
        let events = push.json();
        let results = push.results();
        let id = &events[0]["id"];
        assert_eq!(events[0], json!({"event": "job", "id": id, "hosts": 12}));
        let summary = json!({"event": "summary", "id": id, "ok": 12, "failed": 0, "timeout": 0,
            "cancelled": 0, "denied": 0, "unreachable": 0, "lost": 0, "skipped": 0});
        assert_eq!(events.last(), Some(&summary));
        for host in 1..=12 {
            fleet.assert_holds(host, &bytes);
            let result = &results[&format!("h{host}")];
            assert_eq!(result["blake3"], blake3::hash(&bytes).to_string());
            assert!(result["received_bytes"].as_u64().unwrap() >= size as u64);
        }
    }
}

#[test]
fn a_file_large_enough_for_several_threads_arrives() {
    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(300 * MIB + 1);
    fleet.push(&[]).wait().exits(0);
    for host in 1..=2 {
        fleet.assert_holds(host, &bytes);
    }
}

#[test]
fn a_host_that_the_source_cannot_reach_gets_the_file_from_its_peers() {
    let fleet = Fleet::start(3);
    let bytes = fleet.write_source(2 * MIB);
    fleet.gate(3).allow(0);
    fleet.push(&[]).wait().exits(0);
    fleet.assert_holds(3, &bytes);
}

#[test]
fn mode_and_time_are_kept_and_a_pushed_program_runs_at_once() {
    let mut fleet = Fleet::start(2);
    fs::copy("/bin/true", fleet.path("source")).unwrap();
    let modified = UNIX_EPOCH + Duration::new(1_000_000_000, 123);
    File::open(fleet.path("source")).unwrap().set_modified(modified).unwrap();
    fs::set_permissions(fleet.path("source"), Permissions::from_mode(0o4751)).unwrap();
    // The job stays open for the offline host, so the other is still uploading from the file.
    fleet.kill_agent(2);
    let push = fleet.push(&["-t", "5m"]);
    push.wait_until_it_says(r#""status":"ok""#);

    let copy = fleet.workdir(1).join("copy");
    let metadata = copy.metadata().unwrap();
    assert_eq!((metadata.mode() & 0o7777, metadata.modified().unwrap()), (0o751, modified));
    assert!(Command::new(copy).status().unwrap().success());
}

#[test]
fn the_source_may_be_one_of_the_destinations() {
    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(2 * MIB);
    fs::create_dir(fleet.workdir(1)).unwrap();
    fs::rename(fleet.path("source"), fleet.workdir(1).join("copy")).unwrap();
    fleet.gate(2).allow(0);
    fleet.agent_process(2).signal(rustix::process::Signal::STOP);
    let push = fleet.spawn(&["push", "-a", "h1/copy", "copy"]);
    push.wait_until_it_says("h1: ok");
    // The other must now read from the source, whose file has been renamed over.
    fleet.gate(1).allow(0);
    fleet.gate(2).open();
    fleet.agent_process(2).signal(rustix::process::Signal::CONT);
    push.wait().exits(0);
    fleet.assert_holds(2, &bytes);
}

#[test]
fn destinations_take_macros_and_get_their_folders() {
    let fleet = Fleet::start(1);
    fleet.write_source(10);
    let ip = fleet.address(1, 0).ip();
    let push = |dest: &str| fleet.run(&["push", "-w", "h1", "source", dest]);
    assert_says(&push("a b/{zone}/{host}-{ip}/{{x}}/").exits(0).stdout, "h1: ok: ");
    assert!(fleet.workdir(1).join(format!("a b/root/h1-{ip}/{{x}}/source")).is_file());
    push("a b").exits(0);
    assert!(fleet.workdir(1).join("a b/source").is_file());
    push("{hots}/").refuses("`{hots}` is not a path macro");
    push("").refuses("a path must have");
}

#[test]
fn only_a_file_or_a_link_is_replaced() {
    let fleet = Fleet::start(1);
    let bytes = fleet.write_source(10);
    let work = fleet.workdir(1);
    let target = fleet.path("target");
    fs::create_dir_all(&work).unwrap();
    fs::write(&target, "kept").unwrap();
    symlink(&target, work.join("source")).unwrap();
    fleet.run(&["push", "-a", "source", "./"]).exits(0);
    assert_eq!(fs::read(work.join("source")).unwrap(), bytes);
    assert_eq!(fs::read(&target).unwrap(), b"kept");

    fs::create_dir_all(work.join("folder/source")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(work.join("socket")).unwrap();
    for (dest, cause) in [
        ("folder/", "a folder has that name"),
        ("socket", "device, socket or FIFO"),
        ("source/x", "Not a directory"),
    ] {
        assert_says(&fleet.run(&["push", "-a", "source", dest]).exits(1).stdout, cause);
    }
}

#[test]
fn what_cannot_start_says_why_and_makes_no_job() {
    let fleet = Fleet::start(1);
    fleet.write_source(1);
    assert!(Command::new("mkfifo").arg(fleet.path("fifo")).status().unwrap().success());
    for (args, cause) in [
        (&["-a", "absent", "x"][..], "cannot read absent: No such file or directory"),
        (&["-a", "fifo", "x"], "fifo is not a regular file"),
        (&["-a", "/proc/version", "x"], "holds more than its stated size"),
        (&["-a", "--detach", "source", "x"], "cannot be detached"),
        (&["source", "x"], "no hosts were chosen"),
        (&["-w", "h7", "source", "x"], "unknown host h7; the nearest known name is h1"),
        (&["-a", "-w", "h1", "source", "x"], "-a chooses all hosts"),
        (&["-a", "-t", "soon", "source", "x"], "`soon` is not a time"),
        (&["-a", "--lost-after", "0", "source", "x"], "must be from 1s"),
    ] {
        fleet.run(&[&["push"], args].concat()).refuses(cause);
    }
    assert_eq!(
        fleet.run(&["push", "-a", "--dry-run", "-", "x"]).exits(0).stdout,
        "would run on 1 host: h1\n"
    );
    assert_eq!(fleet.run(&["job", "list", "--json"]).exits(0).stdout, "");
}

#[test]
fn a_push_can_do_what_its_user_can_and_no_more() {
    if !needs("root", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    fleet.write_source(MIB);
    let work = fleet.workdir(1);
    fs::create_dir_all(work.join("shared")).unwrap();
    fs::set_permissions(work.join("shared"), Permissions::from_mode(0o1777)).unwrap();
    fs::write(work.join("shared/roots"), "root's").unwrap();
    symlink(&work, work.join("shared/up")).unwrap();
    let push = |user, dest| fleet.run(&["push", "-a", "-l", user, "source", dest]);

    push("nobody", "shared/new/file").exits(0);
    for made in ["shared/new", "shared/new/file"] {
        let metadata = work.join(made).metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (NOBODY, NOBODY));
    }
    assert_says(&push("nobody", "file").exits(1).stdout, "Permission denied");
    assert_says(&push("nobody", "shared/up/file").exits(1).stdout, "Permission denied");
    assert_says(&push("nobody", "shared/roots").exits(1).stdout, "Operation not permitted");
    assert_eq!(fs::read(work.join("shared/roots")).unwrap(), b"root's");
    assert_eq!(names_in(&work.join("shared")), ["new", "roots", "up"]);
    assert_says(
        &push("no-such-user", "file").exits(1).stdout,
        "there is no user named no-such-user",
    );

    // The agent itself is still root.
    fleet.run(&["push", "-a", "source", "file"]).exits(0);
    assert_eq!(work.join("file").metadata().unwrap().uid(), 0);
}

#[test]
fn an_agent_that_is_not_root_runs_only_as_itself() {
    let fleet = Fleet::start(0);
    fleet.write_source(1);
    let agent = fleet.agent(1);
    // A copy, since the build folder may be closed to other users.
    fs::copy(agent.get_program(), fleet.path("covey")).unwrap();
    let mut unprivileged = Command::new(fleet.path("covey"));
    unprivileged.args(agent.get_args()).args([
        "--name",
        "h1",
        "--join",
        &fleet.join_address(),
        "--token",
        &fleet.token(&[]),
    ]);
    if is_root() {
        fs::set_permissions(fleet.path(""), Permissions::from_mode(0o777)).unwrap();
        unprivileged.uid(NOBODY).gid(NOBODY);
    }
    let _agent = Process::spawn(&mut unprivileged);
    fleet.wait_until_online(1);
    fleet.push(&[]).wait().exits(0);
    assert_says(&fleet.push(&["-l", "root"]).wait().exits(1).error_of("h1"), "runs only as itself");
}
