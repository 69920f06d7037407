//! `--link-dest`.

use super::permissions::{sh, start};
use crate::support::*;

const MAKE_DATA: &str = "mkdir -p data/base; cd data
    for it in same first last; do head -c 400000 /dev/urandom >base/$it; done
    for it in small edited touched opened; do echo $it >$it; done
    : >empty; ln small twin; ln -s small link";

#[track_caller]
fn push(fleet: &Fleet, words: &str) -> serde_json::Value {
    let words = Vec::from_iter(["push", "-a", "--json"].into_iter().chain(words.split(' ')));
    fleet.run(&words).exits(0).results()["h1"].clone()
}

/// The files of one snapshot that are those of another.
fn shared(fleet: &Fleet, one: &str, other: &str) -> String {
    let each = format!("if [ $it -ef ../{other}/$it ]; then echo ${{it#./}}; fi");
    sh(fleet, &format!("cd h1/{one}; echo $(for it in $(find . -type f | sort); do {each}; done)"))
}

#[test]
fn only_files_with_the_same_bytes_time_and_rights_are_linked_and_the_old_snapshot_stays() {
    let Some(fleet) = start() else { return };
    for (round, flags) in ["", " --archive", " --atomic"].into_iter().enumerate() {
        sh(&fleet, &format!("rm -rf data h1/* before; {MAKE_DATA}"));
        let push_to = |night| push(&fleet, &format!("data/ {night} --link-dest night*{flags}"));
        assert_eq!(
            push_to("night1")["notices"][0],
            "found no readable folder to link to in night*"
        );
        let unchanged = push_to("night2");
        assert_eq!(
            (&unchanged["changed"], &unchanged["received_bytes"]),
            (&true.into(), &0.into())
        );
        assert_eq!(sh(&fleet, "find h1 -type f -links 1"), "");

        sh(
            &fleet,
            "cp -a data before; cd data; touch touched; chmod 600 opened; echo new >new
            for it in base/first:0 base/last:399990 edited:0; do
                printf CHANGE | dd of=${it%:*} bs=1 seek=${it#*:} conv=notrunc status=none; touch -r ../before/${it%:*} ${it%:*}
            done",
        );
        // A folder that is there already is filled in the same way.
        if round == 0 {
            sh(&fleet, "mkdir h1/night3");
        }
        assert!(push_to("night3")["received_bytes"].as_u64().unwrap() < 100_000);
        assert_eq!(shared(&fleet, "night3", "night2"), "base/same empty small twin\n", "{flags}");
        let compare =
            "rsync -naHcOi --delete data/ h1/night3; rsync -naHcOi --delete before/ h1/night2";
        assert_eq!(sh(&fleet, compare), "", "{flags}");

        push_to("night4");
        assert_eq!(sh(&fleet, "find h1/night4 -type f -links 1"), "", "it did not take the newest");
    }
}

#[test]
fn the_folder_that_matches_stands_for_dest_and_an_archives_rights_must_match_too() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_DATA);
    push(&fleet, "data backups/1 --archive");
    sh(
        &fleet,
        "cd data; chown 33 edited; setfattr -n user.a -v 1 base/same; setfacl -m u:33:r opened",
    );
    push(&fleet, "data backups/2 --archive --link-dest backups/*");
    let linked = shared(&fleet, "backups/2/data", "../1/data");
    assert_eq!(linked, "base/first base/last empty small touched twin\n");
    assert_eq!(sh(&fleet, "rsync -naHAXci data h1/backups/2"), "");

    let of_a_file =
        fleet.run(&["push", "-a", "data/small", "backups/3/", "--link-dest", "backups/*"]);
    assert_says(&of_a_file.exits(2).stderr, "--link-dest needs a folder");
}

#[test]
fn the_last_snapshot_to_be_made_is_used_and_files_that_have_parted_stay_apart() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_DATA);
    push(&fleet, "data/ all/monday --archive");
    sh(
        &fleet,
        "touch -d tomorrow h1/all/monday; cd data; rm twin; cp -a small twin; echo more >>edited",
    );
    push(&fleet, "data/ all/friday --archive --link-dest ../*");
    assert_eq!(
        sh(&fleet, "cd h1/all; find friday -type f -links 1 | sort"),
        "friday/edited\nfriday/twin\n"
    );
    push(&fleet, "data/ all/sunday --archive --link-dest ../*");
    assert_eq!(sh(&fleet, "find h1/all/sunday -type f -links 1"), "");

    sh(&fleet, "cp -al h1/all/sunday h1/linked; touch -h -d 2020-01-02 data/link");
    push(&fleet, "data/ linked");
    assert_eq!(sh(&fleet, "find h1 -type l -mtime +1"), "h1/linked/link\n");
}

#[test]
fn a_file_that_changes_in_the_snapshot_meanwhile_is_not_linked_to() {
    let Some(fleet) = start() else { return };
    sh(&fleet, "mkdir data; head -c 400000 /dev/urandom >data/a");
    push(&fleet, "data/ night1");
    sh(&fleet, "head -c 3000000 /dev/urandom >data/b");
    let words = ["push", "-a", "data/", "night2", "--link-dest", "night*", "--limit-rate", "1MB/s"];
    let pushing = fleet.spawn(&words);
    let has_begun =
        || sh(&fleet, "find h1 -path '*.part/b' -exec cmp -n 1000 {} data/b ';' -print 2>&1");
    wait_for("the scan to pass the first file", || has_begun().ends_with("/b\n").then_some(()));
    sh(
        &fleet,
        "printf CHANGE | dd of=h1/night1/a conv=notrunc status=none; touch -r data/a h1/night1/a",
    );
    assert_says(&pushing.wait().exits(1).stderr, "night2/a was changed");
    assert_eq!(sh(&fleet, "ls -A h1"), "night1\n");
}
