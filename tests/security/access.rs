//! Users: what they can see and do, their tokens, their quotas, and second persons.

use std::fs;
use std::process::Command;

use crate::support::*;

const ON_H1: [&str; 5] = ["--hosts", "h1", "--as", "*", "--can"];

fn add_on_h1(fleet: &Fleet, name: &str, can: &str, flags: &[&str]) {
    fleet.add_user(name, &[&ON_H1[..], &[can], flags].concat());
}

fn start_curl(fleet: &Fleet, token: &str, method: &str, path: &str) -> Process {
    let body = match path {
        "/v1/jobs" => r#"{"kind":"ping","all":true}"#,
        "/v1/schedules" => r#"{"name":"s","cron":"@daily","job":{"kind":"flow","flow":"ping -a"}}"#,
        _ => "{}",
    };
    let flags = ["-X", method, "--json", body];
    Api { fleet, token: token.into() }.start(path, &flags[..if method == "POST" { 4 } else { 2 }])
}

fn curl(fleet: &Fleet, token: &str, method: &str, path: &str) -> (u16, String) {
    start_curl(fleet, token, method, path).status_and_body()
}

fn token_of(fleet: &Fleet, user: &str, flags: &[&str]) -> String {
    fleet.run(&[&["user", "token", user], flags].concat()).exits(0).stdout.trim().into()
}

#[test]
fn no_route_shows_or_does_anything_for_a_stranger_or_a_new_user() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(1);
    let file = "name = 'secret'\nhosts = 'h1'\ncount = 0\ntask.a.command = 'true'";
    fs::write(fleet.path("w.toml"), file).unwrap();
    fleet.covey("deploy w.toml").exits(0);

    fleet.run(&["group", "set", "secret", "h1"]).exits(0);
    fleet.run(&["user", "add", "boss", "--can", "admin"]).exits(0);
    fleet.write_source(10);
    fleet.run(&["artifact", "put", "secret:1", "source"]).exits(0);
    fleet.run(&["sync", "add", "admin", "-a", "artifact://secret:1", "copy"]).exits(0);
    fleet.run(&["user", "grant", "admin", "--needs-approval"]).exits(0);
    let id = fleet.run(&["exec", "-a", "--detach", "echo secret"]).exits(0).stdout;
    fs::write(fleet.path("flow"), "abort secret").unwrap();
    fleet.run(&["schedule", "add", "admin", "--cron", "@yearly", "flow"]).exits(0);
    fleet.run(&["schedule", "run", "admin"]).exits(1);
    fleet.add_user("new", &[]);
    let token = token_of(&fleet, "new", &[]);
    let changes = fleet.audited("change") + &fleet.audited("user");

    let lists = [
        "/v1/status",
        "/v1/hosts",
        "/v1/hosts/search",
        "/v1/groups",
        "/v1/jobs",
        "/v1/approvals",
        "/v1/users",
        "/v1/rules",
        "/v1/schedules",
        "/v1/alerts",
        "/v1/artifacts",
        "/v1/syncs",
        "/v1/workloads",
        "/v1/discovery",
        "/v1/secrets",
        "/v1/quotas",
        "/v1/stats",
        "/v1/stats/results",
    ];
    for (method, route) in covey_master::routes() {
        let path = route.replace("{id}", id.trim()).replace("{host}", "h1").replace("{*path}", "a");
        let path = path.replace("workloads/{name}", "workloads/secret");
        let path = path
            .replace("groups/{name}", "groups/secret")
            .replace("{name}", "admin")
            .replace("{user}/{priority}", "admin/production");
        let is_about_a_name = ["/versions", "/share"].iter().any(|it| route.ends_with(it));
        let artifact = if is_about_a_name { "secret" } else { "secret:1" };
        let path = path
            .replace("artifacts/{reference}", &format!("artifacts/{artifact}"))
            .replace("{reference}", &id[..12]);
        for token in ["", "coveyapi1_guess"] {
            assert_eq!(curl(&fleet, token, &method, &path).0, 401, "{method} {path}");
        }
        let (status, body) = curl(&fleet, &token, &method, &path);
        let expected = match route {
            "/v1/jobs" | "/v1/schedules" | "/v1/groups" | "/v1/users" | "/v1/rules"
            | "/v1/syncs" | "/v1/workloads" | "/v1/quotas"
                if method == "POST" =>
            {
                403
            }
            // It has no body, and a secret that is not one's own is not there.
            "/v1/secrets/{name}" => {
                if method == "PUT" {
                    415
                } else {
                    404
                }
            }
            _ if lists.contains(&route) => 200,
            "/v1/job-ids/{reference}" => 404,
            _ if ["{id}", "schedules/", "syncs/", "/ticket"]
                .iter()
                .any(|it| route.contains(it)) =>
            {
                404
            }
            _ if route.contains("artifacts/") && method == "GET" && !route.ends_with("/upload") => {
                404
            }
            _ if route.contains("workloads/") && method == "GET" => 404,
            _ => 403,
        };
        assert_eq!(status, expected, "{method} {path}: {body}");
        assert!(
            status != 200
                || ![
                    "h1",
                    "secret",
                    "admin",
                    id.trim(),
                    r#"hosts":1"#,
                    r#""online":1"#,
                    r#"jobs":1"#
                ]
                .iter()
                .any(|it| body.contains(it)),
            "{path}: {body}"
        );
    }
    assert_eq!(fleet.audited("change") + &fleet.audited("user"), changes);
    assert_says(&fleet.run(&["job", "list"]).exits(0).stdout, "awaits approval");
}

