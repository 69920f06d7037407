//! Streams the logs of a workload's tasks from their hosts. Each is read only as fast as the client takes it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Path, Query};
use covey_api::LogLine;
use covey_master_core::request::{AskForLog, ListLogs};
use covey_master_core::{ApiError, HostAnswer, LogSource};
use covey_wire::{LogChunk, LogRequest, LogStart};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::http::context::{Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::responses::Lines;
use crate::leader::Leader;

/// How often a client that follows is given the instances that have come since.
const LIST_EVERY: Duration = Duration::from_millis(500);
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
    /// Go on with new lines, also those of new instances.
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
}

pub(crate) async fn logs(
    context: Shared,
    Extension(caller): Authenticated,
    Path(name): Path<String>,
    Query(query): Query<LogsQuery>,
) -> Result<Lines<LogLine>, HttpError> {
    let (leader, listing) = (context.leader.clone(), ListLogs { caller, name, index: query.index });
    let sources = leader.ask(listing.clone()).await?;
    if let Some(index) = query.index.filter(|_| sources.is_empty() && !query.follow) {
        return Err(ApiError::not_found(format!(
            "{} has no instance {index} on any host",
            listing.name
        ))
        .into());
    }
    let (lines, mut received) = mpsc::channel(QUEUED_LINES);
    let start = query.tail.map_or(LogStart::Offset(0), LogStart::LastLines);
    tokio::spawn(async move {
        let work = async {
            if query.follow {
                return follow(&leader, listing, sources, start, &lines).await;
            }
            for source in sources {
                Reader::new(&leader, source, start, 1, &lines).read_to_end().await;
            }
        };
        tokio::select! { () = work => {}, () = lines.closed() => {} }
    });
    Ok(Lines::of(futures_util::stream::poll_fn(move |task| received.poll_recv(task))))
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
                    if has_ended { reader.read_to_end().await } else { reader.follow().await }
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
        }
    }

    /// Stops where the log ended when it was first read.
    async fn read_to_end(mut self) {
        let mut end = None;
        loop {
            match self.read_some(0).await {
                Ok((offset, its_end)) if offset < its_end.min(*end.get_or_insert(its_end)) => {}
                Ok(_) => return self.flush().await,
                Err(error) => return self.send(None, Some(error)).await,
            }
        }
    }

    async fn follow(mut self) {
        let mut last_error = None;
        loop {
            let error = self
                .read_some(if self.partial.is_empty() { POLL_MS } else { POLL_MS / 20 })
                .await
                .err();
            if error.is_some() {
                if error != last_error {
                    self.send(None, error.clone()).await;
                }
                tokio::time::sleep(LIST_EVERY).await;
            }
            last_error = error;
        }
    }

    /// Returns the offset that it has reached, and that of the log's end.
    async fn read_some(&mut self, wait_ms: u64) -> Result<(u64, u64), String> {
        let LogChunk { offset, bytes, end, .. } = self.ask(wait_ms).await?;
        if let LogStart::Offset(wanted @ 1..) = self.start
            && offset > wanted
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
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(part);
            if part.ends_with(b"\n") || self.partial.len() >= MAX_LINE_BYTES {
                self.flush().await;
            }
        }
        if bytes.is_empty() {
            self.flush().await;
        }
        let reached = offset.saturating_add(bytes.len() as u64);
        self.start = LogStart::Offset(reached);
        Ok((reached, if bytes.is_empty() { 0 } else { end }))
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
        let LogSource { index, host_name, task, .. } = self.source.clone();
        _ = self.lines.send(LogLine { index, host: host_name, task, line, error }).await;
    }
}
