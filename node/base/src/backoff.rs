//! Waits between tries, growing and jittered so that a fleet does not return all at once.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);

pub struct Backoff {
    longest: Duration,
    ceiling: Duration,
    rng: fastrand::Rng,
}

impl Backoff {
    /// The longest wait for a host. It is under a job's default wait of 15 s, so that a job sent
    /// just after a master's restart finds its hosts.
    pub const FOR_HOSTS: Duration = Duration::from_secs(10);
    /// The longest wait for a relay. Relays are few, and whole zones wait for them.
    pub const FOR_RELAYS: Duration = Duration::from_secs(2);

    pub fn new(longest: Duration) -> Self {
        Self { longest, ceiling: FIRST, rng: fastrand::Rng::with_seed(crate::random_u64()) }
    }

    pub fn wait(&mut self) -> Duration {
        let wait = self.ceiling.mul_f64(0.25 + 0.75 * self.rng.f64());
        self.ceiling = (self.ceiling * 2).min(self.longest);
        wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Backoff::FOR_HOSTS;

    #[test]
    fn waits_grow_to_a_limit_and_differ_between_hosts() {
        let waits = |seed| {
            let mut backoff =
                Backoff { rng: fastrand::Rng::with_seed(seed), ..Backoff::new(LONGEST) };
            [(); 20].map(|()| backoff.wait())
        };
        assert!(waits(1)[0] <= FIRST);
        assert!(waits(1)[6..].iter().all(|wait| (LONGEST / 4..=LONGEST).contains(wait)));
        assert!(waits(1).iter().zip(waits(2)).all(|(one, other)| *one != other));
    }
}
