//! What an incident asks: what ran where, and which hosts differ.

use std::fs;

use crate::support::*;

fn listed(fleet: &Fleet, command: &str, field: &str, flags: &[&str]) -> Vec<String> {
    let ended = fleet.run(&[&[command, "list", "--json"], flags].concat()).exits(0);
    ended.json().iter().map(|item| item[field].as_str().unwrap().into()).collect()
}

#[test]
fn jobs_and_audit_records_are_found_by_host_user_time_and_state() {
    let fleet = Fleet::start(3);
    fleet.add_user("ann", &["--can", "exec", "--hosts", "h*", "--as", "*"]);
    fleet.run_as("ann", &["exec", "-w", "h[1-3]", "true"]).exits(0);
    fleet.run(&["exec", "-w", "h1", "false"]).exits(1);
    fleet.flow("exec -w h2 -- echo step", &[]).exits(0);
    let running = fleet.run(&["exec", "-w", "h[2-3]", "--detach", "--json", "sleep 600"]).id();
    for (flags, expected) in [
        (&["-w", "h2"][..], &["exec sleep 600", "exec echo step", "exec true"][..]),
        (&["-w", "h1,h3", "--user", "ann"], &["exec true"]),
        (&["--user", "ann", "--since", "1h"], &["exec true"]),
        (&["--state", "failed"], &["exec false"]),
        (&["-w", "h3", "--state", "running"], &["exec sleep 600"]),
        (&["--since", "2200-01-01"], &["exec sleep 600"]),
        (&["--until", "1h"], &[]),
    ] {
        assert_eq!(listed(&fleet, "job", "description", flags), expected, "{flags:?}");
    }
    fleet.run(&["job", "list", "-w", "h9"]).refuses("unknown host h9");
    assert_eq!(fleet.run_as("ann", &["job", "list", "-w", "h2", "--json"]).json().len(), 1);

    fleet.run(&["job", "cancel", &running[..14]]).exits(0);
    fleet.run(&["job", "watch", "last"]).exits(1);
    fleet.run(&["job", "show", &running[..2]]).refuses("starts several ids");
    assert_eq!(fleet.run(&["hosts", "--fold", "@job:last:cancelled"]).stdout, "h[2-3]\n");
    fleet.run(&["hosts", "revoke", "h3"]).exits(0);
    assert_eq!(listed(&fleet, "job", "user", &["-w", "h3"]), ["admin", "ann"]);
    assert_eq!(
        listed(&fleet, "audit", "action", &["-w", "h3"]),
        ["enrol", "submit", "submit", "steer", "change"]
    );
    assert_eq!(
        listed(&fleet, "audit", "action", &["-w", "h1", "--user", "ann", "--since", "today"]),
        ["submit"]
    );
    assert!(listed(&fleet, "audit", "action", &["--since", "2200-01-01"]).is_empty());
}

#[test]
fn the_script_that_ran_can_be_read_back_and_sees_its_hosts_labels() {
    let fleet = Fleet::start(1);
    let script = "#!/bin/sh\necho $COVEY_LABEL_DATA_CENTRE\n";
    fs::write(fleet.path("check.sh"), script).unwrap();
    fleet.run(&["hosts", "label", "h1", "data-centre=ams"]).exits(0);
    assert_eq!(fleet.run(&["exec", "-a", "--script", "check.sh"]).exits(0).stdout, "h1: ams\n");
    fs::write(fleet.path("check.sh"), "changed").unwrap();
    assert_eq!(fleet.run(&["job", "show", "last", "--script"]).exits(0).stdout, script);
}

#[test]
fn outputs_are_compared_and_ordered_as_in_clush() {
    let fleet = Fleet::start(3);
    let command = "echo same; [ $COVEY_HOST = h2 ] && echo odd || echo usual; echo warning >&2";
    let rule = "---------------";
    for (flags, expected) in [
        ("--diff", "--- h[1,3] (2)\n+++ h2\n@@ -1,2 +1,2 @@\n same\n-usual\n+odd\n".to_owned()),
        ("-L", "h1: same\nh1: usual\nh2: same\nh2: odd\nh3: same\nh3: usual\n".into()),
        ("-bL", "h[1-3]: same\nh[1,3]: usual\nh2: odd\n".into()),
        (
            "-B",
            format!(
                "{rule}\nh[1,3] (2)\n{rule}\nsame\nusual\nwarning\n{rule}\nh2\n{rule}\nsame\nodd\nwarning\n"
            ),
        ),
    ] {
        assert_eq!(
            fleet.run(&["exec", "--all", "--nostdin", flags, command]).exits(0).stdout,
            expected
        );
    }
    let silent =
        fleet.run(&["exec", "-a", "--diff", "--maxrc", "[ $COVEY_HOST = h2 ] && exit 7; echo up"]);
    assert_says(&silent.exits(7).stdout, "+++ h2\n@@ -1 +0,0 @@\n-up\n");
}

#[test]
fn a_host_file_may_include_others_name_a_group_or_be_stdin() {
    let fleet = Fleet::start(3);
    let files = [
        ("all", "root@h1:22\n#include more"),
        ("more", "h2.\n#include all"),
        ("ini", "[web]\nh[2:3]\n[db]\nh1"),
        ("broken", "h1\n#include gone"),
    ];
    make_folder(&fleet.path("lists"), &files);
    let ping = |file| fleet.run(&["ping", "--json", "--hostfile", file]);
    assert_eq!(ping("lists/all").statuses(), "h1 ok, h2 ok");
    assert_eq!(ping("lists/ini:web").statuses(), "h2 ok, h3 ok");
    ping("lists/broken").refuses("cannot include lists/gone");
    let mut exec = fleet.client(&["exec", "--json", "--hostfile", "-", "cat"]);
    let ended = Process::spawn(exec.stdin(fs::File::open(fleet.path("lists/ini")).unwrap())).wait();
    assert_eq!(ended.exits(0).statuses(), "h1 ok, h2 ok, h3 ok");
}

#[test]
fn help_is_short_and_shows_only_what_a_command_takes() {
    let fleet = Fleet::start(0);
    assert!(fleet.run(&["exec", "--help"]).exits(0).stdout.lines().count() < 100);
    assert!(!fleet.run(&["push", "--help"]).exits(0).stdout.contains("--secret"));
    assert!(!fleet.run(&["job", "show"]).exits(2).stderr.contains("--profile"));
}

#[test]
fn a_list_by_host_says_how_each_job_has_ended_on_that_host() {
    let fleet = Fleet::start(2);
    fleet.run(&["exec", "-a", "[ $COVEY_HOST = h1 ]"]).exits(1);
    for (host, state, other) in [("h1", "ok", "failed"), ("h2", "failed", "ok")] {
        let list =
            |state| fleet.run(&["job", "list", "-w", host, "--state", state]).exits(0).stdout;
        assert_says(&list(state), &format!("1 {state} "));
        assert!(!list(state).contains(&format!("1 {other}")));
        assert!(!list(other).contains("exec"));
    }
}
