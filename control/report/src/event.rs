//! What a job reports: the events that `--json` prints and the API streams.

use covey_types::JobId;
use data_encoding::BASE64;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{FlowOutcome, Outcome, Step, Stream, Summary};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Job {
        id: JobId,
        hosts: u32,
    },
    Progress {
        host: String,
        done_bytes: u64,
        /// Zero for a stream, whose length is not known.
        total_bytes: u64,
    },
    Output(Output),
    Cut(Cut),
    Result(HostResult),
    Paused(Paused),
    Waiting(Waiting),
    /// Only `covey job show` gives this, for a transfer that is running.
    Transfer(crate::TransferProgress),
    Step(Step),
    Summary {
        id: JobId,
        #[serde(flatten)]
        counts: Summary,
        #[serde(flatten)]
        flow_outcome: Option<FlowOutcome>,
        /// The hosts that `skip_offline` left out, as one set. They are in none of the counts.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        left_out: Option<String>,
    },
    /// Sent after 15 s with no other event, so that proxies keep the stream open.
    Keepalive,
    /// A kind of event from a newer version.
    #[schemars(skip)]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostResult {
    pub host: String,
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The time from the host's grant to its result, by the master's clock.
    pub seconds: f64,
}

/// Bytes that a task wrote. Exactly one of `text`, `base64` and `raw` is there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    pub host: String,
    pub stream: Stream,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// How many bytes follow this event's line, for a client that asked for them so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub raw: Option<usize>,
    pub offset: u64,
}

impl Output {
    /// Encodes the bytes as text if they are UTF-8, and else as base64.
    pub fn encode(host: String, stream: Stream, offset: u64, bytes: Vec<u8>) -> Self {
        let (text, base64) = match String::from_utf8(bytes) {
            Ok(text) => (Some(text), None),
            Err(error) => (None, Some(BASE64.encode(error.as_bytes()))),
        };
        Self { host, stream, text, base64, raw: None, offset }
    }

    /// The bytes that `text` or `base64` holds.
    pub fn decode(&self) -> Option<Vec<u8>> {
        let text = self.text.clone().map(String::into_bytes);
        text.or_else(|| BASE64.decode(self.base64.as_ref()?.as_bytes()).ok())
    }
}

/// Bytes that a task wrote, and that cannot be shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cut {
    pub host: String,
    pub stream: Stream,
    pub offset: u64,
    pub bytes: u64,
    pub reason: String,
}

/// A wave has ended, and the next is being kept waiting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Paused {
    pub started: u32,
    pub waiting: u32,
    /// How long the pause is. Without it, the job waits to be continued.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

/// Why some of a job's hosts are not getting on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    /// The hosts that wait, as one set.
    pub hosts: String,
    pub reason: WaitReason,
    /// The job that must end on these hosts first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_job: Option<JobId>,
    /// The reason in words, as in `waiting for the source to list its files`.
    pub message: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    Offline,
    EarlierJob,
    Approval,
    /// The submitter has yet to seal a password or secrets.
    Secrets,
    /// A push's source has yet to list its files.
    Source,
    Pause,
    /// An earlier wave is running, or as many hosts as `fanout` allows.
    Turn,
    /// The task has started, and its input was cut short.
    Input,
    /// The task has started, and its client is not reading its output.
    Client,
    /// A reason from a newer version.
    #[schemars(skip)]
    #[serde(other)]
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_keep_their_published_form() {
        for line in [
            r#"{"event":"job","id":"00000000000000ff","hosts":32}"#,
            r#"{"event":"output","host":"web1","stream":"stdout","text":"é","offset":0}"#,
            r#"{"event":"output","host":"web1","stream":"stderr","base64":"6Q==","offset":2}"#,
            r#"{"event":"cut","host":"web1","stream":"stdout","offset":2,"bytes":9,"reason":"why"}"#,
            r#"{"event":"paused","started":1,"waiting":31,"seconds":5.0}"#,
            r#"{"event":"progress","host":"web1","done_bytes":1,"total_bytes":2}"#,
            r#"{"event":"result","host":"web1","status":"ok","exit_code":0,"seconds":0.01}"#,
            r#"{"event":"result","host":"web1","status":"lost","error":"why","seconds":1.0}"#,
            r#"{"event":"summary","id":"00000000000000ff","ok":31,"failed":0,"timeout":0,"cancelled":0,"denied":0,"unreachable":1,"lost":0,"skipped":0}"#,
        ] {
            let event: Event = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&event).unwrap(), line);
        }
    }
}
