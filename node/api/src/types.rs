//! The bodies of requests and responses. A request with an unknown field is refused.

use std::collections::BTreeMap;

use covey_hosts::Selection;
use covey_job::{HostId, HostResult, JobId, SourceFile, Summary};
use serde::{Deserialize, Deserializer, Serialize};

/// An RFC 9457 problem document.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub status: u16,
    pub title: String,
    pub detail: String,
}

/// One page of a list. `next`, if present, is the `after` that gives the following page.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetStatus {
    pub leader: String,
    pub version: String,
    /// What agents give to `--join`.
    pub join: String,
    pub hosts: usize,
    pub online: usize,
    pub running_jobs: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    pub uses: Option<u32>,
    pub ttl_seconds: Option<f64>,
    /// The set of names that may enrol with it.
    pub names: Option<String>,
    /// Given to each host that enrols with it.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub token: String,
    pub uses: u32,
    pub expires: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostInfo {
    pub host: String,
    pub ip: Option<String>,
    pub zone: String,
    pub online: bool,
    pub version: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub facts: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSearch {
    /// All hosts, if absent.
    pub selection: Option<Selection>,
    pub after: Option<String>,
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LabelRequest {
    pub hosts: String,
    /// An empty value removes the label.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: String,
    pub hosts: String,
}

/// How many hosts a request acted on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Affected {
    pub hosts: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Ping,
    Push,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub kind: JobKind,
    #[serde(default, deserialize_with = "one_or_many")]
    pub hosts: Vec<String>,
    #[serde(default)]
    pub all: bool,
    #[serde(default, rename = "where", deserialize_with = "one_or_many")]
    pub filters: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub exclude: Vec<String>,
    pub pick: Option<usize>,
    #[serde(default)]
    pub skip_offline: bool,
    #[serde(default)]
    pub dry_run: bool,
    pub run_as: Option<String>,
    pub wait_seconds: Option<f64>,
    pub lost_after_seconds: Option<f64>,
    pub limit_seconds: Option<f64>,
    /// The submitter's time zone, for dates in paths.
    #[serde(default)]
    pub utc_offset_seconds: i32,
    /// For a push: the file that the submitter will serve, with its certificate's key.
    pub file: Option<SourceFile>,
    pub dest: Option<String>,
}

impl JobRequest {
    pub fn selection(&self) -> Selection {
        let Self { hosts, all, filters, exclude, pick, .. } = self.clone();
        Selection { hosts, all, filters, exclude, pick }
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Either {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Either::deserialize(deserializer)? {
        Either::One(one) => vec![one],
        Either::Many(many) => many,
    })
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submitted {
    /// Absent after a dry run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<JobId>,
    pub hosts: u32,
    /// After a dry run: the hosts, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<String>,
    /// The hosts that `skip_offline` left out, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offline: Option<String>,
    /// For a push: the size of the pieces that the source must serve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub piece_bytes: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: JobId,
    pub kind: JobKind,
    /// The job in a few words, for people.
    pub description: String,
    pub user: String,
    pub created: String,
    pub hosts: u32,
    /// Absent while the job runs.
    pub summary: Option<Summary>,
    /// Results that came after their host was recorded as `lost`. Lists leave them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub late_results: Vec<HostResult>,
}

/// What a push's source tells the master.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case", deny_unknown_fields)]
pub enum SourceNews {
    TakerLost { host: HostId, error: String },
    Failed { error: String },
}
