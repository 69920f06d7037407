//! Finds how a step's job has ended, away from the fleet's task: its results may be a million, and its
//! output may have to come from the hosts.

use std::collections::{HashMap, HashSet};

use covey_api::{Cursor, EventsRequest};
use covey_flow::{HostOutcome, OutputWatcher, StepResults};
use covey_hosts::natural_key;
use covey_report::{Event, Status, Stream};
use covey_types::{HostId, JobId};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use super::{Follower, Sink, Window};
use crate::Failure;
use crate::store::{JOBS, RESULTS, ResultRecord, WAVES};

const AT_ONCE: usize = 64;
const MAX_SET_BYTES: usize = 200;

pub(crate) struct Errand {
    pub(crate) flow: JobId,
    pub(crate) job: JobId,
    pub(crate) listener: OutputWatcher,
}

/// Runs until the leader's lead ends. There is at most one errand for each running step.
pub(crate) async fn run_errands(window: Window, mut errands: mpsc::UnboundedReceiver<Errand>) {
    let window = &window;
    let run = |Errand { flow, job, listener }| async move {
        let (ends, cause) = match gather(window, job, &listener).await {
            Ok(gathered) => gathered,
            Err(Failure::NotFound(_)) => {
                (StepResults::default(), Some("its job is no longer in the history".into()))
            }
            // The master is stopping, and the next leader asks again.
            Err(_) => return,
        };
        _ = window.mailbox.tell(move |fleet| fleet.end_step(flow, job, ends, cause)).await;
    };
    stream::poll_fn(|task| errands.poll_recv(task)).for_each_concurrent(AT_ONCE, run).await;
}

async fn gather(
    window: &Window,
    job: JobId,
    listener: &OutputWatcher,
) -> Result<(StepResults, Option<String>), Failure> {
    let Window { state, .. } = window;
    let is_large = state.get(JOBS, job)?.ok_or(Failure::NotFound(String::new()))?.hosts > 1000;
    let (results, started) = maybe_long(is_large, || {
        let mut results = state.rows_of(RESULTS, job, 0).collect::<anyhow::Result<Vec<_>>>()?;
        results.sort_by_cached_key(|it| natural_key(&it.result.host));
        let waves = state.rows_of(WAVES, job, HostId(0)).collect::<anyhow::Result<Vec<_>>>()?;
        anyhow::Ok((results, HashSet::<_>::from_iter(waves.into_iter().flat_map(|it| it.hosts))))
    })?;
    let size_bytes =
        results.iter().map(|it| it.result.outcome.output_bytes()[0]).fold(0, u64::saturating_add);
    let mut stdouts = match listener.should_fetch(size_bytes) {
        Ok(()) if size_bytes > 0 => Ok(fetch(window, job, &results).await?),
        wanted => wanted.map(|()| HashMap::new()),
    };
    let end = |ResultRecord { id, result, .. }: &ResultRecord| HostOutcome {
        host: *id,
        status: result.outcome.status,
        code: result.outcome.exit_code,
        is_started: started.contains(id),
        stdout: match &mut stdouts {
            Ok(stdouts) => stdouts.remove(&result.host).unwrap_or(Ok(Vec::new())),
            Err(why) => Err((*why).into()),
        },
    };
    Ok(maybe_long(is_large || size_bytes > 4096, || {
        (listener.summarize(results.iter().map(end).collect()), cause(&results))
    }))
}

/// Handing the thread's other tasks over costs more than a small step does.
fn maybe_long<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if is_long { block_in_place(work) } else { work() }
}

/// Each host's stdout, with how much more of it is to come.
struct Stdouts(HashMap<String, (Result<Vec<u8>, String>, u64)>);

async fn fetch(
    window: &Window,
    job: JobId,
    results: &[ResultRecord],
) -> Result<HashMap<String, Result<Vec<u8>, String>>, Failure> {
    let (mut cursor, mut request, mut stdouts) =
        (Cursor::default(), EventsRequest::default(), HashMap::new());
    for ResultRecord { result, .. } in results {
        let [stdout, stderr] = result.outcome.output_bytes();
        (stderr > 0).then(|| cursor.skip(&result.host, Stream::Stderr, stderr));
        stdouts.extend((stdout > 0).then(|| (result.host.clone(), (Ok(Vec::new()), stdout))));
    }
    cursor.apply(&mut request);
    let mut follower =
        Follower::new(window.clone(), None, job, request, None, Stdouts(stdouts)).await?;
    while follower.advance().await? {}
    Ok(follower.sink.0.into_iter().map(|(host, (stdout, _))| (host, stdout)).collect())
}

impl Sink for Stdouts {
    fn event(&mut self, event: &Event) {
        if let Event::Cut(cut) = event
            && let Some((stdout, _)) =
                self.0.get_mut(&cut.host).filter(|_| cut.stream == Stream::Stdout)
        {
            *stdout = Err(format!("that of {} is not whole: {}", cut.host, cut.reason));
        }
    }

    fn output(&mut self, host: &str, stream: Stream, _: u64, bytes: &[u8]) {
        if let Some((Ok(stdout), left)) = self.0.get_mut(host).filter(|_| stream == Stream::Stdout)
        {
            let bytes = &bytes[..bytes.len().min(*left as usize)];
            stdout.extend_from_slice(bytes);
            *left -= bytes.len() as u64;
        }
    }
}

/// The first cause, with its hosts. One that was only held back is the cause if no other is.
fn cause(results: &[ResultRecord]) -> Option<String> {
    let wrong = || results.iter().map(|it| &it.result).filter(|it| it.outcome.status != Status::Ok);
    let first = &wrong().min_by_key(|it| it.outcome.status == Status::Skipped)?.outcome;
    let alike = Vec::from_iter(
        wrong().filter(|it| it.outcome.error == first.error).map(|it| it.host.as_str()),
    );
    let set = Some(covey_hosts::fold(alike.iter().copied())).filter(|it| it.len() <= MAX_SET_BYTES);
    let set = set.unwrap_or_else(|| format!("{} and {} others", alike[0], alike.len() - 1));
    let status =
        if first.status == Status::Failed { String::new() } else { format!("{}: ", first.status) };
    let rest = match wrong().count() - alike.len() {
        0 => String::new(),
        count => format!(" ({count} more not ok)"),
    };
    Some(format!("{set}: {status}{}{rest}", first.error.as_deref().unwrap_or_default()))
}
