//! A file gets the owner, group, ACL and attributes that its place gives it.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// `None` if the test must be skipped.
pub(super) fn start() -> Option<Fleet> {
    let has_tools = ["setfacl", "setfattr", "setcap", "rsync"].iter().all(|it| tool(it).is_some());
    (has_tools && needs("root", is_root())).then(|| Fleet::start(1))
}

/// Runs a script in the fleet's folder, where the host's work folder is `h1`, and gives its output.
#[track_caller]
pub(super) fn sh(fleet: &Fleet, script: &str) -> String {
    let mut shell = Command::new("sh");
    let output = shell.args(["-ec", script]).current_dir(fleet.path("")).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The mode, owner, group, ACL and attributes of each entry in a folder.
fn rights(fleet: &Fleet, folder: &str) -> String {
    let each = r#"stat -c '%n %a %u:%g' "$it"; getfattr -hd -m - -e hex "$it""#;
    sh(fleet, &format!("cd {folder}; for it in $(find . | sort); do {each}; done"))
}

#[track_caller]
fn push(fleet: &Fleet, args: &[&str]) -> serde_json::Value {
    fleet.run(&[&["push", "-a", "--json"], args].concat()).exits(0).results()["h1"].clone()
}

fn owner_of(fleet: &Fleet, paths: &str) -> String {
    sh(fleet, &format!("echo $(stat -c %u:%g {paths})")).trim().into()
}

#[test]
fn a_new_entry_inherits_from_its_own_folder_as_under_rsync() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "umask 027
        for it in . private private/new new new/deep team team/new open plain; do
            mkdir -p tree/$it; echo text >tree/$it/key; : >tree/$it/empty; ln -s key tree/$it/link
            head -c 100000 /dev/urandom >tree/$it/big
        done
        chmod 2750 tree tree/team tree/new",
    );
    let make_site = "mkdir -p private team open plain
        chgrp 33 .; chgrp 34 team; chgrp 35 plain; chmod 2750 . team plain
        setfacl -d -m u:33:rX .; setfacl -d -m g:36:rwX open";
    sh(&fleet, &format!("mkdir oracle; cd oracle; {make_site}; rsync -rlpt ../tree/ ."));
    let expected = rights(&fleet, "oracle");
    for (args, site) in [
        (&["push", "tree/", "merged"][..], "h1/merged"),
        (&["push", "tree/", "swapped", "--atomic"], "h1/swapped"),
        (&["pull", "../tree/", "pulled"], "pulled/h1"),
    ] {
        sh(&fleet, &format!("mkdir -p {site}; cd {site}; {make_site}"));
        fleet.run(&[args, &["-a"]].concat()).exits(0);
        assert_eq!(rights(&fleet, site), expected, "{args:?}");
        assert_eq!(sh(&fleet, &format!("getfacl -s {site}/private/key")), "");
    }
}

#[test]
fn a_user_outside_a_setgid_folders_group_still_gives_that_group_to_new_files() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "mkdir -p tree/team h1/site/team; echo text >tree/team/file
        chown nobody h1/site; chgrp 34 h1/site/team; chmod 2777 tree/team h1/site/team",
    );
    push(&fleet, &["-l", "nobody", "tree/", "site"]);
    assert_eq!(owner_of(&fleet, "h1/site/team/file"), "65534:34");
    assert_eq!(paths_in(&fleet.workdir(1)), "site site/team site/team/file");
}

#[test]
fn a_replaced_entry_keeps_its_owner_group_acl_and_attributes() {
    let Some(fleet) = start() else { return };
    let Some(_inner) = Mount::tmpfs(fleet.workdir(1).join("mounted/d"), "1m") else { return };
    let write = "mkdir -p d; date +%N | tee conf bare d/conf >/dev/null; ln -sfn $(cat conf) link
        head -c 100000 /dev/urandom >big; chmod 640 conf big; chmod 440 d/conf; chmod 750 d";
    for (site, flags) in [("merged", &[][..]), ("swapped", &["--atomic"]), ("mounted", &[])] {
        sh(
            &fleet,
            &format!(
                "mkdir -p tree h1/{site}; (cd tree; {write}); cd h1/{site}; {write}
                chown -h 71:72 . conf big d d/conf link
                setfacl -m u:33:r conf big d d/conf; setfacl -d -m u:34:r . d
                setfattr -n user.note -v kept . conf big"
            ),
        );
        let before = rights(&fleet, &format!("h1/{site}"));
        assert_eq!(push(&fleet, &[&["tree/", site], flags].concat()).get("notices"), None);
        assert_eq!(rights(&fleet, &format!("h1/{site}")), before, "{site}");
        assert_eq!(
            describe_folder(&fleet.workdir(1).join(site)),
            describe_folder(&fleet.path("tree"))
        );
    }

    let before = rights(&fleet, "h1/merged");
    sh(&fleet, &format!("cd tree; {write}"));
    for name in ["conf", "big", "bare"] {
        assert_eq!(push(&fleet, &[&format!("tree/{name}"), "merged/"])["changed"], true);
    }
    assert_eq!(rights(&fleet, "h1/merged"), before);
    push(&fleet, &["tree/big", "merged/conf", "--owner", ":73"]);
    assert_eq!(owner_of(&fleet, "h1/merged/conf"), "71:73");

    sh(&fleet, "chmod 777 h1/merged");
    assert_eq!(
        push(&fleet, &["-l", "nobody", "tree/conf", "merged/bare"])["notices"][0],
        "could not keep the owner of bare"
    );
}

