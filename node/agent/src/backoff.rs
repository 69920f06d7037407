//! Waits between tries, growing and jittered so that a fleet does not return all at once.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
/// Under a job's default wait of 15 s, so that a job sent just after a master's restart finds them.
const LONGEST: Duration = Duration::from_secs(10);

pub(crate) struct Backoff {
    ceiling: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    pub(crate) fn new() -> Self {
        Self {
            ceiling: FIRST,
            rng: fastrand::Rng::with_seed(u64::from_ne_bytes(covey_link::random())),
        }
    }

    pub(crate) fn next(&mut self) -> Duration {
        let wait = self.ceiling.mul_f64(0.25 + 0.75 * self.rng.f64());
        self.ceiling = (self.ceiling * 2).min(LONGEST);
        wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_a_limit_and_differ_between_hosts() {
        let waits = |seed| {
            let mut backoff = Backoff { ceiling: FIRST, rng: fastrand::Rng::with_seed(seed) };
            [(); 20].map(|()| backoff.next())
        };
        assert!(waits(1)[0] <= FIRST);
        assert!(waits(1)[6..].iter().all(|wait| (LONGEST / 4..=LONGEST).contains(wait)));
        assert!(waits(1).iter().zip(waits(2)).all(|(one, other)| *one != other));
    }
}
