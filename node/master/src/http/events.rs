//! Routes that stream JSON lines. Each reads only as fast as its client does.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use covey_job::{Event, JobId};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::error::RecvError;

use super::Shared;
use super::jobs::find;
use crate::fleet::{Caller, Failure, Watch};
use crate::store::{RESULTS, State};

const EVENTS_A_CHUNK: usize = 512;
const JSON_LINES: &str = "application/x-ndjson";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsQuery {
    /// How many results the client already has.
    after: Option<u32>,
    /// With `false`, the stream ends at what has happened so far.
    follow: Option<bool>,
}

pub(super) async fn job(
    context: Shared,
    Path(id): Path<JobId>,
    Query(query): Query<EventsQuery>,
) -> Result<Response, Failure> {
    let first = lines([Event::Job { id, hosts: find(&context.state, id)?.hosts }]);
    let watch = context.mailbox.read(move |fleet| Ok(fleet.watch(id))).await?;
    let watch = watch.filter(|_| query.follow != Some(false));
    let follower = Follower {
        state: context.state.clone(),
        id,
        next_result: query.after.unwrap_or(0),
        watch,
        stale: true,
    };
    let rest = stream::try_unfold(follower, async |mut follower| {
        Ok::<_, Failure>(follower.next().await?.map(|events| (lines(events), follower)))
    });
    let body = Body::from_stream(stream::iter([Ok(first)]).chain(rest));
    Ok(([(CONTENT_TYPE, JSON_LINES)], body).into_response())
}

/// The hosts that a push's source should dial. The source counts as attached while it reads this.
pub(super) async fn takers(
    context: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<JobId>,
) -> Result<Response, Failure> {
    let mut takers = context.mailbox.read(move |fleet| fleet.attach_source(id, &caller)).await?;
    let body = stream::poll_fn(move |task| takers.poll_recv(task))
        .map(|peer| Ok::<_, Infallible>(lines([peer])));
    Ok(([(CONTENT_TYPE, JSON_LINES)], Body::from_stream(body)).into_response())
}

struct Follower {
    state: State,
    id: JobId,
    next_result: u32,
    watch: Option<Watch>,
    /// The store may have more than has been sent.
    stale: bool,
}

impl Follower {
    async fn next(&mut self) -> Result<Option<Vec<Event>>, Failure> {
        loop {
            if self.stale {
                let events = self.read_store()?;
                if !events.is_empty() {
                    return Ok(Some(events));
                }
            }
            let Some(Watch { recorded, progress }) = &mut self.watch else { return Ok(None) };
            tokio::select! {
                // Progress first, so that none follows its host's result.
                biased;
                event = progress.recv(), if !progress.is_closed() => match event {
                    Ok(event) => {
                        let more = std::iter::from_fn(|| progress.try_recv().ok()).take(EVENTS_A_CHUNK);
                        return Ok(Some([event].into_iter().chain(more).collect()));
                    }
                    Err(RecvError::Lagged(_) | RecvError::Closed) => {}
                },
                changed = recorded.changed() => {
                    self.stale = true;
                    self.watch.take_if(|_| changed.is_err());
                }
            }
        }
    }

    fn read_store(&mut self) -> Result<Vec<Event>, Failure> {
        // Read first: a summary is committed with the last result, so no result can come after it.
        let summary = find(&self.state, self.id)?.summary;
        let results = self.state.rows_of(RESULTS, self.id, self.next_result).take(EVENTS_A_CHUNK);
        let mut events = results
            .map(|row| Ok(Event::Result(row?.result)))
            .collect::<anyhow::Result<Vec<_>>>()?;
        self.next_result += events.len() as u32;
        self.stale = events.len() == EVENTS_A_CHUNK;
        if let Some(counts) = summary.filter(|_| !self.stale) {
            events.push(Event::Summary { id: self.id, counts });
            self.watch = None;
        }
        Ok(events)
    }
}

fn lines(values: impl IntoIterator<Item = impl Serialize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        serde_json::to_writer(&mut bytes, &value).expect("events have only string keys");
        bytes.push(b'\n');
    }
    bytes
}
