//! Produces one reader's stream of a job's events. It does nothing unless that one is reading.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use covey_api::EventsRequest;
use covey_base::steady_ms;
use covey_hosts::Selection;
use covey_output::{Fetch, FetchReply, OutputReader, ReaderEvent};
use covey_report::{Cut, Event, HostResult, Paused, Status, Stream, Summary, plain_text};
use covey_types::{HostId, JobId};
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::mpsc;

use super::clients::Attachment;
use super::{Encoder, Sink, Window};
use crate::Failure;
use crate::fleet::{Answers, Caller, Fleet, News, Watch};
use crate::store::{LEFT_OUT, LOST, RESULTS, ResultRecord};

/// The most results that wait for their hosts' output, and the most news that is taken in a turn.
const AT_ONCE: usize = 512;

pub(crate) struct Follower<S> {
    window: Window,
    id: JobId,
    /// Present if tasks should wait for this follower.
    attachment: Option<Arc<Attachment>>,
    /// Whose output is wanted, if not everyone's.
    wanted: Option<BTreeSet<HostId>>,
    reader: OutputReader<HostResult>,
    names: HashMap<HostId, Arc<str>>,
    answers: (Answers, mpsc::UnboundedReceiver<(Fetch, FetchReply)>),
    watch: Option<Watch>,
    /// News has been missed.
    lagged: bool,
    /// The store may have more results than have been read.
    stale: bool,
    next_result: u32,
    summary: Option<Summary>,
    left_out: Option<String>,
    /// The job's pause, and the one that the client knows of.
    paused: [Option<Paused>; 2],
    pub(super) sink: S,
    ended: bool,
}

impl Follower<Encoder> {
    pub(crate) fn into_stream(self) -> impl futures_util::Stream<Item = Result<Vec<u8>, Failure>> {
        futures_util::stream::try_unfold(self, async |mut follower| {
            follower.advance().await?;
            Ok(follower.sink.take().map(|bytes| (bytes, follower)))
        })
    }
}

impl<S: Sink> Follower<S> {
    /// The request's choice of hosts counts only with a `caller`. The followers of a flow's steps share `of_flow`.
    pub(crate) async fn new(
        window: Window,
        caller: Option<Caller>,
        id: JobId,
        request: EventsRequest,
        of_flow: Option<Arc<Attachment>>,
        sink: S,
    ) -> Result<Self, Failure> {
        let EventsRequest { after, follow, output, hold, .. } = request;
        let (hosts_in_job, seen) =
            (window.state.job(id)?.hosts, request.seen().map_err(Failure::invalid)?);
        let left_out = window.state.get(LEFT_OUT, id)?.map(|it| it.set);
        let attach = window.mailbox.read(move |fleet| {
            let wanted = wanted_hosts(fleet, caller.as_ref(), &request)?;
            let attachment = of_flow
                .or_else(|| hold.then(|| Arc::new(fleet.clients().attach(id, wanted.clone()))));
            let known = |(name, sizes): (String, _)| Some((fleet.host_named(&name)?, sizes));
            let live = if output { fleet.live_output(id) } else { Vec::new() };
            let seen = Vec::from_iter(seen.into_iter().filter_map(known));
            Ok((wanted, attachment, seen, live, fleet.watch(id)))
        });
        let (wanted, attachment, seen, live, watch) = attach.await?;
        let mut follower = Self {
            window,
            id,
            attachment,
            wanted,
            reader: OutputReader::new(follow),
            names: HashMap::new(),
            answers: mpsc::unbounded_channel(),
            paused: [watch.as_ref().and_then(|watch| *watch.recorded.borrow()), None],
            watch: watch.filter(|_| follow),
            lagged: false,
            stale: true,
            next_result: after,
            summary: None,
            left_out,
            sink,
            ended: false,
        };
        follower.sink.event(&Event::Job { id, hosts: hosts_in_job });
        for (host, sizes) in seen {
            for (stream, size) in Stream::BOTH.into_iter().zip(sizes) {
                follower.reader.skip(host, stream, size);
                follower.note_sent(host, stream, size);
            }
        }
        live.into_iter().for_each(|news| follower.handle_news(news));
        Ok(follower)
    }

    /// Runs until the sink is due, and says whether there may be more.
    pub(super) async fn advance(&mut self) -> Result<bool, Failure> {
        while !self.ended {
            self.catch_up().await?;
            self.show();
            if self.sink.is_due() {
                break;
            }
            if !self.ended && !self.has_results_to_read() {
                self.wait().await;
            }
        }
        Ok(!self.ended)
    }

    /// Takes in all that is ready, and asks for whatever output is missing.
    async fn catch_up(&mut self) -> Result<(), Failure> {
        let (id, now) = (self.id, steady_ms());
        // News comes before results, so that no progress follows its host's result.
        for _ in 0..AT_ONCE {
            match self.watch.as_mut().map(|watch| watch.news.try_recv()) {
                Some(Ok(news)) => self.handle_news(news),
                Some(Err(TryRecvError::Lagged(_))) => self.lagged = true,
                _ => break,
            }
        }
        if std::mem::take(&mut self.lagged) {
            let live = self.window.mailbox.read(move |fleet| Ok(fleet.live_output(id))).await?;
            live.into_iter().for_each(|news| self.handle_news(news));
        }
        match self.watch.as_mut().map(|watch| watch.recorded.has_changed()) {
            Some(Ok(false)) | None => {}
            Some(changed) => self.handle_recorded(changed.is_err()),
        }
        if self.has_results_to_read() {
            self.read_results()?;
        }
        while let Ok((ask, answer)) = self.answers.1.try_recv() {
            self.reader.handle_answer(now, ask, answer);
        }
        let asks = Vec::from_iter(std::iter::from_fn(|| self.reader.poll_fetch(now)));
        let (number, answers) =
            (self.attachment.as_ref().map(|it| it.number), self.answers.0.clone());
        if !asks.is_empty() {
            self.window
                .mailbox
                .tell(move |fleet| fleet.read_output(id, number, asks, &answers))
                .await?;
        }
        Ok(())
    }

