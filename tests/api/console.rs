//! The console, in a real Chromium. The scripts in `console/` drive that, against the fleets made here.

use crate::support::*;

#[test]
fn the_console_shows_searches_and_sorts_a_fleet() {
    run_in_browser("tour", || {
        let mut fleet = Fleet::start_with(12, &["--alert-after", "1s"]);
        fleet.apply_zones("[zone.east]\nrelays = 'h5'\nhosts = 'h[6-8]'\n[zone.dmz]\nparent = 'east'\nrelays = 'h9'\nhosts = 'h[10-12]'");
        fleet.kill_agent(12);
        fleet.write_source(8 * MIB);
        fleet
    });
}

#[test]
fn the_console_shows_output_truly_and_keeps_the_readers_place() {
    run_in_browser("output", || Fleet::start(3));
}

#[test]
fn the_console_steers_jobs_once_and_within_the_users_rights() {
    run_in_browser("steering", || Fleet::start(3));
}

#[test]
fn the_console_says_when_the_master_does_not_answer() {
    run_in_browser("outages", || Fleet::start(1));
}

#[test]
fn the_console_shows_and_steers_artifacts_and_workloads() {
    run_in_browser("workloads", || {
        let mut fleet = Fleet::start(2);
        for host in 1..=2 {
            fleet.restart_agent(host, &["--resource", "cpus=4", "--resource", "memory=4GB"]);
        }
        fleet
    });
}

fn run_in_browser(script: &str, start_fleet: impl FnOnce() -> Fleet) {
    let (Some(mut python), Some(chromium), Some(_)) =
        (tool("python"), tool("chromium"), tool("playwright"))
    else {
        return;
    };

    let fleet = start_fleet();
    python
        .arg("-B")
        .arg(in_repository(&format!("tests/api/console/{script}.py")))
        .arg(env!("CARGO_BIN_EXE_covey"))
        .arg(chromium.get_program())
        .arg(env!("CARGO_TARGET_TMPDIR"))
        .arg(fleet.master_process().id().to_string());
    let output = python.current_dir(fleet.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
