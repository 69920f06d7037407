//! A host's policy, and the rules for dangerous commands. Each such command is a harmless stand-in.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_dangerous_command_is_blocked_unless_it_is_allowed_with_the_right_to() {
    let fleet = Fleet::start(1);
    fs::write(fleet.path("mkfs.stand-in"), "#!/bin/sh\necho formatted").unwrap();
    fs::set_permissions(fleet.path("mkfs.stand-in"), fs::Permissions::from_mode(0o755)).unwrap();
    let mkfs = fleet.path("mkfs.stand-in").display().to_string();
    fs::write(fleet.path("slip.sh"), format!("touch ran\n{mkfs} image")).unwrap();
    let blocked =
        "`mkfs.stand-in image` matches the rule format for dangerous commands; if it is meant";
    fleet.run(&["exec", "-a", &mkfs, "image"]).refuses(blocked);
    fleet.run(&["exec", "-a", "--script", "slip.sh"]).refuses(blocked);
    fleet
        .run(&["exec", "-a", "touch log; mkdir build; rm -rf ./build; ! grep reboot log"])
        .exits(0);
    assert_eq!(names_in(&fleet.workdir(1)), ["log"]);

    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec"]);
    let allowed = ["exec", "-a", "--allow-dangerous", &mkfs];
    fleet.run_as("ada", &allowed).refuses("ada lacks the right `dangerous`");
    fleet
        .run(&["user", "grant", "ada", "--hosts", "h1", "--as", "*", "--can", "dangerous"])
        .exits(0);
    assert_eq!(fleet.run_as("ada", &allowed).exits(0).stdout, "h1: formatted\n");
    assert_says(&fleet.audited("submit"), "ada: on h1, with --allow-dangerous, `mkfs.stand-in`");
    assert_says(&fleet.audited("refusal"), blocked);

    let rules = "[[dangerous]]\nname = 'format'\naction = 'warn'\n[[dangerous]]\nname = 'drop'\npattern = '(?i)drop table'";
    fs::write(fleet.path("rules.toml"), rules).unwrap();
    fleet.run(&["rules", "apply", "rules.toml"]).exits(0);
    assert_says(
        &fleet.run(&["exec", "-a", &mkfs]).exits(0).stderr,
        "warning: `mkfs.stand-in` matches the rule format",
    );
    fleet.run(&["exec", "-a", "echo DROP TABLE a"]).refuses("matches the rule drop");
    fs::write(fleet.path("rules.toml"), rules.replace("(?i)", "(")).unwrap();
    fleet.run(&["rules", "apply", "rules.toml"]).refuses("is not a regular expression");
}

#[test]
fn a_hosts_policy_has_the_last_word_on_every_kind_of_job() {
    let mut fleet = Fleet::start(2);
    let policy = fleet.path("policy.toml").display().to_string();
    fs::write(&policy, "run-as = []").unwrap();
    Process::spawn(fleet.agent(3).args(["--policy", &policy]))
        .wait()
        .refuses("unknown field `run-as`");
    let restart = |fleet: &mut Fleet, text: &str| {
        fs::write(&policy, text).unwrap();
        fleet.restart_agent(1, &["--policy", &policy]);
    };
    let only_h1_denies = |fleet: &Fleet, args: &[&str], cause: &str| {
        let ended = fleet.run(&[&args[..1], &["-a", "--json"], &args[1..]].concat()).exits(1);
        assert_eq!(ended.statuses(), "h1 denied, h2 ok");
        assert_says(&ended.error_of("h1"), cause);
    };

    restart(&mut fleet, "deny = ['^touch']");
    fs::write(fleet.path("run.sh"), "env touch b").unwrap();
    only_h1_denies(
        &fleet,
        &["exec", "--allow-dangerous", "cd . && touch a"],
        "policy denies `touch a`",
    );
    only_h1_denies(&fleet, &["exec", "--script", "run.sh"], "policy denies `touch b`");
    fleet.run(&["exec", "-a", "echo touch >file"]).exits(0);

    restart(&mut fleet, "run_as = ['deploy']");
    // The agent remembers its policy when it is started without the flag.
    fleet.restart_agent(1, &[]);
    let cause = "this host's policy allows jobs as deploy, and not as";
    for args in [&["exec", "touch c"][..], &["push", "run.sh", "./"], &["pull", "file", "got"]] {
        only_h1_denies(&fleet, args, cause);
    }
    for args in [["push", "h1:file", "copy"], ["pull", "file", "h1:got"]] {
        let ended = fleet.run(&[&args[..], &["-w", "h2", "--json"]].concat()).exits(1);
        assert_says(&ended.error_of("h2"), cause);
    }
    fleet.run(&["ping", "-a"]).exits(0);
    assert_eq!(names_in(&fleet.workdir(1)), ["file"]);
    assert_says(&fleet.audited("refusal"), &format!("host h1: {cause}"));
}
