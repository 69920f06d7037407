//! Where a client is in a job's events, so that it can go on from there.

use std::collections::BTreeMap;
use std::fmt::Write;

use covey_report::{Cut, Event, HostResult, Output, Step, Stream, Tagged};
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which of a job's events to send.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EventsRequest {
    /// How many results the client already has. Of a flow: one more than its last step event's number.
    pub after: u32,
    /// How much stdout and stderr it already has from other hosts, like `web1:12:0,web2:7:3`.
    pub seen: String,
    /// With `false`, the stream ends at what has happened so far.
    pub follow: bool,
    pub output: bool,
    /// Only the output of this set of hosts.
    pub hosts: Option<String>,
    /// Output is not encoded, and follows its event's line.
    pub raw: bool,
    /// A task whose spool is full waits for this client.
    pub hold: bool,
    /// For a flow, by the job of each running step. One that is not here is sent from its start.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub steps: BTreeMap<JobId, StepCursor>,
}

impl Default for EventsRequest {
    fn default() -> Self {
        Self {
            after: 0,
            seen: String::new(),
            follow: true,
            output: true,
            hosts: None,
            raw: false,
            hold: false,
            steps: BTreeMap::new(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("seen must be like web1:12:0,web2:7:3")]
pub struct InvalidSeen;

impl EventsRequest {
    /// Reads `seen`: each host's name, with the sizes of its stdout and stderr.
    pub fn seen(&self) -> Result<Vec<(String, [u64; 2])>, InvalidSeen> {
        let read_entry = |text: &str| {
            let (rest, stderr) = text.rsplit_once(':')?;
            let (host, stdout) = rest.split_once(':')?;
            Some((host.to_owned(), [stdout.parse().ok()?, stderr.parse().ok()?]))
        };
        self.seen.split_terminator(',').map(|text| read_entry(text).ok_or(InvalidSeen)).collect()
    }
}

/// How far a client has come in the job of one running step.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StepCursor {
    pub after: u32,
    pub seen: String,
}

/// Notes each event that a client has taken.
#[derive(Default)]
pub struct Cursor {
    after: u32,
    /// How much of each running host's output has come.
    seen: BTreeMap<String, [u64; 2]>,
    steps: BTreeMap<JobId, Cursor>,
}

impl Cursor {
    /// `length` is that of the event's output.
    pub fn note(&mut self, Tagged { event, tag }: &Tagged, length: u64) {
        let job = tag.as_ref().and_then(|tag| tag.job);
        match (event, job) {
            (Event::Step(Step { number, status, .. }), _) => {
                self.after = number + 1;
                job.filter(|_| !status.is_running()).map(|job| self.steps.remove(&job));
            }
            (_, Some(job)) => self.steps.entry(job).or_default().note_own(event, length),
            (_, None) => self.note_own(event, length),
        }
    }

    /// The client has, or does not want, a stream up to this offset.
    pub fn skip(&mut self, host: &str, stream: Stream, offset: u64) {
        self.seen.entry(host.into()).or_default()[stream as usize] = offset;
    }

    /// Makes a request go on from here.
    pub fn apply(&self, request: &mut EventsRequest) {
        StepCursor { after: request.after, seen: request.seen } = self.own();
        request.steps = self.steps.iter().map(|(&job, cursor)| (job, cursor.own())).collect();
    }

    fn note_own(&mut self, event: &Event, length: u64) {
        match event {
            Event::Output(Output { host, stream, offset, .. }) => {
                self.skip(host, *stream, offset + length);
            }
            Event::Cut(Cut { host, stream, offset, bytes, .. }) => {
                self.skip(host, *stream, offset + bytes);
            }
            Event::Result(HostResult { host, .. }) => {
                self.seen.remove(host);
                self.after += 1;
            }
            _ => {}
        }
    }

    fn own(&self) -> StepCursor {
        let mut seen = String::new();
        for (host, [stdout, stderr]) in &self.seen {
            _ = write!(seen, "{host}:{stdout}:{stderr},");
        }
        StepCursor { after: self.after, seen }
    }
}