#[test]
fn rights_name_hosts_users_and_actions_at_both_ends() {
    let fleet = Fleet::start(3);
    fleet.run(&["hosts", "label", "h2", "role=db"]).exits(0);
    add_on_h1(&fleet, "ada", "exec,push", &[]);
    fleet
        .run(&["user", "grant", "ada", "--hosts", "@role:db", "--as", "nobody", "--can", "exec"])
        .exits(0);
    fleet.write_source(100);
    let ada = |args: &[&str]| fleet.run_as("ada", args);
    assert_eq!(ada(&["ping", "-a", "--json"]).exits(0).statuses(), "h1 ok, h2 ok");
    assert_eq!(ada(&["hosts", "--expand", "h*"]).exits(0).stdout, "h1\nh2\n");
    ada(&["ping", "-w", "h3"]).refuses("unknown host h3");
    ada(&["push", "-w", "h1", "source", "copy"]).exits(0);
    ada(&["exec", "-a", "true"])
        .refuses("ada lacks the right `exec` as the agent's own user on h2");
    ada(&["exec", "-w", "h2", "-l", "root", "true"])
        .refuses("lacks the right `exec` as root on h2");
    ada(&["pull", "-w", "h1", "copy", "got"]).refuses("lacks the right `pull` on h1");
    ada(&["push", "-w", "h1", "h2:/etc/shadow", "copy"]).refuses("lacks the right `pull` on h2");
    ada(&["push", "-w", "h1", "h3:/etc/shadow", "copy"]).refuses("unknown host h3");
    add_on_h1(&fleet, "bob", "pull", &[]);
    fleet.run_as("bob", &["pull", "-a", "copy", "h1:back"]).refuses("lacks the right `push`");

    let id = ada(&["exec", "-w", "h1", "--json", "echo secret"]).exits(0).id();
    for args in [
        &["job", "output", &id][..],
        &["job", "cancel", &id],
        &["ping", "-w", &format!("@job:{id}:ok")],
    ] {
        fleet.run_as("bob", args).refuses("there is no job");
    }
    assert_eq!(fleet.run(&["job", "output", &id]).exits(0).stdout, "h1: secret\n");

    fleet
        .run(&[
            "user",
            "grant",
            "ada",
            "--replace",
            "--hosts",
            "h3",
            "--as",
            "deploy,root",
            "--can",
            "exec",
        ])
        .exits(0);
    let id = ada(&["exec", "-a", "--detach", "true"]).exits(0).stdout;
    assert_says(&fleet.audited("submit"), "ada: on h3, as deploy: exec true");
    assert_says(&ada(&["job", "list"]).exits(0).stdout, id.trim());
    fleet
        .run(&["user", "add", "eve", "--hosts", "127.0.0.0/8", "--as", "*", "--can", "exec"])
        .refuses("a host can claim any IP");
    fleet.run(&["user", "add", "eve", "--can", "exec"]).refuses("needs its hosts");
    fleet
        .run(&["user", "add", "eve", "--out", "ada.toml"])
        .refuses("cannot write the profile ada.toml");
    assert_eq!(fleet.run(&["user", "list", "--json"]).exits(0).json().len(), 3);
}

