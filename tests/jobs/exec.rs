//! How a command is run: its words, its user, its end and its limits.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

/// What the one host printed.
#[track_caller]
fn printed(fleet: &Fleet, args: &[&str]) -> String {
    fleet.run(&[&["exec", "-w", "h1", "-N"], args].concat()).exits(0).stdout
}

#[track_caller]
fn failure(fleet: &Fleet, args: &[&str]) -> String {
    fleet.run(&[&["exec", "-w", "h1", "--json"], args].concat()).exits(1).error_of("h1")
}

#[test]
fn words_go_to_a_shell_unless_they_are_argv() {
    let fleet = Fleet::start(1);
    assert_eq!(printed(&fleet, &["echo", "-n", "-b", "--json", "$((1+1))"]), "-b --json 2");
    assert_eq!(
        printed(&fleet, &["--argv", "--", "printf", "[%s]", "a  b", "$HOME", ""]),
        "[a  b][$HOME][]"
    );
    let dropped = fleet.run(&["exec", "-a", "echo", "a  b"]).exits(0);
    assert_eq!(dropped.stdout, "h1: a b\n");
    assert_says(&dropped.stderr, "give `exec` --argv");
    assert!(!fleet.run(&["exec", "-a", "echo 'a  b'"]).stderr.contains("warning"));
    fleet.run(&["exec", "-a", " "]).refuses("the command is empty");
    fleet.run(&["exec", "-a", &"x".repeat(110_000)]).refuses("use a script");
    fleet.run(&["exec", "-a", "--env", "=x", "true"]).refuses("is not a variable's name");
}

#[test]
fn a_task_starts_afresh_in_the_folder_that_was_asked_for() {
    let mut fleet = Fleet::start(1);
    fleet.kill_agent(1);
    // An agent started as from a careless shell: with a descriptor open, and a signal ignored.
    let agent = fleet.agent(1);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "trap '' INT; exec \"$@\" 7</dev/null", "sh"]).arg(agent.get_program());
    shell.args(agent.get_args()).envs(agent.get_envs().filter_map(|(k, v)| Some((k, v?))));
    let _agent = Process::spawn(&mut shell);

    let env = printed(&fleet, &["--env", "A=b=c", "--argv", "env"]);
    let names = Vec::from_iter(env.lines().map(|line| line.split('=').next().unwrap())).join(" ");
    assert_eq!(names, "A COVEY_HOST COVEY_IP COVEY_JOB COVEY_ZONE HOME LOGNAME PATH SHELL USER");
    assert_says(&env, &format!("A=b=c\nCOVEY_HOST=h1\nCOVEY_IP={}\n", fleet.address(1, 0).ip()));
    assert_eq!(printed(&fleet, &["--argv", "ls", "/proc/self/fd"]), "0\n1\n2\n3\n");
    assert_says(&failure(&fleet, &["--argv", "sh", "-c", "kill -INT $$"]), "signal 2 (INT)");

    let workdir = fleet.workdir(1).display().to_string();
    assert_eq!(printed(&fleet, &["mkdir h1; pwd"]).trim(), workdir);
    assert_eq!(printed(&fleet, &["--cwd", "{host}", "pwd"]).trim(), format!("{workdir}/h1"));
    assert_says(
        &failure(&fleet, &["--cwd", "/no/such", "true"]),
        "cannot enter the folder /no/such",
    );
}

#[test]
fn exit_codes_and_signals_are_reported_and_grouped_by_cause() {
    let fleet = Fleet::start(4);
    let command = "case $COVEY_HOST in h1) ;; h4) exit 7;; *) exit 3;; esac";
    let ended = fleet.run(&["exec", "-a", command]).exits(1);
    assert_says(
        &ended.stderr,
        "1 ok, 3 failed\n  failed: h[2-3]: exited with code 3\n  failed: h4: exited with code 7\n",
    );
    fleet.run(&["exec", "-a", "-S", command]).exits(7);
    fleet.run(&["exec", "-a", "--ok-codes", "0,3,7", command]).exits(0);
    let killed = fleet.run(&["exec", "-w", "h1", "-S", "--json", "kill -9 0"]).exits(255);
    assert_eq!(killed.error_of("h1"), "killed by signal 9 (KILL)");
}

