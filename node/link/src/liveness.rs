//! Tells a TCP peer that is gone from one that has only stopped reading.
//!
//! `TCP_USER_TIMEOUT` cannot tell them apart: it also ends a connection whose receive window stays
//! shut. The kernel of a paused reader still answers window probes, so only a peer that answers
//! nothing counts as gone.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::os;

pub(crate) const DEAD_AFTER: Duration = Duration::from_secs(30);
const CHECK_EVERY: Duration = Duration::from_secs(5);
const MAX_UNANSWERED_PROBES: u8 = 3;

/// What the kernel knows of a peer's answers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Acknowledgements {
    pub(crate) since_last_heard: Duration,
    /// Whether data has been sent, or sent again, since the peer was last heard.
    pub(crate) awaits_answer: bool,
    /// Keep-alive and window probes, since the last answer.
    pub(crate) unanswered_probes: u8,
}

/// Checks on the peer while a task waits to read, or to write. Each direction needs its own, since
/// they may be different tasks.
#[derive(Default)]
pub(crate) struct PeerCheck {
    timer: Option<Pin<Box<Sleep>>>,
    /// What the last check found.
    previous: Acknowledgements,
}

impl PeerCheck {
    /// Fails if the peer is gone, and else has the task woken for the next check.
    pub(crate) fn poll(&mut self, tcp: &TcpStream, cx: &mut Context) -> io::Result<()> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(CHECK_EVERY)));
        while timer.as_mut().poll(cx).is_ready() {
            let present = os::acknowledgements(tcp).unwrap_or_default();
            if is_dead(std::mem::replace(&mut self.previous, present), present) {
                return Err(io::Error::new(ErrorKind::TimedOut, "it has answered nothing for 30s"));
            }
            timer.as_mut().reset(Instant::now() + CHECK_EVERY);
        }
        Ok(())
    }
}

/// Silence alone is not enough, since an old kernel probes a shut window only every two minutes. Nor is
/// one check that finds data unanswered, since the answer may be on its way.
fn is_dead(previous: Acknowledgements, present: Acknowledgements) -> bool {
    let ignores_data = previous.awaits_answer && present.awaits_answer;
    present.since_last_heard >= DEAD_AFTER
        && (ignores_data || present.unanswered_probes >= MAX_UNANSWERED_PROBES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_that_was_asked_and_stays_silent_is_dead() {
        for (silent_seconds, awaited, unanswered_probes, expected, case) in [
            (110, [false, false], 0, false, "a shut window, between two probes"),
            (120, [false, false], 1, false, "a probe on its way"),
            (120, [false, true], 0, false, "data on its way"),
            (20, [true, true], 0, false, "a short outage"),
            (31, [true, true], 0, true, "data sent in vain"),
            (31, [false, false], 3, true, "probes sent in vain"),
        ] {
            let since_last_heard = Duration::from_secs(silent_seconds);
            let [previous, present] = awaited.map(|awaits_answer| Acknowledgements {
                since_last_heard,
                awaits_answer,
                unanswered_probes,
            });
            assert_eq!(is_dead(previous, present), expected, "{case}");
        }
    }
}
