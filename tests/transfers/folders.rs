//! Pushes of folders.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::process::Signal;

use crate::support::*;

#[track_caller]
fn push(fleet: &Fleet, args: &[&str]) -> Ended {
    fleet.run(&[&["push", "-a", "--json"], args].concat())
}

/// Adds to a folder at random, replaces some of what it has, and changes the rest in small ways.
fn grow(random: &mut fastrand::Rng, folder: &Path, depth: u32, files: &mut Vec<PathBuf>) {
    const NAMES: [&[u8]; 9] =
        [b"a", b"b", b"a b", b"-x", b"\xff\xfe", b"new\nline", b"..a", b"{host}*", &[b'n'; 255]];
    fs::create_dir_all(folder).unwrap();
    for _ in 0..random.usize(3..12) {
        let path = folder.join(OsStr::from_bytes(NAMES[random.usize(..NAMES.len())]));
        let old = path.symlink_metadata().ok();
        if old.as_ref().is_some_and(|old| old.is_dir()) && random.bool() {
            grow(random, &path, depth + 1, files);
            continue;
        }
        let mut bytes =
            old.filter(|old| old.is_file()).map_or(Vec::new(), |_| fs::read(&path).unwrap());
        _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        files.retain(|file| !file.starts_with(&path));
        match random.u8(..10) {
            0..3 if depth < 3 => grow(random, &path, depth + 1, files),
            3 => symlink(["..", "/etc", "a", "no/such"][random.usize(..4)], &path).unwrap(),
            4 if !files.is_empty() => {
                fs::hard_link(&files[random.usize(..files.len())], &path).unwrap()
            }
            kind => {
                let mut fresh = vec![0; [0, 1, 5000, 32 << 10, 200_000][random.usize(..5)]];
                random.fill(&mut fresh);
                let at = random.usize(..=bytes.len());
                bytes.splice(at..(at + random.usize(..2) * fresh.len()).min(bytes.len()), fresh);
                let file = File::create(&path).unwrap();
                let hole = if kind == 5 { 300_000 } else { 0 };
                file.write_all_at(&bytes, hole).unwrap();
                file.set_len(bytes.len() as u64 + 2 * hole).unwrap();
                file.set_modified(UNIX_EPOCH + Duration::new(random.u64(..3), 7)).unwrap();
                file.set_permissions(Permissions::from_mode(
                    [0o644, 0o400, 0o755][random.usize(..3)],
                ))
                .unwrap();
                files.push(path);
            }
        }
    }
    fs::set_permissions(folder, Permissions::from_mode([0o755, 0o700, 0o1777][random.usize(..3)]))
        .unwrap();
}

#[test]
fn any_generated_tree_arrives_identical_over_whatever_was_there() {
    let fleet = Fleet::start(2);
    let mut files = Vec::new();
    for seed in 0..24 {
        grow(&mut fastrand::Rng::with_seed(seed), &fleet.path("tree"), 0, &mut files);
        let expected = describe_folder(&fleet.path("tree"));
        let args = ["tree/", "copy", if seed % 3 == 2 { "--atomic" } else { "--delete" }];
        push(&fleet, &args).exits(0);
        for again in push(&fleet, &args).exits(0).results().values() {
            assert_eq!(
                (&again["changed"], &again["received_bytes"]),
                (&false.into(), &0.into()),
                "seed {seed}"
            );
        }
        for host in 1..=2 {
            assert_eq!(describe_folder(&fleet.workdir(host).join("copy")), expected, "seed {seed}");
            assert_eq!(names_in(&fleet.workdir(host)), ["copy"]);
        }
        let pulled = format!("pulled{seed}");
        fleet.run(&["pull", "-w", "h2", "copy/", &pulled]).exits(0);
        assert_eq!(describe_folder(&fleet.path(&pulled).join("h2")), expected, "seed {seed}");
    }
}

#[test]
fn many_files_travel_in_packs_behind_a_manifest_of_many_pieces() {
    let fleet = Fleet::start(10);
    let paths = Vec::from_iter((0..1500).map(|it| format!("{}/{it:0100}", it % 7)));
    make_folder(
        &fleet.path("tree"),
        &Vec::from_iter(paths.iter().map(|it| (it.as_str(), &it[2..]))),
    );
    push(&fleet, &["tree", "a/b"]).exits(0);
    let expected = describe_folder(&fleet.path("tree"));
    for host in 1..=10 {
        assert!(describe_folder(&fleet.workdir(host).join("a/b/tree")) == expected);
    }
}

