//! What earlier versions stored still opens, what later ones store is refused, and mixed versions talk.
//!
//! `scripts/fixtures` wrote each folder of `formats/`. None is ever changed: a new format gets a new one.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use covey_base::frame;
use covey_pki::{Identity, SecretKey};
use covey_wire::{Down, GRANT_PURPOSE, Grant, Up};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use crate::support::hostile_relay::{HostileRelay, StolenIdentity, inside};
use crate::support::*;

/// One for each format, with a copy of its folder, and nothing running.
fn stored_fleets() -> Vec<Fleet> {
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats");
    let copy = |name| {
        let fleet = Fleet::empty(&["--keep-jobs", "3650d", "--keep-audit", "3650d"]);
        let copied =
            Command::new("cp").arg("-rT").arg(formats.join(name)).arg(fleet.path("")).status();
        assert!(copied.unwrap().success());
        fleet
    };
    let fleets = Vec::from_iter(names_in(&formats).into_iter().map(copy));
    assert!(!fleets.is_empty());
    fleets
}

fn assert_whole(mut fleet: Fleet) {
    for host in [1, 2] {
        fleet.start_agent(host);
    }
    fleet.wait_until_online(2);
    let text = |args: &[&str]| fleet.run(args).exits(0).stdout;
    assert_eq!(text(&["hosts", "--fold", "@role:web&@web"]), "h[1-2]\n");
    assert_says(&text(&["topology", "show", "--toml"]), "relays = \"spare\"");
    assert_says(&text(&["rules", "show"]), "approve_above = 100");
    text(&["audit", "verify"]);

    let jobs = fleet.run(&["job", "list", "--json"]).exits(0).json();
    let [flow, paused, failed, pull, push] =
        [0, 1, 2, 3, 4].map(|at| jobs[at]["id"].as_str().unwrap());
    for (id, statuses) in
        [(failed, "h1 failed, h2 failed"), (pull, "h1 ok, h2 ok"), (push, "h1 ok, h2 ok")]
    {
        assert_eq!(fleet.run(&["job", "show", id, "--json"]).statuses(), statuses);
    }
    assert_eq!(text(&["job", "output", failed, "-b", "-N"]), "1\n2\n3\n");
    text(&["job", "continue", paused]);
    assert_eq!(text(&["job", "watch", paused, "-b", "-N"]), "script\n");
    assert!(!fleet.workdir(1).join("runs").exists() && fleet.workdir(2).join("runs").exists());

    // After a restore it has two pauses to get past.
    wait_for("the flow", || {
        fleet.run(&["job", "continue", flow]).stderr.contains("not paused").then_some(())
    });
    assert_eq!(text(&["job", "watch", flow]), "h1: kept\nh2: kept\n");
    assert_eq!(
        fleet.run(&["schedule", "show", "yearly", "--json"]).exits(0).json()[0]["tz"],
        "Asia/Shanghai"
    );

    let journals = fleet.run(&["audit", "reconcile", "--json", "--since", "3650d"]).exits(0).json();
    assert_eq!(Vec::from_iter(journals.iter().map(|it| &it["jobs"])), [5, 5]);
    // Her profile names an address of the past.
    let via = fleet.address(1, 7442).to_string();
    fleet.run_as("ada", &["--via", &via, "exec", "-a", "true"]).exits(0);
}

#[test]
fn a_stored_fleet_opens_whole() {
    for mut fleet in stored_fleets() {
        fleet.start_master();
        assert_whole(fleet);
    }
}

#[test]
fn a_stored_backup_restores_whole() {
    for mut fleet in stored_fleets() {
        fs::remove_dir_all(fleet.path("master")).unwrap();
        fleet.start_nth_master(1, &["--restore", "backup"]).wait_until_it_says("agents join at");
        assert_whole(fleet);
    }
}

#[test]
fn a_staging_file_of_format_1_is_resumed() {
    if !needs("root, for whom this staging is named", is_root()) {
        return;
    }
    let fleet = Fleet::start(1);
    let mut bytes = fleet.write_source(4 * MIB);
    let staging = fleet.workdir(1).join(".covey-1b4883f05594bae2.part");
    bytes[3 * MIB..].fill(0);
    fs::create_dir_all(fleet.workdir(1)).and_then(|()| fs::write(&staging, bytes)).unwrap();
    fs::set_permissions(&staging, fs::Permissions::from_mode(0o600)).unwrap();
    let received = fleet.push(&[]).wait().exits(0).results()["h1"]["received_bytes"].as_u64();
    assert!(received.unwrap() < 2 * MIB as u64);
    fleet.assert_holds(1, &random_bytes(4 * MIB));
}

