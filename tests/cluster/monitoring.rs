//! Statistics, metrics, alerts and the doctor.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use data_encoding::BASE64;
use ring::hmac;
use serde_json::{Value, json};

use crate::support::*;

const EAGER: &[&str] = &["--alert-after", "1s"];

#[track_caller]
fn wait_for_alert(fleet: &Fleet, kind: &str, is_resolved: bool) -> Value {
    wait_for(kind, || {
        let alerts = fleet.run(&["alerts", "--json"]).exits(0).json();
        alerts.into_iter().find(|it| it["alert"] == kind && it["resolved"].is_null() != is_resolved)
    })
}

#[test]
fn statistics_add_up_by_zone_user_and_kind_and_outlast_a_restart() {
    let mut fleet = Fleet::start(4);
    fleet.apply_zones("[zone.a]\nrelays = 'h3'\nhosts = 'h4'\nrate = '50MB/s'");
    fleet.add_user("ada", &["--hosts", "h*", "--as", "*", "--can", "exec"]);
    let before = fleet.run(&["stats", "--export"]).exits(0).json().len();
    fleet.run_as("ada", &["exec", "-a", "test $COVEY_HOST != h4"]).exits(1);
    fleet.write_source(4 * MIB);
    fleet.push(&[]).wait().exits(0);
    fleet.push(&[]).wait().exits(0);
    let stats =
        |fleet: &Fleet, user| fleet.run_as(user, &["stats", "--json"]).exits(0).json().remove(0);
    let row = |stats: &Value, table: &str, name: &str| {
        stats[table].as_array().unwrap().iter().find(|it| it["name"] == name).cloned()
    };
    let border = wait_for("the border's load", || {
        row(&stats(&fleet, "master/admin"), "borders", "a")
            .filter(|it| it["bytes"].as_u64() >= Some(4 << 20))
    });
    assert_eq!(border["limit"], "rate");
    wait_for("the relay's load", || row(&stats(&fleet, "master/admin"), "relays", "h3"));
    fleet.kill_master();
    fleet.start_master();

    let all = stats(&fleet, "master/admin");
    let own = stats(&fleet, "ada");
    let push = row(&all, "kinds", "push").unwrap();
    let ada = row(&all, "users", "ada").unwrap();
    assert_eq!(
        (&push["jobs"], &push["results"], &push["size_bytes"]),
        (&json!(2), &json!(8), &json!(32 * MIB))
    );
    assert_eq!(push["saved_by_deltas_bytes"], 16 * MIB);
    assert!(
        push["saved_by_swarm_bytes"].as_u64() > Some(0) && push["p99_seconds"].as_f64() > Some(0.0)
    );
    assert_eq!((&ada["success_rate"], &own["total"]["results"]), (&json!(0.75), &json!(4)));
    assert_eq!(row(&own, "zones", "a").unwrap()["statuses"], json!({"ok": 1, "failed": 1}));
    assert_eq!(all["failing_hosts"], json!([{"host": "h4", "failures": 1}]));
    assert_eq!(own["relays"], json!([]));
    assert_eq!(fleet.run(&["stats", "--export"]).exits(0).json().len(), before + 12);
    assert_eq!(fleet.run_as("ada", &["stats", "--export"]).exits(0).json().len(), 4);
    assert_says(&fleet.run_as("ada", &["stats"]).exits(0).stdout, "4, with 75.0% success");
}

