//! The bodies of requests and responses about schedules and alerts.

pub use covey_report::RunStatus;
use covey_spec::JobRequest;
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleRequest {
    pub name: String,
    pub cron: String,
    /// The time zone, like `Asia/Shanghai`. The default is UTC.
    pub tz: Option<String>,
    /// How late a run may still start.
    pub grace_seconds: Option<f64>,
    /// The new schedule takes the place of the caller's schedule of this name, if there is one.
    #[serde(default)]
    pub replace: bool,
    /// The job to run, which must be a flow.
    pub job: JobRequest,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleInfo {
    pub name: String,
    pub user: String,
    pub cron: String,
    pub tz: String,
    pub grace_seconds: f64,
    /// The flow in a few words, for people.
    pub description: String,
    pub paused: bool,
    /// When the next run is due. It is absent while the schedule is paused, and once it has no more times.
    pub next: Option<String>,
    /// The latest runs, newest first.
    pub runs: Vec<ScheduledRun>,
    /// The request of each run. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ScheduledRun {
    /// When the run was due, or was asked for.
    pub time: String,
    pub status: RunStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Alert {
    /// The kind of alert, like `schedule`.
    pub alert: String,
    /// What the alert is about, such as a host.
    pub subject: String,
    /// The latest description of the problem.
    pub detail: String,
    pub since: String,
    /// When the alert was resolved. It is absent while the alert fires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved: Option<String>,
    /// The user who may see the alert, besides those with the `audit` right.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}
