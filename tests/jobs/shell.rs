//! `covey shell`, on a real terminal and on pipes.

use std::fs;

use rustix::process::Signal;

use crate::support::terminal::Terminal;
use crate::support::*;

/// An interactive shell that reads no profile, and has the prompt `ready> `.
const BASH: [&str; 2] = ["--", "PS1='ready> ' exec bash --norc"];

fn open(fleet: &Fleet, host: &str, flags: &[&str]) -> Terminal {
    let terminal = Terminal::spawn(&fleet.client(&[&["shell", host], flags, &BASH].concat()));
    terminal.wait_to_show("ready> ");
    terminal
}

#[test]
fn a_shell_is_a_terminal_whose_output_is_recorded_and_whose_keys_are_not() {
    let fleet = Fleet::start(1);
    let mut terminal = open(&fleet, "h1", &[]);
    assert!(terminal.is_raw());
    terminal.press("echo $TERM $(stty size)\r");
    terminal.wait_to_show("vt220 24 80");
    terminal.press(
        "sh -c 'trap \"stty size\" WINCH; echo slee\"\"ping; while sleep 0.1; do :; done'\r",
    );
    terminal.wait_to_show("sleeping");
    terminal.resize(50, 132);
    terminal.wait_to_show("50 132");
    terminal.press("\x03");
    terminal.wait_to_show("ready> ");
    terminal.press("read -sp 'pass''word:' word; echo got ${#word}\r");
    terminal.wait_to_show("password:");
    terminal.press("hunter2\r");
    terminal.wait_to_show("got 7");
    terminal.press("exit 42\r");
    assert_eq!(terminal.exit_code(), Some(42));
    assert!(!terminal.is_raw());

    assert_eq!(fleet.run(&["job", "list", "--json"]).json()[0]["kind"], "shell");
    let replay = fleet.run(&["job", "replay", "last"]).exits(0);
    assert_eq!((&replay.json()[0]["version"], &replay.json()[0]["width"]), (&2.into(), &80.into()));
    let text = String::from_iter(replay.json()[1..].iter().map(|event| event[2].as_str().unwrap()));
    assert!(text.contains("got 7") && text.contains("132x50"), "{text}");
    assert_nowhere(&fleet, "hunter2", &[]);
}

#[test]
fn the_local_terminal_is_restored_however_the_client_ends() {
    let fleet = Fleet::start(1);
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let mut terminal = open(&fleet, "h1", &[]);
        terminal.press("echo pid=$$.\r");
        terminal.wait_to_show("pid=$$.");
        terminal.wait_to_show("pid=");
        let pid = terminal.wait_to_show(".").replace('.', "");
        signal.map_or_else(|| terminal.press("~."), |signal| terminal.signal(signal));
        assert_ne!(terminal.exit_code(), Some(0));
        wait_for("the terminal's modes", || (!terminal.is_raw()).then_some(()));
        // A client that is killed may yet be a link that has broken, so its shell waits for a minute.
        if signal == Some(Signal::KILL) {
            fleet.run(&["job", "cancel", "last"]).exits(0);
        }
        assert_eq!(fleet.run(&["job", "watch", "last", "--json"]).statuses(), "h1 cancelled");
        assert!(!is_alive(&pid));
    }
}

#[test]
fn a_shell_takes_a_pipe_and_gives_every_byte() {
    let fleet = Fleet::start(1);
    fs::write(fleet.path("script"), "echo $((6 * 7))\n(exit 3)").unwrap();
    let mut piped = fleet.client(&["shell", "h1"]);
    let ended = Process::spawn(piped.stdin(fs::File::open(fleet.path("script")).unwrap())).wait();
    assert_says(&ended.exits(3).stdout, "42");

    let lines = String::from_iter((1..=2_000_000).map(|line| format!("{line}\r\n")));
    let bulk = fleet.run(&["shell", "h1", "--", "seq 2000000"]).exits(0);
    assert!(bulk.stdout == lines);
    assert_says(&bulk.stderr, "the recording has been cut short at 16 MiB");
    fleet.run(&["shell", "h1", "--", "kill -TERM $$"]).exits(143);
}

#[test]
fn a_shell_needs_its_right_obeys_the_policy_and_ends_with_its_user() {
    let mut fleet = Fleet::start(2);
    fleet.add_user("ann", &["--can", "exec", "--hosts", "h*", "--as", "*"]);
    fleet.add_user("bob", &["--can", "shell", "--hosts", "h*", "--as", "*"]);
    fleet.run_as("ann", &["shell", "h1"]).refuses("lacks the right `shell`");
    fleet.run(&["shell", "h*"]).refuses("a shell is on one host");
    fs::write(fleet.path("policy.toml"), "deny = ['reboot']").unwrap();
    fleet.restart_agent(2, &["--policy", fleet.path("policy.toml").to_str().unwrap()]);
    assert_says(
        &fleet.run(&["shell", "h2"]).exits(255).stderr,
        "denied: this host's policy has deny rules",
    );

    assert_says(
        &fleet.run(&["shell", "h1", "-u", "1s", "--", "sleep 60"]).exits(255).stderr,
        "timeout",
    );
    fleet.run(&["shell", "root@h1"]).refuses("-l root");

    let mut terminal = open(&fleet, "h1", &["--profile", "bob.toml"]);
    fleet
        .run(&["user", "grant", "bob", "--replace", "--can", "exec", "--hosts", "h*", "--as", "*"])
        .exits(0);
    terminal.wait_to_show("\x1b[?25h");
    assert_eq!(terminal.exit_code(), Some(255));
    fleet.run(&["user", "grant", "bob", "--can", "shell", "--hosts", "h*", "--as", "*"]).exits(0);
    let mut terminal = open(&fleet, "h1", &["--profile", "bob.toml"]);
    fleet.run(&["user", "revoke", "bob"]).exits(0);
    assert_eq!(terminal.exit_code(), Some(255));
    assert!(!terminal.is_raw());
}

#[test]
fn a_shell_behind_a_relay_outlives_the_master_that_carries_it() {
    let mut fleet = Fleet::start(2);
    fleet.apply_zones("[zone.far]\nrelays = 'h1'\nhosts = 'h2'");
    let mut terminal = open(&fleet, "h2", &[]);
    terminal.press("kept=yes; for line in $(seq 40); do echo line $line; sleep 0.05; done\r");
    terminal.wait_to_show("line 2\r\n");
    fleet.kill_master();
    terminal.press("echo kept: $kept\r");
    fleet.start_master();
    let shown = terminal.wait_to_show("kept: yes");
    assert_eq!(shown.matches("line ").count(), 38, "{shown}");
    terminal.press("exit\r");
    assert_eq!(terminal.exit_code(), Some(0));
}

#[test]
fn exec_points_to_shell_for_a_program_that_wants_a_terminal() {
    let fleet = Fleet::start(1);
    Terminal::spawn(&fleet.client(&["exec", "-w", "h1", "sh"]))
        .wait_to_show("covey shell h1 -- sh");
}
