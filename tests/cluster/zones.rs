//! The topology, and relays that come, go and die, on loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;

use crate::support::*;

#[track_caller]
fn apply(fleet: &Fleet, text: &str) -> Ended {
    fs::write(fleet.path("zones.toml"), text).unwrap();
    fleet.run(&["topology", "apply", "zones.toml"])
}

#[track_caller]
fn wait_for_route(fleet: &Fleet, expected: &str) {
    let host = expected.rsplit(' ').next().unwrap();
    wait_for(expected, || {
        let route = fleet.run(&["topology", "route", host, "--json"]).json().remove(0);
        let hops = route["hops"].as_array()?.iter().map(|hop| hop["host"].as_str().unwrap());
        (route["error"].is_null() && Vec::from_iter(hops).join(" ") == expected).then_some(())
    });
}

/// A command on `hosts` that prints before and after it is held.
fn start_held(fleet: &Fleet, hosts: &str) -> Process {
    let command = format!("echo $$ >>runs; seq 20000; {HOLD}; seq 20001 40000");
    let exec = fleet.spawn(&["exec", "-w", hosts, "--json", &command]);
    exec.wait_until_it_says("20000");
    exec
}

#[track_caller]
fn assert_ran_once(fleet: &Fleet, exec: Process, hosts: &[u8]) {
    let ended = exec.wait().exits(0);
    let expected = String::from_iter((1..=40_000).map(|it| format!("{it}\n")));
    for &host in hosts {
        assert!(ended.output(&format!("h{host}"), "stdout") == expected.as_bytes());
        assert_eq!(fleet.written(host, "runs").lines().count(), 1);
    }
}

#[test]
fn a_topology_is_checked_versioned_drawn_and_kept() {
    let mut fleet = Fleet::start(3);
    let zones = "[zone.a]\nrelays = 'h1,spare'\nweights = { h1 = 3 }\n\n[zone.b]\nparent = 'a'\nrelays = 'h2'\nhosts = 'h[3-9]'\n";
    apply(&fleet, &zones.replace("= 'a'", "= 'c'"))
        .refuses("line 6: the parent of b, \"c\", is not a zone");
    let applied = apply(&fleet, zones).exits(0);
    assert_says(&applied.stdout, "+ b: add hosts h[3-9]\n+ b: parent a\nversion 1 is in force\n");
    assert_says(&applied.stderr, "these relays have not enrolled yet: spare");
    assert_eq!(apply(&fleet, zones).exits(0).stdout, "no change from version 1\n");
    apply(&fleet, "")
        .refuses("the file is empty; to remove every zone, apply one that has only [zone.root]");
    fs::write(fleet.path("none.toml"), "[zone.root]").unwrap();
    assert_eq!(
        fleet.run(&["topology", "apply", "--dry-run", "none.toml"]).exits(0).stdout,
        "- a\n- b\nversion 1 stays in force\n"
    );

    wait_for_route(&fleet, "h1 h2 h3");
    fleet.kill_master();
    fleet.start_master();
    wait_for_route(&fleet, "h1 h2 h3");
    assert_eq!(
        fleet.run(&["topology", "show"]).exits(0).stdout,
        "version 1\n\
         root: 0 of 0 online\n\
         └─ a: 1 of 1 online\n   \
            │  relay h1: 1 link, weight 3\n   \
            │  relay spare: NOT ENROLLED\n   \
            └─ b: 2 of 2 online\n         \
                  relay h2: 1 link\n"
    );
    assert_eq!(fleet.run(&["topology", "show", "--toml"]).exits(0).stdout, zones);
    assert_eq!(fleet.run(&["exec", "-w", "h3", "echo $COVEY_ZONE"]).exits(0).stdout, "h3: b\n");
}