#[test]
fn filters_choose_what_is_sent_and_spare_the_rest_from_delete() {
    let fleet = Fleet::start(1);
    make_folder(
        &fleet.path("tree"),
        &[("a.log", ""), ("a.log.1", ""), ("x/b.log", ""), ("y/c", ""), ("tmp/d.log", "")],
    );
    let _socket = std::os::unix::net::UnixListener::bind(fleet.path("tree/s.log")).unwrap();
    let copy = fleet.workdir(1).join("copy");
    make_folder(
        &copy,
        &[("old.log", ""), ("keep", ""), ("z/old.log", ""), ("tmp/e.log", ""), ("s.log", "")],
    );
    let args =
        ["push", "-a", "tree/", "copy", "--match", r".*\.log", "--exclude", "tmp/", "--delete"];

    let before = describe_folder(&fleet.workdir(1));
    assert_eq!(
        fleet.run(&[&args[..], &["--dry-run"]].concat()).exits(0).stdout,
        "h1: would create a.log\nh1: would delete old.log\nh1: would create x\nh1: would create x/b.log\nh1: would delete z/old.log\n"
    );
    assert_says(
        &fleet.run(&["push", "-a", "--dry-run", "tree", "new"]).exits(0).stdout,
        "h1: would create x/b.log",
    );
    assert_eq!(describe_folder(&fleet.workdir(1)), before);

    assert_says(
        &fleet.run(&args).exits(0).stderr,
        "h1: skipped s.log: it is a socket, device or FIFO",
    );
    assert_eq!(paths_in(&copy), "a.log keep s.log tmp tmp/e.log x x/b.log z");

    fs::create_dir(fleet.path("empty")).unwrap();
    for (args, cause) in [
        (&["tree", "x", "--match", "log"][..], "the filter matches nothing in tree"),
        (&["tree", "x", "--exclude", "*"], "the filter matches nothing"),
        (&["tree", "x", "--match", "*.log"], "write .* for *"),
        (&["empty/", "copy", "--delete"], "is empty, and would empty the destination"),
        (&["empty/", "copy", "--atomic"], "is empty"),
        (&["tree/a.log", "copy/", "--delete"], "--delete needs a folder"),
        (&["tree", "x", "--atomic", "--delete", "--exclude", "y"], "give one of them"),
        (&["/proc/sys/kernel", "x"], "its files have no true size"),
        (&["tree", "x", "--mode", "999"], "is not an octal mode"),
        (&["tree", "x", "--mode", "64"], "is not an octal mode"),
        (&["tree", "x", "--limit-rate", "16Mb/s"], "write 16MB/s or 16Mbit/s"),
        (&["tree", "h1:/srv"], "choose hosts with -w"),
        (&["tree/*.none", "x"], "nothing matches"),
        (&["tree", "x", "--owner", "a:b:c"], "is not an owner"),
    ] {
        push(&fleet, args).refuses(cause);
    }
}

#[test]
fn no_symlink_at_the_destination_leads_a_write_or_a_delete_outside_it() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("tree"), &[("sub/file", "new"), ("file", "new")]);
    make_folder(&fleet.path("outside"), &[("file", "safe"), ("other", "safe")]);
    let (outside, before) = (fleet.path("outside"), describe_folder(&fleet.path("outside")));
    make_folder(&fleet.workdir(1), &[("a/", ""), ("b/", "")]);
    for (link, target) in [("a/sub", ""), ("a/file", "file"), ("a/extra", ""), ("b/tree", "")] {
        symlink(outside.join(target), fleet.workdir(1).join(link)).unwrap();
    }
    push(&fleet, &["tree/", "a", "--delete"]).exits(0);
    push(&fleet, &["tree", "b", "--delete"]).exits(0);
    assert_eq!(describe_folder(&outside), before);
    assert_eq!(
        paths_in(&fleet.workdir(1)),
        "a a/file a/sub a/sub/file b b/tree b/tree/file b/tree/sub b/tree/sub/file"
    );
}

#[test]
fn an_atomic_push_swaps_the_folder_and_reuses_what_is_unchanged() {
    let fleet = Fleet::start(1);
    let tree = fleet.path("tree");
    let copy = fleet.workdir(1).join("copy");
    make_folder(&tree, &[("version", "1"), ("gone", "")]);
    fs::write(tree.join("big"), random_bytes(MIB)).unwrap();
    push(&fleet, &["tree/", "copy", "--atomic"]).exits(0);
    let inode = |name| copy.join(name).metadata().unwrap().ino();
    let folder = inode(".");
    let big = inode("big");
    let mut reader = File::open(copy.join("version")).unwrap();

    fs::remove_file(tree.join("gone")).unwrap();
    make_folder(&tree, &[("version", "2")]);
    assert_eq!(
        push(&fleet, &["tree/", "copy", "--atomic"]).exits(0).results()["h1"]["received_bytes"],
        1
    );
    assert!(inode(".") != folder && inode("big") == big);
    assert_eq!(
        (describe_folder(&copy), std::io::read_to_string(&mut reader).unwrap()),
        (describe_folder(&tree), "1".into())
    );
    assert_eq!(names_in(&fleet.workdir(1)), ["copy"]);
}

