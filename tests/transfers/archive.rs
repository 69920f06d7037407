//! `--archive`, with rsync as the judge of what is the same.

use std::fmt::Write;
use std::process::Command;

use super::permissions::{sh, start};
use crate::support::*;

/// A data directory with one of everything that an archive keeps.
const MAKE_TREE: &str = "mkdir -p tree/base/1 tree/shared tree/locked; cd tree
    head -c 300000 /dev/urandom >base/1/table; echo 17 >version; : >empty; echo key >locked/key
    cp /bin/true program; cp /bin/true pinger; truncate -s 10M sparse
    mkfifo fifo; mknod null c 1 3; mknod disk b 7 300; ln -s nowhere link
    perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => q(socket))'
    ln -P link link2; ln fifo fifo2; ln version base/version
    chown -hR 33:34 .; chown -h 4001:4002 link program null; chown 0:0 shared
    chmod 700 .; chmod 6755 program; chmod 3777 shared; chmod 400 locked/key; chmod 500 locked
    setcap cap_net_raw+ep pinger
    setfacl -m u:35:rw,g:36:r base/1/table fifo; setfacl -m u:35:rx -m d:u:35:rwx base
    setfattr -n user.note -v kept version base locked/key; setfattr -h -n trusted.note -v kept link null
    touch -h -d 2020-01-02 link fifo base .";

/// What `rsync -aHAX` would still change.
fn differences(fleet: &Fleet, from: &str, to: &str) -> String {
    sh(fleet, &format!("rsync -naHAXci --delete --numeric-ids {from} {to}"))
}

#[track_caller]
fn run(fleet: &Fleet, words: &str, code: i32) -> serde_json::Value {
    let words = Vec::from_iter(words.split(' ').chain(["-a", "--json"]));
    fleet.run(&words).exits(code).results()["h1"].clone()
}

#[test]
fn a_tree_arrives_with_all_its_rights_by_every_kind_of_transfer() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_TREE);
    // What a destination would pass on must not show.
    sh(
        &fleet,
        "mkdir -p h1/merged; chgrp 37 h1 h1/merged; chmod g+s h1 h1/merged; setfacl -d -m u:38:rwx h1 h1/merged",
    );
    let from_host = format!("push h1:{}/ relayed", fleet.path("tree").display());
    for (words, copy) in [
        ("push tree/ new", "h1/new"),
        ("push tree/ merged", "h1/merged"),
        ("push tree named", "h1/named/tree"),
        ("push tree/ swapped --atomic", "h1/swapped"),
        (&from_host, "h1/relayed"),
        ("pull ../tree/ pulled", "pulled/h1"),
    ] {
        for changed in [true, false] {
            let result = run(&fleet, &format!("{words} --archive"), 0);
            assert_eq!(
                (&result["changed"], &result["notices"]),
                (&changed.into(), &().into()),
                "{words}"
            );
            assert_eq!(differences(&fleet, "tree/", copy), "", "{words}");
        }
    }
    run(&fleet, "push tree/pinger pinger --archive", 0);
    assert_eq!(differences(&fleet, "tree/pinger", "h1/pinger"), "");
}

#[test]
fn rights_that_have_drifted_are_put_right_with_no_bytes_sent() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_TREE);
    for flags in ["--archive", "--archive --atomic"] {
        let push = format!("push tree/ copy {flags}");
        run(&fleet, &push, 0);
        for drift in [
            "chown 0 pinger",
            "setcap -r pinger",
            "chmod u-s program",
            "setfacl -b base/1/table",
            "setfacl -k base",
            "setfattr -n user.extra -v 1 locked/key",
            "setfattr -x user.note version",
            "setfattr -h -x trusted.note link",
            "chmod 666 disk",
            "rm null; mknod null c 1 5",
            "rm fifo2; mkfifo fifo2",
            "chown 0 .",
        ] {
            sh(&fleet, &format!("cd h1/copy; {drift}"));
            let result = run(&fleet, &push, 0);
            assert_eq!(
                (&result["changed"], &result["received_bytes"]),
                (&true.into(), &0.into()),
                "{drift}"
            );
            assert_eq!(differences(&fleet, "tree/", "h1/copy"), "", "{drift} {flags}");
        }
    }
}

