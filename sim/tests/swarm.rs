//! The swarm's behaviour in simulated time, which no load on this machine can change.

use std::time::Duration;

use covey_chunking::Layout;
use covey_sim::push::Broken;
use covey_sim::push::{Border, Defect, Fault, Scenario};

/// 64 MiB to 32 hosts at 50 Mbit/s.
fn scenario(seed: u64, faults: &[Fault]) -> Scenario {
    let layout = Layout::for_size(64 << 20).unwrap();
    Scenario { faults: faults.to_vec(), ..Scenario::flat(seed, layout, 32, 6.25e6) }
}

/// A chain of three zones whose middle border is the slowest, and a quick zone beside them.
fn zoned(cache_slots: usize) -> Scenario {
    let border = |(parent, bytes_per_second)| Border {
        parent,
        bytes_per_second,
        delay: Duration::from_millis(20),
    };
    let borders = [(0, 5e6), (1, 2e6), (2, 4e6), (1, 6e6)].map(border).into();
    Scenario { borders, cache_slots, source_bytes_per_second: 25e6, ..scenario(1, &[]) }
}

/// The last healthy host's time over that of one copy.
fn ratio(scenario: &Scenario) -> f64 {
    let last = scenario.percentile(&scenario.run().unwrap(), 1.0);
    last.unwrap().div_duration_f64(scenario.one_copy())
}

#[test]
fn a_seed_replays_exactly() {
    let faults = [Fault::Lying, Fault::Killed(Duration::from_secs(3))];
    assert_eq!(scenario(1, &faults).run(), scenario(1, &faults).run());
    assert_ne!(scenario(1, &faults).run(), scenario(2, &faults).run());
}

#[test]
fn any_number_of_hosts_takes_about_as_long_as_one() {
    for hosts in [1, 2, 3, 5, 8, 9, 13, 32, 100] {
        let scenario = Scenario { hosts, ..scenario(1, &[]) };
        let (ratio, size) = (ratio(&scenario), scenario.layout.size_bytes());
        assert!((1.0..1.06).contains(&ratio), "{hosts} hosts: {ratio}");
        assert!(scenario.run().unwrap().source_sent_bytes < size + size / 20, "{hosts} hosts");
    }
}

#[test]
fn a_long_link_is_kept_full() {
    for hosts in [1, 16] {
        let layout = Layout::for_size(2 << 30).unwrap();
        let delay = Duration::from_millis(25);
        let ratio = ratio(&Scenario { delay, ..Scenario::flat(1, layout, hosts, 100e6) });
        assert!(ratio < 1.15, "{hosts} hosts: {ratio}");
    }
}

#[test]
fn bad_hosts_do_not_hold_up_the_others() {
    let midway = Duration::from_secs(5);
    for fault in [Fault::Slow(0.1), Fault::Killed(midway), Fault::Stalled(midway), Fault::Lying] {
        for seed in 0..4 {
            let ratio = ratio(&scenario(seed, &[fault; 2]));
            // What the source gave a liar, an eighth of the file, is sent again at the end.
            let limit = if fault == Fault::Lying { 1.4 } else { 1.15 };
            assert!(ratio < limit, "{fault:?}, seed {seed}: {ratio}");
        }
    }
}

#[test]
fn a_payload_crosses_each_border_once_whatever_the_cache_and_flows_on_at_once() {
    for cache_slots in [64, 2048] {
        let scenario = zoned(cache_slots);
        let (ratio, size) = (ratio(&scenario), scenario.layout.size_bytes());
        assert!(ratio < 1.05, "{cache_slots} slots: {ratio}");
        for bytes in scenario.run().unwrap().crossed_bytes {
            assert!((size..size + size / 50).contains(&bytes), "{cache_slots} slots: {bytes}");
        }
    }
}

#[test]
fn no_mix_of_faults_breaks_an_invariant() {
    for seed in 0..400 {
        if let Err(broken) = Scenario::random(seed).run() {
            panic!("{broken}; `covey-sim faults --seed {seed} --seeds 1` replays it");
        }
    }
}

#[test]
fn hosts_that_do_not_verify_are_caught() {
    let defect = Some(Defect::HostsDoNotVerify);
    let run = Scenario { defect, ..scenario(1, &[Fault::Lying]) }.run();
    assert!(matches!(run, Err(Broken::NoUnverifiedByte(_))), "{run:?}");
}

#[test]
fn a_bridge_that_is_never_replaced_is_caught() {
    let outages = vec![(2, Duration::from_secs(1)..Duration::from_secs(2))];
    let mended = Scenario { outages, ..zoned(64) };
    assert!(mended.run().is_ok());
    let run = Scenario { defect: Some(Defect::BridgesAreNotReplaced), ..mended }.run();
    assert_eq!(run, Err(Broken::Completion(1)));
}

#[test]
fn hosts_that_begin_at_random_bring_one_copy_over_each_border() {
    let scenario = Scenario { begin_within: Duration::from_secs(120), ..zoned(1024) };
    let size = scenario.layout.size_bytes();
    assert!(
        scenario.run().unwrap().crossed_bytes.iter().all(|&crossed| crossed < size + size / 10)
    );
}
