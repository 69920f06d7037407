//! The flow language, run for real.

use std::fs;

use crate::support::*;

/// Shell text that adds a word, and the host's name, to the trace.
pub(super) fn mark(word: &str) -> String {
    format!("'echo {word}:$COVEY_HOST >>../trace'")
}

#[test]
fn steps_keep_their_order_and_each_event_names_its_step() {
    let fleet = Fleet::start(3);
    let text = format!(
        "\u{feff}# première\r\nfirst: exec -w h1 -- echo one\r\nparallel {{\r\n\texec -w h1 'touch ../go; echo left'\r\n\
         \t{{ exec -w h2 '{HOLD}' ; exec -w h3 {} }}\r\n}}\r\nsome: try exec -w h[1-3] 'test $COVEY_HOST = h1 || exit 3'\r\n\
         if some failed and some exit == 3 and first output =~ '^one$' {{ exec -w @step:some:failed -f 1 {} }} else {{ abort }}\r\n\
         none: exec -w @step:some:lost false\r\nfinally {{ exec -w h1 {} }}",
        mark("branch"),
        mark("fix"),
        mark("last"),
    );
    let ended = fleet.flow(&text, &["--json"]).exits(0);
    assert_eq!(fleet.trace(), "branch:h3 fix:h2 fix:h3 last:h1");
    assert!(
        ended.steps().ends_with("3 ok, some failed, 8.2 ok, 8 ok, none skipped, 10.2 ok, 10 ok"),
        "{}",
        ended.steps()
    );
    let events = ended.json();
    assert_eq!((events[0]["hosts"].as_u64(), ended.flow_outcome()), (Some(3), "ok".into()));
    assert!(events[1..events.len() - 1].iter().all(|it| it["step"].is_string()));
    assert!(events.iter().any(|it| it["step"] == "first" && it["text"] == "one\n"));

    let id = ended.id();
    assert_eq!(fleet.run(&["job", "list", "--json"]).exits(0).json().len(), 1);
    assert_eq!(fleet.run(&["job", "output", &id]).exits(0).stdout, "h1: one\nh1: left\n");
    assert_eq!(fleet.run(&["job", "show", &id, "--json"]).exits(0).steps(), ended.steps());
    let watched = fleet.run(&["job", "watch", &id]).exits(0);
    assert_says(&watched.stderr, "failed    some: try exec -w h[1-3]");
    assert_says(&watched.stderr, "h[2-3]: ");
    fleet.run(&["audit", "reconcile"]).exits(0);
}

#[test]
fn errors_are_all_found_before_anything_runs() {
    let fleet = Fleet::start(2);
    let first = format!("param v\nexec -w h1 {}\n", mark("ran"));
    let slips = fleet
        .flow(
            &format!("{first}exec -w h1 --bacth 1 x\nif nope ok {{ abort }}"),
            &["--param", "v=1"],
        )
        .exits(2);
    ["flow:3:12: error", "did you mean `--batch`?", "flow:4:4: error"]
        .iter()
        .for_each(|it| assert_says(&slips.stderr, it));
    assert_eq!(fleet.run(&["run", "flow", "--check", "--json"]).exits(2).json()[1]["line"], 4);
    for (rest, flags, cause) in [
        ("", &[][..], "give --param v=VALUE"),
        ("", &["--param", "v=1", "--param", "w=1"], "no parameter `w`"),
        ("ping -w h9", &["--param", "v=1"], "line 3: unknown host h9"),
        ("if v == 2 { exec -a rm -rf / }", &["--param", "v=1"], "--allow-dangerous"),
        ("exec -a --script absent", &["--param", "v=1"], "flow:3: cannot read the script absent"),
        ("push -a here there", &["--param", "v=1", "--detach"], "write its source as HOST:PATH"),
        (
            "pull -a there here",
            &["--param", "v=1", "--detach"],
            "write its destination as HOST:PATH",
        ),
    ] {
        fleet.flow(&format!("{first}{rest}"), flags).refuses(cause);
    }
    let text = format!("{first}a: each -a {{ ping -w {{each}} }}\nping -w @step:a:ok");
    let plan = fleet.flow(&text, &["--param", "v=1", "--dry-run"]).exits(0).stdout;
    ["a: each -a  -> h[1-2]\n", "ping -w @step:a:ok  -> hosts that are known when it runs"]
        .iter()
        .for_each(|it| assert_says(&plan, it));
    let checked =
        Process::spawn(covey(&["run", "--check"]).arg(fleet.path("flow"))).wait().exits(0);
    assert_says(&checked.stderr, "it needs --param for v");
    assert_eq!(
        (fleet.trace(), fleet.run(&["job", "list", "--json"]).exits(0).stdout),
        (String::new(), String::new())
    );
}

