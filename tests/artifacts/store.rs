//! Putting, keeping, fetching and removing.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::received_bytes;
use crate::support::*;

fn keepers_of(fleet: &Fleet, reference: &str) -> Vec<String> {
    let shown =
        fleet.covey(&format!("artifact show {reference} --json")).json().pop().unwrap_or_default();
    let mut keepers: Vec<String> =
        serde_json::from_value(shown["keepers"].clone()).unwrap_or_default();
    keepers.sort();
    keepers
}

/// The packs in a daemon's data folder, largest first.
fn packs_in(data: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(data.join("artifacts")).into_iter().flatten().flatten();
    let files =
        folders.flat_map(|it| fs::read_dir(it.path())).flatten().flatten().map(|it| it.path());
    let mut packs =
        Vec::from_iter(files.filter(|it| it.extension().is_some_and(|it| it == "pack")));
    packs.sort_by_key(|it| std::cmp::Reverse(it.metadata().map_or(0, |it| it.len())));
    packs
}

#[test]
fn a_version_never_changes_and_a_new_one_moves_only_what_differs() {
    let fleet = Fleet::start(2);
    let mut bytes = fleet.write_source(4 * MIB);
    assert_says(&fleet.covey("artifact put app:1 source").exits(0).stdout, "app:1 is kept by m1");
    fleet.covey("artifact tag app:1 prod").exits(0);
    let shown = fleet.covey("artifact show app:prod --json").json().remove(0);
    let fields = ["name", "version", "tags", "blake3", "size_bytes", "copies"].map(|it| &shown[it]);
    assert_eq!(
        json!(fields),
        json!(["app", "1", ["prod"], blake3::hash(&bytes).to_string(), 4 * MIB, 1])
    );
    fleet.covey("push -a artifact://app:prod copy").exits(0);
    fleet.assert_holds(2, &bytes);

    assert_eq!(
        fleet.covey("artifact put app:1 source --json").exits(0).results()["master"]["changed"],
        false
    );
    fs::set_permissions(fleet.path("source"), fs::Permissions::from_mode(0o751)).unwrap();
    assert_says(
        &fleet.covey("artifact put app:1 source --json").exits(1).error_of("master"),
        "already exists with the mode",
    );
    bytes.splice(1000..1000, *b"inserted");
    fs::write(fleet.path("source"), &bytes).unwrap();
    assert_says(
        &fleet.covey("artifact put app:1 source --json").exits(1).error_of("master"),
        "a version never changes",
    );
    assert!(
        received_bytes(&fleet.covey("artifact put app:2 source --json").exits(0), "master")
            < MIB / 4
    );
    assert!(
        received_bytes(&fleet.covey("push -w h1 --json artifact://app:2 copy").exits(0), "h1")
            < MIB / 4
    );
    fleet.assert_holds(1, &bytes);
    fleet.covey("artifact get app:2 got").exits(0);
    assert!(fs::read(fleet.path("got")).unwrap() == bytes);

    fleet.covey("artifact put app:prod source").refuses("is a tag");
    fleet.covey("artifact put app:3 source --copies 2").refuses("the fleet has 1");
    fleet.covey("artifact remove app:1").refuses("it has the tag prod");
    fleet.covey("artifact remove app:prod").exits(0);
    fleet.covey("artifact remove app").exits(0);
    fleet.covey("push -a artifact://app:2 copy").refuses("no artifact named app");
    wait_for("the copies to go", || packs_in(&fleet.path("data1")).is_empty().then_some(()));
}