#[test]
fn revoking_ends_open_streams_and_jobs_and_tokens_expire_and_are_not_stored() {
    if !has_curl() {
        return;
    }
    let mut fleet = Fleet::start(1);
    add_on_h1(&fleet, "ada", "exec", &[]);
    let exec = fleet.spawn_as("ada", &["exec", "-a", "--json", &format!("echo begun; {HOLD}")]);
    exec.wait_until_it_says("begun");
    let id = exec.job_id();
    let token = token_of(&fleet, "ada", &[]);
    let brief = token_of(&fleet, "ada", &["--ttl", "1"]);
    let events = format!("/v1/jobs/{id}/events");
    assert!(!start_curl(&fleet, &brief, "GET", &events).wait().stdout.contains("summary"));
    assert_eq!(curl(&fleet, &brief, "GET", "/v1/status").0, 401);
    assert_eq!(curl(&fleet, &token, "POST", "/v1/users/ada/tokens").0, 403);
    let found = Command::new("grep").args(["-rqF", &token]).arg(fleet.path("master")).status();
    assert_eq!(found.unwrap().code(), Some(1));

    let stream = start_curl(&fleet, &token, "GET", &events);
    stream.wait_until_it_says("begun");
    fleet.run(&["user", "revoke", "ada"]).exits(0);
    assert_says(&stream.wait().stderr, "curl: (");
    assert_says(&exec.wait().stderr, "the user ada has been revoked");
    assert_eq!(
        fleet.run(&["job", "watch", &id, "--json"]).exits(1).error_of("h1"),
        "ada was revoked by admin"
    );
    fleet.run(&["user", "revoke", "admin"]).refuses("admin is the last admin");

    // A new admin.toml shuts out the old one.
    fleet.kill_master();
    fs::rename(fleet.path("master/admin.toml"), fleet.path("old.toml")).unwrap();
    fleet.start_master();
    fleet.run_as("old", &["status"]).refuses("this profile has been replaced");
    fleet.run_as("ada", &["status"]).refuses("has been revoked");
    assert_eq!(curl(&fleet, &token, "GET", "/v1/status").0, 401);
    fleet.run(&["user", "add", "Ada"]).refuses("the user Ada has been revoked");
}

