//! `--dry-run`, `--diff` and `verify`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use serde_json::json;

use crate::support::*;

const SOURCE: [(&str, &str); 4] =
    [("app.conf", "port = 80\nname = a\n"), ("same", "same"), ("secret", "s"), ("sub/new", "n")];

/// h1 and h2 have drifted in the same way, and h3 is as the source is.
fn drifted() -> Fleet {
    let fleet = Fleet::start(3);
    make_folder(&fleet.path("source"), &SOURCE);
    fleet.run(&["push", "-a", "source/", "copy"]).exits(0);
    for copy in [1, 2].map(|host| fleet.workdir(host).join("copy")) {
        make_folder(&copy, &[("app.conf", "port = 81\nname = a\n"), ("old/stale", "x")]);
        fs::remove_file(copy.join("sub/new")).unwrap();
        fs::set_permissions(copy.join("secret"), Permissions::from_mode(0o600)).unwrap();
    }
    fleet
}

#[test]
fn a_dry_run_names_each_change_once_with_its_hosts_and_writes_nothing() {
    let fleet = drifted();
    let before = describe_folder(&fleet.workdir(1));
    let dry_run = ["push", "-a", "source/", "copy", "--dry-run", "--delete"];
    let expected = "\
h[1-2]: would change app.conf
h[1-2]: would delete old
h[1-2]: would delete old/stale
h[1-2]: would change the metadata of secret
h[1-2]: would create sub/new
h3: would change nothing
";
    assert_eq!(fleet.run(&dry_run).exits(0).stdout, expected);
    let ended = fleet.run(&[&dry_run[..5], &["--json"]].concat()).exits(0);
    assert_eq!(ended.changes_of("h1"), "content app.conf, create sub/new, metadata secret");
    assert_eq!(
        (&ended.results()["h1"]["changed"], &ended.results()["h3"]["changed"]),
        (&json!(true), &json!(false))
    );
    assert_eq!(describe_folder(&fleet.workdir(1)), before);
}

#[test]
fn a_list_that_is_too_long_for_a_result_comes_whole() {
    let fleet = Fleet::start(2);
    let names = Vec::from_iter((0..3000).map(|number| format!("a-file-with-a-long-name-{number}")));
    make_folder(&fleet.path("source"), &Vec::from_iter(names.iter().map(|name| (&**name, "x"))));
    let dry_run = ["push", "-a", "source/", "copy", "--dry-run"];
    assert_eq!(fleet.run(&dry_run).exits(0).stdout.matches("h[1-2]: would create").count(), 3001);
    let ended = fleet.run(&[&dry_run[..], &["--json"]].concat()).exits(0);
    assert_eq!(ended.results()["h2"]["changes"].as_array().unwrap().len(), 3001);
    assert_says(
        &fleet.run(&["job", "show", &ended.id()]).exits(0).stdout,
        "more, which `covey job watch` lists",
    );
}

#[test]
fn a_diff_is_only_for_a_user_who_may_pull() {
    let fleet = drifted();
    let diff = ["push", "-a", "source/", "copy", "--dry-run", "--diff"];
    assert_says(
        &fleet.run(&diff).exits(0).stdout,
        "@@\n-port = 81\n+port = 80\n name = a\nh[1-2]: would change the",
    );
    fleet.add_user("ann", &["--can", "push", "--hosts", "h*", "--as", "*"]);
    fleet.run_as("ann", &diff).refuses("lacks the right `pull`");
    fleet.run_as("ann", &diff[..5]).exits(0);
    fleet.run(&["push", "-a", "source/", "copy", "--diff"]).refuses("--dry-run");
    assert_eq!(file_containing(&fleet.path("master"), b"port = 81", &[]), None);
}

#[test]
fn verify_finds_a_flipped_bit_by_hashes_alone() {
    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(16 * MIB);
    fleet.push(&[]).wait().exits(0);
    let verify = ["verify", "-a", "source", "copy", "--json"];
    fleet.run(&verify).exits(0);
    let copy = fs::File::options().write(true).open(fleet.workdir(2).join("copy")).unwrap();
    let modified = copy.metadata().unwrap().modified().unwrap();
    copy.write_all_at(&[bytes[9 * MIB] ^ 1], 9 * MIB as u64).unwrap();
    copy.set_modified(modified).unwrap();
    let before = describe_folder(&fleet.workdir(2));

    let ended = fleet.run(&verify).exits(1);
    assert_eq!((&*ended.statuses(), &*ended.code_of("h2")), ("h1 ok, h2 failed", "differs"));
    assert_eq!(ended.changes_of("h2"), "content copy");
    assert!(ended.results()["h2"]["received_bytes"].as_u64().unwrap_or(0) < 16 * MIB as u64 / 1000);
    assert_eq!(describe_folder(&fleet.workdir(2)), before);
}

#[test]
fn both_are_steps_of_a_flow() {
    let fleet = drifted();
    let text = "push -a --dry-run source/ copy
        check: try verify -a h3:copy/ copy
        push -w @step:check:failed source/ copy
        verify -a source/ copy";
    let ended = fleet.flow(text, &[]).exits(0);
    for line in
        ["h[1-2]: would create sub/new", "h[1-2]: missing: sub/new", "h[1-3]: ok: identical"]
    {
        assert_says(&ended.stdout, line);
    }
    assert_says(&ended.stderr, "ok        verify -a source/ copy");
    fleet.flow("exec -a --dry-run -- true", &[]).refuses("cannot have --dry-run");
}

#[test]
fn a_diff_comes_also_when_the_job_runs_as_another_user() {
    let mut fleet = Fleet::start(1);
    if !fleet.give_accounts(1, "auth = 'fleet'") {
        return;
    }
    make_folder(&fleet.workdir(1), &[("copy", "old\n")]);
    make_folder(&fleet.path(""), &[("source", "new\n")]);
    let verify = ["verify", "-a", "-l", "user00", "source", "copy", "--diff"];
    assert_says(&fleet.run(&verify).exits(1).stdout, "-old\n+new\n");
}