#[test]
fn a_folder_from_a_host_is_pushed_verified_and_fetched_as_its_contents() {
    let fleet = Fleet::start(2);
    make_folder(&fleet.workdir(1).join("site"), &[("a", "1"), ("sub/b", "2"), ("c.tmp", "3")]);
    fleet.covey("artifact put web/site:1 h1:site --exclude *.tmp").exits(0);
    fs::remove_file(fleet.workdir(1).join("site/c.tmp")).unwrap();
    let id = fleet.covey("push -w h2 --detach --atomic artifact://web/site:1 www").exits(0).stdout;
    fleet.covey(&format!("job watch {}", id.trim())).exits(0);
    fleet.covey("artifact get web/site:1 got").exits(0);
    for copy in [fleet.workdir(2).join("www"), fleet.path("got")] {
        assert_eq!(describe_folder(&copy), describe_folder(&fleet.workdir(1).join("site")));
    }
    fleet.covey("verify -w h2 artifact://web/site:1 www").exits(0);
    fs::write(fleet.workdir(2).join("www/a"), "x").unwrap();
    fleet.covey("verify -w h2 artifact://web/site:1 www").exits(1);
    fs::create_dir(fleet.path("empty")).unwrap();
    assert_says(
        &fleet.covey("artifact put web/site:2 empty --json").exits(1).error_of("master"),
        "the folder is empty",
    );
}

#[test]
fn a_late_host_fetches_from_its_neighbours_also_with_no_keeper_left() {
    let mut fleet = Fleet::start(4);
    fleet.covey("artifact keepers h4").exits(0);
    let bytes = fleet.write_source(2 * MIB);
    fleet.covey("artifact put app:1 source").exits(0);
    fleet.covey("push -w h1 artifact://app:1 copy").exits(0);
    fleet.kill_agent(4);
    fleet.kill_master();
    fs::remove_dir_all(fleet.path("master/artifacts")).unwrap();
    fleet.start_master();
    fleet.restart_agent(1, &[]);
    fleet.covey("push -w h[2-3] artifact://app:1 copy").exits(0);
    fleet.assert_holds(3, &bytes);
}

#[test]
fn an_artifact_crosses_zones_in_both_directions() {
    let fleet = Fleet::start(4);
    fleet.apply_zones("[zone.far]\nrelays = 'h2'\nhosts = 'h[3-4]'");
    fleet.covey("artifact keepers h4").exits(0);
    let bytes = fleet.write_source(2 * MIB);
    fleet.covey("artifact put app:1 source").exits(0);
    fleet.covey("push -a artifact://app:1 copy").exits(0);
    (1..=4).for_each(|host| fleet.assert_holds(host, &bytes));
    fleet
        .run(&["artifact", "get", "app:1", "got", "--via", &fleet.address(3, 7442).to_string()])
        .exits(0);
    assert!(fs::read(fleet.path("got")).unwrap() == bytes);
}

#[test]
fn a_lost_masters_copy_is_made_again_and_outlives_the_leader() {
    let mut fleet = Fleet::start_with(1, &["--alert-after", "2s"]);
    (2..=3).for_each(|number| fleet.add_master(number, &[]));
    fleet.wait_for_voters(3);
    let bytes = fleet.write_source(2 * MIB);
    fleet.covey("artifact put app:1 source").exits(0);
    let keepers = keepers_of(&fleet, "app:1");
    assert_eq!(keepers.len(), 2);
    drop(fleet.take_master(1));
    wait_for("two copies on the others", || {
        (keepers_of(&fleet, "app:1") == ["m2", "m3"]).then_some(())
    });
    fleet.covey("push -a artifact://app:1 copy").exits(0);
    fleet.assert_holds(1, &bytes);
}

