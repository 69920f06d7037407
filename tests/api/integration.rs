//! What a release platform builds on: files by `curl`, lists, the OpenAPI document, and its own certificate.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::*;

#[test]
fn curl_can_upload_push_pull_and_download_across_a_border() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(3);
    fleet.apply_zones("[zone.a]\nrelays = 'h2'\nhosts = 'h3'");
    let api = fleet.api("admin");
    let bytes = fleet.write_source(3 * MIB);
    let upload = api.json("/v1/files/v1/app", &["-T", "source"]);
    assert_eq!(upload["blake3"], blake3::hash(&bytes).to_string());
    assert_eq!(api.list("/v1/files", "path"), ["v1/app"]);
    let push =
        json!({"kind": "push", "all": true, "on_master": true, "source": "v1/app", "dest": "copy"});
    assert_says(&api.run(&push).1, r#""ok":3"#);
    for host in 1..=3 {
        fleet.assert_holds(host, &bytes);
    }

    let (job, events) =
        api.run(&json!({"kind": "pull", "hosts": "h[1,3]", "on_master": true, "source": "copy"}));
    assert_says(&events, r#""ok":2"#);
    assert_eq!(api.list(&format!("{job}/files"), "path"), ["h1/copy", "h3/copy"]);
    assert_eq!(api.ask(&format!("{job}/files/h3/copy"), &["-o", "back"]).0, 200);
    assert!(fs::read(fleet.path("back")).unwrap() == bytes);
    api.json(&format!("{job}/files"), &["-X", "DELETE"]);
    assert_eq!(api.ask(&format!("{job}/files/h3/copy"), &[]).0, 404);
}

#[test]
fn files_on_the_master_are_their_users_alone_and_lead_nowhere_else() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start_with(1, &["--files-size", "1MB"]);
    fleet.add_user("ada", &["--hosts", "h1", "--as", "*", "--can", "push,pull"]);
    let admin = fleet.api("admin");
    let ada = fleet.api("ada");
    fleet.write_source(100);
    admin.json("/v1/files/secret", &["-T", "source"]);
    assert!(ada.list("/v1/files", "path").is_empty());
    for source in ["secret", "../1/secret", "/etc/passwd", "../../admin.toml"] {
        let push =
            json!({"kind": "push", "all": true, "on_master": true, "source": source, "dest": "x"});
        let (status, body) = ada.ask("/v1/jobs", &["--json", &push.to_string()]);
        assert!([400, 404].contains(&status), "{source}: {body}");
    }
    for path in ["../x", "a/%2e%2e/%2e%2e/x", "%2fx"] {
        assert_eq!(ada.ask(&format!("/v1/files/{path}"), &["-T", "source"]).0, 400, "{path}");
    }

    ada.json("/v1/files/secret", &["-T", "source"]);
    let push = json!({"kind": "push", "all": true, "on_master": true, "source": "secret", "dest": "/proc/x"});
    let job = ada.run(&push).0;
    fleet
        .run(&["job", "retry", job.rsplit('/').next().unwrap()])
        .refuses("ada, who alone can retry it");

    let logs = fleet.workdir(1).join("logs");
    fs::create_dir_all(&logs).unwrap();
    fs::write(logs.join("own"), "own").unwrap();
    std::os::unix::fs::symlink(fleet.path("master/admin.toml"), logs.join("file")).unwrap();
    std::os::unix::fs::symlink(fleet.path("master"), logs.join("folder")).unwrap();
    let (job, _) =
        ada.run(&json!({"kind": "pull", "all": true, "on_master": true, "source": "logs"}));
    assert_eq!(ada.list(&format!("{job}/files"), "path"), ["h1/logs/own"]);
    for path in ["file", "folder/admin.toml"] {
        assert_eq!(ada.ask(&format!("{job}/files/h1/logs/{path}"), &[]).0, 404, "{path}");
    }

    fs::write(logs.join("large"), fleet.write_source(2 * MIB)).unwrap();
    let (status, body) = ada.ask("/v1/files/large", &["-T", "source"]);
    assert!(status >= 400 && body.contains("--files-size"), "{status} {body}");
    let (_, events) =
        ada.run(&json!({"kind": "pull", "all": true, "on_master": true, "source": "logs/large"}));
    assert_says(&events, "the destination has room for");
}

