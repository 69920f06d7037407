//! What a transfer commits is what it verified, whatever else happens at the destination.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

#[track_caller]
fn push(fleet: &Fleet, args: &[&str]) -> Ended {
    fleet.run(&[&["push", "-a", "--json"], args].concat())
}

/// Starts a transfer, and returns while the first host's gate holds it part way.
fn start_held(fleet: &Fleet, args: &[&str]) -> Process {
    fleet.gate(1).allow(MIB);
    let transfer = fleet.spawn(&[args, &["-a", "--json"]].concat());
    fleet.gate(1).wait_until_shut();
    transfer
}

/// Starts a push and holds it part way, where it stays while others pass the gate.
fn start_suspended(fleet: &Fleet, args: &[&str]) -> Process {
    let push = start_held(fleet, &[&["push"], args].concat());
    push.signal(Signal::STOP);
    fleet.open_gates();
    push
}

fn resume(push: Process) -> Ended {
    push.signal(Signal::CONT);
    push.wait()
}

fn staging_in(folder: &Path) -> PathBuf {
    let find = || names_in(folder).into_iter().find(|name| name.ends_with(".part"));
    folder.join(wait_for("the staging", find))
}

/// A folder with these entries, and a large file `big` that no other folder's resembles.
fn make_release(root: &Path, entries: &[(&str, &str)]) {
    make_folder(root, entries);
    let mut bytes = vec![0; 4 * MIB];
    fastrand::Rng::new().fill(&mut bytes);
    fs::write(root.join("big"), bytes).unwrap();
}

/// Makes some of an agent's system calls behave as `fault` says, in the words of strace's `inject`.
fn with_fault(calls: &str, fault: &str) -> Option<Command> {
    let mut strace = tool("strace")?;
    strace.args(["-D", "-f", "-qq", "-o", "/dev/null"]);
    strace.args(["-e", &format!("trace={calls}"), "-e", &format!("inject={calls}:{fault}")]);
    Some(strace)
}

#[test]
fn a_file_whose_staging_is_removed_or_replaced_is_not_committed() {
    let fleet = Fleet::start(1);
    let cleaners: [fn(&Path); 3] = [
        |staging| fs::remove_file(staging).unwrap(),
        |staging| File::options().write(true).open(staging).unwrap().set_len(0).unwrap(),
        |staging| {
            fs::remove_file(staging).unwrap();
            File::create(staging).unwrap().set_len(8 * MIB as u64).unwrap();
        },
    ];
    for clean in cleaners {
        let (push, _) = fleet.push_and_hold(&[]);
        let staging = staging_in(&fleet.workdir(1));
        let has_bytes = || fs::read(&staging).unwrap().iter().any(|&byte| byte != 0);
        wait_for("a piece", || has_bytes().then_some(()));
        clean(&staging);
        fleet.open_gates();
        assert_says(&push.wait().exits(1).error_of("h1"), "removed or changed its staging");
        assert_eq!(fs::read(fleet.workdir(1).join("copy")).unwrap(), b"old");
    }
}

#[test]
fn a_folder_that_has_lost_anything_from_its_staging_is_not_committed() {
    let fleet = Fleet::start(1);
    // Each of the first two fills a pack, so the first travels ahead of the large file.
    let tree = fleet.workdir(1).join("tree");
    let text = "x".repeat(30_000);
    make_release(&tree, &[("a/1", &text), ("a/2", &text)]);
    let cleaners: [fn(&Path) -> std::io::Result<()>; 5] = [
        |staging| fs::remove_dir_all(staging),
        |staging| fs::remove_dir_all(staging.join("a")),
        |staging| fs::remove_file(staging.join("a/1")),
        |staging| fs::write(staging.join("a/1"), "y".repeat(30_000)),
        |staging| fs::remove_file(staging.join("big")),
    ];
    let push = ["push", "h1/tree/", "out/h1"];
    for (args, out) in [
        (&push[..], fleet.workdir(1).join("out")),
        (&[&push[..], &["--atomic"]].concat(), fleet.workdir(1).join("out")),
        (&["pull", "tree/", "out"], fleet.path("out")),
    ] {
        for clean in cleaners {
            let transfer = start_held(&fleet, args);
            let staging = staging_in(&out);
            let is_written = || fs::read(staging.join("a/1")).is_ok_and(|it| it == text.as_bytes());
            wait_for("the first file", || is_written().then_some(()));
            clean(&staging).unwrap();
            fleet.open_gates();
            assert_says(&transfer.wait().exits(1).error_of("h1"), "removed or changed its staging");
            assert_eq!(paths_in(&out), "");
        }
    }
}

