//! `covey hosts drain`.

use crate::support::*;

#[test]
fn only_a_job_that_names_a_drained_host_reaches_it() {
    let mut fleet = Fleet::start(3);
    fleet.run(&["group", "set", "web", "h[1-2]"]).exits(0);
    fleet.run(&["hosts", "drain", "h2", "--reason", "new disk"]).exits(0);
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(3);
    let host = fleet.run(&["hosts", "-w", "h2", "--json"]).json().remove(0);
    assert_eq!((&host["drained"], &host["drain"]["reason"]), (&true.into(), &"new disk".into()));
    let exec = |flags: &[&str]| fleet.run(&[&["exec", "--json"], flags, &["true"]].concat());
    for (flags, expected) in [
        (&["-a"][..], "h1 ok, h3 ok"),
        (&["-g", "web", "--pick", "1"], "h1 ok"),
        (&["-w", "h*"], "h1 ok, h3 ok"),
    ] {
        let ended = exec(flags).exits(0);
        assert_eq!(ended.statuses(), expected);
        assert_says(&ended.stderr, "leaving out drained hosts: h2");
    }
    assert_eq!(exec(&["-w", "@web,h2"]).statuses(), "h1 ok, h2 ok");
    exec(&["-w", "*2"]).refuses("every selected host is drained");
    let flow = fleet.flow("each -a { exec -w {each} -- 'echo $each >>../trace' }", &[]).exits(0);
    assert_says(&flow.stderr, "leaving out drained hosts: h2");
    assert!(!fleet.trace().contains("h2"));

    assert_eq!(fleet.run(&["hosts", "undrain", "h*"]).exits(0).stdout, "undrained 1 host\n");
    assert_eq!(exec(&["-g", "web"]).statuses(), "h1 ok, h2 ok");
}

#[test]
fn a_drain_silences_its_hosts_alerts_until_it_runs_out() {
    let mut fleet = Fleet::start_with(2, &["--alert-after", "1s"]);
    fleet.run(&["hosts", "drain", "h2"]).exits(0);
    fleet.kill_agent(2);
    fleet.kill_agent(1);
    let alerts = || fleet.run(&["alerts"]).stdout;
    wait_for("h1's alert alone", || alerts().contains("offline: h1").then_some(()));
    fleet.run(&["hosts", "drain", "h2", "--for", "1s"]).exits(0);
    wait_for("h2's alert", || alerts().contains("offline: h[1-2]").then_some(()));
}
