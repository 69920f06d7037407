//! Streams the logs of a workload's tasks from their hosts. Each is read only as fast as the client takes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use covey_api::LogLine;
use covey_master_core::request::{AskForLog, ListBatchLogs, ListLogs, Ping};
use covey_master_core::{ApiError, BatchLogs, HostAnswer, LogSource};
use covey_types::JobId;
use covey_wire::{LogChunk, LogRequest, LogStart};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use crate::http::context::{Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::responses::Lines;
use crate::leader::Leader;

/// How often a client that follows is given the instances that have come since.
const LIST_EVERY: Duration = Duration::from_millis(500);
/// A batch's list has only what is new, and so costs less.
const LIST_BATCH_EVERY: Duration = Duration::from_millis(20);
/// How many logs of a batch's ended instances are read at once.
const ENDED_AT_ONCE: usize = 64;
/// How long a host holds a request for more of a log.
const POLL_MS: u64 = 5000;
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// All the chunks that one client has in flight come to about this.
const BYTES_IN_FLIGHT: usize = 16 << 20;
const MIN_CHUNK_BYTES: usize = 1 << 10;
/// A longer line is split.
const MAX_LINE_BYTES: usize = 64 << 10;
const QUEUED_LINES: usize = 256;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogsQuery {
    /// Only this index's instances.
    index: Option<u32>,
    /// Only this many of each task's last lines, before any that follow.
    tail: Option<u32>,
    /// Go on with new lines, also those of new instances. For a batch, that lasts until it has ended.
    #[serde(default)]
    follow: bool,
}

/// Passes on one task's log.
struct Reader {
    leader: Leader,
    source: LogSource,
    start: LogStart,
    max_bytes: u32,
    lines: mpsc::Sender<LogLine>,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    /// Where the last byte that has been taken ends in the log.
    reached: u64,
    /// To miss the log's start is an error too.
    must_be_whole: bool,
}

pub(crate) async fn logs(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<LogsQuery>,
) -> Result<Lines<LogLine>, HttpError> {
    let (leader, listing) = (context.leader.clone(), ListLogs { caller, name, index: query.index });
    let sources = leader.ask(listing.clone()).await?;
    let batch_listing = ListBatchLogs {
        caller: listing.caller.clone(),
        name: listing.name.clone(),
        revision: JobId(0),
        from: 0,
    };
    let batch = leader.ask(batch_listing.clone()).await?;
    if let Some(index) =
        query.index.filter(|_| sources.is_empty() && !query.follow && batch.is_none())
    {
        return Err(ApiError::not_found(format!(
            "{} has no instance {index} on any host",
            listing.name
        ))
        .into());
    }
    let (lines, mut received) = mpsc::channel(QUEUED_LINES);
    let start = query.tail.map_or(LogStart::Offset(0), LogStart::LastLines);
    let (cut, was_cut) = oneshot::channel();
    tokio::spawn(async move {
        let work = async {
            match batch {
                Some(first) if query.follow => {
                    if let Err(error) =
                        follow_batch(&leader, batch_listing, first, query.index, start, &lines)
                            .await
                    {
                        _ = cut.send(error);
                    }
                }
                None if query.follow => follow(&leader, listing, sources, start, &lines).await,
                _ => {
                    for source in sources {
                        Reader::new(&leader, source, start, 1, &lines).read_to_end().await;
                    }
                }
            }
        };
        tokio::select! { () = work => {}, () = lines.closed() => {} }
    });
    // A stream that is not whole breaks off, so that its client can tell.
    let lines = stream::poll_fn(move |task| received.poll_recv(task))
        .ready_chunks(QUEUED_LINES)
        .map(|lines| Ok(Vec::from_iter(lines.iter().flat_map(encode))));
    let cause = stream::once(was_cut).filter_map(async |cause| cause.ok().map(Err));
    Ok(Lines::encoded(Body::from_stream(lines.chain(cause))))
}

fn encode(line: &LogLine) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(line).expect("a line is only text and numbers");
    bytes.push(b'\n');
    bytes
}

