//! One fleet with a host of each platform.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::built;
use crate::support::*;
use crate::wine::Wine;

const FOUR_GIB: u64 = 1 << 32;

#[track_caller]
fn assert_same(one: &Path, other: &Path) {
    assert!(Command::new("diff").arg("-rq").args([one, other]).status().unwrap().success());
}

#[test]
fn every_platform_runs_commands_and_passes_files_of_any_size() {
    let mut fleet = Fleet::start(1);
    let (Some(i686), Some(wide), Some(narrow)) =
        (built("covey-linux-i686"), Wine::start("x86_64"), Wine::start("i686"))
    else {
        return;
    };
    for (host, program) in (2..).zip([vec![i686.into()], wide.covey_words(), narrow.covey_words()])
    {
        fleet.add_agent(host, program, &fleet.token(&[]));
    }
    fleet.wait_until_online(4);
    let chosen =
        |filter| fleet.run(&["exec", "-b", "--where", filter, "echo hello"]).exits(0).stdout;
    assert_says(&chosen("os=windows"), "h[3-4] (2)\n---------------\nhello");
    // The reported architecture is the machine's, and not the build's.
    assert_says(
        &fleet.run(&["ping", "--dry-run", "--where", "arch=x86_64"]).exits(0).stdout,
        "h[1-4]",
    );

    let tree = fleet.path("tree");
    fs::create_dir_all(tree.join("a b/empty")).unwrap();
    for (name, size) in [("a b/目录.txt", 100), ("nothing", 0), ("large", 9 * MIB)] {
        fs::write(tree.join(name), random_bytes(size)).unwrap();
    }
    fleet.run(&["push", "-a", "tree", "in/"]).exits(0);
    fleet.run(&["push", "-w", "h[1-3]", "h4:in/tree", "passed/"]).exits(0);
    fleet.run(&["pull", "-a", "in/tree", "back"]).exits(0);
    for host in 1..=3 {
        assert_same(&tree, &fleet.workdir(host).join("passed/tree"));
    }
    for host in 1..=4 {
        assert_same(&tree, &fleet.path(&format!("back/h{host}/tree")));
    }

    // Most of it is a hole. An offset that was cut to 32 bits would land on other bytes.
    let huge = File::create(fleet.path("huge")).unwrap();
    for (size, at) in (2 * MIB..).zip([0, FOUR_GIB - MIB as u64, FOUR_GIB + 20 * MIB as u64]) {
        huge.write_all_at(&random_bytes(size), at).unwrap();
    }
    let push = || fleet.run(&["push", "-w", "h[2,4]", "--json", "huge", "huge"]).exits(0);
    push();
    huge.write_all_at(b"changed", FOUR_GIB + 21 * MIB as u64).unwrap();
    for (host, result) in push().results() {
        assert!(result["received_bytes"].as_u64().unwrap() < MIB as u64, "{host}: {result}");
    }
    for host in [2, 4] {
        assert_same(&fleet.path("huge"), &fleet.workdir(host).join("huge"));
        fleet.run(&["pull", "-w", &format!("h{host}"), "huge", "back"]).exits(0);
        assert_same(&fleet.path("huge"), &fleet.path(&format!("back/h{host}/huge")));
    }

    // A relay on Windows, with Linux hosts behind it.
    fleet.apply_zones("[zone.a]\nrelays = 'h3'\nhosts = 'h[2,4]'");
    fleet.run(&["push", "-a", "tree", "relayed/"]).exits(0);
    for host in 1..=4 {
        assert_same(&tree, &fleet.workdir(host).join("relayed/tree"));
    }
}
