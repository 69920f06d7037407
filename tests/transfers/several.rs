//! Several sources, and wildcards in a source.

use super::permissions::{sh, start};
use crate::support::*;

const MAKE_SOURCES: &str = "mkdir -p h1 in/conf/deep in/logs/old in/extra; cd in
    for it in notes conf/a conf/deep/b logs/1.log logs/2.log logs/.3.log logs/4.txt 'logs/x[1].txt' extra/c; do echo $it >$it; done
    head -c 300000 /dev/urandom >dump; ln -s dump latest; ln -s ../notes logs/link.log";

#[track_caller]
fn run(fleet: &Fleet, words: &str, code: i32) -> Ended {
    let here = fleet.path("in").display().to_string();
    let words = format!("{words} -a").replace("$IN", &here);
    fleet.run(&Vec::from_iter(words.split(' '))).exits(code)
}

fn listing(fleet: &Fleet, folder: &str) -> String {
    sh(
        fleet,
        &format!(
            "cd {folder}; set -f; echo $(find . -mindepth 1 -printf '%P:%y\\n' | LC_ALL=C sort)"
        ),
    )
}

#[test]
fn several_sources_land_in_one_folder_as_under_rsync() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_SOURCES);
    sh(&fleet, "rsync -aL in/notes in/conf in/latest in/extra/ --exclude /conf/deep oracle/");
    let flags = "--exclude /conf/deep";
    let local = "in/notes in/conf in/latest in/extra/ in/notes";
    std::fs::write(fleet.path("several.flow"), format!("push -a {flags} {local} by_flow\n"))
        .unwrap();
    fleet.run(&["run", "several.flow"]).exits(0);
    run(&fleet, &format!("push {local} {flags} pushed"), 0);
    run(
        &fleet,
        &format!(
            "push h1:$IN/notes h1:$IN/conf h1:$IN/l[a]test h1:$IN/extra/ {flags} relayed --archive"
        ),
        0,
    );
    run(&fleet, &format!("pull $IN/notes $IN/conf {flags} $IN/latest $IN/extra/ pulled"), 0);
    for copy in ["h1/by_flow", "h1/pushed", "pulled/h1"] {
        assert_eq!(sh(&fleet, &format!("rsync -naOci --delete oracle/ {copy}")), "", "{copy}");
    }
    assert_eq!(listing(&fleet, "h1/relayed"), "c:f conf/a:f conf:d latest:l notes:f\n");
}

#[test]
fn dest_itself_is_left_alone_and_only_the_folders_that_are_sent_are_cleared() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_SOURCES);
    sh(
        &fleet,
        "mkdir -p h1/site/conf; cd h1/site; touch other conf/stale; chown 33:34 .; chmod 751 .",
    );
    for changed in [true, false] {
        let result =
            &run(&fleet, "push in/notes in/conf site --delete --archive --json", 0).results()["h1"];
        assert_eq!(result["changed"], changed);
    }
    assert_eq!(
        listing(&fleet, "h1/site"),
        "conf/a:f conf/deep/b:f conf/deep:d conf:d notes:f other:f\n"
    );
    assert_eq!(sh(&fleet, "find h1/site -maxdepth 0 -mmin -5 -printf '%U:%G %m'"), "33:34 751");
}

#[test]
fn wildcards_match_as_in_a_shell_and_no_match_is_followed() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_SOURCES);
    sh(&fleet, "cd in/conf; ln -s ../notes '*'; ln -s ../notes '[ab]'");
    for (number, (source, expected)) in [
        ("logs/*.log", "1.log:f 2.log:f link.log:l"),
        ("logs/.*", ".3.log:f"),
        ("*/[4o]*", "4.txt:f old:d"),
        ("e*/", "c:f"),
        ("conf/*", "*:l [ab]:l a:f deep/b:f deep:d"),
        ("conf/[ab]", "[ab]:l"),
        ("logs/x[1].txt", "x[1].txt:f"),
    ]
    .into_iter()
    .enumerate()
    {
        run(&fleet, &format!("pull $IN/{source} {number}"), 0);
        assert_eq!(listing(&fleet, &format!("{number}/h1")), format!("{expected}\n"), "{source}");
    }
}

#[test]
fn sources_that_cannot_be_sent_together_are_refused_by_name() {
    let Some(fleet) = start() else { return };
    sh(&fleet, MAKE_SOURCES);
    sh(
        &fleet,
        "touch in/extra/notes; ln -s ../conf in/extra/planted; mkdir -p h1/kept/notes/inner; mkdir -m 700 in/logs/closed; chmod 755 . h1",
    );
    std::fs::write(fleet.path("wild.flow"), "param name\npull -a /var/log/{name} out\n").unwrap();
    for (words, code, cause) in [
        ("push in/notes in/extra/ out", 2, "in/extra/notes would land under the same name"),
        ("push in/notes in/none out", 2, "in/none: No such file"),
        ("push in/notes in/dump out --atomic", 2, "--atomic needs one folder"),
        ("push in/notes h1:$IN/dump out", 2, "must all be on one machine"),
        ("push in/notes /proc/uptime out", 2, "no true size"),
        ("pull $IN/e*/planted/* out", 1, "extra/planted is a symlink to a folder"),
        ("pull $IN/extra/p*/a out", 1, "extra/planted is a symlink to a folder"),
        ("push in/notes in/dump kept --delete", 1, "kept/notes: a folder has that name"),
        ("pull $IN/logs/*.gz out", 1, "nothing matches"),
        ("pull $IN/logs/*/* out -l nobody", 1, "closed: Permission denied"),
    ] {
        assert_says(&run(&fleet, words, code).stderr, cause);
    }
    assert_says(
        &fleet.run(&["run", "wild.flow", "--param", "name=*"]).exits(2).stderr,
        "wild.flow:2",
    );
    assert_eq!(sh(&fleet, "find . -name out"), "");
}

#[test]
fn a_path_need_not_be_utf8_at_either_end() {
    use std::os::unix::ffi::OsStrExt;

    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(100);
    let path = |bytes: &'static [u8]| std::ffi::OsStr::from_bytes(bytes);
    for (verb, host, from, to) in [
        ("push", "h1", path(b"source"), path(b"caf\xe9/{host}\xff")),
        ("push", "h2", path(b"h1:caf\xe9/h1\xff"), path(b"\xfe")),
        ("pull", "h2", path(b"\xfe"), path(b"r\xe9sum\xe9")),
    ] {
        Process::spawn(fleet.client(&[verb, "-w", host]).args([from, to])).wait().exits(0);
    }
    assert_eq!(std::fs::read(fleet.path("").join(path(b"r\xe9sum\xe9/h2/\xfe"))).unwrap(), bytes);
}