#[test]
fn a_destination_that_is_moved_away_gets_nothing() {
    let fleet = Fleet::start(1);
    make_release(&fleet.path("tree"), &[("a", "")]);
    make_folder(&fleet.workdir(1), &[("copy/", "")]);
    let push = start_held(&fleet, &["push", "tree/", "copy"]);
    staging_in(&fleet.workdir(1).join("copy"));
    fs::rename(fleet.workdir(1).join("copy"), fleet.workdir(1).join("backup")).unwrap();
    fleet.open_gates();
    assert_says(&push.wait().exits(1).error_of("h1"), "was moved or removed during the transfer");
    assert_eq!(paths_in(&fleet.workdir(1)), "backup");
}

#[test]
fn hosts_that_share_a_file_system_both_end_right_even_if_it_gives_no_locks() {
    let mut fleet = Fleet::start(2);
    let image = fleet.path("image");
    let Some(shared) = Mount::image(fleet.path("shared"), &["mkfs.xfs"], &image) else { return };
    let at = |name: &str| shared.0.join(name).display().to_string();
    for has_locks in [true, false] {
        for host in [1, 2].into_iter().filter(|_| !has_locks) {
            let Some(strace) = with_fault("flock", "retval=0") else { return };
            fleet.restart_agent_under(host, strace);
        }
        for flags in [&[][..], &["--delete"], &["--atomic"]] {
            _ = fs::remove_dir_all(at("site"));
            for version in ["1", "2"] {
                let tree = fleet.path("tree");
                _ = fs::remove_dir_all(&tree);
                let own = if flags.is_empty() { "d/same".into() } else { format!("v{version}/f") };
                make_release(&tree, &[("d/version", version), ("d/empty/", ""), (&own, "")]);
                push(&fleet, &[&["tree/", &at("site")], flags].concat()).exits(0);
                assert_eq!(describe_folder(&shared.0.join("site")), describe_folder(&tree));
            }
        }
        // Each has a staging of its own, however late it starts.
        let bytes = fleet.write_source(4 * MIB + usize::from(has_locks));
        for host in [1, 2] {
            fleet.gate(host).allow(MIB / 2);
        }
        let file = fleet.spawn(&["push", "-a", "source", &at("file")]);
        let stagings = || names_in(&shared.0).iter().filter(|it| it.ends_with(".part")).count();
        wait_for("two stagings", || (stagings() == 2).then_some(()));
        fleet.open_gates();
        file.wait().exits(0);
        assert!(fs::read(at("file")).unwrap() == bytes);
        assert_eq!(names_in(&shared.0), ["file", "site"]);
    }
}

#[test]
fn a_write_that_fails_on_its_way_to_the_disk_fails_the_push_in_a_drop_folder_and_on_an_old_kernel()
{
    let mut fleet = Fleet::start(1);
    let bytes = String::from_utf8(vec![b'x'; 1_000_000]).unwrap();
    let names = Vec::from_iter((0..20).map(|number| number.to_string()));
    make_folder(&fleet.path("tree"), &Vec::from_iter(names.iter().map(|it| (&**it, &*bytes))));
    for (name, flags) in [("drop", &[][..]), ("atomic", &["--atomic"]), ("old", &[])] {
        if name == "old" {
            let Some(mut setarch) = tool("setarch") else { return };
            setarch.arg("--uname-2.6");
            fleet.restart_agent_under(1, setarch);
        }
        // The file system believes that it has room, and its disk has none.
        let Some(thin) = Mount::tmpfs(fleet.path(&format!("{name}-disk")), "12m") else { return };
        let mkfs = ["mkfs.ext4", "-O", "^has_journal"];
        let Some(disk) = Mount::image(fleet.path(name), &mkfs, &thin.0.join("image")) else {
            return;
        };
        fs::set_permissions(&disk.0, Permissions::from_mode(0o1733)).unwrap();
        let dest = disk.0.display().to_string();
        push(&fleet, &[&["-l", "nobody", "tree", &dest], flags].concat()).exits(1);
        assert!(!disk.0.join("tree").exists());
    }
}

#[test]
fn a_rename_into_a_drop_folder_is_synced() {
    let mut fleet = Fleet::start(1);
    let Some(folder) = Mount::tmpfs(fleet.workdir(1), "1m,mode=1733") else { return };
    fleet.write_source(10);
    fleet.push(&["-l", "nobody"]).wait().exits(0);
    fs::remove_file(folder.0.join("copy")).unwrap();
    let Some(strace) = with_fault("syncfs", "error=EIO") else { return };
    fleet.restart_agent_under(1, strace);
    assert_says(
        &fleet.push(&["-l", "nobody"]).wait().exits(1).error_of("h1"),
        "Input/output error",
    );
}