#[test]
fn metrics_and_rules_pass_promtool_and_no_label_grows() {
    if !has_curl() || tool("promtool").is_none() {
        return;
    }
    let mut fleet = Fleet::start(1);
    let ports = [fleet.master_address(1, 9440), fleet.address(1, 9442).to_string()];
    fleet.kill_master();
    fleet.start_nth_master(1, &["--metrics", &ports[0]]).wait_until_it_says("agents join at");
    fleet.restart_agent(1, &["--metrics", &ports[1]]);
    let scrape = |port: &String| {
        let mut curl = Command::new("curl");
        Process::spawn(curl.args(["-sS", "--noproxy", "*", &format!("http://{port}/metrics")]))
            .wait()
            .exits(0)
            .stdout
    };
    let series = || ports.each_ref().map(|it| scrape(it).lines().count());
    let before = series();
    let token = fleet.token(&[]);
    let _second = Process::spawn(fleet.agent(2).args(["--token", &token]));
    fleet.wait_until_online(2);
    fleet.run(&["exec", "-a", "false"]).exits(1);
    assert_eq!(series(), before);

    let texts = [scrape(&ports[0]), scrape(&ports[1]), fleet.api("admin").ask("/metrics", &[]).1];
    assert_says(&texts[2], "covey_results_total{kind=\"exec\",status=\"failed\"} 2\n");
    for text in &texts {
        fs::write(fleet.path("scrape"), text).unwrap();
        let scraped = fs::File::open(fleet.path("scrape")).unwrap();
        Process::spawn(tool("promtool").unwrap().args(["check", "metrics"]).stdin(scraped))
            .wait()
            .exits(0);
    }
    let rules = in_repository("examples/prometheus-rules.yml");
    Process::spawn(tool("promtool").unwrap().args(["check", "rules"]).arg(&rules)).wait().exits(0);
    for word in
        fs::read_to_string(rules).unwrap().split(|it: char| it != '_' && !it.is_ascii_lowercase())
    {
        let is_served =
            texts[0].contains(&format!("# TYPE {word} ")) || word.starts_with("covey_api_");
        assert!(
            is_served || !(word.starts_with("covey_") || word.starts_with("process_")),
            "{word}"
        );
    }
}

/// Answers one post with this status, and gives its id and body once its signature has been checked.
fn take_post(listener: &TcpListener, secret: &str, status: u16) -> (String, Value) {
    let mut stream = BufReader::new(wait_for("a post", || listener.accept().ok()).0);
    let lines =
        Vec::from_iter(stream.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
    let header =
        |name: &str| lines.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix(": ")).unwrap();
    let mut body = vec![0; header("content-length").parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    write!(stream.get_mut(), "HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").unwrap();
    let signed =
        [format!("{}.{}.", header("webhook-id"), header("webhook-timestamp")).as_bytes(), &body]
            .concat();
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &signed);
    assert_eq!(header("webhook-signature"), format!("v1,{}", BASE64.encode(tag.as_ref())));
    (header("webhook-id").into(), serde_json::from_slice(&body).unwrap())
}

#[test]
fn an_alert_fires_once_and_resolves_and_its_webhook_is_signed_and_retried() {
    let mut fleet = Fleet::start(1);
    let secret = "a secret of some length";
    let listener = TcpListener::bind(fleet.address(200, 8080)).unwrap();
    listener.set_nonblocking(true).unwrap();
    fs::write(fleet.path("secret"), secret).unwrap();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    let file = fleet.path("secret");
    let restart = |fleet: &mut Fleet| {
        fleet.kill_master();
        let flags =
            [EAGER, &["--webhook", &url, "--webhook-secret", file.to_str().unwrap()]].concat();
        fleet.start_nth_master(1, &flags).wait_until_it_says("agents join at");
    };
    // This machine's own disk may raise an alert too.
    let take = |status| loop {
        let is_ours = |body: &Value| body["data"]["alert"] == "hosts_down";
        let (id, body) = take_post(&listener, secret, status);
        if is_ours(&body) || status != 200 {
            break (id, body);
        }
    };
    fleet.kill_agent(1);
    restart(&mut fleet);
    let (refused, _) = take(500);
    assert_eq!(take(503).0, refused);
    restart(&mut fleet);
    let (_, firing) = take(200);
    assert_eq!(
        (&firing["type"], &firing["data"]["detail"]),
        (&json!("alert.firing"), &json!("offline: h1"))
    );
    assert_says(&fleet.run(&["status"]).exits(0).stdout, "hosts_down, zone root: offline: h1");
    fleet.start_agent(1);
    let (_, resolved) = take(200);
    assert_eq!(
        (&resolved["type"], &resolved["data"]["since"]),
        (&json!("alert.resolved"), &firing["data"]["since"])
    );
}