    fn show(&mut self) {
        while let Some(shown) = self.reader.poll_event() {
            let name = |host| self.names.get(&host).map_or("", |name| &**name);
            match shown {
                ReaderEvent::Bytes { host, stream, offset, bytes } => {
                    self.sink.output(name(host), stream, offset, &bytes);
                    self.note_sent(host, stream, offset + bytes.len() as u64);
                }
                ReaderEvent::Cut { host, stream, offset, bytes, reason } => {
                    self.note_sent(host, stream, offset + bytes);
                    let (host, reason) = (name(host).into(), plain_text(&reason));
                    self.sink.event(&Event::Cut(Cut { host, stream, offset, bytes, reason }));
                }
                ReaderEvent::Result(host, result) => {
                    self.names.remove(&host);
                    if let Some(attachment) = &self.attachment {
                        attachment.note_ended(self.id, host);
                    }
                    self.sink.event(&Event::Result(result));
                }
            }
        }
        if self.stale || self.reader.held_results() > 0 {
            return;
        }
        let [paused, known] = &mut self.paused;
        if let Some(counts) = self.summary {
            self.sink.event(&Event::Summary {
                id: self.id,
                counts,
                verdict: None,
                left_out: self.left_out.take(),
            });
        } else if std::mem::replace(known, *paused) != *paused {
            paused.iter().for_each(|&paused| self.sink.event(&Event::Paused(paused)));
        }
        self.ended = self.summary.is_some() || (self.watch.is_none() && self.reader.is_idle());
        if self.ended {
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
        let rest = self.reader.poll_timeout().map(|due| due.saturating_sub(steady_ms()));
        let (recorded, news) =
            self.watch.as_mut().map(|it| (&mut it.recorded, &mut it.news)).unzip();
        tokio::select! {
            biased;
            Some(news) = async { Some(news?.recv().await).filter(|it| !matches!(it, Err(RecvError::Closed))) } => match news {
                Ok(news) => self.handle_news(news),
                Err(_) => self.lagged = true,
            },
            Some(changed) = async { Some(recorded?.changed().await) } => self.handle_recorded(changed.is_err()),
            Some((ask, answer)) = self.answers.1.recv() => self.reader.handle_answer(steady_ms(), ask, answer),
            () = tokio::time::sleep(Duration::from_millis(rest.unwrap_or_default())), if rest.is_some() => {}
        }
    }

    fn handle_news(&mut self, news: News) {
        match news {
            News::Progress { host, .. } if self.reader.has_ended(host) => {}
            News::Progress { event, .. } => self.sink.event(&event),
            News::Output { host, name, piece }
                if self.wants(host) && !self.reader.has_ended(host) =>
            {
                self.names.entry(host).or_insert(name);
                self.reader.handle_piece(host, &piece);
            }
            News::Output { .. } => {}
        }
    }

    fn handle_recorded(&mut self, over: bool) {
        self.paused[0] = self.watch.as_mut().and_then(|watch| *watch.recorded.borrow_and_update());
        self.stale = true;
        self.watch.take_if(|_| over);
    }

    fn has_results_to_read(&self) -> bool {
        self.stale && self.reader.held_results() < AT_ONCE
    }

    fn read_results(&mut self) -> Result<(), Failure> {
        let (Window { state, tails, .. }, room) =
            (self.window.clone(), AT_ONCE - self.reader.held_results());
        // Read first: a summary is committed with the last result, so no result can come after it.
        self.summary = state.job(self.id)?.summary;
        let mut count = 0;
        for row in state.rows_of(RESULTS, self.id, self.next_result).take(room) {
            let ResultRecord { id: host, result, .. } = row?;
            let sizes = if self.wants(host) { self.sizes(host, &result)? } else { [0; 2] };
            if self.reader.lacks(host, sizes) {
                self.names.entry(host).or_insert_with(|| result.host.as_str().into());
                let tails = tails.get(self.id, host);
                tails.iter().for_each(|piece| self.reader.handle_piece(host, piece));
            }
            self.reader.handle_result(host, sizes, result);
            count += 1;
        }
        self.next_result += count as u32;
        self.stale = count == room;
        Ok(())
    }

    /// A lost host may have written more than was known when it was given up.
    fn sizes(&self, host: HostId, result: &HostResult) -> anyhow::Result<[u64; 2]> {
        let lost = (result.outcome.status == Status::Lost)
            .then(|| self.window.state.get(LOST, (self.id, host)));
        let late = lost.transpose()?.flatten().and_then(|lost| lost.late);
        Ok(late.as_ref().unwrap_or(result).outcome.output_bytes())
    }

    fn wants(&self, host: HostId) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&host))
    }
}

/// Whose output a request asks for, if not everyone's.
pub(super) fn wanted_hosts(
    fleet: &Fleet,
    caller: Option<&Caller>,
    request: &EventsRequest,
) -> Result<Option<BTreeSet<HostId>>, Failure> {
    let chosen = match (&request.hosts, caller) {
        (Some(set), Some(caller)) => {
            Some(fleet.select_for((caller, &fleet.scope(caller)), &Selection::of(set))?)
        }
        _ => None,
    };
    Ok(if request.output { chosen.map(BTreeSet::from_iter) } else { Some(BTreeSet::new()) })
}