#[test]
fn jobs_go_on_while_relays_are_added_drained_nested_and_removed() {
    let fleet = Fleet::start(4);
    let exec = start_held(&fleet, "h[1-4]");
    let bytes = fleet.write_source(2 * MIB);
    let push = fleet.spawn(&["push", "-w", "h[3-4]", "--limit-rate", "300kB/s", "source", "copy"]);
    let zone = |rest: &str| format!("[zone.a]\nhosts = 'h[3-4]'\n{rest}\n");
    for (text, route) in [
        (zone("relays = 'h1'"), "h1 h4"),
        (zone("relays = 'h[1-2]'\nweights = { h1 = 0 }"), "h2 h4"),
        (zone("relays = 'h2'\nparent = 'b'\n[zone.b]\nrelays = 'h1'"), "h1 h2 h4"),
        (zone("relays = 'h1'\nparent = 'b'\n[zone.b]\nrelays = 'h2'"), "h2 h1 h4"),
        ("[zone.root]\nrelays = 'h3'".into(), "h3 h4"),
        ("[zone.root]".into(), "h4"),
    ] {
        apply(&fleet, &text).exits(0);
        wait_for_route(&fleet, route);
    }
    fleet.release();
    assert_ran_once(&fleet, exec, &[1, 2, 3, 4]);
    push.wait().exits(0);
    assert!(fs::read(fleet.workdir(4).join("copy")).unwrap() == bytes);
}

#[test]
fn hosts_leave_a_dead_or_frozen_relay_for_its_sibling_and_come_back() {
    let mut fleet = Fleet::start(3);
    apply(&fleet, "[zone.a]\nrelays = 'h[1-2]'\nhosts = 'h3'\nweights = { h2 = 0 }").exits(0);
    wait_for_route(&fleet, "h1 h3");
    let exec = start_held(&fleet, "h3");
    fleet.kill_agent(1);
    wait_for_route(&fleet, "h2 h3");
    fleet.start_agent(1);
    wait_for_route(&fleet, "h1 h3");
    fleet.agent_process(1).signal(Signal::STOP);
    fleet.release();
    assert_ran_once(&fleet, exec, &[3]);
    wait_for_route(&fleet, "h2 h3");
}

#[test]
fn a_zone_with_no_live_relay_is_unreachable_by_name_and_reports_later() {
    let mut fleet = Fleet::start(3);
    apply(&fleet, "[zone.a]\nrelays = 'h1'\n[zone.b]\nparent = 'a'\nrelays = 'h2'\nhosts = 'h3'")
        .exits(0);
    wait_for_route(&fleet, "h1 h2 h3");
    let exec = start_held(&fleet, "h3");
    fleet.agent_process(1).signal(Signal::KILL);
    fleet.wait_until_online(0);
    fleet.release();
    let broken = "the hop from root to a is broken: none of its relays (h1) is online";
    let ping = fleet.run(&["ping", "-w", "h3", "-t", "0.1", "--json"]).exits(1);
    assert_eq!(ping.statuses(), "h3 unreachable");
    assert_says(&ping.error_of("h3"), broken);
    assert_says(&fleet.run(&["topology", "route", "h3"]).exits(1).stdout, broken);
    fleet.start_agent(1);
    assert_ran_once(&fleet, exec, &[3]);
}

/// A SOCKS5 server for IPv4 addresses, and how many connections it has carried.
fn socks_server(fleet: &Fleet) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind(fleet.address(200, 1080)).unwrap();
    let count = Arc::<AtomicUsize>::default();
    let address = format!("socks5://{}", listener.local_addr().unwrap());
    let counted = count.clone();
    let serve = move |mut client: TcpStream| {
        let mut request = [0; 10];
        client.read_exact(&mut request[..3]).and_then(|()| client.write_all(&[5, 0]))?;
        client.read_exact(&mut request)?;
        let [.., a, b, c, d, high, low] = request;
        let server =
            TcpStream::connect((Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])))?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        counted.fetch_add(1, Ordering::Relaxed);
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            std::thread::spawn(move || {
                std::io::copy(&mut from, &mut to).and(to.shutdown(std::net::Shutdown::Both))
            });
        }
        std::io::Result::Ok(())
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(client)));
    (address, count)
}

