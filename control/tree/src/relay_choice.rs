//! A host's choice among the relays that have answered it.

use std::time::Duration;

/// This is added to each round trip, so that smaller differences hardly count.
const ROUND_TRIP_FLOOR: Duration = Duration::from_millis(2);
/// How far load may raise or lower a relay's chance.
const MAX_LOAD_FACTOR: f64 = 16.0;
/// With fewer links than this, a difference in load is mostly chance.
const LOAD_FLOOR: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct RelayProbe {
    pub weight: u32,
    pub round_trip: Duration,
    /// The share of packets that were lost.
    pub loss: f64,
    pub load: u32,
}

/// Each relay's chance follows its weight. It falls with the square of its round trip, to a third at
/// 10% loss, and with load beyond its share. `draw` is uniform, from 0 to 1.
pub fn choose(probes: &[RelayProbe], draw: f64) -> Option<usize> {
    let weight = |probe: &RelayProbe| f64::from(probe.weight.max(1));
    let load_per_weight = probes.iter().map(|it| f64::from(it.load)).sum::<f64>()
        / probes.iter().map(weight).sum::<f64>();
    let chance = |probe: &RelayProbe| {
        let room =
            (load_per_weight * weight(probe) + LOAD_FLOOR) / (f64::from(probe.load) + LOAD_FLOOR);
        let distance = (probe.round_trip + ROUND_TRIP_FLOOR).as_secs_f64();
        weight(probe)
            * room.powi(2).clamp(1.0 / MAX_LOAD_FACTOR, MAX_LOAD_FACTOR)
            * (1.0 - probe.loss.min(0.5)).powi(10)
            / distance.powi(2)
    };
    let mut left = draw * probes.iter().map(chance).sum::<f64>();
    let is_drawn = |probe| {
        left -= chance(probe);
        left < 0.0
    };
    probes.iter().position(is_drawn).or(probes.len().checked_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: RelayProbe =
        RelayProbe { weight: 1, round_trip: Duration::from_millis(1), loss: 0.0, load: 0 };

    /// How many of 1,000 hosts choose this relay over a plain one.
    fn share(relay: RelayProbe) -> u32 {
        let mut probes = [relay, PLAIN];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            probes[choose(&probes, random.f64()).unwrap()].load += 1;
        }
        probes[0].load - relay.load
    }

    #[test]
    fn hosts_spread_by_weight_and_shun_a_far_lossy_or_loaded_relay() {
        for (relay, expected) in [
            (PLAIN, 470..530),
            (RelayProbe { weight: 3, ..PLAIN }, 720..780),
            (RelayProbe { round_trip: Duration::from_millis(50), ..PLAIN }, 20..150),
            (RelayProbe { loss: 0.2, ..PLAIN }, 250..400),
            (RelayProbe { load: 1000, ..PLAIN }, 50..250),
        ] {
            assert!(expected.contains(&share(relay)), "{relay:?} got {}", share(relay));
        }
    }
}
