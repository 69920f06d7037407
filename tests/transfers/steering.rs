//! What can be seen of a transfer, and changed in it, while it runs.

use std::fs;

use serde_json::Value;

use crate::support::*;

fn progress(fleet: &Fleet, id: &str) -> Option<Value> {
    let events = fleet.run(&["job", "show", id, "--json"]).exits(0).json();
    events.into_iter().find(|it| it["event"] == "transfer" && it["seconds_left"].is_u64())
}

/// At the first limit, either transfer would take over ten minutes.
#[test]
fn a_running_transfer_shows_its_progress_and_takes_a_new_limit() {
    let mut fleet = Fleet::start(2);
    let bytes = fleet.write_source(64 * MIB);
    for words in [["push", "source", "copy"], ["pull", "copy", "pulled"]] {
        let transfer =
            fleet.spawn(&[&words[..], &["-a", "--json", "--limit-rate", "100kB/s"]].concat());
        let id = transfer.job_id();
        let shown = wait_for("a rate", || progress(&fleet, &id));
        assert_eq!(shown["total_bytes"], 2 * bytes.len());
        assert_says(&fleet.run(&["job", "show", &id]).stdout, " of 134.22 MB, at ");
        fleet.run(&["job", "set", &id, "--limit-rate", "1B/s"]).refuses("at least 1kB/s");

        // A host that was away hears of the change when it is back.
        fleet.kill_agent(2);
        fleet.run(&["job", "set", &id, "--limit-rate", "none"]).exits(0);
        fleet.start_agent(2);
        transfer.wait().exits(0);
        fleet.run(&["job", "set", &id, "--limit-rate", "1MB/s"]).refuses("no push or pull running");
    }
    assert!(fs::read(fleet.path("pulled/h2/copy")).unwrap() == bytes);
    assert_says(&fleet.audited("steer"), "lifted its rate limit");
}

#[test]
fn a_job_can_be_cancelled_and_retried_on_some_of_its_hosts() {
    let fleet = Fleet::start(3);
    let (push, bytes) = fleet.push_and_hold(&[]);
    let id = push.job_id();
    assert_says(&fleet.run(&["job", "cancel", &id, "-w", "h[2-3]"]).exits(0).stdout, "on 2 hosts");
    wait_for("two results", || (push.stdout().matches("\"result\"").count() == 2).then_some(()));
    fleet.open_gates();
    assert_eq!(push.wait().exits(1).statuses(), "h1 ok, h2 cancelled, h3 cancelled");
    assert_eq!(
        fleet.run(&["job", "retry", &id, "-w", "h[1-2]", "--json"]).exits(0).statuses(),
        "h2 ok"
    );
    fleet.assert_holds(2, &bytes);
    assert_eq!(fs::read(fleet.workdir(3).join("copy")).unwrap(), b"old");
}

#[test]
fn a_host_that_is_cancelled_before_its_turn_is_skipped_and_the_others_go_on() {
    let fleet = Fleet::start(3);
    let job = fleet.spawn(&[
        "exec", "-a", "-n", "--json", "--batch", "1,2", "--pause", "confirm", "--", "true",
    ]);
    job.wait_until_it_says("paused");
    let id = job.job_id();
    fleet.run(&["job", "cancel", &id, "-w", "h2"]).exits(0);
    fleet.run(&["job", "continue", &id]).exits(0);
    assert_eq!(job.wait().exits(1).statuses(), "h1 ok, h2 skipped, h3 ok");
}