#[test]
fn what_a_newer_version_stored_is_refused_by_name_and_left_alone() {
    let fleet = stored_fleets().remove(0);
    let mut header = Vec::new();
    frame::append(
        &mut header,
        &json!({"Header": {"format": 2, "horizon": "0000000000000000", "epoch": 1}}),
    );
    let checksum = blake3::hash(&header);
    header.extend(&checksum.as_bytes()[..8]);
    let mut restore = fleet.nth_master(2);
    restore.args(["--restore", "backup"]);
    let toml = b"format = 2\nnews = true";
    for (file, bytes, mut command) in [
        ("master/store/member.toml", &toml[..], fleet.master()),
        ("backup", b"covey backup 2\n", restore),
        ("data1/enrolment.toml", toml, fleet.agent(1)),
        ("data2/journal", &header, fleet.agent(2)),
        ("ada.toml", toml, fleet.client(&["status", "--profile", "ada.toml"])),
    ] {
        fs::write(fleet.path(file), bytes).unwrap();
        let ended = Process::spawn(&mut command).wait();
        assert_says(&ended.stderr, file);
        ended.refuses("has format 2, from a newer covey");
        assert_eq!(fs::read(fleet.path(file)).unwrap(), bytes);
    }
}

#[test]
fn a_newer_peer_falls_back_and_its_new_messages_are_ignored() {
    let mut fleet = Fleet::start(1);
    let agreed = |offers: &[&str]| {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(fleet.path("master/ca.pem")).unwrap()).unwrap();
        let builder =
            rustls::ClientConfig::builder_with_provider(covey_pki::tls::crypto_provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = offers.iter().map(|&it| it.into()).collect();
        let mut tls = rustls::ClientConnection::new(
            config.into(),
            "masters.covey.internal".try_into().unwrap(),
        )
        .unwrap();
        tls.complete_io(&mut TcpStream::connect(fleet.join_address()).unwrap())
            .map_err(|it| it.to_string())?;
        Ok::<_, String>(String::from_utf8_lossy(tls.alpn_protocol().unwrap()).into_owned())
    };
    assert_eq!(agreed(&["covey-control/2", "covey-control/1"]).unwrap(), "covey-control/1");
    assert_says(&agreed(&["covey-control/2"]).unwrap_err(), "NoApplicationProtocol");

    fleet.kill_agent(1);
    let host = StolenIdentity::from(&fleet, 1);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut link = host.connect(&fleet, 1).await;
        frame::write(&mut link.stream, &json!({"t": "news", "of": "tomorrow"})).await.unwrap();
        let ping = fleet.spawn(&["ping", "-a"]);
        let job = loop {
            if let Down::Start { job, .. } =
                inside(&frame::read(&mut link.stream, MIB).await.unwrap())
            {
                break job;
            }
        };
        let result = host
            .secret
            .authenticate_up(Up::Result { job, outcome: covey_report::Outcome::ok().into() });
        let mut result: ciborium::Value = frame::decode(&frame::encode(&result)).unwrap();
        result.as_map_mut().unwrap().push(("news".into(), true.into()));
        frame::write(&mut link.stream, &result).await.unwrap();
        ping.wait().exits(0);
    });
}

#[test]
fn a_kind_of_job_that_a_host_does_not_know_fails_there_alone() {
    let error = error_for_a_job_from_a_newer_master(|spec| {
        let at = memchr::memmem::find(spec, b"exec").unwrap();
        spec[at..at + 4].copy_from_slice(b"warp");
    });
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(error, format!("covey {version} on this host does not know this kind of job"));
}

#[test]
fn a_job_that_requires_a_capability_that_a_host_lacks_fails_there_by_that_name() {
    let error = error_for_a_job_from_a_newer_master(|spec| {
        let requires = covey_spec::Capabilities::from_names(["isolation"]);
        *spec = covey_spec::JobSpec { requires, ..frame::decode(spec).unwrap() }.encode();
    });
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(error, format!("covey {version} on this host lacks the capability isolation"));
}

/// Runs a command on two hosts, one of which gets the spec that `edit` makes. Returns that host's error.
fn error_for_a_job_from_a_newer_master(edit: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut fleet = Fleet::start(3);
    fleet.add_master(2, &["--standby"]);
    let member: toml::Table =
        fs::read_to_string(fleet.path("master2/store/member.toml")).unwrap().parse().unwrap();
    let key = SecretKey::from_pem(member["key"].as_str().unwrap()).unwrap();
    let master = Identity::new(key, member["credentials"].clone().try_into().unwrap()).unwrap();
    let rogue = HostileRelay::replace_h1(&mut fleet);

    let exec = fleet.spawn(&["exec", "-w", "h[2-3]", "--json", "true"]);
    let Down::Start { job, mut spec, by_ms, .. } = rogue.intercept() else { panic!() };
    edit(&mut spec);
    let grant =
        Grant::new(covey_base::wall_time(), 1, &spec, &[StolenIdentity::from(&fleet, 2).id]);
    rogue.tell_host(Down::Start {
        job,
        spec,
        grant: master.sign(GRANT_PURPOSE, &grant).into(),
        by_ms,
    });
    let ended = exec.wait().exits(1);
    assert_eq!(ended.statuses(), "h2 failed, h3 ok");
    assert!(ended.json().iter().any(|line| line["host"] == "h2" && line["code"] == "unsupported"));
    ended.error_of("h2").to_owned()
}