#[test]
fn a_large_job_or_a_marked_user_waits_for_a_second_person() {
    let mut fleet = Fleet::start(2);
    fleet.add_user("ada", &["--hosts", "h*", "--as", "*", "--can", "exec,push,pull,approve"]);
    add_on_h1(&fleet, "bob", "exec,approve", &["--needs-approval"]);
    fs::write(fleet.path("rules.toml"), "approve_above = 1").unwrap();
    fleet.run(&["rules", "apply", "rules.toml"]).exits(0);
    fleet.run_as("ada", &["exec", "-w", "h1", "echo a >file"]).exits(0);
    fleet.run_as("bob", &["ping", "-a"]).exits(0);
    let submit = |user, args: &[&str]| {
        let submitted = fleet
            .run_as(user, &[&args[..1], &["--detach", "-t", "10"], &args[1..]].concat())
            .exits(0);
        assert_says(&submitted.stderr, "waiting for a second person");
        submitted.stdout.trim().to_owned()
    };
    let large = submit("ada", &["push", "-a", "h1:file", "copy"]);
    let marked = submit("bob", &["exec", "-a", "touch ran"]);
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(2);
    fleet.run_as("ada", &["job", "approve", &large]).refuses("needs a second person");
    fleet.run_as("bob", &["job", "approve", &large]).refuses("waits for your approval");
    fleet.run(&["user", "token", "ada"]).refuses("must make their own token");
    assert_says(
        &fleet.run_as("ada", &["job", "pending"]).exits(0).stdout,
        r#"on h1: {"command":"touch ran""#,
    );
    assert!(!fleet.agent_process(1).stderr().contains("sending"));
    assert_eq!(names_in(&fleet.workdir(1)), ["file"]);

    fleet.run(&["job", "approve", &large]).exits(0);
    fleet.run_as("ada", &["job", "approve", &marked]).exits(0);
    for id in [&large, &marked].iter() {
        _ = fleet.run(&["job", "watch", id]).exits(0);
    }
    assert_eq!(names_in(&fleet.workdir(1)), ["copy", "file", "ran"]);

    // One of its hosts is revoked while it waits.
    let ping = ["exec", "-a", "--detach", "--idempotency-key", "once", "true"];
    let waiting = fleet.run_as("ada", &ping).exits(0).stdout;
    fleet.run(&["hosts", "revoke", "h2"]).exits(0);
    fleet.add_user("cy", &["--hosts", "h*", "--can", "approve"]);
    fleet.run_as("cy", &["job", "approve", waiting.trim()]).exits(0);
    assert!(!fleet.run_as("ada", &ping).exits(0).stderr.contains("second person"));

    let stale = fleet.run_as("bob", &["exec", "-a", "--detach", "true"]).exits(0).stdout;
    fleet.run(&["user", "grant", "bob", "--replace"]).exits(0);
    fleet.run(&["job", "approve", stale.trim()]).refuses("nothing with the id");
    assert_says(&fleet.audited("steer"), "held it back: bob lacks the right `exec`");
}

#[test]
fn a_fleet_can_make_its_changes_wait_too() {
    let fleet = Fleet::start(1);
    fs::write(fleet.path("rules.toml"), "approve_changes = true").unwrap();
    fs::write(fleet.path("lax.toml"), "approve_changes = false").unwrap();
    fs::write(fleet.path("zones.toml"), "[zone.a]\nrelays = 'r'").unwrap();
    fleet.run(&["rules", "apply", "rules.toml"]).refuses("needs a second user");
    fleet.add_user("bob", &["--hosts", "*", "--can", "approve"]);
    fleet.run(&["rules", "apply", "rules.toml"]).exits(0);
    fleet.run(&["hosts", "label", "h1", "zone=a"]).refuses("cannot be a label");
    fleet.run(&["group", "set", "web", "h9"]).refuses("h9");
    fleet.run(&["group", "remove", "web"]).refuses("no group named web");
    let changes: [(&[_], &[_], _); 5] = [
        (&["user", "add", "ada", "--can", "audit"], &["user", "list"], "audit"),
        (&["topology", "apply", "zones.toml"], &["topology", "show"], "version 1"),
        (&["hosts", "label", "h1", "role=db"], &["hosts"], "role=db"),
        (&["group", "set", "web", "h1"], &["group", "list"], "web"),
        (&["rules", "apply", "lax.toml"], &["rules", "show"], "false"),
    ];
    for (change, look, sign) in changes {
        let refusal = fleet.run(change).exits(2).stderr;
        let id = refusal.split_once("covey job approve ").unwrap().1.trim();
        fleet.run(&["job", "approve", id]).refuses("needs a second person");
        assert!(!fleet.run(look).exits(0).stdout.contains(sign), "{change:?}");
        fleet.run_as("bob", &["job", "approve", id]).exits(0);
        assert_says(&fleet.run(look).exits(0).stdout, sign);
    }
}

