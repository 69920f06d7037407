//! One client's stream of a flow's events: its log, with the events of each step's job set in.
//! Those come after the entry that begins the job, and before the one that ends it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use covey_api::EventsRequest;
use covey_report::{Event, Tag, Tagged};
use covey_types::JobId;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::clients::Attachment;
use super::job::wanted_hosts;
use super::{Encoder, Follower, Window, append_line};
use crate::Failure;
use crate::fleet::Caller;
use crate::store::ENTRIES;

const ENTRIES_A_READ: usize = 256;

/// `None` is the end of that job's events.
type Part = (JobId, Option<Result<Vec<u8>, Failure>>);

pub(crate) struct FlowFollower {
    window: Window,
    caller: Caller,
    id: JobId,
    request: EventsRequest,
    /// Present if the tasks of every step should wait for this client.
    attachment: Option<Arc<Attachment>>,
    /// Absent once the flow has ended, or if it is not followed.
    logged: Option<watch::Receiver<()>>,
    unsent: VecDeque<Tagged>,
    open: BTreeSet<JobId>,
    jobs: SelectAll<BoxStream<'static, Part>>,
    written: Vec<u8>,
    ended: bool,
}

impl FlowFollower {
    pub(crate) async fn new(
        window: Window,
        caller: Caller,
        id: JobId,
        request: EventsRequest,
    ) -> Result<Self, Failure> {
        let holder = request.hold.then(|| (caller.clone(), request.clone()));
        let attach = window.mailbox.read(move |fleet| {
            let wanted =
                holder.map(|(caller, request)| wanted_hosts(fleet, Some(&caller), &request));
            let attachment = wanted.transpose()?.map(|it| Arc::new(fleet.clients().attach(id, it)));
            Ok((fleet.watch_flow(id), attachment))
        });
        let (logged, attachment) = attach.await?;
        let (mut running, mut written) = (BTreeMap::new(), Vec::new());
        append_line(&mut written, &Event::Job { id, hosts: window.state.job(id)?.hosts });
        block_in_place(|| {
            for entry in window.state.rows_of(ENTRIES, id, 0).take(request.after as usize) {
                match entry?.event.as_ref().and_then(job_of) {
                    Some((job, tag, true)) => running.insert(job, tag.clone()),
                    Some((job, _, false)) => running.remove(&job),
                    None => None,
                };
            }
            anyhow::Ok(())
        })?;
        let (logged, unsent, open, jobs) =
            (logged.filter(|_| request.follow), VecDeque::new(), BTreeSet::new(), SelectAll::new());
        let mut follower = Self {
            window,
            caller,
            id,
            request,
            attachment,
            logged,
            unsent,
            open,
            jobs,
            written,
            ended: false,
        };
        running.into_iter().for_each(|(job, tag)| follower.open(job, tag));
        Ok(follower)
    }

    /// The next part of the response, or `None` at its end.
    pub(crate) async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        loop {
            self.send_steps();
            if !self.written.is_empty() {
                return Ok(Some(std::mem::take(&mut self.written)));
            }
            if self.ended {
                if let Some(attachment) = &self.attachment {
                    attachment.note_finished(self.id);
                }
                return Ok(None);
            }
            if !self.unsent.is_empty() || !self.read_log()? {
                self.wait().await?;
            }
        }
    }

    fn send_steps(&mut self) {
        let is_free = |open: &BTreeSet<JobId>, event: &Tagged| {
            job_of(event).is_none_or(|it| !open.contains(&it.0))
        };
        while let Some(event) = self.unsent.pop_front_if(|event| is_free(&self.open, event)) {
            append_line(&mut self.written, &event);
            if let Some((job, tag, true)) = job_of(&event) {
                self.open(job, tag.clone());
            }
        }
    }

    /// Says whether it has got any further.
    fn read_log(&mut self) -> Result<bool, Failure> {
        self.logged.iter_mut().for_each(watch::Receiver::mark_unchanged);
        // Read first: a summary is committed with the last entry, so no entry can come after it.
        let (record, before) = (self.window.state.job(self.id)?, self.request.after);
        for entry in self.window.state.rows_of(ENTRIES, self.id, before).take(ENTRIES_A_READ) {
            self.unsent.extend(entry?.event);
            self.request.after += 1;
        }
        if self.request.after == before && self.open.is_empty() {
            self.ended = record.summary.is_some() || self.logged.is_none();
            if let Some(counts) = record.summary {
                append_line(
                    &mut self.written,
                    &Event::Summary {
                        id: self.id,
                        counts,
                        verdict: record.verdict,
                        left_out: None,
                    },
                );
            }
        }
        Ok(self.ended || self.request.after > before)
    }

    async fn wait(&mut self) -> Result<(), Failure> {
        let logged = self.logged.as_mut().filter(|_| self.unsent.is_empty());
        tokio::select! {
            Some((job, part)) = self.jobs.next() => match part {
                Some(bytes) => self.written = bytes?,
                None => _ = self.open.remove(&job),
            },
            Some(changed) = async { Some(logged?.changed().await) } => {
                self.logged.take_if(|_| changed.is_err());
            }
        }
        Ok(())
    }

    fn open(&mut self, job: JobId, tag: Tag) {
        let cursor = self.request.steps.remove(&job).unwrap_or_default();
        let EventsRequest { follow, output, raw, hold, .. } = self.request;
        let (hosts, steps) = (self.request.hosts.clone(), BTreeMap::new());
        let request = EventsRequest {
            after: cursor.after,
            seen: cursor.seen,
            follow,
            output,
            hosts,
            raw,
            hold,
            steps,
        };
        let follower = Follower::new(
            self.window.clone(),
            Some(self.caller.clone()),
            job,
            request,
            self.attachment.clone(),
            Encoder::new(raw, Some(tag)),
        );
        // History may have forgotten the job of an early step.
        let parts = stream::once(follower)
            .map_ok(Follower::into_stream)
            .try_flatten()
            .filter(|it| std::future::ready(!matches!(it, Err(Failure::NotFound(_)))));
        self.jobs
            .push(parts.map(Some).chain(stream::iter([None])).map(move |part| (job, part)).boxed());
        self.open.insert(job);
    }
}

/// The job that a step's event tells of, and whether it has just begun.
fn job_of(Tagged { event, tag }: &Tagged) -> Option<(JobId, &Tag, bool)> {
    let Event::Step(step) = event else { return None };
    Some((tag.as_ref()?.job?, tag.as_ref()?, step.status.is_running()))
}