#[test]
fn values_pass_between_hosts_and_never_become_syntax_a_flag_or_another_path() {
    let fleet = Fleet::start(2);
    let hostile = "$(touch ../pwned); `touch ../pwned` ' \" --delete";
    let text = r#"param p
        key: exec -w h1 -- 'printf "%s\n" "$p"'
        answer: exec -w h2 -- 'printf "<%s>" "$key_output" | tee said'
        exec -N -w h1 -- 'printf "%s\n" "$answer_output"'
        flag: exec --quiet -w h1 --argv -- printf %s --delete
        push -w h1 h2:said {flag_output}
        up: exec -w h2 -- echo ../escaped
        push -w h1 h2:said in/{up_output}"#;
    let ended = fleet.flow(text, &["--param", &format!("p={hostile}")]).exits(1);
    assert_says(&ended.stdout, &format!("\n<{hostile}>\n"));
    assert_says(&ended.stderr, "line 8: {up_output} is `../escaped`, which leads out of the path");
    assert_eq!(names_in(&fleet.workdir(1)), ["--delete"]);
    assert!(!fleet.path("pwned").exists());

    let long = "a: exec -w h1 'seq 100000; seq 99999 >&2'\nif a output =~ '^99999$' { exec -w h2 'echo $a_output' }";
    assert_says(
        &fleet.flow(long, &["--json"]).exits(1).flow_outcome(),
        "line 2: cannot use the output of a: it is over 32 KiB",
    );
}

#[test]
fn each_takes_hosts_through_its_steps_a_few_at_a_time_and_stops_at_a_failure() {
    let fleet = Fleet::start(4);
    let text = format!(
        "roll: try each -w h[2-4] -f 1 {{
            exec -w h1 'echo drain:$each >>../trace'
            name: exec -w {{each}} 'test $each != h3 && echo $each'
            exec -w h1 'echo back:$name_output >>../trace'
        }}
        exec -w @step:roll:skipped {}
        each -w h[1-2] -f 2 {{ exec -w {{each}} 'touch ../$each.here; until [ -e ../h1.here -a -e ../h2.here ]; do sleep 0.02; done' }}",
        mark("spared")
    );
    fleet.flow(&text, &[]).exits(0);
    assert_eq!(fleet.trace(), "drain:h2 back:h2 drain:h3 spared:h4");
}

#[test]
fn retry_and_wait_try_again_only_where_it_is_needed() {
    let fleet = Fleet::start(2);
    let flaky = |word: &str| {
        format!(
            "'echo {word}:$COVEY_HOST >>../trace; test $COVEY_HOST = h1 -o -e {word} || ! touch {word}'"
        )
    };
    let text = format!(
        "retry 2 every 10ms exec -a -f 1 {}\nwait 10ms\nwait 1m every 10ms until exec -a -f 1 {}\nwait 300ms until exec -w h1 '{HOLD}'",
        flaky("a"),
        flaky("b")
    );
    assert_says(
        &fleet.flow(&text, &["--json"]).exits(1).flow_outcome(),
        "line 4: it was not ok within 0.3s",
    );
    assert_eq!(fleet.trace(), "a:h1 a:h2 a:h2 b:h1 b:h2 b:h2");
}