#[test]
fn a_border_goes_through_a_socks_proxy_whichever_end_dials() {
    for dial in ["up", "down"] {
        let fleet = Fleet::start(2);
        let (proxy, carried) = socks_server(&fleet);
        apply(&fleet, "[zone.a]\nrelays = 'h1'\ntransport = 'quic'").exits(0);
        let route = || fleet.run(&["topology", "route", "h1"]).stdout;
        wait_for("a direct border", || route().contains("quic").then_some(()));
        apply(
            &fleet,
            &format!("[zone.a]\nrelays = 'h1'\nhosts = 'h2'\ndial = '{dial}'\nproxy = '{proxy}'"),
        )
        .exits(0);
        wait_for("the proxy to be used", || (carried.load(Ordering::Relaxed) > 0).then_some(()));
        wait_for_route(&fleet, "h1 h2");
        let bytes = fleet.write_source(MIB);
        fleet.push(&[]).wait().exits(0);
        fleet.assert_holds(2, &bytes);
        assert!(!route().contains("quic"));
    }
}

#[test]
fn only_a_relay_takes_hosts_and_only_those_of_its_own_zone() {
    let fleet = Fleet::start(2);
    apply(&fleet, "[zone.a]\nrelays = 'h1'\nhosts = 'h3'").exits(0);
    let join = |host, at| {
        let flags = ["--join", &fleet.address(at, 7442).to_string(), "--token", &fleet.token(&[])];
        Process::spawn(fleet.agent(host).env_remove("COVEY_ADVERTISE").args(flags))
    };
    join(3, 2).wait_until_it_says("that agent is not a relay");
    let _agents = [join(3, 1), join(4, 1)];
    wait_for_route(&fleet, "h1 h3");
    wait_for_route(&fleet, "h4");
}

#[test]
fn bridges_carry_any_payload_and_outlive_a_restart_of_the_master() {
    let mut fleet = Fleet::start(5);
    apply(&fleet, "[zone.a]\nrelays = 'h1'\nhosts = 'h2'\n[zone.b]\nrelays = 'h3'\nhosts = 'h4'")
        .exits(0);
    for route in ["h1 h2", "h3 h4"].iter() {
        wait_for_route(&fleet, route);
    }
    // Enough names for the manifest to be pieces of its own.
    fs::create_dir(fleet.path("tree")).unwrap();
    for it in 0..3000 {
        fs::write(fleet.path(&format!("tree/file-{it}")), "a".repeat(it % 3)).unwrap();
    }
    for flags in [&["--dry-run", "--delete", "tree/"][..], &["tree/"], &["tree/file-0"]] {
        fleet.run(&[&["push", "-a"], flags, &["got/"]].concat()).exits(0);
    }
    for host in 1..=5 {
        assert_eq!(names_in(&fleet.workdir(host).join("got")).len(), 3000);
        fs::remove_dir_all(fleet.workdir(host).join("got")).unwrap();
    }

    let (push, bytes) = fleet.push_and_hold(&[]);
    fleet.kill_master();
    fleet.start_master();
    fleet.open_gates();
    push.wait().exits(0);
    for host in 1..=5 {
        fleet.assert_holds(host, &bytes);
    }
}

#[test]
fn a_push_outlives_a_frozen_bridge_and_the_removal_of_a_zone() {
    let fleet = Fleet::start(5);
    let kept = "[zone.a]\nrelays = 'h[1-2]'\nhosts = 'h3'\n";
    let removed = "[zone.b]\nparent = 'a'\nrelays = 'h4'\nhosts = 'h5'";
    apply(&fleet, &format!("{kept}weights = {{ h2 = 0 }}\n{removed}")).exits(0);
    for route in ["h1 h3", "h1 h4 h5"].iter() {
        wait_for_route(&fleet, route);
    }
    apply(&fleet, &format!("{kept}{removed}")).exits(0);
    let bytes = fleet.write_source(8 * MIB);
    for &host in [3, 5].iter() {
        fleet.gate(host).allow(MIB);
    }
    let push = fleet.spawn(&["push", "-w", "h3,h5", "source", "copy"]);
    for &host in [3, 5].iter() {
        fleet.gate(host).wait_until_shut();
    }
    let bridge = (1..=2)
        .map(|it| fleet.agent_process(it))
        .find(|it| it.stderr().contains("bridging"))
        .unwrap();
    bridge.signal(Signal::STOP);
    assert_says(&apply(&fleet, kept).exits(0).stderr, "these hosts change zone");
    fleet.open_gates();
    push.wait().exits(0);
    for &host in [3, 5].iter() {
        fleet.assert_holds(host, &bytes);
    }
}
