//! Produces one subscriber's stream of a job's events, and works only while that stream is read.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use covey_api::EventsRequest;
use covey_base::steady_time;
use covey_master_core::request::{FollowJob, LiveOutput};
use covey_master_core::{ApiError, Caller, JobUpdate};
use covey_output::{Fetch, FetchReply, OutputReader, ReaderEvent};
use covey_report::{Cut, Event, HostResult, Paused, Status, Stream, Summary, plain_text};
use covey_types::{HostId, JobId};
use covey_wire::tree::MASTER;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::mpsc;

use super::{Encoder, EventSources, Sink};
use crate::leader::{Attachment, FetchAnswers, JobSubscription};
use crate::store::{HOSTS, LEFT_OUT, LOST, RESULTS, ReadTables, ResultRecord, StoreError};

/// The most results that wait for their hosts' output.
const MAX_HELD_RESULTS: usize = 512;
const UPDATES_PER_TURN: usize = 512;

/// For whom a job is followed.
pub(crate) enum Audience {
    /// The master itself, which sees every host.
    Master,
    Client(Caller),
    /// A client of the flow of which the job is a step. The steps share the flow's attachment, if it has one.
    FlowClient(Caller, Option<Arc<Attachment>>),
}

pub(crate) struct JobSubscriber<S> {
    sources: EventSources,
    id: JobId,
    /// Present if tasks should wait for this subscriber.
    attachment: Option<Arc<Attachment>>,
    /// Whose output is wanted, if not everyone's.
    wanted: Option<BTreeSet<HostId>>,
    /// A push's producer has output, and an end, but no result.
    reader: OutputReader<Option<HostResult>>,
    /// The host that runs the job's producer.
    producer: Option<HostId>,
    /// The names of the hosts whose output `reader` has.
    names: HashMap<HostId, Arc<str>>,
    fetch_answers: FetchAnswers,
    fetched: mpsc::UnboundedReceiver<(Fetch, FetchReply)>,
    /// Absent once the job has ended, or if only its past is wanted.
    subscription: Option<JobSubscription>,
    has_missed_updates: bool,
    may_have_unread_results: bool,
    next_result: u32,
    summary: Option<Summary>,
    left_out: Option<String>,
    paused: Option<Paused>,
    /// The pause that the sink was last told of.
    shown_paused: Option<Paused>,
    sink: S,
    has_ended: bool,
}

impl JobSubscriber<Encoder> {
    pub(crate) fn into_stream(self) -> impl futures_util::Stream<Item = Result<Vec<u8>, ApiError>> {
        futures_util::stream::try_unfold(self, async |mut subscriber| {
            subscriber.advance().await?;
            Ok(subscriber.sink.take().map(|bytes| (bytes, subscriber)))
        })
    }
}

impl<S: Sink> JobSubscriber<S> {
    pub(crate) async fn new(
        sources: EventSources,
        audience: Audience,
        id: JobId,
        request: EventsRequest,
        sink: S,
    ) -> Result<Self, ApiError> {
        let record = sources.store.job(id)?;
        let hosts_in_job = record.hosts;
        let left_out = sources.store.get(LEFT_OUT, id)?.map(|it| it.set);
        let (seen_names, seen_sizes): (Vec<_>, Vec<_>) =
            request.seen().map_err(ApiError::invalid)?.into_iter().unzip();
        let (caller, mut attachment) = match audience {
            Audience::Master => (None, None),
            Audience::Client(caller) => (Some(caller), None),
            Audience::FlowClient(caller, attachment) => (Some(caller), attachment),
        };
        let follow = FollowJob {
            job: id,
            hosts: caller.zip(request.hosts),
            names: seen_names,
            with_output: request.output,
        };
        let (start, subscription) =
            sources.leader.ask_and_subscribe(follow, id, hosts_in_job).await?;
        let wanted = if request.output { start.hosts } else { Some(BTreeSet::new()) };
        if request.hold && attachment.is_none() {
            attachment = Some(sources.leader.attach_reader(id, wanted.clone()).into());
        }

        let (fetch_answers, fetched) = mpsc::unbounded_channel();
        let mut subscriber = Self {
            sources,
            id,
            attachment,
            wanted,
            reader: OutputReader::new(request.follow),
            producer: record.endpoint.filter(|_| record.has_producer),
            names: HashMap::new(),
            fetch_answers,
            fetched,
            subscription: subscription.filter(|_| request.follow),
            has_missed_updates: false,
            may_have_unread_results: true,
            next_result: request.after,
            summary: None,
            left_out,
            paused: start.paused,
            shown_paused: None,
            sink,
            has_ended: false,
        };
        subscriber.sink.event(&Event::Job { id, hosts: hosts_in_job });
        for (host, sizes) in start.named.into_iter().zip(seen_sizes) {
            let Some(host) = host else { continue };
            for (stream, size) in Stream::BOTH.into_iter().zip(sizes) {
                subscriber.reader.skip(host, stream, size);
                subscriber.note_sent(host, stream, size);
            }
        }
        for update in start.output {
            subscriber.handle_live(update);
        }
        Ok(subscriber)
    }

