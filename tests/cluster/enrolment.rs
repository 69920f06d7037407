//! Tokens, certificates and data folders.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

#[test]
fn a_token_that_will_not_do_is_refused_with_the_reason() {
    let fleet = Fleet::start(1);
    let other = Fleet::start(0);
    let enrol = |host, flags: &[&str]| Process::spawn(fleet.agent(host).args(flags));
    let spent = fleet.token(&[]);
    let brief = fleet.token(&["--ttl", "1ms"]);
    enrol(2, &["--token", &spent]).wait_until_it_says("connected to the master");
    let mut guessed = fleet.token(&[]);
    guessed.replace_range(guessed.len() - 8.., "AAAAAAAA");

    for (flags, cause) in [
        (&[][..], "not enrolled yet"),
        (&["--token", "secret"], "the token is malformed"),
        (&["--token", &guessed], "the token is not one that this master knows"),
        (&["--token", &spent], "the token is spent"),
        (&["--token", &brief], "the token expired"),
        (&["--token", &other.token(&[])], "has a certificate from another fleet"),
        (&["--token", &fleet.token(&["--names", "web[1-9]"])], "the token is only for web[1-9]"),
        (&["--token", &fleet.token(&[]), "--name", "H1"], "the name h1 is taken"),
        (&["--token", &fleet.token(&[]), "--name", "../x"], "not a valid host name"),
    ] {
        enrol(3, flags).wait().refuses(cause);
    }
    assert_eq!(fleet.run(&["hosts", "--fold", "*"]).stdout, "h[1-2]\n");
}

#[test]
fn a_token_labels_its_hosts_and_is_needed_only_once() {
    let fleet = Fleet::start(0);
    let token = fleet.token(&["--names", "h*", "--label", "role=web"]);
    let start = |token: &str| {
        Process::spawn(fleet.agent(1).args(["--token", token]))
            .wait_until_it_says("connected to the master")
    };
    start(&token);
    start("ignored");
    // A host that died before it saved the master's reply asks again with its key.
    fs::remove_file(fleet.path("data1/enrolment.toml")).unwrap();
    start(&token);

    let hosts = fleet.run(&["hosts", "--json"]).json();
    assert_eq!((hosts.len(), &hosts[0]["labels"]["role"]), (1, &"web".into()));
    for (secret, mode) in
        [("data1/key.pem", 0o600), ("master/admin.toml", 0o600), ("master/store", 0o700)]
    {
        assert_eq!(fleet.path(secret).metadata().unwrap().mode() & 0o777, mode, "{secret}");
    }
}

#[test]
fn a_certificate_from_another_fleet_is_named_as_such() {
    let mut ours = Fleet::start(1);
    let theirs = Fleet::start(1);
    ours.kill_agent(1);
    let stray = Process::spawn(ours.agent(1).args(["--join", &theirs.join_address()]));
    stray.wait_until_it_says("has a certificate from another fleet");

    let profile = fs::read_to_string(ours.path("master/admin.toml")).unwrap();
    fs::write(ours.path("stray.toml"), profile.replace(&ours.api_address(), &theirs.api_address()))
        .unwrap();
    ours.run(&["hosts", "--profile", "stray.toml"]).refuses("has a certificate from another fleet");

    // Trusting their CA does not make our certificate theirs.
    let mut profile: toml::Table =
        fs::read_to_string(ours.path("stray.toml")).unwrap().parse().unwrap();
    profile["ca"] = fs::read_to_string(theirs.path("master/ca.pem")).unwrap().into();
    fs::write(ours.path("stray.toml"), profile.to_string()).unwrap();
    ours.run(&["ping", "-a", "--profile", "stray.toml"]).refuses("another fleet");
    theirs.run(&["ping", "-a"]).exits(0);
}

#[test]
fn a_hosts_certificate_cannot_use_the_api() {
    let fleet = Fleet::start(1);
    let read = |name| fs::read_to_string(fleet.path(name)).unwrap();
    let mut profile: toml::Table = read("master/admin.toml").parse().unwrap();
    profile["certificate"] =
        read("data1/enrolment.toml").parse::<toml::Table>().unwrap()["certificate"].clone();
    profile["key"] = read("data1/key.pem").into();
    fs::write(fleet.path("host.toml"), profile.to_string()).unwrap();
    fleet.run(&["ping", "-a", "--profile", "host.toml"]).refuses("host 1 may not use the API");
}

#[test]
fn a_data_folder_serves_one_daemon() {
    let fleet = Fleet::start(1);
    let master = |fleet: &Fleet| Process::spawn(fleet.master().current_dir(fleet.path(""))).wait();
    master(&fleet).refuses("another covey daemon is using");
    Process::spawn(&mut fleet.agent(1)).wait().refuses("another covey daemon is using");
}

#[test]
fn a_daemons_flags_can_come_from_a_file() {
    let fleet = Fleet::start(0);
    let data = fleet.path("data");
    let join = fleet.join_address();
    let listen = fleet.address(1, 0);
    let token = fleet.token(&[]);
    let config = format!(
        "data = {data:?}\njoin = '{join}'\nlisten = '{listen}'\ntoken = '{token}'\nname = 'filed'\n"
    );
    fs::write(fleet.path("agent.toml"), &config).unwrap();
    let agent = Process::spawn(
        fleet.client(&["agent", "--config", "agent.toml"]).env("COVEY_NAME", "varied"),
    );
    agent.wait_until_it_says("connected to the master");
    assert_eq!(fleet.run(&["hosts", "--expand", "*"]).stdout, "varied\n");

    fs::write(fleet.path("agent.toml"), config + "nmae = 'x'").unwrap();
    fleet.run(&["agent", "--config", "agent.toml"]).refuses("unknown field `nmae`");
}
