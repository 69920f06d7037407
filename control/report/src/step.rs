//! What a flow adds to a job's events.

use std::collections::BTreeMap;
use std::fmt;

use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Event, Summary};

/// An event as it is sent. All of a flow's but the first and the last have a tag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tagged {
    #[serde(flatten)]
    pub event: Event,
    #[serde(flatten)]
    pub tag: Option<Tag>,
}

impl From<Event> for Tagged {
    fn from(event: Event) -> Self {
        Self { event, tag: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tag {
    /// The step's label, or else its line: `7`, and `7.2` for the second that begins there.
    pub step: String,
    /// The host that an `each` is taking through the step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub each: Option<String>,
    /// The job that carries out this try of the step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
}

/// A step has begun, or has changed its status.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub status: StepStatus,
    /// A number that rises with each `step` event of a flow.
    pub number: u32,
    /// The step's first word, like `exec` or `parallel`; `block`; or `host` for one host of an `each`.
    pub kind: String,
    pub line: u32,
    pub text: String,
    /// The text with the flow's values filled in, for people. Absent if it uses none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filled: Option<String>,
    /// The step that this one is inside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// Which try this is, from 1.
    pub attempt: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counts: Option<Summary>,
    /// How long the step took, once it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// The cause, if the step has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// What a `confirm` asks, why a step was skipped, or what its job waits for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The step's failure does not end the flow.
    #[serde(default, rename = "try", skip_serializing_if = "std::ops::Not::not")]
    pub is_tried: bool,
    /// The step ended with this status in the earlier run that this one resumes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub earlier: bool,
    /// The values that the client needs to find its own end of a transfer.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepStatus {
    #[default]
    Running,
    /// A try has failed, and another will follow.
    Retrying,
    /// The step is a `confirm` that waits for its answer.
    Paused,
    Ok,
    Failed,
    /// The step's hosts were those of an earlier step, and there were none.
    Skipped,
    /// The flow was cancelled or aborted while the step ran.
    Cancelled,
}

impl StepStatus {
    pub fn is_running(self) -> bool {
        self == Self::Running
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Retrying | Self::Paused)
    }
}

impl fmt::Display for StepStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How a flow has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Verdict")]
pub struct FlowOutcome {
    /// `ok`, `failed` or `cancelled`.
    pub flow: StepStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flows_events_keep_their_published_form() {
        for line in [
            r#"{"event":"step","status":"failed","number":4,"kind":"exec","line":7,"text":"exec -a false","attempt":1,"seconds":0.5,"error":"why","try":true,"step":"drain","each":"web1","job":"00000000000000ff"}"#,
            r#"{"event":"result","host":"web1","status":"ok","exit_code":0,"seconds":0.01,"step":"7"}"#,
            r#"{"event":"result","host":"web1","status":"ok","exit_code":0,"seconds":0.01}"#,
            r#"{"event":"summary","id":"00000000000000ff","ok":1,"failed":0,"timeout":0,"cancelled":0,"denied":0,"unreachable":0,"lost":0,"skipped":0,"flow":"failed","error":"why"}"#,
        ] {
            let event: Tagged = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&event).unwrap(), line);
        }
    }
}
