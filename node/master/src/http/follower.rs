//! Produces one client's stream of a job's events. It does nothing unless that client is reading.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use covey_api::EventsRequest;
use covey_dispatch::{Answer, Ask, Reader, Shown};
use covey_hosts::Selection;
use covey_job::{
    Cut, Event, HostId, HostResult, JobId, Paused, Status, Stream, Summary, plain_text,
};
use covey_link::steady_ms;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::mpsc;

use super::Context;
use super::encode::Encoder;
use super::jobs::find;
use crate::fleet::{Answers, Caller, Failure, News, Watch};
use crate::store::{LOST, RESULTS, ResultRecord};

/// The most results that wait for their hosts' output, and the most news that is taken in a turn.
const AT_ONCE: usize = 512;

pub(super) struct Follower {
    context: Arc<Context>,
    id: JobId,
    /// Present if tasks should wait for this follower.
    number: Option<u64>,
    /// Whose output is wanted, if not everyone's.
    wanted: Option<BTreeSet<HostId>>,
    reader: Reader<HostResult>,
    names: HashMap<HostId, Arc<str>>,
    answers: (Answers, mpsc::UnboundedReceiver<(Ask, Answer)>),
    watch: Option<Watch>,
    /// News has been missed.
    lagged: bool,
    /// The store may have more results than have been read.
    stale: bool,
    next_result: u32,
    summary: Option<Summary>,
    /// The job's pause, and the one that the client knows of.
    paused: [Option<Paused>; 2],
    encoder: Encoder,
    ended: bool,
}

impl Follower {
    pub(super) async fn new(
        context: Arc<Context>,
        caller: Caller,
        id: JobId,
        request: EventsRequest,
    ) -> Result<Self, Failure> {
        let EventsRequest { after, follow, output, raw, hosts, .. } = request.clone();
        let (hosts_in_job, seen) =
            (find(&context.state, id)?.hosts, request.seen().map_err(Failure::Invalid)?);
        let selection = hosts.map(|set| Selection { hosts: vec![set], ..Selection::default() });
        let attach = context.mailbox.read(move |fleet| {
            let wanted = selection
                .map(|it| fleet.select_for((&caller, &fleet.scope(&caller)), &it))
                .transpose()?;
            let known = |(name, sizes): (String, _)| Some((fleet.host_named(&name)?, sizes));
            let live = if output { fleet.live_output(id) } else { Vec::new() };
            Ok((wanted, Vec::from_iter(seen.into_iter().filter_map(known)), live, fleet.watch(id)))
        });
        let (wanted, seen, live, watch) = attach.await?;
        let mut follower = Self {
            context,
            id,
            number: request.hold.then(|| u64::from_ne_bytes(covey_link::random())),
            wanted: if output { wanted.map(BTreeSet::from_iter) } else { Some(BTreeSet::new()) },
            reader: Reader::new(follow),
            names: HashMap::new(),
            answers: mpsc::unbounded_channel(),
            paused: [watch.as_ref().and_then(|watch| *watch.recorded.borrow()), None],
            watch: watch.filter(|_| follow),
            lagged: false,
            stale: true,
            next_result: after,
            summary: None,
            encoder: Encoder::new(raw),
            ended: false,
        };
        follower.encoder.event(&Event::Job { id, hosts: hosts_in_job });
        for (host, sizes) in seen {
            Stream::BOTH
                .into_iter()
                .for_each(|it| follower.reader.skip(host, it, sizes[it as usize]));
        }
        live.into_iter().for_each(|news| follower.handle_news(news));
        Ok(follower)
    }

    /// The next part of the response, or `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        while !self.ended {
            self.catch_up().await?;
            self.show();
            match self.encoder.take() {
                Some(bytes) => return Ok(Some(bytes)),
                None if self.ended || self.has_results_to_read() => {}
                None => self.wait().await,
            }
        }
        Ok(None)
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
            let live = self.context.mailbox.read(move |fleet| Ok(fleet.live_output(id))).await?;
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
        let asks = Vec::from_iter(std::iter::from_fn(|| self.reader.poll_ask(now)));
        let (number, answers) = (self.number, self.answers.0.clone());
        if !asks.is_empty() {
            self.context
                .mailbox
                .tell(move |fleet| fleet.read_output(id, number, asks, &answers))
                .await?;
        }
        Ok(())
    }

    fn show(&mut self) {
        while let Some(shown) = self.reader.poll_shown() {
            let name = |host| self.names.get(&host).map_or("", |name| &**name);
            match shown {
                Shown::Bytes { host, stream, offset, bytes } => {
                    self.encoder.output(name(host), stream, offset, &bytes)
                }
                Shown::Cut { host, stream, offset, bytes, reason } => {
                    let (host, reason) = (name(host).into(), plain_text(&reason));
                    self.encoder.event(&Event::Cut(Cut { host, stream, offset, bytes, reason }));
                }
                Shown::Result(host, result) => {
                    self.names.remove(&host);
                    self.encoder.event(&Event::Result(result));
                }
            }
        }
        if self.stale || self.reader.held_results() > 0 {
            return;
        }
        let [paused, known] = &mut self.paused;
        if let Some(counts) = self.summary {
            self.encoder.event(&Event::Summary { id: self.id, counts });
        } else if std::mem::replace(known, *paused) != *paused {
            paused.iter().for_each(|&paused| self.encoder.event(&Event::Paused(paused)));
        }
        self.ended = self.summary.is_some() || (self.watch.is_none() && self.reader.is_idle());
        if self.ended {
            self.encoder.flush_all();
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
            News::Progress { event, .. } => self.encoder.event(&event),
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
        let (context, room) = (self.context.clone(), AT_ONCE - self.reader.held_results());
        // Read first: a summary is committed with the last result, so no result can come after it.
        self.summary = find(&context.state, self.id)?.summary;
        let mut count = 0;
        for row in context.state.rows_of(RESULTS, self.id, self.next_result).take(room) {
            let ResultRecord { id: host, result } = row?;
            let sizes = if self.wants(host) { self.sizes(host, &result)? } else { [0; 2] };
            if self.reader.lacks(host, sizes) {
                self.names.entry(host).or_insert_with(|| result.host.as_str().into());
                let tails = context.master.tails.get(self.id, host);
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
            .then(|| self.context.state.get(LOST, (self.id, host)));
        let late = lost.transpose()?.flatten().and_then(|lost| lost.late);
        Ok(late.as_ref().unwrap_or(result).outcome.output_bytes())
    }

    fn wants(&self, host: HostId) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&host))
    }
}
