//! Pushes that meet a fault. A destination is always the old file or the whole new one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::support::*;

/// A push that `h1` has finished, and that still waits for the offline `h2`.
fn push_with_a_latecomer() -> (Fleet, Process, Vec<u8>) {
    let mut fleet = Fleet::start(2);
    fleet.kill_agent(2);
    let bytes = fleet.write_source(4 * MIB);
    let push = fleet.push(&["-t", "5m"]);
    push.wait_until_it_says(r#""status":"ok""#);
    // With its gate shut, `h2` has only `h1` to take from, until a test lets the source in.
    fleet.gate(2).allow(0);
    (fleet, push, bytes)
}

#[test]
fn a_bad_piece_is_never_written_and_its_sender_is_dropped() {
    let (mut fleet, push, bytes) = push_with_a_latecomer();
    File::options()
        .write(true)
        .open(fleet.workdir(1).join("copy"))
        .unwrap()
        .write_all_at(&vec![0xee; bytes.len()], 0)
        .unwrap();
    fleet.start_agent(2);
    fleet.agent_process(2).wait_until_it_says("dropped the uploader h1: piece");

    let staging = fleet.workdir(2).join(&names_in(&fleet.workdir(2))[0]);
    assert!(fs::read(staging).unwrap().iter().all(|&byte| byte == 0), "a bad piece was written");
    fleet.open_gates();
    let received = push.wait().exits(0).results()["h2"]["received_bytes"].as_u64().unwrap();
    fleet.assert_holds(2, &bytes);
    assert_eq!(fleet.agent_process(2).stderr().matches("dropped the uploader").count(), 1);
    assert!(received > bytes.len() as u64, "the bad piece came off the network too");
}

#[test]
fn a_stalled_peer_is_left_for_another() {
    let (mut fleet, push, bytes) = push_with_a_latecomer();
    fleet.gate(1).allow(MIB);
    fleet.start_agent(2);
    fleet.gate(1).wait_until_shut();
    fleet.gate(2).open();
    push.wait().exits(0);
    fleet.assert_holds(2, &bytes);
    assert!(
        !fleet.agent_process(2).stderr().contains("lost the link to h1"),
        "it waited for the link to die"
    );
}

#[test]
fn killed_and_frozen_agents_hold_up_no_one_and_keep_their_old_file() {
    let mut fleet = Fleet::start(6);
    let (push, bytes) = fleet.push_and_hold(&["--lost-after", "4"]);
    fleet.kill_agent(1);
    fleet.kill_agent(2);
    fleet.agent_process(3).signal(Signal::STOP);
    fleet.open_gates();
    let push = push.wait().exits(1);
    assert_eq!(push.statuses(), "h1 lost, h2 lost, h3 lost, h4 ok, h5 ok, h6 ok");
    assert_eq!(push.error_of("h1"), "started, then out of touch for 4s");
    for host in 4..=6 {
        fleet.assert_holds(host, &bytes);
    }
    assert_eq!(fs::read(fleet.workdir(2).join("copy")).unwrap(), b"old");

    // One that restarts clears its staging file, and one that wakes reports beside its `lost`.
    assert_eq!(names_in(&fleet.workdir(1)).len(), 2);
    fleet.restart_agent(1, &["--staging-keep", "0"]);
    wait_for("the staging to go", || (names_in(&fleet.workdir(1)).len() == 1).then_some(()));
    fleet.assert_holds(1, b"old");
    fleet.agent_process(3).signal(Signal::CONT);
    let show =
        || fleet.run(&["job", "show", push.json()[0]["id"].as_str().unwrap(), "--json"]).exits(0);
    wait_for("the late result", || {
        show().stderr.contains("late result: h3: cancelled").then_some(())
    });
    assert_eq!(show().statuses(), push.statuses());
}

#[test]
fn an_agent_that_restarts_mid_push_still_gets_the_file() {
    let mut fleet = Fleet::start(3);
    let (push, bytes) = fleet.push_and_hold(&[]);
    fleet.kill_agent(1);
    fleet.agent_process(2).signal(Signal::TERM);
    fleet.wait_until_online(1);
    fleet.assert_holds(2, b"old");
    for host in 1..=2 {
        fleet.start_agent(host);
    }
    fleet.open_gates();
    push.wait().exits(0);
    for host in 1..=3 {
        fleet.assert_holds(host, &bytes);
    }
}

#[test]
fn a_source_that_changes_fails_the_job_with_that_cause() {
    let changes: [fn(&File) -> std::io::Result<()>; 3] = [
        |file| file.set_len(10),
        |file| file.write_all_at(b"more", file.metadata()?.len()),
        // This change is in a part that has already been sent, and the file's time is put back.
        |file| {
            let modified = file.metadata()?.modified()?;
            file.write_all_at(b"x", 0)?;
            file.set_modified(modified)
        },
    ];
    let fleet = Fleet::start(2);
    for change in changes {
        let (push, _) = fleet.push_and_hold(&[]);
        change(&File::options().write(true).open(fleet.path("source")).unwrap()).unwrap();
        fleet.open_gates();
        let push = push.wait().exits(1);
        assert_eq!(push.statuses(), "h1 failed, h2 failed");
        assert_says(&push.error_of("h1"), "changed during the push");
        for host in 1..=2 {
            fleet.assert_holds(host, b"old");
        }
    }
}

#[test]
fn a_source_that_dies_fails_the_job_after_lost_after() {
    let fleet = Fleet::start(1);
    let (push, _) = fleet.push_and_hold(&["--lost-after", "3"]);
    let id = push.job_id();
    drop(push);
    let watch = fleet.run(&["job", "watch", &id, "--json"]).exits(1);
    assert_eq!(watch.error_of("h1"), "the source has been out of touch for 3s");
    fleet.assert_holds(1, b"old");
}

#[test]
fn a_host_that_nothing_can_reach_fails_and_names_its_address() {
    let fleet = Fleet::start(0);
    // The fleet's usual agent advertises a gate, and this host has none.
    let _agent = Process::spawn(fleet.agent(1).args(["--token", &fleet.token(&[])]));
    fleet.wait_until_online(1);
    fleet.write_source(1);
    let error = fleet.push(&[]).wait().exits(1).error_of("h1");
    assert_says(
        &error,
        &format!("cannot connect to {}: Connection refused", fleet.address(1, 7443)),
    );
}

#[test]
fn a_file_too_large_for_the_disk_is_refused_with_both_sizes() {
    let fleet = Fleet::start(1);
    let Some(_small) = Mount::tmpfs(fleet.workdir(1), "1m") else { return };
    fleet.write_source(2 * MIB);
    let push = fleet.push(&[]).wait().exits(1);
    assert_eq!(push.code_of("h1"), "no_space");
    assert_says(
        &push.error_of("h1"),
        &format!("cannot write {}/copy: not enough space: needs ", fleet.workdir(1).display()),
    );
    assert!(push.error_of("h1").ends_with(" free") && names_in(&fleet.workdir(1)).is_empty());
}

#[test]
fn a_disk_that_fills_mid_push_fails_that_host_alone() {
    let fleet = Fleet::start(2);
    let Some(small) = Mount::tmpfs(fleet.workdir(1), "10m") else { return };
    let (push, bytes) = fleet.push_and_hold(&[]);
    fs::write(small.0.join("filler"), vec![1; 5 * MIB]).unwrap();
    fleet.open_gates();
    let push = push.wait().exits(1);
    assert_eq!(push.statuses(), "h1 failed, h2 ok");
    assert_says(&push.error_of("h1"), "copy: the disk filled up; the file needs 8.39 MB");
    assert_eq!(push.code_of("h1"), "no_space");
    fs::remove_file(small.0.join("filler")).unwrap();
    fleet.assert_holds(1, b"old");
    fleet.assert_holds(2, &bytes);
}

/// A lone link's large pieces are written on other threads, whose errors must also be heard.
#[test]
fn a_disk_that_fills_under_a_large_file_fails_its_only_host() {
    let fleet = Fleet::start(1);
    let Some(small) = Mount::tmpfs(fleet.workdir(1), "140m") else { return };
    fleet.write_source(130 * MIB);
    fleet.gate(1).allow(MIB);
    let push = fleet.push(&[]);
    fleet.gate(1).wait_until_shut();
    fs::write(small.0.join("filler"), vec![1; 130 * MIB]).unwrap();
    fleet.open_gates();
    assert_says(&push.wait().exits(1).error_of("h1"), "copy: the disk filled up");
    assert_eq!(names_in(&small.0), ["filler"]);
}