#[test]
fn the_client_serves_its_own_files_and_secrets_and_macros_are_the_same_in_every_step() {
    let fleet = Fleet::start(2);
    fs::create_dir(fleet.path("out")).unwrap();
    for (name, text) in [
        ("out/1.4.tar", "tar"),
        ("out/1x4.tar", "other"),
        ("token", "hunter2"),
        ("hosts", "h2"),
        ("script", "#!/bin/sh\necho $v $T $COVEY_JOB | tee ../said"),
    ] {
        fs::write(fleet.path(name), text).unwrap();
    }
    let text = r"param v
        push -a out/ {job}/{random}/ --match '{v}\.tar'
        exec --hostfile hosts --cwd {job}/{random} --secret T=@token --outdir saved --script script
        each -a { pull -w {each} {job}/{random}/ got/{each}-{date:%Y}/{host} }";
    let id = fleet.flow(text, &["--param", "v=1.4", "--json"]).exits(0).id();
    assert_eq!(
        fs::read_to_string(fleet.workdir(2).join(&id).join("said")).unwrap(),
        format!("1.4 hunter2 {id}\n")
    );
    assert!(!fs::read_to_string(fleet.path("saved/h2")).unwrap().contains("hunter2"));
    let got = names_in(&fleet.path("got"));
    assert_eq!(
        (got.len(), names_in(&fleet.path("got").join(&got[0]).join("h1"))),
        (2, vec!["1.4.tar".into()])
    );
    assert_nowhere(&fleet, "hunter2", &["token", "h2"]);

    let client = fleet.start_flow("confirm\npush -a -t 0.5 out copy", &["--json"]);
    let id = client.job_id();
    drop(client);
    fleet.run(&["job", "continue", &id]).exits(0);
    assert_says(
        &fleet.run(&["job", "watch", &id]).exits(1).stderr,
        "at the client that started the flow",
    );
    fleet.run(&["job", "retry", &id]).exits(0);
    assert_eq!(names_in(&fleet.workdir(1).join("copy/out")).len(), 2);
}

#[test]
fn a_script_never_runs_without_an_output_that_it_names() {
    let fleet = Fleet::start(1);
    std::fs::write(fleet.path("other.sh"), "echo $not_big_output other >>../trace").unwrap();
    std::fs::write(fleet.path("uses.sh"), "echo \"uses${big_output}\" >>../trace").unwrap();
    let flow = "big: exec -w h1 --quiet seq 20000\nexec -w h1 --script other.sh\nexec -w h1 --script uses.sh";
    let ended = fleet.flow(flow, &[]).exits(1);
    assert_says(
        &ended.stderr,
        "it uses big_output, which would be unset: cannot use the output of big",
    );
    assert_eq!(fleet.trace(), "other");
}

#[test]
fn each_goes_in_waves_that_a_failure_or_a_person_can_stop() {
    let mut fleet = Fleet::start(3);
    let text = "param bad = none
        each -a --batch 1,2 --pause confirm { exec -w {each} -- 'echo $each >>../trace; [ $each != $bad ]' }";
    fleet.flow(text, &["--param", "bad=h1"]).exits(1);
    assert_eq!(fleet.trace(), "h1");

    let flow = fleet.start_flow(text, &[]);
    flow.wait_until_it_says("its wave is next");
    fleet.kill_master();
    fleet.start_master();
    assert_eq!(fleet.trace(), "h1 h1");
    fleet.run(&["job", "continue", "last"]).exits(0);
    assert_says(
        &flow.wait().exits(0).stderr,
        "exec -w h3 -- 'echo $each >>../trace; [ $each != $bad ]'  # bad=none, each=h3",
    );
    assert_eq!(fleet.trace().split(' ').count(), 4);

    let timed = fleet.flow("each -a --batch 2 --pause 200ms { ping -w {each} }", &[]).exits(0);
    assert_eq!(timed.stderr.matches("its wave starts in 0.2s").count(), 1, "{}", timed.stderr);
}
