//! Files that others are using: `--live` at the source, and `--inplace` at the destination.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::support::*;

#[test]
fn files_may_change_or_vanish_only_in_a_live_push() {
    let fleet = Fleet::start(2);
    let source = fleet.path("source");
    // The first file is longer than the window, so the others are read only once the gates open.
    let first = random_bytes(64 * MIB);
    for (flags, code) in [(&[][..], 1), (&["--live"], 0)] {
        make_folder(
            &source,
            &[("d-gone", "gone"), ("e-same", "same"), ("f-replaced", "a = 1"), ("g-linked", "g")],
        );
        fs::write(source.join("a-first"), &first).unwrap();
        for name in ["b-rewritten", "c-cut"] {
            fs::write(source.join(name), vec![1; 4 * MIB]).unwrap();
        }
        [1, 2].into_iter().for_each(|host| fleet.gate(host).allow(MIB));
        let push = fleet.spawn(&[&["push", "-a", "--json", "source/", "copy"], flags].concat());
        fleet.gate(1).wait_until_shut();
        let open = |name| fs::File::options().write(true).open(source.join(name)).unwrap();
        open("b-rewritten").write_all_at(&[2; 8], 100).unwrap();
        open("c-cut").set_len(10).unwrap();
        fs::remove_file(source.join("d-gone")).unwrap();
        fs::write(source.join("new"), "a = 1000").unwrap();
        fs::rename(source.join("new"), source.join("f-replaced")).unwrap();
        if code == 0 {
            fs::remove_file(source.join("g-linked")).unwrap();
            std::os::unix::fs::symlink("e-same", source.join("g-linked")).unwrap();
        }
        fleet.open_gates();
        let ended = push.wait().exits(code);
        if code == 1 {
            assert!(!fleet.workdir(1).join("copy").exists());
            continue;
        }
        for name in ["b-rewritten", "c-cut", "d-gone", "f-replaced", "g-linked"] {
            assert_says(&ended.results()["h1"]["notices"].to_string(), name);
        }
    }
    let [one, two] = [1, 2].map(|host| fleet.workdir(host).join("copy"));
    assert_eq!(describe_folder(&one), describe_folder(&two));
    assert_eq!(names_in(&one), ["a-first", "b-rewritten", "c-cut", "e-same", "f-replaced"]);
    assert_eq!(fs::read(one.join("f-replaced")).unwrap(), b"a = 1");
    assert!(fs::read(one.join("a-first")).unwrap() == first);
    assert!(
        fs::read(one.join("b-rewritten")).unwrap() == fs::read(source.join("b-rewritten")).unwrap()
    );
    assert_eq!(fs::read(one.join("c-cut")).unwrap()[..11], [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn a_file_is_written_in_place_only_once_all_of_it_has_come() {
    let fleet = Fleet::start(1);
    let copy = fleet.workdir(1).join("copy");
    let (push, bytes) = fleet.push_and_hold(&["--inplace"]);
    let inode = fs::metadata(&copy).unwrap().ino();
    assert_eq!(fs::read(&copy).unwrap(), b"old");
    fleet.open_gates();
    push.wait().exits(0);
    fleet.assert_holds(1, &bytes);

    let shorter = fleet.write_source(100);
    fleet.push(&["--inplace"]).wait().exits(0);
    fleet.assert_holds(1, &shorter);
    fleet.run(&["push", "-a", "--inplace", "--from-exec", "h1:echo streamed", "copy"]).exits(0);
    fleet.assert_holds(1, b"streamed\n");
    assert_eq!(fs::metadata(&copy).unwrap().ino(), inode);
}

#[test]
fn a_bind_mount_and_a_file_in_a_closed_folder_need_inplace() {
    let mut fleet = Fleet::start(1);
    let bytes = fleet.write_source(2 * MIB);
    make_folder(&fleet.workdir(1), &[("outside", "old"), ("bound", ""), ("closed/own", "old")]);
    let Some(_mount) =
        Mount::bind(&fleet.workdir(1).join("outside"), fleet.workdir(1).join("bound"))
    else {
        return;
    };
    if !fleet.give_accounts(1, "auth = 'fleet'") {
        return;
    }
    std::os::unix::fs::chown(fleet.workdir(1).join("closed/own"), Some(61_000), None).unwrap();
    for (dest, user, written) in
        [("bound", "root", "outside"), ("closed/own", "user00", "closed/own")]
    {
        let push = ["push", "-a", "-l", user, "source", dest, "--inplace"];
        assert_says(&fleet.run(&push[..6]).exits(1).stdout, "--inplace");
        fleet.run(&push).exits(0);
        assert!(fs::read(fleet.workdir(1).join(written)).unwrap() == bytes, "{dest}");
    }
}

#[test]
fn a_live_source_that_is_removed_whole_fails_and_deletes_nothing() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("source"), &[("b", "new")]);
    fs::write(fleet.path("source/a"), random_bytes(64 * MIB)).unwrap();
    make_folder(&fleet.workdir(1), &[("copy/b", "old")]);
    fleet.gate(1).allow(MIB);
    let push = fleet.spawn(&["push", "-a", "--live", "--delete", "source/", "copy"]);
    fleet.gate(1).wait_until_shut();
    fs::remove_dir_all(fleet.path("source")).unwrap();
    fleet.open_gates();
    let ended = push.wait().exits(1);
    assert_says(&(ended.stdout + &ended.stderr), "was removed during the push");
    assert_eq!(fs::read(fleet.workdir(1).join("copy/b")).unwrap(), b"old");
}

#[test]
fn two_files_that_share_an_inode_on_the_host_are_not_written_in_place() {
    let fleet = Fleet::start(1);
    let copy = fleet.workdir(1).join("copy");
    for contents in [["one", "two"], ["old", "two"], ["one", "old"]] {
        _ = fs::remove_dir_all(&copy);
        make_folder(&copy, &[("a", "old")]);
        fs::hard_link(copy.join("a"), copy.join("b")).unwrap();
        make_folder(&fleet.path("source"), &[("a", contents[0]), ("b", contents[1])]);
        fleet.run(&["push", "-a", "--inplace", "source/", "copy"]).exits(0);
        assert_eq!(["a", "b"].map(|it| fs::read_to_string(copy.join(it)).unwrap()), contents);
    }
}
