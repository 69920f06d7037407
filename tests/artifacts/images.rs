//! Container images, with Debian's `skopeo` and `docker-registry`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::received_bytes;
use crate::support::*;

/// `ann`, with the password `secret`, as `htpasswd -B` writes it and as `docker login` does.
const HTPASSWD: &str = "ann:$2y$05$coveycoveycoveycoveycesXcGmCTr5t4Nex/aOHAIsP6RrHy3ZLm";
const LOGIN: &str = "YW5uOnNlY3JldA==";

fn add_blob(layout: &Path, kind: &str, bytes: &[u8]) -> Value {
    let hex =
        data_encoding::HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    fs::write(layout.join("blobs/sha256").join(&hex), bytes).unwrap();
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hex}"), "size": bytes.len()})
}

/// Writes an index of two platforms, and returns its digest and that of each one's layer.
fn write_layout(layout: &Path) -> (String, Vec<String>) {
    let add_json = |kind, mut value: Value| {
        value["schemaVersion"] = 2.into();
        value["mediaType"] = format!("application/vnd.oci.image.{kind}").into();
        add_blob(layout, kind, value.to_string().as_bytes())
    };
    let digest_of = |blob: &Value| blob["digest"].as_str().unwrap().to_owned();
    let mut layers = Vec::new();
    let images = ["amd64", "arm64"].map(|architecture| {
        let layer =
            add_blob(layout, "layer.v1.tar", &[random_bytes(MIB), architecture.into()].concat());
        layers.push(digest_of(&layer));
        let platform = json!({"os": "linux", "architecture": architecture});
        let config = add_blob(layout, "config.v1+json", platform.to_string().as_bytes());
        let mut image = add_json("manifest.v1+json", json!({"config": config, "layers": [layer]}));
        image["platform"] = platform;
        image
    });
    let index = add_json("index.v1+json", json!({"manifests": images}));
    fs::write(
        layout.join("index.json"),
        json!({"schemaVersion": 2, "manifests": [index]}).to_string(),
    )
    .unwrap();
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    (digest_of(&index), layers)
}

fn skopeo(fleet: &Fleet, words: &str) -> Ended {
    let mut command = Command::new("skopeo");
    command.current_dir(fleet.path("")).env("NO_PROXY", "*").arg("--insecure-policy");
    Process::spawn(command.args(words.split(' '))).wait()
}

#[test]
fn an_image_goes_from_a_private_registry_to_the_hosts_that_it_is_shared_with() {
    let (Some(mut server), Some(_), true) = (tool("docker-registry"), tool("skopeo"), has_curl())
    else {
        return;
    };
    let mut fleet = Fleet::start(2);
    let [upstream, first, second] =
        [9, 1, 2].map(|machine| fleet.address(machine, 5000).to_string());
    fleet.restart_agent(1, &["--registry", &first]);
    fleet.restart_agent(2, &["--registry", &second]);
    let (digest, layers) = write_layout(&fleet.path("layout"));

    let auth = json!({"htpasswd": {"realm": "test", "path": "htpasswd"}});
    let config = json!({"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": upstream}, "auth": auth});
    fs::write(fleet.path("registry.yml"), config.to_string()).unwrap();
    fs::write(fleet.path("htpasswd"), HTPASSWD).unwrap();
    let _server =
        Process::spawn(server.current_dir(fleet.path("")).args(["serve", "registry.yml"]));
    wait_for("the registry", || TcpStream::connect(&upstream).ok());
    skopeo(&fleet, &format!("copy --all --preserve-digests --dest-tls-verify=false --dest-creds ann:secret oci:layout docker://{upstream}/team/app:1")).exits(0);
    let put = |version: &str, flags: &[&str]| {
        let mut command = fleet.client(&[
            "artifact",
            "put",
            &format!("team/app:{version}"),
            &format!("docker://{upstream}/team/app:1"),
        ]);
        Process::spawn(command.args(flags).env("DOCKER_CONFIG", fleet.path(""))).wait()
    };
    put("1", &[]).refuses("docker login");
    fs::write(
        fleet.path("config.json"),
        json!({"auths": {&upstream: {"auth": LOGIN}}}).to_string(),
    )
    .unwrap();
    put("1", &[]).exits(0);
    put("arm", &["--platform", "linux/s390x"]).refuses("no image for linux/s390x");
    put("arm", &["--platform", "linux/arm64"]).exits(0);
    skopeo(&fleet, "copy --override-arch amd64 oci:layout oci:single").exits(0);
    fleet
        .covey("artifact put team/app:one oci:single --platform linux/arm64")
        .refuses("no image for linux/arm64");
    fleet.covey("artifact put team/app:1 oci:layout").exits(0);
    fleet.covey("artifact tag team/app:1 stable").exits(0);
    fleet.covey("artifact share team/app --hosts h1").exits(0);

    let pull = |from: &str| {
        skopeo(
            &fleet,
            &format!(
                "copy --all --preserve-digests --src-tls-verify=false docker://{from} oci:pulled"
            ),
        )
    };
    pull(&format!("{first}/team/app:stable")).exits(0);
    assert_eq!(
        names_in(&fleet.path("pulled/blobs/sha256")),
        names_in(&fleet.path("layout/blobs/sha256"))
    );
    pull(&format!("{first}/team/app@{digest}")).exits(0);
    assert_says(
        &skopeo(&fleet, &format!("list-tags --tls-verify=false docker://{first}/team/app"))
            .exits(0)
            .stdout,
        "stable",
    );
    let curl = |registry: &str, path: &str, flags: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-w", "%{http_code}", "-o"])
            .arg(fleet.path("body"))
            .args(flags);
        Process::spawn(curl.arg(format!("http://{registry}/v2/team/app/{path}")))
            .status_and_body()
            .0
    };
    let blob = format!("blobs/{}", layers[0]);
    assert_eq!(curl(&first, &blob, &["-r", "300000-300009"]), 206);
    let layer = fs::read(fleet.path("layout").join(blob.replace(':', "/"))).unwrap();
    assert_eq!(fs::read(fleet.path("body")).unwrap(), layer[300_000..300_010]);
    assert_eq!(
        [
            curl(&first, "manifests/2", &[]),
            curl(&second, "manifests/1", &[]),
            curl(&second, &blob, &[])
        ],
        [404; 3]
    );
    assert_eq!(curl(&first, "blobs/uploads/", &["-XPOST"]), 405);
}

