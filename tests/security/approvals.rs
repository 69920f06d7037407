//! An approver sees all that a job would run.

use std::fs::{self, File};
use std::io::Write;

use serde_json::json;

use crate::support::*;

/// Every job of ada's waits for bob.
fn guarded_fleet() -> Fleet {
    let fleet = Fleet::start(1);
    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "exec", "--needs-approval"]);
    fleet.add_user("bob", &["--hosts", "h1", "--can", "approve"]);
    fleet
}

fn piped_by_ada(fleet: &Fleet, stdin: impl Into<std::process::Stdio>, args: &[&str]) -> Process {
    let mut exec = fleet.client(&[&["exec", "-a", "--json"], args].concat());
    Process::spawn(exec.env("COVEY_PROFILE", fleet.path("ada.toml")).stdin(stdin))
}

#[test]
fn the_scripts_of_a_job_and_of_a_flow_are_shown_to_those_who_may_approve() {
    let fleet = guarded_fleet();
    fleet.add_user("cy", &["--hosts", "h1", "--as", "*", "--can", "exec"]);
    fs::write(fleet.path("job.sh"), "echo one\necho two #\r\x1b[K\n").unwrap();
    fs::write(fleet.path("step.sh"), "echo step\nexit\n\0archive").unwrap();
    fs::write(fleet.path("flow"), "exec -w h1 --script step.sh").unwrap();
    let job =
        fleet.run_as("ada", &["exec", "-a", "--detach", "--script", "job.sh"]).exits(0).stdout;
    let flow = fleet.run_as("ada", &["run", "flow", "--detach"]).exits(0).stdout;

    let shown = fleet.run_as("bob", &["job", "pending"]).exits(0).stdout;
    assert_says(&shown, "script job.sh, 24 bytes:\n  | echo one\n  | echo two #\\r\\u{1b}[K\n");
    assert_says(
        &shown,
        "script step.sh, 23 bytes:\n  | echo step\n  | exit\n  8 more bytes are NOT SHOWN",
    );
    let print = ["job", "pending", flow.trim(), "--print", "step.sh"];
    assert_eq!(fleet.run_as("bob", &print).exits(0).stdout, "echo step\nexit\n\0archive");
    fleet.run_as("cy", &print).refuses("waits for your approval");

    if has_curl() {
        let script =
            &fleet.run_as("bob", &["job", "pending", "--json"]).json()[0]["files"][0]["file"];
        let path = format!("/v1/approvals/{}/files/{}", job.trim(), script.as_str().unwrap());
        fleet.api("cy").refuses(&path, &[], 404, "waits for your approval");
        // Knowing a script's id does not let another user read it through a flow of her own.
        fleet.run(&["user", "grant", "cy", "--needs-approval"]).exits(0);
        let flow = json!({"kind": "flow", "flow": "exec -w h1 true", "scripts": {"x": script}});
        fleet.api("cy").json("/v1/jobs", &["--json", &flow.to_string()]);
        assert_eq!(fleet.run_as("cy", &["job", "pending", "--json"]).json()[0].get("files"), None);
    }
}

#[test]
fn piped_input_must_have_ended_and_is_then_shown() {
    let fleet = guarded_fleet();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let exec = piped_by_ada(&fleet, reader, &["sh"]);
    writer.write_all(b"echo harmless\n").unwrap();
    let id = exec.job_id();
    let pending = || fleet.run_as("bob", &["job", "pending", &id]).exits(0).stdout;
    assert_says(&pending(), "stdin has not ended");
    fleet.run_as("bob", &["job", "approve", &id]).refuses("has not ended");
    writer.write_all(b"echo later\n").unwrap();
    drop(writer);
    wait_for("the input", || pending().contains("| echo harmless\n  | echo later").then_some(()));
    fleet.run_as("bob", &["job", "approve", &id]).exits(0);
    assert_eq!(exec.wait().exits(0).output("h1", "stdout"), b"harmless\nlater\n");

    // This input is more than the master takes ahead of the hosts in a job that is running.
    let bytes = fleet.write_source(10 * MIB);
    let exec = piped_by_ada(&fleet, File::open(fleet.path("source")).unwrap(), &["cat >copy"]);
    let id = exec.job_id();
    let mut print = fleet.client(&["job", "pending", &id, "--print", "stdin"]);
    assert!(
        wait_for("the input", || print.output().ok().filter(|it| it.status.success())).stdout
            == bytes
    );
    fleet.run_as("bob", &["job", "approve", &id]).exits(0);
    exec.wait().exits(0);
    fleet.assert_holds(1, &bytes);
}
