//! Finds how a step's job has ended. That is done away from the leader's loop, because the results may
//! be a million, and the output may have to come from the hosts.

use std::collections::{HashMap, HashSet};

use covey_api::{Cursor, EventsRequest};
use covey_flow::{HostOutcome, OutputWatcher, StepResults};
use covey_hosts::natural_key;
use covey_master_core::{ApiError, Input};
use covey_report::{Event, ProblemCode, Status, Stream};
use covey_types::{HostId, JobId};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::block_in_place;

use crate::follow::{Audience, EventSources, JobSubscriber, Sink};
use crate::leader::GatherRequest;
use crate::store::{RESULTS, ReadTables, ResultRecord, StoreError, WAVES};

const AT_ONCE: usize = 64;
const MAX_SET_BYTES: usize = 200;

/// A step with more hosts or output than this is worth handing the thread's other tasks over for.
const MANY_HOSTS: u32 = 1000;
const MUCH_OUTPUT_BYTES: u64 = 4096;

/// Each host's stdout, by the host's name.
struct Stdouts(HashMap<String, Stdout>);

struct Stdout {
    /// The error says why the output is not whole.
    bytes: Result<Vec<u8>, String>,
    /// How much more the host's result says there is.
    missing_bytes: u64,
}

pub(super) async fn run(
    sources: EventSources,
    mut requests: mpsc::UnboundedReceiver<GatherRequest>,
) {
    let sources = &sources;
    let answer = |GatherRequest { flow, job, watcher }| async move {
        let (results, cause) = match gather(sources, job, &watcher).await {
            Ok(gathered) => gathered,
            Err(error) if error.code() == ProblemCode::NotFound => {
                (StepResults::default(), Some("its job is no longer in the history".into()))
            }
            // The master is stopping, and the next leader asks again.
            Err(_) => return,
        };
        sources.leader.notify(Input::StepGathered { flow, job, results, cause }).await;
    };
    stream::poll_fn(|task| requests.poll_recv(task)).for_each_concurrent(AT_ONCE, answer).await;
}

/// Also says what went wrong, if any host is not ok.
async fn gather(
    sources: &EventSources,
    job: JobId,
    watcher: &OutputWatcher,
) -> Result<(StepResults, Option<String>), ApiError> {
    let store = &sources.store;
    let has_many_hosts = store.job(job)?.hosts > MANY_HOSTS;
    let (results, started) = block_if(has_many_hosts, || {
        let mut results = store.rows_of(RESULTS, job, 0).collect::<Result<Vec<_>, _>>()?;
        results.sort_by_cached_key(|it| natural_key(&it.result.host));
        let mut started = HashSet::new();
        for wave in store.rows_of(WAVES, job, HostId(0)) {
            started.extend(wave?.hosts);
        }
        Ok::<_, StoreError>((results, started))
    })?;
    let size_bytes =
        results.iter().map(|it| it.result.outcome.output_bytes()[0]).fold(0, u64::saturating_add);
    let mut stdouts = match watcher.should_fetch(size_bytes) {
        Ok(()) if size_bytes > 0 => Ok(fetch_stdouts(sources, job, &results).await?.0),
        Ok(()) => Ok(HashMap::new()),
        Err(why) => Err(why),
    };
    let outcome = |ResultRecord { id, result, .. }: &ResultRecord| HostOutcome {
        host: *id,
        status: result.outcome.status,
        code: result.outcome.exit_code,
        is_started: started.contains(id),
        stdout: match &mut stdouts {
            Ok(stdouts) => stdouts.remove(&result.host).map_or(Ok(Vec::new()), |it| it.bytes),
            Err(why) => Err((*why).into()),
        },
    };
    Ok(block_if(has_many_hosts || size_bytes > MUCH_OUTPUT_BYTES, || {
        (watcher.summarize(results.iter().map(outcome).collect()), cause(&results))
    }))
}

fn block_if<T>(is_slow: bool, work: impl FnOnce() -> T) -> T {
    if is_slow { block_in_place(work) } else { work() }
}

async fn fetch_stdouts(
    sources: &EventSources,
    job: JobId,
    results: &[ResultRecord],
) -> Result<Stdouts, ApiError> {
    let mut cursor = Cursor::default();
    let mut stdouts = HashMap::new();
    for ResultRecord { result, .. } in results {
        let [stdout_bytes, stderr_bytes] = result.outcome.output_bytes();
        if stderr_bytes > 0 {
            cursor.skip(&result.host, Stream::Stderr, stderr_bytes);
        }
        if stdout_bytes > 0 {
            stdouts.insert(
                result.host.clone(),
                Stdout { bytes: Ok(Vec::new()), missing_bytes: stdout_bytes },
            );
        }
    }
    let mut request = EventsRequest::default();
    cursor.apply(&mut request);
    JobSubscriber::new(sources.clone(), Audience::Master, job, request, Stdouts(stdouts))
        .await?
        .read_to_end()
        .await
}

impl Sink for Stdouts {
    fn event(&mut self, event: &Event) {
        if let Event::Cut(cut) = event
            && let Some(stdout) = self.0.get_mut(&cut.host).filter(|_| cut.stream == Stream::Stdout)
        {
            stdout.bytes = Err(format!("that of {} is not whole: {}", cut.host, cut.reason));
        }
    }

    fn output(&mut self, host: &str, stream: Stream, _: u64, bytes: &[u8]) {
        if let Some(Stdout { bytes: Ok(stdout), missing_bytes }) =
            self.0.get_mut(host).filter(|_| stream == Stream::Stdout)
        {
            let bytes = &bytes[..bytes.len().min(*missing_bytes as usize)];
            stdout.extend_from_slice(bytes);
            *missing_bytes -= bytes.len() as u64;
        }
    }
}

/// Names the first error, with the hosts that had it. A skipped host counts only if no other has failed.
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
