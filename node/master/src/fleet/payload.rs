//! What the master does for a push: it keeps track of the source, and of the hosts' progress.

use std::collections::{BTreeSet, HashMap};

use covey_api::SourceNews;
use covey_dispatch::Halt;
use covey_job::wire::Peer;
use covey_job::{Event, HostId, JobId, Key, Push, Status, UnixMs, format_duration};
use tokio::sync::mpsc;

use super::jobs::{Job, News};
use super::{Caller, Failure, Fleet, steady_ms};

const SOURCE_CHECK_MS: u64 = 500;

pub(super) struct Payload {
    size_bytes: u64,
    source_key: Key,
    /// When the source was last attached or a host last gained, and when to look again.
    source_seen: UnixMs,
    pub(super) check_at: UnixMs,
    pub(super) complete: BTreeSet<HostId>,
    done_bytes: HashMap<HostId, u64>,
}

impl Payload {
    pub(super) fn new(now: UnixMs, push: &Push) -> Self {
        Self {
            size_bytes: push.layout.size_bytes(),
            source_key: push.source_key,
            source_seen: now,
            check_at: now,
            complete: BTreeSet::new(),
            done_bytes: HashMap::new(),
        }
    }
}

impl Fleet {
    /// The hosts that the source should feed, as the tracker names them. It ends with the job.
    pub(crate) fn attach_source(
        &mut self,
        id: JobId,
        caller: &Caller,
    ) -> Result<mpsc::Receiver<Peer>, Failure> {
        self.check_source(id, caller)?;
        // A repeat of the command stands by. Two sources would keep closing each other's links.
        if self.zone.has_source(id) {
            return Err(Failure::Busy(format!("job {id} already has its source")));
        }
        let (sender, takers) = mpsc::channel(256);
        self.zone.attach_source(id, sender);
        Ok(takers)
    }

    pub(crate) fn hear_source(
        &mut self,
        id: JobId,
        caller: &Caller,
        news: SourceNews,
    ) -> Result<(), Failure> {
        self.check_source(id, caller)?;
        match news {
            SourceNews::TakerLost { host, error } => {
                self.zone.taker_lost(id, host, covey_job::plain_text(&error))
            }
            SourceNews::Failed { error } => {
                _ = self.halt(id, failure(covey_job::plain_text(&error)))
            }
        }
        Ok(())
    }

    pub(super) fn handle_progress(&mut self, id: JobId, host: HostId, done_bytes: u64) {
        let name = self.host_name(host).to_owned();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host)) else {
            return;
        };
        job.rollout.handle_heard(steady_ms(), host);
        if let Some(payload) = &mut job.payload {
            // Hosts that are still gaining from each other have no need of the source.
            if payload.done_bytes.insert(host, done_bytes).unwrap_or(0) < done_bytes {
                payload.source_seen = steady_ms();
            }
            let total_bytes = payload.size_bytes;
            let event = Event::Progress {
                host: name,
                done_bytes: done_bytes.min(total_bytes),
                total_bytes,
            };
            _ = job.news.send(News::Progress { host, event });
        }
    }

    pub(super) fn handle_cut_off(&mut self, job: JobId, host: HostId, error: &str) {
        let halt = failure(format!(
            "no peer has the pieces, and the source cannot reach this host: {error}"
        ));
        self.drive(job, |rollout| rollout.handle_halt_host(steady_ms(), host, halt));
    }

    pub(super) fn watch_source(&mut self, now: UnixMs, id: JobId) {
        let Some(Job { payload: Some(payload), record, .. }) = self.jobs.get_mut(&id) else {
            return;
        };
        payload.check_at = now + SOURCE_CHECK_MS;
        if self.zone.has_source(id) {
            payload.source_seen = now;
        } else if now > payload.source_seen + record.patience.lost_after_ms {
            let limit = format_duration(record.patience.lost_after_ms);
            self.halt(id, failure(format!("the source has been out of touch for {limit}")));
        }
    }

    fn check_source(&self, id: JobId, caller: &Caller) -> Result<(), Failure> {
        match self.jobs.get(&id).and_then(|job| job.payload.as_ref()) {
            Some(payload) if *payload.source_key == caller.key.0 => Ok(()),
            Some(_) => {
                Err(Failure::Forbidden(format!("another profile is the source of job {id}")))
            }
            None => Err(Failure::NotFound(format!("job {id} is not a running push"))),
        }
    }
}

fn failure(error: String) -> Halt {
    Halt { status: Status::Failed, error }
}