#[test]
fn a_script_runs_however_it_was_saved() {
    let fleet = Fleet::start(1);
    let ship = |name: &str, bytes: &[u8]| {
        fs::write(fleet.path(name), bytes).unwrap();
        fleet.run(&["exec", "-a", "-N", "-S", "--script", name, "--", "a b", "-c"])
    };
    assert_eq!(ship("a.sh", b"\xef\xbb\xbfprintf '[%s]' \"$@\"\r\n").exits(0).stdout, "[a b][-c]");
    assert_eq!(ship("b", b"#!/usr/bin/env sh\r\nbasename $0\r\n").exits(0).stdout, "b\n");
    let request = b"cat <<E\nGET /\r\nHost: a\r\n\r\nE\n";
    assert_eq!(ship("get.sh", request).exits(0).stdout, "GET /\r\nHost: a\r\n\r\n");
    assert_eq!(ship("c.pl", b"print $ARGV[1];").exits(0).stdout, "-c");
    assert_eq!(ship("d.py", b"import sys\r\nprint(sys.argv[1])").exits(0).stdout, "a b\n");
    let large = [&fs::read("/bin/echo").unwrap()[..], &random_bytes(MIB)].concat();
    assert_eq!(ship("echo", &large).exits(0).stdout, "a b -c\n");
    let place = ship("e.sh", b"echo $0").exits(0).stdout;
    assert!(!std::path::Path::new(place.trim()).parent().unwrap().exists());

    assert_says(
        &ship("f", b"#!/no/ruby\n").exits(255).stderr,
        "cannot run f: this host has no /no/ruby",
    );
    ship("g.txt", b"true").refuses("cannot tell how to run g.txt");
    fleet.run(&["exec", "-a", "--script", "none"]).refuses("cannot read the script none");

    // A 32-bit x86 program that exits with 7. Not every kernel can run one.
    let header =
        [0x464c_457f, 0x0001_0101, 0, 0, 0x0003_0002, 1, 0x0804_8054, 52, 0, 0, 0x0020_0034, 1, 0];
    let segment = [1, 0, 0x0804_8000, 0x0804_8000, 96, 96, 5, 0x1000];
    let mut elf = Vec::from_iter(header.into_iter().chain(segment).flat_map(u32::to_le_bytes));
    elf.extend(b"\xb8\x01\0\0\0\xbb\x07\0\0\0\xcd\x80");
    let old = ship("old", &elf);
    if !old.stderr.contains("this host cannot run 32-bit x86 programs") {
        old.exits(7);
    }
    elf[18] = 22;
    assert_says(
        &ship("other", &elf).exits(255).stderr,
        "this host cannot run 32-bit s390 programs",
    );
}

#[test]
fn a_remote_file_runs_only_if_it_is_an_executable_program() {
    let fleet = Fleet::start(1);
    printed(
        &fleet,
        &["printf '#!/bin/sh\\ntouch ran' >plain; echo 'touch ran' >text; chmod +x text"],
    );
    assert_eq!(failure(&fleet, &["./plain"]), "exited with code 126");
    for (program, cause) in [
        ("./plain", "no execute permission"),
        ("./text", "it is not a program for this host"),
        ("none", "no such program"),
    ] {
        assert_eq!(failure(&fleet, &["--argv", program]), format!("cannot run {program}: {cause}"));
    }
    assert!(!fleet.workdir(1).join("ran").exists());
    assert_says(&failure(&fleet, &["--argv", &"é".repeat(45_000)]), "é: File name too long");
}

#[test]
fn a_task_is_wholly_the_user_that_it_runs_as() {
    if !needs("root", is_root()) {
        return;
    }
    let mut fleet = Fleet::start(1);
    let id = Command::new("id").arg("nobody").output().unwrap().stdout;
    assert_eq!(printed(&fleet, &["-l", "nobody", "id >/dev/stdout"]).as_bytes(), id);
    let status = printed(&fleet, &["-l", "nobody", "echo $USER $HOME; cat /proc/self/status"]);
    for part in
        ["nobody /nonexistent\n", "Uid:\t65534\t65534\t65534\t65534", "CapPrm:\t0000000000000000"]
    {
        assert_says(&status, part);
    }
    fs::write(fleet.path("a.sh"), "whoami").unwrap();
    assert_eq!(printed(&fleet, &["-l", "nobody", "--script", "a.sh"]), "nobody\n");
    assert_eq!(failure(&fleet, &["-l", "no-such", "true"]), "there is no user named no-such");

    fleet.kill_agent(1);
    let copy = fleet.path("covey");
    assert!(
        Command::new("cp").arg(env!("CARGO_BIN_EXE_covey")).arg(&copy).status().unwrap().success()
    );
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    Command::new("chown").args(["-R", "nobody"]).arg(fleet.path("data1")).status().unwrap();
    let _agent =
        Process::spawn(Command::new(copy).args(fleet.agent(1).get_args()).uid(65534).gid(65534));
    assert_eq!(printed(&fleet, &["-l", "nobody", "whoami"]), "nobody\n");
    assert_says(
        &failure(&fleet, &["-l", "root", "true"]),
        "the agent is not root, so it runs only as itself",
    );
    assert_says(&failure(&fleet, &["--memory", "50MB", "touch ran"]), "cannot enforce the limits");
}

