//! A flow: the master runs the steps of a text, each as a job of its own.

use std::collections::BTreeMap;

use covey_hosts::Selection;
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::{JobAction, JobRequest, RequestError};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FlowRequest {
    /// The flow's text. The request's timeouts, pace and OS user are defaults for its steps.
    #[serde(rename = "flow")]
    pub text: Option<String>,
    /// What lists and errors call the flow.
    pub name: Option<String>,
    pub params: BTreeMap<String, String>,
    /// The stored script's id for each `--script` in the flow, by its path.
    pub scripts: BTreeMap<String, String>,
    /// The sets that each `--hostfile` in the flow lists, by its path.
    pub hostfiles: BTreeMap<String, Vec<String>>,
    /// The patterns that each `--exclude-from` in the flow holds, by its path.
    pub exclude_files: BTreeMap<String, Vec<String>>,
    /// The text of each file that a `deploy` step names, by its path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub workloads: BTreeMap<String, String>,
    /// The submitter stays, to serve the steps that need its files or its secrets.
    pub attended: bool,
    /// An earlier run of the same flow, whose passed steps are not run again.
    pub resume: Option<JobId>,
    /// With `resume`, a step is also run again on the hosts that were lost.
    pub include_lost: bool,
}

impl FlowRequest {
    pub fn text(&self) -> &str {
        self.text.as_deref().unwrap_or_default()
    }

    /// The name that diagnostics give as the flow's file.
    pub fn file_name(&self) -> &str {
        self.name.as_deref().unwrap_or("flow")
    }
}

impl JobRequest {
    pub fn as_flow(&self) -> Option<&FlowRequest> {
        match &self.action {
            JobAction::Flow(flow) => Some(flow),
            _ => None,
        }
    }

    pub fn as_flow_mut(&mut self) -> Option<&mut FlowRequest> {
        match &mut self.action {
            JobAction::Flow(flow) => Some(flow),
            _ => None,
        }
    }
}

impl KindRules for FlowRequest {
    fn describe(&self) -> String {
        let params = self.params.iter().map(|(name, value)| format!(" {name}={value}"));
        format!("run {}{}", self.name.as_deref().unwrap_or("a flow"), String::from_iter(params))
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        if request.selection != Selection::default() {
            return Some("hosts");
        }
        (self.include_lost && self.resume.is_none()).then_some("include_lost")
    }

    fn check(&self, _request: &JobRequest) -> Result<(), RequestError> {
        match self.text {
            Some(_) => Ok(()),
            None => Err(RequestError::NoFlowText),
        }
    }

    fn templates(&self) -> Vec<&String> {
        self.text.iter().collect()
    }

    fn prepare_retry(&mut self, earlier: JobId, include_lost: bool) {
        self.resume = Some(earlier);
        self.include_lost = include_lost;
        // The client that served the earlier run has gone.
        self.attended = false;
    }

    fn forget_client(&mut self) {
        self.attended = false;
    }
}
