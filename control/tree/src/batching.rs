//! When a busy relay holds its hosts' messages back, so that the master is woken once for many of them.

use covey_types::MonoTime;

const PERIOD_MS: u64 = 10;
/// With more messages than this in a period, those of the next one wait for its end.
const BUSY_MESSAGES: usize = 32;

#[derive(Default)]
pub struct Batching {
    period_ends: MonoTime,
    messages: usize,
    is_busy: bool,
}

impl Batching {
    /// Counts messages that have come, and returns until when they should wait, if they should.
    pub fn handle_messages(&mut self, now: MonoTime, count: usize) -> Option<MonoTime> {
        if now >= self.period_ends {
            let follows_on = now < self.period_ends.plus_ms(PERIOD_MS);
            self.is_busy = follows_on && self.messages > BUSY_MESSAGES;
            self.period_ends = now.plus_ms(PERIOD_MS);
            self.messages = 0;
        }
        self.messages += count;
        self.is_busy.then_some(self.period_ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_wait_only_while_they_come_thick_and_fast() {
        let mut batching = Batching::default();
        let mut wait =
            |ms, count| batching.handle_messages(MonoTime::from_ms(ms), count).map(MonoTime::as_ms);
        assert_eq!([wait(100, 30), wait(109, 30)], [None, None]);
        assert_eq!([wait(110, 20), wait(119, 20), wait(121, 1)], [Some(120), Some(120), Some(131)]);
        assert_eq!([wait(131, 100), wait(200, 1)], [None, None]);
    }
}
