//! Tells a host that has restarted from a second machine with its key, and either from a recording.
//!
//! A newcomer that shows it is alive looks like a restart, and is let in. It is shown to be a copy when
//! one that came before it is alive too, which no process is after its successor has started.

use covey_wire::Incarnation;

const REMEMBERED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloneVerdict {
    Admit,
    /// An earlier incarnation is back, so the one that is online is a copy.
    AdmitOverCopy,
    Copy,
    /// The host must repeat its hello, with this nonce.
    Prove(u64),
    /// The hello was delayed, and a later one has overtaken it.
    Stale,
}

#[derive(Default)]
pub struct CloneDetector {
    /// The incarnation that was admitted last, as of its last hello.
    current: Option<Incarnation>,
    /// The ids of the incarnations that were admitted before that one, oldest first.
    earlier: Vec<u64>,
    copies: Vec<u64>,
    /// The nonce that a newcomer must repeat. It stays until it is used, so that two newcomers that are
    /// asked at once cannot keep each other out.
    nonce: Option<u64>,
}

impl CloneDetector {
    pub fn judge(
        &mut self,
        incarnation: Incarnation,
        random: impl FnOnce() -> u64,
    ) -> CloneVerdict {
        let decision = match self.current {
            None => CloneVerdict::Admit,
            // A copy of a running machine has its memory too.
            Some(it)
                if (it.id, it.hellos) == (incarnation.id, incarnation.hellos)
                    && it != incarnation =>
            {
                return CloneVerdict::Copy;
            }
            Some(it) if it.id == incarnation.id && incarnation.hellos <= it.hellos => {
                return CloneVerdict::Stale;
            }
            Some(it) if it.id == incarnation.id => CloneVerdict::Admit,
            Some(_) if self.nonce.take_if(|nonce| Some(*nonce) == incarnation.nonce).is_none() => {
                return CloneVerdict::Prove(*self.nonce.get_or_insert_with(random));
            }
            Some(_) if self.copies.contains(&incarnation.id) => return CloneVerdict::Copy,
            Some(it) if let Some(at) = self.earlier.iter().position(|&id| id == incarnation.id) => {
                self.copies.extend(self.earlier.drain(at..).skip(1).chain([it.id]));
                CloneVerdict::AdmitOverCopy
            }
            Some(it) => {
                self.earlier.push(it.id);
                CloneVerdict::Admit
            }
        };
        for ids in [&mut self.earlier, &mut self.copies] {
            ids.drain(..ids.len().saturating_sub(REMEMBERED));
        }
        self.current = Some(incarnation);
        decision
    }
}

#[cfg(test)]
mod tests {
    use super::CloneVerdict::*;
    use super::*;

    /// Each is a process, the count of its hellos, and whether it is there to answer for itself.
    #[track_caller]
    fn check<const N: usize>(hellos: [(u64, u32, bool); N], expected: [CloneVerdict; N]) {
        let mut holder = CloneDetector::default();
        let mut clock_ms = 0;
        let judge = |(id, hellos, is_alive)| {
            clock_ms += 1;
            let incarnation = Incarnation {
                id,
                hellos,
                sent_at: covey_types::Timestamp::from_ms(clock_ms),
                nonce: None,
            };
            match holder.judge(incarnation, || 7) {
                Prove(nonce) if is_alive => {
                    holder.judge(Incarnation { nonce: Some(nonce), ..incarnation }, || 7)
                }
                decision => decision,
            }
        };
        assert_eq!(hellos.map(judge), expected);
    }

    #[test]
    fn restarts_and_recordings_are_no_copies() {
        check(
            [
                (1, 2, true),
                (1, 1, false),
                (2, 1, true),
                (1, 3, false),
                (9, 1, false),
                (3, 1, true),
                (3, 2, true),
            ],
            [Admit, Stale, Admit, Prove(7), Prove(7), Admit, Admit],
        );
    }

    #[test]
    fn the_first_holder_keeps_its_place() {
        let alive = |(id, hellos)| (id, hellos, true);
        check(
            [(1, 1), (2, 1), (3, 1), (2, 2), (1, 2), (2, 3), (3, 2), (1, 3)].map(alive),
            [Admit, Admit, Admit, AdmitOverCopy, AdmitOverCopy, Copy, Copy, Admit],
        );
        check([(1, 5), (1, 5), (1, 6)].map(alive), [Admit, Copy, Admit]);
    }
}