#[test]
fn an_image_with_a_wrong_blob_is_refused_and_a_registry_stays_on_loopback() {
    let fleet = Fleet::start(0);
    let (_, layers) = write_layout(&fleet.path("layout"));
    fs::write(
        fleet.path("layout/blobs").join(layers[1].replace(':', "/")),
        random_bytes(MIB + "arm64".len()),
    )
    .unwrap();
    assert_says(
        &fleet.covey("artifact put app:1 oci:layout --json").exits(1).error_of("master"),
        "does not match its digest",
    );
    Process::spawn(fleet.agent(1).args(["--registry", "0.0.0.0:5000"]))
        .wait()
        .refuses("must be a loopback address");
}

/// Gives every request the same answer, and returns the lines of those that have come.
fn answer_always(listener: TcpListener, head: String) -> std::sync::mpsc::Receiver<String> {
    let (sender, lines) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let mut request = BufReader::new(&socket);
            // A client tries TLS first.
            if request.fill_buf().is_ok_and(|it| it.starts_with(b"GET")) {
                let lines = request.lines().map_while(Result::ok).take_while(|it| !it.is_empty());
                lines.for_each(|line| _ = sender.send(line));
                _ = write!(
                    socket,
                    "HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                );
            }
        }
    });
    lines
}

#[test]
fn a_server_that_the_registry_redirects_to_gets_no_credentials() {
    let fleet = Fleet::start(0);
    let [registry, other] = [8, 9].map(|machine| fleet.address(machine, 5000));
    let serve = |address, head| answer_always(TcpListener::bind(address).unwrap(), head);
    serve(registry, format!("307 Moved\r\nLocation: http://{other}/blob"));
    let lines =
        serve(other, format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{other}/token\""));
    let config = json!({"auths": {registry.to_string(): {"auth": LOGIN}}});
    fs::write(fleet.path("config.json"), config.to_string()).unwrap();
    let mut put =
        fleet.client(&["artifact", "put", "app:1", &format!("docker://{registry}/app:1")]);
    Process::spawn(put.env("DOCKER_CONFIG", fleet.path(""))).wait().refuses("401");
    let lines = String::from_iter(lines.try_iter());
    assert!(lines.contains("/blob") && !lines.contains(LOGIN), "{lines}");
}

#[test]
fn an_image_that_is_larger_than_the_cache_stays_between_requests() {
    let (Some(_), mut fleet) = (tool("skopeo"), Fleet::start(1)) else { return };
    let registry = fleet.address(1, 5000).to_string();
    fleet.restart_agent(1, &["--registry", &registry, "--cache-size", "1KB"]);
    write_layout(&fleet.path("layout"));
    fleet.covey("artifact put app:1 oci:layout").exits(0);
    fleet.covey("artifact share app --hosts h1").exits(0);
    skopeo(
        &fleet,
        &format!("copy --all --src-tls-verify=false docker://{registry}/app:1 oci:pulled"),
    )
    .exits(0);
    assert_eq!(
        received_bytes(&fleet.covey("push -a --json artifact://app:1 copy").exits(0), "h1"),
        0
    );
}
