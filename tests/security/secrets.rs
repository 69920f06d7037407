//! Secrets: who gets them, and where they never appear.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "s3cr3t-of-the-job";

#[test]
fn a_secret_reaches_its_tasks_and_is_nowhere_else() {
    let mut fleet = Fleet::start(2);
    fs::write(fleet.path("secret"), format!("{SECRET}\r\n")).unwrap();
    // The secret is printed in two parts, and its start is the last that is printed.
    let command = format!(
        "echo ${{#KEY}} | tee length; printf %.5s $KEY; {HOLD}; echo ${{KEY#?????}}; echo \"<$KEY>\" >&2; printf %.3s $KEY; [ $COVEY_HOST = h1 ] || [ -e ../mended ]"
    );
    let exec =
        fleet.spawn(&["exec", "-a", "--json", "-f", "1", "--secret", "KEY=@secret", &command]);
    assert_eq!(fleet.written(1, "length"), format!("{}\n", SECRET.len()));
    assert_eq!(processes_naming(SECRET), 0);
    // The second host's seal must come from the store.
    fleet.kill_master();
    fleet.start_master();
    fleet.release();
    let ended = exec.wait().exits(1);
    assert_eq!(ended.statuses(), "h1 ok, h2 failed");
    for host in ["h1", "h2"] {
        assert_eq!(
            [ended.output(host, "stdout"), ended.output(host, "stderr")],
            [&b"17\n***\ns3c"[..], b"<***>\n"]
        );
    }
    fs::write(fleet.path("mended"), "").unwrap();
    fleet.run(&["job", "retry", &ended.id()]).refuses("give --secret KEY=@FILE again");
    fleet.run(&["job", "retry", &ended.id(), "--secret", "KEY=@secret"]).exits(0);

    // What comes from stdin must not also go to the hosts as their input.
    let mut piped =
        fleet.client(&["exec", "-w", "h1", "--secret", "KEY=@/dev/stdin", "wc -c; echo $KEY"]);
    let piped = Process::spawn(piped.stdin(fs::File::open(fleet.path("secret")).unwrap()));
    assert_eq!(piped.wait().exits(0).stdout, "h1: 0\nh1: ***\n");
    assert_says(&fleet.audited("submit"), "with the secret KEY");
    assert_nowhere(&fleet, SECRET, &["secret"]);
}

#[test]
fn a_slip_is_named_without_showing_the_secret() {
    // This one goes on a command line, and another test searches all of those for `SECRET`.
    const MISPLACED: &str = "s3cr3t-in-an-argument";
    let fleet = Fleet::start(1);
    for (name, bytes) in [
        ("secret", MISPLACED.as_bytes()),
        ("empty", b"\n"),
        ("binary", b"\xff\x00"),
        ("long", &[b'a'; 40_000]),
    ] {
        fs::write(fleet.path(name), bytes).unwrap();
    }
    let cases: [(&[&str], _); _] = [
        (&["--secret", &format!("KEY={MISPLACED}")], "write --secret NAME=@FILE"),
        (&["--secret", "KEY=@missing"], "cannot read the secret in missing"),
        (&["--secret", "KEY=@empty"], "the secret KEY is empty"),
        (&["--secret", "KEY=@binary"], "it is not text"),
        (&["--secret", "KEY=@long"], "32 KiB"),
        (&["--secret", "A-B=@secret"], "letters, digits and _"),
        (&["--secret", "COVEY_JOB=@secret"], "is set by Covey"),
        (&["--secret", "KEY=@secret", "--env", "KEY=a"], "both as a variable and as a secret"),
    ];
    for (flags, cause) in cases {
        let ended = fleet.run(&[&["exec", "-a"], flags, &["true"]].concat());
        assert!(!ended.stderr.contains(MISPLACED));
        ended.refuses(cause);
    }
    fleet.run(&["push", "-a", "--secret", "KEY=@secret", "empty", "./"]).refuses("takes no secret");
}

#[test]
fn the_master_seals_for_a_plain_caller() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(2);
    let token = fleet.run(&["user", "token", "admin"]).exits(0).stdout;
    let post = |body: Value| {
        fs::write(fleet.path("body"), body.to_string()).unwrap();
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert", "master/ca.pem", "--json", "@body"]);
        curl.args(["-H", "Idempotency-Key: one", "--oauth2-bearer", token.trim()]);
        curl.arg(format!("https://{}/v1/jobs", fleet.api_address())).current_dir(fleet.path(""));
        Process::spawn(&mut curl).wait().exits(0).json().remove(0)
    };
    let job = |secret| json!({"kind": "exec", "all": true, "command": "echo ${#KEY} $KEY", "secrets": {"KEY": secret}, "password": SECRET});
    assert_eq!(post(job(""))["detail"], "the secret KEY is empty");
    let id = post(job(SECRET))["id"].as_str().unwrap().to_owned();
    // The store has not even a hash of the value, so another makes no other job.
    assert_eq!(post(job("another"))["id"], id);
    let watched = fleet.run(&["job", "watch", &id, "--json"]).exits(0);
    assert_eq!(["h1", "h2"].map(|host| watched.output(host, "stdout")), [b"17 ***\n"; 2]);
    assert_nowhere(&fleet, SECRET, &["body"]);
}
