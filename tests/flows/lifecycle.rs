//! A flow as one job: cancels, retries, restarts, rights and approvals.

use std::process::Stdio;

use rustix::process::Signal;

use super::language::mark;
use crate::support::*;

fn wait_for_trace(fleet: &Fleet, expected: &str) {
    wait_for(expected, || (fleet.trace() == expected).then_some(()));
}

#[test]
fn a_cancel_stops_every_branch_and_runs_finally_unless_it_is_forced() {
    let fleet = Fleet::start(2);
    let hold = format!("'echo $$ >pid; {HOLD}'");
    let text = format!(
        "parallel {{ exec -w h1 {hold}; {{ exec -w h2 {hold}; exec -w h2 {} }}; wait 1h; confirm }}\nfinally {{ exec -w h1 {} }}",
        mark("never"),
        mark("last")
    );
    let client = fleet.start_flow(&text, &["--json"]);
    let pids = [1, 2].map(|host| fleet.written(host, "pid"));
    client.signal(Signal::INT);
    let ended = client.wait().exits(130);
    assert_eq!(ended.flow_outcome(), "cancelled: cancelled by admin");
    let shown = fleet.run(&["job", "show", &ended.id()]).exits(0).stdout;
    let states = Vec::from_iter(shown.lines().skip(1).filter_map(|it| it.split(' ').next()));
    assert_eq!(states.concat(), "cancelled".repeat(6) + "okok", "{shown}");
    assert_eq!((fleet.trace(), pids.map(|it| is_alive(&it))), ("last:h1".into(), [false; 2]));

    let client = fleet.start_flow(
        &format!("wait 1h; finally {{ exec -w h1 'echo $$ >cleaner; {HOLD}' }}"),
        &["--json"],
    );
    fleet.run(&["job", "cancel", &client.job_id()]).exits(0);
    let pid = fleet.written(1, "cleaner");
    fleet.run(&["job", "cancel", &client.job_id()]).exits(0);
    fleet.run(&["ping", "-a"]).exits(0);
    assert!(is_alive(&pid));
    fleet.run(&["job", "cancel", "--force", &client.job_id()]).exits(0);
    client.wait().exits(1);
    assert!(!is_alive(&pid));
}

#[test]
fn a_retry_resumes_at_the_failed_step_with_the_values_of_those_before() {
    let fleet = Fleet::start(2);
    let text = "a: exec -w h1 'echo a >>../trace; echo $COVEY_JOB'
        exec -a -f 1 'echo b:$COVEY_HOST >>../trace; test $COVEY_HOST = h1 -o -e ../go'
        exec -w h2 'test $a_output = $COVEY_JOB && echo c >>../trace'";
    let first = fleet.flow(text, &["--json"]).exits(1).id();
    let second = fleet.run(&["job", "retry", &first, "--json"]).exits(1).id();
    fleet.release();
    let third = fleet.run(&["job", "retry", &second, "--json"]).exits(0);
    assert_eq!(
        (fleet.trace(), third.steps()),
        ("a b:h1 b:h2 b:h2 b:h2 c".into(), "a ok, 2 ok, 3 ok".into())
    );
    fleet.run(&["job", "retry", &first]).refuses(&format!("resumed as job {second}"));
    fleet.run(&["job", "retry", &third.id()]).refuses("reached its end");
}

#[test]
fn a_flow_outlives_its_client_and_a_restart_at_a_confirm() {
    let mut fleet = Fleet::start(1);
    let text = "a: exec -a 'echo a >>../trace; echo kept'\nconfirm 'is {a_output} right?'\nexec -a --where os=linux 'echo $a_output >>../trace'";
    let client = fleet.start_flow(text, &["--json"]);
    client.wait_until_it_says("is kept right?");
    let id = client.job_id();
    drop(client);
    fleet.kill_master();
    fleet.start_master();
    assert_says(&fleet.run(&["job", "list"]).exits(0).stdout, "paused");
    fleet.run(&["job", "continue", &id]).exits(0);
    fleet.run(&["job", "watch", &id]).exits(0);
    assert_eq!(fleet.trace(), "a kept");
    fleet.run(&["job", "continue", &id]).refuses("is not paused");
}

#[test]
fn leaders_that_die_in_a_flow_repeat_no_step_and_its_client_sees_each_line_once() {
    let mut fleet = Fleet::start_cluster(2);
    let step = |n| format!("s{n}: exec -w h{} 'echo {n} | tee -a ../trace'\n", n % 2 + 1);
    let held = format!("held: exec -w h1 'echo begun; echo held >>../trace; {HOLD}; echo ended'\n");
    let text = format!(
        "{held}{}exec -w h2 'echo $held_output $s1_output >>../trace'",
        String::from_iter((1..=60).map(step))
    );
    let client = fleet.start_flow(&text, &["--quiet"]);
    let kill_leader_at = |fleet: &mut Fleet, line: &str| {
        client.wait_until_it_says(line);
        let leader = fleet.leader();
        fleet.take_master(leader);
        fleet.release();
        fleet.start_nth_master(leader, &[]);
    };
    for line in ["begun", ": 5\n", ": 30\n"] {
        kill_leader_at(&mut fleet, line);
    }
    let lines = String::from_iter((1..=60).map(|n| format!("h{}: {n}\n", n % 2 + 1)));
    assert_eq!(client.wait().exits(0).stdout, format!("h1: begun\nh1: ended\n{lines}"));
    assert_eq!(
        fleet.trace(),
        format!("held {}begun ended 1", String::from_iter((1..=60).map(|n| format!("{n} "))))
    );
}