#[test]
fn failures_refusals_and_a_lost_relay_raise_alerts_that_resolve() {
    if !has_curl() {
        return;
    }
    let mut fleet = Fleet::start_with(3, EAGER);
    fleet.apply_zones("[zone.a]\nrelays = 'h3'");
    let stranger = Api { fleet: &fleet, token: "coveyapi1_guess".into() };
    stranger.start("/v1/jobs?n=[1-40]", &[]).wait().exits(0);
    assert_says(wait_for_alert(&fleet, "refusals", false)["subject"].as_str().unwrap(), "127.");
    fleet.flow("retry 7 every 1ms exec -a false", &[]).exits(1);
    wait_for_alert(&fleet, "failure_rate", false);
    fleet.kill_agent(3);
    assert_eq!(wait_for_alert(&fleet, "relay_down", false)["subject"], "h3");
    fleet.start_agent(3);
    ["relay_down", "failure_rate", "refusals"]
        .iter()
        .for_each(|it| _ = wait_for_alert(&fleet, it, true));
    fleet.add_user("ada", &[]);
    assert_eq!(fleet.run_as("ada", &["alerts", "--json"]).exits(0).stdout, "");
}

#[test]
fn a_lost_master_puts_the_quorum_at_risk() {
    let mut fleet = Fleet::start_with(0, EAGER);
    for number in 2..=3 {
        fleet.add_master(number, &[]);
    }
    fleet.wait_for_voters(3);
    drop(fleet.take_master(3));
    assert_says(
        wait_for_alert(&fleet, "quorum", false)["detail"].as_str().unwrap(),
        "0 more can be lost",
    );
    fleet.start_nth_master(3, &[]);
    wait_for_alert(&fleet, "quorum", true);
}

#[test]
fn a_certificate_near_its_end_raises_an_alert() {
    let mut fleet = Fleet::empty(EAGER);
    let key = rcgen::KeyPair::generate().unwrap();
    let mut own = rcgen::CertificateParams::new(["covey.example".into()]).unwrap();
    own.not_after = (std::time::SystemTime::now() + std::time::Duration::from_secs(86_400)).into();
    let files = ["own.pem", "own.key"].map(|it| fleet.path(it).display().to_string());
    fs::write(&files[0], own.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(&files[1], key.serialize_pem()).unwrap();
    fleet
        .start_nth_master(1, &["--api-cert", &files[0], "--api-key", &files[1]])
        .wait_until_it_says("agents join at");
    assert_eq!(wait_for_alert(&fleet, "certificate", false)["subject"], "the API");
}

#[test]
fn the_doctor_says_what_is_wrong_and_what_to_change() {
    let mut fleet = Fleet::start(1);
    let doctor = |fleet: &Fleet, variables: &[(&str, &str)]| {
        let mut doctor =
            covey(&["doctor", "--json", "--listen", &fleet.address(1, 7442).to_string(), "--data"]);
        Process::spawn(doctor.arg(fleet.path("data1")).envs(variables.iter().copied())).wait()
    };
    let with = |checks: &[Value], status: &str| {
        let found = checks.iter().filter(|it| it["status"] == status);
        Vec::from_iter(found.map(|it| it["check"].as_str().unwrap())).join(", ")
    };
    assert_says(
        &with(&doctor(&fleet, &[]).exits(0).json(), "ok"),
        "reachability, port, clock, certificate, udp",
    );
    fleet.run(&["ping", "-a"]).exits(0);
    assert_eq!(fleet.audited("security"), "");

    if let Some(library) = faketime() {
        let late = [
            ("LD_PRELOAD", library.to_str().unwrap()),
            ("FAKETIME", "+1h"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ];
        let checks = doctor(&fleet, &late).exits(1).json();
        assert_eq!(with(&checks, "failed"), "clock");
        assert_says(checks[2]["advice"].as_str().unwrap(), "NTP");
    }
    fleet.stop_agent(1);
    fleet.kill_master();
    assert_eq!(with(&doctor(&fleet, &[]).exits(1).json(), "failed"), "reachability, port");
}
