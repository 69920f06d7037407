//! A command's output.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rustix::pty::{self, OpenptFlags};

use crate::support::*;

#[test]
fn bytes_arrive_exactly_by_every_route() {
    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(3 * MIB);
    let command = "cat ../source; printf 'é\\351' >&2";
    let ended = fleet.run(&["exec", "-a", "--json", "--outdir", "out", command]).exits(0);
    for host in ["h1", "h2"] {
        assert!(
            ended.output(host, "stdout") == bytes
                && fs::read(fleet.path("out").join(host)).unwrap() == bytes
        );
        assert_eq!(ended.output(host, "stderr"), b"\xc3\xa9\xe9");
    }
    assert_eq!(fs::read(fleet.path("out/h2.stderr")).unwrap(), b"\xc3\xa9\xe9");
    let id = ended.id();
    for args in
        [&["exec", "-w", "h1", "-N", command][..], &["job", "output", &id, "-w", "h2", "-N"]]
    {
        assert!(fleet.client(args).output().unwrap().stdout == bytes);
    }
    fleet.run(&["exec", "-a", "--outdir", "out", "true"]).exits(0);
    assert_eq!(names_in(&fleet.path("out")), ["h1", "h2"]);
    fleet.run(&["exec", "-a", "--outdir", "source", "true"]).refuses("cannot write in the folder");
}

#[test]
fn hosts_never_share_a_line_however_long() {
    let fleet = Fleet::start(3);
    let command = "for i in 1 2; do head -c 2000000 /dev/zero | tr '\\0' ${COVEY_HOST#h}; echo; done; printf end >&2";
    let ended = fleet.run(&["exec", "-a", command]).exits(0);
    let mut lines = Vec::from_iter(ended.stdout.lines());
    lines.sort_unstable();
    assert!(
        lines
            == [1, 1, 2, 2, 3, 3].map(|it| format!("h{it}: {}", it.to_string().repeat(2_000_000)))
    );
    for host in 1..=3 {
        assert_says(&ended.stderr, &format!("h{host}: end\n"));
    }
}

#[test]
fn a_line_and_a_prompt_arrive_while_the_task_runs() {
    let fleet = Fleet::start(2);
    let exec = fleet.spawn(&["exec", "-a", &format!("printf 'one\\nsure? '; {HOLD}")]);
    ["h1: one\n", "h1: sure? ", "h2: sure? "]
        .into_iter()
        .for_each(|it| exec.wait_until_it_says(it));
    fleet.release();
    assert_eq!(exec.wait().exits(0).stdout.lines().count(), 4);
}

#[test]
fn equal_outputs_are_folded_as_clush_folds_them() {
    let fleet = Fleet::start(4);
    let command = "case $COVEY_HOST in h1) printf odd;; h4) ;; *) seq 2;; esac";
    let rule = "---------------";
    assert_eq!(
        fleet.run(&["exec", "-a", "-b", command]).exits(0).stdout,
        format!("{rule}\nh[2-3] (2)\n{rule}\n1\n2\n{rule}\nh1\n{rule}\nodd\n")
    );
}

#[test]
fn a_host_cannot_steer_a_terminal() {
    let fleet = Fleet::start(1);
    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(
        &master,
        OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
    );
    let command = r"printf '\033[1A\033[2K\033[31mred\rh2: ok\033]0;\nnext\n'";
    fleet.client(&["exec", "-a", command]).stdout(terminal.unwrap()).output().unwrap();
    let mut shown = Vec::new();
    _ = File::from(master).read_to_end(&mut shown);
    assert_eq!(
        String::from_utf8(shown).unwrap(),
        "h1: \x1b[31mred\r\x1b[0m\x1b[Kh1: h2: ok\x1b[0m\r\nh1: next\r\n"
    );
}

#[test]
fn a_reader_that_leaves_cancels_quietly_whether_or_not_more_is_printed() {
    let fleet = Fleet::start(2);
    for command in ["yes", "echo y; sleep 100"] {
        let mut exec = fleet.client(&["exec", "-a", "-N", command]);
        let mut exec = exec.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(
            BufReader::new(exec.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
            "y"
        );
        let ended = exec.wait_with_output().unwrap();
        assert_eq!((ended.status.code(), ended.stderr), (Some(130), Vec::new()));
        let summary = || Some(fleet.run(&["job", "list", "--json"]).json()[0]["summary"].clone());
        assert_eq!(wait_for("the cancel", || summary().filter(|it| !it.is_null()))["cancelled"], 2);
    }
}

/// Starts a command whose stdout no one reads, and returns once a task is waiting for that.
fn stalled(fleet: &Fleet, mut command: Command) -> Child {
    let client = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_for("a task to wait for its client", || {
        let newest =
            fleet.run(&["job", "list", "--json"]).json().first()?["id"].as_str()?.to_owned();
        let events = fleet.run(&["job", "show", &newest, "--json"]).json();
        let step = events.iter().rev().find_map(|it| it["job"].as_str());
        let shown = fleet.run(&["job", "show", step.unwrap_or(&newest)]).stdout;
        shown.contains("h1: waiting for the job's client to read its output").then_some(())
    });
    client
}

#[track_caller]
fn assert_gives(client: Child, bytes: &[u8]) {
    let ended = client.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&ended.stderr);
    assert!(
        ended.status.success() && ended.stdout == bytes,
        "{} bytes; {stderr}",
        ended.stdout.len()
    );
}

