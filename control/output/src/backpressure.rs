//! Makes a task wait for its client, as a full pipe does under ssh.
//!
//! Only the master knows whether a client is attached, and how far it has read. A host asks only
//! when it has no room for more output, so most tasks never cost a message.

use std::time::Duration;

use covey_wire::ReadRequest;

/// The time between two questions doubles, from the first of these to the second, while the client reads nothing.
const MIN_ASK_INTERVAL: Duration = Duration::from_millis(2);
const MAX_ASK_INTERVAL: Duration = Duration::from_secs(5);

/// Times are counted from the task's start.
pub struct Backpressure {
    /// How much of stdout and stderr the client is known to have. `None` if no client is waited for.
    delivered: Option<[u64; 2]>,
    /// How long the task waits for a master that does not answer.
    master_timeout: Duration,
    stall: Option<Stall>,
    /// Until the master has answered once, reads are the only sign of the client's progress.
    has_answer: bool,
    /// The task is being stopped, and waits for no client again.
    is_released: bool,
}

struct Stall {
    ask_at: Duration,
    interval: Duration,
    /// Set from a question until the next answer.
    give_up_at: Option<Duration>,
}

impl Backpressure {
    /// Until the master says otherwise, a client is taken to be attached and to have read nothing.
    pub fn new(master_timeout: Duration) -> Self {
        Self {
            delivered: Some([0; 2]),
            master_timeout,
            stall: None,
            has_answer: false,
            is_released: false,
        }
    }

    /// For each stream, the offset from which output must be kept. `None` if any of it may be dropped.
    pub fn needed_from(&self) -> Option<[u64; 2]> {
        self.delivered
    }

    /// Notes whether any output is waiting for room.
    pub fn set_stalled(&mut self, now: Duration, is_stalled: bool) {
        if !is_stalled {
            self.stall = None;
        } else if self.stall.is_none() {
            self.stall = Some(Stall { ask_at: now, interval: MIN_ASK_INTERVAL, give_up_at: None });
        }
    }

    pub fn handle_answer(&mut self, now: Duration, delivered: Option<[u64; 2]>) {
        if self.is_released {
            return;
        }
        let has_advanced = delivered != self.delivered;
        self.delivered = delivered;
        self.has_answer = true;
        if let Some(stall) = &mut self.stall {
            stall.give_up_at = None;
            if has_advanced {
                stall.ask_at = now + MIN_ASK_INTERVAL;
                stall.interval = MIN_ASK_INTERVAL;
            }
        }
    }

    /// A client is reading the spool, so the last answer is out of date.
    pub fn handle_read(&mut self, now: Duration, read: ReadRequest) {
        if self.is_released {
            return;
        }
        let delivered = self.delivered.get_or_insert([0; 2]);
        if !self.has_answer {
            let in_flight = u64::from(ReadRequest::MAX_AHEAD * ReadRequest::MAX_BYTES);
            delivered[read.stream as usize] = read.offset.saturating_sub(in_flight);
        }
        if let Some(stall) = &mut self.stall {
            stall.ask_at = now;
            stall.give_up_at = None;
        }
    }

    pub fn release(&mut self) {
        self.delivered = None;
        self.is_released = true;
    }

    /// Returns whether to ask the master now. The client is given up once the master has been silent for too long.
    pub fn poll_ask(&mut self, now: Duration) -> bool {
        let Some(stall) = &mut self.stall else { return false };
        if stall.give_up_at.is_some_and(|at| now >= at) {
            self.delivered = None;
            self.stall = None;
            return false;
        }
        if now < stall.ask_at {
            return false;
        }
        stall.ask_at = now + stall.interval;
        stall.interval = (stall.interval * 2).min(MAX_ASK_INTERVAL).min(self.master_timeout / 4);
        stall.give_up_at.get_or_insert(now + self.master_timeout);
        true
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        let stall = self.stall.as_ref()?;
        Some(stall.give_up_at.map_or(stall.ask_at, |at| at.min(stall.ask_at)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASTER_TIMEOUT: Duration = Duration::from_secs(60);
    const DAY: Duration = Duration::from_secs(86_400);

    const READ: ReadRequest = ReadRequest {
        reader: Some(1),
        stream: covey_report::Stream::Stdout,
        offset: 1_000_000,
        length: 1,
    };

    fn stalled() -> Backpressure {
        let mut backpressure = Backpressure::new(MASTER_TIMEOUT);
        assert_eq!(backpressure.poll_timeout(), None);
        backpressure.set_stalled(Duration::ZERO, true);
        backpressure
    }

    #[test]
    fn a_client_that_reads_nothing_is_waited_for_however_long() {
        let mut backpressure = stalled();
        let mut questions = 0;
        while let Some(now) = backpressure.poll_timeout().filter(|&now| now < DAY) {
            assert!(backpressure.poll_ask(now));
            backpressure.handle_answer(now, Some([7, 0]));
            questions += 1;
        }
        assert_eq!(backpressure.needed_from(), Some([7, 0]));
        assert!(questions < DAY.as_secs() / MAX_ASK_INTERVAL.as_secs() + 20, "{questions}");
        backpressure.handle_read(DAY, READ);
        assert!(backpressure.poll_ask(DAY) && backpressure.needed_from() == Some([7, 0]));
    }

    #[test]
    fn a_silent_master_is_given_up_and_a_later_reader_is_waited_for_again() {
        let mut backpressure = stalled();
        let mut last = Duration::ZERO;
        while let Some(now) = backpressure.poll_timeout() {
            backpressure.poll_ask(now);
            last = now;
        }
        assert_eq!((last, backpressure.needed_from()), (MASTER_TIMEOUT, None));
        backpressure.handle_read(DAY, READ);
        assert_eq!(backpressure.needed_from(), Some([16_960, 0]));
    }

    #[test]
    fn a_task_that_is_being_stopped_waits_for_no_one() {
        let mut backpressure = stalled();
        backpressure.release();
        backpressure.handle_read(DAY, READ);
        backpressure.handle_answer(DAY, Some([1, 1]));
        assert_eq!(backpressure.needed_from(), None);
    }
}
