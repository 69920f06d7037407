//! A started host, and when to stop waiting for it.

use covey_report::{Outcome, Status};
use covey_types::{UnixMs, format_duration};

use super::{StopReason, Timeouts};

/// How long a host has to stop, once cancelled or over its limit. It spends up to 3 s on TERM and
/// 3 s on KILL. One whose disk hangs never stops.
pub(super) const STOP_PATIENCE_MS: u64 = 8000;
/// Even with `-t 0`, a ping needs time to come back.
const MIN_PING_PATIENCE_MS: u64 = 2000;

pub(super) struct Running {
    pub(super) started: UnixMs,
    pub(super) heard: UnixMs,
    /// Until it shows that it has the job: the last moment at which the grant may be sent again.
    pub(super) grant_until: Option<UnixMs>,
    /// When its limit must have stopped it. An offline host has no way to say that it did.
    pub(super) limit_at: Option<UnixMs>,
    /// Why it was told to stop, and when.
    pub(super) halt: Option<(StopReason, UnixMs)>,
    /// Its grant never arrived, and is not sent again until the host has run earlier jobs. Its clocks stand still meanwhile.
    pub(super) is_queued: bool,
}

impl Running {
    pub(super) fn new(started: UnixMs, heard: UnixMs, patience: Timeouts) -> Self {
        let grant_until = Some(started + patience.wait_ms);
        Self { started, heard, grant_until, limit_at: None, halt: None, is_queued: false }
    }

    pub(super) fn unqueue(&mut self, now: UnixMs, patience: Timeouts) {
        if std::mem::take(&mut self.is_queued) {
            (self.heard, self.limit_at) = (now, None);
            self.grant_until = self.grant_until.map(|_| now + patience.wait_ms);
        }
    }

    /// When to stop waiting for it and, if silence is what sets that time, how long a silence.
    pub(super) fn deadline(&self, patience: Timeouts) -> (UnixMs, Option<u64>) {
        if self.is_queued {
            return (UnixMs::MAX, None);
        }
        let Timeouts { wait_ms, lost_after_ms, read_only, .. } = patience;
        let ping_ms = if read_only { wait_ms.max(MIN_PING_PATIENCE_MS) } else { u64::MAX };
        let silence_ms = lost_after_ms.min(ping_ms);
        let stops = self.halt.iter().map(|&(_, at)| at).chain(self.limit_at);
        let stops = stops.map(|at| (at + STOP_PATIENCE_MS, None));
        stops.fold((self.heard + silence_ms, Some(silence_ms)), Ord::min)
    }

    /// Its result, once its deadline has passed.
    pub(super) fn given_up(&self, patience: Timeouts) -> Outcome {
        match self.deadline(patience).1.map(format_duration) {
            Some(time) if patience.read_only => {
                Outcome::not_ok(Status::Unreachable, format!("no answer within {time}"))
            }
            Some(time) => {
                Outcome::not_ok(Status::Lost, format!("started, then out of touch for {time}"))
            }
            None => Outcome::not_ok(Status::Lost, "it should have stopped, and has not said so"),
        }
    }
}
