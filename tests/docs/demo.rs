//! `covey demo`.

use std::path::Path;
use std::process::Command;

use crate::support::*;

fn demo(temp: &Path, flags: &[&str]) -> Ended {
    Process::spawn(covey(&["demo", "--hosts", "2"]).args(flags).env("TMPDIR", temp)).wait().exits(0)
}

#[test]
fn the_demo_pushes_checks_runs_a_command_and_leaves_nothing() {
    let temp = tempfile::tempdir().unwrap();
    let hash = blake3::hash(&std::fs::read(env!("CARGO_BIN_EXE_covey")).unwrap());
    let said = demo(temp.path(), &[]).stdout;
    assert_says(&said, &hash.to_string());
    assert_says(&said, "h2: I am h2");
    assert_says(&said, "hello is healthy at version 2");
    assert_says(&said, "h2 greeter: bonjour from h2");
    assert_eq!(
        (names_in(temp.path()).len(), processes_naming(temp.path().to_str().unwrap())),
        (0, 0)
    );
}

#[test]
fn a_kept_demo_can_be_used_and_stopped_as_it_says() {
    let temp = tempfile::Builder::new().prefix("it's ").tempdir().unwrap();
    let said = demo(temp.path(), &["--keep"]).stdout;
    let steps = Vec::from_iter(said.lines().filter(|line| line.starts_with("    "))).join("\n");
    let followed = Process::spawn(Command::new("sh").args(["-c", &steps])).wait().exits(0);
    assert_says(&followed.stdout, "copies/h2.txt");
    wait_for("the fleet to stop", || {
        (processes_naming(temp.path().to_str().unwrap()) == 0).then_some(())
    });
}