#[test]
fn an_error_in_closing_a_file_fails_the_push() {
    let mut fleet = Fleet::start(1);
    make_release(&fleet.path("tree"), &[("small", "text")]);
    // A push that is cut short shows the staging's name, which the next one uses again.
    let first = start_held(&fleet, &["push", "tree/", "copy"]);
    let staging = staging_in(&fleet.workdir(1));
    first.signal(Signal::TERM);
    first.wait().exits(130);
    fleet.open_gates();
    let Some(mut strace) = with_fault("close", "error=EDQUOT") else { return };
    strace.arg("-P").arg(staging.join("small"));
    fleet.restart_agent_under(1, strace);
    let error = push(&fleet, &["tree/", "copy"]).exits(1).error_of("h1");
    assert_says(&error, "copy/small: Disk quota exceeded");
}

#[test]
fn an_earlier_push_leaves_alone_each_path_that_a_later_one_has_written() {
    let mut fleet = Fleet::start(1);
    let copy = fleet.workdir(1).join("copy");
    make_release(&fleet.path("old"), &[("d/both", "old"), ("d/own", "old"), ("single", "old")]);
    make_folder(&fleet.path("new"), &[("d/both", "new"), ("single", "new")]);
    for restarts in [false, true] {
        _ = fs::remove_dir_all(&copy);
        let slow = start_suspended(&fleet, &["old/", "copy"]);
        let later = push(&fleet, &["new/d", "copy/"]).exits(0).id();
        push(&fleet, &["new/single", "copy/single"]).exits(0);
        if restarts {
            fleet.restart_agent(1, &[]);
        }
        let ended = resume(slow).exits(1);
        assert_eq!(ended.code_of("h1"), "superseded");
        let error = ended.error_of("h1");
        assert_says(&error, &format!("left out d/both: the later job {later} has already written"));
        assert_eq!(paths_in(&copy), "big d d/both d/own single");
        let read = |name| fs::read_to_string(copy.join(name)).unwrap();
        assert_eq!(["d/both", "d/own", "single"].map(read), ["new", "old", "new"]);
    }
}

#[test]
fn a_later_push_wins_over_an_earlier_one_that_commits_first() {
    let fleet = Fleet::start(1);
    let copy = fleet.workdir(1).join("copy");
    make_release(&fleet.path("old"), &[("version", "old"), ("d/extra", "")]);
    make_release(&fleet.path("new"), &[("version", "new"), ("d/kept", "kept")]);
    for (earlier, later) in
        [("--atomic", "--delete"), ("--delete", "--atomic"), ("--mode=600", "--delete")]
    {
        // The later push counts on these files, which the earlier one replaces or removes.
        push(&fleet, &["new/", "copy", "--delete", "--exclude", "big"]).exits(0);
        _ = fs::remove_file(copy.join("big"));
        let first = start_suspended(&fleet, &["old/", "copy", earlier]);
        let second = start_suspended(&fleet, &["new/", "copy", later]);
        resume(first).exits(0);
        resume(second).exits(0);
        assert_eq!(
            describe_folder(&copy),
            describe_folder(&fleet.path("new")),
            "{earlier} {later}"
        );
        assert_eq!(names_in(&fleet.workdir(1)), ["copy"]);
    }
}

#[test]
fn a_later_delete_leaves_no_folder_for_an_earlier_pushs_staging() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.workdir(1), &[("copy/sub/file", "")]);
    make_release(&fleet.path("old"), &[("version", "old")]);
    make_folder(&fleet.path("new"), &[("version", "new")]);
    let earlier = start_suspended(&fleet, &["old/", "copy/sub"]);
    push(&fleet, &["new/", "copy", "--delete"]).exits(0);
    resume(earlier).exits(1);
    assert_eq!(paths_in(&fleet.workdir(1)), "copy copy/version");
}

