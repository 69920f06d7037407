//! The bodies of requests and responses about the fleet. A request with an unknown field is refused.

use std::collections::{BTreeMap, BTreeSet};

use covey_access::Ability;
use covey_hosts::Selection;
use covey_report::ProblemCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An RFC 9457 problem document.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error, JsonSchema)]
#[error("{detail}")]
pub struct Problem {
    pub status: u16,
    /// The kind of problem, for programs to branch on. It never changes its meaning.
    #[serde(default)]
    #[schemars(!default)]
    pub code: ProblemCode,
    pub title: String,
    pub detail: String,
    /// With the status 202: the id under which the change waits for approval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<covey_types::JobId>,
}

impl Problem {
    /// A problem with the HTTP status and the title that go with its code.
    pub fn new(code: ProblemCode, detail: impl Into<String>) -> Self {
        let status = code.status();
        let title = http::StatusCode::from_u16(status).ok().and_then(|it| it.canonical_reason());
        let title = title.unwrap_or_default().into();
        Self { status, code, title, detail: detail.into(), pending: None }
    }

    /// Replaces a missing or unknown code with the one that the status implies. Covey 0.1 sends no code,
    /// and a later version may send a new one.
    pub fn with_known_code(mut self, has_retry_after: bool) -> Self {
        if self.code == ProblemCode::Unknown {
            self.code = ProblemCode::implied_by(self.status, has_retry_after);
        }
        self
    }
}

/// One page of a list. `next`, if present, is the `after` that gives the following page.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FleetStatus {
    pub leader: String,
    pub version: String,
    /// What agents give to `--join`.
    pub join: String,
    pub hosts: usize,
    pub online: usize,
    pub running_jobs: usize,
    /// How many masters there are, standbys included.
    pub masters: usize,
    pub masters_online: usize,
    /// How many alerts fire. Like the counts of hosts and jobs, this covers only what the caller may see.
    pub alerts: usize,
    /// The jobs and changes that wait for a second person.
    pub pending: usize,
    pub relays: usize,
    pub relays_online: usize,
    /// Who has asked, and what they may do on at least one host.
    pub user: String,
    pub can: BTreeSet<Ability>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    pub role: TokenRole,
    pub uses: Option<u32>,
    pub ttl_seconds: Option<f64>,
    /// The set of names that may enrol with the token.
    pub names: Option<String>,
    /// The labels of each host that enrols with the token.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TokenRole {
    #[default]
    Agent,
    Master,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub token: String,
    pub uses: u32,
    pub expires: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostInfo {
    pub host: String,
    pub ip: Option<String>,
    pub zone: String,
    pub online: bool,
    /// Only a job that names the host reaches it, and its alerts are silenced.
    #[serde(default)]
    pub drained: bool,
    /// Present while the host is drained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain: Option<Drain>,
    pub version: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub facts: BTreeMap<String, String>,
    /// Absent if the host takes no workloads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<crate::Capacity>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Drain {
    pub by: String,
    pub reason: Option<String>,
    pub since: String,
    /// Without an end, the drain lasts until the host is undrained.
    pub until: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DrainRequest {
    pub hosts: String,
    pub reason: Option<String>,
    /// The drain ends by itself after this time.
    pub for_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UndrainRequest {
    pub hosts: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HostSearch {
    /// The hosts to list. The default is all.
    pub selection: Option<Selection>,
    /// Only the hosts with this text in their name, or at the start of an IP.
    pub search: Option<String>,
    pub online: Option<bool>,
    /// `host`, `ip`, `zone`, `online`, `version`, or the name of a fact. The default is the order in which hosts enrolled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sort: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub descending: bool,
    pub after: Option<String>,
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelRequest {
    pub hosts: String,
    /// An empty value removes the label.
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: String,
    pub hosts: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeRequest {
    pub hosts: String,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Revoked {
    pub hosts: usize,
    pub set: String,
}

/// How many hosts a request acted on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Affected {
    pub hosts: usize,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_problem_from_an_older_or_a_newer_master_gets_the_code_of_its_status() {
        for (status, code, expected) in [
            (404, None, ProblemCode::NotFound),
            (409, Some("no_fit"), ProblemCode::Conflict),
            (400, Some("no_hosts"), ProblemCode::NoHosts),
        ] {
            let mut json = json!({"status": status, "title": "", "detail": ""});
            if let Some(code) = code {
                json["code"] = code.into();
            }
            let problem: Problem = serde_json::from_value(json).unwrap();
            assert_eq!(problem.with_known_code(false).code, expected);
        }
    }
}