/// Ends when the lead does, or once the caller may no longer read the workload.
async fn follow(
    leader: &Leader,
    listing: ListLogs,
    mut sources: Vec<LogSource>,
    mut start: LogStart,
    lines: &mpsc::Sender<LogLine>,
) {
    let (mut readers, mut running) = (JoinSet::new(), BTreeMap::new());
    loop {
        let (count, mut earlier) = (sources.len(), std::mem::take(&mut running));
        for source in sources {
            let (key, has_ended) = ((source.instance, source.task.clone()), source.has_ended);
            let reader = earlier.remove(&key).unwrap_or_else(|| {
                let reader = Reader::new(leader, source, start, count, lines);
                readers.spawn(async move {
                    if has_ended {
                        reader.read_to_end().await
                    } else {
                        reader.follow(std::future::pending::<()>()).await;
                    }
                })
            });
            running.insert(key, reader);
        }
        earlier.into_values().for_each(|reader| reader.abort());
        while readers.try_join_next().is_some() {}
        tokio::time::sleep(LIST_EVERY + Duration::from_micros(100) * count as u32).await;
        let Ok(listed) = leader.ask(listing.clone()).await else { return };
        (sources, start) = (listed, LogStart::Offset(0));
    }
}

/// Ends once the batch is over and all its output has been passed on. It fails if the lead ends first.
async fn follow_batch(
    leader: &Leader,
    mut listing: ListBatchLogs,
    mut listed: BatchLogs,
    index: Option<u32>,
    mut start: LogStart,
    lines: &mpsc::Sender<LogLine>,
) -> Result<(), ApiError> {
    // Dropping a sender tells its reader that the instance has ended.
    let (mut readers, mut live) = (JoinSet::new(), BTreeMap::new());
    let turns = Arc::new(Semaphore::new(ENDED_AT_ONCE));
    loop {
        let BatchLogs { revision, sources, is_over } = listed;
        if std::mem::replace(&mut listing.revision, revision) != revision {
            (listing.from, live) = (0, BTreeMap::new());
        }
        listing.from += sources.len();
        let wanted = sources.into_iter().filter(|it| index.is_none_or(|index| index == it.index));
        // Of two entries for one log, the later counts.
        for (key, source) in
            BTreeMap::from_iter(wanted.map(|it| ((it.instance, it.task.clone()), it)))
        {
            if live.remove(&key).is_some() {
                continue;
            }
            let (has_ended, turns, (sender, ended)) =
                (source.has_ended, turns.clone(), oneshot::channel::<()>());
            let mut reader = Reader {
                must_be_whole: true,
                ..Reader::new(leader, source, start, live.len() + ENDED_AT_ONCE, lines)
            };
            live.extend((!has_ended).then_some((key, sender)));
            readers.spawn(async move {
                if !has_ended {
                    reader = reader.follow(ended).await;
                }
                let _turn = turns.acquire().await;
                reader.read_to_end().await;
            });
        }
        if is_over {
            drop(live);
            readers.join_all().await;
            // What could not be read may have been lost with the lead.
            return leader.ask(Ping {}).await;
        }
        while readers.try_join_next().is_some() {}
        tokio::time::sleep(LIST_BATCH_EVERY).await;
        let Some(next) = leader.ask(listing.clone()).await? else { return Ok(()) };
        (listed, start) = (next, LogStart::Offset(0));
    }
}

impl Reader {
    /// `among` is how many logs are read at once.
    fn new(
        leader: &Leader,
        source: LogSource,
        start: LogStart,
        among: usize,
        lines: &mpsc::Sender<LogLine>,
    ) -> Self {
        let max_bytes = (BYTES_IN_FLIGHT / among.max(1))
            .clamp(MIN_CHUNK_BYTES, LogRequest::MAX_BYTES as usize) as u32;
        Self {
            leader: leader.clone(),
            source,
            start,
            max_bytes,
            lines: lines.clone(),
            partial: Vec::new(),
            reached: 0,
            must_be_whole: false,
        }
    }