#[test]
fn a_running_program_is_replaced_and_its_other_names_are_left_alone() {
    let fleet = Fleet::start(1);
    fs::copy("/bin/sleep", fleet.path("source")).unwrap();
    fleet.push(&[]).wait().exits(0);
    let copy = fleet.workdir(1).join("copy");
    let other = fleet.path("other");
    fs::hard_link(&copy, &other).unwrap();
    let _running = Process::spawn(std::process::Command::new(&copy).arg("100"));
    assert_eq!(fleet.push(&["--mode", "700"]).wait().exits(0).results()["h1"]["changed"], true);
    assert_eq!([&copy, &other].map(|it| it.metadata().unwrap().mode() & 0o777), [0o700, 0o755]);
    let bytes = fleet.write_source(10);
    fleet.push(&[]).wait().exits(0);
    fleet.assert_holds(1, &bytes);
    assert!(fs::read(other).unwrap() == fs::read("/bin/sleep").unwrap());
}

#[test]
fn an_owner_and_a_mode_are_given_and_another_file_system_inside_is_no_obstacle() {
    let fleet = Fleet::start(1);
    let Some(_inner) = Mount::tmpfs(fleet.workdir(1).join("copy/mnt"), "1m") else { return };
    make_folder(&fleet.path("tree"), &[("mnt/new/file", "a"), ("mnt/file", "b")]);
    symlink("file", fleet.path("tree/mnt/link")).unwrap();
    push(&fleet, &["tree/", "copy", "--owner", "nobody:1234", "--mode", "640"]).exits(0);
    for (path, mode) in [("mnt/new", 0o750), ("mnt/new/file", 0o640), ("mnt/link", 0o777)] {
        let it = fleet.workdir(1).join("copy").join(path).symlink_metadata().unwrap();
        assert_eq!((it.uid(), it.gid(), it.mode() & 0o7777), (65534, 1234, mode), "{path}");
    }
    assert_eq!(names_in(&fleet.workdir(1).join("copy")), ["mnt"]);
    assert_eq!(
        push(&fleet, &["tree", "x", "--owner", "no-such"]).exits(1).error_of("h1"),
        "there is no user named no-such"
    );
}

#[test]
fn holes_are_kept_and_take_no_traffic() {
    let fleet = Fleet::start(1);
    let source = File::create(fleet.path("source")).unwrap();
    [0, 5 << 20, 700 << 20]
        .into_iter()
        .for_each(|at| source.write_all_at(&random_bytes(5000), at).unwrap());
    source.set_len(900 << 20).unwrap();
    let result = &fleet.push(&[]).wait().exits(0).results()["h1"];
    let copy = File::open(fleet.workdir(1).join("copy")).unwrap();
    let hashes = [&File::open(fleet.path("source")).unwrap(), &copy]
        .map(|it| blake3::Hasher::new().update_reader(it).unwrap().finalize().to_string());
    assert!(hashes.iter().all(|hash| result["blake3"] == *hash));
    assert!(
        copy.metadata().unwrap().blocks() < 100
            && result["received_bytes"].as_u64() < Some(100_000)
    );
}

/// Pushes `tree/` to `copy` with a new large file in it, and does something while that is under way.
fn push_while(fleet: &Fleet, flags: &[&str], meanwhile: impl FnOnce()) -> Ended {
    fs::write(fleet.path("tree/big"), random_bytes(8 * MIB)).unwrap();
    _ = fs::remove_file(fleet.workdir(1).join("copy/big"));
    fleet.gate(1).allow(MIB);
    let push = fleet.spawn(&[&["push", "-a", "--json", "tree/", "copy"], flags].concat());
    fleet.gate(1).wait_until_shut();
    meanwhile();
    fleet.open_gates();
    push.wait()
}

#[test]
fn a_push_fails_if_anything_that_it_sends_changes_or_appears() {
    let fleet = Fleet::start(1);
    let write = |path| make_folder(&fleet.path("tree"), &[(path, "then longer")]);
    make_folder(&fleet.path("tree"), &[("a", "sent first")]);
    let filter = ["--match", "big|new"];
    for (flags, path) in [(&[][..], "a"), (&filter, "deep/new")] {
        let error = push_while(&fleet, flags, || write(path)).exits(1).error_of("h1");
        assert_says(&error, "changed during the push");
        assert_says(&error, &format!("tree/{}", path.split('/').next().unwrap()));
        assert_eq!(paths_in(&fleet.workdir(1)), "");
    }
    push_while(&fleet, &filter, || write("deep/other")).exits(0);
}

