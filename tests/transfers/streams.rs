//! Streams: stdin or a command's stdout to hosts, and a file to stdout.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::process::Signal;

use crate::support::*;

/// More than a source's window of 48 MiB.
const LONG_BYTES: usize = 72 * MIB;

/// Starts pushing stdin to `copy` on every host.
fn push_stdin(fleet: &Fleet, flags: &[&str]) -> (Process, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    let args = [&["push", "-a", "--json", "-", "copy"], flags].concat();
    (Process::spawn(fleet.client(&args).stdin(reader)), writer)
}

/// Starts pushing the stdout of a command on h1 to `copy` on the hosts of `set`.
fn push_output(fleet: &Fleet, set: &str, command: &str, flags: &[&str]) -> Process {
    let from = format!("h1:{command}");
    fleet.spawn(&[&["push", "-w", set, "--json", "--from-exec", &from, "copy"], flags].concat())
}

fn give_old_copies(fleet: &Fleet, hosts: &[u8]) {
    hosts.iter().for_each(|&host| make_folder(&fleet.workdir(host), &[("copy", "old")]));
}

fn wait_for_staging(fleet: &Fleet, host: u8) {
    let is_staging = |name: &String| name.starts_with(".covey-");
    let has_staging =
        || fleet.workdir(host).exists() && names_in(&fleet.workdir(host)).iter().any(is_staging);
    wait_for("the staging", || has_staging().then_some(()));
}