#[test]
fn a_later_push_that_fails_overtakes_nothing() {
    if !needs("root", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    make_folder(&fleet.workdir(1), &[("copy/live", ""), ("copy/d/", "")]);
    make_release(&fleet.path("old"), &[("version", "old")]);
    make_folder(&fleet.path("new"), &[("d/", "")]);
    let earlier = start_suspended(&fleet, &["old/", "copy"]);
    assert_says(
        &push(&fleet, &["new/", "copy", "--delete", "-l", "nobody"]).exits(1).error_of("h1"),
        "cannot delete",
    );
    resume(earlier).exits(0);
}

#[test]
fn a_push_that_is_killed_just_after_its_commit_says_that_it_changed_something() {
    let mut fleet = Fleet::start(1);
    let version = fleet.workdir(1).join("copy/version");
    make_folder(&fleet.workdir(1), &[("copy/version", "old")]);
    for (text, flag, renamed_in) in [("swapped", "--atomic", ""), ("merged", "--delete", "copy")] {
        make_folder(&fleet.path("tree"), &[("version", text)]);
        // The folder is synced right after the rename in it.
        let Some(mut strace) = with_fault("fsync", "signal=KILL") else { return };
        strace.arg("-P").arg(fleet.workdir(1).join(renamed_in).canonicalize().unwrap());
        fleet.restart_agent_under(1, strace);
        let push = fleet.spawn(&["push", "-a", "--json", "tree/", "copy", flag]);
        wait_for("the commit", || fs::read_to_string(&version).ok().filter(|it| it == text));
        fleet.wait_until_online(0);
        fleet.restart_agent(1, &[]);
        assert_eq!(push.wait().exits(0).results()["h1"]["changed"], true);
        assert_eq!(paths_in(&fleet.workdir(1)), "copy copy/version");
    }
}

#[test]
fn a_dry_run_compares_contents_and_agrees_with_the_real_push() {
    let fleet = Fleet::start(3);
    make_release(&fleet.path("tree"), &[("a", "right"), ("b", "right"), ("d/c", "right")]);
    push(&fleet, &["tree/", "copy"]).exits(0);
    let open = |host, name| {
        File::options().write(true).open(fleet.workdir(host).join("copy").join(name)).unwrap()
    };
    for file in ["b", "big"].map(|name| open(1, name)) {
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"wrong", 0).unwrap();
        file.set_modified(modified).unwrap();
    }
    open(2, "a").set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::set_permissions(fleet.workdir(3).join("copy/d"), Permissions::from_mode(0o700)).unwrap();

    let before = [1, 2, 3].map(|host| describe_folder(&fleet.workdir(host)));
    for flag in ["--delete", "--atomic"] {
        let ended = push(&fleet, &["tree/", "copy", flag, "--dry-run"]).exits(0);
        assert_eq!(
            ["h1", "h3"].map(|host| ended.changes_of(host)),
            ["content b, content big", "metadata d"]
        );
        let dry = ended.results();
        assert!(dry["h1"]["received_bytes"].as_u64() < Some(1000));
        assert_eq!(["h1", "h2", "h3"].map(|host| &dry[host]["changed"]), [true, false, true]);
    }
    assert_eq!([1, 2, 3].map(|host| describe_folder(&fleet.workdir(host))), before);
    let real = push(&fleet, &["tree/", "copy", "--delete"]).exits(0).results();
    assert_eq!(["h1", "h2", "h3"].map(|host| &real[host]["changed"]), [true, false, true]);
}

#[test]
fn errors_name_their_true_cause() {
    let fleet = Fleet::start(1);
    let work = fleet.workdir(1);
    let Some(_full) = Mount::tmpfs(work.join("full"), "1m,nr_inodes=3") else { return };
    make_folder(&fleet.path("tree"), &[("a", ""), ("b", ""), ("c", ""), ("file", "new")]);
    make_folder(&work, &[("closed/file", "old"), ("bound/file", "old"), ("mounted", "old")]);
    fs::set_permissions(work.join("closed/file"), Permissions::from_mode(0o666)).unwrap();
    let Some(_bound) = Mount::bind(&work.join("mounted"), work.join("bound/file")) else { return };
    let closed = format!("may not create files in the folder {}/closed,", work.display());
    let mounted = "bound/file: it is a mount point";
    for (args, cause) in [
        (&["tree/", "full"][..], "has no inodes left"),
        (&["tree/", "full/a/b/c/d"], "has no inodes left"),
        (&["tree/file", "bound/file"], mounted),
        (&["tree/", "bound"], mounted),
        (&["tree/", "bound", "--atomic"], mounted),
        (&["tree/", "bound", "--delete", "--dry-run"], mounted),
        (&["-l", "nobody", "tree/file", "closed/file"], &closed),
        (&["-l", "nobody", "tree/", "closed"], &closed),
        (&["-l", "nobody", "tree/", "closed", "--delete", "--dry-run"], &closed),
    ] {
        let ended = push(&fleet, args).exits(1);
        assert_says(&ended.error_of("h1"), cause);
        let code = if args[1].starts_with("full") { "no_space" } else { "destination_failed" };
        assert_eq!(ended.code_of("h1"), code, "{args:?}");
    }
    let made_up = "/sys/devices/system/cpu/online";
    let cause = "holds less than its stated size";
    push(&fleet, &[made_up, "x"]).refuses(cause);
    assert_says(&fleet.run(&["pull", "-a", made_up, "out"]).exits(1).stdout, cause);
}