#[test]
fn each_step_needs_the_rights_of_the_moment_and_waits_for_its_users_quota() {
    let fleet = Fleet::start(3);
    fleet.add_user("ada", &["--hosts", "h[1-2]", "--as", "*", "--can", "exec", "--max-tasks", "1"]);
    let start = |text: &str| {
        std::fs::write(fleet.path("flow"), text).unwrap();
        fleet.spawn_as("ada", &["run", "flow", "--json"])
    };
    start("ping -w h1\npush -w h1 h2:a b").wait().refuses("line 2: ada lacks the right `push`");
    start("ping -w h1\nexec -a true").wait().refuses("line 2: ada may run on 1 host at once");
    assert_says(
        &start("x: exec -w h1 echo h3\nexec -w {x_output} true").wait().exits(1).flow_outcome(),
        "unknown host h3",
    );
    start("each -a { exec -w {each} 'mkdir ../alone && sleep 0.1 && rmdir ../alone' }")
        .wait()
        .exits(0);

    let client =
        start(&format!("exec -w h2 {}\nconfirm\nexec -w h2 {}", mark("before"), mark("after")));
    client.wait_until_it_says("paused");
    fleet
        .run(&[
            "user",
            "grant",
            "ada",
            "--replace",
            "--hosts",
            "h[1-2]",
            "--as",
            "*",
            "--can",
            "pull",
        ])
        .exits(0);
    fleet.run(&["job", "continue", &client.job_id()]).exits(0);
    assert_says(&client.wait().exits(1).flow_outcome(), "line 3: ada lacks the right `exec`");
    assert_says(&fleet.audited("refusal"), "step 3: ada lacks");
    assert_eq!(fleet.trace(), "before:h2");
}

#[test]
fn small_steps_do_not_get_round_the_need_for_a_second_person() {
    let fleet = Fleet::start(3);
    fleet.add_user("bob", &["--hosts", "*", "--can", "approve"]);
    let early = fleet.start_flow("confirm; exec -a true", &["--json"]);
    early.wait_until_it_says("paused");
    std::fs::write(fleet.path("rules.toml"), "approve_above = 2").unwrap();
    fleet.run(&["rules", "apply", "rules.toml"]).exits(0);
    fleet.run(&["job", "continue", &early.job_id()]).exits(0);
    early.wait_until_it_says("covey job approve");
    fleet.run(&["job", "cancel", &early.job_id()]).exits(0);
    early.wait().exits(1);
    let ends = fleet.flow("push -w h1 h2:a b; push -w h1 h3:a b", &["--dry-run"]).exits(0);
    assert_says(&ends.stderr, "second person");

    let text = format!(
        "each -a -f 1 {{ exec -w {{each}} {} }}\nfinally {{ exec -w h1 {} }}",
        mark("a"),
        mark("last")
    );
    for (verb, code, trace) in [("reject", 1, ""), ("approve", 0, "a:h1 a:h2 a:h3 last:h1")] {
        let client = fleet.start_flow(&text, &["--json"]);
        let id = client.job_id();
        assert_says(&fleet.run_as("bob", &["job", "pending"]).exits(0).stdout, "  | each -a -f 1");
        fleet.run_as("bob", &["job", verb, &id]).exits(0);
        client.wait().exits(code);
        assert_eq!(fleet.trace(), trace);
    }

    std::fs::remove_file(fleet.path("trace")).unwrap();
    let client = fleet.start_flow(
        &format!(
            "x: exec -w h1 echo h2 h3\neach -w {{x_output}} -f 1 {{ exec -w {{each}} {} }}",
            mark("b")
        ),
        &[],
    );
    client.wait_until_it_says("covey job approve");
    wait_for_trace(&fleet, "b:h2");
    let pending = fleet.run_as("bob", &["job", "pending", "--json"]).exits(0).id();
    fleet.run_as("bob", &["job", "approve", &pending]).exits(0);
    client.wait().exits(0);
    assert_eq!(fleet.trace(), "b:h2 b:h3");
}

#[test]
fn a_client_that_cannot_print_still_serves_its_files() {
    let fleet = Fleet::start(1);
    std::fs::write(fleet.path("file"), "here\n").unwrap();
    std::fs::write(fleet.path("flow"), "exec -a seq 1000000\npush -a -t 0 file sent").unwrap();
    let mut client = fleet.client(&["run", "flow"]).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(fleet.written(1, "sent"), "here\n");
    let printed = std::io::read_to_string(client.stdout.take().unwrap()).unwrap();
    assert!(printed.ends_with("h1: 1000000\n") && client.wait().unwrap().success());
}

#[test]
fn a_lane_whose_wave_was_next_is_skipped_when_its_flow_is_cancelled() {
    let fleet = Fleet::start(2);
    let flow = "each -a --batch 1 --pause confirm {\nexec -w {each} true\n}";
    let id = fleet.flow(flow, &["--detach"]).exits(0).stdout.trim().to_owned();
    let shown = || fleet.run(&["job", "show", &id]).stdout;
    wait_for("the pause", || shown().contains("at the pause").then_some(()));
    fleet.run(&["job", "cancel", &id]).exits(0);
    fleet.run(&["job", "watch", &id]).exits(1);
    assert!(shown().contains("skipped") && !shown().contains("paused"), "{}", shown());
}
