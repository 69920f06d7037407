//! Payload links from peers that were granted a job before this host was.

use std::collections::VecDeque;
use std::time::Duration;

use covey_transfer::ReceiverInput;
use covey_types::{JobId, MonoTime};

const HELD_FOR: Duration = Duration::from_secs(10);
const MAX_HELD: usize = 256;

struct EarlyLink {
    expires_at: MonoTime,
    job: JobId,
    link: ReceiverInput,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct EarlyLinks(VecDeque<EarlyLink>);

impl EarlyLinks {
    /// A link that finds no room is closed, and its peer asks the tracker for another host.
    pub(super) fn hold(&mut self, now: MonoTime, job: JobId, link: ReceiverInput) {
        if self.0.len() < MAX_HELD {
            self.0.push_back(EarlyLink { expires_at: now + HELD_FOR, job, link });
        }
    }

    pub(super) fn take(&mut self, job: JobId) -> Vec<ReceiverInput> {
        let (taken, kept): (VecDeque<_>, _) = self.0.drain(..).partition(|early| early.job == job);
        self.0 = kept;
        taken.into_iter().map(|early| early.link).collect()
    }

    pub(super) fn next_expiry(&self) -> Option<MonoTime> {
        self.0.front().map(|early| early.expires_at)
    }

    pub(super) fn expire(&mut self, now: MonoTime) {
        self.0.retain(|early| early.expires_at > now);
    }
}
