//! Certificates that renew themselves, a CA that is replaced, and a clock that is wrong.

use std::fs;
use std::process::Command;

use covey_base::frame;
use covey_link::Link;
use covey_wire::Down;

use crate::support::hostile_relay::StolenIdentity;
use crate::support::*;

/// h2 hangs from the relay h1, and the master dials down to h3.
const ZONES: &str = "[zone.a]\nrelays = 'h1'\nhosts = 'h2'\n[zone.b]\nrelays = 'h3'\ndial = 'down'";

fn arrange(fleet: &Fleet) {
    fs::write(fleet.path("zones.toml"), ZONES).unwrap();
    fleet.run(&["topology", "apply", "zones.toml"]).exits(0);
    fleet.agent_process(2).wait_until_it_says("through h1");
    let has_moved = || fleet.agent_process(3).stderr().matches("connected to").count() > 1;
    wait_for("the master to dial h3", || has_moved().then_some(()));
}

/// From now on it can reach the master only by way of the tree.
fn restart_walled_in(fleet: &mut Fleet, host: u8) {
    let place = fleet.path(&format!("data{host}/place.toml"));
    let nowhere = fleet.address(250, 7440).to_string();
    for path in [place, fleet.path(&format!("data{host}/enrolment.toml"))] {
        let text = fs::read_to_string(&path).unwrap();
        fs::write(path, text.replace(&fleet.join_address(), &nowhere)).unwrap();
    }
    fleet.replace_agent(host, fleet.agent(host).env_remove("COVEY_JOIN"));
}

fn expires_ms(fleet: &Fleet, host: u8) -> u64 {
    StolenIdentity::from(fleet, host).identity.credentials().expires_at.as_ms()
}

fn assert_works(fleet: &Fleet) {
    fleet.write_source(MIB);
    fleet.run(&["push", "-a", "--skip-offline", "source", "{random}"]).exits(0);
    fleet.run(&["exec", "-a", "--skip-offline", "seq 30000"]).exits(0);
}

#[test]
fn certificates_renew_themselves_and_a_host_that_was_off_comes_back_unless_it_is_revoked() {
    let mut fleet = Fleet::start_with(4, &["--certificate-lifetime", "15s"]);
    arrange(&fleet);
    for host in [2, 3, 4] {
        fleet.stop_agent(host);
    }
    fleet.run(&["hosts", "revoke", "h4"]).exits(0);
    let last_ms = [1, 2, 3, 4].map(|host| expires_ms(&fleet, host)).into_iter().max().unwrap();
    wait_for("them to expire", || (covey_base::wall_time().as_ms() > last_ms + 1000).then_some(()));
    assert!(expires_ms(&fleet, 1) > last_ms);

    for host in [2, 3] {
        restart_walled_in(&mut fleet, host);
    }
    fleet.start_agent(4);
    fleet.agent_process(4).wait_until_it_says("it has been revoked");
    assert!(expires_ms(&fleet, 4) <= last_ms);
    fleet.wait_until_online(3);
    assert_works(&fleet);
    let enrolments = fleet.audited("enrol");
    let came_back =
        ["h1", "h2", "h3"].map(|it| enrolments.contains(&format!("host {it}: came back")));
    assert_eq!(came_back, [false, true, true], "{enrolments}");
    assert_eq!(fleet.audited("security"), "");
}

