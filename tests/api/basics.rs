//! The API as `curl` sees it, and the ports as a stranger does.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

/// Gives the status and the body. `admin` shows the profile's certificate.
fn curl(fleet: &Fleet, admin: bool, path: &str, body: Option<&str>) -> (u16, String) {
    // The profile holds its certificate and key as PEM, which needs only to be cut out.
    let profile: toml::Table =
        std::fs::read_to_string(fleet.path("master/admin.toml")).unwrap().parse().unwrap();
    let pem = ["certificate", "key"].map(|field| profile[field].as_str().unwrap()).concat();
    std::fs::write(fleet.path("admin.pem"), pem).unwrap();
    let flags = [admin.then_some(["--cert", "admin.pem"]), body.map(|body| ["--json", body])];
    Api { fleet, token: String::new() }
        .ask(path, &Vec::from_iter(flags.into_iter().flatten().flatten()))
}

#[test]
fn curl_can_run_a_job_and_page_through_hosts() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(3);
    let get = |path: &str| curl(&fleet, true, path, None).1;
    let (status, body) =
        curl(&fleet, true, "/v1/jobs", Some(r#"{"kind":"ping","hosts":"h[1-3]"}"#));
    assert_eq!(status, 201);
    let id = serde_json::from_str::<Value>(&body).unwrap()["id"].as_str().unwrap().to_owned();
    assert_eq!(get(&format!("/v1/jobs/{id}/events")).lines().count(), 5);
    assert_eq!(get(&format!("/v1/jobs/{id}/events?after=2")).lines().count(), 3);

    let first: Value = serde_json::from_str(&get("/v1/hosts?limit=2")).unwrap();
    let rest: Value =
        serde_json::from_str(&get(&format!("/v1/hosts?after={}", first["next"].as_str().unwrap())))
            .unwrap();
    let count = |page: &Value| page["items"].as_array().unwrap().len();
    assert_eq!((count(&first), count(&rest), &rest["next"]), (2, 1, &json!(null)));
}

#[test]
fn curl_can_run_a_script_with_input_and_resume_its_output() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(1);
    let post = |path: &str, body: &str| {
        serde_json::from_str::<Value>(&curl(&fleet, true, path, Some(body)).1).unwrap()
    };
    let script = json!({"id": post("/v1/scripts", "tr a-z A-Z")["id"], "name": "up.sh"});
    let job = json!({"kind": "exec", "hosts": "h1", "script": script, "stdin": true, "batch": [1, "10%"]});
    let job = format!("/v1/jobs/{}", post("/v1/jobs", &job.to_string())["id"].as_str().unwrap());
    assert_eq!(
        post(&format!("{job}/input"), "abc"),
        json!({"bytes": 3, "open": true, "whole": false})
    );
    let shown = serde_json::from_str::<Value>(&curl(&fleet, true, &job, None).1).unwrap();
    assert_eq!(shown["input"], json!({"bytes": 3, "open": true, "whole": false}));
    assert_eq!(
        post(&format!("{job}/input?offset=2&end=true"), "cd"),
        json!({"bytes": 4, "open": false, "whole": true})
    );
    assert_says(&curl(&fleet, true, &format!("{job}/events"), None).1, r#""stdout_bytes":4"#);
    assert_says(
        &curl(&fleet, true, &format!("{job}/events?seen=h1:1:0"), None).1,
        r#"{"event":"output","host":"h1","stream":"stdout","text":"BCD","offset":1}"#,
    );
    let foreign = post("/v1/jobs", r#"{"kind":"ping","hosts":"h1","command":"true"}"#);
    assert_eq!(foreign["detail"], "this kind of job takes no command");
}

#[test]
fn every_refusal_is_a_problem_document() {
    if !has_curl() {
        return;
    }
    let fleet = Fleet::start(1);
    assert_eq!(curl(&fleet, false, "/healthz", None), (200, "ok\n".into()));
    let bad_owner = r#"{"kind":"push","all":true,"source":"h1:a","dest":"d/","owner":"a:b:c"}"#;
    for (admin, path, body, status, cause) in [
        (false, "/v1/hosts", None, 401, "certificate"),
        (false, "/v1/tokens", Some("{}"), 401, "certificate"),
        (true, "/v1/nothing", None, 404, "Not Found"),
        (true, "/v1/jobs/0000000000000001", None, 404, "there is no job"),
        (true, "/v1/jobs/7", None, 400, "not a job id"),
        (true, "/v1/jobs", Some(r#"{"kind":"ping","host":"h1"}"#), 422, "unknown field `host`"),
        (true, "/v1/jobs", Some(bad_owner), 400, "is not an owner"),
    ] {
        let (code, text) = curl(&fleet, admin, path, body);
        let problem: Value = serde_json::from_str(&text).unwrap();
        assert_eq!((code, &problem["status"]), (status, &status.into()), "{path}");
        assert_says(problem["detail"].as_str().unwrap(), cause);
    }
}

#[test]
fn garbage_and_silence_are_hung_up_on_and_harm_nothing() {
    let fleet = Fleet::start(1);
    let ports = [fleet.join_address(), fleet.api_address(), fleet.address(1, 7442).to_string()];
    let mut strangers = Vec::new();
    for address in &ports {
        for opening in [&random_bytes(4096)[..], &[]] {
            strangers.push(TcpStream::connect(address).unwrap());
            strangers.last().unwrap().write_all(opening).unwrap();
        }
    }
    fleet.write_source(1);
    fleet.push(&[]).wait().exits(0);
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert_ne!(end, Err(std::io::ErrorKind::WouldBlock), "the connection was kept");
    }
}

#[test]
fn an_http1_connection_outlives_a_body_that_no_handler_reads_or_says_that_it_closes() {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    let fleet = Fleet::start(0);
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(fleet.path("master/ca.pem")).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(covey_pki::tls::crypto_provider());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let name = covey_pki::ANY_MASTER.try_into().unwrap();
    let session = rustls::ClientConnection::new(config.into(), name).unwrap();
    let tcp = TcpStream::connect(fleet.api_address()).unwrap();
    let mut tls = rustls::StreamOwned::new(session, tcp);

    // The body is sent only once the master asks for it, and so is never there early.
    let head = "PATCH /v1/jobs HTTP/1.1\r\nHost: m\r\nContent-Length: 2\r\n";
    write!(tls, "{head}Expect: 100-continue\r\n\r\n").unwrap();
    let mut invitation = [0; 12];
    tls.read_exact(&mut invitation).unwrap();
    assert_eq!(str::from_utf8(&invitation).unwrap(), "HTTP/1.1 100");
    // The last request's body never comes.
    write!(tls, "{{}}GET /healthz HTTP/1.1\r\nHost: m\r\n\r\n{head}\r\n").unwrap();

    let mut rest = Vec::new();
    _ = tls.read_to_end(&mut rest);
    let rest = String::from_utf8(rest).unwrap();
    let responses = rest.split("HTTP/1.1 ").skip(1);
    let seen = Vec::from_iter(responses.map(|it| (&it[..3], it.contains("connection: close"))));
    assert_eq!(seen, [("405", false), ("200", false), ("405", true)], "{rest}");
}