    /// Reads all the events into the sink, and returns the sink.
    pub(crate) async fn read_to_end(mut self) -> Result<S, ApiError> {
        while !self.has_ended {
            self.advance().await?;
        }
        Ok(self.sink)
    }

    /// Runs until the sink is due, or the events have ended.
    async fn advance(&mut self) -> Result<(), ApiError> {
        while !self.has_ended {
            self.catch_up().await?;
            self.show_reader_events();
            self.show_job_state();
            if self.sink.is_due() {
                break;
            }
            if !self.has_ended && !self.has_results_to_read() {
                self.wait().await;
            }
        }
        Ok(())
    }

    /// Takes in all that is ready, and asks for whatever output is missing.
    async fn catch_up(&mut self) -> Result<(), ApiError> {
        let now = steady_time();
        // Live updates come before results, so that no progress follows its host's result.
        for _ in 0..UPDATES_PER_TURN {
            match self.subscription.as_mut().map(|it| it.live.try_recv()) {
                Some(Ok(update)) => self.handle_live(update),
                Some(Err(TryRecvError::Lagged(_))) => self.has_missed_updates = true,
                _ => break,
            }
        }
        if std::mem::take(&mut self.has_missed_updates) {
            for update in self.sources.leader.ask(LiveOutput { job: self.id }).await? {
                self.handle_live(update);
            }
        }
        match self.subscription.as_ref().map(|it| it.recorded.has_changed()) {
            Some(Ok(true)) => self.handle_recorded(),
            Some(Err(_)) => self.handle_closed(),
            Some(Ok(false)) | None => {}
        }
        if self.has_results_to_read() {
            self.read_results()?;
        }
        while let Ok((fetch, reply)) = self.fetched.try_recv() {
            self.reader.handle_answer(now, fetch, reply);
        }
        let fetches = Vec::from_iter(std::iter::from_fn(|| self.reader.poll_fetch(now)));
        if !fetches.is_empty() {
            let answers = self.fetch_answers.clone();
            self.sources
                .leader
                .fetch_output(self.id, self.attachment.as_deref(), fetches, answers)
                .await?;
        }
        Ok(())
    }

    fn show_reader_events(&mut self) {
        while let Some(event) = self.reader.poll_event() {
            let name = |host| self.names.get(&host).map_or("", |name| &**name);
            match event {
                ReaderEvent::Bytes { host, stream, offset, bytes } => {
                    self.sink.output(name(host), stream, offset, &bytes);
                    self.note_sent(host, stream, offset + bytes.len() as u64);
                }
                ReaderEvent::Cut { host, stream, offset, bytes, reason } => {
                    self.note_sent(host, stream, offset + bytes);
                    let cut = Cut {
                        host: name(host).into(),
                        stream,
                        offset,
                        bytes,
                        reason: plain_text(&reason),
                    };
                    self.sink.event(&Event::Cut(cut));
                }
                ReaderEvent::Result(host, result) => {
                    self.names.remove(&host);
                    if let Some(attachment) = &self.attachment {
                        attachment.note_ended(self.id, host);
                    }
                    if let Some(result) = result {
                        self.sink.event(&Event::Result(result));
                    }
                }
            }
        }
    }

    /// Shows a pause or the summary, once every result before it has been shown.
    fn show_job_state(&mut self) {
        if self.may_have_unread_results || self.reader.held_results() > 0 {
            return;
        }
        if let Some(counts) = self.summary {
            let left_out = self.left_out.take();
            self.sink.event(&Event::Summary { id: self.id, counts, flow_outcome: None, left_out });
        } else if self.shown_paused != self.paused {
            self.shown_paused = self.paused;
            if let Some(paused) = self.paused {
                self.sink.event(&Event::Paused(paused));
            }
        }
        self.has_ended =
            self.summary.is_some() || (self.subscription.is_none() && self.reader.is_idle());
        if self.has_ended {
            self.sink.end();
            if let Some(attachment) = &self.attachment {
                attachment.note_finished(self.id);
            }
        }
    }