#[test]
fn a_small_or_full_disk_loses_no_output() {
    let mut fleet = Fleet::start(1);
    let Some(disk) = Mount::tmpfs(fleet.path("data1/spool"), "2m") else { return };
    fleet.restart_agent(1, &[]);
    let bytes = fleet.write_source(20 * MIB);
    assert_gives(stalled(&fleet, fleet.client(&["exec", "-a", "-N", "cat ../source"])), &bytes);

    assert!(fs::write(disk.0.join("filler"), &bytes).is_err());
    // The task ends at once, and what its helper writes later waits for the client too.
    let command = "{ head -c 1000000 ../source; } &";
    assert!(
        fleet.client(&["exec", "-a", "-N", command]).output().unwrap().stdout == bytes[..1_000_000]
    );
}

#[test]
fn a_later_step_waits_for_a_client_that_is_still_at_an_earlier_one() {
    let mut fleet = Fleet::start(1);
    fleet.restart_agent(1, &["--spool-size", "40MB"]);
    let bytes = fleet.write_source(45 * MIB);
    let flow = "exec -w h1 'head -c 30000000 ../source'\nexec -w h1 'cat ../source'";
    fs::write(fleet.path("flow"), flow).unwrap();
    let run = stalled(&fleet, fleet.client(&["run", "flow", "--json", "--outdir", "out"]));
    assert!(run.wait_with_output().unwrap().status.success());
    assert!(fs::read(fleet.path("out/2/h1")).unwrap() == bytes);
}

#[test]
fn a_filter_that_outlasts_the_task_gives_all_its_output() {
    let fleet = Fleet::start(1);
    let busy = "perl -e '@lines = <>; $end = time + 2; 1 while time < $end; print @lines'";
    let ended =
        fleet.run(&["exec", "-a", "--argv", "--", "bash", "-c", &format!("echo late > >({busy})")]);
    assert_eq!(ended.exits(0).stdout, "h1: late\n");
    // A daemon that was given its settings by a pipe is not waited for.
    let daemon = "echo settings | perl -e 'sleep 1 while -e q(../master)' &";
    fleet.run(&["exec", "-a", daemon]).exits(0);
}

#[test]
fn a_task_with_no_client_does_not_wait_for_one() {
    let mut fleet = Fleet::start(1);
    fleet.restart_agent(1, &["--spool-size", "4MB"]);
    fleet.run(&["exec", "-a", "--detach", "head -c 9000000 /dev/zero; echo >done"]).exits(0);
    fleet.written(1, "done");
}

#[test]
fn a_full_spool_waits_for_its_reader_and_later_readers_see_the_cut() {
    let mut fleet = Fleet::start(1);
    fleet.restart_agent(1, &["--spool-size", "4MB"]);
    let bytes = fleet.write_source(40 * MIB);
    let exec = stalled(&fleet, fleet.client(&["exec", "-a", "-N", "cat ../source"]));
    // While its reader has stopped, the job delays no other.
    assert_eq!(fleet.run(&["exec", "-a", "echo other"]).exits(0).stdout, "h1: other\n");
    assert_gives(exec, &bytes);

    let id = fleet.run(&["job", "list", "--json"]).json()[1]["id"].as_str().unwrap().to_owned();
    let later = fleet.run(&["job", "output", &id, "--json", "--outdir", "out"]).exits(1);
    let cuts = Vec::from_iter(later.json().into_iter().filter(|event| event["event"] == "cut"));
    let [start, length] = ["offset", "bytes"].map(|key| cuts[0][key].as_u64().unwrap() as usize);
    assert_eq!((cuts.len(), start), (1, 500_000));
    assert!(bytes.len() - length <= 4_000_000);
    assert!(later.output("h1", "stdout") == [&bytes[..start], &bytes[start + length..]].concat());
    assert_says(
        &fs::read_to_string(fleet.path("out/h1.cut")).unwrap(),
        "the host's spool was full",
    );
}

#[test]
fn an_expired_spool_leaves_the_tail_that_the_master_kept() {
    let mut fleet = Fleet::start(1);
    fleet.restart_agent(1, &["--spool-keep", "2"]);
    let id = fleet.run(&["exec", "-a", "--json", "seq 100000"]).exits(0).id();
    let later = wait_for("the spool to expire", || {
        fleet.run(&["exec", "-a", "true"]).exits(0);
        Some(fleet.run(&["job", "watch", &id])).filter(|it| it.stderr.contains("spool has expired"))
    });
    assert!(later.stdout.ends_with("h1: 99999\nh1: 100000\n"));
    assert_says(&later.exits(1).stderr, "some output was cut: h1");
    fleet.run(&["job", "watch", &id, "-S"]).exits(1);
}