#[test]
fn the_ca_is_replaced_while_work_goes_on_and_those_who_were_away_catch_up() {
    let mut fleet = Fleet::start(4);
    arrange(&fleet);
    fleet.add_user("ada", &["--hosts", "h*", "--as", "*", "--can", "exec"]);
    fleet.add_user("bob", &[]);
    let token = fleet.token(&[]);
    let old = StolenIdentity::from(&fleet, 4);
    fs::copy(fleet.path("master/ca.pem"), fleet.path("old.pem")).unwrap();
    let settled = |fleet: &Fleet| {
        let behind = || fleet.run(&["ca", "show", "--json"]).exits(0).json()[0]["behind"].clone();
        wait_for("every host to renew", || behind().is_null().then_some(()));
    };
    let sessions = |fleet: &Fleet| {
        [1, 2, 3, 4].map(|it| fleet.agent_process(it).stderr().matches("connected to").count())
    };

    fleet.run(&["ca", "retire"]).refuses("there is no old CA");
    let held = fleet
        .spawn_as("ada", &["exec", "-a", "--json", &format!("echo >began; {HOLD}; echo done")]);
    for host in 1..=4 {
        _ = fleet.written(host, "began");
    }
    let before = sessions(&fleet);
    for step in ["rotate", "retire"] {
        fleet.run(&["ca", step]).exits(0);
        assert_works(&fleet);
        settled(&fleet);
        assert_works(&fleet);
    }
    fleet.release();
    assert_eq!(held.wait().exits(0).output("h2", "stdout"), b"done\n");
    assert_eq!(sessions(&fleet), before);
    assert_ne!(StolenIdentity::from(&fleet, 4).secret, old.secret);
    let heard = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut link =
            Link::dial_upstream(&old.identity, &fleet.join_address(), None).await.unwrap();
        frame::read::<Down>(&mut link.stream, MIB).await
    });
    assert_says(&heard.unwrap_err().to_string(), "UnknownCA");

    // Two hosts, a profile, a token and a copy of ca.pem miss the whole of a second rotation.
    for host in [2, 3] {
        fleet.stop_agent(host);
    }
    fleet.wait_until_online(2);
    fleet.run(&["user", "revoke", "bob"]).exits(0);
    fleet.agent_process(4).signal(rustix::process::Signal::STOP);
    fleet.run(&["ca", "rotate"]).exits(0);
    fleet.run(&["ca", "rotate"]).refuses("a rotation is under way");
    fleet.run(&["ca", "retire"]).refuses("4");
    fleet.run(&["ca", "retire", "--force"]).exits(0);
    fleet.agent_process(4).signal(rustix::process::Signal::CONT);
    fleet.kill_master();
    fleet.start_master();
    fleet.wait_until_online(2);
    for host in [2, 3] {
        restart_walled_in(&mut fleet, host);
    }
    let _new =
        Process::spawn(fleet.agent(5).args(["--token", &token]).env_remove("COVEY_ADVERTISE"));
    fleet.wait_until_online(5);
    assert_works(&fleet);
    fleet.run_as("ada", &["exec", "-a", "true"]).exits(0);
    assert_says(&fs::read_to_string(fleet.path("ada.toml")).unwrap(), "edition = 4");
    fleet.run_as("bob", &["status"]).refuses("the user bob has been revoked");
    for ca in ["old.pem", "master/ca.pem"].into_iter().filter(|_| has_curl()) {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(fleet.path(ca));
        Process::spawn(curl.arg(format!("https://{}/healthz", fleet.api_address())))
            .wait()
            .exits(0);
    }
    assert_eq!(fleet.audited("security"), "");
}

#[test]
fn a_skewed_clock_is_named_as_the_cause_and_shown() {
    let Some(library) = faketime() else { return };
    let mut fleet = Fleet::start(2);
    let mut agent = fleet.agent(1);
    agent
        .env("LD_PRELOAD", library)
        .env("FAKETIME", "+1h")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    fleet.replace_agent(1, &mut agent);
    let ended = fleet.run(&["exec", "-a", "--json", "true"]).exits(1);
    assert_eq!(ended.statuses(), "h1 denied, h2 ok");
    assert_says(&ended.error_of("h1"), "by this host's clock; check that clock");
    assert_says(&fleet.audited("security"), "host h1: refused the grant: it expired");
    let skewed = ["hosts", "--where", "clock_skew_seconds>3500", "--json"];
    assert_eq!(
        Vec::from_iter(fleet.run(&skewed).exits(0).json().iter().map(|it| &it["host"])),
        ["h1"]
    );
    assert_says(&fleet.run(&["hosts"]).exits(0).stdout, "online, clock +3");
    // The agent removes the library's shared memory only if it exits by itself.
    fleet.stop_agent_gently(1);
}
