//! A command gets all of its input, or does not see that input end.

use std::fs::{self, File};
use std::io::{PipeWriter, Write};

use rustix::process::Signal;

use crate::support::*;

const INSTALL: &str = "cat >f.new && mv f.new f";

/// Starts `exec` on h1, over an old `f`, with a stdin that the test writes.
fn piped(fleet: &Fleet, args: &[&str]) -> (Process, PipeWriter) {
    fs::create_dir_all(fleet.workdir(1)).unwrap();
    fs::write(fleet.workdir(1).join("f"), "old").unwrap();
    let (reader, writer) = std::io::pipe().unwrap();
    let args = [&["exec", "-w", "h1", "--json"], args].concat();
    (Process::spawn(fleet.client(&args).stdin(reader)), writer)
}

fn installed(fleet: &Fleet) -> String {
    fs::read_to_string(fleet.workdir(1).join("f")).unwrap()
}

#[test]
fn piped_stdin_reaches_every_host_in_every_wave_and_in_a_retry() {
    let fleet = Fleet::start(3);
    let bytes = fleet.write_source(9 * MIB);
    let piped = |args: &[&str]| {
        let source = File::open(fleet.path("source")).unwrap();
        Process::spawn(fleet.client(&[&["exec", "-a"], args].concat()).stdin(source)).wait()
    };
    let first =
        piped(&["--json", "--batch", "1", "cat >copy; [ $COVEY_HOST = h1 -o -e ../go ]"]).exits(1);
    assert_eq!(first.statuses(), "h1 ok, h2 failed, h3 skipped");
    fleet.release();
    fleet.run(&["job", "retry", &first.id()]).exits(0);
    for host in 1..=3 {
        fleet.assert_holds(host, &bytes);
    }
    assert_eq!(piped(&["-n", "-b", "-N", "wc -c"]).exits(0).stdout, "0\n");
    piped(&["true"]).exits(0);
}

#[test]
fn a_retry_does_not_take_input_that_never_came_for_an_empty_one() {
    let fleet = Fleet::start(1);
    let (silent, _writer) = std::io::pipe().unwrap();
    let mut exec = fleet.client(&["exec", "-a", "--json", "[ -e ../go ] && wc -c"]);
    let id = Process::spawn(exec.stdin(silent)).wait().exits(1).id();
    fleet.release();
    fleet.run(&["job", "retry", &id]).refuses("before any of its input came");
    assert_eq!(fleet.run(&["job", "retry", &id, "-n"]).exits(0).stdout, "h1: 0\n");
}

#[test]
fn when_the_client_dies_a_task_never_sees_its_input_end() {
    let fleet = Fleet::start(1);
    let orphan = |input: &str, command: &str| {
        let (exec, mut writer) = piped(&fleet, &["--lost-after", "5", command]);
        writer.write_all(input.as_bytes()).unwrap();
        exec.wait_until_it_says(&format!("{}started", input.trim()));
        exec.job_id()
    };
    let before_any = orphan("", &format!("echo started; {INSTALL}"));
    let half_way = orphan("half\n", &format!("read a; echo ${{a}}started; cat | ({INSTALL})"));
    let has_enough = orphan("yes\n", &format!("read a; echo ${{a}}started; {HOLD}"));
    let never_reads = orphan("", &format!("echo started; {HOLD}"));
    let polls =
        orphan("", "echo started; perl -e 'vec($in, 0, 1) = 1; select($in, undef, undef, undef)'");

    for id in [&before_any, &half_way] {
        let watched = fleet.run(&["job", "watch", id, "--json"]).exits(1);
        assert_says(
            &watched.error_of("h1"),
            "its input was cut short: the client was out of touch",
        );
    }
    assert_eq!(installed(&fleet), "old");
    fleet.run(&["job", "retry", &half_way]).refuses("the master never had all of it");

    wait_for("the reason", || {
        fleet
            .run(&["job", "show", &polls])
            .stdout
            .contains("h1: its input was cut short")
            .then_some(())
    });
    fleet.run(&["job", "cancel", &polls]).exits(0);
    fleet.release();
    for id in [has_enough, never_reads] {
        fleet.run(&["job", "watch", &id]).exits(0);
    }
}

