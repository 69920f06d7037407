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
    /// How many results the client already has. For a flow, it is one more than its last step event's number.
    pub after: u32,
    /// How much stdout and stderr the client already has from other hosts, like `web1:12:0,web2:7:3`.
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
    /// How far the client has come in each running step of a flow, by the step's job. A step that is not here is sent from its start.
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

/// A client's place in a job's events.
#[derive(Default)]
pub struct Cursor {
    after: u32,
    /// How much of each running host's output has come.
    seen: BTreeMap<String, [u64; 2]>,
    steps: BTreeMap<JobId, Cursor>,
}

impl Cursor {
    /// Moves past an event that the client has taken. `length` is the size of the event's output.
    pub fn note(&mut self, Tagged { event, tag }: &Tagged, length: u64) {
        let job = tag.as_ref().and_then(|tag| tag.job);
        match (event, job) {
            (Event::Step(Step { number, status, .. }), _) => {
                self.after = number + 1;
                if let Some(job) = job
                    && !status.is_running()
                {
                    self.steps.remove(&job);
                }
            }
            (_, Some(job)) => self.steps.entry(job).or_default().note_job_event(event, length),
            (_, None) => self.note_job_event(event, length),
        }
    }

    /// Notes that the client has, or does not want, a stream up to this offset.
    pub fn skip(&mut self, host: &str, stream: Stream, offset: u64) {
        self.seen.entry(host.into()).or_default()[stream as usize] = offset;
    }

    /// Makes a request go on from here.
    pub fn apply(&self, request: &mut EventsRequest) {
        StepCursor { after: request.after, seen: request.seen } = self.position();
        request.steps = self.steps.iter().map(|(&job, cursor)| (job, cursor.position())).collect();
    }

    fn note_job_event(&mut self, event: &Event, length: u64) {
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

    fn position(&self) -> StepCursor {
        let mut seen = String::new();
        for (host, [stdout, stderr]) in &self.seen {
            _ = write!(seen, "{host}:{stdout}:{stderr},");
        }
        StepCursor { after: self.after, seen }
    }
}