#[test]
fn capabilities_and_set_id_bits_stay_only_with_the_content_that_was_given_them() {
    let Some(fleet) = start() else { return };
    let has_them = || sh(&fleet, "getcap h1/bin/program").contains("cap_net_raw");
    sh(&fleet, "mkdir -p bin h1/bin; cp /bin/true bin/program");
    sh(&fleet, "cp /bin/true h1/bin/program; setcap cap_net_raw+p h1/bin/program");
    for flag in ["--atomic", "--owner=71"] {
        sh(&fleet, "touch -d 2001-01-01 h1/bin/program");
        assert_eq!(push(&fleet, &["bin/", "bin", flag]).get("notices"), None);
        assert!(has_them(), "{flag}");
    }
    sh(&fleet, "echo >>bin/program");
    let dry = push(&fleet, &["bin/", "bin", "--delete", "--dry-run"]);
    assert_eq!(dry["notices"][0], "would drop the capabilities of program");
    let real = push(&fleet, &["bin/", "bin"]);
    assert_says(&real["notices"].to_string(), "dropped the capabilities of program");
    assert!(!has_them());

    sh(&fleet, "chmod u+s bin/program h1/bin/program; touch -d 2001-01-01 h1/bin/program");
    assert_eq!(push(&fleet, &["bin/", "bin"])["changed"], false);
    sh(&fleet, "test -u h1/bin/program; echo >>bin/program");
    assert_eq!(push(&fleet, &["bin/", "bin"])["notices"][0], "dropped the set-id bits of program");
    sh(&fleet, "test ! -u h1/bin/program");
}

#[test]
fn nothing_is_handed_to_whoever_planted_its_name_in_a_shared_folder() {
    let Some(fleet) = start() else { return };
    sh(&fleet, "mkdir -p tree/d h1; echo secret | tee tree/key tree/d/key; chmod 600 tree/key");
    for (args, landed) in [
        (&["tree/key", "tmp/key"][..], "key"),
        (&["tree/key", "tmp/d/key"], "d/key"),
        (&["tree/d", "tmp", "--atomic"], "d d/key"),
        (&["tree/", "tmp"], "key d/key"),
    ] {
        // The planted file may even have the right content.
        sh(
            &fleet,
            "rm -rf h1/tmp; cp -a tree h1/tmp; cd h1/tmp; chmod 1777 .; echo other >d/key
            chown -R 71:71 *; setfacl -m u:71:r d d/key; setfacl -d -m u:71:r d",
        );
        assert_says(&push(&fleet, args)["notices"].to_string(), "did not keep the owner of");
        for name in landed.split(' ') {
            assert_eq!(owner_of(&fleet, &format!("h1/tmp/{name}")), "0:0", "{args:?}");
            let granted = sh(&fleet, &format!("getfacl -ac h1/tmp/{name} | grep :71: || true"));
            assert_eq!(granted, "", "{args:?}");
        }
    }
    sh(&fleet, "echo safe >h1/target; ln -s ../target h1/tmp/link; chown -h 71 h1/tmp/link");
    let refused = fleet.run(&["push", "-a", "tree/key", "tmp/link"]).exits(1);
    assert_says(&refused.stdout, "is another user's symlink");
    assert_eq!(sh(&fleet, "cat h1/target"), "safe\n");
}

#[test]
fn a_sources_acl_mask_does_not_become_rights_for_its_group() {
    let Some(mut fleet) = start() else { return };
    sh(
        &fleet,
        "mkdir -p tree/d; echo secret >tree/key; chmod 600 tree/key; chmod 700 tree/d; chmod 750 tree
        setfacl -m u:33:rwx tree tree/d tree/key",
    );
    let modes = |fleet: &Fleet, at: &str| sh(fleet, &format!("stat -c %a {at} {at}/d {at}/key"));
    push(&fleet, &["tree", "."]);
    assert_eq!(modes(&fleet, "h1/tree"), "750\n700\n600\n");
    push(&fleet, &["tree/key", "single"]);
    assert_eq!(sh(&fleet, "stat -c %a h1/single"), "600\n");

    // Before Linux 6.13, attributes are read another way.
    let Some(mut setarch) = tool("setarch") else { return };
    setarch.arg("--uname-2.6");
    fleet.restart_agent_under(1, setarch);
    let source = fleet.path("tree").display().to_string();
    fleet.run(&["pull", "-a", &source, "out"]).exits(0);
    assert_eq!(modes(&fleet, "out/h1/tree"), "750\n700\n600\n");
}