#[test]
fn a_rotten_copy_is_mended_and_a_full_keeper_refuses() {
    let mut fleet = Fleet::start_with(2, &["--cache-size", "1kB"]);
    fleet.restart_agent(1, &["--scrub-every", "1s", "--keeper-size", "3MiB"]);
    fleet.write_source(2 * MIB);
    fleet.covey("artifact put app:1 source").exits(0);
    fleet.covey("artifact keepers h[1-2]").exits(0);
    wait_for("the copies to move", || {
        (keepers_of(&fleet, "app:1") == ["h1", "h2"] && packs_in(&fleet.path("master")).is_empty())
            .then_some(())
    });

    let rotten = packs_in(&fleet.path("data1")).remove(0);
    fs::File::options().write(true).open(&rotten).unwrap().write_all_at(b"rot", 500_000).unwrap();
    wait_for("a new copy", || {
        (!rotten.exists() && keepers_of(&fleet, "app:1").len() == 2).then_some(())
    });

    let first = fs::read(fleet.path("source")).unwrap();
    fleet.write_source(2 * MIB);
    let refused = fleet.covey("artifact put other:1 source --json").exits(1);
    assert_says(&refused.error_of("master"), "h1: it is full");
    fleet.covey("artifact show other:1").refuses("no artifact named other");
    fleet.kill_agent(2);
    fleet.covey("artifact get app:1 got").exits(0);
    assert!(fs::read(fleet.path("got")).unwrap() == first);
}

#[test]
fn a_name_belongs_to_its_first_publisher() {
    let fleet = Fleet::start(1);
    fleet.add_user("ci", &["--can", "publish"]);
    fleet.add_user("ann", &["--hosts", "h1", "--as", "*", "--can", "push,publish"]);
    fleet.add_user("bob", &["--hosts", "h1", "--as", "*", "--can", "push"]);
    fleet.write_source(10);
    let run = |user, words: &str| fleet.run_as(user, &Vec::from_iter(words.split(' ')));
    run("bob", "artifact put app:1 source").refuses("lacks the right `publish`");
    run("ci", "artifact put app:1 source").exits(0);
    run("ci", "artifact put app:2 h1:/etc/passwd").refuses("no rights on any host");
    run("ci", "artifact share app --hosts h1").refuses("the right `push`");
    run("ann", "artifact put app:2 source").refuses("belongs to ci");
    run("ann", "push -a artifact://app:1 copy").refuses("no artifact named app");
    assert_eq!(run("ann", "artifact list --json").exits(0).stdout, "");
    run("ci", "artifact share app --users ann").exits(0);
    run("ann", "push -a artifact://app:1 copy").exits(0);
    run("ann", "artifact tag app:1 prod").refuses("belongs to ci");
    run("bob", "artifact get app:1 got").refuses("no artifact named app");
    assert_says(&fleet.audited("change"), "ci: published app:1, 10 bytes");
}

#[test]
fn a_put_goes_on_under_a_master_that_has_restarted() {
    let mut fleet = Fleet::start(1);
    let bytes = fleet.write_source(2 * MIB);
    let put =
        fleet.spawn(&["artifact", "put", "app:1", "source", "--json", "--limit-rate", "1MB/s"]);
    wait_for("the put to begin", || packs_in(&fleet.path("master")).pop());
    fleet.kill_master();
    fleet.start_master();
    put.wait().exits(0);
    fleet.covey("push -a artifact://app:1 copy").exits(0);
    fleet.assert_holds(1, &bytes);
}

#[test]
fn a_backup_and_a_copy_of_the_store_bring_artifacts_back() {
    let mut fleet = Fleet::start(2);
    fleet.put_version("1");
    fleet.covey("sync add app -w h1 artifact://app:1 app").exits(0);
    fleet.covey("sync wait app").exits(0);
    assert_says(&fleet.covey("backup backup").exits(0).stderr, "not their bytes");
    fleet.kill_agent(1);
    fleet.kill_master();
    fs::rename(fleet.path("master"), fleet.path("old")).unwrap();
    fs::create_dir(fleet.path("master")).unwrap();
    fs::rename(fleet.path("old/artifacts"), fleet.path("master/artifacts")).unwrap();
    fleet.start_nth_master(1, &["--restore", "backup"]).wait_until_it_says("agents join at");
    fleet.covey("push -w h2 artifact://app:1 app").exits(0);
    assert_eq!(fleet.version_on(2), "1");
    assert_eq!(keepers_of(&fleet, "app:1").len(), 1);
    assert_says(&fleet.covey("sync wait app").exits(1).stdout, "restored or promoted");
}
