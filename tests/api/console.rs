//! The console, in a real Chromium. `console.py` drives that, against the fleet made here.

use std::fs;

use crate::support::*;

#[test]
fn the_console_shows_and_steers_a_fleet() {
    let (Some(mut python), Some(chromium), Some(_)) =
        (tool("python"), tool("chromium"), tool("playwright"))
    else {
        return;
    };
    let mut fleet = Fleet::start(12);
    fleet.apply_zones("[zone.east]\nrelays = 'h5'\nhosts = 'h[6-8]'\n[zone.dmz]\nparent = 'east'\nrelays = 'h9'\nhosts = 'h[10-12]'");
    fleet.kill_agent(12);
    fleet.write_source(8 * MIB);
    fs::write(
        fleet.path("flow"),
        "greet: exec -w h[1-4] echo hello\nconfirm \"Go on?\"\nping -w h1\n",
    )
    .unwrap();
    python
        .arg(in_repository("tests/api/console.py"))
        .arg(env!("CARGO_BIN_EXE_covey"))
        .arg(chromium.get_program());
    python.arg(env!("CARGO_TARGET_TMPDIR")).current_dir(fleet.path(""));
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