#[test]
fn a_stream_of_any_length_lands_with_its_hash() {
    let fleet = Fleet::start(3);
    for size in [0, 1, MIB / 4, MIB + 1, 4 * MIB, LONG_BYTES + 7] {
        let bytes = random_bytes(size);
        let (push, mut stdin) = push_stdin(&fleet, &[]);
        stdin.write_all(&bytes).unwrap();
        drop(stdin);
        for (host, result) in (1..).zip(push.wait().exits(0).results().values()) {
            assert_eq!(result["blake3"], blake3::hash(&bytes).to_string(), "{size}");
            fleet.assert_holds(host, &bytes);
        }
    }
    assert_eq!(fs::metadata(fleet.workdir(1).join("copy")).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_commands_output_lands_only_if_it_succeeds_and_its_stderr_is_shown() {
    let fleet = Fleet::start(2);
    give_old_copies(&fleet, &[1, 2]);
    let failed = push_output(&fleet, "h[1-2]", "seq 500000; echo no such table >&2; exit 3", &[])
        .wait()
        .exits(1);
    assert_eq!(
        (&*failed.statuses(), &*failed.code_of("h2")),
        ("h1 failed, h2 failed", "source_failed")
    );
    assert_says(&failed.error_of("h2"), "exited with code 3");
    assert_eq!(failed.output("h1", "stderr"), b"no such table\n");
    [1, 2].into_iter().for_each(|host| fleet.assert_holds(host, b"old"));

    // More stderr than the master keeps, from a detached job, read after its end.
    let command = "echo $COVEY_HOST $word >/dev/stdout; seq 20000 >&2";
    let id = push_output(&fleet, "h[1-2]", command, &["--env", "word=dump", "--detach"])
        .wait()
        .exits(0)
        .id();
    for _ in 0..2 {
        let watched = fleet.run(&["job", "watch", &id, "--json"]).exits(0);
        let lines = String::from_iter((1..=20000).map(|line| format!("{line}\n")));
        assert!(watched.output("h1", "stderr") == lines.as_bytes());
    }
    [1, 2].into_iter().for_each(|host| fleet.assert_holds(host, b"h1 dump\n"));
}

#[test]
fn a_stream_is_compressed_and_is_a_delta_against_its_basis() {
    let fleet = Fleet::start(2);
    let received =
        |ended: Ended| ended.results()["h2"]["received_bytes"].as_u64().unwrap() as usize;
    let text = push_output(
        &fleet,
        "h2",
        "yes 'a row of a table' | head -c 8M",
        &["--limit-rate", "2MB/s"],
    );
    assert!(received(text.wait().exits(0)) < MIB);

    let old = random_bytes(16 * MIB);
    let new = [&old[..5000], b"new rows", &old[5000..9 * MIB], &old[9 * MIB + 70_000..]].concat();
    fs::write(fleet.workdir(2).join("monday.sql"), old).unwrap();
    fs::write(fleet.workdir(1).join("dump"), &new).unwrap();
    let delta = push_output(&fleet, "h2", "cat dump", &["--basis", "*.sql"]);
    assert!(received(delta.wait().exits(0)) < MIB);
    assert!(fs::read(fleet.workdir(2).join("copy")).unwrap() == new);
}

#[test]
fn a_slow_host_holds_the_producer_back_and_a_dead_one_is_dropped() {
    let mut fleet = Fleet::start(3);
    let bytes = random_bytes(LONG_BYTES);
    fs::write(fleet.path("dump"), &bytes).unwrap();
    fleet.gate(3).allow(MIB);
    let push =
        push_output(&fleet, "h[2-3]", "cat ../dump && touch produced", &["--lost-after", "5s"]);
    fleet.gate(3).wait_until_shut();
    let id = push.job_id();
    let done_bytes =
        || fleet.run(&["job", "show", &id, "--json"]).json().pop()?["done_bytes"].as_u64();
    wait_for("a full window", || done_bytes().filter(|&done| done as usize >= 47 * MIB));
    assert!(!fleet.workdir(1).join("produced").exists());
    fleet.kill_agent(3);
    assert_eq!(push.wait().exits(1).statuses(), "h2 ok, h3 lost");
    fleet.assert_holds(2, &bytes);
}

#[test]
fn a_host_that_restarts_fails_and_leaves_nothing_while_a_master_that_restarts_only_delays() {
    let mut fleet = Fleet::start(2);
    give_old_copies(&fleet, &[1, 2]);
    let bytes = random_bytes(LONG_BYTES);
    let (push, mut stdin) = push_stdin(&fleet, &[]);
    stdin.write_all(&bytes[..8 * MIB]).unwrap();
    wait_for_staging(&fleet, 2);
    fleet.restart_agent(2, &[]);
    push.wait_until_it_says("cannot be resumed");
    fleet.kill_master();
    fleet.start_master();
    stdin.write_all(&bytes[8 * MIB..]).unwrap();
    drop(stdin);
    assert_eq!(push.wait().exits(1).statuses(), "h1 ok, h2 failed");
    fleet.assert_holds(1, &bytes);
    fleet.assert_holds(2, b"old");
}

#[test]
fn a_producer_ends_with_its_job_or_its_agent_and_never_runs_twice() {
    let mut fleet = Fleet::start(2);
    give_old_copies(&fleet, &[2]);
    for (round, status) in ["cancelled", "failed"].into_iter().enumerate() {
        let push = push_output(&fleet, "h2", "echo $$ >>../trace; seq 900000; exec sleep 600", &[]);
        wait_for_staging(&fleet, 2);
        wait_for("the producer", || {
            (fleet.trace().split_whitespace().count() > round).then_some(())
        });
        if round == 0 {
            fleet.run(&["job", "cancel", &push.job_id()]).exits(0);
        } else {
            fleet.restart_agent(1, &[]);
        }
        assert_eq!(push.wait().exits(1).statuses(), format!("h2 {status}"));
        let trace = fleet.trace();
        let producers = Vec::from_iter(trace.split(' '));
        assert_eq!(producers.len(), round + 1);
        wait_for("the producer to end", || (!is_alive(producers[round])).then_some(()));
        fleet.assert_holds(2, b"old");
    }
    assert_eq!(fleet.audited("security"), "");
}

#[test]
fn stdin_that_ends_because_of_a_signal_does_not_land() {
    let fleet = Fleet::start(1);
    give_old_copies(&fleet, &[1]);
    let (push, mut stdin) = push_stdin(&fleet, &[]);
    stdin.write_all(&random_bytes(2 * MIB)).unwrap();
    push.job_id();
    push.signal(Signal::INT);
    drop(stdin);
    push.wait().exits(130);
    fleet.assert_holds(1, b"old");
}

#[test]
fn a_producer_needs_the_right_to_run_it_and_obeys_the_rules() {
    let fleet = Fleet::start(2);
    fleet.add_user("ann", &["--can", "push,pull", "--hosts", "h*", "--as", "*"]);
    let push = ["push", "-w", "h2", "--from-exec", "h1:echo hello", "copy"];
    fleet.run_as("ann", &push).refuses("lacks the right `exec` on h1");
    // Were the rule not applied, `false` would keep the rest from running.
    push_output(&fleet, "h2", "false && mkfs.ext4 /dev/no-such-disk", &[])
        .wait()
        .refuses("--allow-dangerous");
    for (flags, cause) in
        [(&["--delete"][..], "takes no --delete"), (&["-f", "1"], "cannot take turns")]
    {
        push_output(&fleet, "h[1-2]", "true", flags).wait().refuses(cause);
    }
    fleet.run(&["push", "-a", "-", "folder/"]).refuses("must name a file");
    fleet.run(&["push", "-a", "-", "copy", "--detach"]).refuses("--from-exec");
}

#[test]
fn a_flow_gives_its_producer_values_as_variables() {
    let fleet = Fleet::start(2);
    let text = "param db; name: exec -w h1 -- echo 'shop\\; false'
        push -w h2 --from-exec '{db}:echo \"$name_output\"' copy";
    fleet.flow(text, &["--param", "db=h1"]).exits(0);
    fleet.assert_holds(2, b"shop; false\n");
    fleet.flow("push -w h2 - copy", &[]).refuses("--from-exec");
    fleet.flow("push -w h2 --dry-run --from-exec h1:true copy", &[]).refuses("takes no --dry-run");
}

#[test]
fn one_file_of_one_host_can_be_pulled_to_stdout() {
    let fleet = Fleet::start(2);
    make_folder(&fleet.workdir(1), &[("folder/empty", "")]);
    let file = fs::File::create(fleet.workdir(1).join("dump.sql")).unwrap();
    file.write_all_at(&random_bytes(LONG_BYTES), 3 * MIB as u64).unwrap();
    file.set_len((LONG_BYTES + 5 * MIB) as u64).unwrap();
    let mut pull = fleet.client(&["pull", "-w", "h1", "*.sql", "-"]);
    let output = pull.output().unwrap();
    assert!(
        output.status.success()
            && output.stdout == fs::read(fleet.workdir(1).join("dump.sql")).unwrap()
    );
    assert_eq!(fleet.run(&["pull", "-w", "h1", "folder/empty", "-"]).exits(0).stdout, "");

    for (source, cause) in [("folder", "the source is a folder"), ("missing", "missing")] {
        let ended = fleet.run(&["pull", "-w", "h1", source, "-"]).exits(1);
        assert_says(&ended.stderr, cause);
        assert_eq!(ended.stdout, "");
    }
    fleet.run(&["pull", "-a", "dump.sql", "-"]).refuses("only one host's file");
    fleet.run(&["pull", "-w", "h1", "dump.sql", "-", "--json"]).refuses("--json");
}

#[test]
fn an_empty_stdin_does_not_replace_a_file_that_has_bytes() {
    let fleet = Fleet::start(2);
    give_old_copies(&fleet, &[1]);
    let (push, stdin) = push_stdin(&fleet, &[]);
    drop(stdin);
    let ended = push.wait().exits(1);
    assert_eq!(ended.statuses(), "h1 failed, h2 ok");
    assert_says(&ended.error_of("h1"), "stdin was empty");
    fleet.assert_holds(1, b"old");
    push_output(&fleet, "h1", "true", &[]).wait().exits(0);
    fleet.assert_holds(1, b"");
}

#[test]
fn a_producers_background_process_is_part_of_it() {
    let fleet = Fleet::start(2);
    let late = push_output(&fleet, "h2", "(sleep 1; echo late; echo warning >&2) &", &[]);
    assert_eq!(late.wait().exits(0).output("h1", "stderr"), b"warning\n");
    fleet.assert_holds(2, b"late\n");

    let push =
        push_output(&fleet, "h2", "sh -c 'sleep 1; echo $$ >../trace; exec sleep 600' &", &[]);
    let pid = wait_for("the process", || Some(fleet.trace()).filter(|it| !it.is_empty()));
    fleet.run(&["job", "cancel", &push.job_id()]).exits(0);
    push.wait().exits(1);
    wait_for("the process to end", || (!is_alive(&pid)).then_some(()));
}