#[test]
fn no_other_user_comes_by_a_set_id_program() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "mkdir -p tree h1/copy; cp /bin/true tree/program; cp -a tree/program h1/copy; chown 33 h1/copy/program; chmod 6755 tree/program",
    );
    // The old file's owner could have it open to write.
    let old = std::fs::File::open(fleet.path("h1/copy/program")).unwrap();
    run(&fleet, "push tree/ copy --archive", 0);
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&old.metadata().unwrap()) & 0o7777, 0o755);

    let result = run(&fleet, "push tree/ given --archive --owner 33", 0);
    assert_eq!(result["notices"][0], "dropped the set-id bits of program");
    assert_eq!(
        sh(&fleet, "stat -c '%u:%g %a' h1/copy/program h1/given/program"),
        "0:0 6755\n33:0 2755\n"
    );
}

#[test]
fn owners_go_by_name_unless_their_numbers_are_asked_for() {
    let Some(mut fleet) = start() else { return };
    sh(
        &fleet,
        "mkdir tree; echo >tree/file; chown www-data:backup tree/file; setfacl -m u:www-data:r,u:mail:r tree/file
        sed -e '/^www-data:/s/:33:/:5033:/' -e '/^mail:/d' /etc/passwd >passwd
        sed -e '/^backup:/s/:34:/:5034:/' /etc/group >group",
    );
    let mut with_other_accounts = Command::new("unshare");
    let script = r#"for it in passwd group; do mount --bind "$0/$it" /etc/$it; done; exec "$@""#;
    with_other_accounts.args(["-m", "sh", "-ec", script]).arg(fleet.path(""));
    fleet.restart_agent_under(1, with_other_accounts);
    let show = "echo $(stat -c %u:%g h1/copy/file; getfacl -n h1/copy/file | grep '^user:[0-9]')";

    let result = run(&fleet, "push tree/ copy --archive", 0);
    assert_eq!(sh(&fleet, show), "5033:5034 user:8:r-- user:5033:r--\n");
    assert_eq!(result["notices"][0], "found no user mail, and kept the number 8");
    run(&fleet, "push tree/ copy --archive --numeric-ids", 0);
    assert_eq!(sh(&fleet, show), "33:34 user:8:r-- user:33:r--\n");
    run(&fleet, "push tree/ copy --archive --numeric-ids --owner 77", 0);
    assert_says(&sh(&fleet, show), "77:34 ");
}

#[test]
fn what_the_user_cannot_keep_fails_by_name() {
    let Some(fleet) = start() else { return };
    sh(&fleet, "mkdir -p h1/own; chmod 755 . h1; chown nobody h1/own");
    for (number, (change, path, cause)) in [
        ("chown 33 it", "it", "cannot give it the owner 33:"),
        ("setcap cap_net_raw+ep it", "it", "cannot give it the capabilities"),
        ("setfattr -n trusted.a -v 1 it", "it", "cannot give it the attribute trusted.a"),
        ("mknod null c 1 3", "null", "cannot make a device"),
        ("mkdir inner", "inner", "cannot give it the owner 0:0"),
    ]
    .into_iter()
    .enumerate()
    {
        sh(
            &fleet,
            &format!("mkdir {number}; cd {number}; echo text >it; chown -R nobody: .; {change}"),
        );
        let result = run(&fleet, &format!("push {number}/ own/{number} --archive -l nobody"), 1);
        assert_says(result["error"].as_str().unwrap(), &format!("own/{number}/{path}: {cause}"));
    }
    sh(
        &fleet,
        "cd 0; setfattr -n user.a -v 1 it; setfacl -m u:33:r it; chmod 440 it; mkfifo fifo; chown -R nobody: .",
    );
    run(&fleet, "push 0/ own/0 --archive -l nobody", 0);
    assert_eq!(differences(&fleet, "0/", "h1/own/0"), "");
}