#[test]
fn a_file_that_was_right_is_checked_again_if_it_is_touched_before_the_commit() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("tree"), &[("a", "right")]);
    push(&fleet, &["tree/", "copy"]).exits(0);
    let write = |text| fs::write(fleet.workdir(1).join("copy/a"), text).unwrap();
    push_while(&fleet, &[], || write("right")).exits(0);
    assert_eq!(
        describe_folder(&fleet.workdir(1).join("copy")),
        describe_folder(&fleet.path("tree"))
    );
    // If the write comes before the host has compared the file, the push mends it.
    let failed = wait_for("a write after the comparison", || {
        let ended = push_while(&fleet, &[], || write("wrong"));
        (fs::read(fleet.workdir(1).join("copy/a")).unwrap() != b"right").then_some(ended)
    });
    assert_says(
        &failed.exits(1).error_of("h1"),
        "copy/a was changed on the host during the transfer",
    );
}

#[test]
fn nothing_is_removed_from_a_file_system_mounted_inside_the_destination() {
    let fleet = Fleet::start(1);
    let Some(inner) = Mount::tmpfs(fleet.workdir(1).join("copy/old/mnt"), "1m") else { return };
    make_folder(&inner.0, &[("data", "precious")]);
    make_folder(&fleet.path(""), &[("without/a", ""), ("with/old/mnt/a", "")]);
    for (source, flag) in
        [("without/", "--atomic"), ("with/", "--atomic"), ("without/", "--delete")]
    {
        let error = push(&fleet, &[source, "copy", flag]).exits(1).error_of("h1");
        assert_says(&error, "copy/old/mnt: it is a mount point");
        assert_eq!(names_in(&inner.0), ["data"]);
    }
}

#[test]
fn every_deletion_is_named_in_a_dry_run_and_again_when_it_is_made() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("tree"), &[("conf", "")]);
    for flag in ["--delete", "--atomic"] {
        _ = fs::remove_dir_all(fleet.workdir(1).join("copy"));
        make_folder(&fleet.workdir(1).join("copy"), &[("conf/precious", ""), ("old/a/b", "")]);
        assert_eq!(
            push(&fleet, &["tree/", "copy", flag, "--dry-run"]).exits(0).changes_of("h1"),
            "create conf, delete conf, delete conf/precious, delete old, delete old/a, delete old/a/b"
        );
        let notices = &push(&fleet, &["tree/", "copy", flag]).exits(0).results()["h1"]["notices"];
        assert_eq!(notices[0], "deleted conf and the entry in it");
        assert_eq!(notices[1], "deleted old and the 2 entries in it");
        assert_says(&fleet.run(&["job", "list", "--limit", "1"]).stdout, &format!("push {flag} /"));
    }
}

#[test]
fn a_slow_push_leaves_a_later_release_alone_but_may_add_to_its_folder() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.path("tree"), &[("sub/early", "")]);
    make_folder(&fleet.workdir(1), &[("next/sub/late", "")]);
    let copy = fleet.workdir(1).join("copy");
    fs::write(fleet.path("tree/big"), random_bytes(8 * MIB)).unwrap();
    let overtaken = |flags: &[&str]| {
        _ = fs::remove_dir_all(&copy);
        fleet.gate(1).allow(MIB);
        let slow = fleet.spawn(&[&["push", "-a", "--json", "tree/", "copy"], flags].concat());
        fleet.gate(1).wait_until_shut();
        slow.signal(Signal::STOP);
        fleet.open_gates();
        push(&fleet, &[&["h1:next/", "copy"], flags].concat()).exits(0);
        slow.signal(Signal::CONT);
        slow.wait()
    };
    assert_says(&overtaken(&["--atomic"]).exits(1).error_of("h1"), "has already written it");
    assert_eq!(paths_in(&copy), "sub sub/late");
    overtaken(&[]).exits(0);
    assert_eq!(paths_in(&copy), "big sub sub/early sub/late");
    assert_eq!(names_in(&fleet.workdir(1)), ["copy", "next"]);
}

#[test]
fn a_user_updates_its_read_only_folder_and_hears_of_what_it_cannot_remove() {
    if !needs("root", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    let tree = fleet.path("tree");
    let home = fleet.workdir(1).join("home");
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    fs::create_dir_all(&home).unwrap();
    set_mode(&home, 0o777);
    for name in ["a", "b"] {
        make_folder(&tree, &[(name, name)]);
        set_mode(&tree, 0o555);
        push(&fleet, &["-l", "nobody", "tree/", "home/copy"]).exits(0);
        assert_eq!(describe_folder(&home.join("copy")), describe_folder(&tree));
    }
    make_folder(&home, &[("copy/roots/file", "")]);
    let ended = push(&fleet, &["-l", "nobody", "tree/", "home/copy", "--atomic"]).exits(0);
    assert_says(&ended.results()["h1"]["notices"].to_string(), "could not remove");
}
