//! One client's stream of a flow's events: its log, with the events of each step's job set in.
//! A job's events come after the entry that begins the job, and before the one that ends it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use covey_api::EventsRequest;
use covey_master_core::request::FollowJob;
use covey_master_core::{ApiError, Caller};
use covey_report::{Event, Paused, ProblemCode, Tag, Tagged};
use covey_types::JobId;
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::{Audience, Encoder, EventSources, JobSubscriber, append_line};
use crate::leader::Attachment;
use crate::store::{Database, FLOW_LOG, ReadTables, StoreError};

const ENTRIES_PER_READ: usize = 256;

pub(crate) struct FlowSubscriber {
    sources: EventSources,
    caller: Caller,
    id: JobId,
    /// `request.after` counts the entries that have been read.
    request: EventsRequest,
    /// Present if the tasks of every step should wait for this client.
    attachment: Option<Arc<Attachment>>,
    /// Changes when the log grows. Absent once the flow has ended, or if only its past is wanted.
    logged: Option<watch::Receiver<Option<Paused>>>,
    /// The log's events that wait for the events of a job to end.
    unsent: VecDeque<Tagged>,
    /// The jobs whose events are in `job_events`.
    open_jobs: BTreeSet<JobId>,
    job_events: SelectAll<BoxStream<'static, JobPart>>,
    written: Vec<u8>,
    has_ended: bool,
}

enum JobPart {
    Events(Result<Vec<u8>, ApiError>),
    End(JobId),
}

/// An event of the log that begins or ends a step's job.
struct StepJob<'a> {
    job: JobId,
    tag: &'a Tag,
    has_just_begun: bool,
}

impl FlowSubscriber {
    pub(crate) async fn new(
        sources: EventSources,
        caller: Caller,
        id: JobId,
        request: EventsRequest,
    ) -> Result<Self, ApiError> {
        let set = request.hosts.clone().filter(|_| request.hold);
        let hosts = set.map(|set| (caller.clone(), set));
        let follow = FollowJob { job: id, hosts, names: Vec::new(), with_output: false };
        let (start, subscription) = sources.leader.ask_and_subscribe(follow, id, 0).await?;
        let wanted = if request.output { start.hosts } else { Some(BTreeSet::new()) };
        let attachment = request.hold.then(|| sources.leader.attach_reader(id, wanted).into());

        let mut written = Vec::new();
        append_line(&mut written, &Event::Job { id, hosts: sources.store.job(id)?.hosts });
        let running = block_in_place(|| running_jobs(&sources.store, id, request.after))?;
        let mut subscriber = Self {
            sources,
            caller,
            id,
            attachment,
            logged: subscription.filter(|_| request.follow).map(|it| it.recorded),
            request,
            unsent: VecDeque::new(),
            open_jobs: BTreeSet::new(),
            job_events: SelectAll::new(),
            written,
            has_ended: false,
        };
        for (job, tag) in running {
            subscriber.open_job(job, tag);
        }
        Ok(subscriber)
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = Result<Vec<u8>, ApiError>> {
        stream::try_unfold(self, async |mut subscriber| {
            Ok(subscriber.next().await?.map(|bytes| (bytes, subscriber)))
        })
    }

    /// Returns the next part of the response, or `None` at its end.
    async fn next(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        loop {
            self.send_steps();
            if !self.written.is_empty() {
                return Ok(Some(std::mem::take(&mut self.written)));
            }
            if self.has_ended {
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
        let may_send = |open_jobs: &BTreeSet<JobId>, event: &Tagged| {
            StepJob::of(event).is_none_or(|step| !open_jobs.contains(&step.job))
        };
        while let Some(event) = self.unsent.pop_front_if(|event| may_send(&self.open_jobs, event)) {
            append_line(&mut self.written, &event);
            if let Some(StepJob { job, tag, has_just_begun: true }) = StepJob::of(&event) {
                self.open_job(job, tag.clone());
            }
        }
    }

    /// Returns whether the subscriber has got any further.
    fn read_log(&mut self) -> Result<bool, ApiError> {
        if let Some(logged) = &mut self.logged {
            logged.mark_unchanged();
        }
        // The record is read first. Its summary is committed with the last entry, so none can come after it.
        let record = self.sources.store.job(self.id)?;
        let before = self.request.after;
        for entry in self.sources.store.rows_of(FLOW_LOG, self.id, before).take(ENTRIES_PER_READ) {
            self.unsent.extend(entry?.event);
            self.request.after += 1;
        }
        if self.request.after == before && self.open_jobs.is_empty() {
            self.has_ended = record.has_ended() || self.logged.is_none();
            if let Some(counts) = record.summary {
                let summary = Event::Summary {
                    id: self.id,
                    counts,
                    flow_outcome: record.flow_outcome,
                    left_out: None,
                };
                append_line(&mut self.written, &summary);
            }
        }
        Ok(self.has_ended || self.request.after > before)
    }

    async fn wait(&mut self) -> Result<(), ApiError> {
        let logged = self.logged.as_mut().filter(|_| self.unsent.is_empty());
        tokio::select! {
            Some(part) = self.job_events.next() => match part {
                JobPart::Events(bytes) => self.written = bytes?,
                JobPart::End(job) => _ = self.open_jobs.remove(&job),
            },
            Some(changed) = async { Some(logged?.changed().await) } => {
                if changed.is_err() {
                    self.logged = None;
                }
            }
        }
        Ok(())
    }

    fn open_job(&mut self, job: JobId, tag: Tag) {
        let cursor = self.request.steps.remove(&job).unwrap_or_default();
        let request = EventsRequest {
            after: cursor.after,
            seen: cursor.seen,
            hosts: self.request.hosts.clone(),
            steps: BTreeMap::new(),
            ..self.request
        };
        let audience = Audience::FlowClient(self.caller.clone(), self.attachment.clone());
        let encoder = Encoder::new(request.raw, Some(tag));
        let subscriber = JobSubscriber::new(self.sources.clone(), audience, job, request, encoder);
        let parts = stream::once(subscriber).map_ok(JobSubscriber::into_stream).try_flatten();
        // Retention may have forgotten the job of an early step.
        let parts = parts.filter(|part| {
            let is_forgotten =
                part.as_ref().is_err_and(|error| error.code() == ProblemCode::NotFound);
            std::future::ready(!is_forgotten)
        });
        self.job_events
            .push(parts.map(JobPart::Events).chain(stream::iter([JobPart::End(job)])).boxed());
        self.open_jobs.insert(job);
    }
}

/// Returns the jobs that were running after the first `entries` of a flow's log.
fn running_jobs(
    store: &Database,
    flow: JobId,
    entries: u32,
) -> Result<BTreeMap<JobId, Tag>, StoreError> {
    let mut running = BTreeMap::new();
    for entry in store.rows_of(FLOW_LOG, flow, 0).take(entries as usize) {
        let entry = entry?;
        let Some(step) = entry.event.as_ref().and_then(StepJob::of) else { continue };
        if step.has_just_begun {
            running.insert(step.job, step.tag.clone());
        } else {
            running.remove(&step.job);
        }
    }
    Ok(running)
}

impl<'a> StepJob<'a> {
    fn of(event: &'a Tagged) -> Option<Self> {
        let Tagged { event: Event::Step(step), tag: Some(tag) } = event else { return None };
        Some(Self { job: tag.job?, tag, has_just_begun: step.status.is_running() })
    }
}
