//! The swarm's behaviour in simulated time, which no load on this machine can change.

use std::time::Duration;

use covey_chunking::Layout;
use covey_sim::{Fault, Scenario};

/// 64 MiB to 32 hosts at 50 Mbit/s.
fn scenario(seed: u64, faults: &[Fault]) -> Scenario {
    Scenario {
        seed,
        layout: Layout::for_size(64 << 20).unwrap(),
        hosts: 32,
        bytes_per_second: 6.25e6,
        delay: Duration::from_micros(100),
        rack_size: None,
        faults: faults.to_vec(),
    }
}

/// The last healthy host's time over that of one copy.
fn ratio(scenario: &Scenario) -> f64 {
    let last = scenario.percentile(&scenario.run(), 1.0);
    last.unwrap_or_else(|| panic!("never finished: {scenario:?}"))
        .div_duration_f64(scenario.one_copy())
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
        assert!(scenario.run().source_sent_bytes < size + size / 20, "{hosts} hosts");
    }
}

#[test]
fn a_long_link_is_kept_full() {
    for hosts in [1, 16] {
        let layout = Layout::for_size(2 << 30).unwrap();
        let (bytes_per_second, delay) = (100e6, Duration::from_millis(25));
        let ratio = ratio(&Scenario { hosts, layout, bytes_per_second, delay, ..scenario(1, &[]) });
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
fn every_mix_of_faults_ends_with_the_file_on_every_host_that_stays_up() {
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let hosts = rng.u32(1..40);
        let fault = |rng: &mut fastrand::Rng| {
            let at = Duration::from_millis(rng.u64(..1500));
            let all = [
                Fault::Slow(0.05),
                Fault::Killed(at),
                Fault::Stalled(at),
                Fault::Lying,
                Fault::Late(at),
            ];
            all[rng.usize(..all.len())]
        };
        let faults: Vec<_> = (0..rng.u32(..hosts)).map(|_| fault(&mut rng)).collect();
        let size_bytes = [0, 1, 100_000, 4 << 20, 6 << 20][rng.usize(..5)];
        let layout = Layout::for_size(size_bytes).unwrap();
        let finished = Scenario { hosts, layout, ..scenario(seed, &faults) }.run().finished;
        for (host, time) in finished.iter().enumerate() {
            let stays_up = matches!(faults.get(host), None | Some(Fault::Lying | Fault::Late(_)));
            assert!(time.is_some() || !stays_up, "seed {seed}: host {host} never finished");
        }
    }
}