#[test]
fn quotas_cap_running_tasks_and_requests() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(3);
    fleet.add_user("ada", &["--hosts", "h*", "--as", "*", "--can", "exec", "--max-tasks", "2"]);
    fleet
        .run_as("ada", &["exec", "-a", "true"])
        .refuses("ada may run on 2 hosts at once, and this would make 3; give -f 2");
    let id = fleet.run_as("ada", &["exec", "-a", "-f", "2", "--detach", HOLD]).exits(0).stdout;
    fleet.run_as("ada", &["ping", "-w", "h1"]).refuses("wait for a job to end");
    fleet.run_as("ada", &["job", "cancel", id.trim()]).exits(0);
    fleet.run_as("ada", &["job", "watch", id.trim()]).exits(1);

    fleet.run(&["user", "grant", "ada", "--max-rate", "1"]).exits(0);
    let token = token_of(&fleet, "ada", &[]);
    wait_for("a refusal", || (curl(&fleet, &token, "GET", "/v1/status").0 == 429).then_some(()));
    // The command waits its turn.
    fleet.run_as("ada", &["ping", "-w", "h1"]).exits(0);
}

#[test]
fn a_request_that_was_opened_before_its_user_was_revoked_does_nothing() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(0);
    fleet.add_user("eve", &["--can", "admin"]);
    let (token, (body, mut rest)) = (token_of(&fleet, "eve", &[]), std::io::pipe().unwrap());
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "-X",
        "POST",
        "-T",
        "-",
        "-H",
        "Content-Type: application/json",
    ]);
    curl.args(["--oauth2-bearer", &token, "--cacert"]).arg(fleet.path("master/ca.pem"));
    let request =
        Process::spawn(curl.arg(format!("https://{}/v1/tokens", fleet.api_address())).stdin(body));
    wait_for("its headers", || fleet.audited("login").contains("eve").then_some(()));
    let changes = fleet.audited("change");
    fleet.run(&["user", "revoke", "eve"]).exits(0);
    _ = std::io::Write::write_all(&mut rest, b"{}");
    drop(rest);
    assert!(!request.wait().stdout.contains("covey1_"));
    assert_eq!(fleet.audited("change"), changes);
}

#[test]
fn what_waits_can_be_rejected_and_ends_with_its_submitters_rights() {
    let fleet = Fleet::start(2);
    fleet.add_user("ada", &["--hosts", "h*", "--as", "*", "--can", "exec"]);
    let paused = fleet
        .spawn_as("ada", &["exec", "-a", "--json", "--batch", "1", "--pause", "confirm", "true"]);
    paused.wait_until_it_says("paused");
    fleet
        .run(
            &[&["user", "grant", "ada", "--replace", "--needs-approval"], &ON_H1[..], &["exec"]]
                .concat(),
        )
        .exits(0);
    assert_eq!(
        fleet.run(&["job", "watch", "--json", &paused.job_id()]).exits(1).statuses(),
        "h1 ok, h2 skipped"
    );
    fleet.run_as("ada", &["ping", "-w", "h2"]).refuses("unknown host h2");
    assert_says(&fleet.audited("refusal"), "no rights on h2");

    let waiting = fleet.spawn_as("ada", &["exec", "-a", "--json", "--env", "A=b", "touch ran"]);
    fleet.run(&["job", "reject", &waiting.job_id()]).exits(0);
    assert_eq!(waiting.wait().exits(1).error_of("h1"), "rejected by admin");
    assert_says(&fleet.audited("submit"), "ada: on h1, with A=b: exec touch ran");
}