#[test]
fn a_limit_or_a_cancel_ends_the_whole_tree_with_term_and_then_kill() {
    let fleet = Fleet::start(1);
    let tree = "(setsid sh -c 'trap \"\" TERM; echo $$ >deaf; exec sleep 100' &); \
                trap 'echo tidied; exit' TERM; sleep 100 & echo $! >child; wait";
    let exec = fleet.spawn(&["exec", "-a", "--json", tree]);
    let pids = ["deaf", "child"].map(|name| fleet.written(1, name));
    fleet.run(&["job", "cancel", &exec.job_id()]).exits(0);
    let exec = exec.wait().exits(1);
    assert_eq!(
        (exec.statuses(), exec.output("h1", "stdout")),
        ("h1 cancelled".into(), b"tidied\n".into())
    );
    assert!(!pids.iter().any(|pid| is_alive(pid)));

    let limited = fleet
        .run(&["exec", "-a", "--json", "-u", "1", "setsid sleep 100 & echo $!; wait"])
        .exits(1);
    assert_eq!(
        (limited.statuses(), limited.error_of("h1")),
        ("h1 timeout".into(), "not done within 1s".into())
    );
    assert!(!is_alive(str::from_utf8(&limited.output("h1", "stdout")).unwrap()));
}

#[test]
fn a_daemon_outlives_its_task_and_the_next_ones_timeout() {
    let fleet = Fleet::start(1);
    let daemon = format!("({HOLD}; head -c 1000000 /dev/zero && echo alive >after) & echo started");
    assert_eq!(printed(&fleet, &[&daemon]), "started\n");
    assert_eq!(failure(&fleet, &["-u", "0.1", "sleep 100"]), "not done within 0.1s");
    fleet.release();
    assert_eq!(fleet.written(1, "after"), "alive\n");
}

#[test]
fn output_that_passes_through_a_helper_is_not_lost_at_the_exit() {
    let fleet = Fleet::start(1);
    let script = "exec > >(sleep 0.02; cat); seq 2";
    assert_eq!(printed(&fleet, &["--argv", "bash", "-c", script]), "1\n2\n");
}

#[test]
fn limits_are_enforced_through_cgroups() {
    let fleet = Fleet::start(1);
    fleet.run(&["exec", "-a", "--memory", "512", "true"]).refuses("at least 1MB");
    fleet.run(&["exec", "-a", "--cpus", "0", "true"]).refuses("from 0.01");
    let probe = fleet.run(&["exec", "-a", "--memory", "1GB", "--cpus", "1", "true"]);
    if !needs("cgroups that it can write", !probe.stderr.contains("cannot enforce")) {
        return;
    }
    let hog = "head -c 200000000 /dev/zero | tail >/dev/null; true";
    assert_eq!(
        failure(&fleet, &["--memory", "32MiB", hog]),
        "out of memory: killed at the limit of 32 MiB"
    );

    let show = "nice; for g in $(grep -o 'covey-task.*' /proc/self/cgroup | sort -u); do \
                find /sys/fs/cgroup -name $g; done >groups; for g in $(cat groups); do \
                cat $g/cpu.cfs_quota_us $g/cpu.shares $g/cpu.max $g/cpu.weight; done; true";
    let shown = printed(&fleet, &["--cpus", "0.5", "--priority", "batch", show]);
    assert!(["19\n50000\n2\n", "19\n50000 100000\n1\n"].contains(&shown.as_str()), "{shown}");
    assert!(!fleet.written(1, "groups").lines().any(|group| std::path::Path::new(group).exists()));
}

#[test]
fn facts_are_listed_and_choose_hosts() {
    let fleet = Fleet::start(2);
    let facts = &fleet.run(&["hosts", "--json"]).json()[0]["facts"];
    assert_eq!(facts["kernel"], printed(&fleet, &["uname -r"]).trim());
    for key in ["cpus", "memory_mb", "memory_free_mb", "disk_mb", "disk_free_mb", "load"] {
        assert!(facts[key].as_str().unwrap().parse::<f64>().is_ok(), "{key}");
    }
    let address = format!("addresses={}", fleet.address(2, 0).ip());
    let chosen = fleet.run(&["exec", "--where", &address, "--where", "memory_mb>1", "echo"]);
    assert_eq!(chosen.exits(0).stdout, "h2: \n");
    fleet.run(&["ping", "--where", "cpus<1"]).refuses("matches no hosts");
    fleet.run(&["ping", "--where", "cpu=1"]).refuses("there is no label or fact named cpu");
    fleet
        .run(&["ping", "-w", "h2x", "-w", "zzz"])
        .refuses("host h2x,zzz; the nearest known name is h2");
    assert_says(&fleet.run(&["hosts", "--facts"]).exits(0).stdout, "disk_free_mb");
}
