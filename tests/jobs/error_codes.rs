//! The stable codes in `--json`: of a request that the master refuses, and of a host's result.

use crate::support::*;

#[test]
fn a_refused_command_prints_the_problem_only_with_json() {
    let fleet = Fleet::start(1);
    std::fs::write(fleet.path("zones.toml"), "[zone.a]").unwrap();
    let cases: &[(&[&str], &str)] = &[
        (&["ping", "-w", "h9"], "unknown_host"),
        (&["ping", "-a", "-x", "h1"], "no_hosts"),
        (&["hosts", "-w", "h9"], "unknown_host"),
        (&["hosts", "label", "h9", "a=b"], "unknown_host"),
        (&["ping", "-a", "-f", "0"], "invalid_request"),
        (&["group", "remove", "web"], "not_found"),
        (&["job", "show", "0000000000000001"], "not_found"),
        (&["topology", "apply", "zones.toml"], "invalid_request"),
    ];
    for &(args, code) in cases {
        let plain = fleet.run(args).exits(2);
        assert_eq!(plain.stdout, "", "{args:?}");
        let json = fleet.run(&[args, &["--json"]].concat()).exits(2);
        assert_eq!(json.problem_code(), code, "{args:?}");
        assert_eq!(json.stderr, plain.stderr, "{args:?}");
    }
    // After the command's first word, `--json` belongs to the command.
    assert_eq!(fleet.run(&["exec", "-w", "h9", "echo", "--json"]).exits(2).stdout, "");
}

#[test]
fn a_result_has_a_code_only_if_it_is_not_ok() {
    let fleet = Fleet::start(1);
    let exec = |args: &[&str]| fleet.run(&[&["exec", "-w", "h1", "--json"], args].concat());
    assert_eq!(exec(&["true"]).exits(0).results()["h1"].get("code"), None);
    let cases: &[(&[&str], &str)] = &[
        (&["exit 3"], "exited"),
        (&["kill -9 $$"], "signalled"),
        (&["-u", "100ms", "sleep 60"], "time_limit"),
        (&["--argv", "/no/such/program"], "cannot_start"),
    ];
    for &(args, code) in cases {
        let ended = exec(args).exits(1);
        assert_eq!(ended.code_of("h1"), code, "{args:?}");
        let stored = fleet.run(&["job", "show", &ended.id(), "--json"]).exits(0);
        assert_eq!(stored.code_of("h1"), code, "{args:?}");
    }
}

#[test]
fn the_master_gives_codes_for_hosts_that_never_ran_the_job() {
    let mut fleet = Fleet::start(2);
    let halted = fleet.run(&["exec", "-a", "--batch", "1", "--json", "false"]).exits(1);
    assert_eq!([halted.code_of("h1"), halted.code_of("h2")], ["exited", "too_many_errors"]);

    fleet.stop_agent(2);
    fleet.wait_until_online(1);
    let ping = |flags: &[&str]| fleet.run(&[&["ping", "-w", "h2", "--json"], flags].concat());
    assert_eq!(ping(&["-t", "0"]).exits(1).code_of("h2"), "host_offline");
    assert_eq!(ping(&["--skip-offline"]).exits(2).problem_code(), "hosts_offline");
}
