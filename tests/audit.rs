//! The audit log, and its check.

use std::fs;
use std::process::Command;

use crate::support::*;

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
        ("submit", "admin: on 1 hosts (-a): exec echo \\u{1b}[2J"),
        ("change", r#"admin: {"labels":{"hosts":"h1","labels":{"role":"db"}}}"#),
    ] {
        assert_says(&fleet.audited(action), record);
    }

    fleet.kill_master();
    let copied =
        Command::new("cp").arg("-r").args([fleet.path("master"), fleet.path("earlier")]).status();
    assert!(copied.unwrap().success());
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
    fleet.kill_master();
    fs::remove_dir_all(fleet.path("master")).unwrap();
    fs::rename(fleet.path("earlier"), fleet.path("master")).unwrap();
    fleet.start_master();
    assert_says(&verify(&fleet, &export).exits(1).stdout, "is missing");
    (0..3).for_each(|_| _ = fleet.run(&["audit", "verify"]).exits(0));
    assert_says(&verify(&fleet, &export).exits(1).stdout, "has been rewritten");
}