    /// Stops where the log ended when it was first read.
    async fn read_to_end(mut self) {
        let mut end = None;
        loop {
            let (offset, its_end) = match self.ask(0).await {
                Ok(chunk) => self.pass_on(chunk).await,
                Err(error) => return self.send(None, Some(error)).await,
            };
            if offset >= its_end.min(*end.get_or_insert(its_end)) {
                return self.flush().await;
            }
        }
    }

    async fn follow(mut self, until: impl Future) -> Self {
        let (mut until, mut last_error) = (std::pin::pin!(until), None);
        loop {
            let wait_ms = if self.partial.is_empty() { POLL_MS } else { POLL_MS / 20 };
            let answer = tokio::select! {
                biased;
                _ = &mut until => return self,
                answer = self.ask(wait_ms) => answer,
            };
            match answer {
                Ok(chunk) => {
                    self.pass_on(chunk).await;
                    last_error = None;
                }
                Err(error) => {
                    if last_error.replace(error.clone()).as_ref() != Some(&error) {
                        self.send(None, Some(error)).await;
                    }
                    tokio::time::sleep(LIST_EVERY).await;
                }
            }
        }
    }

    /// Returns the offset that it has reached, and that of the log's end.
    async fn pass_on(&mut self, LogChunk { offset, bytes, end, .. }: LogChunk) -> (u64, u64) {
        if let LogStart::Offset(wanted) = self.start
            && offset > wanted
            && (wanted > 0 || self.must_be_whole)
        {
            self.flush().await;
            self.send(
                None,
                Some(format!(
                    "{} bytes were rotated away before they could be read",
                    offset - wanted
                )),
            )
            .await;
        }
        self.reached = offset;
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(part);
            self.reached = self.reached.saturating_add(part.len() as u64);
            if part.ends_with(b"\n") || self.partial.len() >= MAX_LINE_BYTES {
                self.flush().await;
            }
        }
        if bytes.is_empty() {
            self.flush().await;
        }
        self.start = LogStart::Offset(self.reached);
        (self.reached, if bytes.is_empty() { 0 } else { end })
    }

    async fn ask(&self, wait_ms: u64) -> Result<LogChunk, String> {
        let (id, LogSource { instance, task, host, .. }) =
            (covey_base::random_u64(), self.source.clone());
        let request =
            LogRequest { instance, task, start: self.start, max_bytes: self.max_bytes, wait_ms };
        let (is_online, mut answers) = self
            .leader
            .ask_hosts(AskForLog { host, id, request }, id)
            .await
            .map_err(|error| error.to_string())?;
        if !is_online {
            return Err("the host is offline".into());
        }
        match tokio::time::timeout(ANSWER_WITHIN, answers.recv())
            .await
            .ok()
            .flatten()
            .filter(|it| it.host == host)
            .map(|it| it.answer)
        {
            Some(HostAnswer::Log(LogChunk { error: Some(error), .. })) => Err(error),
            Some(HostAnswer::Log(chunk)) => Ok(chunk),
            _ => Err("the host does not answer".into()),
        }
    }

    async fn flush(&mut self) {
        if !self.partial.is_empty() {
            let line = std::mem::take(&mut self.partial);
            self.send(
                Some(String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)).into()),
                None,
            )
            .await;
        }
    }

    async fn send(&self, line: Option<String>, error: Option<String>) {
        let LogSource { instance, index, host_name, task, .. } = self.source.clone();
        _ = self
            .lines
            .send(LogLine {
                index,
                host: host_name,
                task,
                instance,
                end_offset: self.reached,
                line,
                error,
            })
            .await;
    }
}