#[test]
fn what_a_host_can_make_at_a_sink_is_out_of_other_users_reach() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "chmod 755 .; mkdir -p h1; mkdir -m 777 tree; cp /bin/true tree/shell; chmod 4755 tree/shell; mknod -m 666 tree/disk b 7 300; mkdir -m 755 open",
    );
    let refused = run(&fleet, "pull ../tree/ open --archive", 1);
    assert_says(refused["error"].as_str().unwrap(), "run chmod 700 on ");
    assert_eq!(sh(&fleet, "ls -A open"), "");

    run(&fleet, "pull ../tree open --archive", 0);
    run(&fleet, "pull ../tree/ new --archive", 0);
    assert_eq!(
        sh(&fleet, "find open new -perm -4000 | sort"),
        "new/h1/shell\nopen/h1/tree/shell\n"
    );
    let reachable =
        "setpriv --reuid 65534 --regid 65534 --clear-groups find open new 2>/dev/null | sort";
    assert_eq!(sh(&fleet, reachable), "new\nopen\nopen/h1\n");

    run(&fleet, "pull ../tree/ plain", 0);
    assert_eq!(sh(&fleet, "find plain -perm -4000 -o -type b"), "");
}

/// A script that makes a tree of entries with few names, so that two trees clash in every way.
fn generated_tree(seed: u8) -> String {
    let mut random = blake3::Hasher::new().update(&[seed]).finalize_xof();
    let mut pick = |choices: &[&str]| {
        let mut byte = [0];
        random.fill(&mut byte);
        choices[usize::from(byte[0]) % choices.len()].to_owned()
    };
    let mut script = "rm -rf tree; mkdir tree; cd tree; last=missing\n".to_owned();
    for _ in 0..60 {
        let path = pick(&["", "a/", "b/", "a/a/", "a/b/"]) + &pick(&["a", "b", "c", "d"]);
        let make = pick(&[
            "mkdir $it",
            "mkdir $it",
            "echo text >$it",
            ": >$it",
            "seq 30000 >$it",
            "ln -s nowhere $it",
            "ln -P $last $it",
            "mkfifo $it",
            "mknod $it c 1 3",
        ]);
        let owner = pick(&["0:0", "33:34", "4001:0"]);
        let mode = pick(&["644", "700", "4711", "2770", "1777", "0"]);
        let extra = pick(&[
            "true",
            "setfacl -m u:35:rw $it",
            "setfacl -m d:g:36:rx $it",
            "setfattr -h -n user.a -v 1 $it",
            "setfattr -h -n trusted.b -v 2 $it",
            "[ -f $it ] && setcap cap_chown+p $it",
        ]);
        // A step that does not suit the entry's kind fails, and is passed over.
        writeln!(
            script,
            "it={path}; if [ ! -e $it -a ! -L $it ] && ({make}); then
                last=$it; chown -h {owner} $it; [ -L $it ] || {{ chmod {mode} $it; {extra} || true; }}
            fi 2>/dev/null"
        )
        .unwrap();
    }
    script
}

#[test]
fn any_tree_arrives_identical_over_any_other() {
    let Some(fleet) = start() else { return };
    let mut entries = 0;
    for seed in 0..24 {
        sh(&fleet, &generated_tree(seed));
        entries += sh(&fleet, "find tree").lines().count();
        for (flag, copy) in [("--delete", "merged"), ("--atomic", "swapped")] {
            run(&fleet, &format!("push tree/ {copy} --archive {flag}"), 0);
            assert_eq!(
                differences(&fleet, "tree/", &format!("h1/{copy}")),
                "",
                "seed {seed} {flag}"
            );
        }
    }
    assert!(entries > 24 * 6, "the trees have only {entries} entries");
}
