//! A host that has been started, and when to stop waiting for it.

use covey_report::{Outcome, Reason, Status};
use covey_types::{MonoTime, format_duration};

use crate::{StopReason, Timeouts};

/// How long a host has to stop, once it is cancelled or over its limit. It spends up to 3 s on TERM
/// and 3 s on KILL. One whose disk hangs never stops.
pub(super) const STOP_TIMEOUT_MS: u64 = 8000;
/// Even with `-t 0`, a ping needs time to come back.
const MIN_PING_TIMEOUT_MS: u64 = 2000;

pub(super) struct Running {
    pub(super) started: MonoTime,
    pub(super) last_heard: MonoTime,
    /// The last moment at which the grant may be sent again. `None` once the host has shown that it has the job.
    pub(super) grant_until: Option<MonoTime>,
    /// When the time limit must have stopped the task. `None` while the host is offline, and cannot say so.
    pub(super) limit_at: Option<MonoTime>,
    /// Why the host was told to stop, and when.
    pub(super) stop: Option<(StopReason, MonoTime)>,
    /// The grant never arrived, and is not sent again until the host has run earlier jobs. No deadline applies meanwhile.
    pub(super) is_queued: bool,
}

impl Running {
    pub(super) fn new(started: MonoTime, last_heard: MonoTime, timeouts: Timeouts) -> Self {
        let grant_until = Some(started.plus_ms(timeouts.wait_ms));
        Self { started, last_heard, grant_until, limit_at: None, stop: None, is_queued: false }
    }

    /// Starts the deadlines afresh, if the host was queued.
    pub(super) fn unqueue(&mut self, now: MonoTime, timeouts: Timeouts) {
        if std::mem::take(&mut self.is_queued) {
            self.last_heard = now;
            self.limit_at = None;
            self.grant_until = self.grant_until.map(|_| now.plus_ms(timeouts.wait_ms));
        }
    }

    /// When to stop waiting for the host.
    pub(super) fn deadline(&self, timeouts: Timeouts) -> MonoTime {
        if self.is_queued {
            return MonoTime::NEVER;
        }
        self.last_heard.plus_ms(silence_ms(timeouts)).min(self.stop_deadline())
    }

    /// The host's result, once its deadline has passed.
    pub(super) fn given_up(&self, timeouts: Timeouts) -> Outcome {
        let silence_ms = silence_ms(timeouts);
        let time = format_duration(silence_ms);
        let lost = |error| Outcome::not_ok(Status::Lost, error).with_code(Reason::HostLost);
        if self.stop_deadline() <= self.last_heard.plus_ms(silence_ms) {
            lost("it was told to stop, and has not confirmed that".into())
        } else if timeouts.read_only {
            Outcome::not_ok(Status::Unreachable, format!("no answer within {time}"))
                .with_code(Reason::HostOffline)
        } else {
            lost(format!("started, then out of touch for {time}"))
        }
    }

    /// When the host should have reported that it stopped, if it was cancelled or has a time limit.
    fn stop_deadline(&self) -> MonoTime {
        let stopped = self.stop.iter().map(|&(_, at)| at).chain(self.limit_at).min();
        stopped.map_or(MonoTime::NEVER, |at| at.plus_ms(STOP_TIMEOUT_MS))
    }
}

/// How long a started host may be silent.
fn silence_ms(timeouts: Timeouts) -> u64 {
    if timeouts.read_only {
        timeouts.lost_after_ms.min(timeouts.wait_ms.max(MIN_PING_TIMEOUT_MS))
    } else {
        timeouts.lost_after_ms
    }
}
