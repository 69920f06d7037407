//! Rights, approvals, rules and policies hold for a deploy as for a command.

use super::*;

#[test]
fn a_deploy_needs_the_right_on_its_hosts_and_a_name_has_one_owner() {
    let fleet = Fleet::start(2);
    fleet.add_user("ann", &["--hosts", "h1", "--as", "*", "--can", "deploy"]);
    fleet.add_user("bob", &["--hosts", "h*", "--as", "*", "--can", "exec"]);
    fleet.add_user("cy", &["--hosts", "h*", "--as", "*", "--can", "deploy"]);
    fleet.write_workload("w", "count = 2", SLEEP, "");
    fleet.covey("quota set ann --priority production").exits(0);
    fleet.run_as("bob", &["deploy", "w.toml"]).refuses("deploy");
    fleet.run_as("ann", &["deploy", "w.toml"]).exits(0);
    fleet.covey("workload scale w 3 --wait").exits(0);
    assert_eq!(fleet.shown("w", "host"), "h1, h1, h1");
    fleet.run_as("cy", &["deploy", "w.toml"]).refuses("belongs to ann");
    for command in ["logs", "show", "stop", "history"] {
        fleet.run_as("cy", &["workload", command, "w"]).refuses("there is no workload named w");
    }
    assert_says(&fleet.audited("change"), "ann: deploy: version 1 of the workload w");

    // `echo` makes the stand-in harmless.
    fleet.write_workload("bad", "", "command = 'echo; exit; rm -rf /'", "");
    fleet.run_as("ann", &["deploy", "bad.toml", "--dry-run"]).refuses("--allow-dangerous");
    fleet
        .run_as("ann", &["deploy", "bad.toml", "--dry-run", "--allow-dangerous"])
        .refuses("`dangerous`");
}

#[test]
fn an_approver_sees_the_change_before_anything_starts() {
    let fleet = Fleet::start(1);
    fleet.add_user("ann", &["--hosts", "h1", "--as", "*", "--can", "deploy", "--needs-approval"]);
    fleet.add_user("bob", &["--hosts", "h1", "--can", "approve"]);
    fleet.write_workload("w", "", SLEEP, "");
    fleet.covey("quota set ann --priority production").exits(0);
    let deploy = fleet.spawn_as("ann", &["deploy", "w.toml"]);
    let pending =
        wait_for("the request", || fleet.run_as("bob", &["job", "pending", "--json"]).json().pop());
    assert_says(&fleet.run_as("bob", &["job", "pending"]).stdout, "exec sleep 1000");
    fleet.covey("workload show w").refuses("there is no workload");
    fleet.run_as("bob", &["job", "approve", pending["id"].as_str().unwrap()]).exits(0);
    deploy.wait().exits(0);
    fleet.pids(1);
}

#[test]
fn a_hosts_policy_keeps_workloads_off_it() {
    let mut fleet = Fleet::start(2);
    let policy = fleet.path("policy.toml").display().to_string();
    fleet.deploy("w", "count = 2", SLEEP).exits(0);
    fs::write(&policy, "deny = ['sleep 1000']").unwrap();
    fleet.restart_agent(1, &["--policy", &policy]);
    fleet.wait_to_show("w", "host healthy", "h2 true, h2 true");
    assert_eq!(fleet.pids(3).iter().filter(|pid| is_alive(pid)).count(), 2);
    fleet.deploy("each", "kind = 'system'", SLEEP).exits(0);
    assert_eq!(fleet.shown("each", "host"), "h2");

    fs::write(&policy, "workloads = false").unwrap();
    fleet.restart_agent(1, &["--policy", &policy]);
    fleet.deploy("w", "count = 2", "command = 'sleep 999'").exits(0);
    assert_eq!(fleet.shown("w", "host"), "h2, h2");
    assert_says(&fleet.covey("workload why w").stdout, "policy");
}

#[test]
fn a_task_runs_as_its_user_in_a_folder_of_theirs() {
    if !needs("root", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    fleet.put_version("1");
    let task = "artifact = 'app:1'\ncommand = 'touch new && echo $(id -un) $(stat -c %U version) $PWD; exec sleep 1000'";
    fleet.deploy("w", "user = 'nobody'", task).exits(0);
    let log = fleet.covey("workload logs w").exits(0).stdout;
    let folder = log.trim().split_once("main: nobody nobody ").unwrap().1;
    fleet.covey("workload stop w").exits(0);
    fleet.covey("workload remove w").exits(0);
    wait_for("the folder to go", || (!std::path::Path::new(folder).exists()).then_some(()));
}

#[test]
fn an_auditor_learns_neither_what_a_task_prints_nor_its_variables() {
    let fleet = Fleet::start(1);
    fleet.add_user("aud", &["--can", "audit"]);
    let task = "command = 'sleep 1000'\nenv.KEY = 'hunter2'\nhealth.command = 'echo $KEY; false'";
    fleet.write_workload("w", "", task, "within = '2s'");
    assert_says(&fleet.covey("deploy w.toml").exits(1).stderr, "hunter2");
    for command in [["workload", "list", "--json"], ["audit", "list", "--json"]] {
        let said = fleet.run_as("aud", &command).exits(0).stdout;
        assert!(said.contains("its check") && !said.contains("hunter2"), "{said}");
    }
}