#[test]
fn an_owner_is_also_given_to_a_destination_that_is_there() {
    let Some(fleet) = start() else { return };
    sh(&fleet, "mkdir -p tree h1/site; chmod 711 h1/site; echo text >tree/file");
    let args = ["tree/", "site", "--owner", "71:72"];
    push(&fleet, &args);
    assert_eq!(sh(&fleet, "stat -c '%u:%g %a' h1/site"), "71:72 711\n");
    assert_eq!(push(&fleet, &args)["changed"], false);
    sh(&fleet, "chown 0 h1/site");
    assert_eq!(push(&fleet, &args)["changed"], true);
    assert_eq!(owner_of(&fleet, "h1/site h1/site/file"), "71:72 71:72");
}

#[test]
fn a_destination_that_is_a_symlink_to_a_file_is_followed() {
    let fleet = Fleet::start(1);
    sh(
        &fleet,
        "mkdir -p h1/available; echo new >conf; cd h1; echo old >available/conf
        ln -s available/conf first; ln -s first enabled; ln -s available/new dangling; ln -s loop loop",
    );
    push(&fleet, &["conf", "enabled"]);
    push(&fleet, &["conf", "dangling"]);
    assert_eq!(sh(&fleet, "cat h1/available/conf h1/available/new"), "new\nnew\n");
    assert_eq!(fleet.workdir(1).join("enabled").read_link().unwrap(), Path::new("first"));
    assert_says(&fleet.run(&["push", "-a", "conf", "loop"]).exits(1).stdout, "form a loop");
}

#[test]
fn the_users_that_an_acl_names_keep_their_rights() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "umask 077; mkdir -p tree/d h1; echo k >tree/d/key; head -c 2000000 /dev/urandom >tree/d/big
        setfacl -m u:33:rX tree/d tree/d/*; cp -a tree h1/",
    );
    let expected = rights(&fleet, "h1/tree");
    assert_eq!(push(&fleet, &["tree/", "tree"])["changed"], false);
    for flag in ["--delete", "--atomic"] {
        sh(&fleet, "echo more | tee -a tree/d/key tree/d/big");
        push(&fleet, &["tree/", "tree", flag]);
        assert_eq!(rights(&fleet, "h1/tree"), expected, "{flag}");
    }
    sh(&fleet, "echo more >>tree/d/key");
    push(&fleet, &["tree/d/key", "tree/d/"]);
    assert_eq!(sh(&fleet, "stat -c %a h1/tree/d/key"), "640\n");
    push(&fleet, &["tree/d/key", "tree/d/", "--mode", "600"]);
    assert_eq!(sh(&fleet, "stat -c %a h1/tree/d/key"), "600\n");
}

#[test]
fn a_planted_folder_passes_on_no_acl_and_a_hard_link_names_the_owner_that_it_loses() {
    let Some(fleet) = start() else { return };
    sh(
        &fleet,
        "mkdir -p q/d h1/tmp/q/d; chmod 1777 h1/tmp; echo k | tee q/a q/d/f; ln q/a q/b; chmod 640 q/a q/d/f
        chown -R 65534 h1/tmp/q; setfacl -Rdm u:65534:rwx h1/tmp/q
        mkdir h1/q; echo old >h1/q/b; chown 2 h1/q/b",
    );
    push(&fleet, &["q", "tmp/"]);
    assert_eq!(sh(&fleet, "getfacl -s h1/tmp/q/a h1/tmp/q/d/f"), "");
    assert_says(&push(&fleet, &["q", "."])["notices"].to_string(), "could not keep the owner of b");
}

#[test]
fn a_dry_run_fails_where_its_user_could_not_give_an_owner_or_delete() {
    let Some(fleet) = start() else { return };
    sh(&fleet, "mkdir -p q h1/q/extra; echo k | tee q/f h1/q/extra/f; chown nobody h1/q");
    let dry_run = |more: &[&str]| {
        let args = ["push", "-a", "--json", "-l", "nobody", "--dry-run", "--delete", "q/", "q"];
        fleet.run(&[&args, more].concat())
    };
    assert_says(&dry_run(&[]).exits(1).error_of("h1"), "cannot delete");
    sh(&fleet, "rm -r h1/q/extra");
    dry_run(&[]).exits(0);
    assert_says(
        &dry_run(&["--owner", "daemon"]).exits(1).error_of("h1"),
        "cannot give it the owner 1",
    );
}