#[test]
fn the_release_script_installs_a_package_and_fails_when_a_host_does() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(2);
    let token = fleet.api("admin").token;
    let release = |install: &str| {
        write_program(&fleet.path("install"), &format!("#!/bin/sh\n{install}"));
        let packed = Command::new("tar")
            .current_dir(fleet.path(""))
            .args(["cf", "app.tar", "install"])
            .status();
        assert!(packed.unwrap().success());
        let mut script = Command::new(in_repository("examples/release.sh"));
        script.current_dir(fleet.path("")).args(["app.tar", "h[1-2]"]).env("no_proxy", "*");
        script.env("API", format!("https://{}", fleet.api_address())).env("TOKEN", &token);
        Process::spawn(script.env("CURL_CA_BUNDLE", "master/ca.pem")).wait()
    };
    release("echo 1 >installed").exits(0);
    assert_eq!(fleet.written(1, "app/installed") + &fleet.written(2, "app/installed"), "1\n1\n");
    assert_says(&release(r#"echo '"ok":true'; exit 3"#).exits(1).stdout, r#""exit_code":3"#);
}

#[test]
fn lists_are_filtered_and_paged_and_a_refusal_names_the_field() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(2);
    let api = fleet.api("admin");
    api.run(&json!({"kind": "ping", "all": true}));
    let (failed, _) = api.run(&json!({"kind": "exec", "all": true, "command": "test -e ../fixed || test $COVEY_HOST = h1"}));
    assert_eq!(api.list("/v1/jobs?state=not_ok", "kind"), ["exec"]);
    assert_eq!(api.list("/v1/jobs?kind=ping&user=admin", "kind"), ["ping"]);
    assert_eq!(api.list("/v1/hosts?search=2&online=true", "host"), ["h2"]);
    for it in ["b", "a", "c"].iter() {
        _ = fleet.run(&["group", "set", it, "h1"]).exits(0);
    }
    assert_eq!(api.json("/v1/groups?limit=2", &[])["next"], "b");
    assert_eq!(api.list("/v1/groups?after=b", "name"), ["c"]);

    fs::write(fleet.path("fixed"), "").unwrap();
    let retried = api.json(&format!("{failed}/retry"), &["--json", "{}"]);
    let events = api.ask(&format!("/v1/jobs/{}/events", retried["id"].as_str().unwrap()), &[]).1;
    assert!(events.contains(r#""host":"h2","status":"ok""#) && !events.contains("h1"), "{events}");

    api.refuses("/v1/jobs?colour=red", &[], 400, "`colour`");
    api.refuses("/v1/status?colour=red", &[], 400, "colour");
    api.refuses("/v1/hosts?limit=many", &[], 400, "limit");
    api.refuses("/v1/jobs", &["--json", r#"{"kind":"ping","all":3}"#], 422, "all: ");
    fs::write(fleet.path("large"), format!(r#"{{"kind":"{}"}}"#, "x".repeat(33 * MIB))).unwrap();
    api.refuses("/v1/jobs", &["--json", "@large"], 413, "limit");
}

#[test]
fn the_committed_openapi_document_is_the_one_that_is_served() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(0);
    let served = Api { fleet: &fleet, token: String::new() }.ask("/openapi.json", &[]).1;
    let path = in_repository("docs/openapi.json");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(&path, &served).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == served,
        "it has drifted; run this with UPDATE_OPENAPI=1"
    );
}

#[test]
fn schemathesis_finds_no_fault() {
    let Some(mut schemathesis) = tool("schemathesis") else { return };
    // The one host refuses all work, so no generated command or path has any effect.
    let mut fleet = Fleet::start(1);
    fs::write(fleet.path("policy.toml"), "run_as = []").unwrap();
    fleet.restart_agent(1, &["--policy", fleet.path("policy.toml").to_str().unwrap()]);
    assert_eq!(fleet.run(&["exec", "-a", "--json", "true"]).exits(1).statuses(), "h1 denied");
    schemathesis
        .current_dir(fleet.path(""))
        .env("no_proxy", "*")
        .env("TOKEN", fleet.api("admin").token);
    schemathesis.arg("--config-file").arg(in_repository("tests/api/schemathesis.toml"));
    schemathesis.args(["run", "--tls-verify", "master/ca.pem"]);
    schemathesis.arg(format!("https://{}/openapi.json", fleet.api_address()));
    let output = schemathesis.output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    fleet.run(&["status"]).exits(0);
}

#[test]
fn the_api_presents_the_operators_certificate_and_profiles_still_work() {
    if !has_curl() {
        return;
    }
    let mut fleet = Fleet::start(1);
    let own = rcgen::generate_simple_self_signed(["covey.example".into()]).unwrap();
    let [certificate, key] = ["own.pem", "own.key"].map(|it| fleet.path(it).display().to_string());
    fs::write(&certificate, own.cert.pem()).unwrap();
    fs::write(&key, rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    fleet.kill_master();
    let flags = ["--api-cert", &certificate, "--api-key", &key];
    Process::spawn(fleet.master().args(flags)).wait().refuses("own.key");

    fs::write(&key, own.signing_key.serialize_pem()).unwrap();
    fleet.start_nth_master(1, &flags).wait_until_it_says("agents join at");
    fleet.run(&["ping", "-a"]).exits(0);
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--cacert", &certificate, "--connect-to"]);
    curl.arg(format!("::{}", fleet.api_address())).arg("https://covey.example/healthz");
    assert_eq!(Process::spawn(&mut curl).wait().exits(0).stdout, "ok\n");
}
