//! Tells a host that has restarted from a second machine with its key.
//!
//! A newcomer looks like a restart, and is let in. It is shown to be a copy when the one that it has
//! replaced speaks again, which no process does after its successor has started.

use covey_job::wire::Life;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Admit,
    /// The first holder is back, so the one that is online is a copy.
    AdmitOverCopy,
    Copy,
    /// It was held up, and a later one has overtaken it.
    Stale,
}

#[derive(Default)]
pub struct Holder {
    /// As of its last hello.
    current: Option<Life>,
    /// Its clock at its first hello.
    since_ms: u64,
    replaced: Option<u64>,
    copy: Option<u64>,
}

impl Holder {
    pub fn judge(&mut self, life: Life) -> Verdict {
        let verdict = match self.current {
            _ if self.copy == Some(life.id) => return Verdict::Copy,
            // A copy of a running machine has its memory too.
            Some(it) if (it.id, it.hellos) == (life.id, life.hellos) && it != life => {
                return Verdict::Copy;
            }
            Some(it) if it.id == life.id && life.hellos <= it.hellos => return Verdict::Stale,
            Some(it) if it.id == life.id => Verdict::Admit,
            Some(_) if self.replaced == Some(life.id) && life.clock_ms <= self.since_ms => {
                return Verdict::Stale;
            }
            Some(it) if self.replaced == Some(life.id) => {
                (self.copy, self.replaced) = (Some(it.id), None);
                Verdict::AdmitOverCopy
            }
            last => {
                (self.replaced, self.since_ms) = (last.map(|it| it.id), life.clock_ms);
                Verdict::Admit
            }
        };
        self.current = Some(life);
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// Each is a process, the count of its hellos, and its clock.
    #[track_caller]
    fn check<const N: usize>(hellos: [(u64, u32, u64); N], expected: [Verdict; N]) {
        let mut holder = Holder::default();
        assert_eq!(
            hellos.map(|(id, hellos, clock_ms)| holder.judge(Life { id, hellos, clock_ms })),
            expected
        );
    }

    #[test]
    fn restarts_and_late_hellos_are_no_copies() {
        check(
            [(1, 2, 20), (1, 1, 10), (1, 2, 20), (2, 1, 40), (1, 3, 30), (3, 1, 5)],
            [Admit, Stale, Stale, Admit, Stale, Admit],
        );
    }

    #[test]
    fn the_first_holder_keeps_its_place() {
        check(
            [(1, 1, 10), (2, 1, 20), (1, 2, 30), (2, 2, 40), (1, 3, 50)],
            [Admit, Admit, AdmitOverCopy, Copy, Admit],
        );
        check([(1, 5, 10), (1, 5, 11), (1, 6, 12)], [Admit, Copy, Admit]);
    }
}