    fn note_sent(&self, host: HostId, stream: Stream, offset: u64) {
        if let Some(attachment) = &self.attachment {
            attachment.note_sent(self.id, host, stream, offset);
        }
    }

    async fn wait(&mut self) {
        let timeout = self.reader.poll_timeout().map(|due| due.since(steady_time()));
        let (recorded, live) =
            self.subscription.as_mut().map(|it| (&mut it.recorded, &mut it.live)).unzip();
        let next_live =
            async { Some(live?.recv().await).filter(|it| !matches!(it, Err(RecvError::Closed))) };
        let next_recorded = async { Some(recorded?.changed().await) };
        tokio::select! {
            biased;
            Some(update) = next_live => match update {
                Ok(update) => self.handle_live(update),
                Err(_) => self.has_missed_updates = true,
            },
            Some(changed) = next_recorded => match changed {
                Ok(()) => self.handle_recorded(),
                Err(_) => self.handle_closed(),
            },
            Some((fetch, reply)) = self.fetched.recv() => self.reader.handle_answer(steady_time(), fetch, reply),
            () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => {}
        }
    }

    fn handle_live(&mut self, update: JobUpdate) {
        match update {
            JobUpdate::Progress { host, event }
                if !self.reader.has_ended(self.target_key(host)) =>
            {
                self.sink.event(&event)
            }
            JobUpdate::Output { host, name, chunk }
                if self.wants(host) && !self.reader.has_ended(host) =>
            {
                self.names.entry(host).or_insert(name);
                self.reader.handle_chunk(host, &chunk);
            }
            _ => {}
        }
    }

    fn handle_recorded(&mut self) {
        self.paused = self.subscription.as_mut().and_then(|it| *it.recorded.borrow_and_update());
        self.may_have_unread_results = true;
    }

    /// The job has ended, or the lead has.
    fn handle_closed(&mut self) {
        self.subscription = None;
        self.may_have_unread_results = true;
    }

    fn has_results_to_read(&self) -> bool {
        self.may_have_unread_results && self.reader.held_results() < MAX_HELD_RESULTS
    }

    fn read_results(&mut self) -> Result<(), ApiError> {
        let store = self.sources.store.clone();
        let room = MAX_HELD_RESULTS - self.reader.held_results();
        // The summary is read first. It is committed with the last result, so none can come after it.
        let record = store.job(self.id)?;
        self.summary = record.summary;
        if let Some((host, stderr_bytes)) = self.producer.zip(record.producer_stderr_bytes)
            && !self.reader.has_ended(host)
        {
            let name = store.get(HOSTS, host)?.map(|it| it.name).unwrap_or_default();
            self.end_output(host, &name, [0, stderr_bytes], None);
        }
        let mut count = 0;
        for row in store.rows_of(RESULTS, self.id, self.next_result).take(room) {
            let ResultRecord { id: host, result, .. } = row?;
            let sizes =
                if self.producer.is_some() { [0; 2] } else { self.output_sizes(host, &result)? };
            self.end_output(self.target_key(host), &result.host.clone(), sizes, Some(result));
            count += 1;
        }
        self.next_result += count as u32;
        self.may_have_unread_results = count == room;
        Ok(())
    }

    /// Tells the reader how much output a host has in all, and what to show after that.
    fn end_output(
        &mut self,
        host: HostId,
        name: &str,
        sizes: [u64; 2],
        result: Option<HostResult>,
    ) {
        let sizes = if self.wants(host) { sizes } else { [0; 2] };
        if self.reader.lacks(host, sizes) {
            self.names.entry(host).or_insert_with(|| name.into());
            for chunk in self.sources.tails.get(self.id, host) {
                self.reader.handle_chunk(host, &chunk);
            }
        }
        self.reader.handle_result(host, sizes, result);
    }

    /// The reader's key for a target. One that also runs the producer has that role under its own id, and
    /// as a target borrows the master's, which no target has.
    fn target_key(&self, host: HostId) -> HostId {
        if self.producer == Some(host) { MASTER } else { host }
    }

    /// A lost host may have written more than was known when it was given up.
    fn output_sizes(&self, host: HostId, result: &HostResult) -> Result<[u64; 2], StoreError> {
        if result.outcome.status == Status::Lost
            && let Some(late) =
                self.sources.store.get(LOST, (self.id, host))?.and_then(|it| it.late)
        {
            return Ok(late.outcome.output_bytes());
        }
        Ok(result.outcome.output_bytes())
    }

    fn wants(&self, host: HostId) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&host))
    }
}
