//! The audit log, its check, and the comparison with hosts' journals.

use std::fs;
use std::process::Command;

use crate::support::*;

fn copy(fleet: &Fleet, from: &str, to: &str) {
    assert!(
        Command::new("cp")
            .arg("-r")
            .args([fleet.path(from), fleet.path(to)])
            .status()
            .unwrap()
            .success()
    );
}

fn go_back_to_earlier_store(fleet: &mut Fleet) {
    fleet.kill_master();
    fs::remove_dir_all(fleet.path("master")).unwrap();
    fs::rename(fleet.path("earlier"), fleet.path("master")).unwrap();
    fleet.start_master();
}

/// Puts one word in the place of another as long, and mends the checksums.
fn edit_journal(fleet: &Fleet, host: u8, old: &str, new: &str) {
    let path = fleet.path(&format!("data{host}/journal"));
    let mut bytes = fs::read(&path).unwrap();
    while let Some(at) = memchr::memmem::find(&bytes, old.as_bytes()) {
        bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
    }
    let mut rest = &mut bytes[..];
    while let Some(&length) = rest.first_chunk() {
        let (frame, after) = rest.split_at_mut(4 + u32::from_be_bytes(length) as usize);
        after[..8].copy_from_slice(&blake3::hash(frame).as_bytes()[..8]);
        rest = &mut after[8..];
    }
    fs::write(path, bytes).unwrap();
}

#[test]
fn reconciling_finds_work_that_one_side_lacks_or_has_otherwise_and_also_runs_by_itself() {
    let mut fleet = Fleet::start_with(3, &["--reconcile-every", "0.1"]);
    let exec =
        |fleet: &Fleet, host, command| fleet.run(&["exec", "-w", host, "--json", command]).id();
    fleet.write_source(100);
    fleet.run(&["push", "-a", "source", "a\tb"]).exits(0);
    fleet.run(&["push", "-a", "h1:a\tb", "copy"]).exits(0);
    fleet.run(&["pull", "-a", "copy", "h2:got"]).exits(0);
    fleet.run(&["exec", "-a", "-u", "0.1", "echo a; sleep 60"]).exits(1);
    fleet.run(&["exec", "-a", "--batch", "1", "-l", "no-such-user", "true"]).exits(1);
    let running = fleet.spawn(&["exec", "-a", "--json", HOLD]);
    let id = running.job_id();
    assert_says(&fleet.run(&["audit", "reconcile"]).exits(0).stderr, "3 agree, 0 differ");
    fleet.run(&["job", "cancel", &id]).exits(0);
    running.wait();
    fleet.run(&["audit", "reconcile"]).exits(0);
    assert_eq!(fleet.audited("mismatch"), "");

    copy(&fleet, "data1/journal", "old-journal");
    let forgotten = exec(&fleet, "h1", "true");
    let edited = exec(&fleet, "h2", "exit 3");
    fleet.kill_master();
    copy(&fleet, "master", "earlier");
    fleet.start_master();
    let hidden = exec(&fleet, "h3", "true");
    let read = fleet.run(&["pull", "-w", "h3", "--json", "copy", "got"]).exits(0).id();
    for host in [1, 2] {
        fleet.stop_agent_gently(host);
    }
    copy(&fleet, "old-journal", "data1/journal");
    edit_journal(&fleet, 2, "failed", "denied");
    go_back_to_earlier_store(&mut fleet);
    assert_eq!(
        fleet.run(&["audit", "reconcile", "-w", "h1"]).exits(1).stdout,
        "h1: not checked: it is offline\n"
    );
    for host in [1, 2] {
        fleet.start_agent(host);
    }
    fleet.wait_until_online(3);

    wait_for("the patrol", || (fleet.audited("mismatch").lines().count() >= 4).then_some(()));
    let found = fleet.run(&["audit", "reconcile"]).exits(1).stdout;
    for line in [
        format!("h1: job {forgotten}: the master has it as ok, and the host has no record of it"),
        format!(
            "h2: job {edited}: the host has it as denied with code 3, and the master as failed with code 3"
        ),
        format!("h3: job {hidden}: the host has run it (ok), and the master has no record of that"),
        format!("h3: job {read}: the host has run it, and the master"),
    ] {
        assert_says(&found, &line);
    }
    assert_eq!(fleet.audited("mismatch").lines().count(), found.lines().count());
    let alerts = fleet.run(&["alerts", "--json"]).exits(0).json();
    assert_eq!(
        alerts.iter().filter(|it| it["alert"] == "mismatch" && it["resolved"].is_null()).count(),
        3
    );
    fleet.run(&["audit", "reconcile", "--since", "0"]).exits(0);

    fleet.kill_agent(1);
    fs::remove_file(fleet.path("data1/journal")).unwrap();
    fleet.restart_agent(1, &[]);
    assert_says(
        &fleet.run(&["audit", "reconcile", "-w", "h1"]).exits(1).stdout,
        "has lost its journal",
    );
}

#[test]
fn the_log_tells_who_did_what_and_shows_when_it_has_been_tampered_with() {
    let mut fleet = Fleet::start(1);
    fleet.add_user("ada", &[]);
    fleet.run_as("ada", &["token", "create"]).refuses("ada lacks the right `admin`");
    fleet.run(&["exec", "-a", "echo \x1b[2J"]).exits(0);
    fleet.run(&["hosts", "label", "h1", "role=db"]).exits(0);
    for (action, record) in [
        ("login", "ada: from 127."),
        ("enrol", "host h1: as host 1"),
        ("user", "admin: added ada"),
        ("refusal", "ada: POST /v1/tokens from 127."),
        ("submit", "admin: on h1: exec echo \\u{1b}[2J"),
        ("change", r#"admin: {"labels":{"hosts":"h1","labels":{"role":"db"}}}"#),
    ] {
        assert_says(&fleet.audited(action), record);
    }

    fleet.kill_master();
    copy(&fleet, "master", "earlier");
    fleet.start_master();
    fleet.run(&["group", "set", "web", "h1"]).exits(0);
    let export = fleet.run(&["audit", "list", "--json"]).exits(0).stdout;
    let verify = |fleet: &Fleet, text: &str| {
        fs::write(fleet.path("export"), text).unwrap();
        fleet.run(&["audit", "verify", "export"])
    };
    assert_says(&verify(&fleet, &export).exits(0).stdout, "records are whole");
    assert_says(
        &verify(&fleet, &export.replace("added ada", "added eve")).exits(1).stdout,
        "has been edited",
    );
    let gapped =
        String::from_iter(export.split_inclusive('\n').filter(|it| !it.contains(r#""number":3,"#)));
    assert_eq!(verify(&fleet, &gapped).exits(1).stdout, "in the file, record 3 is missing\n");

    // An older store is whole in itself, and only an export shows what it has lost.
    go_back_to_earlier_store(&mut fleet);
    assert_says(&verify(&fleet, &export).exits(1).stdout, "is missing");
    for _ in 0..3 {
        _ = fleet.run(&["audit", "verify"]).exits(0);
    }
    assert_says(&verify(&fleet, &export).exits(1).stdout, "has been rewritten");
}