#[test]
fn what_a_task_leaves_behind_gets_all_the_input_or_never_its_end() {
    let fleet = Fleet::start(1);
    let (exec, mut writer) = piped(&fleet, &[&format!("setsid -f sh -c '{INSTALL}'")]);
    writer.write_all(b"half\n").unwrap();
    fleet.written(1, "f.new");
    writer.write_all(b"rest").unwrap();
    drop(writer);
    exec.wait().exits(0);
    wait_for("the new file", || (installed(&fleet) == "half\nrest").then_some(()));

    // This command reads only when the job is over. `timeout` gives 124 if `cat` was still waiting.
    let late = format!("setsid -f sh -c '{HOLD}; timeout 0.3 cat; echo $? >code' >/dev/null 2>&1");
    let (exec, _open) = piped(&fleet, &[&late]);
    exec.wait().exits(0);
    fleet.release();
    assert_eq!(fleet.written(1, "code"), "124\n");
}

#[test]
fn a_producer_that_dies_of_ctrl_c_has_not_ended_the_input() {
    let fleet = Fleet::start(2);
    // The first Ctrl-C only holds h2 back, and lets h1 go on.
    let (exec, mut writer) = piped(&fleet, &["-w", "h2", "-f", "1", INSTALL]);
    writer.write_all(b"half\n").unwrap();
    fleet.written(1, "f.new");
    exec.signal(Signal::INT);
    drop(writer);
    let ended = exec.wait().exits(130);
    assert_eq!(
        (ended.statuses(), installed(&fleet)),
        ("h1 failed, h2 skipped".into(), "old".into())
    );
    assert_says(&ended.error_of("h1"), "the client was interrupted");
}

#[test]
fn input_that_a_detached_job_is_not_sent_does_not_pass_for_an_empty_one() {
    let fleet = Fleet::start(1);
    let watch = |stdin: std::process::Stdio, command: &str| {
        let mut exec = fleet.client(&["exec", "-a", "--detach", command]);
        let detached = Process::spawn(exec.stdin(stdin)).wait();
        fleet.run(&["job", "watch", detached.exits(0).stdout.trim()])
    };
    fleet.write_source(10);
    let file = || File::open(fleet.path("source")).unwrap().into();
    let (slow, _open) = std::io::pipe().unwrap();
    for stdin in [file(), slow.into()] {
        assert_says(&watch(stdin, INSTALL).exits(1).stderr, "its input was cut short");
    }
    assert_eq!(names_in(&fleet.workdir(1)), ["f.new"]);
    watch(file(), "true").exits(0);
    let (ended, _) = std::io::pipe().unwrap();
    assert_eq!(watch(ended.into(), "wc -c").exits(0).stdout, "h1: 0\n");
}

#[test]
fn a_repeat_goes_on_only_with_the_same_input() {
    let fleet = Fleet::start(1);
    let start = |input: &str| {
        let (exec, mut writer) = piped(&fleet, &["--idempotency-key", "k", INSTALL]);
        writer.write_all(input.as_bytes()).unwrap();
        (exec, writer)
    };
    let (first, _open) = start("AAA\n");
    fleet.written(1, "f.new");
    drop(first);
    for other in ["CCC\nDDDD", "AA", ""] {
        let (repeat, writer) = start(other);
        drop(writer);
        assert_says(&repeat.wait().exits(2).stderr, "already has 4 bytes of other input");
    }
    let (repeat, writer) = start("AAA\nBBBB");
    drop(writer);
    repeat.wait().exits(0);
    assert_eq!(installed(&fleet), "AAA\nBBBB");
}
