//! Jobs on a tree of zones, in simulated time.

use std::time::Duration;

use covey_sim::Broken;
use covey_sim::fleet::{Defect, Fault, Scenario};

const RELAY: u32 = 1;
const HOST: u32 = 2;

/// A command of 5 s on one host behind one relay. The fault's times are in milliseconds.
fn check(fault: (u32, Fault, u64, u64), defect: Defect, expected: Broken) {
    let (machine, fault, [from, to]) =
        (fault.0, fault.1, [fault.2, fault.3].map(Duration::from_millis));
    let (task, faults) = (Some(Duration::from_secs(5)), vec![(machine, fault, from..to)]);
    let sound = Scenario { relays_each: 1, task, faults, ..Scenario::flat(1, 1, 1) };
    assert_eq!(sound.run().err(), None);
    assert_eq!(Scenario { defect: Some(defect), ..sound }.run(), Err(expected));
}

#[test]
fn each_invariant_catches_the_flaw_that_breaks_it() {
    check((HOST, Fault::Down, 100, 200), Defect::JournalIsLost, Broken::AtMostOneRun(HOST));
    check(
        (HOST, Fault::Partitioned, 1000, 90_000),
        Defect::MasterRecordsRepeats,
        Broken::ExactlyOneStatus(HOST),
    );
    check((RELAY, Fault::Down, 100, 200), Defect::HostsDoNotRedial, Broken::Completion(HOST));
}

#[test]
fn a_host_that_runs_what_it_has_denied_is_caught() {
    // A grant is repeated to a host that denied it, once that host's clock is right.
    let sound = Scenario::random(12_729);
    assert_eq!(sound.run().err(), None);
    let flawed = Scenario { defect: Some(Defect::DenialsAreForgotten), ..sound };
    assert_eq!(flawed.run(), Err(Broken::TrueStatus(3)));
}

#[test]
fn no_mix_of_faults_breaks_an_invariant() {
    for seed in 0..2000 {
        if let Err(broken) = Scenario::random(seed).run() {
            panic!("{broken}; `covey-sim faults --seed {seed} --seeds 1` replays it");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let runs = || Vec::from_iter((0..20).map(|seed| Scenario::random(seed).run()));
    assert_eq!(runs(), runs());
    assert!(runs().windows(2).any(|pair| pair[0] != pair[1]));
}

#[test]
fn the_masters_idle_traffic_grows_with_zones_and_not_with_hosts() {
    let traffic = |zones, hosts| {
        let scenario = Scenario {
            targets: 1,
            idle: Duration::from_secs(300),
            ..Scenario::flat(1, zones, hosts)
        };
        scenario.run().unwrap().idle_bytes_per_second
    };
    let few = traffic(2, 800);
    assert!((0.9..1.1).contains(&(traffic(2, 4000) / few)));
    assert!((1.8..2.2).contains(&(traffic(4, 1600) / few)));
}
